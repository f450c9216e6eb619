"""The callbacks change no result of a run, and support the modules that a plain Trainer supports."""

import copy
import math
import pickle
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, TensorDataset, default_collate

from lightning_noisegrad import (
    NoiseGradMonitor,
    NoiseGradWarning,
    SetupError,
    UnusualInputDetector,
    log_fisher_form,
)
from tests.helpers.models import ClassifierModule, build_small_mlp
from tests.helpers.run_checks import assert_same_weights
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import MetricsRecorder, build_trainer, get_logged_metric, run_fit

GLOBAL_GENERATOR = np.random.default_rng(0)


def compute_balanced_accuracy(predict_logits):
    inputs, labels = make_blobs(120, 1)
    return balanced_accuracy_score(labels, predict_logits(inputs).argmax(1))


def test_resume_from_last_selects_user_checkpoint():
    def train_in_two_parts(directory, build_callbacks):
        for max_epochs in (3, 4):
            callbacks = [ModelCheckpoint(directory, save_last=True), EMAWeightAveraging(decay=0.9)]
            trainer = run_fit(
                *callbacks,
                *build_callbacks(),
                max_epochs=max_epochs,
                ckpt_path="last",
                enable_checkpointing=True,
            )
        return trainer

    expected = train_in_two_parts("plain", list)
    actual = train_in_two_parts("monitored", lambda: [NoiseGradMonitor(task="features")])
    assert list(Path("monitored").glob("final-weights-*.ckpt"))
    assert Path(actual.ckpt_path).name == "last.ckpt"
    assert_same_weights(actual.lightning_module, expected.lightning_module)


def test_last_weights_file_of_release_0_2_loads():
    monitor = NoiseGradMonitor(heatmaps=False)
    module = ClassifierModule()
    run_fit(monitor, module=module, max_steps=5, val_check_interval=3, logger=True, enable_checkpointing=True)
    path = Path(monitor.report.checkpoint_path)
    path.rename(path.with_name(path.name.replace("final-", "last-")))
    verdict_path = Path("lightning_logs/version_0/verdict.json")
    verdict_path.write_text(verdict_path.read_text().replace("final-weights", "last-weights"))
    assert_same_weights(UnusualInputDetector.from_run(verdict_path.parent, ClassifierModule()).model, module)


@pytest.mark.parametrize("step_name", ["training_step", "validation_step"])
@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_module_copied_during_step_has_no_hooks_and_uses_copied_weights(step_name, copy_module):
    module = ClassifierModule()
    outputs = []
    hook_counts = []

    def copy_and_run(trainer, module, batch, *args):
        duplicate = copy_module(module).eval()
        hook_counts.append(
            sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in duplicate.modules())
        )
        nn.init.zeros_(duplicate.net[-1].weight)
        nn.init.ones_(duplicate.net[-1].bias)
        outputs.append(duplicate(batch[0]).detach())

    # This callback follows the monitor, so the step is already being observed when it runs.
    hook_name = "on_train_batch_start" if step_name == "training_step" else "on_validation_batch_start"
    run_fit(NoiseGradMonitor(make_ood_inputs()), LambdaCallback(**{hook_name: copy_and_run}), module=module)
    assert torch.cat(outputs).unique().tolist() == [1.0]
    assert set(hook_counts) == {0}
    assert "__call__" not in vars(nn.Linear)
    assert "forward" not in vars(ClassifierModule) | vars(module)


class ShiftedLabelModule(ClassifierModule):
    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), (batch[1] + 1) % 3)


class NoForwardModule(ClassifierModule):
    forward = pl.LightningModule.forward

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def compile_network(module, backend):
    module.net = torch.compile(module.net, backend=backend)


def compile_network_in_place(module, backend):
    module.net.compile(backend=backend)


def compile_validation_step(module, backend):
    module.validation_step = torch.compile(module.validation_step, backend=backend)


class CustomNetwork(nn.Module):
    """`compile` in place skips PyTorch's own classes, such as `nn.Sequential`."""

    def __init__(self):
        super().__init__()
        self.layers = build_small_mlp()

    def forward(self, inputs):
        return self.layers(inputs)


@pytest.mark.parametrize(
    ("module_class", "compile_module"),
    [
        (ClassifierModule, compile_network),
        (ClassifierModule, compile_validation_step),
        (ShiftedLabelModule, compile_network),
        (NoForwardModule, compile_network),
        (NoForwardModule, compile_network_in_place),
    ],
)
def test_validation_stays_compiled_after_first_batch(module_class, compile_module):
    module = module_class(CustomNetwork)
    compiled_batches = set()

    def compile_graph(graph, example_inputs):
        def run_graph(*args):
            if module.trainer.validating:
                batch_index = module.trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.processed
                compiled_batches.add((module.current_epoch, batch_index))
            return graph(*args)

        return run_graph

    torch.compiler.reset()
    compile_module(module, compile_graph)
    trainer = run_fit(
        NoiseGradMonitor(make_ood_inputs(), heatmaps=False), module=module, val=build_loader(batch_size=30)
    )
    assert compiled_batches == {(epoch, index) for epoch in (0, 1) for index in (1, 2, 3)}
    shift = int(module_class is ShiftedLabelModule)
    expected = compute_balanced_accuracy(lambda inputs: module.eval().net(inputs).roll(-shift, 1))
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected)


class NoisyDataset(Dataset):
    def __init__(self, draw_noise):
        self.rows = TensorDataset(*make_blobs(240))
        self.draw_noise = draw_noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        return inputs + 0.1 * float(self.draw_noise()), label


def build_global_noise():
    GLOBAL_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return lambda: GLOBAL_GENERATOR.normal()


def build_torch_noise():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.randn((), generator=generator)


NOISE_BUILDERS = {
    "numpy": lambda: np.random.default_rng(0).normal,
    "legacy numpy": lambda: np.random.RandomState(0).normal,
    "python": lambda: random.Random(0).gauss,
    "torch, in a closure": build_torch_noise,
    "global variable": build_global_noise,
}


@pytest.mark.parametrize("name", NOISE_BUILDERS)
def test_loading_ood_data_does_not_advance_shared_generators(name):
    def train_module(is_monitored):
        dataset = NoisyDataset(NOISE_BUILDERS[name]())
        generator = torch.Generator().manual_seed(0)
        train, validation, ood = (Subset(dataset, range(start, start + 80)) for start in (0, 80, 160))
        ood_loader = DataLoader(ood, 16, sampler=RandomSampler(ood, generator=generator))
        callbacks = [NoiseGradMonitor(ood_loader, heatmaps=False)] if is_monitored else []
        train_loader = DataLoader(train, 16, shuffle=True, generator=generator)
        trainer = run_fit(*callbacks, train=train_loader, val=DataLoader(validation, 16))
        return trainer.lightning_module, float(dataset.draw_noise())

    expected, expected_next_draw = train_module(is_monitored=False)
    actual, next_draw = train_module(is_monitored=True)
    assert_same_weights(actual, expected)
    assert next_draw == expected_next_draw


class LazyModule(ClassifierModule):
    """Only training calls the auxiliary head, so it is still uninitialized in the sanity check."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.LazyLinear(3)))
        self.auxiliary = nn.LazyLinear(3)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch) + 0.1 * F.cross_entropy(self.auxiliary(batch[0]), batch[1])


@pytest.mark.parametrize("sanity_step_count", [0, 2])
def test_lazy_layers_train_to_same_weights(sanity_step_count):
    expected = run_fit(module=LazyModule(), num_sanity_val_steps=sanity_step_count).lightning_module
    trainer = run_fit(
        NoiseGradMonitor(make_ood_inputs()), module=LazyModule(), num_sanity_val_steps=sanity_step_count
    )
    assert_same_weights(trainer.lightning_module, expected)
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(
        compute_balanced_accuracy(expected)
    )


def test_uninitialized_lazy_layer_is_rejected_and_unchanged():
    module = LazyModule()
    with pytest.raises(SetupError, match="lazy layers have never run"):
        log_fisher_form(module, make_ood_inputs())
    assert module.net[-1].has_uninitialized_params()


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("forward", [None, lambda module, inputs: module.net(inputs)])
def test_r2_uses_targets_of_target_weight_pairs(has_weights, forward):
    class Forecaster(ClassifierModule):
        def compute_loss(self, batch):
            inputs, (targets, _) = batch
            return F.mse_loss(self(inputs), targets)

    def collate_samples(samples):
        inputs, targets = default_collate(samples)
        return inputs, (targets, torch.ones(len(targets)) if has_weights else None)

    inputs = make_blobs(200)[0]
    batches = DataLoader(TensorDataset(inputs, 2 * inputs[:, :3]), 50, collate_fn=collate_samples)
    module = Forecaster(lambda: nn.Linear(6, 3))
    trainer = run_fit(
        NoiseGradMonitor(forward=forward), module=module, train=batches, val=batches, max_epochs=8
    )
    expected = r2_score(2 * inputs[:, :3], module(inputs).detach())
    assert get_logged_metric(trainer, "saturation/r2") == pytest.approx(expected, abs=1e-5)


def test_lr_find_without_validation_does_not_affect_later_fit():
    def train_after_search(*callbacks):
        module = ClassifierModule()
        Tuner(build_trainer(*callbacks)).lr_find(module, build_loader(), num_training=5, update_attr=False)
        build_trainer(*callbacks).fit(module, build_loader(), build_loader())
        return module

    monitor = NoiseGradMonitor(make_ood_inputs(), heatmaps=False)
    assert_same_weights(train_after_search(monitor), train_after_search())
    assert len(monitor.report.rows) == 2


def test_second_interrupt_aborts_final_pass():
    read_counts = []

    class InterruptingDataset(TensorDataset):
        def __getitem__(self, index):
            if read_counts:
                read_counts[0] += 1
            if read_counts == [100]:
                signal.raise_signal(signal.SIGINT)
            return super().__getitem__(index)

    def interrupt_second_epoch(trainer, module):
        if trainer.current_epoch == 1:
            read_counts.append(0)
            raise KeyboardInterrupt

    interrupter = LambdaCallback(on_train_epoch_start=interrupt_second_epoch)
    validation = DataLoader(InterruptingDataset(*make_blobs(4000)), 500)
    with pytest.raises(SystemExit):
        run_fit(NoiseGradMonitor(make_ood_inputs(), heatmaps=False), interrupter, val=validation)
    assert read_counts == [100]


def build_nan_injector(first_epoch):
    def fill_with_nan(trainer, module):
        if trainer.current_epoch == first_epoch:
            module.net[0].weight.data.fill_(math.nan)

    return LambdaCallback(on_train_epoch_start=fill_with_nan)


def test_nan_scores_are_logged_and_never_ranked_best():
    metrics = MetricsRecorder()
    checkpoint = ModelCheckpoint(monitor="detector/auc", mode="max", save_top_k=2)
    with pytest.warns(NoiseGradWarning, match="NaN"):
        run_fit(
            NoiseGradMonitor(make_ood_inputs()),
            build_nan_injector(2),
            metrics,
            checkpoint,
            max_epochs=4,
            enable_checkpointing=True,
        )
    keys = [key for key in metrics.recorded_metrics[1] if not key.startswith("seconds/")]
    assert {"fisher/auc", "fisher/interval_low", "saturation/accuracy", "noisegrad/sigma"} <= set(keys)
    assert all(math.isnan(row[key]) for row in metrics.recorded_metrics[2:] for key in keys)
    assert sorted(torch.load(path)["epoch"] for path in checkpoint.best_k_models) == [0, 1]


def test_builtin_early_stopping_stops_on_nan_at_first_validation():
    stopper = EarlyStopping("fisher/auc", mode="max")
    with pytest.warns(NoiseGradWarning, match="NaN"):
        trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), build_nan_injector(0), stopper, max_epochs=9)
    assert trainer.current_epoch == 1


class TwoHeadModule(ClassifierModule):
    """The auxiliary head is a separate module, is the first output, and is far less accurate."""

    def __init__(self, combine_heads, has_forward):
        super().__init__()
        self.auxiliary = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 3)).requires_grad_(False)
        self.combine_heads = combine_heads
        self.has_forward = has_forward

    def forward(self, inputs):
        return self.auxiliary(inputs), self.net(inputs)

    def compute_loss(self, batch):
        inputs, labels = batch
        outputs = self(inputs) if self.has_forward else (self.auxiliary(inputs), self.net(inputs))
        return self.combine_heads(*outputs, labels)


def weight_losses(auxiliary, main, labels):
    return 0.3 * F.cross_entropy(auxiliary, labels) + F.cross_entropy(main, labels)


def divide_auxiliary_loss(auxiliary, main, labels):
    return (F.cross_entropy(auxiliary, labels) / 4 + F.cross_entropy(main, labels)) / 2


def add_losses(auxiliary, main, labels):
    return F.cross_entropy(auxiliary, labels) + F.cross_entropy(main, labels)


def add_losses_and_predict(auxiliary, main, labels):
    main.softmax(1).argmax(1)
    return add_losses(auxiliary, main, labels)


def add_logits(auxiliary, main, labels):
    return F.cross_entropy(auxiliary + main, labels)


def weight_losses_and_predict_with_sum(auxiliary, main, labels):
    torch.max(auxiliary + main, 1)
    return weight_losses(auxiliary, main, labels)


@pytest.mark.parametrize("has_forward", [True, False])
@pytest.mark.parametrize("combine_heads", [weight_losses, divide_auxiliary_loss, add_losses_and_predict])
def test_main_head_is_scored_instead_of_auxiliary_head(combine_heads, has_forward):
    module = TwoHeadModule(combine_heads, has_forward)
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs(), heatmaps=False), module=module)
    expected = compute_balanced_accuracy(module.eval().net)
    assert expected > compute_balanced_accuracy(module.auxiliary) + 0.1
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected)


@pytest.mark.parametrize("has_forward", [True, False])
@pytest.mark.parametrize("combine_heads", [add_losses, add_logits, weight_losses_and_predict_with_sum])
def test_ambiguous_head_warns_and_logs_no_accuracy(combine_heads, has_forward):
    with pytest.warns(NoiseGradWarning, match="Pass `forward=`"):
        trainer = run_fit(
            NoiseGradMonitor(make_ood_inputs()), module=TwoHeadModule(combine_heads, has_forward)
        )
    assert "saturation/accuracy" not in trainer.callback_metrics


def test_forward_option_scores_summed_heads():
    module = TwoHeadModule(add_logits, has_forward=True)
    trainer = run_fit(
        NoiseGradMonitor(make_ood_inputs(), forward=lambda module, inputs: sum(module(inputs))), module=module
    )
    expected = compute_balanced_accuracy(lambda inputs: sum(module.eval()(inputs)))
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected)
