"""Instrumenting the hooks of a Lightning callback."""


def wrap_callback_hooks(callback_class, create_context):
    """Return a subclass that runs each overridden hook inside `create_context(hook_name)`."""

    def wrap_hook(hook_name):
        def call_hook(self, *args, **kwargs):
            with create_context(hook_name):
                return getattr(callback_class, hook_name)(self, *args, **kwargs)

        return call_hook

    def is_overridden_hook(name):
        is_hook = name.startswith("on_") or name in ("setup", "teardown")
        return is_hook and not getattr(callback_class, name).__qualname__.startswith("Callback.")

    hooks = {name: wrap_hook(name) for name in dir(callback_class) if is_overridden_hook(name)}
    return type(callback_class.__name__, (callback_class,), hooks)
