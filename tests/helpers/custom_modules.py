"""Classifier modules with a custom loss, `forward` or hooks."""

from tests.helpers.models import ClassifierModule


def build_custom_module(compute_loss, forward=ClassifierModule.forward, build=None, **methods):
    """Return a `ClassifierModule` with these methods overridden. `build` returns its `net`."""
    module_class = type(
        "CustomModule", (ClassifierModule,), {"compute_loss": compute_loss, "forward": forward, **methods}
    )
    return module_class(build) if build else module_class()
