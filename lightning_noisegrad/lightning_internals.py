"""Every use of Lightning's private names."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from lightning_noisegrad.errors import require
from lightning_noisegrad.torch_internals import (
    get_uncompiled_callable,
    is_compiled_in_place,
    override_attribute,
    tree_flatten,
)

Trainer = Any  # of either namespace


def is_instance_by_name(value: object, *class_names: str) -> bool:
    """Return whether `value` derives from one of `class_names`, in either Lightning namespace."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def isolate_replica(replica: nn.Module, device: torch.device | None, convert_dtype: Callable) -> None:
    """Keep a LightningModule's replica from logging, and update its `device` and `dtype`."""
    attributes = vars(replica)
    if "_trainer" in attributes:
        attributes["log"] = attributes["log_dict"] = lambda *args, **kwargs: None
        attributes["_device"] = device or attributes["_device"]
    if isinstance(attributes.get("_dtype"), torch.dtype):
        attributes["_dtype"] = convert_dtype(attributes["_dtype"])


def detach_from_trainer(replica: nn.Module) -> None:
    """Make `replica.trainer` return None, since tracing and exporting read every property."""
    if "_trainer" in vars(replica):
        vars(replica).update(_trainer=None, _jit_is_scripting=True)


def is_data_hook_overridden(owner: Any, name: str) -> bool:
    """Return whether `owner` has the hook `name`, and it is not the default of Lightning's `DataHooks`."""
    hook = getattr(owner, name, None)
    return hook is not None and getattr(hook, "__qualname__", "") != f"DataHooks.{name}"


def build_validating_trainer(module: nn.Module, datamodule: Any = None) -> Trainer:
    """Return a stand-in with the attributes that a transfer hook reads from a Trainer during validation."""
    inactive_stages = dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False)
    return SimpleNamespace(
        **inactive_stages,
        validating=True,
        evaluating=True,
        state=SimpleNamespace(fn="validate", stage="validate"),
        current_epoch=0,
        global_step=0,
        lightning_module=module,
        datamodule=datamodule,
    )


def attach_validating_trainer(module_copy: nn.Module, datamodule: Any = None) -> None:
    """Give a copy of a LightningModule the result of `build_validating_trainer`."""
    if "_trainer" in vars(module_copy):
        vars(module_copy).update(_trainer=build_validating_trainer(module_copy, datamodule))


def is_compiled(module: nn.Module) -> bool:
    """Return whether `torch.compile` has been given the module, one of its steps or any of its layers."""
    return _has_compiled_step(module) or any(map(_has_compiled_forward, module.modules()))


def can_intercept_calls(root: nn.Module, name: str) -> bool:
    """Return whether calls of the submodule `name` can be observed without changing a compiled graph."""
    if not is_compiled(root):
        return True
    if _has_compiled_step(root) or is_compiled_in_place(root):
        return False
    if not name:
        return True
    # Interception patches the class, which other layers inside a graph may share, unless it is a wrapper.
    path = name.split(".")
    ancestors = (root.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    is_wrapper = get_uncompiled_callable(vars(root.get_submodule(name)).get("forward")) is not None
    return is_wrapper and not any(map(_has_compiled_forward, ancestors))


def _has_compiled_step(module: nn.Module) -> bool:
    steps = (getattr(module, name, None) for name in ("training_step", "validation_step"))
    return getattr(module, "_compiler_ctx", None) is not None or any(map(get_uncompiled_callable, steps))


def _has_compiled_forward(module: nn.Module) -> bool:
    return get_uncompiled_callable(module.forward) is not None or is_compiled_in_place(module)


def get_logging_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logged this validation's scalars. Call it in `on_validation_end`."""
    logged = trainer._logger_connector.metrics["log"].get("step")
    return trainer.fit_loop.epoch_loop._batches_that_stepped if logged is None else int(logged)


def set_up_validation_loader(trainer: Trainer, index: int) -> Any:
    """Return validation loader `index`, setting up the loaders first if no validation has run."""
    with _enter_validation_stage(trainer):
        trainer._active_loop.setup_data()
        return get_validation_loader(trainer, index)


def get_validation_loader(trainer: Trainer, index: int) -> Any:
    """Return the running validation loop's loader `index`."""
    loaders = _get_combined_loader(trainer).flattened
    require(
        0 <= index < len(loaders),
        f"`val_loader` is {index}, but there are {len(loaders)} validation loaders, from 0 on.",
    )
    return loaders[index]


def is_from_loader(trainer: Trainer, dataloader_idx: int, index: int) -> bool:
    """Return whether the batch that Lightning reports with `dataloader_idx` holds one of loader `index`."""
    return dataloader_idx == index or _are_loaders_zipped(trainer)


def select_loader_batch(trainer: Trainer, index: int, batch: Any) -> Any:
    """Return loader `index`'s part of a `CombinedLoader`'s batch, which is None once it is exhausted."""
    return (
        _get_loader_tree_spec(trainer).flatten_up_to(batch)[index]
        if _are_loaders_zipped(trainer) and batch is not None
        else batch
    )


def is_in_validation_step(trainer: Trainer) -> bool:
    """Return whether Lightning is inside the module's `validation_step`."""
    return trainer.lightning_module._current_fx_name == "validation_step"


def is_batch_fetched_by_step(trainer: Trainer) -> bool:
    """Return whether the running step takes a `dataloader_iter` in place of a batch."""
    return type(trainer._active_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"


def transfer_validation_batch(trainer: Trainer, index: int, batch: Any) -> Any:
    """Return a batch of loader `index` as `validation_step` would get it, also once training has ended."""
    module = trainer.lightning_module
    with _enter_validation_stage(trainer), _enter_eval_mode(module):
        if is_batch_fetched_by_step(trainer):  # Lightning leaves all this to such a step
            return module.transfer_batch_to_device(batch, module.device, index)
        if _are_loaders_zipped(trainer):
            batch = _get_loader_tree_spec(trainer).unflatten(
                [deepcopy(batch) for _ in _get_combined_loader(trainer).flattened]
            )
        dataloader_idx = 0 if _are_loaders_zipped(trainer) else index
        batch = module._on_before_batch_transfer(
            trainer.precision_plugin.convert_input(batch), dataloader_idx
        )
        batch = trainer.strategy.batch_to_device(batch, module.device, dataloader_idx)
        return select_loader_batch(trainer, index, batch)


def _enter_validation_stage(trainer: Trainer) -> AbstractContextManager[None]:
    validating = sys.modules[type(trainer.state).__module__].RunningStage.VALIDATING
    stage = trainer.state.stage if trainer.sanity_checking else validating
    return override_attribute(trainer.state, "stage", stage)


@contextmanager
def _enter_eval_mode(root: nn.Module) -> Iterator[None]:
    """Clear each `training` flag, without calling `eval()`, which a subclass may override to edit weights."""
    with ExitStack() as stack:
        for module in root.modules():
            if module.training:
                stack.enter_context(override_attribute(module, "training", False))
        yield


def send_to_main_process(trainer: Trainer, build_payload: Callable[[bool], object]) -> None:
    """Have `build_payload(is_forked)` unpickled in the main process when a run under `ddp_spawn` ends."""
    launcher: Any = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results") and trainer.is_global_zero:
        get_results = launcher.get_extra_results
        launcher.get_extra_results = lambda launched: {
            **get_results(launched),
            id(build_payload): build_payload(launcher._start_method == "fork"),
        }


def load_checkpoint(trainer: Trainer, path: str) -> dict[str, Any]:
    """Load a checkpoint that this run wrote, which may hold any object, through the Trainer's plugin."""
    load = trainer.strategy.checkpoint_io.load_checkpoint
    accepts_weights_only = "weights_only" in inspect.signature(load).parameters
    return load(path, weights_only=False) if accepts_weights_only else load(path)


def disable_sharded_checkpoints(trainer: Trainer) -> AbstractContextManager[None]:
    """Make the strategy save one file, since `torch.load` cannot open a directory of shards."""
    name = "_save_distributed_checkpoint"
    return (
        override_attribute(trainer.strategy, name, False)
        if hasattr(trainer.strategy, name)
        else nullcontext()
    )


def _get_combined_loader(trainer: Trainer) -> Any:
    return trainer._active_loop._combined_loader


def _are_loaders_zipped(trainer: Trainer) -> bool:
    return _get_combined_loader(trainer)._mode != "sequential"


def _get_loader_tree_spec(trainer: Trainer) -> Any:
    return tree_flatten(_get_combined_loader(trainer).iterables)[1]


def disable_metric_sync(metric: Any) -> None:
    """Keep a torchmetrics metric from waiting for the other ranks."""
    metric._to_sync = metric.sync_on_compute = False
