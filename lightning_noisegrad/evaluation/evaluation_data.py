"""The inputs that are held for a run: a fixed sample of the usual data, and the unusual sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.calibration.drop_estimators import CleanBaseline
from lightning_noisegrad.data import reservoir
from lightning_noisegrad.data.corruptions import CORRUPTIONS, is_corruption_name, mix_corruptions
from lightning_noisegrad.data.datasets import find_class_names
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.labels import LABEL_NAMES, concatenate_labels, has_label
from lightning_noisegrad.data.ood_loading import (
    OODBatches,
    read_ood_batches,
    to_named_ood_sources,
    wrap_ood_errors,
)
from lightning_noisegrad.data.padding import pad_to_common_lengths
from lightning_noisegrad.data.reservoir import ReservoirRow, build_sample_from_rows
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.sample_conversion import Transform
from lightning_noisegrad.data.sample_sources import SampleSource, list_sample_sources
from lightning_noisegrad.data.tensor_tree import clone_tensors, get_named_tensors
from lightning_noisegrad.errors import SetupError, log_fallback, require
from lightning_noisegrad.evaluation.data_fingerprint import (
    Fingerprint,
    compute_sample_fingerprint,
)
from lightning_noisegrad.evaluation.modalities import MODALITIES, infer_modality
from lightning_noisegrad.evaluation.validation_accumulator import ValidationAccumulator
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.introspection import get_label_names
from lightning_noisegrad.tasks.task import Task


@dataclass(frozen=True)
class EvaluationData:
    adapter: ModelAdapter
    held_sample: Sample  # `usual`, and then further rows of rare classes
    in_dist_sample: Sample
    ood_samples: Mapping[str, Sample]
    sources: Mapping[
        str | None, Sequence[SampleSource | None]
    ]  # of each set's inputs, and under None the usual
    has_user_ood_data: bool  # whether the user chose the unusual sets
    corruption_mixes: Mapping[
        str, Sequence[str]
    ]  # for a set that is a mix, the shifts that its inputs take turns at
    fingerprint: dict[str, Any]  # a summary of the `usual` data and each `unusual` set, and the held `rows`
    baseline: CleanBaseline | None  # from the latest pass
    class_names: Sequence[str] | None
    decode: Callable[[int], str] | None
    loader: Any
    transfer: Callable[[Any], Any]  # takes one of the loader's batches to where `validation_step` gets it
    validation_size: int  # how many inputs a validation has

    @property
    def task(self) -> Task:
        return self.adapter.task


@dataclass
class EvaluationDataBuilder:
    """Makes `Data` from a capture. Unusual sets go through the same collate function and transfer hooks."""

    collective: Collective
    sources: Callable[[], Any]  # gives the user's `unusual`
    transform: Transform | None
    count: int  # the most inputs of each set
    class_names: Sequence[str] | None = None  # the user's

    def __post_init__(self) -> None:
        self._read: dict[str, OODBatches] = {}

    def forget(self) -> None:
        """The next `gather` reads the unusual sets again."""
        self._read = {name: found for name, found in self._read.items() if found.is_stream}

    def gather(
        self,
        model: nn.Module,
        capture: ValidationAccumulator,
        summary: Fingerprint,
        loader: Any,
        transfer: Callable,
    ) -> EvaluationData:
        adapter, dataset = capture.adapter, getattr(loader, "dataset", None)
        rows = _without_nan(model, adapter, capture.sample(self.collective))
        held = _in_few_shapes(model, adapter, build_sample_from_rows(rows))
        usual = held[: sum(not row.is_extra for row in rows)]
        given = self.sources() if self.count else {}
        chosen = to_named_ood_sources("mix" if given is None else given) if self.count else {}
        shifts = {name: source for name, source in chosen.items() if is_corruption_name(source)}
        room, parts = (
            reservoir.BYTE_LIMIT // max(1, len(chosen)),
            MODALITIES[infer_modality(usual.first_group)].list_corruptions(usual),
        )
        positions = {row.dataset_index: row.sample_hash for row in rows} if capture.order.is_fixed else {}
        in_stream = [None if capture.order.length else row.dataset_index for row in rows]
        sources: dict[str | None, Any] = {None: list_sample_sources(dataset, positions) or in_stream}
        # Shifts start from the far end, so that usual and unusual inputs differ where they can.
        far = slice(
            max(0, len(usual) - max(1, min(self.count, room // usual.first_group.row_bytes))), len(usual)
        )
        sets = {}
        for name, source in chosen.items():
            if name in shifts:
                shifted = CORRUPTIONS.get(source, partial(mix_corruptions, parts))(usual[far])
                sets[name], sources[name] = (
                    replace(shifted, sample_hashes=usual[far].sample_hashes),
                    sources[None][far],
                )
            else:  # on one rank, since a stream may give each another shard
                load = partial(self._load, name, source, room, model, adapter, loader, transfer)
                sets[name], sources[name] = self.collective.broadcast_from_rank_zero(load)
        summaries = {
            name: compute_sample_fingerprint(sample) for name, sample in sets.items() if name not in shifts
        }
        tokenizer = getattr(getattr(loader, "collate_fn", None), "tokenizer", self.transform)
        return EvaluationData(
            adapter,
            held,
            usual,
            {name: _in_few_shapes(model, adapter, sample) for name, sample in sets.items()},
            sources,
            has_user_ood_data=given is not None,
            corruption_mixes={name: parts for name, shift in shifts.items() if shift == "mix"},
            fingerprint={"usual": summary, "unusual": summaries, "shifts": shifts, "rows": positions},
            baseline=None,
            class_names=names_of_classes(self.class_names, loader, model, adapter.task),
            decode=getattr(tokenizer, "decode", None),
            loader=loader,
            transfer=transfer,
            validation_size=capture.seen * capture.order.world_size,
        )

    def _load(
        self, name: str, source: Any, room: int, model: Any, adapter: ModelAdapter, loader: Any, transfer: Any
    ) -> tuple[Sample, list[SampleSource]]:
        require(
            adapter.input_module_name is None,
            "`validation_step` prepares the model's input itself, which we cannot repeat on the unusual set "
            f"{name!r}. Pass `forward=`, which maps `(module, inputs)` to the validated logits, as in "
            "`forward=lambda module, x: module(normalise(x))`.",
        )
        with wrap_ood_errors(name, next(model.parameters()).device):
            if name not in self._read:
                self._read[name] = read_ood_batches(name, source, self.count, room, loader, self.transform)
            found = self._read[name]
            pairs = (adapter.read_batch(transfer(clone_tensors(batch))) for batch in found.batches)
            parts, labels = zip(
                *((inputs.map_tensors(Tensor.cpu), labels) for inputs, labels in pairs), strict=True
            )
            tensors = get_named_tensors(parts[0].tensor_tree)
            arrays = sum(x.ndim > 1 for key, x in tensors.items() if key not in LABEL_NAMES)
            require(
                found.supplied_field_count is None or arrays <= found.supplied_field_count,
                f"The model takes {arrays} inputs, and the unusual set {name!r} has only "
                f"{found.supplied_field_count}. "
                "Give a Dataset whose samples have all of them, as the validation samples do.",
            )
            classes = find_class_names(getattr(loader, "dataset", None)) or get_label_names(model) or []
            known = _known_labels(labels, found, classes, adapter)
            sample = Sample.from_batches(parts, known)[: max(1, room // parts[0].row_bytes)]
            return replace(sample, sample_hashes=sample.map_groups(hash_rows)), found.sources


def names_of_classes(
    given: Sequence[str] | None, loader: Any, model: nn.Module, task: Task
) -> list[str] | None:
    """The user's, or else the dataset's or the model's if they are as many as the classes."""
    if given is None or not task.is_prediction:
        found = find_class_names(getattr(loader, "dataset", None)), get_label_names(model)
        return next((names for names in found if names and len(names) == task.class_count), None)
    require(
        len(given) == task.class_count,
        f"There are {len(given)} `class_names` for {task.class_count} classes.",
    )
    return list(map(str, given))


def _known_labels(labels: Any, found: OODBatches, classes: list, adapter: ModelAdapter) -> Tensor | None:
    """Unusual labels may mean nothing to this model. Classes that have names go by those."""
    if not found.has_labels or labels[0] is None:
        return None
    try:
        if found.class_names not in (None, classes):
            indices = torch.tensor(
                [classes.index(n) if n in classes else -1 for n in found.class_names or ()]
            )
            labels = [indices[y.cpu()] if y.ndim == 1 else torch.full((len(y),), -1) for y in labels]
        known = concatenate_labels(
            [adapter.output_spec.convert_labels(y.cpu()) for y in labels], list(map(len, labels))
        )
    except (SetupError, RuntimeError, IndexError) as error:
        log_fallback("An unusual set's labels are left out", error)
        return None
    return known if known is not None and has_label(known).all() else None


def _without_nan(model: nn.Module, adapter: ModelAdapter, rows: list[ReservoirRow]) -> list[ReservoirRow]:
    """We ask the model, since some take NaN for a missing value."""
    are_finite = [all(x.sum().isfinite() or x.isfinite().all() for x in row.inputs.tensors) for row in rows]
    if all(are_finite):
        return rows
    with adapter.open_runner(model, rows[0].inputs) as predictor:
        pairs = zip(rows, are_finite, strict=True)
        rows = [row for row, is_finite in pairs if is_finite or not predictor.find_nan_outputs(row.inputs)]
    require(rows, "The model returns NaN for all the usual data. Fill in its missing or infinite values.")
    return rows


def _in_few_shapes(model: nn.Module, adapter: ModelAdapter, sample: Sample) -> Sample:
    """More padding, once the inputs that gain the most of it have shown that it changes nothing."""
    if (padded := pad_to_common_lengths(sample)) is sample:
        return sample
    rows = min(sample.groups, key=lambda group: group[1].values_per_row)[0][:4]
    with adapter.open_runner(model, sample.first_group) as predictor:
        before, after = (
            version[rows].map_groups(predictor.predict_in_chunks) for version in (sample, padded)
        )
    return padded if predictor.task.are_logits_close(after, before, 1e-3) else sample
