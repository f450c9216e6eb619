"""The titles, captions and inputs of the heatmap grids that a run logs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import NoiseGradHeatmaps, NoiseGradMonitor
from lightning_noisegrad.evaluation import heatmap_stage
from lightning_noisegrad.reporting import canvas
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import load_tensorboard_events, run_fit

# Has the special characters of Markdown, LaTeX, HTML, paths and glob patterns.
SPECIAL_NAME = "a|b_$x$<i>/../[c]"


def test_special_characters_in_names_are_escaped(rendered_grids):
    heatmaps = NoiseGradHeatmaps(class_names=[SPECIAL_NAME] * 3, feature_names=[SPECIAL_NAME] * 6)
    logger = TensorBoardLogger("board")
    trainer = run_fit(NoiseGradMonitor({SPECIAL_NAME: make_ood_inputs()}, heatmaps=heatmaps), logger=logger)
    assert f"fisher/auc_{SPECIAL_NAME}" in trainer.callback_metrics
    verdict_event = load_tensorboard_events(logger).Tensors("detection/verdict/text_summary")[0]
    assert "a|b_$x$&lt;i&gt;/../[c]" in markdown_to_safe_html(verdict_event.tensor_proto.string_val[0])
    sections = rendered_grids[0].sections
    assert sections[1].heading == SPECIAL_NAME
    assert sections[0].entries[0].caption.predicted_label == SPECIAL_NAME
    assert canvas.render_text("$x$").width > 2 * canvas.render_text("x").width

    csv_logger = CSVLogger("table")
    run_fit(NoiseGradMonitor(make_ood_inputs(), prefix=SPECIAL_NAME), logger=csv_logger)
    assert {path.parent for path in Path().rglob("*.png")} == {Path(csv_logger.log_dir, "pictures")}


def test_grids_show_fixed_inputs_with_current_sigma(rendered_grids, monkeypatch):
    sigmas = []
    compute_entries = heatmap_stage.compute_heatmap_entries

    def record_and_compute(runner, config, *arguments, **options):
        sigmas.append(config.noisegrad.sigma)
        return compute_entries(runner, config, *arguments, **options)

    monkeypatch.setattr(heatmap_stage, "compute_heatmap_entries", record_and_compute)
    run_fit(NoiseGradMonitor(make_ood_inputs(), every_n_validations=1), logger=CSVLogger("."))
    first_grid, _, second_grid, most_missed_grid = rendered_grids
    assert f"σ = {sigmas[-1]:.3g} (calibrated during training)" in second_grid.title
    assert sigmas[-1] != sigmas[-2]
    for first_section, second_section in zip(first_grid.sections, second_grid.sections, strict=True):
        for first_entry, second_entry in zip(first_section.entries, second_section.entries, strict=True):
            assert torch.equal(first_entry.x, second_entry.x)
    assert {entry.caption.true_label for entry in first_grid.sections[0].entries} == {"0", "1", "2"}
    lowest_fixed_score = min(entry.unusualness for entry in second_grid.sections[1].entries)
    assert most_missed_grid.sections[0].entries[0].unusualness <= lowest_fixed_score


def test_grid_title_names_default_sigma_at_chance_accuracy(rendered_grids):
    random_label_loader = DataLoader(TensorDataset(make_ood_inputs(), torch.arange(40) % 3), 8)
    run_fit(NoiseGradHeatmaps(), val=random_label_loader, logger=CSVLogger("."))
    assert "σ = 0.1 (a default" in rendered_grids[0].title


@pytest.mark.parametrize(
    ("shape", "expected_modality"),
    [
        ((6,), "table"),
        ((30,), "table"),
        ((200,), "signal"),
        ((2, 50), "signal"),
        ((50, 2), "signal"),
        ((12, 12), "image"),
        ((5, 6, 9), "image"),
        ((9, 6, 3), "image"),
        ((1, 4, 5, 6), "image"),
    ],
)
def test_input_shape_selects_modality(shape, expected_modality, rendered_grids):
    module = ClassifierModule(lambda: nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 3)))
    run_fit(
        NoiseGradHeatmaps(sigma=0.1, explainer="input_x_gradient"),
        module=module,
        train=build_loader(shape=shape),
        val=build_loader(shape=shape),
        logger=CSVLogger("."),
        max_epochs=1,
    )
    assert rendered_grids[0].sections[0].entries[0].style.modality == expected_modality
    assert np.asarray(Image.open(next(Path().rglob("*.png")))).std() > 10
