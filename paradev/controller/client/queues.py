"""An executor's switches, as a controller applies them: which lane an op takes, and when."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from paradev.config.settings import ExecutorSettings
from paradev.controller.client.lanes import Lane, Request, Workers
from paradev.controller.protocol import ALONE, NUMBERED
from paradev.core.pending import PendingOp, checked_patience, still_pending
from paradev.executor.op_queue import Executor, Queue, note_unseen, stopped_error
from paradev.process.shielding import shield
from paradev.status import StatusError

T = TypeVar("T")

_NAP_SECONDS = 1e-3


class RemoteQueue:
    """What stands for an executor on a controller's device.

    A queue is *pipelined* if its ops do not wait for a reply, and is then one lane. Otherwise each
    thread with work under way has its own. The lanes are dealt out under the session's lock.
    """

    def __init__(self, workers: Workers, switches: ExecutorSettings) -> None:
        self._workers, self._limit = workers, switches.in_flight_limit
        self.is_async = switches.is_async
        self.is_pipelined = switches.streaming or switches.is_async
        self.is_stopped = False
        self.lanes = [workers.take_lane(self._limit)]
        self.uncollected: dict[Request, None] = {}
        """The started ops, until they have been joined or are known to have gone well."""
        self._siblings: list[Queue] = [self]
        self._users = [threading.get_ident()]

    @property
    def unfinished(self) -> int:
        return sum(lane.unfinished for lane in self.lanes)

    @property
    def is_spent(self) -> bool:
        """Whether it has nothing left to wait for or to report."""
        self.forget_finished()
        stretches = [lane.stretch for lane in self.lanes]
        is_seen = all(stretch.was_raised or not stretch.failures for stretch in stretches)
        return is_seen and not self.unfinished and not self.uncollected

    def join_executor(self, executor: Executor) -> None:
        self._siblings = executor._remote_queues
        self._siblings.append(self)

    def leave_executor(self) -> None:
        """Leaves the executor, which may go on to serve other devices."""
        self._siblings.remove(self)

    def lane(self) -> Lane:
        """Gives the calling thread's lane."""
        self._workers.check_open()
        if self.is_stopped:
            raise stopped_error()
        own = threading.get_ident()
        if self.is_pipelined or self._users[0] == own:
            return self.lanes[0]
        with self._workers.session.lock:
            if own not in self._users:
                living = {thread.ident for thread in threading.enumerate()}
                idle = [i for i, lane in enumerate(self.lanes) if not lane.unfinished]
                if free := [index for index in idle if self._users[index] not in living]:
                    self._users[free[0]] = own
                else:
                    self.lanes.append(self._workers.take_lane(self._limit))
                    self._users.append(own)
            return self.lanes[self._users.index(own)]

    def forget_finished(self) -> None:
        while (oldest := next(iter(self.uncollected), None)) and not oldest.needs_collecting:
            self.uncollected.pop(oldest, None)

    def forget_calls(self) -> None:
        """Drops the errors of calls that were pending in an abort, once the user has ended that."""
        for request in list(self.uncollected):
            if request.is_call:
                self.uncollected.pop(request, None)

    def drain(self) -> None:
        for lane in list(self.lanes):
            lane.wait_for(lane.serial)

    def sync(self) -> None:
        self._workers.check_open()
        self.drain()
        for lane in list(self.lanes):
            if (stretch := lane.stretch).failures:
                lane.reopen()
                stretch.raise_failure()
        self.raise_uncollected()

    def shut_down(self) -> None:
        self.is_stopped = True
        if not self._workers.closed_because:
            self.drain()
            self.raise_uncollected()

    def raise_uncollected(self) -> None:
        started = [each for each in list(self.uncollected) if each.needs_collecting]
        self.uncollected.clear()
        errors = []
        for request in started:
            try:
                RemoteOp(request, None, self.uncollected).join()
            except StatusError as error:
                errors.append(error)
        if errors:
            note_unseen(errors)
            raise errors[0]
        for lane in list(self.lanes):
            if lane.stretch.failures and not lane.stretch.was_raised:
                lane.stretch.raise_failure()


class RemoteOp(PendingOp):
    """An op that has been started on the workers. Joining takes it out of `uncollected`."""

    def __init__(self, request: Request, result: object, uncollected: dict[Request, None]) -> None:
        self._request, self._result, self._uncollected = request, result, uncollected
        self._error: StatusError | None = None
        self._is_over = False
        self._check = request.stretch.lane.vigil(request.serial, True, True)

    @property
    def done(self) -> bool:
        lane = self._request.stretch.lane
        if self._is_over or lane.workers.is_closed:
            return True
        lane.workers.session.connection.poll()
        lagging = set(lane.lagging(self._request.serial))
        if not lagging or lagging & lane.workers.session.dead:
            return True
        try:
            if self._request.is_call:
                self._check()
        except StatusError as error:
            self._error, self._is_over = error, True
        return self._is_over

    def join(self, timeout: float | None = None) -> object:
        request, lane = self._request, self._request.stretch.lane
        timeout = checked_patience(timeout)
        if not self._is_over:
            if request.serial > lane.finished:
                lane.workers.check_open()
            limit = math.inf if timeout is None else timeout
            try:
                is_over = request.wait(limit, has_deadline=timeout is None)
            except (StatusError, KeyboardInterrupt):
                self._uncollected.pop(request, None)
                raise
            if not is_over:
                raise still_pending(f"{request.what} has not ended on every rank", timeout)
            self._uncollected.pop(request, None)
            self._error, self._is_over = request.error(), True
        self._uncollected.pop(request, None)  # `done` may have ended it.
        if self._error:
            raise self._error.with_traceback(None)
        return self._result

    def cancel(self) -> None:
        with shield:
            self._request.stretch.lane.cancel(self._request)


class Turns:
    """Lets one lane at a time use a device's collectives, or ranks could order them differently.

    The turn moves under the session's lock. The methods take functions, since Ctrl-C can leave a
    generator's `with` block holding a lock.
    """

    def __init__(self, lane: Lane) -> None:
        self._lock = lane.workers.session.lock
        self._last = lane, 0
        self.holds: set[object] = set()
        """While there are any, the turn stays where it is, even when that lane's work is over."""

    def take(
        self,
        lane: Lane,
        send: Callable[[int], T],
        *,
        needs_room: bool = False,
        may_go_alone: bool = False,
    ) -> T:
        """Waits for the lane's turn, and has `send(mode)` queue one instruction."""
        while True:
            if needs_room:
                lane.make_room()
            with self._lock:
                if needs_room and lane.unfinished >= lane.limit:
                    continue  # Another thread was faster, and nobody may wait under this lock.
                other, serial = self._last
                if other is not lane:
                    serial = min(serial, other.serial)  # Its `send` may have raised.
                if other is lane or (other.is_past(serial) and not self.holds):
                    self._last = lane, lane.serial + 1
                    return send(NUMBERED)
                if may_go_alone:
                    return send(ALONE)
            other.wait_for(serial)
            if self.holds:
                time.sleep(_NAP_SECONDS)
                shield.admit()

    def follow(self, send: Callable[[Lane], T]) -> T:
        """Queues on the lane that has the turn, and so waits for no rank, which may be lost."""
        with self._lock:
            lane = self._last[0]
            self._last = lane, lane.serial + 1
            return send(lane)
