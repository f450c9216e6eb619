"""The images that are made of one evaluation's heatmaps, and their keys."""

from functools import cache, partial
from itertools import chain

from lightning_noisegrad.evaluation.heatmap_selection import MAX_SECTION_SIZE, HeatmapSet
from lightning_noisegrad.reporting.artifact_logger import ImageRenderer
from lightning_noisegrad.reporting.heatmap_grid import render_heatmap_grid, render_single_input


def get_heatmap_renderers(heatmaps: HeatmapSet) -> dict[str, ImageRenderer]:
    """Return a renderer for each grid and for each single input, by the key to log it under."""
    primary_heading = "your inputs" if heatmaps.has_user_inputs else "usual"
    sections = [(primary_heading, heatmaps.primary), *heatmaps.ood.items()]
    title = f"What the model looks at: {heatmaps.subtitle}"
    renderers: dict[str, ImageRenderer] = {
        "noisegrad/heatmaps": partial(render_heatmap_grid, title, sections)
    }
    if heatmaps.is_preview:
        return renderers
    if heatmaps.missed:
        title = f"Unusual inputs that look most usual: {heatmaps.subtitle}"
        renderers["noisegrad/most_missed"] = partial(
            render_heatmap_grid, title, list(heatmaps.missed.items())
        )
    entries_by_group = {
        "yours" if heatmaps.has_user_inputs else "usual": heatmaps.primary,
        "unusual": list(chain(*heatmaps.ood.values()))[:MAX_SECTION_SIZE],
    }
    for group, entries in entries_by_group.items():
        for number, entry in enumerate(entries, 1):  # cached, since the page embeds them too
            renderers[f"inputs/{group}_{number}"] = cache(partial(render_single_input, entry))
    return renderers
