"""Third-party models with synthetic data, on which `integrations` measures the cost of the Fisher form.

Each builder returns `(module, train_loader, validation_loader, inputs)`, where `inputs` is the batch to time.
"""

import random
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks.scenarios.text import MINILM, sample_passages
from benchmarks.shared import networks


class StepFunctionModule(L.LightningModule):
    """Runs `train_step(module, batch)`, which returns the loss, and `validate_step`, by default the same."""

    def __init__(self, network, train_step, validate_step=None, learning_rate=1e-3):
        super().__init__()
        self.network = network.train()
        self.train_step = train_step
        self.validate_step = validate_step or train_step
        self.learning_rate = learning_rate

    def forward(self, *args, **kwargs):
        return self.network(*args, **kwargs)

    def training_step(self, batch, batch_index):
        return self.train_step(self, batch)

    def validation_step(self, batch, batch_index):
        self.validate_step(self, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def generate_smooth_images(sample_count, channel_count, *size):
    """Return upsampled random images or volumes, with a little noise."""
    mode = "bilinear" if len(size) == 2 else "trilinear"
    images = F.interpolate(torch.randn(sample_count, channel_count, *[4] * len(size)), size, mode=mode)
    return images + 0.05 * torch.randn_like(images)


def create_dict_loaders(**columns):
    """Return a training and a validation loader whose batches are dicts with the keys of `columns`."""
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return DataLoader(samples, 8), DataLoader(samples[:40], 8)


def build_torchgeo_multilabel():
    from torchgeo.trainers import ClassificationTask

    images = generate_smooth_images(400, 6, 64, 64)
    labels = (images[:, :4].mean((2, 3)) > 0).long()
    module = ClassificationTask("resnet18", in_channels=6, task="multilabel", num_labels=4, loss="bce")
    return module, *create_dict_loaders(image=images, label=labels), images


def build_torchgeo_segmentation():
    from torchgeo.trainers import SemanticSegmentationTask

    images = generate_smooth_images(300, 4, 64, 64)
    module = SemanticSegmentationTask("unet", "resnet18", in_channels=4, num_classes=4, ignore_index=0)
    return module, *create_dict_loaders(image=images, mask=images.argmax(1)), images


def build_monai_unet(use_sliding_window=False):
    import monai

    volumes = generate_smooth_images(240, 1, 32, 32, 32)
    dice_loss = monai.losses.DiceLoss(to_onehot_y=True, softmax=True)
    network = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2)

    def compute_loss(module, batch):
        return dice_loss(module(batch["image"]), batch["label"])

    def compute_sliding_window_loss(module, batch):
        logits = monai.inferers.sliding_window_inference(batch["image"], (24, 24, 24), 4, module.forward)
        return dice_loss(logits, batch["label"])

    validate_step = compute_sliding_window_loss if use_sliding_window else compute_loss
    module = StepFunctionModule(network, compute_loss, validate_step, learning_rate=1e-2)
    meta_tensors = [monai.data.MetaTensor(volume) for volume in volumes]
    return module, *create_dict_loaders(image=meta_tensors, label=(volumes > 0.4).float()), volumes


def build_smp_unet():
    import segmentation_models_pytorch as smp

    images = generate_smooth_images(300, 3, 128, 128)
    dice_loss = smp.losses.DiceLoss("binary")
    module = StepFunctionModule(
        smp.Unet("resnet18", encoder_weights=None),
        lambda module, batch: dice_loss(module(batch["image"]), batch["mask"]),
    )
    return module, *create_dict_loaders(image=images, mask=(images[:, :1] > 0.4).long()), images


def build_plain_unet():
    images = generate_smooth_images(200, 3, 64, 64)
    module = StepFunctionModule(
        networks.UNet(3), lambda module, batch: F.cross_entropy(module(batch["image"]), batch["mask"])
    )
    return module, *create_dict_loaders(image=images, mask=images.argmax(1)), images


def _build_hugging_face(checkpoint, model_class_name, collator_class_name, compute_labels, **model_options):
    """Build a case on docstring passages, whose labels are `compute_labels(token_ids)`."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    network = getattr(transformers, model_class_name).from_pretrained(checkpoint, **model_options)
    texts = sample_passages(("email",), random.Random(0))[0][:200]
    samples = [
        {**encoding, "labels": compute_labels(encoding["input_ids"])} for encoding in map(tokenizer, texts)
    ]
    collator = getattr(transformers, collator_class_name)(tokenizer)
    return (
        StepFunctionModule(network, lambda module, batch: module(**batch).loss, learning_rate=1e-4),
        DataLoader(samples, 8, collate_fn=collator),
        DataLoader(samples[:80], 8, collate_fn=collator),
        dict(tokenizer(texts, padding=True, return_tensors="pt")),
    )


def build_bert_ner():
    def compute_tags(token_ids):
        return [-100, *(3 * (token_id > 5000) for token_id in token_ids[1:-1]), -100]

    return _build_hugging_face(
        "dslim/bert-base-NER",
        "AutoModelForTokenClassification",
        "DataCollatorForTokenClassification",
        compute_tags,
    )


def build_glue_regression():
    return _build_hugging_face(
        MINILM,
        "AutoModelForSequenceClassification",
        "DataCollatorWithPadding",
        lambda token_ids: len(token_ids) / 10 - 2,
        num_labels=1,
    )


def build_geometric_gin():
    from benchmarks.shared.geometric import Batch, Data, DataLoader

    graphs = []
    for node_count in torch.randint(10, 30, (800,)).tolist():
        label = node_count % 2
        features = torch.randn(node_count, 7) + label
        graphs.append(Data(features, torch.randint(node_count, (2, 2 * node_count)), y=label))
    module = StepFunctionModule(
        networks.GinClassifier(7, 2), lambda module, batch: F.cross_entropy(module(batch), batch.y)
    )
    return module, DataLoader(graphs, 32), DataLoader(graphs[:200], 32), Batch.from_data_list(graphs[:200])


CASES = {
    "torchgeo_multilabel": build_torchgeo_multilabel,
    "torchgeo_segmentation": build_torchgeo_segmentation,
    "monai_unet": build_monai_unet,
    "monai_sliding_window": partial(build_monai_unet, use_sliding_window=True),
    "smp_unet": build_smp_unet,
    "own_unet": build_plain_unet,
    "bert_ner": build_bert_ner,
    "glue_regression": build_glue_regression,
    "geometric_gin": build_geometric_gin,
}
