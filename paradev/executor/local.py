"""The eager executor, as users see it."""

from __future__ import annotations

import weakref
from typing import Protocol

from paradev.config.settings import ExecutorSettings
from paradev.executor.op_queue import OpQueue
from paradev.status import InvalidArgumentError


class Queue(Protocol):
    @property
    def unfinished(self) -> int: ...
    def sync(self) -> None: ...
    def shut_down(self) -> None: ...


class Executor:
    """Runs a rank's ops in order.

    `is_async` gives every op to the executor's thread. Otherwise only started ops go there.
    `streaming` lets an op end without waiting for the other ranks. `in_flight_limit` bounds the
    unfinished ops; 0 is no bound.
    """

    def __init__(
        self, *, streaming: bool = True, is_async: bool = False, in_flight_limit: int = 0
    ) -> None:
        self._queue = OpQueue(ExecutorSettings(streaming, is_async, in_flight_limit))
        self._remote_queues: list[Queue] = []
        """One for each controller's device on which it has been used."""
        weakref.finalize(self, self._queue.abandon).atexit = False

    @property
    def streaming(self) -> bool:
        return self._queue.streaming

    @property
    def is_async(self) -> bool:
        return self._queue.is_async

    @property
    def in_flight(self) -> int:
        """The number of unfinished ops."""
        return self._queue.unfinished + sum(queue.unfinished for queue in self._remote_queues)

    def sync(self) -> None:
        """Waits for every op, and raises a failure that is blocking the queue or was never seen."""
        self._queue.sync()
        for queue in self._remote_queues:
            queue.sync()

    def shutdown(self) -> None:
        """Lets the queue run out, and raises a failure that nobody has seen."""
        self._queue.shut_down()
        for queue in self._remote_queues:
            queue.shut_down()


def queue_of(executor: object) -> OpQueue:
    if not isinstance(executor, Executor):
        raise InvalidArgumentError(f"expected a paradev.Executor, not {executor!r}")
    return executor._queue
