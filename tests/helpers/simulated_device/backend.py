"""The device's tensors, kernels and random numbers.

Its tensors live on the PrivateUse1 backend, and their storage is CPU memory. Each kernel checks that its
operands are on the device, then runs the CPU's kernel on aliases of that memory. Autograd and vmap dispatch
before the kernels, so they run unmodified.
"""

import atexit
import re
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
Generator = torch.Generator  # the original class; this module replaces `torch.Generator`
INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
VIEW_OPS = {"as_strided", "view", "_reshape_alias"}  # their CPU kernels only compute a layout, on any device

kernel_hooks = []  # called with a kernel's name and arguments; may raise or return other arguments
result_hooks = []  # called with every tensor that a kernel returns
kernel_call_counts = Counter()
default_generator = Generator()


@contextmanager
def install_hook(hook, registry=kernel_hooks):
    """Keep `hook` in the list `registry` inside the context."""
    registry.append(hook)
    try:
        yield
    finally:
        registry.remove(hook)


class SimulatedBackend(backend_registration._DummyBackendModule):
    """The device module, `torch.sim`."""

    get_rng_state = staticmethod(lambda device=None: default_generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: default_generator.set_state(state))
    manual_seed_all = staticmethod(default_generator.manual_seed)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


backend_registration._setup_privateuseone_for_python_backend("sim", SimulatedBackend())
DEVICE = torch.device("sim", 0)
atexit.register(time.sleep, 0.5)  # autograd has a thread for the device, which must be idle when Python ends


class DeviceGenerator(Generator):
    """A CPU generator that reports the simulated device."""

    device = DEVICE
    live_addresses: ClassVar[set[int]] = set()  # a kernel receives a different Python object

    def __init__(self):
        self.live_addresses.add(self._cdata)

    def __del__(self):
        self.live_addresses.discard(self._cdata)


class GeneratorMetaclass(type):
    """Makes `torch.Generator(device)` accept the simulated device."""

    def __instancecheck__(cls, value):
        return isinstance(value, Generator)

    def __call__(cls, device=CPU):
        return DeviceGenerator() if torch.device(device).type == "sim" else Generator(device)


def wrap_host_storage(host_storage):
    """Return a device storage that aliases the CPU storage `host_storage`."""
    storage = torch._C._construct_storage_from_data_pointer(
        host_storage.data_ptr(), DEVICE, host_storage.nbytes()
    )
    storage.host = host_storage  # prevents deallocation
    return storage


def get_layout(tensor):
    """Return the arguments of `Tensor.set_` that follow the storage."""
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def set_storage(tensor, storage, template):
    """Make `tensor` a view of `storage` with the offset, shape and strides of `template`, and return it."""
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *get_layout(template))
    return tensor


class OperandAliases:
    """Converts one kernel call's operands to CPU aliases, and its results back to device tensors."""

    def __init__(self, op):
        self.op = op
        self.originals = {}  # id(alias) -> (alias, operand)
        self.storages = {}  # address of the host storage -> device storage

    def to_host(self, value, can_be_on_cpu):
        """Return the CPU alias of an operand. Raise for a CPU tensor unless `can_be_on_cpu(tensor)`."""
        if isinstance(value, tuple | list):
            return [self.to_host(item, can_be_on_cpu) for item in value]
        if isinstance(value, Generator) and value._cdata not in DeviceGenerator.live_addresses:
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        if not isinstance(value, Tensor):
            return CPU if isinstance(value, torch.device) else getattr(value, "host", value)
        alias = value
        if value.is_sim:
            storage = value.untyped_storage()
            self.storages[storage.host._cdata] = storage
            alias = torch.empty(0, dtype=value.dtype, device=CPU).set_(storage.host, *get_layout(value))
        elif not can_be_on_cpu(value):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cpu ({self.op})")
        self.originals[id(alias)] = alias, value
        return alias

    def to_device(self, alias):
        """Return the device tensors for the CPU kernel's result `alias`."""
        if not isinstance(alias, Tensor):
            return type(alias)(map(self.to_device, alias)) if isinstance(alias, tuple | list) else alias
        if id(alias) in self.originals:
            tensor = self.originals[id(alias)][1]
        else:
            tensor = torch._C._acc.create_empty_tensor((0,), alias.dtype)
        if not tensor.is_sim:
            return tensor
        for check in result_hooks:
            check(tensor)
        host_storage = alias.untyped_storage()
        storage = self.storages.get(host_storage._cdata)
        is_new = storage is None or storage.nbytes() != host_storage.nbytes()
        return set_storage(tensor, wrap_host_storage(host_storage) if is_new else storage, alias)


def build_kernel(op, compute=None):
    """Return a device kernel for `op` that runs `compute`, by default `op` itself, on CPU aliases."""
    name = op.__name__.split(".")[0]
    takes_scalars = (
        torch.Tag.pointwise in op.tags or name in INDEXING_OPS or "fill" in name or "foreach" in name
    )
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def run_kernel(*args, **kwargs):
        kernel_call_counts[name] += 1
        for hook in kernel_hooks:
            args = hook(name, args) or args
        if name in VIEW_OPS:
            return op.redispatch(CPU_KEYS, *args, **kwargs)

        def can_be_on_cpu(tensor):
            is_index = name in INDEXING_OPS and args[0].is_sim and any(tensor is index for index in args[1])
            is_written = (name[-1] == "_" and tensor is args[0]) or tensor is kwargs.get("out")
            return name == "copy_" or is_index or (takes_scalars and not tensor.ndim and not is_written)

        aliases = OperandAliases(op)
        host_args = aliases.to_host(args, can_be_on_cpu)
        host_kwargs = {key: aliases.to_host(value, can_be_on_cpu) for key, value in kwargs.items()}
        if not is_random:
            return aliases.to_device((compute or op)(*host_args, **host_kwargs))
        with torch.random.fork_rng([], device_type="sim"):
            torch.set_rng_state(default_generator.get_state())
            result = op(*host_args, **host_kwargs)
            default_generator.set_state(torch.get_rng_state())
        return aliases.to_device(result)

    return run_kernel


def compute_lstm_cell(x, h, cell, x_bias=None, h_bias=None):
    """Implement `_thnn_fused_lstm_cell`."""
    input_gate, forget_gate, candidate, output_gate = (
        x + h if x_bias is None else x + h + x_bias + h_bias
    ).chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, x.new_empty(0)


def compute_gru_cell(x, h, state, x_bias=None, h_bias=None):
    """Implement `_thnn_fused_gru_cell`."""
    x, h = (gates.chunk(3, 1) for gates in ((x, h) if x_bias is None else (x + x_bias, h + h_bias)))
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (state - candidate), state.new_empty(0)


def build_autocast_kernel(op, is_lowered):
    """Return a kernel that runs `op` in the autocast dtype if `is_lowered`, and else in float32."""

    def cast_tensor(x):
        dtype = torch.get_autocast_dtype("sim") if is_lowered else torch.float32
        return x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x

    def run_kernel(*args, **kwargs):
        autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            return op(*tree_map_only(Tensor, cast_tensor, args), **kwargs)

    return run_kernel


def get_operator(name, overload):
    """Return the ATen operator `name.overload`. An empty `overload` selects the default."""
    return getattr(getattr(aten, name), overload or "default")


def register_kernels(library):
    """Register a device kernel for every non-composite ATen operator that the CPU implements."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified_name.removeprefix("aten::").partition(".")
        is_leaf = has_kernel(qualified_name, "CPU")
        is_leaf |= name in ("convolution", "convolution_backward", "copy_", "native_group_norm")
        if (
            qualified_name.startswith("aten::")
            and is_leaf
            and not has_kernel(qualified_name, "CompositeImplicitAutograd")
        ):
            op = get_operator(name, overload)
            library.impl(op, build_kernel(op), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # the CPU has no such kernels
        library.impl("_thnn_fused_lstm_cell", compute_lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", compute_gru_cell, key)


def register_autocast(library, fallback_library):
    """Register CUDA's autocast policy, which differs from the CPU's, from the lists in PyTorch's header."""
    fallback_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for group in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        macro_body = header.split(f"AT_FORALL_{group}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro_body):
            op = get_operator(name, overload)
            library.impl(op, build_autocast_kernel(op, "LOWER" in group), "AutocastPrivateUse1")


def restore_tensor(host):
    """Move an unpickled tensor back to the device, unless `torch.load` has a `map_location`."""
    return host.to(DEVICE) if torch.serialization._serialization_tls.map_location is None else host


def patch_storage_serialization():
    """Make cloning and pickling work: the backend has no allocator, so both would crash on a storage."""
    clone = torch.UntypedStorage.clone
    reduce = Tensor._reduce_ex_internal
    torch.UntypedStorage.clone = lambda s: (
        wrap_host_storage(s.host.clone()) if hasattr(s, "host") else clone(s)
    )
    Tensor._reduce_ex_internal = lambda x, protocol: (
        (restore_tensor, (x.detach().cpu(),)) if x.is_sim else reduce(x, protocol)
    )
    torch.serialization.add_safe_globals([restore_tensor])


torch.Generator = GeneratorMetaclass("Generator", (), {})
# Registrations last only as long as their Library objects.
libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
register_kernels(libraries[0])
register_autocast(*libraries)
patch_storage_serialization()
