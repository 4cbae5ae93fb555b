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
from collections.abc import Callable

from paradev.controller import protocol
from paradev.controller.connections import Connection
from paradev.controller.protocol import Greeting
from paradev.controller.worker.handlers import Store
from paradev.controller.worker.runner import Runner
from paradev.parallel_device import ParallelDevice
from paradev.process import clock, launch
from paradev.values.arrays import Array

_TICK_SECONDS = 0.05
_STOPPING_SECONDS = 2.0


class Worker:
    """Takes a controller's messages, and deals its instructions out to one `Runner` for each lane.

    The first lane runs on the thread that calls `serve`, and each other on a thread of its own. A
    listening thread polls the connection while they are busy. The worker's maker has the
    connection call `receive`, which runs under the connection's lock and so never waits.
    """

    def __init__(self, device: ParallelDevice, connection: Connection, *, may_spin: bool) -> None:
        """A worker that shares the controller's process must not spin."""
        self.connection, self.may_spin = connection, may_spin
        self.store = Store(device, self._end_closed_lanes)
        self.is_orphaned = False
        self._runners = {0: Runner(0, self.store.contexts[0], self.store, connection, may_spin)}
        self._started, self._stopped = threading.Event(), threading.Event()
        self._heard = time.monotonic()

    def serve(self) -> None:
        """Runs the first lane on this thread, until the controller says stop or is gone."""
        listener = vital_thread("paradev-worker", self._listen)
        with launch.resilient(), contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGINT, self._runners[0].on_interrupt)
                stack.callback(signal.signal, signal.SIGINT, previous)
            listener.start()
            self._started.set()
            try:
                self._runners[0].serve()
                self._stopped.wait()
            finally:
                self.stop()
                listener.join()
        self.store.values.clear()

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
            case protocol.ABORT, device, status if context := self.store.contexts.get(device):
                context.group.failures.abort(status, [])
            case protocol.DEFINE, number, name, definition:
                self.store.ops.definitions[number] = name, definition
            case protocol.FORGET, number:
                self.store.ops.pop(number, None)
                self.store.ops.definitions.pop(number, None)
            case (protocol.STOP,):
                self.stop()

    def stop(self) -> None:
        self._stopped.set()
        for runner in list(self._runners.values()):
            runner.cancel(1, 2**62)
            runner.inbox.put(None)

    def _open_lane(self, lane: int, device: int) -> Runner | None:
        if not (context := self.store.contexts.get(device)):
            return None
        runner = self._runners[lane] = Runner(
            lane, context, self.store, self.connection, self.may_spin
        )

        def serve() -> None:
            self._started.wait()  # The controller may have finished opening before this rank.
            runner.serve()

        vital_thread("paradev-lane", serve).start()
        return runner

    def _end_closed_lanes(self) -> None:
        for lane, runner in list(self._runners.items()):
            if lane and runner.context.group.closed_because:
                self._runners.pop(lane, None)
                runner.inbox.put(None)

    def _listen(self) -> None:
        """Receives while the lanes are busy or asleep."""
        next_tick = time.monotonic()
        while not self._stopped.is_set():
            if self.connection.poll():
                continue
            now = time.monotonic()
            if now > next_tick:
                self._tick()
                next_tick = now + _TICK_SECONDS
            if not self.may_spin:
                self._stopped.wait(_TICK_SECONDS)
            elif now - self._heard < 1e-3 and not self.connection.is_busy:
                time.sleep(1e-3)  # A lane is likely to be polling.
            else:
                self.connection.nap(min((now - self._heard) / 8, _TICK_SECONDS))
        deadline = clock.Deadline(_STOPPING_SECONDS, clock.awake)
        while any(runner.serial for runner in list(self._runners.values())):
            if deadline.has_passed:
                if self.is_orphaned:
                    os._exit(1)
                if not self._runners[0].serial:
                    return
            self._tick()
            time.sleep(_TICK_SECONDS / 5)

    def _tick(self) -> None:
        for runner in list(self._runners.values()):
            runner.tick()


def vital_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Makes a thread whose failure kills the rank. Peers learn that at once, unlike silence."""

    def run() -> None:
        try:
            work()
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(1)

    return threading.Thread(target=run, name=name, daemon=True)


def greeting(device: ParallelDevice) -> Greeting:
    assert device._local
    # Ops are placed on the ranks, so that is where they are logged.
    options = dataclasses.replace(device._context.options, log_device_placement=False)
    pids = {member: peer.pid for member, peer in device._group.hub.neighbours.items()}
    return Greeting(
        device._local.switches, device._group.timeout, options, device._local.task_of, pids
    )
