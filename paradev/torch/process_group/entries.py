"""What every method needs that torch calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast

import torch.distributed as dist
from torch._C._dynamo import eval_frame

from paradev.status import StatusError

P = ParamSpec("P")
T = TypeVar("T")

_SKIP = eval_frame._FrameAction.SKIP
_SKIP_ALL_BELOW = eval_frame._FrameExecStrategy(_SKIP, _SKIP)


def entry(method: Callable[P, T]) -> Callable[P, T]:
    """Hides a method from `torch.compile`, as C++ is hidden, and makes its errors torch's too."""

    @functools.wraps(method)
    def enter(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return method(*arguments, **options)
        except StatusError as error:
            make_also(error, dist.DistBackendError)
            raise

    # `torch.compiler.disable` does the same, but imports the compiler and costs time in each call.
    eval_frame.set_code_exec_strategy(cast(FunctionType, enter).__code__, _SKIP_ALL_BELOW)
    vars(enter)["_torchdynamo_disable"] = True
    return enter


def make_also(error: StatusError, torchs: type) -> None:
    """Lets a script that was written for Gloo catch our error."""
    if not isinstance(error, RuntimeError):
        ours: type = type(error)
        error.__class__ = _joint_class(ours, torchs)


@functools.cache
def _joint_class(ours: type, torchs: type) -> Any:
    def reduce(error: StatusError) -> tuple[object, ...]:
        return ours, error.args, vars(error)

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, torchs), members)


def seconds(timeout: timedelta | None) -> float | None:
    """Converts a timeout, in which torch writes "none of its own" as zero or less."""
    found = timeout.total_seconds() if timeout else 0
    return found if found > 0 else None
