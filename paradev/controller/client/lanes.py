"""A lane on the controller: instructions that are numbered, batched, sent and acknowledged.

Ctrl-C may strike anywhere in `enqueue`, where one append is the only change that counts. Whatever
takes several steps happens under the shield, as under the lock.
"""

from __future__ import annotations

import logging
import math
import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paradev.collectives.call import Watch
from paradev.controller import protocol
from paradev.controller.client import errors
from paradev.controller.client.session import Session
from paradev.controller.protocol import ALWAYS, REPLIES, Failure, Instruction
from paradev.core.pending import CancellationToken
from paradev.process import clock
from paradev.process.frames import call_site
from paradev.process.shielding import shield
from paradev.status import (
    Code,
    DeadlineExceededError,
    FailedPreconditionError,
    StatusError,
    name_ranks,
)
from paradev.values.arrays import Array

_BATCH = 256
# Without an in-flight limit, these still bound the memory that queued ops hold.
_WINDOW = 8192
_WINDOW_BYTES = 256 << 20
# Workers name the cause of a stall better, so their own deadline comes first.
_DEFERRING_SECONDS = 1.5
# How long a failure waits for word from ranks that were cancelled because of it.
_STRAGGLER_SECONDS = 2.0
_SYNC = "It also failed the ops queued behind it, and will until device.sync() has raised it."


class Workers:
    """The ranks of one device as its controller sees them, and the lanes that lead to them."""

    def __init__(
        self, session: Session, number: int, members: list[int], timeout: Callable[[], float]
    ) -> None:
        self.session, self.number = session, number
        self.members = members
        """In rank order. A receiver replaces the list when the device shrinks."""
        self.timeout = timeout
        """Gives the calling thread's deadline."""
        self.closed_because: str | None = None
        self.lanes: list[Lane] = []
        self.spare_lanes: list[Lane] = []
        """Those that executors have given back. Both lists change under the session's lock."""

    @property
    def is_closed(self) -> bool:
        return bool(self.closed_because or self.session.closed_because)

    def check_open(self) -> None:
        if reason := self.closed_because or self.session.closed_because:
            raise FailedPreconditionError(reason)

    def take_lane(self, limit: int) -> Lane:
        with self.session.lock:
            if not self.spare_lanes:
                self.lanes.append(Lane(self, limit))
                return self.lanes[-1]
            lane = self.spare_lanes.pop()
            lane.recycle(limit)
            return lane

    def lose_members(self, survivors: list[int]) -> None:
        self.members = survivors
        for lane in list(self.lanes):
            lane.count_finished()

    def drain(self) -> None:
        self.check_open()
        for lane in list(self.lanes):
            lane.wait_for(lane.serial)

    def died(self, dead: set[int], what: str, site: str) -> StatusError:
        return self.with_flight_record(errors.died(self.members, dead, what, site))

    def with_flight_record(self, error: StatusError) -> StatusError:
        """Adds where the workers are to an error that none of them has reported."""
        error.add_note(self.session.onlooker.record(self.members, error.ranks))
        return error


class Stretch:
    """A lane's instructions from one reported failure to the next."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.first = lane, lane.serial + 1
        self.failed_at: float = math.inf
        self.failures: dict[int, Failure] = {}
        self.origin = ("the op", "")
        self._members: list[int] = []
        self.was_raised = False

    def settle(self, serial: int) -> None:
        """Waits for an instruction, and raises the failure that it met or was dropped behind."""
        if serial > self.lane.finished:
            self.lane.wait_for(serial)
        if serial >= self.failed_at:
            self.raise_failure()

    def raise_failure(self) -> None:
        """Raises a new error each time: one that was kept would keep its frames' tensors alive."""
        self._members = self._members or self.lane.workers.members
        self.was_raised = True
        raise errors.merged(self.failures, self._members, *self.origin, _SYNC)


class Request:
    """An instruction to which every worker replies."""

    def __init__(self, stretch: Stretch, what: str, token: CancellationToken | None) -> None:
        self.stretch, self.what, self.site, self.token = stretch, what, call_site(), token
        self.serial = self.mode = 0
        self.replies: dict[int, Any] = {}
        self.arrays: dict[int, list[Array]] = {}
        self.failures: dict[int, Failure] = {}
        self.is_cancelled = False
        self.is_call = False
        """Whether it is for a call with `wait=False`, whose deadline runs even without a join."""

    @property
    def needs_collecting(self) -> bool:
        """Whether it is unfinished, or has a failure that the user did not ask for."""
        is_wanted = not self.is_cancelled or any(
            failure.status.code is not Code.CANCELLED for failure in list(self.failures.values())
        )
        return self.serial > self.stretch.lane.finished or bool(self.failures and is_wanted)

    def wait(self, timeout: float = math.inf, **options: bool) -> bool:
        """Waits for the replies, and gives False if the timeout came first."""
        lane, deadline, has_failed = self.stretch.lane, clock.Deadline(timeout, clock.awake), False

        def is_enough() -> bool:
            nonlocal deadline, has_failed
            if self.failures and not has_failed:
                has_failed = True
                deadline = clock.Deadline(min(deadline.left, _STRAGGLER_SECONDS), clock.awake)
            return deadline.seconds < math.inf and deadline.has_passed

        lane.wait_for(self.serial, is_enough, **options)
        return has_failed or not deadline.has_passed or self.serial <= lane.finished

    def error(self) -> StatusError | None:
        """Gives its error, once it has been waited for. A failure ahead of it is raised."""
        stretch, workers = self.stretch, self.stretch.lane.workers
        if self.serial > stretch.failed_at and not self.mode & ALWAYS:
            stretch.raise_failure()
        answered = self.replies.keys() | self.failures.keys()
        lost = workers.session.dead.intersection(workers.members) - answered
        failures = self.failures.copy()  # A straggler's may be arriving.
        codes = {failure.status.code for failure in failures.values()}
        if lost and codes <= {Code.CANCELLED}:
            return workers.died(lost, self.what, self.site)
        if codes:
            return errors.merged(failures, workers.members, self.what, self.site)
        return None

    def results(self, **options: bool) -> list[Any]:
        """Waits for the replies and gives them in rank order, or raises the error."""
        self.wait(**options)
        members = self.stretch.lane.workers.members
        if not self.replies.keys() >= set(members) and (error := self.error()):
            raise error
        return [self.replies[member] for member in members]


class Lane:
    """An ordered series of instructions, which one thread of each worker runs.

    Instructions get serials from 1, and gather in a batch until somebody waits, the batch is full
    or the session's thread sends it. `finished <= _sent <= serial` always holds. At most `limit`
    are unfinished, not counting those that are marked `ALWAYS`.

    Any thread may queue, under the session's lock, and nobody waits under that. `acknowledge` runs
    on whichever thread polls the connection, under the connection's lock alone.
    """

    def __init__(self, workers: Workers, limit: int) -> None:
        self.workers, self._session = workers, workers.session
        self.number = next(self._session.lane_numbers)
        self.limit = limit or _WINDOW
        self.finished = 0
        """The last serial that is over on every member."""
        self._freed: list[int] = []
        self.free = self._freed.append
        """Takes a tensor's number. It runs no bytecode, so a finaliser may be made of it."""
        self.patience = 0.0
        """The longest timeout that an unfinished collective was given."""
        self._sent = self._heavy_bytes = 0
        self._batch: list[Instruction] = []
        self._acknowledged: dict[int, int] = dict.fromkeys(workers.members, 0)
        self._heard = 0
        self._requests: dict[int, Request] = {}
        self._origins: deque[tuple[int, str, str, object]] = deque()
        self.stretch = Stretch(self)
        self._stretches = deque([self.stretch])
        self._session.lanes[self.number] = self

    @property
    def serial(self) -> int:
        """The serial of the last instruction."""
        return self._sent + len(self._batch)

    @property
    def unfinished(self) -> int:
        return self.serial - self.finished

    def make_room(self) -> None:
        while self._sent + len(self._batch) - self.finished >= self.limit:
            self.wait_for(self.serial - self.limit * 7 // 8)

    def is_past(self, serial: int) -> bool:
        """Tells whether an instruction is over on every member that lives."""
        return serial <= self.finished or self._session.dead.issuperset(self.lagging(serial))

    def recycle(self, limit: int) -> None:
        self.limit = limit or _WINDOW
        self.reopen()

    def enqueue(
        self,
        what: str,
        handler: str,
        arguments: tuple[object, ...],
        mode: int = 0,
        kept: object = None,
    ) -> int:
        """Batches an instruction, and gives its serial. `kept` stays alive until it is over."""
        if not mode & ALWAYS:
            self.make_room()
        site = call_site()
        with self._session.lock:
            batch, freed = self._batch, self._freed[:] if self._freed else None
            serial = self._sent + len(batch) + 1
            self._origins.append((serial, what, site, kept))
            batch.append((handler, arguments, mode, freed))
            if freed:  # Freeing twice does no harm.
                del self._freed[: len(freed)]
        if len(batch) >= _BATCH:
            with shield:
                self.flush()
        elif len(batch) == 1 and not mode & REPLIES:
            self._session.wake.put(None)
        return serial

    def request(
        self,
        what: str,
        handler: str,
        arguments: tuple[object, ...],
        mode: int = 0,
        kept: object = None,
        token: CancellationToken | None = None,
        arrays: Mapping[int, Sequence[Array]] | None = None,
    ) -> Request:
        """Sends an instruction at once, and asks every worker to reply."""
        if not mode & ALWAYS:
            self._session.note_resumption()
            self.make_room()
        with self._session.lock:
            if arrays:
                self.flush()
            request = Request(self.stretch, what, token)
            request.serial, request.mode = self.serial + 1, mode
            self._requests[request.serial] = request
            self._append(what, request.site, (handler, arguments, mode | REPLIES, None), kept)
            if token and token.cancelled:  # The cancellation must not arrive second.
                self.cancel(request)
            self.flush(arrays)
        return request

    def upload(self, what: str, outputs: list[int], arrays: Mapping[int, Sequence[Array]]) -> int:
        """Sends arrays, and returns when they are on their way, so the user may change them."""
        if self._heavy_bytes > _WINDOW_BYTES or self.unfinished >= self.limit:
            self.wait_for(self.serial)
            self._heavy_bytes = 0
        self._heavy_bytes += max(sum(a.nbytes for a in part) for part in arrays.values())
        with self._session.lock:
            self.flush()
            self._append(what, call_site(), ("receive", (outputs, None), 0, None), None)
            self.flush(arrays)
            serial = self.serial
        self.wait_for(serial, lambda: not self._session.connection.is_busy)
        return serial

    def flush(self, arrays: Mapping[int, Sequence[Array]] | None = None) -> None:
        session = self._session
        with session.lock:
            if self._batch:
                message = protocol.BATCH, self.number, self.workers.number, self._sent + 1
                data = pickle.dumps((*message, self._batch), 5)
                self._sent, self._batch = self._sent + len(self._batch), []
                for member in self.workers.members:
                    session.connection.send(member, data, arrays[member] if arrays else ())
            while self._origins and self._origins[0][0] <= self.finished:
                self._origins.popleft()

    def tend(self) -> None:
        """Sends what is due: the batch, the tensors to free, and cancellations."""
        self.flush()
        if freed := self._take_freed():  # Serial 0 is not acknowledged, and takes no op's room.
            message = protocol.BATCH, self.number, self.workers.number, 0
            self._session.tell(self.workers.members, *message, [("nothing", (), ALWAYS, freed)])
        for request in list(self._requests.values()):
            if request.failures or (request.token and request.token.cancelled):
                self.cancel(request)

    def cancel(self, request: Request) -> None:
        if not request.is_cancelled and request.serial > self.finished:
            request.is_cancelled = True
            self._cancel(request.serial, request.serial)

    def abandon(self) -> None:
        """Cancels all that is queued. Later ops do not share its fate."""
        with self._session.lock:
            if self.unfinished:
                for request in list(self._requests.values()):
                    request.is_cancelled = True
                self._cancel(self.finished + 1, self.serial)
                self.reopen()
                self.flush()

    def close(self) -> None:
        self._session.lanes.pop(self.number, None)
        self._origins.clear()

    def reopen(self) -> None:
        """Lets later instructions run again, behind a failure."""
        with self._session.lock:
            self._append("sync", "", ("reopen", (), ALWAYS, None), None)
            self.stretch = Stretch(self)
            self._stretches.append(self.stretch)

    def wait_for(
        self,
        serial: int,
        is_enough: Callable[[], object] | None = None,
        *,
        outlasts_deaths: bool = False,
        has_deadline: bool = True,
    ) -> None:
        """Waits until an instruction is over.

        It raises for a death, or for a silence as long as the deadline. Ctrl-C cancels the work.
        """
        if serial <= self.finished:
            return

        def ready() -> object:
            if serial <= self.finished or (is_enough and is_enough()):
                return True
            return outlasts_deaths and self.is_past(serial)

        try:
            with shield:
                self.flush()
                self._session.wait(ready, self.vigil(serial, outlasts_deaths, has_deadline))
        except KeyboardInterrupt:
            self.abandon()
            raise

    def vigil(self, serial: int, outlasts_deaths: bool, has_deadline: bool) -> Callable[[], None]:
        """Gives the check that ends a wait for an instruction. Its first call starts the clock."""
        workers, dead = self.workers, self._session.dead
        heard, watch = self._heard, None

        def check() -> None:
            nonlocal heard, watch
            workers.check_open()
            if not outlasts_deaths and dead.intersection(self.lagging(serial)):
                self.stretch.was_raised = True  # Survivors may have failed of it too.
                raise workers.died(dead, *self._origin(serial))
            if not watch or heard != self._heard:
                heard, watch = self._heard, Watch("", max(workers.timeout(), self.patience))
            if has_deadline:
                self._check_deadline(serial, watch)

        return check

    def lagging(self, serial: int) -> list[int]:
        return [member for member in self.workers.members if self._acknowledged[member] < serial]

    def acknowledge(
        self,
        member: int,
        serial: int,
        outcome: tuple[object] | Failure | None,
        members: list[int] | None,
        arrays: list[Array],
    ) -> None:
        """Takes in how far a member is. A serial of 0 is only a sign of life."""
        self._heard += 1
        if outcome is not None:
            if request := self._requests.get(serial):
                if isinstance(outcome, Failure):
                    request.failures[member] = outcome
                else:
                    request.replies[member], request.arrays[member] = outcome[0], arrays
            elif isinstance(outcome, Failure):
                self._note_failure(member, serial, outcome)
        if serial:
            self._acknowledged[member] = serial
        if members and len(members) < len(self.workers.members):
            self.workers.lose_members(members)
        self.count_finished()

    def count_finished(self) -> None:
        self.finished = min(map(self._acknowledged.__getitem__, self.workers.members))
        if self._requests:
            for serial in [serial for serial in list(self._requests) if serial <= self.finished]:
                del self._requests[serial]
        while len(self._stretches) > 1 and self._stretches[1].first <= self.finished + 1:
            self._stretches.popleft()
        if self.finished == self._sent:
            self.patience = self.patience if self._batch else 0.0

    def _append(self, what: str, site: str, instruction: Instruction, kept: object) -> None:
        self._origins.append((self.serial + 1, what, site, kept))
        self._batch.append((*instruction[:3], self._take_freed()))

    def _take_freed(self) -> list[int] | None:
        freed = self._freed[:]
        del self._freed[: len(freed)]
        return freed or None

    def _cancel(self, first: int, last: int) -> None:
        message = protocol.CANCEL, self.number, self.workers.number, first, last
        self._session.tell(self.workers.members, *message)

    def _note_failure(self, member: int, serial: int, failure: Failure) -> None:
        stretch = [stretch for stretch in list(self._stretches) if stretch.first <= serial][-1]
        if serial < stretch.failed_at:
            stretch.failures, stretch.origin = {}, self._origin(serial)
            stretch.failed_at = serial
        if serial == stretch.failed_at:
            stretch.failures[member] = failure

    def _origin(self, serial: int) -> tuple[str, str]:
        found = [origin[1:3] for origin in self._origins.copy() if origin[0] == serial]
        return found[-1] if found else ("the op", call_site())

    def _check_deadline(self, serial: int, watch: Watch) -> None:
        is_over = watch.waited > watch.seconds + _DEFERRING_SECONDS
        if is_over or watch.is_warning_due():
            members, stuck_at = self.workers.members, self.finished + 1
            ranks = [members.index(member) for member in self.lagging(stuck_at)]
            what, site = self._origin(stuck_at)
            if is_over:
                error = DeadlineExceededError(
                    f"{what}, at {site}, made no progress on {name_ranks(ranks)} for "
                    f"{watch.seconds:g} s, and has been cancelled",
                    ranks,
                )
                self.workers.with_flight_record(error)
                self.abandon()
                raise error
            logging.getLogger("paradev").warning(
                "paradev: %s, at %s, has waited %.3g s for %s\n%s",
                *(what, site, watch.waited, name_ranks(ranks)),
                self._session.onlooker.record(members, ranks),
            )
