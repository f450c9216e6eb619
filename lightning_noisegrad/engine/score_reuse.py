"""Taking the logits and features of a run's last evaluation for its saved detector."""

import torch

from lightning_noisegrad.data.columns import Table, concatenate_tables
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.detection.score_table import DetectionScores, compute_score_tables
from lightning_noisegrad.detection.scores import Scorer, compute_label_columns, recover_logits
from lightning_noisegrad.errors import NonFiniteError, log_fallback
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task_runner import TaskRunner

_PROBE_INPUT_COUNT = 4
_ROUNDING_TOLERANCE = 1e-5  # relative; float32 rounding passes, and half precision or other weights do not


def reuse_score_tables(
    runner: TaskRunner, scorer: Scorer, data: EvaluationData, captions: CaptionTable, earlier: DetectionScores
) -> list[Table] | None:
    """Return the table of each held sample, with a forward pass only on the inputs that `earlier` lacks.

    It returns None unless `earlier` holds all logits of a multiclass model, and `runner` reproduces its first
    rows, which shows that the weights and the precision are the same.
    """
    if not isinstance(data.task, Multiclass) or "detector" not in earlier.score_names:
        return None
    earlier = earlier.get_largest_sample("detector")
    tables = [earlier.in_dist_table, *earlier.ood_tables.values()]
    samples = [data.in_dist_sample, *data.ood_samples.values()]
    logits_by_table = [recover_logits(table["_subsampled_logits"], data.task.class_count) for table in tables]
    has_nan_rows = any(int(table["_row"][-1]) >= len(table["_row"]) for table in tables)
    if has_nan_rows or any(logits is None for logits in logits_by_table):
        return None

    probe_sample = samples[0][: min(_PROBE_INPUT_COUNT, len(tables[0]["_row"]))]
    (probe,) = compute_score_tables([probe_sample], scorer, runner, Collective())
    # The order of the columns is that of the layers. The earlier table may lack the outcomes.
    column_names = [name for name in probe if name != "_outcomes"]
    if not all(name in tables[0] and _starts_with(tables[0][name], probe[name]) for name in column_names):
        return None

    remainders = {
        index: sample[len(table["_row"]) :]
        for index, (table, sample) in enumerate(zip(tables, samples, strict=True))
        if len(sample) > len(table["_row"])
    }
    for index, logits in enumerate(logits_by_table):
        assert logits is not None
        labels = samples[index].labels
        labels = None if labels is None else labels[: len(logits)].cpu()
        reused_columns = {name: tables[index][name] for name in column_names}
        tables[index] = reused_columns | compute_label_columns(data.task, captions, logits, labels)
    if not remainders:
        return tables
    try:
        new_tables = compute_score_tables(list(remainders.values()), scorer, runner, Collective(), captions)
    except NonFiniteError as error:  # most of a remainder may still be few of its sample
        log_fallback("All held inputs are scored again", error)
        return None
    for index, new_table in zip(remainders, new_tables, strict=True):
        new_table["_row"] = new_table["_row"] + len(tables[index]["_row"])
        tables[index] = concatenate_tables([tables[index], new_table])
    return tables


def _starts_with(column: torch.Tensor, prefix: torch.Tensor) -> bool:
    start = column[: len(prefix)]
    if start.shape != prefix.shape or start.dtype != prefix.dtype:
        return False
    if not prefix.is_floating_point() or not prefix.numel():
        return torch.equal(start, prefix)
    return is_close(start, prefix, _ROUNDING_TOLERANCE)
