"""The HTML report, its table of inputs, and `compare`."""

import csv
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_noisegrad import (
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    SetupError,
    UnusualInputDetector,
    audit,
    compare,
)
from lightning_noisegrad import __main__ as cli
from tests.helpers.image_files import ImageDirectoryDataset
from tests.helpers.iterable_datasets import BatchIterable
from tests.helpers.models import ClassifierModule
from tests.helpers.photo_run import INJECTION_TEXT, fit_on_photos
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import run_fit


class ParsedPage(HTMLParser):
    """The start tags, as (name, attributes), and the concatenated text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_report_lists_defective_files_and_escapes_user_text():
    monitor, mislabelled_path = fit_on_photos()
    page = ParsedPage(monitor.report.html_path)
    html = Path(monitor.report.html_path).read_text()
    first_source_by_section = {
        section_id: re.search(f'(?s)id="{section_id}".*?<b title="(.*?)"', html)[1]
        for section_id in ("oddest", "contradicted")
    }
    assert first_source_by_section["oddest"] == "val/cat/foreign.png"
    assert mislabelled_path.name in page.text.partition("contradicts most surely")[2]
    image_sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert all(source.startswith("data:image/jpeg") for source in image_sources)
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "link", "iframe", "a"})
    assert INJECTION_TEXT in page.text
    assert "rate0.03" in page.text
    for text in (page.text, Path("lightning_logs/version_0/verdict.json").read_text()):
        assert not re.search("k3y|long long|me:pw", text)

    with open("lightning_logs/version_0/inputs.csv", newline="") as file:
        csv_rows = list(csv.DictReader(file))
    assert [row["source"] for row in csv_rows] == [row["source"] for row in monitor.report.inputs]
    assert {row["set"] for row in csv_rows} == {"validation", f"'{INJECTION_TEXT}"}
    assert not any(cell.startswith("=") for row in csv_rows for cell in row.values())

    scan = monitor.detector.scan("val", ImageDirectoryDataset("val").transform)
    scan_rows = {row["source"]: row for row in scan.rows}
    assert scan_rows["val/cat/foreign.png"]["is_flagged"]
    for row in monitor.report.inputs[:97]:  # the validation images
        assert scan_rows[row["source"]]["unusualness"] == row["unusualness"]
        assert scan_rows[row["source"]]["prediction"] == row["prediction"]


@pytest.mark.parametrize("order", ["fixed", "shuffled", "sampled", "streamed"])
def test_input_table_covers_validation_inputs_beyond_max_samples(order):
    x, y = make_blobs(330, 1)
    indices = range(0, 330, 2 if order == "sampled" else 1)
    sampler = SubsetRandomSampler(indices) if order == "sampled" else None
    val_loader = DataLoader(TensorDataset(x, y), 32, shuffle=order == "shuffled", sampler=sampler)
    monitor = NoiseGradMonitor(make_ood_inputs(), max_samples=50, calibration=False, heatmaps=False)
    run_fit(monitor, val=BatchIterable(val_loader) if order == "streamed" else val_loader)

    val_rows = [row for row in monitor.report.inputs if row["set"] == "validation"]
    confidences, predictions = monitor.detector.model(x[indices]).softmax(1).max(1)
    assert [row["source"] for row in val_rows] == list(indices)
    assert [row["label"] for row in val_rows] == y[indices].tolist()
    assert [row["prediction"] for row in val_rows] == predictions.tolist()
    assert [row["confidence"] for row in val_rows] == pytest.approx(confidences.tolist(), abs=1e-5)
    assert np.mean([row["unusualness"] for row in val_rows]) == pytest.approx(0.5, abs=0.08)
    ood_rows = monitor.report.inputs[len(val_rows) :]
    assert sorted(row["source"] for row in ood_rows) == list(range(40))


@pytest.mark.parametrize(("page", "logger"), [(False, True), (True, False)])
def test_report_files_require_both_page_and_logger(page, logger):
    monitor = NoiseGradMonitor(page=page)
    run_fit(monitor, logger=logger)
    assert monitor.report.html_path == ""
    assert not list(Path().rglob("*.html"))
    assert not list(Path().rglob("inputs.csv"))


def test_audit_writes_report_and_detector_to_remote_directory():
    module = run_fit().lightning_module
    report = audit(module, build_loader(), make_ood_inputs(), log_dir="memory://runs/audit")
    with fsspec.open(report.html_path, "r") as file:
        assert "What the detector catches" in file.read()
    assert UnusualInputDetector.from_run("memory://runs/audit", module).flag(9 * make_ood_inputs()).all()


def test_compare_ranks_runs_and_lists_differing_hyperparameters(monkeypatch, capsys):
    class TunableModule(ClassifierModule):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    for learning_rate, data_seed in ((0.0005, 1), (0.03, 1), (0.031, 1), (0.0005, 5)):
        module = TunableModule()
        module.hparams.update(rate=learning_rate, width=16, name=f"<b>{learning_rate}")
        monitor = NoiseGradMonitor(make_ood_inputs(), heatmaps=False)
        run_fit(monitor, module=module, val=build_loader(seed=data_seed), logger=True)
    comparison = compare("lightning_logs")
    text = str(comparison)
    best_runs = {row["run"] for row in comparison.rows[:2]}
    assert best_runs == {"lightning_logs/version_1", "lightning_logs/version_2"}
    assert list(comparison.rows[0])[-2:] == ["rate", "name"]
    assert re.search(r"its gap to lightning_logs/version_[12] is within the noise", text)
    assert text.endswith("different data than it, and so not comparable: lightning_logs/version_3.")

    monkeypatch.setattr(sys, "argv", ["", "compare", "lightning_logs", "--save", "runs.html"])
    cli.main()
    assert text in capsys.readouterr().out
    assert "<b>0.03" in ParsedPage("runs.html").text
    with pytest.raises(SetupError, match=r"no verdict\.json"):
        compare("missing")


def test_verdict_is_saved_before_final_heatmaps():
    def explain_until_detector_is_saved(model, x, target):
        if list(Path().rglob("detector-*.pt")):
            raise SystemExit
        return x

    heatmaps = NoiseGradHeatmaps(explainer=explain_until_detector_is_saved)
    monitor = NoiseGradMonitor(make_ood_inputs(), heatmaps=heatmaps, budget=0)
    module = ClassifierModule()
    with pytest.raises(SystemExit):
        run_fit(monitor, module=module, train=build_loader(2000), logger=True, enable_checkpointing=True)
    detector = UnusualInputDetector.from_run("lightning_logs/version_0", ClassifierModule())
    torch.testing.assert_close(detector.model.state_dict(), module.state_dict())
    assert not list(Path().rglob("report.html"))
