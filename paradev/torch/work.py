"""The handles that the backend's calls return."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.torch import background

_executor = threading.local()
_in_backward: list[PendingOp] = []


class Done(dist.Work):  # type: ignore[misc]
    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return self._tensors

    def get_future(self) -> Any:
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class Receiving(Done):
    """A message waits at its receiver, so it is enough to take it when it is wanted.

    `queue` holds the unfinished receives of one source and tag, which must match in order.
    """

    def __init__(
        self, tensors: list[Any], receive: Callable[[float | None], object], queue: list[Receiving]
    ) -> None:
        super().__init__(tensors)
        self._receive, self._queue = receive, queue
        self._error: Exception | None = None
        queue.append(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self in self._queue:
            oldest = self._queue[0]
            try:
                oldest._receive(seconds(timeout))
            except Exception as error:
                oldest._error = error
            del self._queue[0]
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.wait()


class _Outcome(torch.futures.Future):  # type: ignore[misc]
    """Its callbacks wait for it, and run on the thread that adds them.

    They may make collectives, as PowerSGD's do. If a race chose their thread, one rank would make
    those inside the executor's op and another after it, and the two would not pair.
    """

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._await()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._await()
        super().add_done_callback(callback)

    def _await(self) -> None:
        with contextlib.suppress(Exception):  # The callback will find it.
            self.wait()


class Running(Done):
    """A collective on the executor's thread."""

    def __init__(self, device: ParallelDevice, tensors: list[Any], run: Callable[[], None]) -> None:
        super().__init__(tensors)
        outcome = self._future = _Outcome()

        def work() -> None:
            _executor.is_current = True
            try:
                run()
            except Exception as error:
                outcome.set_exception(error)
                raise
            outcome.set_result(tensors)

        self._pending: PendingOp = background.start(device, work)
        if torch._C._current_graph_task_id() != -1:
            # DistributedDataParallel waits on the future, and would take our error for its
            # value. This runs just before, at the end of the backward pass.
            _in_backward.append(self._pending)
            torch.autograd.Variable._execution_engine.queue_callback(_raise_failure_of_backward)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._pending.join(seconds(timeout))
        return True

    def is_completed(self) -> bool:
        return self._pending.done

    def get_future(self) -> Any:
        return self._future


def start(
    device: ParallelDevice, tensors: list[Any], run: Callable[[], None], *, is_async: bool
) -> Done:
    """Ranks may differ in `is_async`, as they do under DistributedDataParallel's `join`."""
    # In a callback of joined futures, a started collective would wait behind its own caller.
    if is_async and not getattr(_executor, "is_current", False):
        return Running(device, tensors, run)
    background.run_now(device, run)
    return Done(tensors)


def _raise_failure_of_backward() -> None:
    started, _in_backward[:] = list(_in_backward), []
    if failure := background.first_failure(started):
        raise failure


def seconds(timeout: timedelta | None) -> float | None:
    """Torch writes "no timeout of its own" as zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None
