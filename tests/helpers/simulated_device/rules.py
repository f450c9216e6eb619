"""Optional MPS restrictions and TF32 rounding for the simulated device, and a Lightning strategy for it."""

from contextlib import contextmanager

import torch
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor

from tests.helpers.simulated_device.backend import (
    DEVICE,
    aten,
    build_kernel,
    install_hook,
    kernel_hooks,
    result_hooks,
)

TF32_OPERAND_INDICES = {
    **dict.fromkeys(("mm", "bmm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), (1, 2)),
    "convolution_backward": (0, 1, 2),
}


def reject_float64(value):
    """Raise if `value` is a float64 tensor on the device."""
    if isinstance(value, Tensor) and value.is_sim and value.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")


def reject_unsupported_mps_call(name, args):
    """Raise if MPS cannot run the kernel `name` on `args`."""
    for value in args:
        reject_float64(value)
    if name == "_adaptive_avg_pool2d":  # the heights decide which sizes must divide which
        larger, smaller = sorted((args[0].shape[-2:], args[1]), key=lambda size: -size[0])
        if any(a % b for a, b in zip(larger, smaller, strict=True)):
            raise NotImplementedError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
    if name == "_adaptive_avg_pool3d":
        raise NotImplementedError(f"The operator 'aten::{name}' is not implemented for the MPS device.")


Tensor.is_mps = property(lambda tensor: tensor.is_sim and reject_unsupported_mps_call in kernel_hooks)


def compute_max_pool_gradient(gradient, x, kernel, stride=(), padding=0, dilation=1, ceil=False):
    """Implement `max_pool2d_backward`, which has no CPU kernel."""
    options = kernel, stride, padding, dilation, ceil
    indices = aten.max_pool2d_with_indices(x, *options)[1]
    return aten.max_pool2d_with_indices_backward(gradient, x, *options, indices)


@contextmanager
def simulate_mps():
    """Apply the restrictions of MPS inside the context.

    Only MPS has a kernel for `max_pool2d`. Registering one gives this device the same derivative formulas.
    """
    with (
        install_hook(reject_unsupported_mps_call),
        install_hook(reject_float64, result_hooks),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        forward = aten.max_pool2d.default
        backward = aten.max_pool2d_backward.default
        library.impl(forward, build_kernel(forward), "PrivateUse1")
        library.impl(backward, build_kernel(backward, compute_max_pool_gradient), "PrivateUse1")
        yield


def simulate_tf32():
    """Return a context in which matrix products and convolutions follow PyTorch's TF32 flags."""

    def round_to_tf32(x):
        if x.dtype != torch.float32:
            return x
        # Round the 23-bit mantissa to 10 bits.
        return ((x.cpu().view(torch.int32) + 4096) & -8192).view(x.dtype).to(DEVICE)

    def round_operands(name, args):
        backend = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul
        if name in TF32_OPERAND_INDICES and backend.fp32_precision == "tf32":
            return [round_to_tf32(x) if i in TF32_OPERAND_INDICES[name] else x for i, x in enumerate(args)]

    return install_hook(round_operands)


class SimulatedAccelerator(Accelerator):
    """The smallest Lightning accelerator that selects the simulated device."""

    setup_device = teardown = lambda self, *_: None
    parse_devices = auto_device_count = staticmethod(lambda *_: 1)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


def build_strategy():
    """Return a Lightning strategy that runs on the simulated device."""
    return SingleDeviceStrategy(DEVICE, accelerator=SimulatedAccelerator())
