"""The handles that the backend's calls return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paradev.executor.pending import PendingOp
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


class Running(Done):
    """A collective on the executor's thread."""

    def __init__(self, device: ParallelDevice, tensors: list[Any], run: Callable[[], None]) -> None:
        super().__init__(tensors)
        outcome = torch.futures.Future()
        # Native code takes an exception that is set on a future for its value. One that a callback
        # raises is an error to both languages.
        self._future = outcome.then(lambda done: done.value())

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
            # DistributedDataParallel waits on the future, which would turn our error into a
            # RuntimeError. This runs just before, at the end of the backward pass.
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
    # In a future's callback, a started collective would wait behind its own caller.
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
