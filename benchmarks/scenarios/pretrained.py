"""Scenarios with a pretrained backbone and little training data. They need timm and transformers."""

import random

import torch
from torch import nn

from benchmarks.scenarios.scenario import Scenario
from benchmarks.scenarios.text import MINILM, add_typing_errors, sample_passages, tokenize_texts
from benchmarks.shared.data import load_dataset
from benchmarks.shared.transforms import add_noise, blur_images, invert_green_channel, resize_images

RESNET = "timm/resnet18.a1_in1k"
DINO = "facebook/dinov2-small"
TRAIN_COUNT = 700
VALIDATION_COUNT = 1000
OOD_COUNT = 500


class BackboneClassifier(nn.Module):
    """A pretrained backbone and a new linear head, on images in [0, 1] or on token ids padded with 0.

    `stage_names` names the submodules whose outputs the multi-layer baselines use.
    """

    def __init__(self, backbone_name, class_count):
        super().__init__()
        import timm
        import transformers

        self.is_timm_model = backbone_name.startswith("timm/")
        if self.is_timm_model:
            timm_name = backbone_name.removeprefix("timm/")
            self.backbone = timm.create_model(timm_name, pretrained=True, num_classes=0)
            self.stage_names = ["backbone.act1", *(f"backbone.layer{index}" for index in range(1, 5))]
            feature_count = 512
        else:
            self.backbone = transformers.AutoModel.from_pretrained(backbone_name)
            depth = self.backbone.config.num_hidden_layers
            self.stage_names = [f"backbone.encoder.layer.{index}" for index in range(0, depth, depth // 6)]
            self.stage_names[-1] = f"backbone.encoder.layer.{depth - 1}"
            feature_count = 384
        self.head = nn.Linear(feature_count, class_count)

    def compute_features(self, inputs, attention_mask=None):
        """Return the input of the head. For text, that is the mean over the tokens that are not padding."""
        if not inputs.is_floating_point():
            mask = (inputs > 0 if attention_mask is None else attention_mask)[..., None]
            return (self.backbone(inputs, mask[..., 0]).last_hidden_state * mask).sum(1) / mask.sum(1)
        output = self.backbone((inputs - 0.45) / 0.225)
        return output if self.is_timm_model else output.pooler_output

    def forward(self, inputs, attention_mask=None):
        return self.head(self.compute_features(inputs, attention_mask))


def build_image_scenario(
    data_directory, seed, backbone_name, dataset_name, known_classes, ood_dataset_name, corruption_names
):
    """Classify the `known_classes` of one dataset.

    The OOD sets are a second dataset, the remaining classes if there are any, and the named corruptions.
    """
    size = 64 if backbone_name.startswith("timm/") else 56
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, dataset_name)
    classes = torch.tensor(known_classes)
    is_trained = torch.isin(train_labels, classes)

    def select_known(images, labels, count):
        is_known = torch.isin(labels, classes)
        class_indices = torch.searchsorted(classes, labels[is_known][:count])
        return resize_images(images[is_known][:count], size), class_indices

    unused_images = resize_images(train_images[is_trained][TRAIN_COUNT:][:OOD_COUNT], size)
    corrupted_images = {
        "blurred": blur_images(unused_images, 5),
        "noisy": add_noise(unused_images, 0.1, seed),
        "dark": 0.4 * unused_images,
        "green inverted": invert_green_channel(unused_images),
    }
    other_images = load_dataset(data_directory, ood_dataset_name).test_inputs[:OOD_COUNT]
    ood_sets = {f"{ood_dataset_name} photographs": resize_images(other_images, size)}
    if not is_trained.all():
        ood_sets["new classes"] = resize_images(train_images[~is_trained][:OOD_COUNT], size)
    return Scenario(
        model=BackboneClassifier(backbone_name, len(known_classes)),
        train_data=select_known(train_images, train_labels, TRAIN_COUNT),
        validation_data=select_known(test_images, test_labels, VALIDATION_COUNT),
        ood_sets=ood_sets | {name: corrupted_images[name] for name in corruption_names},
    )


def build_text_scenario(data_directory, seed, known_packages, ood_packages):
    """Classify docstring passages by their standard library package, with MiniLM."""
    rng = random.Random(seed)
    texts, labels = sample_passages(known_packages, rng)
    unused_texts = texts[-OOD_COUNT:]
    ood_texts = {
        "other packages": sample_passages(ood_packages, rng)[0][:OOD_COUNT],
        "shuffled words": [" ".join(rng.sample(words, len(words))) for words in map(str.split, unused_texts)],
        "typing errors": add_typing_errors(unused_texts, rng),
    }
    validation_rows = slice(TRAIN_COUNT, min(TRAIN_COUNT + VALIDATION_COUNT, len(texts) - OOD_COUNT))
    return Scenario(
        model=BackboneClassifier(MINILM, len(known_packages)),
        train_data=(tokenize_texts(texts[:TRAIN_COUNT]), labels[:TRAIN_COUNT]),
        validation_data=(tokenize_texts(texts[validation_rows]), labels[validation_rows]),
        ood_sets={name: tokenize_texts(set_texts) for name, set_texts in ood_texts.items()},
    )
