"""Inference of the task, and of the format of its outputs and labels."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, audit
from tests.helpers.models import FunctionModel
from tests.helpers.reference_metrics import compute_reference_metric
from tests.helpers.task_problems import (
    PROBLEMS,
    CriterionModule,
    Problem,
    UNet,
    build_tanh_mlp,
    compute_pixel_loss,
    make_segmentation_labels,
    make_table_inputs,
    make_token_ids,
)
from tests.helpers.training import compute_expected_auc, get_logged_metric, run_fit


def make_one_hot_labels(x):
    return F.one_hot(x[:, :4].argmax(1), 4).float()


def build_table_problem(output_size, make_labels, loss):
    return Problem("", lambda: build_tanh_mlp(output_size), make_table_inputs, make_labels, loss)


def fit_one_epoch(problem):
    """Return the record of the evaluation, and the trained module."""
    monitor = FisherAUCMonitor(problem.make_ood_inputs())
    module = problem.fit_module(monitor, max_epochs=1)
    return monitor.history[-1], module


@cache
def get_standard_record(problem_name):
    """Return the record of `fit_one_epoch(PROBLEMS[problem_name])`, computed once per process."""
    return fit_one_epoch(PROBLEMS[problem_name])[0]


@pytest.mark.parametrize(
    ("make_labels", "output_size", "loss", "expected_task"),
    [
        (make_one_hot_labels, 4, nn.BCEWithLogitsLoss(), "multilabel"),
        (make_one_hot_labels, 4, nn.CrossEntropyLoss(), "multiclass"),
        (make_one_hot_labels, 4, lambda z, y: -(y * z.log_softmax(1)).mean(), "multiclass"),
        (make_one_hot_labels, 4, lambda z, y: (1 - z * (2 * y - 1)).relu().mean(), "multilabel"),
        (make_one_hot_labels, 4, lambda z, y: (z.sigmoid() - y).abs().mean(), "multilabel"),
        (lambda x: x[:, :4].softmax(1), 4, F.mse_loss, "regression"),
        (lambda x: (x[:, :1] > 0).float(), 1, F.mse_loss, "regression"),
        (lambda x: (x[:, :1] > 0).float(), 1, F.binary_cross_entropy_with_logits, "multiclass"),
        (lambda x: x[:, :4] * (torch.arange(len(x)) > 15)[:, None], 4, F.mse_loss, "regression"),
        (lambda x: 3 * x[:, :4], 4, lambda z, y: (z - y).square().mean(), "regression"),
    ],
)
def test_loss_determines_task_for_ambiguous_labels(make_labels, output_size, loss, expected_task):
    record, _ = fit_one_epoch(build_table_problem(output_size, make_labels, loss))
    assert record["task"] == expected_task


def test_training_gradient_determines_task_without_validation_loss(monkeypatch):
    def call_without_loss(module, batch, batch_idx):
        return module(batch[0])

    monkeypatch.setattr(CriterionModule, "validation_step", call_without_loss, raising=False)
    record, _ = fit_one_epoch(build_table_problem(4, make_one_hot_labels, F.binary_cross_entropy_with_logits))
    assert record["task"] == "multilabel"


@pytest.mark.parametrize(
    ("problem_name", "encode", "decode"),
    [
        ("number", lambda y: 50 + 9 * y, lambda y: (y - 50) / 9),
        ("shares", lambda y: y * torch.tensor([5, 70]), lambda y: y / torch.tensor([5, 70])),
        ("one channel", lambda y: 255 * y.byte(), lambda y: y / 255),
        ("masks", lambda y: y + 1, lambda y: y - 1),
        ("masks", lambda y: y / 255, lambda y: (255 * y).round().long()),
        ("number", torch.exp, torch.log),
        ("tokens", lambda y: y.roll(1, 1), lambda y: y.roll(-1, 1)),
        ("tags", lambda y: 2 * y - 1, lambda y: (y + 1) / 2),
    ],
)
def test_label_transform_in_step_is_applied_to_metric(problem_name, encode, decode):
    problem = PROBLEMS[problem_name]
    encoded_problem = replace(
        problem, labels=lambda x: encode(problem.labels(x)), loss=lambda z, y: problem.loss(z, decode(y))
    )
    actual, _ = fit_one_epoch(encoded_problem)
    expected = get_standard_record(problem_name)
    assert actual["task"] == expected["task"]
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=1e-3)


def test_one_based_classes_and_rescaled_targets_are_inferred():
    one_based_problem = build_table_problem(
        5, lambda x: x[:, :4].argmax(1) + 1, lambda z, y: F.cross_entropy(z, y - 1)
    )
    rescaled_problem = build_table_problem(
        1, lambda x: 50 + 9 * x[:, :1], lambda z, y: (z - (y - 50) / 9).square().mean()
    )
    for problem in (one_based_problem, rescaled_problem):
        record, _ = fit_one_epoch(problem)
        assert record["accuracy"] > 0.75


def test_r2_excludes_targets_masked_in_loss():
    problem = replace(
        PROBLEMS["depths"],
        labels=lambda x: (x[:, :1] + 5) * (x[:, 1:] > -1),
        loss=lambda z, y: F.l1_loss(z[y > 0], y[y > 0]),
    )
    record, module = fit_one_epoch(problem)
    x, y = problem.make_data(120, 2)
    is_valid = y > 0
    pixel_weights = is_valid / is_valid.sum((2, 3), keepdim=True)  # each image has a total weight of 1
    expected_r2 = r2_score(y[is_valid], module(x)[is_valid].detach(), sample_weight=pixel_weights[is_valid])
    assert record["accuracy"] == pytest.approx(expected_r2, abs=1e-4)


def test_forecast_r2_uses_per_channel_mean():
    problem = Problem(
        "",
        lambda: nn.Sequential(build_tanh_mlp(24), nn.Unflatten(1, (8, 3))),
        make_table_inputs,
        lambda x: torch.randn(len(x), 8, 3) + torch.arange(3),
        F.mse_loss,
    )
    record, module = fit_one_epoch(problem)
    x, y = problem.make_data(120, 2)
    assert record["accuracy"] == pytest.approx(r2_score(y.flatten(0, 1), module(x).flatten(0, 1).detach()))
    assert record["at_chance"]


def build_unet(transform_output):
    return FunctionModel(lambda m, x: transform_output(m.net(x)), net=UNet(3))


SEGMENTATION_FORMATS = {  # the fields that replace those of the standard segmentation problem
    "dict output": {
        "build": lambda: build_unet(lambda z: {"out": z, "aux": -z}),
        "loss": lambda z, y: compute_pixel_loss(z["out"], y),
    },
    "deep supervision": {
        "build": lambda: build_unet(lambda z: (-z[..., ::2, ::2], z)),
        "loss": lambda z, y: compute_pixel_loss(z[1], y),
    },
    "log-probabilities": {"build": lambda: build_unet(lambda z: z.log_softmax(1))},
    "uint8 masks with channel": {
        "labels": lambda x: make_segmentation_labels(x)[:, None].byte(),
        "loss": lambda z, y: compute_pixel_loss(z, y[:, 0].long()),
    },
    "custom ignore_index": {
        "labels": lambda x: make_segmentation_labels(x).clamp_max(3),
        "loss": lambda z, y: F.cross_entropy(z, y, ignore_index=3),
    },
    "higher-resolution masks": {
        "labels": lambda x: make_segmentation_labels(x).repeat_interleave(2, 1).repeat_interleave(2, 2),
        "loss": lambda z, y: compute_pixel_loss(z, y[:, ::2, ::2]),
    },
}


@pytest.mark.parametrize("name", SEGMENTATION_FORMATS)
def test_segmentation_metrics_are_independent_of_format(name):
    actual, _ = fit_one_epoch(replace(PROBLEMS["masks"], **SEGMENTATION_FORMATS[name]))
    expected = get_standard_record("masks")
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=1e-3)
    assert actual["sets"]["unusual"]["auc"] == pytest.approx(expected["sets"]["unusual"]["auc"], abs=0.01)


def test_mask_is_selected_over_scalar_field_in_dict_batch():
    class DictBatchModule(CriterionModule):
        def compute_loss(self, batch):
            return compute_pixel_loss(self(batch["image"]), batch["mask"])

    problem = PROBLEMS["masks"]
    images, masks = problem.make_data(60, 1)
    items = [{"image": image, "mask": mask, "site": 1} for image, mask in zip(images, masks, strict=True)]
    loader = DataLoader(items, 16)
    module = DictBatchModule(lambda: UNet(3))
    trainer = run_fit(NoiseGradMonitor(2 * images), module=module, train=loader, val=loader)
    expected_accuracy = compute_reference_metric(module, problem, images, masks)
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected_accuracy)


def test_sliding_window_step_is_scored_on_center_window():
    class SlidingWindowModule(CriterionModule):
        def validation_step(self, batch, batch_idx):
            for window in batch[0].split(4, 3):
                self(window)

    problem = PROBLEMS["masks"]
    module = SlidingWindowModule(lambda: UNet(3))
    module.criterion = compute_pixel_loss
    images, masks = problem.make_data(120, 2)
    trainer = run_fit(
        NoiseGradMonitor(2 * images),
        module=module,
        train=problem.build_loader(64, 1),
        val=problem.build_loader(120, 2),
    )
    center_images = images[..., 4:8]
    expected_accuracy = compute_reference_metric(module, problem, center_images, masks[..., 4:8])
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected_accuracy)
    expected_auc = compute_expected_auc(module, center_images, 2 * center_images)
    assert get_logged_metric(trainer) == pytest.approx(expected_auc, abs=1e-3)


def test_hugging_face_token_classifier_with_variable_length_texts():
    import transformers

    class TokenClassifierModule(CriterionModule):
        def forward(self, **batch):
            return self.net(**batch)

        def compute_loss(self, batch):
            return self(**batch).loss

    def collate_items(items):
        padding_values = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {
            key: pad_sequence([torch.tensor(item[key]) for item in items], True, padding_value)
            for key, padding_value in padding_values.items()
        }

    def make_unpadded_items(padded_ids):
        texts = [row[row > 0] for row in padded_ids]
        return [
            {"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "labels": (ids % 3).tolist()}
            for ids in texts
        ]

    config = transformers.BertConfig(
        vocab_size=30,
        num_labels=3,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    module = TokenClassifierModule(lambda: transformers.BertForTokenClassification(config))
    token_ids = make_token_ids(90)
    ood_token_ids = token_ids.clamp_max(2)
    loader = DataLoader(make_unpadded_items(token_ids), 4, collate_fn=collate_items)
    ood_items = [
        {key: item[key] for key in ("input_ids", "attention_mask")}
        for item in make_unpadded_items(ood_token_ids)
    ]
    monitor = NoiseGradMonitor(ood_items)
    run_fit(monitor, module=module, train=loader, val=loader, logger=True)

    padded_model = FunctionModel(lambda m, x: m.net(x, x > 0).logits, net=module.net.eval())
    problem = PROBLEMS["tokens"]
    row = monitor.report.rows[-1]
    expected_accuracy = compute_reference_metric(padded_model, problem, token_ids, problem.labels(token_ids))
    assert row["saturation/accuracy"] == pytest.approx(expected_accuracy)
    expected_auc = compute_expected_auc(padded_model, token_ids, ood_token_ids)
    assert row["fisher/auc"] == pytest.approx(expected_auc, abs=2e-3)
    assert row["noisegrad/sigma"] > 0


def test_segmentation_with_variable_image_sizes():
    problem = PROBLEMS["masks"]
    module = problem.fit_module(max_epochs=1)
    images, masks = problem.make_data(40, 2)
    widths = [8, 12] * 20
    samples = [
        (image[..., :width], mask[..., :width])
        for image, mask, width in zip(images, masks, widths, strict=True)
    ]
    (row,) = audit(module, DataLoader(samples, 1), 2 * images, log_dir="logs").rows
    expected_accuracy = compute_reference_metric(module, problem, images, masks)
    assert row["saturation/accuracy"] == pytest.approx(expected_accuracy, abs=0.03)
    assert row["noisegrad/sigma"] > 0
