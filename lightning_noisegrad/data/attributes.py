"""Reading the instance attributes of arbitrary objects."""

from typing import Any


def get_attributes(instance: Any) -> dict[str, Any]:
    """Return the attributes in the `__dict__` and the `__slots__` of `instance`."""
    state: Any = object.__getstate__(instance)
    if isinstance(state, tuple):
        dict_state, slot_state = state
        return {**(dict_state or {}), **slot_state}
    return dict(state or {})
