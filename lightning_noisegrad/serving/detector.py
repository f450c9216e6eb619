"""The out-of-distribution (OOD) detector that users deploy beside their model."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import fsspec
import numpy as np
import torch
from torch import Tensor, nn

from lightning_noisegrad.adapter.batch_unpacking import Unpack, get_batch_tensors
from lightning_noisegrad.adapter.call_spec import CallSpec
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.data.columns import Table, concatenate_tables, select_rows
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.file_io import write_file_atomically
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.ood_loading import OODSources
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.acceptance import (
    DEFAULT_MAX_ERROR_RATE,
    build_certification_sample,
    compute_gated_log_odds,
)
from lightning_noisegrad.detection.auc import compute_quantile_ranks, is_flagged
from lightning_noisegrad.detection.feature_pooling import FeaturePooling
from lightning_noisegrad.detection.near_duplicates import warn_if_too_few_groups
from lightning_noisegrad.detection.novelty import MAX_FIT_ROWS
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.detection.scores import SCORES, EnsembleMembers, ScoreChoice, Scorer, get_score_name
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.checkpoint_io import load_model_state
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.introspection import get_model_device
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.serving import formats
from lightning_noisegrad.serving.fitted_score import FittedScore
from lightning_noisegrad.serving.fitting import score_reference_batches
from lightning_noisegrad.serving.input_checks import PREPROCESSING_NOTE, describe_expected_inputs
from lightning_noisegrad.serving.model_answer import record_model_answer
from lightning_noisegrad.serving.model_copy import copy_model_for_inference, copy_model_with_checkpoint
from lightning_noisegrad.serving.preprocessing import PreprocessingObjects
from lightning_noisegrad.serving.run_artifacts import find_run_artifacts
from lightning_noisegrad.serving.scan import Scan, scan_inputs
from lightning_noisegrad.serving.serving_module import ServingModule
from lightning_noisegrad.serving.shape_checks import check_batch_dimension
from lightning_noisegrad.serving.weight_fingerprint import compute_weight_fingerprint
from lightning_noisegrad.tasks.registry import TASKS
from lightning_noisegrad.tasks.task import Task
from lightning_noisegrad.tasks.task_runner import TaskRunner

_CUSTOM_FORWARD = "own"  # is saved in place of a `forward=` that cannot be stored as plain values


class UnusualInputDetector(nn.Module):
    """Maps each input to its unusualness: the fraction of reference inputs with a strictly lower OOD score.

    Create one with `from_run`, `fit` or `load`. The model is not part of the detector's `state_dict`, but a
    fingerprint of its weights is, and every call checks it.

    >>> model, inputs = nn.Linear(4, 3), torch.randn(200, 4)
    >>> detector = UnusualInputDetector.fit(model, [inputs])
    >>> detector.flag(torch.full((2, 4), 99.0), false_alarm_rate=0.05)
    tensor([True, True])
    """

    # The sorted float64 reference scores, viewed as int64, so that `.half()` on a parent cannot round them.
    reference: Tensor

    def __init__(
        self,
        model: nn.Module,
        *,
        score: ScoreChoice = "detector",
        forward: Forward | None = None,
        ensemble: EnsembleMembers | None = None,
        layers: Sequence[str] | None = None,
        task: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(layers, str):
            layers = [layers]
        self._layers = list(layers) if layers else layers
        scorer = Scorer([score], ensemble, self._layers)
        self.fitted = FittedScore(get_score_name(score), model, forward, scorer, task)
        self.register_buffer("reference", torch.empty(0, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_resize_reference)

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        batches: Iterable[Any],
        unusual: OODSources | None = None,
        *,
        transform: Transform | None = None,
        unpack: Unpack | None = None,
        datamodule: Any = None,
        **options: Any,
    ) -> Self:
        """Return a detector for the current weights of `model`, with `batches` as the reference inputs.

        Args:
            model: The model to monitor. It is not copied, and its weights must not change afterwards.
            batches: In-distribution batches that the model was not trained on, before any transfer hook.
                `accept` needs their class labels.
            unusual: OOD examples to learn from, in any form that `FisherAUCMonitor` takes.
            transform: Prepares each image, text, row or array of `unusual`.
            unpack: Maps a batch to `(inputs, labels)`.
            datamodule: A datamodule whose transfer hooks preprocess the inputs.
            options: `score` ("novelty" for a detector that learns no examples, another name, or a callable
                from `(model, inputs)` to scores), `forward`, `ensemble`, `layers` and `task`.
        """
        detector = cls(model, **options)
        require(
            unusual is None or detector.score in ("detector", "novelty"),
            f"score={detector.score!r} cannot learn from `unusual`. Leave out one of the two arguments.",
        )
        adapter_options = AdapterOptions(unpack, options.get("forward"), options.get("task"))
        ood_examples = unusual if detector.score == "detector" else None
        reference = score_reference_batches(
            model, batches, adapter_options, detector.fitted.scorer, ood_examples, transform, datamodule
        )
        warn_if_too_few_groups(reference.detection.in_dist_table)
        with reference.adapter.open_runner(model, reference.example_sample.first_group) as runner:
            detector.set_reference(
                runner, reference.detection, reference.example_sample, reference.class_names
            )
        detector.fitted.set_preprocessing(*reference.preprocessing)
        return detector

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        model: nn.Module,
        *,
        datamodule: Any = None,
        unpack: Unpack | None = None,
        **options: Any,
    ) -> Self:
        """Return the detector that `save` wrote to `path`, for a `model` with the weights it was fitted on.

        The file holds no code, so `options` must repeat a custom `forward`, `ensemble` or `score`. For
        `scan`, give a `datamodule` that has transfer hooks, and an `unpack` that computes the model's inputs.
        """
        state_dict = _read_state_dict(path)
        extra_state = formats.upgrade_detector_state(state_dict["_extra_state"])
        extra_state = formats.translate_module_names(extra_state, model)
        state_dict["_extra_state"] = extra_state
        require(
            extra_state["score"] in SCORES or "score" in options,
            f"This detector uses the custom score {extra_state['score']!r}. Pass that callable as `score=`.",
        )
        detector = cls(model, **{"score": extra_state["score"], "layers": extra_state["layers"], **options})
        detector.load_state_dict(state_dict)
        detector.fitted.check_weights(input_count=0)
        if extra_state["pooling"]:
            _check_layers_exist(model, extra_state["pooling"]["layers"])
        detector.fitted.check_model_answer()
        detector.fitted.preprocessing_objects = PreprocessingObjects(datamodule, unpack)
        return detector

    @classmethod
    def from_run(cls, folder: str | os.PathLike, model: nn.Module, **options: Any) -> Self:
        """Return the detector that a run's verdict recommends, on a copy of `model` with its weights.

        Args:
            folder: The run's log directory or its verdict file, as a path or an fsspec URL.
            model: An instance of the run's module, which is left unchanged. It may be untrained, unless the
                run saved no weights.
            options: As for `load`, such as `datamodule`.
        """
        detector_path, weights_path = find_run_artifacts(folder)
        forward = options.get("forward")
        if weights_path:
            model, options["forward"] = copy_model_with_checkpoint(model, forward, weights_path)
        else:
            model, options["forward"] = copy_model_for_inference(model, forward)
        return cls.load(detector_path, model, **options)

    def copy_with_weights(self, state: Mapping[str, Any] | None) -> Self:
        """Return this detector on a copy of its model, into which `state` is loaded if it is given."""
        self.fitted.check_can_be_copied()
        model, forward = copy_model_for_inference(self.model, self.fitted.forward)
        if state:
            load_model_state(model, state)
        detector = type(self)(model, forward=forward)
        detector.load_state_dict(self.state_dict())
        detector.fitted.preprocessing_objects = self.fitted.preprocessing_objects
        return detector

    @property
    def model(self) -> nn.Module:
        """The model whose inputs are scored."""
        return self.fitted.model

    @property
    def score(self) -> str:
        """The name of the OOD score."""
        return self.fitted.name

    @property
    def _reference_scores(self) -> Tensor:
        return self.reference.cpu().view(torch.float64)

    def forward(self, inputs: Any) -> Tensor:
        """Return the unusualness of each input in the batch `inputs`, in [0, 1]."""
        return compute_quantile_ranks(self.raw_scores(inputs), self._reference_scores)

    def flag(self, inputs: Any, false_alarm_rate: float = 0.05) -> Tensor:
        """Return whether each input is OOD. The expected FPR is at most `false_alarm_rate`."""
        self._check_false_alarm_rate(false_alarm_rate)
        return is_flagged(self(inputs), len(self.reference), false_alarm_rate)

    def accept(self, inputs: Any, max_error_rate: float = DEFAULT_MAX_ERROR_RATE) -> Tensor:
        """Return whether each input is not flagged at an FPR of 5%, and its prediction is confident enough.

        With 90% confidence, the error rate among accepted in-distribution inputs is at most `max_error_rate`.
        There is no such bound for OOD inputs.

        Raises:
            SetupError: The reference inputs have no multiclass labels, or cannot certify `max_error_rate`.
                In the latter case, the message names the lowest rate that they can.
        """
        certificate = self.fitted.certify_error_rate(max_error_rate)
        batch = self._read_batch(inputs)
        if len(batch) == 0:
            return torch.empty(0, dtype=torch.bool)
        with self.fitted.open_runner(batch) as runner:
            table = self.fitted.compute_scores(runner, batch)
        log_odds = compute_gated_log_odds(table, table[self.score], self._reference_scores)
        return log_odds > certificate.threshold

    def raw_scores(self, inputs: Any) -> Tensor:
        """Return the float64 OOD score of each input. It is infinite where the model's output is NaN."""
        batch = self._read_batch(inputs)
        if len(batch) == 0:
            return torch.empty(0, dtype=torch.float64)
        with self.fitted.open_runner(batch) as runner:
            return self.fitted.compute_scores(runner, batch)[self.score]

    def scan(
        self,
        inputs: Any,
        transform: Transform | None = None,
        false_alarm_rate: float = 0.05,
        max_error_rate: float | None = None,
    ) -> Scan:
        """Score and flag a directory, files, texts, a table, a dataset or a tensor, one batch at a time.

        `inputs` and `transform` are like `unusual` and `transform` of `fit`, and the transfer hooks apply.
        Preprocessing that differs from that of training raises a `SetupError`. An input that the detector was
        fitted on gets the score of a fit without it. With `max_error_rate`, each row has `is_accepted`, as
        from `accept`.
        """
        self._check_false_alarm_rate(false_alarm_rate)
        certificate = None if max_error_rate is None else self.fitted.certify_error_rate(max_error_rate)
        return scan_inputs(
            self.fitted, self._reference_scores, inputs, transform, false_alarm_rate, certificate
        )

    def for_serving(self, max_error_rate: float | None = None) -> ServingModule:
        """Return a plain module with its own copy of the weights, from inputs to `(logits, unusualness)`.

        It takes one forward pass, and can be exported, compiled, and cast to half precision. With
        `max_error_rate`, it has a third output, `is_accepted`: the result of `accept`.
        """
        fitted = self.fitted
        require(
            fitted.scorer.scores[self.score].can_be_served,
            f"The score {self.score!r} needs gradients or further passes, and so cannot be served in one "
            "forward pass. Fit the detector with the default score.",
        )
        fitted.check_weights(input_count=MAX_FIT_ROWS)  # enough inputs to verify every byte
        output = fitted.metadata["output"]
        require(output, "This detector is of format 1, which cannot be served. Fit it again.")
        require(not output.get("takes_graphs"), "Graphs cannot be served. Call the detector itself.")
        fitted.check_can_be_copied()
        if (fitted.metadata["inputs"] or {}).get("raw") is not None:  # up to format 4
            fitted.warn_once(f"{PREPROCESSING_NOTE} So does the served module.")
        certificate = None if max_error_rate is None else fitted.certify_error_rate(max_error_rate)
        return ServingModule(fitted, self._reference_scores, certificate).to(get_model_device(fitted.model))

    def save(self, path: str | os.PathLike) -> None:
        """Write the detector, without the model's weights, atomically to a local path or an fsspec URL."""
        buffer = io.BytesIO()
        torch.save(self.state_dict(), buffer)
        write_file_atomically(path, buffer.getvalue())

    def get_extra_state(self) -> dict[str, Any]:
        """Return everything but `reference`, as plain values and tensors."""
        fitted = self.fitted
        return {
            **fitted.metadata,
            **{name: fit.to_dict() for name, fit in fitted.fits.items()},
            "format": formats.FORMAT,
            "score": self.score,
            "layers": self._layers,
            "pooling": asdict(fitted.scorer.pooling) if fitted.scorer.pooling else None,
            "task": (fitted.task.name, asdict(fitted.task)) if isinstance(fitted.task, Task) else None,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_extra_state`, which may be of an earlier format."""
        state = formats.upgrade_detector_state(state)
        fitted = self.fitted
        if self.score == "detector" and state["score"] == "novelty":  # It was fitted without OOD examples.
            fitted.name = "novelty"
        require(
            state["score"] == self.score and state["layers"] == self._layers,
            f"The state_dict was saved with score={state['score']!r} and layers={state['layers']}, but this "
            f"detector has score={self.score!r} and layers={self._layers}. Use the same values.",
        )
        if state["task"]:
            task_name, task_fields = state["task"]
            fitted.task = TASKS[task_name](**task_fields)
        saved_call = (state["output"] or {}).get("call")
        if saved_call and fitted.forward is None:
            require(
                saved_call != _CUSTOM_FORWARD,
                "This detector was fitted with a custom `forward=`. Pass the same one.",
            )
            fitted.forward = CallSpec.from_state(**saved_call).forward
        fitted.fits = {
            name: formats.restore_fitted_score(name, state[name]) for name in SCORES if state.get(name)
        }
        fitted.scorer.pooling = FeaturePooling(**state["pooling"]) if state["pooling"] else None
        fitted.metadata = {key: state[key] for key in state.keys() - SCORES}
        fitted.checksum = None

    def set_reference(
        self,
        runner: TaskRunner,
        detection: DetectionScores,
        sample: Sample,
        class_names: Sequence[str] | None,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        """Take the fitted scores and the reference scores from `detection`.

        Args:
            runner: An open runner with the weights that computed `detection`.
            detection: The scores of `self.fitted.scorer`.
            sample: In-distribution inputs, from which the expected shapes and value range are taken.
            class_names: The names of the predictions in `scan`.
            weights: The state dict that was scored, if it differs from the model's.
        """
        fitted = self.fitted
        fitted.task = runner.task
        fitted.fits = detection.fits
        if self.score == "detector" and "detector" not in fitted.fits:
            fitted.name = "novelty"
        self.reference = detection.in_dist_table[self.score].double().sort().values.view(torch.int64)
        fitted.metadata = {
            "reconnect": True,
            "fingerprint": compute_weight_fingerprint(fitted.model.state_dict(), weights or {}),
            "inputs": describe_expected_inputs(sample),
            "model_answer": record_model_answer(runner, sample),
            "class_names": [str(name) for name in class_names] if class_names else class_names,
            "acceptance": build_certification_sample(detection, self.score),
            "known": _select_fitted_rows(detection, self.score),
            "output": {
                "takes_graphs": sample.first_group.is_packed,
                "ending": runner.logit_extractor.output_kind,
                "call": _serialize_forward(fitted.forward),
                "can_be_copied": not runner.replica.in_place,
            },
        }

    def _read_batch(self, inputs: Any) -> Inputs:
        require(
            get_batch_tensors(inputs),
            f"Found no tensor in the inputs (a {type(inputs).__name__}). Give a batch as the model takes it, "
            "or call `scan` for files, texts and datasets.",
        )
        check_batch_dimension(self.fitted.metadata.get("inputs"), inputs)
        return Inputs.from_value(inputs)

    def _check_false_alarm_rate(self, false_alarm_rate: float) -> None:
        reference_count = len(self.reference)
        require(
            1 / (reference_count + 1) <= false_alarm_rate < 1,
            f"With {reference_count} reference inputs `false_alarm_rate` must lie in "
            f"[1/{reference_count + 1}, 1), but it is {false_alarm_rate}. "
            "For a lower rate, fit on more inputs.",
        )


def _read_state_dict(path: str | os.PathLike) -> dict[str, Any]:
    with fsspec.open(os.fspath(path), "rb", expand=False) as file:
        try:
            state_dict = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise SetupError(f"{path} is damaged, or is not a saved detector. Copy it again.") from error
    is_detector = isinstance(state_dict, dict) and "_extra_state" in state_dict
    require(is_detector, f"{path} is not a saved detector. Give a file that `save` wrote.")
    return state_dict


def _check_layers_exist(model: nn.Module, layer_names: Iterable[str]) -> None:
    missing_names = set(layer_names) - dict(model.named_modules()).keys()
    if missing_names:
        raise SetupError(
            f"This model has no layer {min(missing_names)!r}. Pass the module that the detector was fitted "
            "on, and not a network inside it or a wrapper around it."
        )


def _select_fitted_rows(detection: DetectionScores, score_name: str) -> Table:
    """Return the hash and the leave-one-out scores of each distinct input that was fitted on."""
    table = concatenate_tables([detection.in_dist_table, *detection.ood_tables.values()])
    # A corrupted input has the hash of its original, which comes first and so is the one that is kept.
    _, first_indices = np.unique(table["_content"].numpy(), return_index=True)
    table = select_rows(table, torch.tensor(first_indices))
    return {column: table[column] for column in ("_content", score_name, "_resemblance") if column in table}


def _serialize_forward(forward: Forward | None) -> dict[str, Any] | str | None:
    """Return None for the default call, the plain values of a `CallSpec`, or else `_CUSTOM_FORWARD`."""
    if forward in (None, call_model):
        return None
    call_spec = getattr(forward, "__self__", None)
    if not isinstance(call_spec, CallSpec):
        return _CUSTOM_FORWARD
    if call_spec.is_default_call:
        return None
    return call_spec.to_state() or _CUSTOM_FORWARD


def _resize_reference(detector: UnusualInputDetector, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Give the `reference` buffer its saved length, since `load_state_dict` requires equal shapes."""
    if f"{prefix}reference" in state:
        detector.reference = torch.empty_like(state[f"{prefix}reference"])
