"""The registry of OOD scores, and the `Scorer` that computes them.

Every score is one float64 per input, and is higher for inputs that are more likely out-of-distribution.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.columns import Table, concatenate_tables, move_table_to_cpu
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.tensor_ops import upload_tensor
from lightning_noisegrad.detection.feature_pooling import FeaturePooling
from lightning_noisegrad.detection.mean_entropy import compute_dropout_entropy, compute_ensemble_entropy
from lightning_noisegrad.detection.novelty import NoveltyScore
from lightning_noisegrad.detection.outlier_exposure import OutlierExposureHead
from lightning_noisegrad.detection.profile import ProfileScore
from lightning_noisegrad.errors import require
from lightning_noisegrad.fisher.fisher_pass import FisherPass, FisherStrategyCache
from lightning_noisegrad.model.checkpoint_io import read_checkpoint
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.distributions import to_float64
from lightning_noisegrad.tasks.task import NO_DISTRIBUTION_MESSAGE, Task
from lightning_noisegrad.tasks.task_runner import TaskRunner

ScoreChoice = str | Callable[[nn.Module, Any], Tensor]
ScoreChoices = Sequence[ScoreChoice] | Mapping[str, ScoreChoice]
EnsembleMembers = Sequence[nn.Module | str | os.PathLike]

_SUBSAMPLED_LOGIT_COUNT = 32


@dataclass(frozen=True)
class ScoreSpec:
    """How one score is computed.

    Attributes:
        source: What the score is computed from: the logits, the pooled layer inputs, the Fisher pass, or
            extra forward passes that `function` runs.
        function: Returns the score. It takes the task's distribution if `source` is "logits", and
            `(runner, inputs)` if it is "extra passes".
        fitted_class: For a score that is fitted on in-distribution inputs, a class with the methods
            `fit(in_dist_table, ood_tables)`, `to_dict` and `from_dict`. Its instances map a table to new
            columns.
        needs_distribution: Whether the task must have class probabilities.
    """

    source: Literal["logits", "layers", "fisher pass", "extra passes"]
    function: Callable[..., Tensor] | None = None
    fitted_class: Any = None
    needs_distribution: bool = True

    @property
    def can_be_served(self) -> bool:
        """Whether one forward pass gives the score, as `for_serving` requires."""
        return self.source in ("logits", "layers")


def _get_statistic(name: str, distribution: Any) -> Tensor:
    """`torch.compile` cannot trace `operator.attrgetter`, and a lambda cannot be pickled."""
    return getattr(distribution, name)


# Scores are fitted in this order, and `detector` uses the columns of `novelty`.
SCORES = {
    "novelty": ScoreSpec("layers", fitted_class=NoveltyScore, needs_distribution=False),
    "detector": ScoreSpec("layers", fitted_class=OutlierExposureHead, needs_distribution=False),
    "fisher": ScoreSpec("fisher pass"),
    "gain": ScoreSpec("fisher pass"),
    "profile": ScoreSpec("fisher pass", fitted_class=ProfileScore),
    "entropy": ScoreSpec("logits", partial(_get_statistic, "log_entropy")),
    "error_probability": ScoreSpec("logits", partial(_get_statistic, "log_error_probability")),
    "energy": ScoreSpec("logits", partial(_get_statistic, "energy")),
    "dropout_entropy": ScoreSpec("extra passes", partial(compute_dropout_entropy, gaussian=False)),
    "gaussian_dropout_entropy": ScoreSpec("extra passes", partial(compute_dropout_entropy, gaussian=True)),
    "ensemble_entropy": ScoreSpec("extra passes"),  # `_resolve_score` adds the function, with its members
}

_DETECTOR_SCORES = {name: SCORES[name] for name in ("novelty", "detector")}


def get_score_name(score: ScoreChoice) -> str:
    """Return the name under which `score` is logged: the string itself, or the callable's name."""
    if isinstance(score, str):
        return score
    return getattr(score, "__name__", type(score).__name__).strip("<>")


def subsample_logits(logits: Tensor) -> Tensor:
    """Return 32 evenly spaced logits of each input, which suffice to detect a change of the weights."""
    flat = logits.flatten(1)
    steps = torch.arange(_SUBSAMPLED_LOGIT_COUNT, device=flat.device)
    return flat[:, steps * flat.shape[1] // _SUBSAMPLED_LOGIT_COUNT].nan_to_num(0, 0, 0)


class Scorer:
    """Computes several scores, which share their forward and backward passes.

    Args:
        scores: Names of built-in scores and callables, optionally in a mapping by name. Either of `novelty`
            and `detector` implies the other.
        ensemble: The members for `ensemble_entropy`.
        layers: Module or parameter names that the Fisher form is limited to.
    """

    def __init__(
        self,
        scores: ScoreChoices,
        ensemble: EnsembleMembers | None = None,
        layers: Sequence[str] | None = None,
    ) -> None:
        self.scores = {
            name: _resolve_score(name, score, ensemble) for name, score in _to_named_scores(scores).items()
        }
        if self.scores.keys() & _DETECTOR_SCORES:
            self.scores |= _DETECTOR_SCORES
        self.pooling: FeaturePooling | None = None  # selected on the first inputs, unless it is restored
        self._fisher_layers = layers
        self._strategy_cache = FisherStrategyCache()

    def get_scores_for_task(self, task: Task) -> dict[str, ScoreSpec]:
        """Return the scores that are defined for `task`.

        If none is, a task without predictions gets `novelty` and `detector`, and any other a `SetupError`.
        """
        scores = {
            name: spec
            for name, spec in self.scores.items()
            if task.has_distribution or not spec.needs_distribution
        }
        require(scores or not task.is_prediction, NO_DISTRIBUTION_MESSAGE)
        return scores or _DETECTOR_SCORES

    def compute_table(
        self,
        runner: TaskRunner,
        inputs: Inputs,
        labels: Tensor | None = None,
        captions: CaptionTable | None = None,
    ) -> Table:
        """Return a table on the CPU with one row for each input.

        It has a column for each score or, for a fitted score, the feature columns that the fit needs. Logits
        may be large, so the table has only the columns that `_compute_logit_columns` derives from them.
        """
        scores = self.get_scores_for_task(runner.task)
        sources = {spec.source for spec in scores.values()}
        compute_logit_columns = partial(_compute_logit_columns, runner.task, scores, captions)
        if "layers" in sources and not self.pooling:
            self.pooling = FeaturePooling.from_example(runner, inputs)
        pooling = self.pooling or FeaturePooling({}, None)

        def compute_chunk(chunk: Inputs, rows: slice) -> Table:
            with runner.disable_tf32():
                features = pooling.compute_features(runner, chunk)
            chunk_labels = None if labels is None else labels[rows]
            return compute_logit_columns(features.pop("logits"), chunk_labels) | features

        if "fisher pass" in sources:
            fisher_pass = FisherPass(
                runner,
                self._fisher_layers,
                include_profile="profile" in scores,
                strategy_cache=self._strategy_cache,
                pooling_hook=partial(pooling.record_features, runner.model) if self.pooling else None,
                compute_logit_columns=compute_logit_columns,
            )
            table = fisher_pass(inputs, labels)
        else:
            table = move_table_to_cpu(concatenate_tables(runner.map_input_chunks(compute_chunk, inputs)))
        for name, spec in scores.items():
            if spec.source == "extra passes" and spec.function:
                table[name] = spec.function(runner, inputs).cpu().double()
        return table

    def find_nan_rows(self, table: Table) -> Tensor:
        """Return a boolean mask of the rows of `table` in which the logits or any score are NaN."""
        columns = ("_centered_energy", "fisher", *self.scores)
        return torch.stack([table[name].isnan() for name in columns if name in table]).any(0)


def _to_named_scores(scores: ScoreChoices) -> Mapping[str, ScoreChoice]:
    if isinstance(scores, Mapping):
        return scores
    choices = [scores] if isinstance(scores, str) or callable(scores) else scores
    names = [get_score_name(score) for score in choices]
    require(
        len(set(names)) == len(names),
        f"`scores` has duplicate names: {names}. Pass a dict from unique names to scores.",
    )
    return dict(zip(names, choices, strict=True))


def _resolve_score(name: str, score: ScoreChoice, ensemble: EnsembleMembers | None) -> ScoreSpec:
    if callable(score):
        require(name not in SCORES, f"The name {name!r} is taken by a built-in score. Rename your score.")
        return ScoreSpec("extra passes", partial(_compute_user_score, name, score), needs_distribution=False)
    require(score in SCORES, f"Unknown score {score!r}. Pass a callable, or one of {list(SCORES)}.")
    require(name == score, f"The built-in score {score!r} cannot be renamed to {name!r}.")
    if score != "ensemble_entropy":
        return SCORES[score]
    require(ensemble, "`ensemble_entropy` needs `ensemble=`: a list of models or checkpoint paths.")
    members = [
        member if isinstance(member, nn.Module) else read_checkpoint(member)["state_dict"]
        for member in ensemble or ()
    ]
    return ScoreSpec("extra passes", partial(compute_ensemble_entropy, members))


def _compute_logit_columns(
    task: Task,
    scores: Mapping[str, ScoreSpec],
    captions: CaptionTable | None,
    logits: Tensor,
    labels: Tensor | None,
) -> Table:
    """Return the columns that depend only on one chunk's `logits` and `labels`.

    They are `_centered_energy` and `_subsampled_logits`; with `captions`, `_caption` (an index
    into it); with `labels`, `_outcomes`; and for a classifier `_confidence`, `_margin` and the logit scores.
    """
    table = {
        "_centered_energy": task.compute_centered_energy(to_float64(logits)),
        "_subsampled_logits": subsample_logits(logits),
    }
    table |= compute_label_columns(task, captions, logits, labels)
    if task.has_distribution:
        distribution = task.build_distribution(logits)
        table["_confidence"] = distribution.confidence
        table["_margin"] = distribution.margin
        for name, spec in scores.items():
            if spec.source == "logits" and spec.function:
                table[name] = spec.function(distribution)
    return table


def compute_label_columns(
    task: Task, captions: CaptionTable | None, logits: Tensor, labels: Tensor | None
) -> Table:
    """Return the columns that need `captions` or `labels`: `_caption`, `_outcomes` and `_label_margin`."""
    table = {}
    if captions:
        table["_caption"] = captions.add_batch(logits, labels)
    if labels is not None:
        labels = upload_tensor(labels, logits.device)
        table["_outcomes"] = to_float64(task.compute_outcomes(logits, labels))
        if captions and isinstance(task, Multiclass):
            table["_label_margin"] = task.compute_margins(logits.cpu(), labels.cpu().clamp_min(0))
    return table


def recover_logits(subsampled_logits: Tensor, class_count: int) -> Tensor | None:
    """Invert `subsample_logits`, or return None if it has skipped a logit or may have replaced one by 0."""
    if class_count > _SUBSAMPLED_LOGIT_COUNT or not subsampled_logits.all():
        return None
    first_steps = (torch.arange(class_count) * _SUBSAMPLED_LOGIT_COUNT + class_count - 1) // class_count
    return subsampled_logits[:, first_steps]


def _compute_user_score(
    name: str, function: Callable[..., Any], runner: TaskRunner, inputs: Inputs
) -> Tensor:
    """Call the user's `function(module, inputs)` on the replica, chunk by chunk."""
    function = runner.replica.get_copy(function)

    def compute_chunk(chunk: Inputs, _: slice) -> Tensor:
        chunk = runner.prepare_inputs(chunk).map_tensors(torch.clone)
        with runner.enter_forward_pass():
            scores = torch.as_tensor(function(runner.model, chunk.value)).detach()
        require(
            scores.numel() == len(chunk),
            f"The score {name!r} returned shape {tuple(scores.shape)} for {len(chunk)} inputs. "
            "It must return one number for each.",
        )
        return scores.flatten()

    return torch.cat(runner.map_input_chunks(compute_chunk, inputs))
