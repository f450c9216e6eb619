"""The verdict's sentences on acceptance, classes and groups, and its length when it has them all."""

import pytest

from lightning_noisegrad.reporting.detector_text import describe_acceptance, describe_scarce_groups
from lightning_noisegrad.reporting.risk_coverage_chart import build_risk_coverage_chart
from lightning_noisegrad.reporting.verdict_text import Verdict
from lightning_noisegrad.selection.checkpoint_selection import UserSelection
from lightning_noisegrad.selection.early_stopping import StopRule
from tests.helpers.records import build_record


def build_figures(input_count, group_count, validation_group_count=300):
    return {
        "inputs": input_count,
        "groups": group_count,
        "validation_groups": validation_group_count,
        "auc": [0.6, 0.5, 0.7],
        "caught": {"5%": [0.2, 0.1, 0.3]},
    }


@pytest.mark.parametrize(("rate", "expected_text"), [(0.05, "5%"), (0.07, "7%"), (0.0731, "7.4%")])
def test_acceptance_line_rounds_error_rate_up(rate, expected_text):
    acceptance = {"max_error_rate": rate, "validation": 0.82, "sets": {"night": 0.01}}
    assert describe_acceptance(acceptance, has_ood_examples=True) == (
        f"At an error rate of at most {expected_text}, it accepts 82% of validation inputs and 1% of 'night'."
    )


@pytest.mark.parametrize(
    ("figures", "expected_subject"),
    [
        (build_figures(90, 3), "The 90 inputs of 'night' are 3 groups of near-duplicates"),
        (build_figures(90, 90, 15), "The 300 validation inputs are 15 groups of near-duplicates"),
        (build_figures(90, 20), ""),
        (build_figures(12, 11), ""),
    ],
)
def test_only_few_groups_of_many_rows_are_reported(figures, expected_subject):
    assert describe_scarce_groups({"night": figures}, 300).partition(",")[0] == expected_subject


def test_certified_point_lies_on_risk_coverage_curve():
    acceptance = {
        "max_error_rate": 0.05,
        "validation": 0.5,
        "coverage": [0.1, 0.5, 1],
        "risk": [0, 0.02, 0.09],
    }
    chart = build_risk_coverage_chart(acceptance, 400, 200)
    assert chart["risk_ticks"]["10%"] == 0
    assert chart["points"] == ["40.0,200.0", "200.0,160.0", "400,20.0"]
    assert (chart["certified_x"], chart["certified_y"], chart["limit_y"]) == (200, 160, 100)


def test_verdict_with_every_kind_of_line_has_15_lines():
    history = [build_record(0, a=0.9), build_record(4, a=0.8), build_record(9, confidence=0.99, a=0.4)]
    for record, gain in zip(history, (0.9, 0.8, 0.3), strict=True):
        record["sets"]["a"]["auc"] |= {"gain": gain, "detector": gain}
        record["sets"]["a"]["error"]["detector"] = 0.02
    rule = StopRule(score="detector")
    (stop,) = rule.find_degradations(history)
    names = [f"{index}\n\u2028" * 40 for index in range(9)]
    verdict = Verdict(
        history,
        rule,
        history[0],
        history[-1],
        "best.ckpt",
        stop=stop,
        user_selection=UserSelection(history[1], "loss"),
        detector_metrics={name: build_figures(90, 3, 5) for name in names},
        in_dist_count=300,
        acceptance={"max_error_rate": 0.05, "validation": 0.8, "sets": dict.fromkeys(names, 0.1)},
        overflagged_classes=[{"label": name, "inputs": 50, "flagged": 20, "rate": 0.4} for name in names],
        has_ood_examples=True,
        file_lines=["Checkpoint: best.ckpt", "Load it"],
    )
    text = f"{verdict}\nReport: report.html"
    assert len(verdict.findings) == 3
    assert len(text.splitlines()) == 15
    for phrase in (
        "Stopped early: the monitored detector AUC",
        "ModelCheckpoint",
        "2 hardest of 9 sets",
        "7 more sets have few",
        "too many of 6 more",
        "up to 10% of each of the 9 sets",
        "Detection is poor",
    ):
        assert phrase in text
