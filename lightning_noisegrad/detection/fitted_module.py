"""The base class of fitted scores that can be saved and exported."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from lightning_noisegrad.torch_internals import FixedDtypeModule


class FittedModule(FixedDtypeModule):
    """A module whose whole state is a list of `names` and the `tensors`, which become its buffers.

    A subclass's `forward` maps a table to new columns. The buffer names are part of the stored format.
    """

    def __init__(self, names: list[str], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = names
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore a module, on the CPU, from the result of `to_dict`."""
        return cls(state["columns"], state["tensors"]).cpu()

    def to_dict(self) -> dict[str, Any]:
        """Return the state as plain values and tensors."""
        return {"columns": self.names, "tensors": dict(self.state_dict())}
