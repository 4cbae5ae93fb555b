"""Mirror a computation across MPI ranks. Importing this package starts nothing."""

from paradev.config.settings import Placement
from paradev.executor.cancellation import CancellationToken
from paradev.executor.local import Executor
from paradev.executor.pending import PendingOp
from paradev.ops.registry import register_op
from paradev.parallel_device import CacheStats, ParallelDevice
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
from paradev.tasks import KernelContext
from paradev.tensor import ParallelTensor

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CacheStats",
    "CancellationToken",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "Executor",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "KernelContext",
    "NotFoundError",
    "OutOfRangeError",
    "ParallelDevice",
    "ParallelTensor",
    "PendingOp",
    "PermissionDeniedError",
    "Placement",
    "ResourceExhaustedError",
    "State",
    "Status",
    "StatusError",
    "Step",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "register_op",
]
