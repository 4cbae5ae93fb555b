"""Switches that say how ops run."""

from __future__ import annotations

import enum
import numbers
import os
from dataclasses import dataclass, field

from paradev.config.layout import Layout, TaskId
from paradev.status import InvalidArgumentError

DEFAULT_TIMEOUT = 1800.0
"""Told from an explicit 1800 by its identity, since only the default yields to a config."""

Ignored = dict[str, str]
"""Why a field has no effect, by its path."""


class Placement(enum.IntEnum):
    """What an op does with an input that is a plain array, or a tensor of another device.

    `EXPLICIT` refuses it, `WARN` copies it with a warning, and `SILENT` just copies it.
    `SILENT_FOR_INT32` copies int32 and refuses the rest.

    ```python
    device.placement = paradev.Placement.EXPLICIT
    ```
    """

    EXPLICIT = 0
    WARN = 1
    SILENT = 2
    SILENT_FOR_INT32 = 3


def checked_placement(policy: object) -> Placement:
    for known in Placement:
        if isinstance(policy, int) and policy == known:
            return known
    names = ", ".join(known.name for known in Placement)
    raise InvalidArgumentError(f"a placement policy is one of Placement's {names}, not {policy!r}")


@dataclass(frozen=True)
class ExecutorSettings:
    """How an executor queues ops. Making one checks the values."""

    streaming: bool
    is_async: bool
    in_flight_limit: int

    def __post_init__(self) -> None:
        for name in "streaming", "is_async":
            if getattr(self, name) not in (True, False):
                raise InvalidArgumentError(f"{name} must be True or False: {getattr(self, name)!r}")
        limit = self.in_flight_limit
        if not isinstance(limit, numbers.Integral) or limit < 0:
            raise InvalidArgumentError(f"in_flight_limit must be 0 (none) or more, not {limit!r}")


@dataclass(frozen=True)
class DeviceOptions:
    """What a ConfigProto asks of a device."""

    jit_level: int = 0
    min_graph_nodes: int = 0
    optimizes_graphs: bool = True
    log_device_placement: bool = False
    placement: Placement = Placement.SILENT
    allows_streaming: bool = True
    timeout: float | None = None
    intra_op_threads: int = 0
    device_type: str = "CPU"


@dataclass(frozen=True)
class Config:
    """A ConfigProto or a ServerDef in plain form."""

    options: DeviceOptions = DeviceOptions()
    layout: Layout | None = None
    task: TaskId | None = None
    """Which the ServerDef says that this process is."""
    ignored: Ignored = field(default_factory=dict)


@dataclass(frozen=True)
class RunSettings:
    """RunOptions in plain form."""

    trace_level: int = 0
    timeout: float | None = None


def environment_allows_streaming() -> bool:
    switch = os.environ.get("TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE", "true")
    return switch.lower() not in ("false", "0")


def may_share_memory(transport: object) -> bool:
    if transport not in ("auto", "mpi"):
        raise InvalidArgumentError(f'transport must be "auto" or "mpi", not {transport!r}')
    return transport == "auto"
