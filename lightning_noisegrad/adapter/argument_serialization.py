"""Conversion of a recorded call's arguments to plain values and back. The encoding is a stored format."""

import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum, EnumType
from types import SimpleNamespace
from typing import Any

from lightning_noisegrad.adapter.tensor_slot import TensorSlot
from lightning_noisegrad.data.attributes import get_attributes
from lightning_noisegrad.data.tensor_tree import is_record

_SLOT_PREFIX = "<input>"
_CLASS_KEY = "<class>"


def serialize_arguments(arguments: Any) -> tuple[Any, dict[str, Any]]:
    """Return the encoded `arguments`, and each slot's `(shape, dtype, is_on_host)` by key.

    A slot is encoded as a marker string. A record, named tuple or enum is encoded as a dict of its class's
    name and its attributes. Other objects are left unchanged.
    """
    slot_fields: dict[str, Any] = {}
    encoded = _encode_value(arguments, slot_fields)
    return encoded, slot_fields


def deserialize_arguments(encoded: Any, slot_fields: Mapping[str, Any]) -> Any:
    """Invert `serialize_arguments`, without importing a module or running a constructor.

    A record whose class is not already imported becomes a `SimpleNamespace`.
    """
    slots_by_marker = {_SLOT_PREFIX + key: TensorSlot(key, *fields) for key, fields in slot_fields.items()}
    return _decode_value(encoded, slots_by_marker)


def _encode_value(value: Any, slot_fields: dict[str, Any]) -> Any:
    """Return the encoding of `value`, and add its slots to `slot_fields`."""
    if isinstance(value, TensorSlot):
        slot_fields[value.key] = value.shape, value.dtype, value.is_on_host
        return _SLOT_PREFIX + value.key
    if isinstance(value, Mapping):
        return {key: _encode_value(item, slot_fields) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_encode_value(item, slot_fields) for item in value)
    attribute_names = _list_attribute_names(value)
    if not attribute_names:
        return value
    attributes = {name: _encode_value(getattr(value, name), slot_fields) for name in attribute_names}
    return {_CLASS_KEY: (type(value).__module__, type(value).__qualname__), **attributes}


def _list_attribute_names(value: Any) -> list[str]:
    """Return the attributes that define an enum, a named tuple or a record, and none for other objects."""
    if isinstance(value, Enum):
        return ["name"]
    record_attributes = get_attributes(value) if is_record(value) else ()
    return list(getattr(value, "_fields", record_attributes) or ())


def _decode_value(value: Any, slots_by_marker: Mapping[str, TensorSlot]) -> Any:
    if isinstance(value, str):
        return slots_by_marker.get(value, value)
    if isinstance(value, tuple | list):
        return type(value)(_decode_value(item, slots_by_marker) for item in value)
    if not isinstance(value, dict):
        return value
    items = {key: _decode_value(item, slots_by_marker) for key, item in value.items() if key != _CLASS_KEY}
    if _CLASS_KEY not in value:
        return items
    module_name, class_name = value[_CLASS_KEY]
    return _build_instance(module_name, class_name, items)


def _build_instance(module_name: str, class_name: str, attributes: dict[str, Any]) -> Any:
    module_globals = getattr(sys.modules.get(module_name), "__dict__", {})
    record_class: Any = module_globals.get(class_name)
    if isinstance(record_class, EnumType):
        return record_class[attributes["name"]]
    if hasattr(record_class, "_fields"):
        return tuple.__new__(record_class, attributes.values())
    record: Any = SimpleNamespace()
    if is_dataclass(record_class):
        record = object.__new__(record_class)  # type: ignore[arg-type]
    for name, attribute in attributes.items():
        object.__setattr__(record, name, attribute)  # also for a frozen dataclass
    return record
