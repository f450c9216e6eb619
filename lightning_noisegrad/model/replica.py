"""A private copy of a model, in eval mode, that shares only the storage of its weights."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.backend_flags import force_eager
from lightning_noisegrad.model.checkpoint_io import load_model_state
from lightning_noisegrad.model.fsdp import is_shard
from lightning_noisegrad.model.function_modes import (
    InterceptMode,
    OriginalTensorAccess,
    call_with_access_check,
)
from lightning_noisegrad.model.introspection import find_script_modules
from lightning_noisegrad.model.structural_copy import (
    CONTAINER_TYPES,
    StructuralCopier,
    get_container_values,
    replace_contents,
)
from lightning_noisegrad.torch_internals import (
    get_buffer_dict,
    get_hook_dicts,
    get_non_persistent_buffer_names,
    get_parameter_dict,
    uncompile_module,
)

Forward = Callable[[Any, Any], Any]
Location = tuple[Any, Any]  # a container, and a key or an index


_MODEL_LOCK = threading.RLock()  # held while a model is copied, and for as long as one is used in place
_MODULE_ATTRIBUTES = set(vars(nn.Module()))
_LAZY_LAYERS_MESSAGE = "The model's lazy layers have never run. Run it once first."
_MAX_COPIED_BYTES = 2**26  # a larger tensor that is neither a weight nor a buffer is shared


class Replica:
    """A structural copy of a model, which is usable between `sync` and `release`.

    Args:
        in_place: For a model that references itself in ways that no copy can follow. The detached tensors
            then go into the model itself, until `release`.
        keep_dtype: Whether half-precision tensors stay so. By default they are upcast to float32.

    Attributes:
        weights: A detached view of each floating-point parameter, with tied ones once.
        pinned_weight_names: The names of the weights that `reset` cannot reassign, by tensor id.
        access_guard: A mode that raises `OriginalTensorAccess` if a pass reads a tensor of the original.
    """

    def __init__(self, in_place: bool = False, keep_dtype: bool = False) -> None:
        self.in_place = in_place
        self._keep_dtype = keep_dtype
        self._copier = StructuralCopier(self._copy_tensor, in_place)
        self.get_copy = self._copier.get_copy  # rebinds a function that references the model
        self.weights: dict[str, Tensor] = {}
        self._weight_locations: list[tuple[Location, str]] = []
        self._initial_state: list[tuple[Any, Any]] = []

    def sync(self, model: nn.Module, forward: Forward, device: torch.device | None) -> None:
        """Take over the present tensors and attributes of `model`, with its weights on `device`."""
        self._device = device
        self._buffer_ids = {id(buffer) for buffer in model.buffers()}
        lazy_modules = [module for module in model.modules() if _has_lazy_parameters(module)]
        initialized = [(name, p) for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)]
        self._original_names = {id(p): name for name, p in initialized if p.is_floating_point()}
        require(self._original_names or not lazy_modules, _LAZY_LAYERS_MESSAGE)
        require(
            self._original_names, "The model has no floating-point weights. Pass the network that has them."
        )
        self._read_ids: set[int] = set()
        forbidden_ids = () if self.in_place else {*self._original_names, *self._buffer_ids}
        self.access_guard = InterceptMode(partial(call_with_access_check, forbidden_ids, self._read_ids))

        self._copier.copy_from(model)
        self.model: nn.Module = self.get_copy(model)
        self.forward: Forward = self.get_copy(forward)
        if device:
            _move_script_modules(self.model, device)
        self.weights = {name: p for name, p in self.model.named_parameters() if p.is_floating_point()}
        self._weight_locations = self._find_weight_locations()
        self.pinned_weight_names = dict(self._original_names) if self.in_place else {}
        if self._copier.has_pinned_weights:
            self.pinned_weight_names |= {id(weight): name for name, weight in self.weights.items()}
        for module in self.model.modules():
            self._isolate_module(module)
        for module in map(self.get_copy, lazy_modules):  # such as a head that only training calls
            for hooks in get_hook_dicts(module):
                hooks.clear()
            vars(module)["forward"] = _reject_lazy_call
        self.save_state()

    def release(self) -> None:
        """Drop the tensors until the next `sync`. A model that was used in place gets its own back."""
        self._copier.clear()
        self.weights, self._weight_locations, self._initial_state = {}, [], []

    def save_state(self) -> None:
        """Make the present attributes, containers and buffers those that each pass starts from."""
        modules = list(self.model.modules())
        skipped_ids = {id(vars(module).get(name)) for module in modules for name in _MODULE_ATTRIBUTES}
        skipped_ids -= {id(get_buffer_dict(module)) for module in modules}
        containers = (
            container for container, _ in self._copier.containers if id(container) not in skipped_ids
        )
        self._initial_state = [(container, container.copy()) for container in containers]

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        """Undo what earlier passes wrote, and assign `weights`, or the clean ones where none is given."""
        for container, contents in self._initial_state:
            if container or contents:
                replace_contents(container, contents)
        for (container, key), name in self._weight_locations:
            container[key] = weights.get(name, self.weights[name])

    def clone_weights(self) -> None:
        """Stop sharing the weights' storage with the model."""
        for weight in self.weights.values():
            weight.data = weight.clone()

    def load_state(self, state_dict: Mapping[str, Any]) -> None:
        """Load `state_dict` into copies of the weights, leaving the model's own unchanged."""
        self.weights = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.reset({})
        load_model_state(self.model, state_dict)
        self.save_state()

    def list_cache_candidates(self) -> list[list[Location]]:
        """Return the attributes that hold a tensor which `forward` has read, grouped by class and name."""
        groups = defaultdict(list)
        candidate_ids = self._read_ids - set(map(id, self.weights.values()))
        for module in self.model.modules():
            locations = [(vars(module), name) for name in vars(module) if name not in _MODULE_ATTRIBUTES]
            locations += [(get_buffer_dict(module), name) for name in get_non_persistent_buffer_names(module)]
            for container, name in locations:
                if any(id(tensor) in candidate_ids for tensor in list_float_tensors(container[name])):
                    groups[type(module), name].append((container, name))
        return list(groups.values())

    def _get_compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Half precision rounds away small weight noise and ties scores, so passes use float32 or above."""
        return torch.float32 if dtype in (torch.float16, torch.bfloat16) and not self._keep_dtype else dtype

    def _copy_tensor(self, tensor: Tensor) -> Any:
        if nn.parameter.is_lazy(tensor):
            return None
        require(not is_shard(tensor), "The model's weights are sharded. Pass one that has them whole.")
        is_weight, is_buffer = id(tensor) in self._original_names, id(tensor) in self._buffer_ids
        is_large = not is_buffer and tensor.numel() * tensor.itemsize > _MAX_COPIED_BYTES
        is_shared = (is_weight or is_large) and not tensor.is_inference()
        # As in `Module.to`, a tensor that is a plain attribute stays where it is.
        device = self._device if self._device and (is_weight or is_buffer) else tensor.device
        return tensor.detach().to(device, self._get_compute_dtype(tensor.dtype), copy=not is_shared)

    def _find_weight_locations(self) -> list[tuple[Location, str]]:
        names = {id(weight): name for name, weight in self.weights.items()}
        containers = [copy for copy, _ in self._copier.containers if copy and isinstance(copy, dict | list)]
        containers += map(get_parameter_dict, find_script_modules(self.model))
        return [
            ((container, key), names[id(value)])
            for container in containers
            for key, value in (enumerate(container) if isinstance(container, list) else container.items())
            if id(value) in names
        ]

    def _isolate_module(self, module: nn.Module) -> None:
        module.training = False  # not `eval()`, which a subclass may override to edit weights, as LoRA does
        uncompile_module(module)
        lightning_internals.isolate_replica(module, self._device, self._get_compute_dtype)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            module.weight.data = module.weight.clone()  # a lookup renormalizes it in place


def _move_script_modules(model: nn.Module, device: torch.device) -> None:
    for module in find_script_modules(model):
        for tensors in (get_parameter_dict(module), get_buffer_dict(module)):
            for name, tensor in tensors.items():
                tensors[name] = tensor if tensor is None else tensor.detach().to(device)


def _has_lazy_parameters(module: nn.Module) -> bool:
    tensors = [*get_parameter_dict(module).values(), *get_buffer_dict(module).values()]
    return any(map(nn.parameter.is_lazy, tensors))


def _reject_lazy_call(*args: Any, **kwargs: Any) -> None:
    raise SetupError(_LAZY_LAYERS_MESSAGE)


def use_replica[T](
    stack: ExitStack,
    model: nn.Module,
    forward: Forward,
    first_use: Callable[[Replica], T],
    keep_dtype: bool = False,
    device: torch.device | None = None,
    replica: Replica | None = None,
) -> T:
    """Sync a replica with `model`, and return `first_use(replica)`.

    `first_use` must run the model under `replica.access_guard`. If the copy turns out to read the original's
    tensors, it is called again with the model in place, which `stack` restores.

    Args:
        replica: The replica to sync, in place of a new one.
    """
    require(isinstance(model, nn.Module), f"The model must be an nn.Module, not a {type(model).__name__}.")
    stack.enter_context(force_eager)
    replica = replica or Replica(keep_dtype=keep_dtype)
    with _MODEL_LOCK:
        replica.sync(model, forward, device)
    try:
        return first_use(replica)
    except OriginalTensorAccess:
        replica.release()
        stack.enter_context(_MODEL_LOCK)
        in_place_replica = Replica(in_place=True, keep_dtype=keep_dtype)
        stack.callback(in_place_replica.release)
        in_place_replica.sync(model, forward, device)
        return first_use(in_place_replica)


def list_float_tensors(value: Any) -> list[Tensor]:
    """Return the floating-point tensors that `value` is, or that it directly contains."""
    is_container = type(value) in CONTAINER_TYPES or type(value) is tuple
    items = get_container_values(value) if is_container else [value]
    return [item for item in items if isinstance(item, Tensor) and item.is_floating_point()]
