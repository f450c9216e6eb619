"""Restructuring samples and batches to have the same fields as those of the validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.datasets import get_sample_fields
from lightning_noisegrad.data.graphs import is_graph
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.tensor_tree import is_record


@dataclass
class SampleTemplateFiller:
    """Arranges values in the structure of `template`, with placeholders for the fields that are missing.

    Attributes:
        template: A validation sample or batch, which also provides the placeholders.
        is_complete: Whether no call has needed a placeholder, so that the labels are real.
        supplied_field_count: The number of template fields that the value of the latest call has.
        supplied_label_count: How many of those have the key of a label.
    """

    template: Any
    is_complete: bool = True
    supplied_field_count: int = 0
    supplied_label_count: int = 0

    def __call__(self, value: Any, batch_size: int | None = None) -> Any:
        """Return `value` in the structure of `template`. Both are batches if `batch_size` is given."""
        if (is_record(value) and not isinstance(value, Mapping)) or is_graph(value):
            return value
        template_fields = get_sample_fields(self.template)
        supplied_fields = {0: value} if is_number_list(value) else get_sample_fields(value)
        self.supplied_field_count = len(supplied_fields)
        self.supplied_label_count = sum(map(_is_label_key, supplied_fields))
        are_containers = _is_container(value) and _is_container(self.template)
        has_same_fields = are_containers and supplied_fields.keys() == template_fields.keys()
        if has_same_fields and not any(map(_needs_conversion, supplied_fields.values())):
            return value

        fields = _assign_fields(supplied_fields, template_fields, is_mapping=isinstance(value, Mapping))
        self.supplied_field_count = len(fields)
        self.supplied_label_count = sum(map(_is_label_key, fields))
        for key in template_fields.keys() - fields.keys():
            example = template_fields[key]
            self.is_complete = False
            if batch_size is None:
                fields[key] = _match_sequence_length(example, template_fields, fields)
            else:
                fields[key] = _repeat_first_row(example, batch_size)

        fields = {key: _convert_number_list(example, fields[key]) for key, example in template_fields.items()}
        if isinstance(self.template, Mapping):
            return fields
        if not _is_container(self.template):
            return fields[0]
        return rebuild_container(self.template, list(fields.values()))


def rebuild_container(container: Any, items: list[Any]) -> Any:
    """Return a list, tuple or named tuple of the same type as `container`, with `items`."""
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def _assign_fields(
    supplied_fields: dict[Any, Any], template_fields: dict[Any, Any], is_mapping: bool
) -> dict[Any, Any]:
    """Return the supplied values by template key: matched by name if possible, or else by similarity."""
    assigned = {key: value for key, value in supplied_fields.items() if is_mapping and key in template_fields}
    # If an input matches by name, any unmatched field is an unrelated column, unless it has a label's name.
    has_named_input = any(key not in LABEL_NAMES for key in assigned)
    mismatches = {
        (key, template_key): _compute_mismatch(key, value, template_key, example)
        for key, value in supplied_fields.items()
        if key not in assigned and key != "token_type_ids"
        for template_key, example in template_fields.items()
        if not has_named_input or (key in LABEL_NAMES and template_key in LABEL_NAMES)
    }
    used_keys = set()
    for key, template_key in sorted(mismatches, key=mismatches.__getitem__):  # ties go to the first fields
        if key not in used_keys and template_key not in assigned:
            assigned[template_key] = supplied_fields[key]
            used_keys.add(key)
    return assigned


def _compute_mismatch(key: Any, value: Any, template_key: Any, example: Any) -> tuple[bool, ...]:
    """Return the ways in which a supplied field differs from a template field, most significant first."""
    return (
        isinstance(value, str) != isinstance(example, str),
        (_get_ndim(value) > 0) != (_get_ndim(example) > 0),
        _get_ndim(value) != _get_ndim(example),
        _is_label_key(key) != _is_label_key(template_key),
        getattr(value, "dtype", None) != getattr(example, "dtype", None),
    )


def _match_sequence_length(placeholder: Any, template_fields: dict[Any, Any], fields: dict[Any, Any]) -> Any:
    """Resize a 1-D `placeholder` to the length of the field that is equally long in the template.

    Placeholder tags must be as many as the text's tokens, or the collate function cannot pad them together.
    """
    if _get_ndim(placeholder) != 1 or len(placeholder) == 0:
        return placeholder
    for key, value in fields.items():
        example = template_fields[key]
        if _get_ndim(example) == 1 and len(example) == len(placeholder):
            return (
                placeholder if len(value) == len(placeholder) else _repeat_first_row(placeholder, len(value))
            )
    return placeholder


def _repeat_first_row(column: Any, row_count: int) -> Any:
    if isinstance(column, Tensor):
        return column[torch.zeros(row_count, dtype=torch.long)]
    return [column[0]] * row_count if isinstance(column, list | tuple) else column


def _convert_number_list(example: Any, value: Any) -> Any:
    """Return numbers or an array as a tensor if `example` is one. `default_collate` transposes lists."""
    if not (isinstance(example, Tensor) and (is_number_list(value) or isinstance(value, np.ndarray))):
        return value
    return example.new_tensor(value) if isinstance(value, list) else torch.tensor(value)


def _needs_conversion(value: Any) -> bool:
    return is_number_list(value) or isinstance(value, np.ndarray)


def _get_ndim(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim
    return 1 if is_number_list(value) else 0


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list) and not is_number_list(value)


def is_number_list(value: Any) -> bool:
    """Return whether `value` is a list of numbers, such as token ids."""
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], int | float)


def _is_label_key(key: Any) -> bool:
    """Return whether `key` is a label's name, or the label's index in an `(input, label)` pair."""
    return key in LABEL_NAMES or key == 1
