"""One run on real data for each task other than multiclass, with the task inferred by the callbacks.

It needs transformers and torch_geometric.
"""

import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scenarios.text import MINILM, sample_passages
from benchmarks.shared import networks
from benchmarks.shared.classifier import ClassifierModule, create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import load_dataset
from benchmarks.shared.results import load_or_compute_json
from benchmarks.shared.tables import print_table
from benchmarks.shared.transforms import resize_images
from lightning_noisegrad import NoiseGradMonitor

KNOWN_DIGIT_COUNT = 7  # the digits 0 to 6 are in-distribution, and the others OOD
IGNORE_INDEX = -100
CURVE_KEYS = {
    "Fisher AUC": ("fisher/auc",),
    "Entropy AUC": ("entropy/auc",),
    "Novelty AUC": ("novelty/auc",),
    "Accuracy or R²": ("saturation/accuracy", "saturation/r2"),
}


class CustomLossModule(ClassifierModule):
    def __init__(self, network, loss_function, learning_rate=1e-3):
        super().__init__(network, learning_rate)
        self.loss_function = loss_function

    def training_step(self, batch, batch_index):
        inputs, labels = (batch, batch.y) if hasattr(batch, "edge_index") else batch
        return self.loss_function(self(inputs), labels)

    def validation_step(self, batch, batch_index):
        self.training_step(batch, batch_index)


@dataclass(frozen=True)
class TaskCase:
    module: CustomLossModule
    loaders: tuple[DataLoader, DataLoader]  # training and validation
    ood_inputs: Any
    epoch_count: int = 20


def create_loaders(inputs, labels, train_count):
    train_data = TensorDataset(inputs[:train_count], labels[:train_count])
    validation_data = TensorDataset(inputs[train_count:], labels[train_count:])
    return DataLoader(train_data, 32, shuffle=True), DataLoader(validation_data, 100)


def generate_digit_photos(data_directory, image_count, is_in_dist):
    """Return CIFAR-10 images with two digits in opposite corners, and masks of each pixel's digit + 1."""
    mnist = load_dataset(data_directory, "mnist")
    is_selected = (mnist.train_labels < KNOWN_DIGIT_COUNT) == is_in_dist
    digit_halves = resize_images(mnist.train_inputs[is_selected][: 2 * image_count], 18).chunk(2)
    label_halves = mnist.train_labels[is_selected][: 2 * image_count].chunk(2)
    photos = load_dataset(data_directory, "cifar10").train_inputs
    images = 0.7 * photos[torch.randperm(8000)[:image_count]]
    masks = torch.zeros(image_count, 32, 32).long()
    for digits, labels, offset in zip(digit_halves, label_halves, (0, 14), strict=True):
        alpha = F.pad(digits, (offset, 14 - offset) * 2)
        images = torch.lerp(images, torch.ones(()), alpha)
        masks = torch.where(alpha[:, 0] > 0.4, labels[:, None, None] + 1, masks)
    return images, masks


def build_multilabel_case(data_directory):
    """Predict which digits are in an image."""
    images, masks = generate_digit_photos(data_directory, 3000, is_in_dist=True)
    labels = F.one_hot(masks.flatten(1)).amax(1)[:, 1:].float()
    network = networks.build_cnn(32, KNOWN_DIGIT_COUNT, has_batch_norm=True)
    ood_images, _ = generate_digit_photos(data_directory, 200, is_in_dist=False)
    module = CustomLossModule(network, F.binary_cross_entropy_with_logits)
    return TaskCase(module, create_loaders(images, labels, 2500), ood_images)


def build_segmentation_case(data_directory):
    """Predict the digit of each pixel."""
    module = CustomLossModule(networks.UNet(KNOWN_DIGIT_COUNT + 1, 16), F.cross_entropy, 3e-3)
    images, masks = generate_digit_photos(data_directory, 1500, is_in_dist=True)
    ood_images, _ = generate_digit_photos(data_directory, 200, is_in_dist=False)
    return TaskCase(module, create_loaders(images, masks, 1200), ood_images)


class TokenClassifier(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(MINILM).train()

    def forward(self, token_ids):
        return self.model(token_ids, token_ids > 0).logits


def build_token_case(data_directory):
    """Predict which tokens of a lower-cased docstring were capitalized. Source code is OOD."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokenize = partial(tokenizer, padding="max_length", truncation=True, max_length=32)
    packages = ("asyncio", "email", "logging", "tkinter", "unittest")
    texts = sample_passages(packages, random.Random(0))[0][:1000]
    encoding = tokenize(texts, return_offsets_mapping=True)
    labels = [
        [int(text[start].isupper()) if end else IGNORE_INDEX for start, end in spans]
        for text, spans in zip(texts, encoding["offset_mapping"], strict=True)
    ]
    with open(random.__file__) as source_file:
        code_lines = [line for line in source_file if "=" in line and len(line) > 30]
    module = CustomLossModule(TokenClassifier(), lambda logits, tags: F.cross_entropy(logits.mT, tags), 1e-4)
    loaders = create_loaders(torch.tensor(encoding["input_ids"]), torch.tensor(labels), 700)
    return TaskCase(module, loaders, torch.tensor(tokenize(code_lines)["input_ids"]), epoch_count=10)


def build_regression_case(data_directory):
    """Predict the log of a card transaction's amount. Frauds are OOD."""
    splits = load_dataset(data_directory, "creditcard")
    columns = torch.cat([splits.train_inputs, splits.test_inputs])
    is_fraud = torch.cat([splits.train_labels, splits.test_labels]) == 1
    features = columns[:, :-1] / columns[~is_fraud, :-1].std(0)
    log_amounts = columns[:, -1:].log1p() - 3
    loaders = create_loaders(features[~is_fraud], log_amounts[~is_fraud], 4000)
    return TaskCase(CustomLossModule(networks.build_mlp(28, 64, 1), F.mse_loss), loaders, features[is_fraud])


def build_graph_case(data_directory):
    """Classify digits as graphs: the nodes are the foreground pixels at 14x14, joined to their neighbours."""
    from benchmarks.shared import geometric

    def to_graph(image, label):
        positions = (image[0] > 0.25).nonzero().float()
        edge_index = (torch.cdist(positions, positions) < 1.5).nonzero().T
        return geometric.Data(positions / 7 - 1, edge_index, y=label[None])

    mnist = load_dataset(data_directory, "mnist")
    images = resize_images(mnist.train_inputs[:4000], 14)
    labels = mnist.train_labels[:4000]
    is_known = labels < KNOWN_DIGIT_COUNT
    graphs = list(map(to_graph, images[is_known], labels[is_known]))
    ood_graphs = list(map(to_graph, images[~is_known], labels[~is_known]))
    module = CustomLossModule(networks.GinClassifier(2, KNOWN_DIGIT_COUNT), F.cross_entropy, 3e-3)
    loaders = geometric.DataLoader(graphs[:2300], 32, shuffle=True), geometric.DataLoader(graphs[2300:], 100)
    return TaskCase(module, loaders, ood_graphs)


CASES = {
    "multilabel": build_multilabel_case,
    "segmentation": build_segmentation_case,
    "tokens": build_token_case,
    "regression": build_regression_case,
    "graphs": build_graph_case,
}


def run_case(name, data_directory):
    """Train the case, and return the logged values of each validation."""
    torch.manual_seed(0)
    case = CASES[name](data_directory)
    monitor = NoiseGradMonitor(case.ood_inputs, early_stopping=False, max_samples=200)
    create_quiet_trainer(max_epochs=case.epoch_count, callbacks=[monitor]).fit(case.module, *case.loaders)
    return list(monitor.report.rows)


def format_curve(logged_rows, keys):
    """Format the first, highest and last value that was logged under one of `keys`."""
    values = [row[key] for row in logged_rows for key in keys if key in row]
    return f"{values[0]:.2f}, {max(values):.2f}, {values[-1]:.2f}" if values else ""


def main():
    data_directory = create_argument_parser(__doc__).parse_args().data
    table_rows = []
    for name in CASES:
        logged_rows = load_or_compute_json(f"tasks/{name}", partial(run_case, name, data_directory))
        table_rows.append([name, *(format_curve(logged_rows, keys) for keys in CURVE_KEYS.values())])
    print_table(("Task", *(f"{title}: first, highest, last" for title in CURVE_KEYS)), table_rows)


if __name__ == "__main__":
    main()
