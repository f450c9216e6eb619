"""The dtypes that reach the kernels, and PyTorch's TF32 flags."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_noisegrad import NoiseGradMonitor
from lightning_noisegrad.model.precision import disable_tf32
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.detectors import assert_detector_was_saved
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.processes import run_in_processes
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit


class ConvolutionRecorder(TorchDispatchMode):
    """Records the batch size and operand dtypes of each convolution. Only some CPUs reject mixed dtypes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.calls.append((len(args[0]), {x.dtype for x in args[:3] if x is not None}))
        return func(*args, **kwargs or {})


def test_convolution_with_bias_runs_in_bfloat16():
    module = ClassifierModule(build_small_cnn)
    loader = build_loader(shape=IMAGE_SHAPE)
    monitor = NoiseGradMonitor(make_ood_inputs(shape=IMAGE_SHAPE), calibration=False, heatmaps=False)
    with ConvolutionRecorder() as recorder:
        build_trainer(monitor, precision="bf16-mixed").validate(module, loader, verbose=False)
    assert all(len(dtypes) == 1 for _, dtypes in recorder.calls)
    scoring_dtypes = {dtype for batch_size, dtypes in recorder.calls if batch_size > 32 for dtype in dtypes}
    assert scoring_dtypes == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore:.*one input at a time")
def test_layer_that_requires_bfloat16_is_scored():
    class Bfloat16OnlyLayer(nn.Module):
        def forward(self, x):
            if x.dtype != torch.bfloat16:
                raise RuntimeError("FlashAttention only supports fp16 and bf16")
            return x

    module = ClassifierModule(
        lambda: nn.Sequential(nn.Linear(6, 16), Bfloat16OnlyLayer(), nn.Tanh(), nn.Linear(16, 3))
    )
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = run_fit(monitor, module=module, precision="bf16-mixed")
    assert_detector_was_saved(monitor)
    del module.net[1]
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module), abs=0.02)


@pytest.mark.parametrize(
    ("precision", "forward"),
    [
        ("64-true", lambda module, x: module.net(x @ torch.eye(6))),
        ("bf16-true", lambda module, x: module.net(x.to(module.inner.dtype))),
        ("bf16-mixed", lambda module, x: module.net(x.bfloat16())),
    ],
)
def test_forward_that_depends_on_trainer_precision_is_scored(precision, forward):
    module = build_custom_module(ClassifierModule.compute_loss, forward)
    module.inner = pl.LightningModule()
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module, precision=precision)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net), abs=0.01)


def assert_tf32_is_disabled_only_inside_matmul():
    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            observed.append(backends.cuda.matmul.fp32_precision)

    backends = torch.backends
    observed = []
    backends.fp32_precision = "ieee"
    default_conv_precision = backends.cudnn.conv.fp32_precision  # inherited only in recent releases
    backends.fp32_precision = "tf32"
    with disable_tf32(torch.nn.Identity(), torch.device("cuda")):
        torch.mm(RecordingTensor(), RecordingTensor())
        observed.append(backends.cuda.matmul.fp32_precision)  # the value that the model's code reads
    backends.fp32_precision = "ieee"
    observed += [backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision]
    assert observed == ["ieee", "tf32", "ieee", default_conv_precision], observed


def test_tf32_is_disabled_only_inside_matmul_and_flags_still_inherit():
    # In a new process, because a flag that has been written no longer inherits from its parent.
    run_in_processes(assert_tf32_is_disabled_only_inside_matmul)
