"""Imports PyTorch Geometric under a torch that has no `torch.jit.script`."""

from unittest import mock

import torch


def patch_torchscript():
    """Return a context manager that makes `torch.jit.script` the identity.

    Some libraries call it as they are imported, and torch 2.16 has removed it.
    """
    return mock.patch.object(torch.jit, "script", lambda function: function, create=True)


with patch_torchscript():
    from torch_geometric import nn
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader

__all__ = ["Batch", "Data", "DataLoader", "nn", "patch_torchscript"]
