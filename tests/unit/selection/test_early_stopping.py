"""`StopRule` on synthetic histories: when it stops, and which record it selects."""

import pytest

from lightning_noisegrad.selection.early_stopping import ContinueReason, StopRule
from tests.helpers.records import build_record

DEFAULT_RULE = StopRule()


def find_stop(history, rule=DEFAULT_RULE, is_decay_pending=False):
    """Replay `history`, and return the first degradation that stops the run, or None."""
    for end in range(1, len(history) + 1):
        degradations = rule.find_sustained_degradations(history[:end])
        if not degradations:
            continue
        if rule.find_continue_reason(history[:end], degradations[0], lambda: is_decay_pending) is None:
            return degradations[0]
    return None


def find_stopping_set(history):
    """Return the name of the OOD set that stops the run, or None."""
    stop = find_stop(history)
    return None if stop is None else stop.set_name


def find_stop_epoch(history, **options):
    """Return the epoch at which the run stops, or None."""
    stop = find_stop(history, **options)
    return None if stop is None else stop.current["epoch"]


def build_degrading_history(**fields):
    return [build_record(epoch, a=0.9 if epoch < 3 else 0.5) | fields for epoch in range(20)]


def test_recent_peak_in_noisy_curve_is_not_sustained_degradation():
    aucs = [0.661, 0.79, 0.829, 0.82, 0.835, 0.77, 0.756, 0.774, 0.707, 0.811, 0.768, 0.749, 0.839, 0.762]
    history = [build_record(epoch, null_error=0.029, a=auc) for epoch, auc in enumerate(aucs)]
    assert not DEFAULT_RULE.find_sustained_degradations(history)


@pytest.mark.parametrize(
    "aucs",
    [
        pytest.param([0.8] * 30, id="plateau"),
        pytest.param([0.6 + 0.01 * epoch for epoch in range(30)], id="increasing"),
        pytest.param([0.7] * 5 + [0.85] + [0.7] * 24, id="one high outlier"),
        pytest.param([0.8] * 9 + [0.5] + [0.8] * 20, id="one low outlier"),
        pytest.param([0.65, 0.8] * 15, id="oscillating"),
    ],
)
def test_curve_without_sustained_degradation_does_not_stop(aucs):
    assert find_stop([build_record(epoch, a=auc) for epoch, auc in enumerate(aucs)]) is None


def test_frequent_validation_does_not_shorten_patience():
    def build_history(validations_per_epoch):
        return [
            build_record(step // validations_per_epoch, a=0.8 if step < 12 else 0.4) | {"step": step}
            for step in range(60)
        ]

    assert find_stopping_set(build_history(1)) == "a"
    assert find_stopping_set(build_history(20)) is None
    single_epoch_history = [
        record | {"epoch": 0, "step": 250 * record["step"]} for record in build_history(1)
    ]
    assert find_stopping_set(single_epoch_history) == "a"


def test_decrease_within_standard_error_does_not_stop():
    def build_history(null_error):
        return [
            build_record(epoch, a=0.62 if epoch < 6 else 0.42, null_error=null_error) for epoch in range(20)
        ]

    assert find_stopping_set(build_history(0.018)) == "a"
    assert find_stopping_set(build_history(0.13)) is None  # the standard error for five OOD inputs


def test_early_stopping_waits_while_accuracy_increases():
    history = [
        build_record(epoch, accuracy=0.56 + 0.012 * epoch, a=max(0.3, 0.95 - 0.08 * epoch))
        for epoch in range(30)
    ]
    assert find_stop(history) is None
    assert DEFAULT_RULE.select_best(history)["epoch"] >= 26


def test_degradation_does_not_stop_if_ood_accuracy_increases():
    def build_history(final_ood_accuracy):
        before = [build_record(epoch, a=0.9, ood_accuracy=0.4) for epoch in range(6)]
        after = [build_record(epoch, a=0.5, ood_accuracy=final_ood_accuracy) for epoch in range(6, 20)]
        return before + after

    assert find_stopping_set(build_history(0.4)) == "a"
    assert find_stopping_set(build_history(0.85)) is None


def test_records_at_chance_are_neither_peak_nor_best():
    history = [build_record(epoch, accuracy=0.5, a=0.99) for epoch in range(4)]
    history += [build_record(epoch, accuracy=0.6, a=0.6) for epoch in range(4, 20)]
    assert find_stop(history) is None
    assert DEFAULT_RULE.select_best(history)["epoch"] >= 4


def test_degradation_is_detected_per_ood_set():
    history = [
        build_record(epoch, rising=0.3 + 0.03 * epoch, falling=0.9 - 0.025 * epoch) for epoch in range(20)
    ]
    assert find_stopping_set(history) == "falling"


@pytest.mark.parametrize(
    ("training_loss", "is_decay_pending", "expected_epoch"),
    [(0.3, False, 7), (0.3, True, None), (0.11, True, None), (None, True, None), (0.09, True, 7)],
)
def test_pending_decay_prevents_stop_unless_training_loss_is_low(
    training_loss, is_decay_pending, expected_epoch
):
    history = build_degrading_history(training_loss=training_loss)
    assert find_stop_epoch(history, is_decay_pending=is_decay_pending) == expected_epoch


def test_stop_waits_for_accuracy_plateau_unless_accuracy_weight_is_zero():
    history = [
        record | {"accuracy": 0.9 + 0.002 * min(record["epoch"], 12)} for record in build_degrading_history()
    ]
    (degradation,) = DEFAULT_RULE.find_sustained_degradations(history[:10])
    reason = DEFAULT_RULE.find_continue_reason(history[:10], degradation, lambda: False)
    assert reason is ContinueReason.METRIC_IMPROVING
    assert find_stop_epoch(history) == 16
    assert find_stop_epoch(history, rule=StopRule(accuracy_weight=0), is_decay_pending=True) == 7


@pytest.mark.parametrize(("accuracy_weight", "expected_epoch"), [(2, 1), (0.5, 0), (20, 2)])
def test_accuracy_weight_limits_accuracy_loss_of_best_record(accuracy_weight, expected_epoch):
    history = [
        build_record(0, accuracy=0.88, a=0.95),
        build_record(1, accuracy=0.9, a=0.8),
        build_record(2, accuracy=0.908, a=0.4),
        build_record(3, accuracy=0.89, a=0.9),
    ]
    assert StopRule(accuracy_weight=accuracy_weight).select_best(history)["epoch"] == expected_epoch


@pytest.mark.parametrize(
    ("peak_fields", "current_fields", "is_saturation"),
    [
        pytest.param({"confidence": 0.7}, {"confidence": 0.95}, True, id="high confidence"),
        pytest.param({"confidence": 0.55}, {"confidence": 0.75}, False, id="low confidence"),
        pytest.param(
            {"confidence": 0.7, "accuracy": 0.8}, {"confidence": 0.95}, False, id="undertrained peak"
        ),
    ],
)
def test_saturation_requires_trained_peak_and_high_confidence(peak_fields, current_fields, is_saturation):
    history = [build_record(0, a=0.9, **peak_fields), build_record(1, a=0.4, **current_fields)]
    (degradation,) = StopRule(accuracy_weight=0).find_degradations(history)
    assert degradation.is_saturation == is_saturation
