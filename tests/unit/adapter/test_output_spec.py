"""The output spec inferred from a module's steps gives the true metric, or else falls back to features."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import (
    FisherAUCMonitor,
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    NoiseGradWarning,
    SetupError,
    UndefinedError,
    audit,
    calibrate_sigma,
)
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_identical, assert_saved_detector_matches, count_noisegrad_warnings
from tests.helpers.synthetic_data import make_ood_inputs
from tests.helpers.task_problems import build_tanh_mlp
from tests.helpers.training import compute_expected_auc, get_logged_metric, run_fit

INPUTS = torch.randn(320, 6, generator=torch.Generator().manual_seed(0))
CLASSES = INPUTS[:, :4].argmax(1)
CLASS_LOOKUP = torch.tensor([0, 2, 3, 1])
BINARY_LABELS = (INPUTS[:, 0] > 0).float()
COUNTS = INPUTS[:, 0].clamp_min(0).mul(2).floor()
ORDINAL_LABELS = torch.bucketize(INPUTS[:, 0].clone(), torch.tensor([-0.7, 0, 0.7]))
ALL_ROWS = slice(None)
bce_with_logits = F.binary_cross_entropy_with_logits


class StepFunctionModule(ClassifierModule):
    """Each step is a function of `(module, inputs, labels)`. Validation defaults to the training step."""

    def __init__(self, build, training_step, validation_step=None):
        super().__init__(build)
        self.training_function = training_step
        self.validation_function = validation_step or training_step

    def training_step(self, batch, batch_idx):
        return self.training_function(self, *batch)

    def validation_step(self, batch, batch_idx):
        self.validation_function(self, *batch)


def build_step_module(output_size, training_step, validation_step=None):
    return StepFunctionModule(lambda: build_tanh_mlp(output_size), training_step, validation_step)


@dataclass
class StepCase:
    output_size: int
    batch_labels: torch.Tensor
    training_step: Callable
    validation_step: Callable | None = None
    true_labels: torch.Tensor | None = None  # what the output predicts, if that is not `batch_labels`
    activation: Callable = torch.clone  # applied to the output before the metric

    def __post_init__(self):
        if self.true_labels is None:
            self.true_labels = self.batch_labels

    def build_module(self):
        return build_step_module(self.output_size, self.training_step, self.validation_step)


def fit_and_get_last_row(module, inputs, labels, val_order=ALL_ROWS, monitor=None, **trainer_options):
    """Train and validate on the same data, check the saved detector, and return the report's last row."""
    monitor = monitor or NoiseGradMonitor(heatmaps=False)
    train_loader = DataLoader(TensorDataset(inputs, labels), 32)
    val_loader = DataLoader(TensorDataset(inputs[val_order], labels[val_order]), 32)
    run_fit(monitor, module=module, train=train_loader, val=val_loader, **trainer_options)
    assert_saved_detector_matches(monitor, module.eval(), inputs[:32])
    return monitor.report.rows[-1]


def call_without_loss(module, x, y):
    return module(x)


def compute_lookup_loss(module, x, y):
    return F.cross_entropy(module(x), CLASS_LOOKUP[y])


def compute_focal_loss(module, x, y):
    log_probability = module(x).log_softmax(1).gather(1, y[:, None])
    return -((1 - log_probability.exp()) ** 2 * log_probability).mean()


def compute_mixup_loss(module, x, y):
    logits = module(0.7 * x + 0.3 * x.flip(0))
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.flip(0))


CLASSIFICATION_CASES = {
    "label lookup": StepCase(4, CLASSES, compute_lookup_loss, true_labels=CLASS_LOOKUP[CLASSES]),
    "temperature": StepCase(
        4, CLASSES + 1, lambda m, x, y: F.cross_entropy(m(x) / 2, y - 1), true_labels=CLASSES
    ),
    "ignore_index 0": StepCase(
        4,
        CLASSES,
        lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=0),
        true_labels=CLASSES.masked_fill(CLASSES == 0, -1),
    ),
    "ignore_index 255": StepCase(
        4,
        CLASSES.masked_fill(CLASSES == 2, 255),
        lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=255),
        true_labels=CLASSES.masked_fill(CLASSES == 2, -1),
    ),
    "binary smoothing": StepCase(
        1, BINARY_LABELS, lambda m, x, y: bce_with_logits(m(x)[:, 0], 0.9 * y + 0.05)
    ),
    "one-vs-rest": StepCase(4, CLASSES, lambda m, x, y: bce_with_logits(m(x), F.one_hot(y, 4).float())),
    "focal": StepCase(4, CLASSES, compute_focal_loss),
    "hinge": StepCase(4, CLASSES, lambda m, x, y: F.multi_margin_loss(m(x), y)),
    "hinge on signs": StepCase(
        1,
        2 * BINARY_LABELS - 1,
        lambda m, x, y: (1 - m(x)[:, 0] * y).relu().mean(),
        true_labels=BINARY_LABELS,
    ),
    "mixup": StepCase(4, CLASSES, compute_mixup_loss, call_without_loss),
    "label smoothing": StepCase(
        4, CLASSES, lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1), call_without_loss
    ),
}


@pytest.mark.parametrize("name", CLASSIFICATION_CASES)
def test_accuracy_matches_sklearn_with_validation_sorted_by_class(name):
    case = CLASSIFICATION_CASES[name]
    is_binary = case.output_size == 1
    module = case.build_module()
    val_order = ALL_ROWS if is_binary else case.batch_labels.argsort()
    row = fit_and_get_last_row(module, INPUTS, case.batch_labels, val_order)
    logits = module(INPUTS)
    predictions = logits[:, 0] > 0 if is_binary else logits.argmax(1)
    is_labelled = case.true_labels >= 0
    expected_accuracy = balanced_accuracy_score(case.true_labels[is_labelled], predictions[is_labelled])
    assert row["saturation/accuracy"] == pytest.approx(expected_accuracy)
    assert row["saturation/accuracy"] > 0.8


def compute_mixup_regression_loss(module, x, y):
    return F.mse_loss(module(0.7 * x + 0.3 * x.flip(0))[:, 0], 0.7 * y + 0.3 * y.flip(0))


REGRESSION_CASES = {
    "counts with leading zeros": StepCase(1, COUNTS, lambda m, x, y: ((m(x)[:, 0] - y) ** 2).mean()),
    "mixup": StepCase(1, INPUTS[:, 0], compute_mixup_regression_loss, call_without_loss),
    "denormalized in validation": StepCase(
        1,
        50 + 9 * INPUTS[:, :1],
        lambda m, x, y: F.mse_loss(m(x), (y - 50) / 9),
        lambda m, x, y: (y - (9 * m(x) + 50)).abs().mean(),
        true_labels=INPUTS[:, 0],
    ),
    "autoencoder": StepCase(6, CLASSES, lambda m, x, y: F.mse_loss(x, m(x)), true_labels=INPUTS),
    "autoencoder without validation loss": StepCase(
        6, CLASSES, lambda m, x, y: F.mse_loss(m(x), x), call_without_loss, true_labels=INPUTS
    ),
    "tanh in loss": StepCase(
        6, INPUTS.tanh(), lambda m, x, y: F.mse_loss(m(x).tanh(), y), activation=torch.tanh
    ),
}


@pytest.mark.parametrize("name", REGRESSION_CASES)
def test_r2_matches_sklearn(name):
    case = REGRESSION_CASES[name]
    module = case.build_module()
    row = fit_and_get_last_row(module, INPUTS, case.batch_labels, COUNTS.argsort(), max_epochs=4)
    expected_r2 = r2_score(case.true_labels, case.activation(module(INPUTS)).detach())
    assert row["saturation/r2"] == pytest.approx(expected_r2, abs=1e-4)
    assert row["saturation/r2"] > 0.5


def test_autoencoder_with_bce_loss_is_scored_after_sigmoid():
    module = build_step_module(6, lambda m, x, y: bce_with_logits(m(x), x))
    inputs = INPUTS.sigmoid()
    row = fit_and_get_last_row(module, inputs, CLASSES)
    assert row["saturation/r2"] == pytest.approx(
        r2_score(inputs, module(inputs).sigmoid().detach()), abs=1e-4
    )


def test_r2_excludes_nearly_constant_targets():
    targets = torch.cat([INPUTS, torch.zeros(len(INPUTS), 1)], 1)
    targets[0, 6] = 1 / 255
    module = build_step_module(7, lambda m, x, y: F.mse_loss(m(x), y))
    row = fit_and_get_last_row(module, INPUTS, targets)
    assert row["saturation/r2"] == pytest.approx(r2_score(INPUTS, module(INPUTS)[:, :6].detach()), abs=1e-4)


def test_next_token_labels_are_shifted():
    def compute_next_token_loss(module, x, y):
        return F.cross_entropy(module(x)[:, :-1].reshape(-1, 7), y[:, 1:].flatten())

    token_ids = (CLASSES[:, None] + torch.arange(5)) % 7
    module = StepFunctionModule(lambda: nn.Embedding(7, 7), compute_next_token_loss)
    assert fit_and_get_last_row(module, token_ids, token_ids, max_epochs=6)["saturation/accuracy"] == 1


def compute_cosface_loss(module, x, y):
    cosines = F.normalize(module(x)) @ torch.eye(4).flip(0)
    return F.cross_entropy(16 * (cosines - 0.2 * F.one_hot(y, 4)), y)


def compute_contrastive_loss(module, x, y):
    embeddings = F.normalize(module(torch.cat([x, x + 0.1])))
    return F.cross_entropy(embeddings[: len(x)] @ embeddings[len(x) :].T, torch.arange(len(x)))


def compute_two_head_loss(module, x, y):
    outputs = module(x)
    return F.cross_entropy(outputs[:, :4], y) + F.cross_entropy(outputs[:, 4:], y % 2)


UNCONFIRMED_OUTPUT_CASES = {
    "cosface": StepCase(4, CLASSES, compute_cosface_loss),
    "contrastive": StepCase(8, CLASSES, compute_contrastive_loss),
    "two heads": StepCase(6, CLASSES, compute_two_head_loss),
    "ordinal": StepCase(
        4, ORDINAL_LABELS, lambda m, x, y: bce_with_logits(m(x), (y[:, None] >= torch.arange(4)).float())
    ),
    "poisson": StepCase(1, 2 + COUNTS, lambda m, x, y: F.poisson_nll_loss(m(x)[:, 0], y)),
    "label lookup only in training": StepCase(4, CLASSES, compute_lookup_loss, call_without_loss),
    "label scaling only in training": StepCase(
        1, 9 * INPUTS[:, :1], lambda m, x, y: F.mse_loss(m(x), y / 9), call_without_loss
    ),
}


@pytest.mark.parametrize("name", UNCONFIRMED_OUTPUT_CASES)
def test_unconfirmed_output_falls_back_to_features_with_one_warning(name):
    case = UNCONFIRMED_OUTPUT_CASES[name]
    monitor = NoiseGradMonitor("outlier")
    with pytest.warns(NoiseGradWarning, match="cannot be confirmed.*`task=`") as recorded_warnings:
        row = fit_and_get_last_row(
            case.build_module(), INPUTS, case.batch_labels, monitor=monitor, logger=True, max_epochs=3
        )
    assert count_noisegrad_warnings(recorded_warnings) == 1
    assert row["novelty/auc"] > 0.9
    assert not {"fisher/auc", "saturation/accuracy", "saturation/r2", "noisegrad/sigma"} & row.keys()
    assert "keep the last weights" in str(monitor.report)
    assert not monitor.best_model_path


def test_task_option_overrides_inference():
    module = build_step_module(4, compute_cosface_loss)
    row = fit_and_get_last_row(module, INPUTS, CLASSES, monitor=NoiseGradMonitor(task="multiclass"))
    expected_accuracy = balanced_accuracy_score(CLASSES, module(INPUTS).argmax(1))
    assert row["saturation/accuracy"] == pytest.approx(expected_accuracy)

    classifier = ClassifierModule(lambda: build_tanh_mlp(4))
    row = fit_and_get_last_row(classifier, INPUTS, CLASSES, monitor=NoiseGradMonitor(task="features"))
    assert "fisher/auc" not in row


def test_audit_takes_labels_from_loss_or_from_batch_for_plain_module():
    module = build_step_module(4, compute_lookup_loss)
    loader = DataLoader(TensorDataset(INPUTS, CLASSES), 32)
    lookup_accuracy = fit_and_get_last_row(module, INPUTS, CLASSES)["saturation/accuracy"]
    assert audit(module, loader).rows[0]["saturation/accuracy"] == pytest.approx(lookup_accuracy)
    batch_label_accuracy = balanced_accuracy_score(CLASSES, module(INPUTS).argmax(1))
    assert audit(module.net, loader).rows[0]["saturation/accuracy"] == pytest.approx(batch_label_accuracy)


def test_task_inference_makes_no_extra_training_step_calls():
    def train_and_count_steps(*callbacks):
        generator = torch.Generator().manual_seed(1)
        call_counter = itertools.count()

        def compute_noisy_loss(module, x, y):
            noise = torch.randn(x.shape, generator=generator) / (9 + next(call_counter))
            return bce_with_logits(module(x + noise), y)

        loader = DataLoader(TensorDataset(INPUTS, (INPUTS[:, :4] > 0).float()), 32)
        module = build_step_module(4, compute_noisy_loss, call_without_loss)
        run_fit(*callbacks, module=module, train=loader, val=loader)
        return module.state_dict(), next(call_counter)

    monitor = NoiseGradMonitor()
    assert_identical(train_and_count_steps(monitor), train_and_count_steps())
    assert monitor.monitor.history[-1]["task"] == "multilabel"


def test_scheduled_forward_argument_is_inferred_at_each_validation():
    class ScheduledScaleModule(ClassifierModule):
        def forward(self, x, scale=1.0):
            return scale * self.net(x)

        def validation_step(self, batch, batch_idx):
            self(batch[0], 0.1 + 5.0 * self.current_epoch)

    monitor = FisherAUCMonitor(make_ood_inputs())
    module = ScheduledScaleModule()
    trainer = run_fit(monitor, module=module)
    current_scale_auc = compute_expected_auc(module, forward=lambda m, x: m(x, 5.1))
    initial_scale_auc = compute_expected_auc(module, forward=lambda m, x: m(x, 0.1))
    assert get_logged_metric(trainer) == pytest.approx(current_scale_auc)
    assert abs(current_scale_auc - initial_scale_auc) > 0.05
    assert len(monitor.history) == 2


def test_builtin_corruptions_work_with_preprocessing_in_step():
    normalizing_module = build_step_module(4, lambda m, x, y: F.cross_entropy(m((x - 50) / 9), y))
    actual = fit_and_get_last_row(normalizing_module, 50 + 9 * INPUTS, CLASSES)
    # With the same rounding, the inputs have the same hashes, and so get the same random corruptions.
    normalized_inputs = (50 + 9 * INPUTS - 50) / 9
    plain_row = fit_and_get_last_row(ClassifierModule(lambda: build_tanh_mlp(4)), normalized_inputs, CLASSES)
    expected = {key: value for key, value in plain_row.items() if key.endswith(("auc", "accuracy"))}
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=0.02)


def test_active_dropout_in_validation_requires_forward_option():
    class MonteCarloDropoutModule(ClassifierModule):
        def on_validation_model_eval(self):
            self.eval().net[3].train()

    with pytest.raises(SetupError, match=r"'net\.3' stays in training mode.*random.*forward="):
        run_fit(FisherAUCMonitor(), module=MonteCarloDropoutModule())
    monitor = FisherAUCMonitor(make_ood_inputs(), forward=lambda m, x: m(x))
    module = MonteCarloDropoutModule()
    trainer = run_fit(monitor, module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


def test_calibration_rejects_labels_of_single_class():
    with pytest.raises(UndefinedError, match="all alike"):
        calibrate_sigma(build_tanh_mlp(4), [(INPUTS, 0 * CLASSES)])


def test_nondifferentiable_inputs_skip_default_heatmaps_and_reject_explicit_ones(capsys):
    class OneHotLinear(nn.Linear):
        def forward(self, ids):
            return super().forward(F.one_hot(ids, 4).flatten(1).float())

    def fit_with(monitor):
        ids = torch.stack([CLASSES, CLASSES.flip(0)], 1)
        return fit_and_get_last_row(
            ClassifierModule(lambda: OneHotLinear(8, 4)), ids, CLASSES, monitor=monitor
        )

    assert fit_with(NoiseGradMonitor())["saturation/accuracy"] == 1
    assert capsys.readouterr().out.count("This run has no heatmaps. There is nothing to attribute") == 1
    with pytest.raises(SetupError, match="nothing to attribute"):
        fit_with(NoiseGradMonitor(heatmaps=NoiseGradHeatmaps()))


@pytest.mark.parametrize("is_reversed", [False, True])
def test_mask_value_255_is_ignored_in_every_batch(is_reversed):
    masks = torch.zeros(16, 8, 8, dtype=torch.uint8)
    masks[:8, :2, :2] = 1  # the other masks contain only 0 and 255
    masks[:, 6:] = 255
    images = (masks == 1).float()[:, None] * 2 - 1
    identity_model = nn.Conv2d(1, 1, 1)
    nn.init.ones_(identity_model.weight)
    nn.init.zeros_(identity_model.bias)
    samples = list(zip(images, masks, strict=True))
    loader = DataLoader(samples[::-1] if is_reversed else samples, 4)
    report = audit(
        identity_model, loader, images[:2] / 2, task="segmentation", calibration=False, heatmaps=False
    )
    assert report.rows[0]["saturation/accuracy"] == 1
