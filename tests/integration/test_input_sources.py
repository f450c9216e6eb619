"""Each row of a run's table of inputs names its own source, and text heatmaps find their words."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset, default_collate

from lightning_noisegrad import FisherAUCMonitor, NoiseGradHeatmaps
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import make_blobs
from tests.helpers.training import build_trainer, run_fit

INPUTS, LABELS = make_blobs(90, 1)
DATASET = TensorDataset(INPUTS, LABELS)


class ReversedSampler(SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


class BucketSampler(BatchSampler):
    def __iter__(self):
        return iter(INPUTS[:, 0].argsort().view(-1, self.batch_size).tolist())


def drop_and_sort(samples):
    kept_samples = [sample for sample in samples if not sample[0].equal(INPUTS[5])]
    return default_collate(sorted(kept_samples, key=lambda sample: float(sample[0][0])))


def fit_and_list_rows(loader, module=None):
    monitor = FisherAUCMonitor(max_samples=20, page=False)
    run_fit(monitor, module=module, val=loader, max_epochs=1, num_sanity_val_steps=0)
    return monitor, [row for row in monitor.report.inputs if row["set"] == "validation"]


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"batch_size": 16, "collate_fn": drop_and_sort}, [*range(5), *range(6, 90)]),
        ({"batch_size": 16, "collate_fn": lambda samples: default_collate(samples * 2)}, range(90)),
        ({"batch_size": 16, "sampler": ReversedSampler(DATASET), "drop_last": True}, range(10, 90)),
        ({"batch_sampler": BucketSampler(SequentialSampler(DATASET), 15, False)}, range(90)),
    ],
    ids=["drop and sort", "duplicate", "sampler subclass", "batch sampler"],
)
def test_each_validation_input_has_one_row_with_its_own_source(options, expected_indices):
    monitor, rows = fit_and_list_rows(DataLoader(DATASET, **options))
    expected_confidences = monitor.detector.model(INPUTS[expected_indices]).softmax(1).amax(1).tolist()
    assert [row["source"] for row in rows] == list(expected_indices)
    assert [row["confidence"] for row in rows] == pytest.approx(expected_confidences, abs=1e-5)


class RescalingModule(ClassifierModule):
    def validation_step(self, batch, batch_index):
        self.log("loss", nn.functional.cross_entropy(self(batch[0].tanh() * 2), batch[1]))


@pytest.mark.parametrize("step", [1, -1])
def test_inputs_that_the_step_computes_have_sources_if_the_order_is_unchanged(step):
    loader = DataLoader(DATASET, 16, collate_fn=lambda samples: default_collate(samples[::step]))
    monitor, rows = fit_and_list_rows(loader, RescalingModule())
    sources = [row["source"] for row in rows]
    if step == -1:
        assert set(sources) == {None}
    else:
        expected_confidences = monitor.detector.model(INPUTS[sources].tanh() * 2).softmax(1).amax(1).tolist()
        assert [row["confidence"] for row in rows] == pytest.approx(expected_confidences, abs=1e-5)


class Tokenizer:
    model_max_length = 5

    def __init__(self):
        self.decoded_ids = []

    def __call__(self, texts):
        raise NotImplementedError

    def decode(self, token_id):
        self.decoded_ids.append(token_id)
        return f"word{token_id}"


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_text_heatmaps_use_the_datamodule_tokenizer_or_name_decode_once(has_tokenizer, capsys):
    token_ids = torch.randint(1, 9, (24, 5), generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(token_ids, token_ids[:, 0] % 2), 12)
    datamodule = pl.LightningDataModule()
    datamodule.train_dataloader = datamodule.val_dataloader = lambda: loader
    tokenizer = Tokenizer()
    if has_tokenizer:
        datamodule.text_encoder = tokenizer
    module = ClassifierModule()
    module.net = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 2))
    build_trainer(NoiseGradHeatmaps(sigma=0.1), logger=True, max_epochs=1).fit(module, datamodule=datamodule)
    assert capsys.readouterr().out.count("pass `decode=`") == int(not has_tokenizer)
    assert bool(tokenizer.decoded_ids) == has_tokenizer
