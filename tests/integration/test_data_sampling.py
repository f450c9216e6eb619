"""Which validation and OOD inputs the monitor scores, and how many."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

from lightning_noisegrad import FisherAUCMonitor, NoiseGradHeatmaps, NoiseGradMonitor, SetupError
from lightning_noisegrad.data import reservoir
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.iterable_datasets import BatchIterable, StreamDataset
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit


class RecordingScore:
    """A score that records the inputs of each call."""

    def __init__(self):
        self.calls = []

    def __call__(self, module, x):
        self.calls.append(x)
        return x.flatten(1).sum(1)

    @property
    def batch_sizes(self):
        return [len(inputs) for inputs in self.calls]


def test_all_ood_source_types_give_same_auc():
    x = make_ood_inputs(90)
    module = ClassifierModule()
    sources = {
        "tensor": x,
        "array": x.numpy(),
        "dataset": TensorDataset(x),
        "new classes": TensorDataset(x, torch.full((90,), 7)),
        "dicts": [{"image": row} for row in x],
        "loader": DataLoader(TensorDataset(x), 7, shuffle=True),
        "own collate": DataLoader(x / 2, 7, collate_fn=lambda rows: 2 * torch.stack(rows)),
        "subset": DataLoader(torch.cat([x, 9 * x]), 7, sampler=SubsetRandomSampler(range(90))),
        "stream": StreamDataset(x),
    }
    trainer = run_fit(FisherAUCMonitor(sources, max_samples=50), module=module, max_epochs=1)
    aucs = {get_logged_metric(trainer, f"fisher/auc_{name}") for name in sources}
    assert aucs == {get_logged_metric(trainer)}


def test_validation_data_can_be_plain_iterable():
    module = ClassifierModule()
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module, val=BatchIterable(build_loader()))
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


def test_in_place_transfer_hook_applies_to_ood_data_once():
    def normalize_batch(module, batch, _):
        batch[0].sub_(3).div_(2)
        return batch

    module = build_custom_module(ClassifierModule.compute_loss, on_after_batch_transfer=normalize_batch)
    val_inputs = make_blobs(120, 1)[0]
    trainer = run_fit(FisherAUCMonitor(val_inputs), module=module)
    aucs = [get_logged_metric(trainer, f"{score}/auc") for score in ("fisher", "detector", "novelty")]
    assert aucs == pytest.approx([0.5] * 3, abs=0.003)
    assert torch.equal(val_inputs, make_blobs(120, 1)[0])


def test_unusual_dataloader_hook_enables_early_stopping():
    class DataModule(pl.LightningDataModule):
        train_dataloader = val_dataloader = staticmethod(build_loader)

        def unusual_dataloader(self):
            return DataLoader(make_ood_inputs(), 8)

    module = ClassifierModule()
    monitor = NoiseGradMonitor()
    trainer = build_trainer(monitor)
    trainer.fit(module, DataModule())
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    assert monitor.best_model_path


def test_default_corruptions_are_announced_and_disable_early_stopping(capsys):
    loaders = {"train": build_loader(96, 2, IMAGE_SHAPE), "val": build_loader(shape=IMAGE_SHAPE)}
    monitor = NoiseGradMonitor()
    trainer = run_fit(monitor, module=ClassifierModule(build_small_cnn), **loaders, max_epochs=8)
    assert capsys.readouterr().out.count("mild shifts") == 1
    assert trainer.current_epoch == 8
    assert monitor.best_model_path == ""


@pytest.mark.parametrize("order", ["sorted", "shuffled", "stream"])
def test_sample_covers_all_classes_and_is_independent_of_loader_order(order):
    x, y = make_blobs(600, 1)
    indices = y.argsort(stable=True)
    dataset = TensorDataset(x[indices], y[indices])
    if order == "stream":
        dataset = StreamDataset(dataset)
    loaders = DataLoader(dataset, 32, shuffle=order == "shuffled"), DataLoader(TensorDataset(x, y), 50)
    samples = []
    for loader in loaders:
        score = RecordingScore()
        run_fit(FisherAUCMonitor(make_ood_inputs(), scores=[score], max_samples=60), val=loader)
        samples += [inputs for inputs in score.calls if len(inputs) == 60]
    assert len(samples) == 4
    assert all(torch.equal(sample, samples[0]) for sample in samples)
    sampled_labels = y[torch.cdist(samples[0], x).argmin(1)]
    assert sampled_labels.bincount().min() >= 10


def test_sample_is_fixed_under_augmentation_and_keeps_duplicates():
    def collate_with_jitter(items):
        inputs, labels = default_collate(items)
        return inputs + 0.1 * torch.rand(()), labels

    x, y = make_blobs(30, 1)
    score = RecordingScore()
    augmented_loader = DataLoader(TensorDataset(x, y), 8, collate_fn=collate_with_jitter)
    run_fit(FisherAUCMonitor(make_ood_inputs(), scores=[score]), val=augmented_loader)
    first_sample, second_sample = (inputs for inputs in score.calls if len(inputs) == 30)
    assert torch.equal(first_sample, second_sample)

    score = RecordingScore()
    duplicated_loader = DataLoader(TensorDataset(x.repeat(2, 1), y.repeat(2)), 8)
    run_fit(FisherAUCMonitor(make_ood_inputs(), scores=[score]), val=duplicated_loader)
    _, counts = score.calls[-2].unique(dim=0, return_counts=True)
    assert counts.tolist() == [2] * 30


def test_two_monitors_with_prefixes_use_separate_validation_loaders():
    module = ClassifierModule()
    trainer = run_fit(
        NoiseGradMonitor(make_ood_inputs()),
        NoiseGradMonitor(make_ood_inputs(), prefix="b", val_loader=1),
        module=module,
        val=[build_loader(), build_loader(seed=5)],
    )
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    second_auc = compute_expected_auc(module, make_blobs(120, 5)[0])
    assert get_logged_metric(trainer, "b/fisher/auc") == pytest.approx(second_auc)
    trainer.save_checkpoint("both.ckpt")
    assert len(torch.load("both.ckpt")["callbacks"]) == 2
    with pytest.raises(SetupError, match="prefix"):
        run_fit(NoiseGradMonitor(), FisherAUCMonitor())


def test_sample_size_follows_budget_and_is_constant_across_epochs():
    def measure_sample_size(**options):
        score = RecordingScore()
        monitor = FisherAUCMonitor(make_ood_inputs(600), scores={"rows": score}, **options)
        run_fit(monitor, val=build_loader(900, batch_size=300))
        (sample_size,) = set(score.batch_sizes[-4:])  # two sets in each of two epochs
        return sample_size

    assert measure_sample_size() == 200
    assert 200 <= measure_sample_size(budget=40) <= 500
    assert measure_sample_size(budget=999) == 500
    assert measure_sample_size(max_samples=550) == 550


def test_forward_pass_count_is_independent_of_validation_size():
    def count_forwarded_rows(validation_size):
        batch_sizes = []

        def forward(module, x):
            batch_sizes.append(len(x))
            return module(x)

        trainer = build_trainer(FisherAUCMonitor(forward=forward), NoiseGradHeatmaps(sigma=0.1))
        trainer.validate(ClassifierModule(), build_loader(validation_size, batch_size=500))
        return sum(batch_sizes)

    assert count_forwarded_rows(20_000) == count_forwarded_rows(2_000)


def test_held_samples_respect_byte_limit(monkeypatch):
    monkeypatch.setattr(reservoir, "BYTE_LIMIT", 30 * 6 * 4)  # 30 rows of 6 float32 values
    score = RecordingScore()
    ood_sets = {"a": make_ood_inputs(), "b": make_ood_inputs(), "c": "gaussian_noise"}
    run_fit(FisherAUCMonitor(ood_sets, scores=[score]))
    # The in-distribution sample reserves a fifth of its limit for rare classes.
    assert score.batch_sizes[-4:] == [24, 10, 10, 10]


def test_expensive_model_gets_minimum_sample_and_images_only_at_end(capsys):
    def build_wide_cnn():
        return nn.Sequential(
            nn.Conv2d(3, 96, 5), nn.Conv2d(96, 96, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 3)
        )

    shape = (3, 16, 16)
    run_fit(
        NoiseGradMonitor(calibration=False, heatmaps=False),
        module=ClassifierModule(build_wide_cnn),
        train=build_loader(300, 2, shape),
        val=build_loader(shape=shape),
        logger=True,
        max_epochs=1,
    )
    assert "scores 64 usual and 64 unusual inputs. Pictures come now, whenever" in capsys.readouterr().out
