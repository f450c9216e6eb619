"""A run's history: the records of its evaluations that can be compared with the latest one."""

from collections.abc import Sequence

from lightning_noisegrad.detection.records import Record, is_new_epoch, list_score_names


def append_record(history: Sequence[Record], record: Record) -> list[Record]:
    """Return `history` with `record`, or `record` alone if its task, OOD sets or first score differ."""
    if history and _is_comparable(history[-1], record):
        return [*history, record]
    return [record]


def filter_by_score(history: Sequence[Record], score: str) -> list[Record]:
    """Return the records that have the same version of `score` as the latest one that has it.

    A resumed run may have other scores than before. Earlier releases defined `novelty` and `detector`
    differently.
    """
    records = [record for record in history if score in list_score_names(record)]
    if score not in ("novelty", "detector") or not records:
        return records
    latest_version = records[-1].get("novelty_version")
    return [record for record in records if record.get("novelty_version") == latest_version]


def group_by_epoch(history: Sequence[Record]) -> list[list[Record]]:
    """Group the records above chance by epoch, so that validating more often only averages more values."""
    groups: list[list[Record]] = []
    for record in history:
        if record["at_chance"]:
            continue
        if not groups or is_new_epoch(
            groups[-1][0]["epoch"], groups[-1][0]["step"], record["epoch"], record["step"]
        ):
            groups.append([])
        groups[-1].append(record)
    return groups


def get_detector_score_name(record: Record) -> str:
    """Return the name of the record's score that comes nearest to the saved detector."""
    score_names = list_score_names(record)
    return next(name for name in ("detector", "novelty", *score_names) if name in score_names)


def get_metric_above_chance(record: Record) -> float:
    """Return the balanced accuracy or R² less its chance level, or 1 if there are no labels."""
    return 1.0 if record["accuracy"] is None else record["accuracy"] - record["chance"]


def _is_comparable(earlier: Record, later: Record) -> bool:
    if earlier["task"] != later["task"] or earlier["sets"].keys() != later["sets"].keys():
        return False
    has_first_score = list_score_names(later)[0] in list_score_names(earlier)
    has_same_corruptions = all(
        set_record["parts"].keys() == later["sets"][name]["parts"].keys()
        for name, set_record in earlier["sets"].items()
    )
    return has_first_score and has_same_corruptions
