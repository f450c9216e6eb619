"""Scoring the in-distribution batches and the OOD sets that `UnusualInputDetector.fit` is given."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_noisegrad.adapter.adapter_inference import infer_adapter, take_first_batch
from lightning_noisegrad.adapter.batch_transfer import build_preprocessing_transfer
from lightning_noisegrad.adapter.class_names import resolve_class_names
from lightning_noisegrad.adapter.in_dist_sampling import InDistSampler, InDistSamples
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.ood_sampling import OODSampler
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.output_spec import FEATURES_TASK, OutputSpec
from lightning_noisegrad.adapter.pipeline_inference import ValidationSetup
from lightning_noisegrad.data.columns import Table, concatenate_tables, select_rows
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.ood_checks import check_ood_preprocessing
from lightning_noisegrad.data.ood_loading import to_named_ood_sources
from lightning_noisegrad.data.reservoir import MAX_SAMPLE_COUNT, compute_sampling_keys
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.novelty import MAX_FIT_ROWS
from lightning_noisegrad.detection.score_table import DetectionScores, compute_score_tables
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.errors import NonFiniteError, SetupError, log_fallback
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.introspection import get_model_device
from lightning_noisegrad.serving.input_checks import STATISTICS_ROW_COUNT
from lightning_noisegrad.serving.preprocessing import (
    PreprocessingObjects,
    StoredPreprocessing,
    record_preprocessing,
)
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task_runner import TaskRunner

_MAX_EXAMPLE_SHAPES = 64


@dataclass(frozen=True)
class ReferenceScores:
    """What a detector is fitted from.

    Attributes:
        adapter: How the model was called.
        detection: The scores of the in-distribution inputs and of the OOD sets.
        example_sample: The first rows of the first batch, and one row of each other input shape.
        preprocessing: The result of `record_preprocessing`.
    """

    adapter: ModelAdapter
    detection: DetectionScores
    example_sample: Sample
    class_names: list[str] | None
    preprocessing: tuple[StoredPreprocessing, PreprocessingObjects]


def score_reference_batches(
    model: nn.Module,
    batches: Iterable[Any],
    options: AdapterOptions,
    scorer: Scorer,
    unusual: Any,
    transform: Transform | None,
    datamodule: Any,
) -> ReferenceScores:
    """Score `batches` in one pass, and then the OOD sets in `unusual` unless it is None.

    Inputs with a NaN score are omitted. For `novelty`, a random subset of `MAX_FIT_ROWS` inputs is kept.
    """
    transfer = build_preprocessing_transfer(model, datamodule)
    first_raw_batch, remaining_batches = take_first_batch(batches)
    with torch.no_grad():
        first_batch = transfer(first_raw_batch)
    adapter = infer_adapter(model, first_batch, options)
    first_inputs, _ = adapter.read_batch(first_batch)
    subsampler = _TableSubsampler(MAX_FIT_ROWS if "novelty" in scorer.scores else sys.maxsize)
    examples_by_shape: dict[Hashable, Inputs] = {}
    # A sample is needed only to check or generate the OOD sets, and for the lengths of texts.
    needs_sample = unusual is not None or first_inputs.is_text
    sampler = InDistSampler(batches, MAX_SAMPLE_COUNT if needs_sample else 0, FEATURES_TASK.class_count)

    with adapter.open_runner(model, first_inputs) as runner:
        for batch in chain([first_batch], map(transfer, remaining_batches)):
            inputs, labels = adapter.read_batch(batch)
            table = scorer.compute_table(runner, inputs, _convert_class_labels(adapter, labels, len(inputs)))
            hashes = hash_rows(inputs).cpu()
            table["_content"] = hashes
            subsampler.add_rows(table, is_valid=~scorer.find_nan_rows(table))
            _record_example(examples_by_shape, inputs)
            sampler.add_rows(inputs, None, hashes, sampler.assign_dataset_indices(len(inputs)))
        in_dist_table = subsampler.build_table()
        if not len(in_dist_table["_key"]):
            raise NonFiniteError("All the scores are NaN. Look for NaN in the weights and the inputs.")
        example_sample = Sample.from_batches(list(examples_by_shape.values()))
        loader = batches if isinstance(batches, DataLoader) else [first_raw_batch]
        unlabelled_adapter = replace(adapter, output_spec=OutputSpec(FEATURES_TASK))
        in_dist = None
        if sampler.is_sampling:
            dataset = getattr(loader, "dataset", None)
            in_dist = sampler.build_samples(model, unlabelled_adapter, dataset, Collective(), transfer)
        ood_sources = {} if unusual is None else to_named_ood_sources(unusual)
        sample = in_dist.main_sample if in_dist else example_sample
        setup = ValidationSetup(
            loader, transfer, unlabelled_adapter, model, sample, ood_sources, transform, datamodule
        )
        ood_tables = _score_ood_sets(in_dist, setup, scorer, runner) if in_dist and ood_sources else {}

    with use_global_seed(0, get_model_device(model)), torch.no_grad():
        preprocessing = record_preprocessing(setup)
    class_names = resolve_class_names(None, batches, model, adapter.task)
    detection = DetectionScores.from_tables(
        adapter.task, scorer, in_dist_table, ood_tables, use_outlier_exposure=True
    )
    return ReferenceScores(adapter, detection, example_sample, class_names, preprocessing)


def _convert_class_labels(adapter: ModelAdapter, labels: Tensor | None, input_count: int) -> Tensor | None:
    """Return the class index of each input, or None. Only `accept` needs labels, so the fit continues."""
    if labels is None or not isinstance(adapter.task, Multiclass) or labels.shape[:1] != (input_count,):
        return None
    try:
        return adapter.output_spec.convert_labels(labels)
    except SetupError as error:
        log_fallback("The detector is fitted without labels", error)
        return None


class _TableSubsampler:
    """Keeps a uniform sample of at most `max_row_count` table rows.

    Each row has a pseudorandom key that is derived from its content hash, so neither the sample nor its order
    depends on the order in which rows are added.
    """

    def __init__(self, max_row_count: int) -> None:
        self._max_row_count = max_row_count
        self._hash_counts: Counter[int] = Counter()
        self._tables: list[Table] = []

    def add_rows(self, table: Table, is_valid: Tensor) -> None:
        """Give each row its key in the column "_key", and add the rows where `is_valid` is true."""
        unsigned_keys = np.array(
            compute_sampling_keys(table["_content"].tolist(), self._hash_counts), np.uint64
        )
        keys = torch.from_numpy(unsigned_keys.view(np.int64))
        self._tables.append(select_rows({**table, "_key": keys}, is_valid))
        if sum(len(buffered["_key"]) for buffered in self._tables) > 2 * self._max_row_count:
            self._tables = [self.build_table()]

    def build_table(self) -> Table:
        """Return the rows with the smallest keys, sorted by key."""
        table = concatenate_tables(self._tables)
        return select_rows(table, table["_key"].argsort()[: self._max_row_count])


def _record_example(examples_by_shape: dict[Hashable, Inputs], inputs: Inputs) -> None:
    """Copy rows of `inputs` if their shape is new: enough for statistics the first time, and later one."""
    if len(examples_by_shape) < _MAX_EXAMPLE_SHAPES and inputs.row_shapes not in examples_by_shape:
        row_count = 1 if examples_by_shape else STATISTICS_ROW_COUNT
        examples_by_shape[inputs.row_shapes] = inputs[:row_count].map_tensors(torch.clone)


def _score_ood_sets(
    in_dist: InDistSamples, setup: ValidationSetup, scorer: Scorer, runner: TaskRunner
) -> dict[str, Table]:
    """Return the score table of each OOD set of `setup`, after checking it against `in_dist`."""
    collective = Collective()
    ood = OODSampler(MAX_SAMPLE_COUNT, collective).build_samples(in_dist, setup)
    tables = {}
    for name, sample in ood.samples.items():
        check_ood_preprocessing(name, sample, in_dist.main_sample, runner.find_nan_outputs)
        (tables[name],) = compute_score_tables([replace(sample, labels=None)], scorer, runner, collective)
    return tables
