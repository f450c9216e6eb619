"""A model that reaches its layers through a global variable, which a copy of the model still shares."""

from tests.helpers.models import FunctionModel

GLOBAL_REFERENCES = {}


def wrap_with_global_reference(net):
    """Return a model that has `net` as a submodule but calls it through `GLOBAL_REFERENCES`."""
    GLOBAL_REFERENCES["net"] = net
    return FunctionModel(lambda _, x: GLOBAL_REFERENCES["net"](x), net=net)
