"""Seeded in-distribution and OOD data. No function here draws from the global generator."""

import torch
from torch.utils.data import DataLoader, TensorDataset

IMAGE_SHAPE = (3, 8, 8)


def make_blobs(count, seed=0, shape=(6,)):
    """Return `count` inputs of `shape` from three Gaussian clusters, and their labels.

    `seed` selects the noise; the cluster centers depend only on `shape`.
    """
    generator = torch.Generator().manual_seed(seed)
    centers = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 3
    return centers[labels] + 0.8 * torch.randn(count, *shape, generator=generator), labels


def build_loader(count=120, seed=1, shape=(6,), batch_size=32, **options):
    """Return a DataLoader over `make_blobs(count, seed, shape)`. The defaults give the validation set."""
    return DataLoader(TensorDataset(*make_blobs(count, seed, shape)), batch_size, **options)


def make_ood_inputs(count=40, shape=(6,)):
    """Return `count` inputs of `shape` from a zero-mean Gaussian that is wider than the clusters."""
    return 1.5 * torch.randn(count, *shape, generator=torch.Generator().manual_seed(9))
