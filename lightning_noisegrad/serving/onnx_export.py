"""Exporting a serving module to an ONNX file that holds its weights and describes its inputs and outputs."""

import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.file_io import write_file_atomically
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.tensor_tree import get_named_tensors
from lightning_noisegrad.detection.acceptance import ACCEPTANCE_FPR
from lightning_noisegrad.detection.auc import is_flagged
from lightning_noisegrad.detection.selective_risk import SIGNIFICANCE_LEVEL, Certificate
from lightning_noisegrad.errors import NoiseGradWarning, require
from lightning_noisegrad.serving.shape_checks import check_batch_dimension, match_tensor_names

_MAX_EMBEDDED_WEIGHT_BYTES = 2_000_000_000  # The rest of protobuf's limit of 2 GiB is left for the graph.
_MIN_DYNAMIC_SIZE = 2  # `torch.export` makes a dimension static if the example has size 1 there.
_FALSE_ALARM_RATES = (0.01, 0.05, 0.1)
_UNUSUALNESS_DESCRIPTION = (
    "The fraction of the {reference_count} in-distribution reference inputs that have a lower "
    "out-of-distribution score than this input, in [0, 1]. Flag an input if its `unusualness` is greater "
    "than the entry of `thresholds` for your false alarm rate. A threshold is null if there are too few "
    "reference inputs for that rate."
)


def export_onnx(
    module: nn.Module,
    path: str | os.PathLike,
    example: Any,
    detector_metadata: Mapping[str, Any],
    reference_count: int,
    certificate: Certificate | None,
) -> list[str]:
    """Write `module` to `path`, and return the paths of the written files, starting with `path`.

    Args:
        module: Maps the model's arguments to `(logits, unusualness)`.
        path: A local path or an fsspec URL.
        example: A batch of the model's arguments.
        detector_metadata: "inputs" and "class_names" of `FittedScore.metadata`, and "preprocessing".
        reference_count: The number of reference scores.
        certificate: That of the third output, `is_accepted`, or None if `module` has only two.
    """
    expected_inputs = detector_metadata["inputs"]
    check_batch_dimension(expected_inputs, example)
    inputs = Inputs.from_value(example)
    require(len(inputs) > 0, "`example` is an empty batch. Pass a batch of one or more inputs.")
    tensors = get_named_tensors(inputs.value)
    varying_dims = [_get_varying_dims(expected_inputs, name, tensor) for name, tensor in tensors.items()]
    dynamic_dims = list(map(_build_dynamic_dims, inputs.tensors, varying_dims))
    output_names = ["logits", "unusualness"]
    if certificate:
        output_names.append("is_accepted")
    program = torch.onnx.export(
        _FlatInputWrapper(module, inputs).eval(),
        tuple(map(_prepare_example_tensor, inputs.tensors, dynamic_dims)),
        input_names=[name if name[:1].isalpha() else f"inputs{name}" for name in tensors],
        output_names=output_names,
        dynamic_shapes=(tuple(dynamic_dims),),
        verbose=False,
    )
    assert program is not None
    _mark_specialized_dims_static(program)
    input_descriptions = [_describe_graph_input(value) for value in program.model.graph.inputs]
    for description, dims in zip(input_descriptions, varying_dims, strict=True):
        _warn_if_static(description, dims)
    properties = {
        "class_names": detector_metadata["class_names"],
        "inputs": input_descriptions,
        "preprocessing": detector_metadata["preprocessing"],
        "unusualness": _UNUSUALNESS_DESCRIPTION.format(reference_count=reference_count),
        "thresholds": {str(rate): compute_threshold(reference_count, rate) for rate in _FALSE_ALARM_RATES},
    }
    if certificate:
        properties["is_accepted"] = _describe_acceptance(certificate)
    program.model.metadata_props.update({key: json.dumps(value) for key, value in properties.items()})
    return _write_program(program, os.fspath(path))


def compute_threshold(reference_count: int, false_alarm_rate: float) -> float | None:
    """Return the unusualness above which `is_flagged` is true, or None if it never is.

    The threshold is halfway between two quantile ranks, so that rounding to float32 changes no comparison.
    """
    quantile_ranks = torch.arange(reference_count + 1, dtype=torch.float64) / reference_count
    flagged_ranks = quantile_ranks[is_flagged(quantile_ranks, reference_count, false_alarm_rate)]
    if len(flagged_ranks) == 0:
        return None
    return float(flagged_ranks.min()) - 0.5 / reference_count


class _FlatInputWrapper(nn.Module):
    """Takes the tensors positionally, since the ONNX exporter cannot guard the sizes of those in a dict."""

    def __init__(self, serving: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.serving = serving
        self._build_inputs = example.replace_tensors

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.serving(self._build_inputs(tensors).value)


def _get_varying_dims(expected_inputs: Mapping[str, Any] | None, name: str, tensor: Tensor) -> set[int]:
    """Return the dimensions of the tensor `name` whose size is known to have varied in the reference."""
    if not expected_inputs or "varying_dims" not in expected_inputs:
        return set()
    dims = set()
    for expected_name in match_tensor_names(expected_inputs, name):
        row_shape, _ = expected_inputs["tensors"][expected_name]
        if len(row_shape) + 1 == tensor.ndim:
            dims.update(expected_inputs["varying_dims"][expected_name])
    return dims


def _build_dynamic_dims(tensor: Tensor, varying_dims: set[int]) -> dict[int, Any]:
    """Return the entry of `dynamic_shapes` for `tensor`. With `Dim.AUTO`, the model may fix the size."""
    dynamic_dims = dict.fromkeys(varying_dims, torch.export.Dim.AUTO)
    is_token_sequence = tensor.ndim == 2 and not tensor.is_floating_point()
    if is_token_sequence:
        dynamic_dims[1] = torch.export.Dim.AUTO
    return {0: torch.export.Dim.DYNAMIC, **dynamic_dims}


def _prepare_example_tensor(tensor: Tensor, dynamic_dims: Mapping[int, Any]) -> Tensor:
    """Return a copy of `tensor` with floats as float32, repeated along dynamic dimensions of size 1."""
    repeats = [1] * tensor.ndim
    for dim in dynamic_dims:
        if tensor.shape[dim] < _MIN_DYNAMIC_SIZE:
            repeats[dim] = _MIN_DYNAMIC_SIZE
    repeated = tensor.repeat(repeats)
    return repeated.float() if repeated.is_floating_point() else repeated


def _mark_specialized_dims_static(program: torch.onnx.ONNXProgram) -> None:
    """Write the size of each dimension that tracing has fixed into the graph's inputs.

    The exporter leaves it symbolic and drops its guard, so another size could silently give wrong outputs.
    """
    assert program.exported_program is not None
    static_sizes = {
        str(symbol): int(bounds.lower)
        for symbol, bounds in program.exported_program.range_constraints.items()
        if bounds.lower == bounds.upper
    }
    for value in program.model.graph.inputs:
        assert value.shape is not None
        shape = value.shape.copy()
        for dim, size in enumerate(value.shape):
            shape[dim] = static_sizes.get(str(size), size)
        value.shape = shape


def _describe_graph_input(value: Any) -> dict[str, Any]:
    """Return the name, NumPy dtype and shape of the ONNX graph input `value`. A dynamic size is None."""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return {"name": value.name, "dtype": value.dtype.numpy().name, "shape": shape}


def _describe_acceptance(certificate: Certificate) -> dict[str, Any]:
    """Return what the output `is_accepted` guarantees."""
    return {
        "max_error_rate": float(certificate.max_error_rate),
        "confidence_level": 1 - SIGNIFICANCE_LEVEL,
        "false_alarm_rate": ACCEPTANCE_FPR,
    }


def _warn_if_static(description: Mapping[str, Any], varying_dims: set[int]) -> None:
    static_dims = [dim for dim in sorted(varying_dims) if description["shape"][dim] is not None]
    if static_dims:
        warnings.warn(
            f"The dimensions {static_dims} of {description['name']!r} varied in the reference, but the "
            f"export takes only the shape {description['shape']}, since the model's code depends on their "
            "sizes. Remove `int()`, `len()` and loops over those sizes, or export once for each shape.",
            NoiseGradWarning,
            stacklevel=4,
        )


def _write_program(program: torch.onnx.ONNXProgram, path: str) -> list[str]:
    """Write `program` to `path`, and its weights to a second file if they exceed protobuf's limit."""
    weights = (value.const_value for value in program.model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) <= _MAX_EMBEDDED_WEIGHT_BYTES:
        write_file_atomically(path, program.model_proto.SerializeToString())
        return [path]
    weights_path = f"{path}.data"
    with tempfile.TemporaryDirectory() as directory:
        # The graph refers to the weights by their file name, so the temporary files have the final names.
        temporary_path = Path(directory, Path(path).name)
        program.save(temporary_path, external_data=True)
        write_file_atomically(weights_path, Path(f"{temporary_path}.data").read_bytes())
        write_file_atomically(path, temporary_path.read_bytes())
    print(f"The weights exceed ONNX's limit of 2 GB, and are in {weights_path}. Keep it beside {path}.")
    return [path, weights_path]
