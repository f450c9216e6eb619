"""The trained networks on which OOD scores are compared. No score was designed on the held-out ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F

from benchmarks.scenarios import class_splits, from_scratch, open_set, pretrained
from benchmarks.scenarios.pretrained import DINO, RESNET
from benchmarks.shared.results import load_or_compute_tensors
from benchmarks.shared.training import train_model

MAX_FIT_COUNT = 500  # in-distribution inputs that a score is fitted on
MAX_TEST_COUNT = 500  # inputs of each set that it is tested on
_NEW_CLASS_SUBSTRINGS = ("new ", "other packages")
_OTHER_DATASET_SUBSTRINGS = ("photographs", " for ")


@dataclass
class Case:
    build_scenario: Callable
    training: Literal["scratch", "fine-tuned", "frozen", "public"]
    is_held_out: bool = False
    epoch_count: int = 15  # of training from scratch
    use_one_cycle: bool = False


def _bind_images(backbone_name, dataset_name, known_classes, ood_dataset_name, *corruption_names):
    return partial(
        pretrained.build_image_scenario,
        backbone_name=backbone_name,
        dataset_name=dataset_name,
        known_classes=known_classes,
        ood_dataset_name=ood_dataset_name,
        corruption_names=corruption_names,
    )


def _create_split_case(dataset_name, known_classes, ood_dataset_names, stages, is_held_out=False):
    build_scenario = partial(
        class_splits.build_class_split,
        dataset_name=dataset_name,
        known_classes=known_classes,
        ood_dataset_names=ood_dataset_names,
        stages=stages,
    )
    return Case(build_scenario, "scratch", is_held_out, epoch_count=6, use_one_cycle=True)


_build_docstrings = partial(
    pretrained.build_text_scenario,
    known_packages=("asyncio", "email", "logging", "tkinter", "unittest", "importlib"),
    ood_packages=("xml", "http", "urllib"),
)
_build_other_docstrings = partial(
    pretrained.build_text_scenario,
    known_packages=("tkinter", "xml", "http", "email", "idlelib"),
    ood_packages=("asyncio", "logging", "json"),
)

CASES = {
    "CNN on CIFAR": Case(from_scratch.build_cifar, "scratch"),
    "CNN on scenes": Case(from_scratch.build_scenes, "scratch"),
    "CNN on pets without dark dogs": Case(from_scratch.build_dark_dogs, "scratch"),
    "LeNet on digits": Case(from_scratch.build_digits_with_ood_photos, "scratch"),
    "CNN on digit parity": Case(from_scratch.build_digit_parity, "scratch"),
    "MLP on credit cards": Case(from_scratch.build_credit_cards, "scratch"),
    "Transformer on docstrings": Case(from_scratch.build_docstrings, "scratch"),
    "ResNet-18 fine-tuned on scenes": Case(
        _bind_images(RESNET, "intel_scenes", [0, 1, 2, 3, 4], "dogs_vs_cats", "blurred", "green inverted"),
        "fine-tuned",
    ),
    "ResNet-18 frozen on CIFAR": Case(
        _bind_images(RESNET, "cifar10", [0, 1, 2, 3, 4, 5], "intel_scenes", "noisy"), "frozen"
    ),
    "ResNet-18 fine-tuned on pets": Case(
        _bind_images(RESNET, "dogs_vs_cats", [0, 1], "intel_scenes", "dark"), "fine-tuned"
    ),
    "DINOv2 frozen on CIFAR": Case(
        _bind_images(DINO, "cifar10", [2, 3, 4, 5, 6, 7], "intel_scenes", "noisy"), "frozen"
    ),
    "DINOv2 fine-tuned on scenes": Case(
        _bind_images(DINO, "intel_scenes", [0, 1, 2, 3, 5], "dogs_vs_cats", "dark"), "fine-tuned"
    ),
    "MiniLM fine-tuned on docstrings": Case(_build_docstrings, "fine-tuned"),
    "MiniLM frozen on docstrings": Case(_build_docstrings, "frozen"),
    "Public ResNet-20 on CIFAR-10": Case(partial(open_set.build_cifar_open_set, depth=20), "public"),
    "MiniLM frozen on CLINC150": Case(open_set.build_clinc150, "frozen"),
    "Public ResNet-32 on CIFAR-10": Case(partial(open_set.build_cifar_open_set, depth=32), "public"),
    "MiniLM frozen on Banking77": Case(open_set.build_banking77, "frozen"),
    "Narrow ResNet-18 on animals": Case(from_scratch.build_cifar_animals, "scratch"),
    "CNN on five scenes": Case(from_scratch.build_five_scenes, "scratch"),
    "LeNet on digits, rotated": Case(from_scratch.build_digits_with_narrow_lenet, "scratch"),
    "MLP on the paper's credit cards": Case(
        partial(from_scratch.build_credit_cards, use_paper_split=True), "scratch"
    ),
    "ResNet-18 fine-tuned on other CIFAR classes": Case(
        _bind_images(RESNET, "cifar10", [1, 3, 5, 7, 8, 9], "intel_scenes", "blurred", "dark"), "fine-tuned"
    ),
    "DINOv2 frozen on other scenes": Case(
        _bind_images(DINO, "intel_scenes", [1, 2, 3, 4, 5], "cifar10", "noisy"), "frozen"
    ),
    "MiniLM fine-tuned on other docstrings": Case(_build_other_docstrings, "fine-tuned"),
    "Pooling CNN-3 on CIFAR": _create_split_case(
        "cifar10", [0, 2, 4, 6, 8, 9], ["intel_scenes", "mnist"], [[16], [32], [64]]
    ),
    "Pooling CNN-4 on digits": _create_split_case(
        "mnist", [0, 1, 3, 5, 6, 9], ["cifar10", "intel_scenes"], [[12], [24, 24], [48]]
    ),
    "Pooling CNN-4 on scenes": _create_split_case(
        "intel_scenes", [0, 1, 3, 4], ["cifar10", "dogs_vs_cats"], [[16], [32], [48], [96]]
    ),
    "Pooling CNN-6 on CIFAR": _create_split_case(
        "cifar10", [1, 2, 3, 7, 8], ["intel_scenes", "fashion_mnist"], [[8, 8], [16, 16], [32, 32]]
    ),
    "MLP on digits": _create_split_case("mnist", [1, 2, 4, 5, 6, 8], ["fashion_mnist", "cifar10"], None),
    "ResNet-18 frozen on four scenes": Case(
        _bind_images(RESNET, "intel_scenes", [1, 2, 4, 5], "cifar10", "blurred", "noisy", "dark"), "frozen"
    ),
    "Pooling CNN-3 on garments": _create_split_case(
        "fashion_mnist", [0, 1, 2, 3, 5, 7], ["mnist", "cifar10"], [[16], [32], [64]], is_held_out=True
    ),
    "Pooling CNN-4 on other digits": _create_split_case(
        "mnist", [0, 2, 3, 4, 7, 8], ["fashion_mnist", "cifar10"], [[8], [16], [32, 40]], is_held_out=True
    ),
    "Pooling CNN-3 on other scenes": _create_split_case(
        "intel_scenes", [0, 2, 3, 5], ["cifar10", "mnist"], [[12], [24], [56]], is_held_out=True
    ),
    "Pooling CNN-4 on other CIFAR classes": _create_split_case(
        "cifar10",
        [0, 1, 4, 5, 6, 7],
        ["intel_scenes", "mnist"],
        [[12], [24], [32], [64]],
        is_held_out=True,
    ),
}


def has_new_classes(set_name):
    """Return whether the OOD set holds classes of the training data's kind that were not trained on."""
    return any(substring in set_name for substring in _NEW_CLASS_SUBSTRINGS)


def is_other_dataset(set_name):
    """Return whether the OOD set holds the images of another dataset."""
    return any(substring in set_name for substring in _OTHER_DATASET_SUBSTRINGS)


def _train_head(model, inputs, labels):
    with torch.no_grad():
        features = torch.cat([model.eval().compute_features(batch) for batch in inputs.split(100)])
    train_model(model.head, features, labels, epoch_count=60)


def _train_all_layers(model, inputs, labels):
    """Fine-tune for four epochs. About half of the image batches are mirrored."""
    if model.is_timm_model:
        learning_rate = 3e-4
    elif inputs.is_floating_point():
        learning_rate = 1e-5
    else:
        learning_rate = 5e-5
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, fused=True)
    for indices in torch.cat([torch.randperm(len(inputs)) for _ in range(4)]).split(35):
        batch = inputs[indices]
        if batch.ndim == 4 and indices[0] % 2:
            batch = batch.flip(3)
        optimizer.zero_grad()
        F.cross_entropy(model(batch), labels[indices]).backward()
        optimizer.step()


def load_trained_scenario(case_name, data_directory):
    """Return the case's scenario, with its network trained and on the CPU. The weights are cached."""
    case = CASES[case_name]
    torch.manual_seed(0)
    scenario = case.build_scenario(data_directory, 0)

    def train_weights():
        if case.training == "scratch":
            train_model(
                scenario.model, *scenario.train_data, case.epoch_count, use_one_cycle=case.use_one_cycle
            )
        if case.training in ("frozen", "fine-tuned"):
            _train_head(scenario.model, *scenario.train_data)
        if case.training == "fine-tuned":
            _train_all_layers(scenario.model, *scenario.train_data)
        return scenario.model.state_dict()

    state_dict = load_or_compute_tensors(f"weights/{case_name}", train_weights)
    scenario.model.cpu().eval().load_state_dict(state_dict)
    scenario.ood_sets = {name: inputs[:MAX_TEST_COUNT] for name, inputs in scenario.ood_sets.items()}
    return scenario


def split_validation_data(scenario):
    """Return `(inputs, labels)` to fit a score on, and other in-distribution inputs to test it on."""
    inputs, labels = scenario.validation_data
    fit_count = min(MAX_FIT_COUNT, len(inputs) // 2)
    return (inputs[:fit_count], labels[:fit_count]), inputs[fit_count:][:MAX_TEST_COUNT]
