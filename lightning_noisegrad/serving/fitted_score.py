"""A fitted OOD score together with its model, whose weights are verified at every use."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.hashing import find_hash_indices, hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.detection.selective_risk import Certificate, certify_lowest_rate, certify_threshold
from lightning_noisegrad.errors import NoiseGradWarning, SetupError, require
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.serving.input_checks import build_example_inputs, describe_input_mismatch
from lightning_noisegrad.serving.model_answer import build_probe_inputs, check_model_answer
from lightning_noisegrad.serving.preprocessing import PreprocessingObjects, StoredPreprocessing
from lightning_noisegrad.serving.weight_fingerprint import (
    WeightChecksum,
    has_fingerprint,
    list_weight_tensors,
)
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task import Task
from lightning_noisegrad.tasks.task_runner import TaskRunner


@dataclass
class FittedScore:
    """The detector's state. It is not an `nn.Module`, so that casts and `state_dict` do not reach the model.

    Attributes:
        name: The name of the score.
        model: The classifier.
        forward: Maps `(module, inputs)` to the output, or None for the default call.
        scorer: Computes the columns from which the score is derived.
        task: The model's task. Until the score is fitted or loaded, it is the user's `task=`.
        metadata: The plain values that are saved with the detector, such as the weight fingerprint.
        fits: The fitted modules by score name, in the order in which they add their columns.
        preprocessing_objects: The user's code that `scan` needs beside the model.
        checksum: That of the weights when their fingerprint was last verified.
        idle_runners: Runners that can be reused while `checksum` holds.
        emitted_warnings: The messages that `warn_once` has given.
    """

    name: str
    model: nn.Module
    forward: Forward | None
    scorer: Scorer
    task: Task | str | None
    metadata: dict[str, Any] = field(default_factory=dict)
    fits: dict[str, Any] = field(default_factory=dict)
    preprocessing_objects: PreprocessingObjects = field(default_factory=PreprocessingObjects)
    checksum: WeightChecksum | None = None
    idle_runners: list[TaskRunner] = field(default_factory=list)
    emitted_warnings: set[str] = field(default_factory=set)

    def __getstate__(self) -> dict[str, Any]:
        # The run's pipeline refers to its datasets and its Trainer.
        objects = replace(self.preprocessing_objects, pipeline=None)
        return {**vars(self), "checksum": None, "idle_runners": [], "preprocessing_objects": objects}

    @property
    def stored_preprocessing(self) -> StoredPreprocessing:
        """What the training run showed. Up to format 4 that is only the form of the model's inputs."""
        if self.metadata["pipeline"]:
            return StoredPreprocessing(**self.metadata["pipeline"])
        if self.metadata["inputs"]:
            return StoredPreprocessing.from_inputs(build_example_inputs(self.metadata["inputs"]), self.model)
        return StoredPreprocessing()

    def set_preprocessing(self, stored: StoredPreprocessing, objects: PreprocessingObjects) -> None:
        """Take the result of `record_preprocessing`."""
        self.metadata["pipeline"] = asdict(stored)
        self.preprocessing_objects = objects

    def check_model_answer(self) -> None:
        """Raise a `SetupError` if the model's logits for the stored probe differ from the run's."""
        answer = self.metadata["model_answer"]
        if answer:
            with self.open_runner(build_probe_inputs(answer)) as runner:
                check_model_answer(runner, answer)

    def compute_scores(
        self, runner: TaskRunner, inputs: Inputs, labels: Any = None, captions: Any = None
    ) -> Table:
        """Return the score table of `inputs`. The column `name` is float64, with infinity for NaN."""
        table = self.scorer.compute_table(runner, inputs, labels, captions)
        is_nan_row = self.scorer.find_nan_rows(table)
        for fit in self.fits.values():
            table |= fit(table)
        scores = table[self.name].double()
        return {**table, self.name: scores.masked_fill(is_nan_row | scores.isnan(), torch.inf)}

    def compute_held_out_scores(
        self, runner: TaskRunner, inputs: Inputs, labels: Tensor | None, captions: CaptionTable
    ) -> Table:
        """Like `compute_scores`, but an input that was fitted on gets its stored leave-one-out score."""
        table = self.compute_scores(runner, inputs, labels, captions)
        fitted_rows = self.metadata["known"]
        if fitted_rows:
            indices = find_hash_indices(hash_rows(inputs).cpu(), fitted_rows["_content"].cpu())
            is_fitted = indices >= 0
            for column in fitted_rows.keys() & table.keys():
                table[column][is_fitted] = fitted_rows[column].cpu()[indices[is_fitted]].to(table[column])
        return table

    def certify_error_rate(self, max_error_rate: float) -> Certificate:
        """Return the certificate for `max_error_rate`, or raise a `SetupError` that says why it has none."""
        require(0 < max_error_rate < 1, f"`max_error_rate` must lie in (0, 1), but it is {max_error_rate}.")
        self._check_is_fitted()
        task_name = getattr(self.task, "name", Multiclass.name)  # Format 1 stored no task.
        require(
            task_name == Multiclass.name,
            f"`max_error_rate` needs a multiclass model, but the task is {task_name!r}. Use `flag` instead.",
        )
        sample = self.metadata["acceptance"]
        require(
            sample,
            "`max_error_rate` cannot be certified, since this detector was fitted without class labels or "
            "saved before format 5. Fit it again, on batches that have labels.",
        )
        certificate = certify_threshold(**sample, max_error_rate=max_error_rate)
        if certificate:
            return certificate
        lowest = certify_lowest_rate(**sample)
        remedy = "No rate can be certified. Check the labels, and fit on more labelled inputs."
        if lowest:
            remedy = (
                f"The lowest rate that can be certified is {100 * lowest.max_error_rate:g}%. Pass "
                f"`max_error_rate={lowest.max_error_rate}`, or fit on more labelled inputs."
            )
        raise SetupError(
            f"An error rate of {100 * max_error_rate:g}% cannot be certified on {len(sample['is_error'])} "
            f"labelled inputs (without flagged ones and near-duplicates), of which "
            f"{int(sample['is_error'].sum())} are misclassified. {remedy}"
        )

    @contextmanager
    def open_runner(self, inputs: Inputs) -> Iterator[TaskRunner]:
        """Check the weights and `inputs`, and yield a runner that no other thread is using.

        Runners are reused, since a new one copies and traces the model.
        """
        self.check_weights(len(inputs))
        if self.metadata["inputs"]:
            self.warn_once(describe_input_mismatch(self.metadata["inputs"], inputs))
        # `check_weights` replaces the list if the weights change, which then discards this runner too.
        idle_runners = self.idle_runners
        idle_runner = None
        with suppress(IndexError):  # Testing the length first would race with other threads.
            idle_runner = idle_runners.pop()
        if idle_runner:
            runner_context = idle_runner.activate()
        else:
            runner_context = TaskRunner.open(
                self.model, inputs, self.forward, task=self.task, bypass_barriers=self.metadata["reconnect"]
            )
        with runner_context as runner:
            yield runner
        if runner.has_weights:
            idle_runners.append(runner)

    def check_weights(self, input_count: int) -> None:
        """Raise `SetupError` if the model's weights differ from those that the score was fitted on.

        After the first call, the cost of the check is proportional to `input_count`. See `WeightChecksum`.
        """
        self._check_is_fitted()
        tensors = list_weight_tensors(self.model)
        checksum = self.checksum  # Another thread may reset the attribute.
        if checksum and checksum.is_unchanged(tensors, input_count):
            return
        self.checksum = None
        self.idle_runners = []
        require(
            has_fingerprint(self.metadata["fingerprint"], self.model),
            "The model's weights are not those that this detector was fitted to, so its reference scores do "
            "not apply. Load those weights, or fit the detector again.",
        )
        self.checksum = WeightChecksum(tensors)

    def check_can_be_copied(self) -> None:
        """Raise `SetupError` if a copy of the model would still run the original's layers."""
        require(
            self.metadata["output"]["can_be_copied"],
            "The model or `forward=` reaches its layers through a global variable, so it cannot be copied. "
            "Let it use `self`, or its `module` argument.",
        )

    def warn_once(self, message: str | None) -> None:
        """Give `message` as a `NoiseGradWarning`, unless it is empty or has been given before."""
        if message and message not in self.emitted_warnings:
            self.emitted_warnings.add(message)
            warnings.warn(message, NoiseGradWarning, stacklevel=2)

    def _check_is_fitted(self) -> None:
        require(self.metadata.get("fingerprint"), "This detector has no reference. Use `fit` or `load`.")
