"""An executor's switches, as a controller applies them: which lane an op takes, and who waits."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from paradev.config.settings import ExecutorSettings
from paradev.controller.client.lanes import Lane, Request
from paradev.controller.client.requests import RemoteOp, needs_no_collecting
from paradev.executor.local import Executor, Queue
from paradev.status import FailedPreconditionError, StatusError

if TYPE_CHECKING:
    from paradev.controller.client.context import ControllerContext


class RemoteQueue:
    """A pipelined queue is one lane. Otherwise each thread with work under way has its own."""

    def __init__(self, context: ControllerContext, switches: ExecutorSettings) -> None:
        self._context, self._limit = context, switches.in_flight_limit
        self.is_async = switches.is_async
        self.is_pipelined = switches.streaming or switches.is_async
        self.is_stopped = False
        self.lanes = [context.take_lane(self._limit)]
        self.uncollected: dict[Request, None] = {}
        """Of started ops, until they have been joined or are known to have gone well."""
        self._siblings: list[Queue] = [self]
        self._users = [threading.get_ident()]

    @property
    def unfinished(self) -> int:
        return sum(lane.unfinished for lane in self.lanes)

    @property
    def is_spent(self) -> bool:
        """Whether it has nothing left to wait for or to report."""
        self.forget_finished()
        streams = [lane.stream for lane in self.lanes]
        is_seen = all(stream.was_raised or not stream.failures for stream in streams)
        return is_seen and not self.unfinished and not self.uncollected

    def join_executor(self, executor: Executor) -> None:
        self._siblings = executor._remote_queues
        self._siblings.append(self)

    def leave_executor(self) -> None:
        """The executor may go on to serve other devices."""
        self._siblings.remove(self)

    def lane(self) -> Lane:
        """For the calling thread."""
        self._context.check_open()
        if self.is_stopped:
            raise FailedPreconditionError("the executor has been shut down")
        own = threading.get_ident()
        if self.is_pipelined or self._users[0] == own:
            return self.lanes[0]
        with self._context.session.lock:
            if own not in self._users:
                living = {thread.ident for thread in threading.enumerate()}
                idle = [i for i, lane in enumerate(self.lanes) if not lane.unfinished]
                if free := [index for index in idle if self._users[index] not in living]:
                    self._users[free[0]] = own
                else:
                    self.lanes.append(self._context.take_lane(self._limit))
                    self._users.append(own)
            return self.lanes[self._users.index(own)]

    def forget_finished(self) -> None:
        while (oldest := next(iter(self.uncollected), None)) and needs_no_collecting(oldest):
            self.uncollected.pop(oldest, None)

    def drain(self) -> None:
        for lane in list(self.lanes):
            lane.wait_for(lane.serial)

    def sync(self) -> None:
        self._context.check_open()
        self.drain()
        for lane in list(self.lanes):
            if (stream := lane.stream).failures:
                lane.reopen()
                stream.raise_failure()
        self.raise_uncollected()

    def shut_down(self) -> None:
        self.is_stopped = True
        if not self._context.closed_because:
            self.drain()
            self.raise_uncollected()

    def raise_uncollected(self) -> None:
        started = [each for each in list(self.uncollected) if not needs_no_collecting(each)]
        self.uncollected.clear()
        errors = []
        for request in started:
            try:
                RemoteOp(request, None, self.uncollected).join()
            except StatusError as error:
                errors.append(error)
        if errors:
            for other in errors[1:11]:
                errors[0].add_note(f"Another op failed unseen: {other!r:.300}")
            raise errors[0]
        for lane in list(self.lanes):
            if lane.stream.failures and not lane.stream.was_raised:
                lane.stream.raise_failure()
