"""Sentences about the saved detector. The verdict has one line of each kind, and the page the details."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_noisegrad.reporting.class_false_alarms import NOMINAL_FPR, ClassFalseAlarms

MAX_NAME_LENGTH = 24  # characters of a set's or a class's name in the verdict
_MAX_NAMES_PER_LINE = 3
_MIN_GROUP_COUNT = 20  # fewer groups of near-duplicates are reported, if there are also
_MIN_ROWS_PER_GROUP = 2  # at least this many rows in each, on average


def describe_acceptance(acceptance: Mapping[str, Any], has_ood_examples: bool) -> str:
    """Return a sentence on a result of `compute_acceptance_figures`.

    Without `has_ood_examples`, the only set is the default mix of corruptions.
    """
    shares = [f"{acceptance['validation']:.0%} of validation inputs"]
    shares_by_set = acceptance["sets"]
    if list(shares_by_set) == ["unusual"]:  # the name of a set that the user has not named
        shares.append(
            f"{shares_by_set['unusual']:.0%} of {'unusual' if has_ood_examples else 'shifted'} ones"
        )
    elif len(shares_by_set) > _MAX_NAMES_PER_LINE:
        shares.append(f"up to {max(shares_by_set.values()):.0%} of each of the {len(shares_by_set)} sets")
    else:
        shares += [f"{share:.0%} of {_quote_name(name)}" for name, share in shares_by_set.items()]
    error_rate = format_error_rate(acceptance["max_error_rate"])
    return f"At an error rate of at most {error_rate}, it accepts {_join_phrases(shares)}."


def format_error_rate(rate: float) -> str:
    """Return `rate` as a percentage, rounded up to a tenth so that it remains an upper bound."""
    per_mille = math.ceil(round(1000 * rate, 6))  # In floating point, 1000 * 0.07 exceeds 70.
    return f"{per_mille / 10:g}%"


def describe_overflagged_classes(classes: Sequence[ClassFalseAlarms]) -> str:
    """Return a sentence on a non-empty result of `find_overflagged_classes`."""
    rates = [
        f"{each['rate']:.0%} of class {_quote_name(each['label'])} ({each['flagged']} of {each['inputs']})"
        for each in classes[:_MAX_NAMES_PER_LINE]
    ]
    if len(classes) > len(rates):
        rates.append(f"too many of {len(classes) - len(rates)} more")
    return f"False alarms are uneven: set to {NOMINAL_FPR:.0%}, it flags {_join_phrases(rates)}."


def describe_scarce_groups(figures_by_set: Mapping[str, Any], in_dist_count: int) -> str:
    """Return a sentence on the samples that are only a few groups of near-duplicates, or "" if none is.

    Args:
        figures_by_set: A result of `compute_detector_figures`.
        in_dist_count: The number of validation inputs in those figures.
    """
    samples = [
        (f"inputs of {_quote_name(name)}", figures["inputs"], figures["groups"])
        for name, figures in figures_by_set.items()
    ]
    if figures_by_set:
        first_figures = next(iter(figures_by_set.values()))
        samples.insert(0, ("validation inputs", in_dist_count, first_figures["validation_groups"]))
    clauses = [
        f"the {row_count} {noun} are {group_count} {'group' if group_count == 1 else 'groups'}"
        for noun, row_count, group_count in samples
        if group_count < _MIN_GROUP_COUNT and row_count >= _MIN_ROWS_PER_GROUP * group_count
    ]
    if not clauses:
        return ""
    shown_clauses = clauses[:_MAX_NAMES_PER_LINE]
    shown_clauses[0] += " of near-duplicates"
    if len(clauses) > len(shown_clauses):
        shown_clauses.append(f"{len(clauses) - len(shown_clauses)} more sets have few")
    subject = _join_phrases(shown_clauses)
    return f"{subject[0].upper()}{subject[1:]}, so these figures are uncertain. Add more varied data."


def _quote_name(name: str | int) -> str:
    """Return the `repr` of a set's or a class's name, which is on one line, after shortening a long one."""
    if isinstance(name, str) and len(name) > MAX_NAME_LENGTH:
        name = f"{name[: MAX_NAME_LENGTH - 1]}…"
    return repr(name)


def _join_phrases(phrases: Sequence[str]) -> str:
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last
