"""A lane on a worker: one thread that runs instructions in order."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from paradev.collectives.failures.ledger import Abort
from paradev.controller.links import CONTROLLER
from paradev.controller.protocol import (
    ACK,
    ALONE,
    ALWAYS,
    NUMBERED,
    REPLIES,
    Failure,
    Instruction,
    failure_of,
)
from paradev.controller.worker.handlers import deeds
from paradev.core.pending import CancellationToken
from paradev.executor.context import Context
from paradev.executor.local import Executor
from paradev.process.shielding import Lock
from paradev.status import (
    CancelledError,
    Code,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
)
from paradev.values.arrays import Array

if TYPE_CHECKING:
    from paradev.controller.worker.server import Worker

Batch = tuple[int, list[Instruction], list[Array]]

_SPIN_SECONDS = 1e-3
_ACK_SECONDS = 0.01
_ALONE = (
    "another thread of the controller is using this device's collectives, so the order of the two "
    "may differ between ranks. Give each thread its own device, with device.split(0)."
)


class Runner:
    def __init__(self, worker: Worker, lane: int, context: Context) -> None:
        self.worker, self.values, self.context, self._lane = worker, worker.values, context, lane
        self.inbox: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self.poison: BaseException | None = None
        self.serial = 0
        """Of the instruction that is running, or 0."""
        self.mode, self.token = 0, CancellationToken()
        self.arrays: list[Array] = []
        """Those that came with the batch."""
        self.attached: list[Array] = []
        """Those that go with the reply."""
        self.scopes: list[contextlib.ExitStack] = []
        self.overdue: CancellationToken | None = None
        """That of the last instruction which was seen running though cancelled."""
        self.is_interrupt_due = False
        self._cancelled: deque[range] = deque()
        self._done = self._heard_number = 0
        self._is_inside_run = False
        self._run_lock = Lock()  # taken before the hub's
        self._members = context.group.peers

    def serve(self) -> None:
        self.thread = threading.current_thread()
        # Whatever the device's own switches are, the controller does the waiting.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FailedPreconditionError):  # Another lane has closed it.
                stack.enter_context(self.context.using(Executor()))
            while batch := self._next_batch():
                self._run_batch(*batch)
                del batch  # or its arrays would live as long as the lane is idle
        self.thread = None

    def cancel(self, first: int, last: int) -> None:
        self._cancelled.append(range(first, last + 1))
        token = self.token
        if first <= self.serial <= last and not token.cancelled:
            token.cancel()
            self.context.group.channel.interrupt()

    def free_peers(self) -> None:
        """The user's function may wait in any collective or receive, and so may its peers'."""
        with self._run_lock:
            if self._is_inside_run and self.mode & NUMBERED and self.token.cancelled:
                self._abort("was cancelled")

    @contextlib.contextmanager
    def inside_run(self) -> Iterator[None]:
        self._is_inside_run = True
        try:
            yield
        except BaseException:
            if self.mode & NUMBERED:
                self._abort("failed")
            raise
        finally:
            with self._run_lock:
                self._is_inside_run = False

    def beat(self) -> None:
        """A long op that gets through collectives is not stuck."""
        number = self.context.group.sequence.number
        if self.serial and number != self._heard_number:
            self._heard_number = number
            self._send((ACK, self._lane, 0, None, None))

    def _abort(self, what: str) -> None:
        group = self.context.group
        status = Status(Code.CANCELLED, f"the function {what} on rank {group.rank}")
        group.failures.abort(status, [group.rank], is_weak=True)

    def _next_batch(self) -> Batch | None:
        """Polling for a while spares the next op a hand-over between threads."""
        inbox, poll = self.inbox, self.worker.poll
        if inbox.empty() and self.worker.may_spin:
            until = time.monotonic() + _SPIN_SECONDS
            while inbox.empty() and (now := time.monotonic()) < until:
                if poll():
                    until = now + _SPIN_SECONDS
                else:
                    os.sched_yield()
        return inbox.get()

    def _run_batch(self, first: int, instructions: list[Instruction], arrays: list[Array]) -> None:
        values, next_ack = self.values, time.monotonic() + _ACK_SECONDS
        self.arrays = arrays
        for serial, (deed, arguments, mode, freed) in enumerate(instructions, first):
            if freed:
                for number in freed:
                    values.pop(number, None)
            if mode or deed != "apply" or self.poison or self._cancelled:
                self._run_with_care(serial, deed, arguments, mode)
            else:
                try:
                    deeds[deed](self, *arguments)
                except Exception as error:
                    self._fail(serial, error, mode)
            if time.monotonic() > next_ack:
                self._acknowledge(serial, None)
                next_ack = time.monotonic() + _ACK_SECONDS
        self.arrays = []
        self._acknowledge(first + len(instructions) - 1, None)

    def _run_with_care(self, serial: int, deed: str, arguments: Any, mode: int) -> None:
        group, thread = self.context.group, self.context.thread
        self.mode, self.token = mode, CancellationToken()
        self.serial, number = serial, group.sequence.number
        while self._cancelled and self._cancelled[0].stop <= serial:
            self._cancelled.popleft()
        if self._cancelled and any(serial in span for span in list(self._cancelled)):
            self.token.cancel()
        if mode & NUMBERED:
            group.hand_over()
        thread.barred_because = _ALONE if mode & ALONE else None
        if mode & ALONE:
            group.stop_express()
        try:
            if not mode & ALWAYS:
                if self.poison:
                    raise self.poison.with_traceback(None)
                if self.token.cancelled:
                    raise CancelledError("the op was cancelled")
            reply = deeds[deed](self, *arguments)
            self.serial = 0
        except BaseException as error:
            self.serial = 0
            if mode & NUMBERED and not mode & ALWAYS and group.sequence.number == number:
                group.skip(deed, error, "")
            self._fail(serial, error, mode)
        else:
            if mode & REPLIES:
                self._acknowledge(serial, (reply,))

    def _fail(self, serial: int, error: BaseException, mode: int) -> None:
        self.attached = []
        if error is self.poison:
            if mode & REPLIES:
                self._acknowledge(serial, None)
            return
        if isinstance(error, MissingValue):
            error = InvalidArgumentError("an input is the output of an op that failed")
        if not mode & REPLIES:
            self.poison = error
        stoppage = self.context.group.ledger.pair_stoppage()
        is_lasting = bool(stoppage) and not (isinstance(stoppage, Abort) and stoppage.is_weak)
        self._acknowledge(serial, failure_of(error, is_lasting))

    def _acknowledge(self, serial: int, outcome: tuple[Any] | Failure | None) -> None:
        if serial > self._done:
            self._done, members = serial, self.context.group.peers
            news, self._members = None if members == self._members else members, members
            attached, self.attached = self.attached, []
            self._send((ACK, self._lane, serial, outcome, news), attached)

    def _send(self, message: tuple[Any, ...], arrays: Any = ()) -> None:
        self.worker.link.send(CONTROLLER, pickle.dumps(message, 5), arrays)


class MissingValue(LookupError):
    pass


class Values(dict[int, Any]):
    """This rank's components, by the tensors' numbers."""

    def __missing__(self, number: int) -> Any:
        raise MissingValue(number)
