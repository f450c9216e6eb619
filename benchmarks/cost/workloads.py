"""The untrained models that are timed, with random inputs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.shared import networks
from benchmarks.shared.environment import DEVICE

GPU_INPUT_COUNT_FACTOR = 8
_SMALL_TRANSFORMER = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
}


@dataclass(frozen=True)
class Workload:
    build_model: Callable
    input_shape: tuple[int, ...]  # without the batch dimension
    cpu_input_count: int
    vocabulary_size: int | None = None  # set if the inputs are token ids


_build_imagenet_resnet = partial(networks.build_resnet, has_imagenet_stem=True)
_build_bert = partial(networks.HuggingFaceClassifier, "Bert", **_SMALL_TRANSFORMER)
_build_vit = partial(networks.HuggingFaceClassifier, "ViT", image_size=64, patch_size=8, **_SMALL_TRANSFORMER)

WORKLOADS = {
    "MLP": Workload(networks.build_mlp, (30,), 2048),
    "LeNet": Workload(networks.build_lenet, (1, 28, 28), 512),
    "ResNet-18, ImageNet stem, 32x32": Workload(_build_imagenet_resnet, (3, 32, 32), 192),
    "ResNet-18, CIFAR stem": Workload(networks.build_resnet, (3, 32, 32), 96),
    "ViT": Workload(networks.ViT, (3, 32, 32), 96),
    "ResNet-18, 224x224": Workload(_build_imagenet_resnet, (3, 224, 224), 24),
    "Hugging Face BERT": Workload(_build_bert, (64,), 96, vocabulary_size=30_000),
    "Hugging Face ViT": Workload(_build_vit, (3, 64, 64), 96),
    "Depthwise CNN": Workload(networks.build_depthwise_cnn, (3, 32, 32), 64),
    "Transformer encoder": Workload(networks.TextTransformer, (64,), 96, vocabulary_size=2000),
    "LSTM": Workload(networks.TextLSTM, (64,), 192, vocabulary_size=10_000),
}


@torch.no_grad()
def fit_batch_norm_statistics(model, inputs):
    """Set the running statistics of BatchNorm to those of `inputs`, as they are in a trained model."""
    for module in model.modules():
        module.momentum = None
    model.train()(inputs)


def build_workload(name, input_count=None):
    """Return the model in eval mode and a batch of inputs, both on `DEVICE`."""
    workload = WORKLOADS[name]
    if input_count is None:
        input_count = workload.cpu_input_count * (GPU_INPUT_COUNT_FACTOR if DEVICE.type == "cuda" else 1)
    torch.manual_seed(0)
    shape = (input_count, *workload.input_shape)
    if workload.vocabulary_size is None:
        inputs = torch.randn(shape).to(DEVICE)
    else:
        inputs = torch.randint(1, workload.vocabulary_size, shape).to(DEVICE)
    model = workload.build_model().to(DEVICE)
    fit_batch_norm_statistics(model, inputs[:32])
    return model.eval(), inputs


def build_memory_format_variants(model, inputs):
    """Return `{label suffix: (model, inputs)}` for each memory format that applies to `inputs`."""
    variants = {"": (model, inputs)}
    if inputs.ndim == 4:
        variants[", channels last"] = (
            copy.deepcopy(model).to(memory_format=torch.channels_last),
            inputs.to(memory_format=torch.channels_last),
        )
    return variants
