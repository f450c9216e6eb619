"""Each figure of a run has one value in the verdict, the page, `verdict.json` and `compare`."""

import html
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, audit, compare
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.photo_run import INJECTION_TEXT
from tests.helpers.synthetic_data import make_blobs, make_ood_inputs
from tests.helpers.training import run_fit


def make_data_with_rare_class(count):
    """Return blobs in which class 2 has a 17th of the inputs, and about four times the spread."""
    inputs, labels = make_blobs(count, 1)
    noise = 3 * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(2))
    is_selected = (labels < 2) | (torch.arange(count) % 8 == 0)
    return (inputs + noise * (labels == 2)[:, None])[is_selected], labels[is_selected]


def read_page_text(path):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", Path(path).read_text())).split())


def test_verdict_page_json_and_comparison_agree():
    inputs, labels = make_data_with_rare_class(1200)
    ood_inputs = make_ood_inputs(150)
    monitor = NoiseGradMonitor(
        {"night": ood_inputs},
        class_names=["a", "b", INJECTION_TEXT],
        max_samples=400,
        budget=0,
        heatmaps=False,
        calibration=False,
    )
    run_fit(monitor, val=DataLoader(TensorDataset(inputs, labels), 200), logger=True)
    text = str(monitor.report)
    page = read_page_text(monitor.report.html_path)
    saved = json.loads(Path("lightning_logs/version_0/verdict.json").read_text())
    comparison = str(compare("lightning_logs"))
    logits = monitor.detector.model(torch.cat([inputs, ood_inputs])).detach().double()

    accuracy = balanced_accuracy_score(labels, logits[: len(inputs)].argmax(1))
    assert saved["kept"]["accuracy"] == pytest.approx(accuracy)
    assert f"with balanced accuracy {accuracy:.3f}" in text
    assert re.search(r"its balanced accuracy on .*? was (\S+)\. ", page)[1] == f"{accuracy:.3f}"
    for output in (text, page, comparison):
        assert not re.search("(?<!balanced )accuracy", output)

    figures = saved["detector"]["night"]
    kept_set = saved["kept"]["sets"]["night"]
    assert kept_set["auc"]["detector"] == saved["detector_auc"]["value"] == figures["auc"][0]
    assert kept_set["caught"]["detector"] == figures["caught"]["5%"][0]
    assert saved[saved["keep"]]["sets"]["night"]["auc"]["detector"] != figures["auc"][0]
    aucs = [f"{value:.2f}" for value in figures["auc"]]
    tprs = [f"{value:.0%}" for value in figures["caught"]["5%"]]
    assert "night   AUC {} ({} to {})   catches {} ({} to {})".format(*aucs, *tprs) in text
    detector_cells, baseline_cells = re.search('150 inputs(.*) by confidence (.*?) "by', page).groups()
    assert detector_cells.endswith("{} {} to {}".format(*aucs))
    assert "{} {} to {}".format(*tprs) in detector_cells
    assert f"about {tprs[0].removesuffix('%')} in 100" in page
    assert comparison.splitlines()[1].split()[2:] == [f"{accuracy:.3f}", aucs[0], tprs[0]]
    baseline = saved["confidence_baseline"]["night"]
    assert baseline_cells.endswith("{:.2f} {:.2f} to {:.2f}".format(*baseline["auc"]))

    acceptance = saved["acceptance"]
    shares = f"{acceptance['validation']:.0%} of validation inputs and {acceptance['sets']['night']:.0%} of"
    acceptance_line = re.search(f"At an error rate of at most .*, it accepts {shares} 'night'.", text)[0]
    assert acceptance_line in page
    assert f"certified: {acceptance['validation']:.0%} accepted" in page

    flagged_count = sum(row["is_flagged"] for row in monitor.detector.scan(inputs[labels == 2]).rows)
    assert saved["class_false_alarms"] == [
        {"label": INJECTION_TEXT, "inputs": 50, "flagged": flagged_count, "rate": flagged_count / 50}
    ]
    class_line = re.search(
        rf".* flags {flagged_count / 50:.0%} of class .* \({flagged_count} of 50\)\.", text
    )[0]
    assert class_line in page
    assert "<img src=x" not in Path(monitor.report.html_path).read_text()


def test_confidence_baseline_matches_sklearn_where_softmax_saturates():
    inputs, labels = make_blobs(90, 1)
    ood_inputs = make_ood_inputs()
    model = nn.Linear(6, 3, bias=False)
    model.weight.data = 10 * inputs[:3]
    loader = DataLoader(TensorDataset(inputs, labels), 90)
    audit(model, loader, ood_inputs, log_dir="audit", heatmaps=False, calibration=False)
    logits = model(torch.cat([inputs, ood_inputs])).detach().double().sort(1).values
    log_error_odds = logits[:, :-1].logsumexp(1) - logits[:, -1]
    assert 0.2 < (logits.softmax(1)[:, -1] == 1).double().mean() < 0.8
    saved = json.loads(Path("audit/verdict.json").read_text())
    expected_auc = roc_auc_score([0] * 90 + [1] * 40, log_error_odds)
    assert saved["confidence_baseline"]["unusual"]["auc"][0] == pytest.approx(expected_auc)


def test_extra_rows_of_rare_class_are_scored_where_step_prepares_inputs():
    module = build_custom_module(lambda m, batch: F.cross_entropy(m.net(2 * batch[0]), batch[1]))
    inputs, labels = make_blobs(900, 1)
    is_selected = (labels < 2) | (torch.arange(900) < 12)
    loader = DataLoader(TensorDataset(inputs[is_selected], labels[is_selected]), 200)
    monitor = FisherAUCMonitor(max_samples=60)
    run_fit(monitor, module=module, val=loader, max_epochs=1)
    row_labels = [row["label"] for row in monitor.report.inputs if row["set"] == "validation"]
    assert len(monitor.detector.reference) < len(row_labels) < len(loader.dataset)
    assert row_labels.count(2) == 4
