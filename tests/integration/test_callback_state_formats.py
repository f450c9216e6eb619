"""Callback state that earlier releases stored still loads and resumes."""

import pytest
import torch

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, SetupError
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import filter_by_score
from tests.helpers.paths import STORED_DIRECTORY
from tests.helpers.synthetic_data import make_ood_inputs
from tests.helpers.training import run_fit


def load_stored_state(version):
    return torch.load(STORED_DIRECTORY / f"callbacks-format-{version}.pt", weights_only=True)


def assert_contains_state(actual, expected):
    """Assert that `actual` has every value of `expected` except `format`. It may have additional keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format"}:
            assert_contains_state(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains_state(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_stored_state_round_trips_and_newer_format_is_rejected(version):
    stored_state = load_stored_state(version)
    monitor = NoiseGradMonitor(make_ood_inputs())
    monitor.load_state_dict(stored_state)
    if version == 1:
        stored_state["stopping"]["best_path"] = stored_state["stopping"].pop("best_model_path")
    stored_state["monitor"].pop("credit", None)  # no image depends on the budget
    state = monitor.state_dict()
    assert_contains_state(state, stored_state)
    best_record = StopRule().select_best(monitor.monitor.history)
    assert best_record["step"] in state["stopping"]["checkpoints"]
    with pytest.raises(SetupError, match="Upgrade"):
        FisherAUCMonitor().load_state_dict({"format": 99})


def test_format_1_run_resumes_with_history():
    run_fit(NoiseGradMonitor(make_ood_inputs()), max_epochs=4).save_checkpoint("middle.ckpt")
    checkpoint = torch.load("middle.ckpt")
    stored_state = load_stored_state(1)
    torch.save({**checkpoint, "callbacks": {"NoiseGradMonitor": stored_state}}, "middle.ckpt")
    monitor = NoiseGradMonitor(make_ood_inputs())
    run_fit(monitor, max_epochs=5, ckpt_path="middle.ckpt", logger=True)
    assert len(monitor.monitor.history) == len(stored_state["monitor"]["history"]) + 1
    assert str(monitor.report).startswith("Verdict: keep")


def load_resaved_history(version):
    """Return the stored history after it was loaded, saved in the current format and loaded again."""
    monitor = NoiseGradMonitor(make_ood_inputs())
    monitor.load_state_dict(load_stored_state(version))
    resumed_monitor = NoiseGradMonitor(make_ood_inputs())
    resumed_monitor.load_state_dict(monitor.state_dict())
    return resumed_monitor.monitor.history


def test_records_of_earlier_score_versions_are_excluded_from_comparison():
    monitor = NoiseGradMonitor(make_ood_inputs())
    run_fit(monitor)
    first_version_history = load_resaved_history(3)
    second_version_history = load_resaved_history(4) + load_resaved_history(5)
    current_history = load_resaved_history(6) + monitor.monitor.history
    earlier_history = first_version_history + second_version_history
    history = earlier_history + current_history
    for score in ("novelty", "detector"):
        assert filter_by_score(earlier_history, score) == second_version_history
        assert filter_by_score(history, score) == current_history
    assert filter_by_score(history, "fisher") == history
