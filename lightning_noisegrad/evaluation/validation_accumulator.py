"""Accumulating the model's metric, the data's fingerprint and a sample of inputs over one validation pass."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisegrad.adapter.in_dist_sampling import InDistSampler
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.output_spec import FEATURES_TASK, OutputSpec
from lightning_noisegrad.adapter.step_tracer import StepTracer
from lightning_noisegrad.calibration.drop_estimators import CleanBaseline
from lightning_noisegrad.data.columns import Table, concatenate_tables, select_rows
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.loader_order import LoaderOrder
from lightning_noisegrad.data.tensor_tree import infer_batch_size
from lightning_noisegrad.errors import SetupError
from lightning_noisegrad.evaluation.data_fingerprint import Fingerprint, build_fingerprint, describe_shape
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.segmentation import Segmentation

_MAX_PENDING_BYTES = 2**25  # of logits that are buffered on the device


class BatchObservation(NamedTuple):
    """What was read from a batch before its step, in place of a copy of the batch.

    A floating-point main tensor of `inputs` is the batch's own, so the step may have changed its values.
    """

    inputs: Inputs
    labels: Tensor | None
    hashes: Tensor


class _PendingBatch(NamedTuple):
    logits: Tensor
    labels: Tensor  # before `OutputSpec.convert_labels`
    hashes: Tensor
    dataset_indices: Tensor


@dataclass(frozen=True)
class RankSummary:
    """What one rank has accumulated. `shape` is empty if it had no batch."""

    task_name: str
    shape: str
    hash_sum: int
    tables: list[Table]
    metric_state: Any
    loss_totals: Tensor
    is_sampling: bool
    is_adapter_final: bool
    has_misread_labels: bool


class ValidationAccumulator:
    """Takes the batches of one validation pass on one rank.

    Logits are buffered on their device and reduced in bulk, so that no batch forces a host synchronization.

    Args:
        capacity: The maximum number of inputs to sample, or 0 for none.
        restored_hashes: The hash of each input of an earlier sample by dataset index, to reproduce it.

    Attributes:
        adapter: The adapter, whose task is updated if later labels contradict the first ones.
        sampler: Holds the sampled inputs.
        has_misread_labels: Whether earlier masks were read with 255 as foreground, and later ones showed that
            it marks pixels to ignore. The results are then invalid.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        options: AdapterOptions,
        loader: Any,
        capacity: int,
        restored_hashes: Mapping[int, int] | None = None,
    ) -> None:
        self.adapter = adapter
        self.sampler = InDistSampler(loader, capacity, adapter.task.class_count, restored_hashes)
        self.has_misread_labels = False
        self._options = options
        self._shape = ""
        self._hashes: list[Tensor] = []
        self._pending_batches: list[_PendingBatch] = []
        self._tables: list[Table] = []  # one row for each input that counts in the metric
        self._metric_state: Any = 0
        self._loss_totals = torch.zeros(2, dtype=torch.float64)

    @property
    def needs_input_values(self) -> bool:
        """Whether `add_batch` needs more of a batch than `observe_batch` keeps, even if it has the logits."""
        # The user's `unpack` may edit the batch that it is given.
        has_custom_inputs = self._options.unpack is not None or self.adapter.input_module_name is not None
        return self.sampler.is_sampling or has_custom_inputs

    def observe_batch(self, batch: Any) -> BatchObservation:
        """Hash the inputs of `batch` and copy its labels, before a step that may edit them."""
        inputs, labels = self.adapter.read_batch(batch)
        main_tensor = inputs.main_tensor
        inputs = inputs.map_tensors(
            lambda tensor: tensor if tensor is main_tensor and tensor.is_floating_point() else tensor.clone()
        )
        return BatchObservation(inputs, None if labels is None else labels.clone(), hash_rows(inputs))

    def add_batch(
        self, batch: Any, step: StepTracer | None, predict_logits: Callable[[Inputs], Tensor]
    ) -> None:
        """Accumulate `batch`, which may be the result of `observe_batch` unless `needs_input_values`.

        `predict_logits` is called only if the trace `step` has no logits.
        """
        if isinstance(batch, BatchObservation):
            inputs, batch_labels, hashes = batch
            loss_labels = self.adapter.find_loss_labels(step, len(inputs))
            labels = batch_labels if loss_labels is None else loss_labels
        else:
            inputs, labels = self.adapter.read_batch(batch, step)
            hashes = hash_rows(inputs)
        if self.adapter.input_module_name is not None and len(inputs) != infer_batch_size(batch):
            # The step changes the number of rows, so they no longer correspond to dataset indices.
            self.sampler.order = LoaderOrder(None, is_fixed=False)
        indices = self.sampler.assign_dataset_indices(len(inputs))
        if self.adapter.input_module_name is not None:
            self.sampler.record_batch(batch, indices)
        if not self._shape:
            self._shape = describe_shape(inputs)
        row_count = len(indices)  # without a distributed sampler's padding
        if not row_count:
            return
        hashes = hashes[:row_count]
        self._hashes.append(hashes)

        converted_labels = None
        if labels is not None and self.adapter.task.is_prediction:
            with self._fall_back_on_setup_error():
                labels = labels[:row_count].clone()
                self._update_task(labels)
                if self.sampler.is_sampling:
                    converted_labels = self.adapter.output_spec.convert_labels(labels)
                logits = self.adapter.get_recorded_logits(inputs, step)
                if logits is None:
                    logits = predict_logits(inputs)
                self._buffer_batch(_PendingBatch(logits[:row_count], labels, hashes, indices))
        self.sampler.add_rows(inputs, converted_labels, hashes, indices)

    def compute_summary(self, collective: Collective) -> tuple[Fingerprint, CleanBaseline | None]:
        """Return the data's fingerprint, and the model's results over all ranks or None without labels.

        All ranks must call it after their last batch. Their adapters then have the same task.
        """
        return self.merge_summaries(collective.all_gather(self.build_rank_summary()))

    def build_rank_summary(self) -> RankSummary:
        """Return what this rank has accumulated, after its last batch."""
        with self._fall_back_on_setup_error():
            self._reduce_pending_batches()
        return RankSummary(
            task_name=self.adapter.task.name,
            shape=self._shape,
            hash_sum=int(torch.cat(self._hashes).sum()) if self._hashes else 0,
            tables=self._tables,
            metric_state=self._metric_state,
            loss_totals=self._loss_totals,
            is_sampling=self.sampler.is_sampling,
            is_adapter_final=self.adapter.is_final,
            has_misread_labels=self.has_misread_labels,
        )

    def merge_summaries(self, summaries: Sequence[RankSummary]) -> tuple[Fingerprint, CleanBaseline | None]:
        """Return the result of `compute_summary`, given the `summaries` of all ranks."""
        summaries = _select_distinct_shards(summaries)
        if len({summary.task_name for summary in summaries}) > 1:
            self._fall_back_to_features("The ranks' labels suggest different tasks.")
        order = self.sampler.order
        hash_sums = torch.tensor([summary.hash_sum for summary in summaries])
        fingerprint = build_fingerprint(summaries[0].shape, order.length, hash_sums)

        tables = [table for summary in summaries for table in summary.tables if len(table["content"])]
        if not (tables and self.adapter.task.is_prediction):
            return fingerprint, None
        rows = concatenate_tables(tables)
        rows = select_rows(rows, rows["position"].argsort(stable=True))
        if order.is_fixed and "label" in rows:
            fingerprint["label_hash"] = int(hash_rows(Inputs.from_value(rows["label"][None])))
        metric_state = reduce(operator.add, [summary.metric_state for summary in summaries])
        metric = self.adapter.task.compute_metric(metric_state)
        mean_loss = compute_mean_loss([summary.loss_totals for summary in summaries])
        return fingerprint, CleanBaseline(metric, rows, mean_loss)

    def _buffer_batch(self, batch: _PendingBatch) -> None:
        self._pending_batches.append(batch)
        if len(self._pending_batches) * batch.logits.nbytes > _MAX_PENDING_BYTES:
            self._reduce_pending_batches()

    def _reduce_pending_batches(self) -> None:
        batches = self._pending_batches
        self._pending_batches = []
        for _, same_shape_batches in groupby(batches, key=lambda batch: [x.shape[1:] for x in batch]):
            columns = zip(*same_shape_batches, strict=True)
            self._reduce_batch(_PendingBatch(*map(torch.cat, columns)))

    def _reduce_batch(self, batch: _PendingBatch) -> None:
        """Add `batch` to the metric and the loss. Rows with NaN logits or no label are not in the metric."""
        task = self.adapter.task
        labels = self.adapter.output_spec.convert_labels(batch.labels)
        logits = batch.logits.to(labels.device)
        outcomes = task.compute_outcomes(logits, labels).cpu()
        has_nan = logits.flatten(1).amax(1).isnan().cpu()
        is_valid = ~(has_nan | task.compute_errors(outcomes).isnan())
        self._metric_state = self._metric_state + task.compute_metric_state(outcomes[is_valid])
        self._loss_totals = self._loss_totals + task.sum_losses(logits, labels)
        rows = {"content": batch.hashes.cpu(), "position": batch.dataset_indices}
        if isinstance(task, Multiclass):
            rows |= {"margin": task.compute_margins(logits, labels), "label": labels}
        self._tables.append(select_rows(rows, is_valid))

    def _update_task(self, labels: Tensor) -> None:
        previous_task = self.adapter.task
        task = previous_task.update_from_labels(labels)
        if task == previous_task:
            return
        self.adapter = replace(self.adapter, output_spec=replace(self.adapter.output_spec, task=task))
        if isinstance(previous_task, Segmentation) and previous_task.white is not None:
            self.has_misread_labels = True

    @contextmanager
    def _fall_back_on_setup_error(self) -> Iterator[None]:
        """Switch to the task "features" if labels do not fit the task, unless the user has set `task=`."""
        try:
            yield
        except SetupError as error:
            if self._options.task:
                raise
            self._fall_back_to_features(str(error))

    def _fall_back_to_features(self, reason: str) -> None:
        self.adapter = replace(
            self.adapter, output_spec=OutputSpec(FEATURES_TASK), is_final=True, fallback_reason=reason
        )
        self._pending_batches = []


def _select_distinct_shards(summaries: Sequence[RankSummary]) -> list[RankSummary]:
    """Return one summary for each distinct shard of the data."""
    shards = [summary for summary in summaries if summary.shape]
    if all(shard.hash_sum == shards[0].hash_sum for shard in shards):
        return shards[:1]  # without a distributed sampler, each rank has all the data
    return shards


def compute_mean_loss(totals_by_rank: Sequence[Tensor]) -> float | None:
    """Return the mean of each rank's `Task.sum_losses`, or None if it has no labels or is not finite."""
    loss_sum, label_count = torch.stack(list(totals_by_rank)).sum(0)
    mean_loss = loss_sum / label_count
    return float(mean_loss) if mean_loss.isfinite() else None
