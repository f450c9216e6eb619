"""Training a classifier in a plain PyTorch loop."""

import copy
import math

import torch
import torch.nn.functional as F

from benchmarks.shared.environment import DEVICE, MEMORY_FORMAT
from benchmarks.shared.results import load_or_compute_tensors

LEARNING_RATE = 1e-3
ONE_CYCLE_PEAK_LEARNING_RATE = 5e-3


def train_model(model, inputs, labels, epoch_count, batch_size=64, on_epoch_end=None, use_one_cycle=False):
    """Train with Adam and no regularization, and return `model` in eval mode on `DEVICE`.

    `inputs` is a tensor, or a function that returns the inputs of each epoch.
    `on_epoch_end(epoch, model)` counts epochs from 1.
    """
    model = model.to(DEVICE, memory_format=MEMORY_FORMAT)
    labels = labels.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    scheduler = None
    if use_one_cycle:
        step_count = epoch_count * math.ceil(len(labels) / batch_size)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, ONE_CYCLE_PEAK_LEARNING_RATE, step_count)
    for epoch in range(1, epoch_count + 1):
        model.train()
        epoch_inputs = (inputs() if callable(inputs) else inputs).to(DEVICE)
        for indices in torch.randperm(len(labels)).to(DEVICE).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(model(epoch_inputs[indices]), labels[indices]).backward()
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
        if on_epoch_end is not None:
            on_epoch_end(epoch, model.eval())
    return model.eval()


def load_or_train_snapshots(cache_key, model, inputs, labels, epochs, batch_size=64, use_one_cycle=False):
    """Return `{epoch: a copy of model after that epoch}` for each of `epochs`. The weights are cached."""

    def train_snapshots():
        state_dicts = {}

        def record_state_dict(epoch, model):
            if epoch in epochs:
                state_dicts[epoch] = {
                    key: value.to("cpu", copy=True) for key, value in model.state_dict().items()
                }

        train_model(model, inputs, labels, max(epochs), batch_size, record_state_dict, use_one_cycle)
        return state_dicts

    state_dicts = load_or_compute_tensors(f"weights/{cache_key}", train_snapshots)
    snapshots = {epoch: copy.deepcopy(model).to(DEVICE).eval() for epoch in epochs}
    for epoch, state_dict in state_dicts.items():
        snapshots[epoch].load_state_dict(state_dict)
    return snapshots
