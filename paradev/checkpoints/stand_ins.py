"""What is stored and sent in place of a value that belongs to torch or to a device.

They hold only plain values, so a checkpoint can be read, hashed and copied without either.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class StandIn:
    content: Any


class ForParallelTensor(StandIn):
    """The content is one rank's component."""


class ForTorchTensor(StandIn):
    """The content is an array."""


class ForTorchGenerator(StandIn):
    """The content is its state, as an array."""


class ForStateDict(StandIn):
    """For a module, an optimiser or the like. The content is its `state_dict()`."""
