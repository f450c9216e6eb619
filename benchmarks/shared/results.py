"""The results directory, which caches slow computations and holds the figures."""

import json
import os
from pathlib import Path

import torch

RESULTS_DIRECTORY = Path(os.environ.get("BENCH_RESULTS", Path(__file__).parents[1] / "results"))


def load_or_compute_json(cache_key, compute):
    """Return the result of `compute()`, which is cached as `<cache_key>.json`."""
    path = RESULTS_DIRECTORY / f"{cache_key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def load_or_compute_tensors(cache_key, compute):
    """Return the result of `compute()`, which is cached as `<cache_key>.pt`, with its tensors on the CPU."""
    path = RESULTS_DIRECTORY / f"{cache_key}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path, map_location="cpu")


def has_cached_tensors(cache_key):
    """Return whether `load_or_compute_tensors` has a result for `cache_key`."""
    return (RESULTS_DIRECTORY / f"{cache_key}.pt").exists()


def save_figure(figure, name):
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(RESULTS_DIRECTORY / f"{name}.png", dpi=100, bbox_inches="tight")
