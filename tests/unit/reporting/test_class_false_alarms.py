"""The test for classes with too many false positives, against SciPy's exact binomial test."""

import pytest
from scipy.stats import binomtest

from lightning_noisegrad.reporting.class_false_alarms import find_overflagged_classes

REFERENCE_COUNT = 1000


def build_rows(label, input_count, flagged_count):
    return [{"label": label, "unusualness": float(index < flagged_count)} for index in range(input_count)]


@pytest.mark.parametrize("class_count", [2, 50])
def test_class_is_named_where_corrected_binomial_test_rejects(class_count):
    other_rows = [row for label in range(1, class_count) for row in build_rows(label, 10, 0)]
    unlabelled_rows = build_rows(None, 30, 30)
    for flagged_count in range(20, 45):
        rows = build_rows(0, 200, flagged_count) + other_rows + unlabelled_rows
        p_value = binomtest(flagged_count, 200, 0.1, alternative="greater").pvalue
        expected = [{"label": 0, "inputs": 200, "flagged": flagged_count, "rate": flagged_count / 200}]
        assert find_overflagged_classes(rows, REFERENCE_COUNT) == expected * int(
            p_value <= 0.05 / class_count
        )


def test_classes_are_sorted_by_rate():
    rows = build_rows("a", 100, 30) + build_rows("b", 20, 15) + build_rows("c", 2, 1)
    assert [each["label"] for each in find_overflagged_classes(rows, REFERENCE_COUNT)] == ["b", "a"]
    assert find_overflagged_classes([], REFERENCE_COUNT) == []
