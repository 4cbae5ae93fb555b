"""A controller's end of its connection: who is alive, which lanes there are, and how to wait."""

from __future__ import annotations

import itertools
import os
import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from paradev.controller import protocol
from paradev.controller.connections import Connection
from paradev.controller.pickling import pickled
from paradev.controller.protocol import Failure, Greeting
from paradev.diagnostics.flight import Onlooker
from paradev.native import _native
from paradev.ops import registry
from paradev.ops.registry import Op
from paradev.process import launch
from paradev.process.clock import nap_after
from paradev.process.shielding import Lock, shield
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values.arrays import Array

_SPIN_SECONDS = 1e-3
_BATCHING_SECONDS = 1e-3
_IDLE_SECONDS = 0.05

# A hook is never freed, so a function of this module would keep the script's ops, and with them its
# globals, from being finalised at exit.
_forks: list[None] = []
os.register_at_fork(after_in_child=partial(_forks.append, None))


class Addressee(Protocol):
    """What a session asks of each of its lanes."""

    def acknowledge(
        self,
        member: int,
        serial: int,
        outcome: tuple[object] | Failure | None,
        members: list[int] | None,
        arrays: list[Array],
    ) -> None: ...
    def tend(self) -> None: ...


class Session:
    """A controller's dealings with one job of workers, which all its devices share.

    It knows who is dead, which lanes there are, and which ops the workers have been sent. A thread
    that waits polls the connection itself. The session's own thread does so while none waits, and
    sends the batches that others have left. Its maker has the connection call `receive`.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.lock = Lock()
        """Orders what is sent. It is taken before the connection's, and never by a receiver."""
        self.dead: set[int] = set()
        self.greetings: dict[int, Greeting | Failure] = {}
        self.onlooker = Onlooker({})
        self.lanes: dict[int, Addressee] = {}
        self.lane_numbers, self.device_numbers = itertools.count(), itertools.count()
        self.tensor_numbers = itertools.count(1)
        self._is_closed, self._forks_at_start = False, len(_forks)
        self.was_interrupted = False
        self.users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        """The threads that have used one of its devices."""
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ops: weakref.WeakKeyDictionary[Op, tuple[int, set[int]]] = weakref.WeakKeyDictionary()
        self._op_numbers = itertools.count()
        self._forgotten: list[tuple[int, set[int]]] = []
        self._thread = threading.Thread(target=self._tend, name="paradev-controller", daemon=True)
        self._thread.start()

    @property
    def closed_because(self) -> str | None:
        if len(_forks) != self._forks_at_start:
            return "this device belongs to the process that forked this one"
        return "the device is closed" if self._is_closed else None

    @property
    def has_other_users(self) -> bool:
        others = set(threading.enumerate()) - {threading.current_thread()}
        return any(thread in self.users for thread in others)

    def check_open(self) -> None:
        if self.closed_because:
            raise FailedPreconditionError(self.closed_because)

    def note_resumption(self) -> None:
        """Tells the supervisor that the user, who waits for work again, has got over a Ctrl-C."""
        if self.was_interrupted:
            self.was_interrupted = False
            launch.tell_supervisor("resumed")

    def tell(self, members: Iterable[int], *message: object) -> None:
        data = pickle.dumps(message, 5)
        with self.lock:
            for member in members:
                self.connection.send(member, data)

    def key_of(self, op: Op, members: list[int]) -> int:
        """Numbers an op that is not built in, and sends it to the workers that lack it."""
        known = self._ops.get(op)
        if known and known[1].issuperset(members):
            return known[0]
        name = op.name if registry.holds(op) else None
        definition: bytes | str
        try:
            definition = pickled(op, f"the op {op.name}")
        except InvalidArgumentError as error:
            definition = error.message  # A worker may have registered it for itself.
        with self.lock:
            if op not in self._ops:
                self._ops[op] = next(self._op_numbers), set()
                weakref.finalize(op, self._forgotten.append, self._ops[op]).atexit = False
            number, holders = self._ops[op]
            self.tell(set(members) - holders, protocol.DEFINE, number, name, definition)
            holders.update(members)
        return number

    def wait(self, ready: Callable[[], object], check: Callable[[], object]) -> None:
        """Polls until `ready()`. The caller holds the shield.

        Once the wait has stopped being brief, `check` gets to end it by raising.
        """
        poll, start = self.connection.poll, time.monotonic()
        while not ready():
            if poll():
                start = time.monotonic()
                shield.admit()
            elif (waited := time.monotonic() - start) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                shield.admit()
                self.check_open()
                check()
                self.connection.nap(nap_after(waited))

    def receive(self, member: int, data: bytes | None, arrays: list[Array]) -> None:
        if data is None:
            self.dead.add(member)
            return
        kind, *content = pickle.loads(data)
        if kind == protocol.HELLO:
            self.greetings[member] = content[0]
        elif lane := self.lanes.get(content[0]):
            lane.acknowledge(member, content[1], content[2], content[3], arrays)

    def stop(self, members: Iterable[int]) -> None:
        if not self.closed_because:
            with self.lock:
                self._is_closed = True
                self.tell(members, protocol.STOP)
            self.wake.put(None)
            self._thread.join()
            self.onlooker = Onlooker({})  # It holds a descriptor for each worker.

    def _tend(self) -> None:
        """Sends what the user's threads have left in a batch, and receives while they are away."""
        while not self.closed_because:
            try:
                self.wake.get(
                    timeout=_BATCHING_SECONDS if self.connection.is_busy else _IDLE_SECONDS
                )
                time.sleep(_BATCHING_SECONDS)
                while not self.wake.empty():
                    self.wake.get()
            except queue.Empty:
                pass
            _native.free_idle_results()  # A process that is no rank has no other thread for that.
            with self.lock:
                if self.closed_because:
                    return
                while self.connection.poll():
                    pass
                for lane in list(self.lanes.values()):
                    lane.tend()
                while self._forgotten:
                    number, holders = self._forgotten.pop()
                    self.tell(holders, protocol.FORGET, number)
