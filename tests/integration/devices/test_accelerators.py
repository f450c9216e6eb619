"""Each accelerator against the CPU: a real device where there is one, and the simulated device in CI."""

import copy
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import (
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    SigmaCalibrator,
    UnusualInputDetector,
    audit,
    calibrate_sigma,
    log_fisher_form,
    noisegrad,
)
from tests.helpers.assertions import ALLOW_UNBATCHED_FISHER, assert_maps_close, assert_scores_close
from tests.helpers.devices import build_deterministic_cnn, build_zoo_case_on_device, get_trainer_options
from tests.helpers.modality_problems import ALL_PROBLEMS, LstmClassifier
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import ClassifierModule, script_if_supported
from tests.helpers.noisegrad_checks import FLOAT_INPUT_MODELS, assert_noisegrad_matches_reference
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import compute_expected_auc, get_logged_metric, run_fit

# The simulated device is slow, so it runs one model for each type of kernel.
SIMULATED_ZOO_MODELS = ("resnet_in_place", "depthwise_and_grouped", "hugging_face_vit", "lstm", "gru")


@ALLOW_UNBATCHED_FISHER
@pytest.mark.parametrize("name", MODEL_ZOO)
def test_scores_and_heatmaps_match_reference(name, device):
    if device.type == "sim" and name not in SIMULATED_ZOO_MODELS:
        pytest.skip("needs a real device")
    scores = log_fisher_form(*build_zoo_case_on_device(name, device))
    assert_scores_close(scores, compute_reference_fisher_form(*MODEL_ZOO[name]()))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        device_maps = noisegrad(*build_zoo_case_on_device(name, device), sigma=0)
        cpu_maps = noisegrad(*build_zoo_case_on_device(name, "cpu"), sigma=0)
    for actual, expected in zip(tree_leaves(device_maps), tree_leaves(cpu_maps), strict=True):
        assert_maps_close(actual.cpu(), expected)
    if name in FLOAT_INPUT_MODELS:
        with torch.backends.cudnn.flags(enabled=False):  # the reference cannot differentiate cuDNN's RNNs
            assert_noisegrad_matches_reference(*build_zoo_case_on_device(name, device))


@cache
def train_and_audit_on_cpu(name):
    """Return a trained network of `ALL_PROBLEMS[name]` and its audit's row, computed once for all devices."""
    problem = ALL_PROBLEMS[name]
    val = problem.build_loader(64, 2)
    module = problem.fit_module(val=val)
    return module.net, audit(module, val, heatmaps=False).rows[0]


@pytest.mark.parametrize("name", ALL_PROBLEMS)
def test_each_task_and_modality_matches_cpu(name, device):
    problem = ALL_PROBLEMS[name]
    monitor = NoiseGradMonitor()
    val = problem.build_loader(64, 2)
    x, _ = problem.make_data(16, 3)
    network, expected = train_and_audit_on_cpu(name)
    module = problem.build_module().eval()
    module.net.load_state_dict(network.state_dict())
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0)
    options = {
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "logger": CSVLogger("."),
        **get_trainer_options(device),
    }
    # A monitor only tracks σ. A calibrator on its own searches for it, as `audit` does.
    calibrator = SigmaCalibrator(prefix="alone")
    trainer = run_fit(
        monitor, calibrator, module=module, train=problem.build_loader(16, 1), val=val, **options
    )
    assert any("noisegrad" in str(path) for path in Path().rglob("*.png"))

    device_module = copy.deepcopy(module.eval()).to(device)
    device_row = audit(device_module, val, heatmaps=False).rows[0]
    for row in (monitor.report.rows[0], device_row):
        assert row.keys() - {"seconds/heatmaps", "checkpoint"} == expected.keys() - {"checkpoint"}
        for key in expected:
            if key.endswith(("/auc", "/accuracy", "/r2")):
                assert row[key] == pytest.approx(expected[key], abs=0.02), key
        assert row["noisegrad/sigma"] > 0
    for sigma in (get_logged_metric(trainer, "alone/noisegrad/sigma"), device_row["noisegrad/sigma"]):
        assert sigma == pytest.approx(expected["noisegrad/sigma"], rel=0.4)

    expected_scores = UnusualInputDetector.load(monitor.detector_path, module)(x)
    UnusualInputDetector.fit(device_module, val, task=problem.task).save("detector.pt")
    detector = UnusualInputDetector.load("detector.pt", device_module)
    for scores in (detector(x), detector.for_serving()(x.to(device))[1].cpu().double()):
        torch.testing.assert_close(scores, expected_scores, atol=0.04, rtol=0)


def test_functions_accept_cpu_inputs_for_device_model(device):
    problem = ALL_PROBLEMS["photos"]
    module = problem.fit_module()
    val = problem.build_loader(64, 2)
    x, _ = problem.make_data(3, 3)
    device_module = copy.deepcopy(module).to(device)
    assert_scores_close(log_fisher_form(device_module, x), compute_reference_fisher_form(module, x))
    for explainer in ("integrated_gradients", "gradcam"):
        actual = noisegrad(device_module, x, sigma=0, explainer=explainer)
        expected = noisegrad(module, x, sigma=0, explainer=explainer)
        assert (actual.cpu() - expected).norm() < 0.02 * expected.norm()
    device_sigma = calibrate_sigma(device_module, val).sigma
    assert device_sigma == pytest.approx(calibrate_sigma(module, val).sigma, rel=0.4)


@pytest.mark.parametrize("build_network", [build_deterministic_cnn, LstmClassifier])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_training_is_bitwise_identical_with_monitor(build_network, precision, device):
    if device.type == "sim" and (build_network, precision) != (build_deterministic_cnn, "32-true"):
        pytest.skip("needs a real device")

    def train_module(*callbacks):
        module = ClassifierModule(build_network)
        train = build_loader(192, 2, IMAGE_SHAPE, shuffle=True)
        val = build_loader(shape=IMAGE_SHAPE)
        options = {"precision": precision, "logger": CSVLogger("."), **get_trainer_options(device)}
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            trainer = run_fit(*callbacks, module=module, train=train, val=val, **options)
        return module, trainer, torch.get_device_module(device).get_rng_state()

    plain_module, _, expected_rng_state = train_module()
    ood_inputs = make_ood_inputs(shape=IMAGE_SHAPE)
    monitor = NoiseGradMonitor(ood_inputs, heatmaps=NoiseGradHeatmaps(quality=True))
    module, trainer, rng_state = train_module(monitor)
    torch.testing.assert_close(module.state_dict(), plain_module.state_dict(), atol=0, rtol=0)
    assert torch.equal(rng_state, expected_rng_state)
    assert get_logged_metric(trainer, "noisegrad/sigma") > 0
    expected_auc = compute_expected_auc(module, make_blobs(120, 1, IMAGE_SHAPE)[0], ood_inputs)
    assert get_logged_metric(trainer) == pytest.approx(expected_auc, abs=0.02)


class PackedSequenceModule(ClassifierModule):
    """Passes sequence lengths to `pack_padded_sequence`, which needs them on the CPU."""

    def __init__(self):
        super().__init__(lambda: nn.ModuleList([nn.GRU(3, 6, batch_first=True), nn.Linear(6, 3)]))

    def forward(self, x, lengths):
        gru, head = self.net
        _, hidden = gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return head(hidden[-1])

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0], batch[1].cpu()), batch[2])


class CpuAttributeModule(ClassifierModule):
    """Has a scripted layer, which moves with the module, and a tensor attribute, which stays on the CPU."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(6, 8), script_if_supported(nn.Linear(8, 3))))
        self.temperature = torch.ones(1)

    def forward(self, x):
        return self.net(x) * float(self.temperature.numpy()[0])


@pytest.mark.filterwarnings("ignore:.*one input at a time")
@pytest.mark.parametrize("module_class", [PackedSequenceModule, CpuAttributeModule])
def test_cpu_tensors_of_device_module_stay_on_cpu(module_class, device):
    if module_class is PackedSequenceModule:
        x, y = make_blobs(16, shape=(4, 3))
        inputs = x, y + 2
    else:
        x, y = make_blobs(16)
        inputs = (x,)
    loader = DataLoader(TensorDataset(*inputs, y), 16)
    monitor = NoiseGradMonitor(calibration=False)
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, **get_trainer_options(device)}
    module = module_class()
    run_fit(monitor, module=module, train=loader, val=loader, **options)
    actual = UnusualInputDetector.load(monitor.detector_path, module).raw_scores(inputs)
    expected = UnusualInputDetector.fit(module, loader).raw_scores(inputs)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


def test_float64_ood_data_is_cast_before_transfer(device):
    module = ClassifierModule()
    monitor = NoiseGradMonitor(make_ood_inputs().double().numpy())
    trainer = run_fit(monitor, module=module, **get_trainer_options(device))
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module), abs=1e-3)


def test_detector_saved_on_cpu_runs_on_device(device):
    model = ClassifierModule().net
    x, _ = make_blobs(200)
    detector = UnusualInputDetector.fit(model, [x], score="profile")
    expected = detector(make_ood_inputs())
    detector.save("detector.pt")
    device_detector = UnusualInputDetector.load("detector.pt", model.to(device)).to(device)
    torch.testing.assert_close(device_detector(make_ood_inputs().to(device)), expected, atol=0.011, rtol=0)


def test_float16_serving_module_matches_detector(device):
    model = build_deterministic_cnn().to(device)
    x, _ = make_blobs(200, 1, IMAGE_SHAPE)
    detector = UnusualInputDetector.fit(model, [x])
    new_inputs = make_blobs(20, 2, IMAGE_SHAPE)[0].to(device)
    scores = detector.for_serving().half()(new_inputs.half())[1]
    torch.testing.assert_close(scores.cpu().double(), detector(new_inputs), atol=0.03, rtol=0)
