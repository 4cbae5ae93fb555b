"""A rank that serves a controller."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from paradev.config.layout import TaskId
from paradev.config.settings import DeviceOptions, ExecutorSettings
from paradev.controller import protocol
from paradev.controller.links import Link
from paradev.controller.worker import interrupting
from paradev.controller.worker.runner import Runner, Values
from paradev.executor.context import Context
from paradev.ops import registry
from paradev.ops.registry import Op
from paradev.parallel_device import ParallelDevice
from paradev.process import clock, launch
from paradev.status import InvalidArgumentError, NotFoundError
from paradev.values.arrays import Array

_TICK_SECONDS = 0.05
_STOPPING_SECONDS = 2.0


class _Ops(dict[Any, Op]):
    """Built-in ops by name, and others by the number that the controller gave them."""

    def __init__(self) -> None:
        self.definitions: dict[int, tuple[str | None, bytes | str]] = {}

    def __missing__(self, key: Any) -> Op:
        self[key] = op = registry.find(key) if isinstance(key, str) else self._load(key)
        return op

    def _load(self, number: int) -> Op:
        name, data = self.definitions[number]
        with contextlib.suppress(NotFoundError):
            if name:
                return registry.find(name)
        if isinstance(data, str):
            raise InvalidArgumentError(data)
        op: Op = pickle.loads(data)
        return op


class Worker:
    def __init__(self, device: ParallelDevice, link: Link, *, may_spin: bool) -> None:
        """Give the link `receive`. A worker that shares the controller's process must not spin."""
        self.link, self.may_spin = link, may_spin
        self.member = device._group.hub.own
        self.values, self.ops = Values(), _Ops()
        self.is_orphaned = False
        self._contexts: dict[int, Context] = {}
        self.adopt(0, device)
        self._runners = {0: Runner(self, 0, self._contexts[0])}
        self._started, self._stopped = threading.Event(), threading.Event()
        self._heard = time.monotonic()

    def serve(self) -> None:
        """Runs the first lane on this thread, until the controller says stop or is gone."""
        launch.tell_supervisor("resilient", on=True)
        listener = vital_thread("paradev-worker", self._listen)
        with self._taking_interrupts():
            listener.start()
            self._started.set()
            try:
                self._runners[0].serve()
                self._stopped.wait()
            finally:
                self.stop()
                listener.join()
        self.values.clear()
        launch.tell_supervisor("resilient", on=False)

    def adopt(self, number: int, device: ParallelDevice) -> list[int]:
        """Gives the device's members."""
        self._contexts[number] = device._context
        # A controller cannot skip a call on one rank, so there is nothing to find by counting.
        device._context.counts_failures = False
        return device._group.peers

    def close_device(self, context: Context) -> None:
        try:
            context.end(None)
        finally:
            for number, found in list(self._contexts.items()):
                if found.group.closed_because:
                    self._contexts.pop(number, None)
            for number, value in list(self.values.items()):
                if getattr(value, "_context", None) is context:
                    self.values.pop(number, None)
            for lane, runner in list(self._runners.items()):
                if lane and runner.context.group.closed_because:
                    self._runners.pop(lane, None)
                    runner.inbox.put(None)

    def poll(self) -> bool:
        return self.link.poll()

    def receive(self, sender: int, data: bytes | None, arrays: list[Array]) -> None:
        self._heard = time.monotonic()
        if data is None:
            self.is_orphaned = True
            return self.stop()
        match pickle.loads(data):
            case protocol.BATCH, lane, device, first, instructions:
                if runner := self._runners.get(lane) or self._open_lane(lane, device):
                    runner.inbox.put((first, instructions, arrays))
            case protocol.CANCEL, lane, device, first, last:
                if runner := self._runners.get(lane) or self._open_lane(lane, device):
                    runner.cancel(first, last)
            case protocol.ABORT, device, status if context := self._contexts.get(device):
                context.group.failures.abort(status, [])
            case protocol.DEFINE, number, name, definition:
                self.ops.definitions[number] = name, definition
            case protocol.FORGET, number:
                self.ops.pop(number, None)
                self.ops.definitions.pop(number, None)
            case (protocol.STOP,):
                self.stop()

    def stop(self) -> None:
        self._stopped.set()
        for runner in list(self._runners.values()):
            runner.cancel(1, 2**62)
            runner.inbox.put(None)

    def _open_lane(self, lane: int, device: int) -> Runner | None:
        if not (context := self._contexts.get(device)):
            return None
        runner = self._runners[lane] = Runner(self, lane, context)

        def serve() -> None:
            self._started.wait()  # The controller may have finished opening before this rank.
            runner.serve()

        vital_thread("paradev-lane", serve).start()
        return runner

    def _listen(self) -> None:
        """Receives while the lanes are busy or asleep."""
        next_tick = time.monotonic()
        while not self._stopped.is_set():
            if self.link.poll():
                continue
            now = time.monotonic()
            if now > next_tick:
                self._tick()
                next_tick = now + _TICK_SECONDS
            if not self.may_spin:
                self._stopped.wait(_TICK_SECONDS)
            elif now - self._heard < 1e-3 and not self.link.is_busy:
                time.sleep(1e-3)  # A lane is likely to be polling.
            else:
                self.link.nap(min((now - self._heard) / 8, _TICK_SECONDS))
        give_up = clock.awake() + _STOPPING_SECONDS
        while any(runner.serial for runner in list(self._runners.values())):
            if clock.awake() > give_up:
                if self.is_orphaned:
                    os._exit(1)
                if not self._runners[0].serial:
                    return
            self._tick()
            time.sleep(_TICK_SECONDS / 5)

    def _tick(self) -> None:
        """Code that has not heeded a cancellation by the second tick is interrupted."""
        for runner in list(self._runners.values()):
            runner.beat()
            token, thread = runner.token, runner.thread
            if not (runner.serial and token.cancelled and thread):
                continue
            runner.free_peers()
            if runner.overdue is not token:
                runner.overdue, runner.is_interrupt_due = token, True
            elif runner.is_interrupt_due and thread is threading.main_thread():
                signal.pthread_kill(thread.ident or 0, signal.SIGINT)  # also ends a sleep
            elif runner.is_interrupt_due:
                runner.is_interrupt_due = not interrupting.interrupt(thread)

    @contextlib.contextmanager
    def _taking_interrupts(self) -> Iterator[None]:
        """Ctrl-C from the terminal is for the controller, which decides what to cancel."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        runner = self._runners[0]

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            is_due = runner.is_interrupt_due and runner.overdue is runner.token
            if is_due and interrupting.is_in_user_code(frame):
                runner.is_interrupt_due = False
                raise KeyboardInterrupt

        previous = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def vital_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """If it fails, the rank dies, which peers learn at once. Silence would hold them up."""

    def run() -> None:
        try:
            work()
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(1)

    return threading.Thread(target=run, name=name, daemon=True)


class Greeting(NamedTuple):
    """What a controller needs to know of a device that its workers have opened."""

    switches: ExecutorSettings
    timeout: float
    options: DeviceOptions
    tasks: dict[int, TaskId]
    pids: dict[int, int]
    """Of the members on this host."""


def greeting(device: ParallelDevice) -> Greeting:
    # Ops are placed on the ranks, so that is where they are logged.
    options = dataclasses.replace(device._context.options, log_device_placement=False)
    pids = {member: peer.pid for member, peer in device._group.hub.neighbours.items()}
    return Greeting(device._switches, device._group.timeout, options, device._roster.tasks, pids)
