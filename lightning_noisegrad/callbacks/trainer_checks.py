"""Refusing the Trainer set-ups that the callbacks cannot work with."""

from pytorch_lightning import Trainer

from lightning_noisegrad.errors import require
from lightning_noisegrad.lightning_internals import is_instance_by_name

_UNSUPPORTED_STRATEGIES = ("FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy")


def check_strategy(trainer: Trainer) -> None:
    """Raise a `SetupError` for a strategy from which we cannot gather whole weights."""
    require(
        not is_instance_by_name(trainer.strategy, *_UNSUPPORTED_STRATEGIES),
        f"{type(trainer.strategy).__name__} is not supported. Use `strategy='ddp'`, or "
        "`ModelParallelStrategy` "
        "with `fully_shard`, or `audit` the saved checkpoints.",
    )
    mesh = getattr(trainer.strategy, "device_mesh", None)
    require(
        mesh is None or mesh["tensor_parallel"].size() == 1,
        "Tensor parallelism is not supported. Set `tensor_parallel_size=1`, or `audit` the checkpoints.",
    )


def check_has_validation(trainer: Trainer) -> None:
    """Raise a `SetupError` if the run has no validation, unless the user has turned that off."""
    if trainer.limit_val_batches == 0:
        trainer.print("Validation is off (`limit_val_batches=0`), so lightning_noisegrad does nothing.")
        return
    require(
        trainer.enable_validation,
        "lightning_noisegrad works at each validation, and this run has none. Give `fit` a validation "
        "loader, and the module a `validation_step`.",
    )
