"""Mirror a computation across MPI ranks. Importing this package starts nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from paradev.autodiff.accumulator import ForwardAccumulator
from paradev.autodiff.tape import GradientTape
from paradev.autodiff.transforms import custom_gradient, grad, jvp, stop_gradient, value_and_grad
from paradev.config.settings import Placement
from paradev.core.cancellation import CancellationToken
from paradev.core.pending import PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.executor.local import Executor
from paradev.executor.tasks import KernelContext
from paradev.ops.builtin.functions import logsumexp, normal_like, scatter_add, uniform_like
from paradev.ops.definitions import Attr
from paradev.ops.device_types import register_device
from paradev.ops.kernels import register_kernel
from paradev.ops.plugins.defining import define_op
from paradev.ops.plugins.libraries import load_library
from paradev.ops.plugins.listings import list_kernels, list_ops
from paradev.ops.registry import register_op
from paradev.parallel_device import CacheStats, ParallelDevice, join_cluster
from paradev.recovery.state import State
from paradev.recovery.step import Step
from paradev.status import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    Code,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    Status,
    StatusError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)

if TYPE_CHECKING:
    from paradev.config.messages import (
        ConfigProto,
        RunOptions,
        ServerDef,
        create_config,
        create_run_options,
    )
    from paradev.controller.controlling import control
    from paradev.controller.spawning import spawn
    from paradev.graph.function import Function, function
    from paradev.graph.graph import Graph
    from paradev.graph.nodes import Node
    from paradev.graph.passes import register_pass

# The modules of names that would make `import paradev` slow.
_LAZY = {
    "ConfigProto": "paradev.config.messages",
    "Function": "paradev.graph.function",
    "Graph": "paradev.graph.graph",
    "Node": "paradev.graph.nodes",
    "RunOptions": "paradev.config.messages",
    "ServerDef": "paradev.config.messages",
    "control": "paradev.controller.controlling",
    "create_config": "paradev.config.messages",
    "create_run_options": "paradev.config.messages",
    "function": "paradev.graph.function",
    "register_pass": "paradev.graph.passes",
    "spawn": "paradev.controller.spawning",
}

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "Attr",
    "CacheStats",
    "CancellationToken",
    "CancelledError",
    "Code",
    "ConfigProto",
    "DataLossError",
    "DeadlineExceededError",
    "Executor",
    "FailedPreconditionError",
    "ForwardAccumulator",
    "Function",
    "GradientTape",
    "Graph",
    "InternalError",
    "InvalidArgumentError",
    "KernelContext",
    "Node",
    "NotFoundError",
    "OutOfRangeError",
    "ParallelDevice",
    "ParallelTensor",
    "PendingOp",
    "PermissionDeniedError",
    "Placement",
    "ResourceExhaustedError",
    "RunOptions",
    "ServerDef",
    "State",
    "Status",
    "StatusError",
    "Step",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "control",
    "create_config",
    "create_run_options",
    "custom_gradient",
    "define_op",
    "function",
    "grad",
    "join_cluster",
    "jvp",
    "list_kernels",
    "list_ops",
    "load_library",
    "logsumexp",
    "normal_like",
    "register_device",
    "register_kernel",
    "register_op",
    "register_pass",
    "scatter_add",
    "spawn",
    "stop_gradient",
    "uniform_like",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'paradev' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
