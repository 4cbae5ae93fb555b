"""A lane on a worker: one thread that runs instructions in order."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from types import CodeType, FrameType

from paradev.collectives.ledger import Abort
from paradev.controller.connections import CONTROLLER, Connection
from paradev.controller.pickling import SentKernel
from paradev.controller.protocol import (
    ACK,
    ALONE,
    ALWAYS,
    ATTENDED,
    NUMBERED,
    REPLIES,
    Failure,
    Instruction,
    failure_of,
)
from paradev.controller.worker.handlers import Handlers, MissingValue, Store
from paradev.core.pending import CancellationToken
from paradev.diagnostics import tracing
from paradev.executor import packing
from paradev.executor.context import Context
from paradev.executor.invocation import Invocation
from paradev.executor.op_queue import Executor
from paradev.process import threads
from paradev.process.frames import is_ours
from paradev.recovery import mapping
from paradev.status import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from paradev.values.arrays import Array

Batch = tuple[int, list[Instruction], list[Array]]

_SPIN_SECONDS = 1e-3
_ACK_SECONDS = 0.01
_ALONE = (
    "another thread of the controller is using this device's collectives, so the order of the two "
    "may differ between ranks. Give each thread its own device, with device.split(0)."
)


# Where paradev calls the user's code.
_DOORS = (
    packing.invoke.__code__,
    mapping.call_function.__code__,
    Invocation._run_kernel.__code__,
    Invocation._call_kernel.__code__,
    SentKernel.__call__.__code__,
    *(each for each in tracing.timed.__code__.co_consts if isinstance(each, CodeType)),
)


class Runner:
    """Runs one lane's instructions in order on one thread, and acknowledges them.

    A failure to which no reply is due drops the instructions behind it, until the controller
    reopens the lane. Other threads fill `inbox`, and call `cancel` and `tick`. Those only set flags
    and tokens, so there is no lock.
    """

    def __init__(
        self, lane: int, context: Context, store: Store, connection: Connection, may_spin: bool
    ) -> None:
        self.context, self._handlers = context, Handlers(store, context)
        self._lane, self._connection, self._may_spin = lane, connection, may_spin
        self.inbox: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self.serial = 0
        """The serial of the instruction that is running, or 0."""
        self._thread: threading.Thread | None = None
        self._overdue: CancellationToken | None = None
        """The token of the last instruction that was seen running though cancelled."""
        self._is_interrupt_due = False
        self._cancelled: deque[range] = deque()
        self._done = self._heard_number = 0
        self._members = context.group.view.peers

    def serve(self) -> None:
        self._thread = threading.current_thread()
        # Whatever the device's own switches are, the controller does the waiting.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FailedPreconditionError):  # Another lane has closed it.
                stack.enter_context(self.context.using(Executor()))
            while batch := self._next_batch():
                self._run_batch(*batch)
                del batch  # or its arrays would live as long as the lane is idle
        self._thread = None

    def cancel(self, first: int, last: int) -> None:
        self._cancelled.append(range(first, last + 1))
        token = self._handlers.token
        if first <= self.serial <= last and not token.cancelled:
            token.cancel()
            self.context.group.calls.channel.interrupt()

    def tick(self) -> None:
        """Interrupts code that has not heeded a cancellation by the second call of this."""
        self._show_life()
        token, thread = self._handlers.token, self._thread
        if not (self.serial and token.cancelled and thread):
            return
        self._handlers.free_peers()
        if self._overdue is not token:
            self._overdue, self._is_interrupt_due = token, True
        elif self._is_interrupt_due and thread is threading.main_thread():
            signal.pthread_kill(thread.ident or 0, signal.SIGINT)  # also ends a sleep
        elif self._is_interrupt_due:
            self._is_interrupt_due = not _interrupt(thread)

    def on_interrupt(self, number: int, frame: FrameType | None) -> None:
        """Handles SIGINT, and heeds only that of `tick`. The terminal's is for the controller."""
        is_due = self._is_interrupt_due and self._overdue is self._handlers.token
        if is_due and _is_in_user_code(frame):
            self._is_interrupt_due = False
            raise KeyboardInterrupt

    def _show_life(self) -> None:
        """Tells the controller that an op gets through collectives or items, and is not stuck."""
        number = self.context.group.sequence.number + self.context.items_mapped
        if self.serial and number != self._heard_number:
            self._heard_number = number
            self._send((ACK, self._lane, 0, None, None))

    def _next_batch(self) -> Batch | None:
        """Waits for a batch. Polling first spares the next op a hand-over between threads."""
        inbox, poll = self.inbox, self._connection.poll
        if inbox.empty() and self._may_spin:
            until = time.monotonic() + _SPIN_SECONDS
            while inbox.empty() and (now := time.monotonic()) < until:
                if poll():
                    until = now + _SPIN_SECONDS
                else:
                    os.sched_yield()
        return inbox.get()

    def _run_batch(self, first: int, instructions: list[Instruction], arrays: list[Array]) -> None:
        handlers = self._handlers
        values, next_ack = handlers.values, time.monotonic() + _ACK_SECONDS
        handlers.arrays = arrays
        for serial, (name, arguments, mode, freed) in enumerate(instructions, first):
            if freed:
                for number in freed:
                    values.pop(number, None)
            if mode or name != "apply" or handlers.poison or self._cancelled:
                self._run_with_care(serial, name, arguments, mode)
            else:
                try:
                    handlers.apply(*arguments)  # type: ignore[arg-type]
                except Exception as error:
                    self._fail(serial, error, mode)
            if time.monotonic() > next_ack:
                self._acknowledge(serial, None)
                next_ack = time.monotonic() + _ACK_SECONDS
        handlers.arrays = []
        self._acknowledge(first + len(instructions) - 1, None)

    def _run_with_care(
        self, serial: int, name: str, arguments: Sequence[object], mode: int
    ) -> None:
        handlers, group = self._handlers, self.context.group
        handlers.mode, handlers.token = mode, CancellationToken()
        self.serial, number = serial, group.sequence.number
        while self._cancelled and self._cancelled[0].stop <= serial:
            self._cancelled.popleft()
        if self._cancelled and any(serial in span for span in list(self._cancelled)):
            handlers.token.cancel()
        if mode & NUMBERED:
            group.gate.hand_over()
        group.gate.bar_thread(_ALONE if mode & ALONE else None)
        if not mode & ATTENDED:
            threads.unattended.add(self)
        try:
            if not mode & ALWAYS:
                if handlers.poison:
                    raise handlers.poison.with_traceback(None)
                if handlers.token.cancelled:
                    raise CancelledError("the op was cancelled")
            reply = getattr(handlers, name)(*arguments)
            self.serial = 0
        except BaseException as error:
            self.serial = 0
            if mode & NUMBERED and not mode & ALWAYS and group.sequence.number == number:
                group.skip(name, error, "")
            self._fail(serial, error, mode)
        else:
            if mode & REPLIES:
                self._acknowledge(serial, (reply,))
        finally:
            threads.unattended.discard(self)

    def _fail(self, serial: int, error: BaseException, mode: int) -> None:
        handlers = self._handlers
        handlers.attached = []
        if error is handlers.poison:
            if mode & REPLIES:
                self._acknowledge(serial, None)
            return
        if isinstance(error, MissingValue):
            error = InvalidArgumentError("an input is the output of an op that failed")
        if not mode & REPLIES:
            handlers.poison = error
        stoppage = self.context.group.ledger.pair_stoppage()
        is_lasting = bool(stoppage) and not (isinstance(stoppage, Abort) and stoppage.is_weak)
        self._acknowledge(serial, failure_of(error, is_lasting))

    def _acknowledge(self, serial: int, outcome: tuple[object] | Failure | None) -> None:
        if serial > self._done:
            self._done, members = serial, self.context.group.view.peers
            news, self._members = None if members == self._members else members, members
            attached, self._handlers.attached = self._handlers.attached, []
            self._send((ACK, self._lane, serial, outcome, news), attached)

    def _send(self, message: tuple[object, ...], arrays: Sequence[Array] = ()) -> None:
        self._connection.send(CONTROLLER, pickle.dumps(message, 5), arrays)


def _is_in_user_code(frame: FrameType | None) -> bool:
    """Tells whether an exception here would leave the user's code, and nothing of ours."""
    while frame and not is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_code in _DOORS


def _interrupt(thread: threading.Thread) -> bool:
    """Raises KeyboardInterrupt in a thread's user code. False if it is elsewhere just now."""
    ident, set_exception = thread.ident or 0, ctypes.pythonapi.PyThreadState_SetAsyncExc
    if not _is_in_user_code(sys._current_frames().get(ident)):
        return False
    set_exception(ctypes.c_ulong(ident), ctypes.py_object(KeyboardInterrupt))
    if not _is_in_user_code(sys._current_frames().get(ident)):  # It got to run in between.
        set_exception(ctypes.c_ulong(ident), None)
    return True
