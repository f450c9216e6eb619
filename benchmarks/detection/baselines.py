"""pytorch-ood's detectors. The network runs once, and each detector looks its features up by row index."""

import torch
from pytorch_ood import detector
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MAX_TRAIN_COUNT = 2000
BATCH_SIZE = 100
CLASS_CONDITIONAL_BASELINES = ("Mahalanobis", "RMD", "MultiMahalanobis", "Gram")  # these need every class


def list_stages(model):
    """Return the submodules whose outputs the multi-layer baselines use.

    They are the model's `stage_names`, or the activations and blocks of an `nn.Sequential`.
    """
    if hasattr(model, "stage_names"):
        return [model.get_submodule(name) for name in model.stage_names]
    skipped_types = nn.Conv2d | nn.BatchNorm2d | nn.Linear | nn.Flatten | nn.Dropout | nn.MaxPool2d
    return [layer for layer in model[:-1] if not isinstance(layer, skipped_types)]


def get_head(model):
    return model.head if hasattr(model, "head") else model[-1]


def to_feature_maps(output, inputs):
    """Return a stage's `output` with shape (N, C, H, W).

    Padding tokens get the mean of the other tokens, so that they change no average.
    """
    if isinstance(output, tuple):
        output = output[0]
    if output.ndim == 3:
        if not inputs.is_floating_point():
            is_token = (inputs > 0)[..., None]
            token_mean = (output * is_token).sum(1, keepdim=True) / is_token.sum(1, keepdim=True)
            output = torch.where(is_token, output, token_mean)
        output = output.mT
    output = output.reshape(*output.shape, *[1] * (4 - output.ndim))
    return output.clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def record_activations(model, inputs):
    """Return a list with the feature maps of each stage, and the input of the head."""
    stages = list_stages(model)
    stage_outputs = [[] for _ in stages]
    head_inputs = []
    for batch in inputs.split(BATCH_SIZE):
        handles = [get_head(model).register_forward_pre_hook(lambda _, args: head_inputs.append(args[0]))]
        for stage, outputs in zip(stages, stage_outputs, strict=True):

            def record_output(module, args, output, outputs=outputs, batch=batch):
                outputs.append(to_feature_maps(output, batch))

            handles.append(stage.register_forward_hook(record_output))
        model(batch)
        for handle in handles:
            handle.remove()
    return [torch.cat(outputs) for outputs in stage_outputs], torch.cat(head_inputs)


class RowLookup(nn.Module):
    """Replaces a layer: it takes row indices, and returns those rows of the layer's recorded output.

    In a chain of layers only the first gets indices. The others name it as `first_lookup`, and reuse them.
    """

    def __init__(self, values, first_lookup=None):
        super().__init__()
        self.values = values
        self.get_indices = None if first_lookup is None else lambda: first_lookup.indices

    def forward(self, x):
        self.indices = x.long().flatten() if self.get_indices is None else self.get_indices()
        return self.values[self.indices]


def build_baselines(head, feature_maps, features):
    """Return pytorch-ood's detectors by name, not yet fitted."""
    encoder = RowLookup(features)
    network = nn.Sequential(encoder, head)
    first_stage = RowLookup(feature_maps[0])
    stages = [first_stage, *(RowLookup(maps, first_stage) for maps in feature_maps[1:])]
    gram_head = nn.Sequential(RowLookup(features, first_stage), head)
    return {
        "MaxSoftmax": detector.MaxSoftmax(network),
        "EnergyBased": detector.EnergyBased(network),
        "SCALE": detector.SCALE(RowLookup(features[..., None, None]), nn.Sequential(nn.Flatten(), head)),
        "KNN": detector.KNN(encoder, k=5),
        "NNGuide": detector.NNGuide(encoder, head),
        "ViM": detector.ViM(encoder, head.in_features // 4, head.weight, head.bias),
        "Mahalanobis": detector.Mahalanobis(encoder),
        "RMD": detector.RMD(encoder),
        "MultiMahalanobis": detector.MultiMahalanobis(stages),
        "Gram": detector.Gram(gram_head, stages, head.out_features, [1, 2, 3]),
    }


@torch.no_grad()
def compute_baseline_scores(model, train_data, validation_data, scored_sets):
    """Return `result[baseline name][fit split][set index]`, the list of scores of each of `scored_sets`.

    Each baseline is fitted once on each split, "training" and "validation".
    """
    fit_splits = {
        "training": tuple(tensor[:MAX_TRAIN_COUNT] for tensor in train_data),
        "validation": validation_data,
    }
    all_sets = [*(inputs for inputs, _ in fit_splits.values()), *scored_sets]
    set_sizes = [len(inputs) for inputs in all_sets]
    row_indices = torch.arange(sum(set_sizes)).float()[:, None].split(set_sizes)
    fit_indices = row_indices[: len(fit_splits)]
    scored_indices = row_indices[len(fit_splits) :]
    head = get_head(model)
    feature_maps, features = record_activations(model, torch.cat(all_sets))

    def compute_scores(baseline, indices):
        return torch.cat([baseline(batch) for batch in indices.split(BATCH_SIZE)]).nan_to_num(0).tolist()

    result = {}
    for indices, (split, (_, labels)) in zip(fit_indices, fit_splits.items(), strict=True):
        has_every_class = len(labels.unique()) >= head.out_features
        for name, baseline in build_baselines(head, feature_maps, features).items():
            if name in CLASS_CONDITIONAL_BASELINES and not has_every_class:
                continue
            baseline.fit(DataLoader(TensorDataset(indices, labels), BATCH_SIZE))
            result.setdefault(name, {})[split] = [compute_scores(baseline, rows) for rows in scored_indices]
    return result
