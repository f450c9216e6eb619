"""The verdict's advice and findings, on synthetic histories."""

import re

import pytest

from lightning_noisegrad.reporting.verdict_text import Verdict
from lightning_noisegrad.selection.early_stopping import StopRule
from tests.helpers.records import build_record


@pytest.mark.parametrize(
    ("last_detector_auc", "last_accuracy", "expected_advice", "expected_advice_after_stop"),
    [
        (0.95, 0.93, "the last weights", "the last weights"),
        (0.6, 0.93, "the last weights", "the last weights"),
        (0.99, 0.9, "the last weights", "the last weights"),
        (0.89, 0.9, "the last weights", "the weights of epoch 0"),
        (0.91, 0.908, "the last weights", "the weights of epoch 0"),
        (0.6, 0.91, "the weights of epoch 0", "the weights of epoch 0"),
        (0.9, 0.85, "the weights of epoch 0", "the weights of epoch 0"),
    ],
)
def test_advice_depends_on_detector_auc_and_accuracy(
    last_detector_auc, last_accuracy, expected_advice, expected_advice_after_stop
):
    best = build_record(0, a=0.9)
    last = build_record(9, last_accuracy, a=0.4)
    for record, detector_auc in ((best, 0.9), (last, last_detector_auc)):
        record["sets"]["a"]["auc"]["detector"] = detector_auc
        record["sets"]["a"]["error"]["detector"] = 0.02
    history = [best, last]
    text = str(Verdict(history, StopRule(), best, last, "best.ckpt"))
    assert text.startswith(f"Verdict: keep {expected_advice}")

    (stop,) = StopRule().find_degradations(history)
    text_after_stop = str(Verdict(history, StopRule(), best, last, "best.ckpt", stop=stop))
    assert text_after_stop.startswith(f"Verdict: keep {expected_advice_after_stop}")
    assert "resume" not in text_after_stop


@pytest.mark.parametrize(
    ("last_fields", "expected_pattern"),
    [
        (
            {"confidence": 0.97, "a": 0.4},
            "fell from 0.80 at epoch 1 to 0.40 at epoch 2, too recently.*This is saturation",
        ),
        ({"confidence": 0.97, "gain": 0.45, "a": 0.4}, "fell from.*does not point to"),
        ({"confidence": 0.97, "a": 0.79}, "has not saturated"),
    ],
)
def test_findings_diagnose_saturation_in_two_epoch_history(last_fields, expected_pattern):
    best = build_record(1, ood_accuracy=0.4, a=0.8)
    last = build_record(2, **last_fields)
    verdict = Verdict([best, last], StopRule(), best, last, "")
    assert re.search(expected_pattern, " ".join(verdict.findings))


def test_findings_take_auc_and_confidence_from_same_trained_epoch():
    untrained = [build_record(epoch, accuracy=0.6, confidence=0.5, a=0.99) for epoch in range(3)]
    around_peak = [
        build_record(3 + offset, confidence=0.7 + 0.01 * offset, a=auc)
        for offset, auc in enumerate([0.8, 0.85, 0.8])
    ]
    saturated = [build_record(epoch, confidence=0.97, a=0.4) for epoch in range(6, 12)]
    history = untrained + around_peak + saturated
    verdict = Verdict(history, StopRule(), history[4], history[-1], "")
    assert verdict.findings == [
        "The Fisher AUC on 'a' fell from 0.85 at epoch 4 to 0.40 at epoch 11.",
        "This is saturation: confidence on unusual inputs rose from 0.71 to 0.97.",
    ]
    assert verdict.find_peak_epochs() == {"fisher": 4}


@pytest.mark.parametrize(
    ("last_detector_auc", "expected_advice_after_stop"),
    [
        (0.6, "keep the weights of epoch 0"),
        (0.91, "keep the weights of epoch 0"),
        (0.99, "keep the last weights"),
    ],
)
def test_features_run_compares_weights_only_after_stop(last_detector_auc, expected_advice_after_stop):
    best = build_record(0, a=0.9)
    last = build_record(9, a=0.4)
    for record, detector_auc in ((best, 0.9), (last, last_detector_auc)):
        record.update(task="features", accuracy=None, chance=None)
        record["sets"]["a"]["auc"] = {
            "novelty": record["sets"]["a"]["auc"]["fisher"],
            "detector": detector_auc,
        }
        record["sets"]["a"]["error"] = {"novelty": 0.02, "detector": 0.02}
    history = [best, last]
    assert Verdict(history, StopRule(), best, last, "best.ckpt").advice.startswith("keep the last weights")

    (stop,) = StopRule().find_degradations(history)
    verdict = Verdict(history, StopRule(), best, last, "best.ckpt", stop=stop)
    assert verdict.advice.startswith(expected_advice_after_stop)
    assert ("clearly better" in verdict.advice) == (last_detector_auc == 0.99)
