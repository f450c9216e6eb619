"""The callbacks find the inputs, logits and labels in any batch format and calling convention."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_noisegrad import (
    FisherAUCMonitor,
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    SetupError,
    SigmaCalibrator,
    UnusualInputDetector,
    detection_auc,
    log_fisher_form,
)
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.padding import pad_to_common_lengths
from lightning_noisegrad.data.sample import Sample
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.item_loaders import fit_on_items
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_saved_detector_matches
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit


def test_step_that_normalizes_inputs_requires_forward_option():
    def compute_loss(module, batch):
        return F.cross_entropy(module((batch[0] - 1) / 2), batch[1])

    def forward(module, x):
        return module((x - 1) / 2)

    with pytest.raises(SetupError, match="forward="):
        run_fit(FisherAUCMonitor(make_ood_inputs()), module=build_custom_module(compute_loss))
    module = build_custom_module(compute_loss)
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs(), forward=forward), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module, forward=forward))


@pytest.mark.parametrize(
    "compute_logits",
    [
        pytest.param(lambda m, x: m(x.mul_(2)), id="in place"),
        pytest.param(lambda m, x: m.net(x + 0.01), id="before an inner network"),
        pytest.param(lambda m, x: m(x.clamp(-99, 99)), id="no-op clamp"),
        pytest.param(lambda m, x: m.net(x[:, :99]), id="no-op slice"),
    ],
)
def test_preprocessing_that_ood_inputs_would_skip_is_rejected(compute_logits):
    module = build_custom_module(lambda m, batch: F.cross_entropy(compute_logits(m, batch[0]), batch[1]))
    with pytest.raises(SetupError, match="forward="):
        run_fit(FisherAUCMonitor(make_ood_inputs()), module=module)


CALLING_CONVENTIONS = {  # how the step computes the logits, and the module's `forward`
    "self.forward": (lambda m, x: m.forward(x), ClassifierModule.forward),
    "inner network": (lambda m, x: m.net(x), ClassifierModule.forward),
    "forward adds softmax": (lambda m, x: m.net(x), lambda m, x: m.net(x).softmax(1)),
    "step reshapes": (lambda m, x: m(x.view(-1, 2, 3)), lambda m, x: m.net(x.flatten(1))),
    "tuple output": (lambda m, x: m(x)[0], lambda m, x: (m.net(x), x.view(-1, 2, 3))),
    "forward runs another network": (lambda m, x: m.net(x), lambda m, x: m.averaged_net(x)),
    "forward returns features": (lambda m, x: m.net[-1](m(x)), lambda m, x: m.net[:-1](x)),
    "no forward": (lambda m, x: m.net(x), pl.LightningModule.forward),
    "both preprocess": (lambda m, x: m.net(x.clamp(-99, 99)), lambda m, x: m.net(x.clamp(-99, 99))),
    "two matrix outputs": (lambda m, x: m(x)[1], lambda m, x: (x, m.net(x))),
}


@pytest.mark.parametrize("name", CALLING_CONVENTIONS)
def test_calling_convention_is_inferred_and_saved(name):
    compute_logits, forward = CALLING_CONVENTIONS[name]
    module = build_custom_module(
        lambda m, batch: F.cross_entropy(compute_logits(m, batch[0]), batch[1]), forward
    )
    module.averaged_net = ClassifierModule().net
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = run_fit(monitor, module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))
    serving_module = UnusualInputDetector.load(monitor.detector_path, module).for_serving()
    torch.testing.assert_close(serving_module(make_ood_inputs())[0], module.net.eval()(make_ood_inputs()))


def test_transfer_hook_of_dict_batches_applies_to_ood_tensor():
    module = build_custom_module(
        lambda m, batch: F.cross_entropy(m(batch["image"]), batch["label"]),
        lambda m, *args, **kwargs: m.net(*args, **kwargs),
        on_after_batch_transfer=lambda m, batch, _: {**batch, "image": 2 * batch["image"]},
    )
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = fit_on_items(lambda x, y: {"label": y, "path": "a.png", "image": x}, module, monitor)
    expected_auc = compute_expected_auc(module, forward=lambda m, x: m(2 * x))
    assert get_logged_metric(trainer) == pytest.approx(expected_auc)
    assert get_logged_metric(trainer, "noisegrad/sigma") > 0


def test_dict_input_with_dict_output_and_column_labels():
    module = build_custom_module(
        lambda m, batch: F.cross_entropy(m(batch)["logits"], batch["target"][:, 0]),
        lambda m, batch: {"logits": m.net(batch["features"]), "extra": batch["features"]},
    )
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = fit_on_items(lambda x, y: {"features": x, "target": y[None]}, module, monitor)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8


NamedPair = namedtuple("NamedPair", "x y")


@dataclass
class DataclassBatch:
    x: torch.Tensor
    y: torch.Tensor


def collate_to_dataclass(items):
    return DataclassBatch(*map(torch.stack, zip(*items, strict=True)))


@pytest.mark.parametrize(
    ("make_item", "unpack_batch", "loader_options"),
    [
        pytest.param(lambda x, y: (x, y, "name"), lambda batch: batch[:2], {}, id="extra field"),
        pytest.param(lambda x, y: (y, x), lambda batch: batch[::-1], {}, id="label first"),
        pytest.param(lambda x, y: (x, F.one_hot(y, 3).float()), lambda batch: batch, {}, id="one-hot"),
        pytest.param(lambda x, y: (x.numpy(), int(y)), lambda batch: batch, {}, id="numpy"),
        pytest.param(NamedPair, lambda batch: batch, {}, id="named tuple"),
        pytest.param(
            NamedPair, lambda batch: (batch.x, batch.y), {"collate_fn": collate_to_dataclass}, id="dataclass"
        ),
    ],
)
def test_flat_batch_layout_is_inferred(make_item, unpack_batch, loader_options):
    def compute_loss(module, batch):
        inputs, labels = unpack_batch(batch)
        return F.cross_entropy(module(inputs), labels)

    module = build_custom_module(compute_loss)
    trainer = fit_on_items(make_item, module, NoiseGradMonitor(make_ood_inputs()), **loader_options)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8


@dataclass(slots=True)
class SlottedBatch:
    x: torch.Tensor
    y: torch.Tensor
    extra: None = None


class TransferableBatch:
    def __init__(self, x, y):
        self.x = x
        self.y = y

    def to(self, *args, **kwargs):
        return self


@pytest.mark.parametrize(
    ("pack_batch", "unpack_batch", "forward_takes_batch"),
    [
        (SlottedBatch, lambda batch: (batch.x, batch.y), False),
        (SlottedBatch, lambda batch: (batch.x, batch.y), True),
        (TransferableBatch, lambda batch: (batch.x, batch.y), True),
        (
            lambda x, y: UserDict(a=[None, {"x": x}], b=(y, None)),
            lambda batch: (batch["a"][1]["x"], batch["b"][0]),
            False,
        ),
    ],
)
def test_nested_batch_layout_is_inferred(pack_batch, unpack_batch, forward_takes_batch):
    class UnpackingModule(ClassifierModule):
        def forward(self, argument):
            return self.net(unpack_batch(argument)[0] if forward_takes_batch else argument)

        def compute_loss(self, batch):
            inputs, labels = unpack_batch(batch)
            return F.cross_entropy(self(batch if forward_takes_batch else inputs), labels)

    loader = build_loader(collate_fn=lambda items: pack_batch(*default_collate(items)))
    monitor = NoiseGradMonitor(make_ood_inputs())
    module = UnpackingModule()
    trainer = run_fit(monitor, module=module, train=loader, val=loader)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8
    batch = next(iter(loader))
    assert_saved_detector_matches(monitor, module, batch if forward_takes_batch else unpack_batch(batch)[0])
    if forward_takes_batch:
        with pytest.raises(SetupError, match=r"takes 2 input tensors.* but got 1"):
            monitor.detector(unpack_batch(batch)[0])


def test_unpack_option_overrides_label_inference():
    module = build_custom_module(lambda m, batch: F.cross_entropy(m(batch[0]), batch[2]))
    calibrator = SigmaCalibrator(unpack=lambda batch: (batch[0], batch[2]))
    trainer = fit_on_items(lambda x, y: (x, 0, y), module, calibrator, FisherAUCMonitor(make_ood_inputs()))
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8


def test_single_logit_is_recovered_from_sigmoid_output():
    module = build_custom_module(
        lambda m, batch: F.binary_cross_entropy(m(batch[0]), batch[1]),
        lambda m, x: m.net(x).sigmoid().squeeze(),
        lambda: nn.Linear(6, 1),
    )
    trainer = fit_on_items(lambda x, y: (x, (y == 0).float()), module, NoiseGradMonitor(make_ood_inputs()))
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))
    assert get_logged_metric(trainer, "noisegrad/sigma") > 0


def test_model_with_two_inputs_requires_both_in_ood_data():
    def build_module():
        return build_custom_module(
            lambda m, batch: F.cross_entropy(m(batch[0], batch[1]), batch[2]),
            lambda m, first, second: m.net(torch.cat([first, second], 1)),
        )

    def make_item(x, y):
        return x[:4], x[4:], y

    module = build_module()
    ood_inputs = make_ood_inputs()
    monitor = NoiseGradMonitor(TensorDataset(ood_inputs[:, :4], ood_inputs[:, 4:]))
    trainer = fit_on_items(make_item, module, monitor)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))
    with pytest.raises(SetupError, match="takes 2 inputs"):
        fit_on_items(make_item, build_module(), NoiseGradMonitor(ood_inputs[:, :4]))


def collate_texts(items, extra_padding=0):
    token_ids = pad_sequence([item["input_ids"] for item in items], batch_first=True)
    token_ids = F.pad(token_ids, (0, extra_padding))
    return {
        "input_ids": token_ids,
        "attention_mask": (token_ids > 0).long(),
        "labels": torch.tensor([item["labels"] for item in items]),
    }


def make_text_items(count, seed):
    """Return texts of 2 to 11 tokens, whose range of token ids depends on the label."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    items = []
    for index, length in enumerate(lengths):
        label = index % 3
        token_ids = torch.randint(1 + 3 * label, 5 + 3 * label, (length,), generator=generator)
        items.append({"input_ids": token_ids, "labels": label})
    return items


def test_text_metrics_are_independent_of_padding():
    def compute_unpadded_scores(texts):
        return torch.cat([log_fisher_form(module.net, {"input_ids": token_ids[None]}) for token_ids in texts])

    module = build_custom_module(
        lambda m, batch: m(**batch).loss,
        lambda m, **batch: m.net(**batch),
        lambda: MODEL_ZOO["hugging_face_distilbert"]()[0],
    )
    ood_texts = [torch.randint(1, 11, (length,)) for length in [*range(2, 12)] * 3]
    ood_sets = {"random": ood_texts, "swapped": "swap_values"}
    val_items = make_text_items(60, 1)
    trainer = run_fit(
        NoiseGradMonitor(ood_sets, heatmaps=NoiseGradHeatmaps(quality=True)),
        module=module,
        train=DataLoader(make_text_items(192, 0), 16, collate_fn=collate_texts),
        val=DataLoader(val_items, 5, collate_fn=collate_texts),
        logger=True,
    )
    in_dist_scores = compute_unpadded_scores(item["input_ids"] for item in val_items)
    expected_auc = detection_auc(in_dist_scores, compute_unpadded_scores(ood_texts))
    assert get_logged_metric(trainer, "fisher/auc_random") == pytest.approx(expected_auc, abs=0.002)
    assert get_logged_metric(trainer, "noisegrad/sigma") > 0

    padded_loader = DataLoader(val_items, 20, collate_fn=lambda items: collate_texts(items, extra_padding=3))
    (metrics,) = build_trainer(FisherAUCMonitor(ood_sets)).validate(module, padded_loader, verbose=False)
    for key in ("fisher/auc_random", "detector/auc_random"):
        assert metrics[key] == pytest.approx(get_logged_metric(trainer, key), abs=0.01)


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_repadding_keeps_padding_side_and_token(padding_side):
    def build_batch(*lengths):
        texts = [torch.arange(1, length + 1) for length in lengths]
        token_ids = pad_sequence(texts, batch_first=True, padding_value=7, padding_side=padding_side)
        return Inputs.from_value({"input_ids": token_ids, "attention_mask": token_ids != 7})

    sample = Sample.from_batches([build_batch(2, 4), build_batch(6, 5), build_batch(4, 3)])
    ((indices, inputs),) = pad_to_common_lengths(sample).groups
    assert indices.tolist() == list(range(6))
    torch.testing.assert_close(inputs.value, build_batch(2, 4, 6, 5, 4, 3).value)
