"""The user's overrides of adapter inference."""

from dataclasses import dataclass

from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.model.replica import Forward


@dataclass(frozen=True)
class AdapterOptions:
    """The public options `unpack`, `forward` and `task`. Those that are None are inferred."""

    unpack: Unpack | None = None
    forward: Forward | None = None
    task: str | None = None
