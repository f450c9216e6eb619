"""Rendering `report.html`: one self-contained page with the verdict, the curves and example inputs."""

import base64
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.evaluation.heatmap_data import HeatmapStyle
from lightning_noisegrad.reporting import panels
from lightning_noisegrad.reporting.artifact_logger import ImageRenderer
from lightning_noisegrad.reporting.charts import build_training_curves, list_ticks, select_x_axis
from lightning_noisegrad.reporting.heatmap_grid import render_single_input
from lightning_noisegrad.reporting.prediction_table import PredictionTable, ScoredInput
from lightning_noisegrad.reporting.risk_coverage_chart import build_risk_coverage_chart
from lightning_noisegrad.reporting.templating import render_template
from lightning_noisegrad.reporting.verdict_text import Verdict
from lightning_noisegrad.tasks.segmentation import Segmentation
from lightning_noisegrad.tasks.task import Task

# The plot area in SVG units. The template's axes have the same size.
_CHART_WIDTH = 440
_CHART_HEIGHT = 200
# The longer side of embedded images, in pixels.
_IMAGE_THUMBNAIL_SIZE = 160
_SIGNAL_THUMBNAIL_SIZE = 480
_HEATMAP_SIZE = 700
_JPEG_QUALITY = 85
_MAX_PREVIEW_TOKENS = 24
_MAX_PREVIEW_FEATURES = 4


def render_run_report(
    verdict: Verdict,
    verdict_json: Mapping[str, Any],
    load_statement: str,
    image_renderers: Mapping[str, ImageRenderer],
    predictions: PredictionTable | None,
    style: HeatmapStyle,
    task: Task,
) -> str:
    """Return the HTML of a run's report.

    Args:
        verdict: The recommendation, with the history and the detector's figures.
        verdict_json: The content of `verdict.json`, for the hyper-parameters and library versions.
        load_statement: The `from_run` call that loads the detector, or "" if none was saved.
        image_renderers: The run's images by log key. Those under "inputs/" are embedded.
        predictions: The source of the example inputs, or None to show none.
        style: How to draw the example inputs.
        task: The model's task.
    """
    heatmaps = defaultdict(list)
    for key, render_image in image_renderers.items():
        if key.startswith("inputs/"):
            group = key.removeprefix("inputs/").partition("_")[0]
            heatmaps[group].append(_to_data_url(render_image(), _HEATMAP_SIZE))
    inputs_by_section = {  # by the id of the section's heading
        "missed": predictions.false_negatives if predictions else [],
        "oddest": predictions.outliers if predictions else [],
        "contradicted": predictions.confident_errors if predictions else [],
    }
    examples = {
        section: [_build_example(scored, style, task) for scored in inputs]
        for section, inputs in inputs_by_section.items()
    }
    decline_pairs = [
        [_to_data_url(render_single_input(entry), _HEATMAP_SIZE) for entry in pair]
        for pair in (verdict.decline_examples.pairs if verdict.decline_examples else ())
    ]
    risk_chart = None
    if verdict.acceptance:
        risk_chart = build_risk_coverage_chart(verdict.acceptance, _CHART_WIDTH, _CHART_HEIGHT)
    return render_template(
        "report.html",
        verdict=verdict,
        verdict_json=verdict_json,
        task=task,
        load_statement=load_statement,
        chart=_build_chart(verdict),
        risk_chart=risk_chart,
        heatmaps=heatmaps,
        decline_pairs=decline_pairs,
        examples=examples,
    )


def _build_chart(verdict: Verdict) -> dict[str, Any]:
    """Return the training curves, the ticks and the marker of the kept weights, in SVG coordinates."""
    axis = select_x_axis(verdict.history)
    min_x = verdict.history[0][axis]
    max_x = verdict.history[-1][axis]

    def to_svg_x(x: float) -> float:
        fraction = (x - min_x) / (max_x - min_x) if max_x > min_x else 0.5
        return round(_CHART_WIDTH * fraction, 1)

    def to_svg_points(x_values: Sequence[float], y_values: Sequence[float]) -> list[str]:
        points = zip(x_values, y_values, strict=True)
        return [f"{to_svg_x(x)},{_CHART_HEIGHT * (1 - max(0, y)):.1f}" for x, y in points]

    lines = []
    for line in build_training_curves(verdict.history, axis, verdict.rule):
        band_outline = []
        if line.band:
            lower_bounds, upper_bounds = line.band
            band_outline = to_svg_points(line.x, lower_bounds) + to_svg_points(line.x, upper_bounds)[::-1]
        lines.append({**vars(line), "points": to_svg_points(line.x, line.y), "band": band_outline})
    return {
        "axis": axis,
        "ticks": {x: to_svg_x(x) for x in list_ticks(min_x, max_x)},
        "kept_x": to_svg_x(verdict.kept[axis]) if verdict.kept else None,
        "lines": lines,
    }


def _build_example(scored: ScoredInput, style: HeatmapStyle, task: Task) -> dict[str, Any]:
    """Return the input's row with a thumbnail, or with its first tokens or features as text."""
    sample = scored.sample.map_inputs(lambda inputs: inputs.map_tensors(Tensor.cpu))
    source = scored.row["source"]
    x = sample.first_group.main_tensor[0]
    thumbnail_url = None
    text = ""
    if style.modality == "image":
        thumbnail_url = _to_data_url(_render_image_thumbnail(sample, style, task), _IMAGE_THUMBNAIL_SIZE)
    elif style.modality == "signal":
        plot = panels.render_signal(x, torch.zeros(x.shape), False, replace(style, feature_names=None))
        thumbnail_url = _to_data_url(plot, _SIGNAL_THUMBNAIL_SIZE)
    elif style.modality == "text" and not isinstance(source, str):  # A string source is the text's beginning.
        padding_mask = sample.first_group.padding_mask
        text = _format_tokens(x if padding_mask is None else x[padding_mask[0]], style)
    elif style.modality == "table":
        text = _format_features(x, style)
    return {
        **scored.row,
        "thumbnail_url": thumbnail_url,
        "text": text,
        "is_file": isinstance(source, str) and os.path.isfile(source),
        "is_image": style.modality == "image",
    }


def _render_image_thumbnail(sample: Sample, style: HeatmapStyle, task: Task) -> Image.Image:
    x = sample.first_group.main_tensor[0]
    if isinstance(task, Segmentation) and sample.labels is not None:
        class_indices = sample.labels[0].cpu()
        # Class 0 is the background, which stays gray.
        mask = class_indices.masked_fill(class_indices == 0, -1)
        return panels.render_class_mask(panels.render_input_image(x, style), mask)
    return panels.render_input_image(x, style, min(_IMAGE_THUMBNAIL_SIZE, 2 * max(x.shape)))


def _format_tokens(token_ids: Tensor, style: HeatmapStyle) -> str:
    decode = style.decode or str
    tokens = [str(decode(token_id)) for token_id in token_ids[:_MAX_PREVIEW_TOKENS].tolist()]
    return " ".join(tokens).replace(" ##", "")  # WordPiece's mark for the rest of a word


def _format_features(x: Tensor, style: HeatmapStyle) -> str:
    values = [f"{value:.3g}" for value in x.flatten()[:_MAX_PREVIEW_FEATURES].tolist()]
    if not style.feature_names:
        return ", ".join(values)
    return ", ".join(f"{name} {value}" for name, value in zip(style.feature_names, values, strict=False))


def _to_data_url(image: Image.Image, max_size: int) -> str:
    image = image.convert("RGB")  # This also copies it, and `thumbnail` works in place.
    image.thumbnail((max_size, max_size))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
