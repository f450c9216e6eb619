"""Inspecting datasets and loaders, also through wrappers such as `Subset` and `ConcatDataset`."""

from collections.abc import Mapping, Sequence, Sized
from itertools import chain
from typing import Any, cast

from torch.utils.data import ConcatDataset, DistributedSampler, IterableDataset

from lightning_noisegrad.data.labels import LABEL_NAMES

# The attributes in which a dataset conventionally stores the dataset that it wraps.
WRAPPED_DATASET_ATTRIBUTES = ("dataset", "subset", "base", "ds")
_MAX_WRAPPER_DEPTH = 16


def unwrap_dataset(dataset: Any) -> list[Any]:
    """Return `dataset` and the datasets that it wraps, outermost first. Of several, the first is followed."""
    datasets = [dataset]
    while len(datasets) < _MAX_WRAPPER_DEPTH:
        outer = datasets[-1]
        attributes = getattr(outer, "__dict__", {})
        candidates = [attributes.get(name) for name in WRAPPED_DATASET_ATTRIBUTES]
        wrapped = [candidate for candidate in candidates if hasattr(candidate, "__getitem__")]
        if not wrapped and isinstance(outer, ConcatDataset):
            wrapped = list(outer.datasets)
        if not wrapped:
            break
        datasets.append(wrapped[0])
    return datasets


def find_class_names(dataset: Any) -> list[str] | None:
    """Return the class names of a torchvision or Hugging Face dataset, or None if it has none.

    Return an empty list for a `ConcatDataset` whose parts have different class names.
    """
    for inner in unwrap_dataset(dataset):
        if isinstance(inner, ConcatDataset):
            first_names, *other_names = map(find_class_names, inner.datasets)
            return first_names if all(names == first_names for names in other_names) else []
        candidates: list[Any] = [getattr(inner, "classes", None)]
        features = getattr(inner, "features", None)
        if isinstance(features, dict):
            candidates += [getattr(features.get(key), "names", None) for key in LABEL_NAMES]
        for candidate in candidates:
            if hasattr(candidate, "__len__"):
                return [str(name) for name in candidate]
    return None


def list_loader_indices(loader: Any) -> Sequence[int]:
    """Return the distinct dataset indices that `loader` samples on all ranks, in ascending order."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.dataset is loader.dataset:
        return range(len(cast(Sized, loader.dataset)))
    if isinstance(sampler, DistributedSampler):  # Lightning has wrapped the user's sampler
        return sorted(set(map(int, sampler.dataset)))  # type: ignore[call-overload]
    return sorted(set(map(int, chain.from_iterable(loader.batch_sampler))))


def get_sample_fields(sample: Any) -> dict[Any, Any]:
    """Return the top-level values of `sample` by key or index. A non-container is the single field 0."""
    if isinstance(sample, Mapping):
        return dict(sample)
    return dict(enumerate(sample if isinstance(sample, tuple | list) else [sample]))


def get_first_sample(dataset: Any, index: int = 0) -> Any:
    """Return `dataset[index]`, or the first sample of an `IterableDataset`, which ignores `index`."""
    return next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[index]
