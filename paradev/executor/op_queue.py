"""The queue of ops behind an executor, and the thread that runs them."""

from __future__ import annotations

import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from types import TracebackType

from paradev.config.settings import ExecutorSettings
from paradev.process import clock
from paradev.process.shielding import Lock
from paradev.status import FailedPreconditionError

_CHECK_SECONDS = 0.02
_LONGEST_NAP = 0.1


class Node:
    """An op in a queue."""

    is_done = False
    error: BaseException | None = None
    poisons_queue = True
    """Whether its failure, in an async queue, is also that of all behind it."""
    must_be_seen = True
    """Whether its failure is raised by `sync` if nobody has collected it."""

    _queue: OpQueue
    _unfinished: threading.Lock
    _trace: TracebackType | None = None
    _cause: Node | None = None  # the failed op behind which this one was dropped

    def run(self) -> None:
        raise NotImplementedError

    def drop(self, cause: BaseException) -> None:
        """Called in place of `run` behind an op that has failed."""
        raise NotImplementedError

    def wait(self, timeout: float | None = None) -> bool:
        if self.is_done:
            return True
        if self._queue.is_own_thread():
            raise FailedPreconditionError("a kernel cannot wait for an op that is queued behind it")
        give_up = math.inf if timeout is None else clock.awake() + timeout
        # In naps, for the clock, and since Ctrl-C can leave the lock with another waiter.
        while not self.is_done and (left := give_up - clock.awake()) > 0:
            if self._unfinished.acquire(timeout=min(left, _LONGEST_NAP)):
                self._unfinished.release()
        return self.is_done

    def raise_error(self) -> None:
        if self.error is not None:
            original = self._cause or self
            self._queue.uncollected.pop(original, None)
            # Without this the traceback would grow with every raise.
            raise self.error.with_traceback(original._trace)


class OpQueue:
    def __init__(self, settings: ExecutorSettings) -> None:
        self.settings = settings
        self.streaming, self.is_async = settings.streaming, settings.is_async
        self.unfinished = 0
        self.poison: Node | None = None
        """The failed op that blocks an async queue until `sync` has reported it."""
        self.uncollected: dict[Node, None] = {}
        """Failed ops whose error the user has not seen, oldest first."""
        self.is_stopped = False
        self.is_direct = self._is_direct_when_idle = self.streaming and not self.is_async
        """Whether the caller can simply run an op, with nothing to wait for or to tell."""
        self._limit = settings.in_flight_limit
        self._lock = Lock()
        self._line: deque[Node] = deque()  # the unfinished ops
        self._nodes: queue.SimpleQueue[Node | None] = queue.SimpleQueue()
        self._last: Node | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_clear(self) -> bool:
        return not self.unfinished and not self.poison

    @property
    def is_spent(self) -> bool:
        """Whether it will never again have anything to wait for or to report."""
        return self.is_stopped and not self.unfinished and not self.uncollected

    def is_own_thread(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def check_usable(self) -> None:
        if self.is_stopped:
            raise _stopped_error()
        if poison := self.poison:
            poison.raise_error()

    def put(self, node: Node, *, waits_for_room: bool = True) -> None:
        node._queue, node._unfinished = self, threading.Lock()
        node._unfinished.acquire()
        while oldest := self._append(node, self._limit if waits_for_room else 0):
            oldest.wait(_LONGEST_NAP)

    def _append(self, node: Node, limit: int) -> Node | None:
        """If there is no room, it gives the op to wait for."""
        with self._lock:
            if self.is_stopped:
                raise _stopped_error()
            if 0 < limit <= self.unfinished:
                return self._line[0]
            if not self._thread:
                thread = threading.Thread(target=self._serve, name="paradev-executor", daemon=True)
                thread.start()
                self._thread = thread
            self.is_direct, self._last = False, node
            self.unfinished += 1
            self._line.append(node)
            self._nodes.put(node)
            return None

    def drain(self, check: Callable[[float], None] | None = None) -> None:
        """Waits for the ops queued so far. `check` is told for how long, and may raise."""
        last = self._last
        if not last or self.is_own_thread():
            return
        start = clock.now()
        while not last.wait(_CHECK_SECONDS if check else None):
            if check:
                check(clock.now() - start)

    def sync(self) -> None:
        self.drain()
        with self._lock:
            poison, self.poison = self.poison, None
        if poison:
            poison.raise_error()
        self.raise_uncollected()

    def shut_down(self) -> None:
        self.stop()
        if self._thread and not self.is_own_thread():
            self._thread.join()
        self.raise_uncollected()

    def stop(self) -> None:
        """Takes no more ops. Those in the queue still run."""
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """`stop` for when nobody can enqueue. It takes no lock, so a finaliser may call it."""
        self.is_stopped = True
        self.is_direct = self._is_direct_when_idle = False
        self._nodes.put(None)

    def raise_uncollected(self) -> None:
        with self._lock:
            failed, self.uncollected = list(self.uncollected), {}
        if failed:
            first = failed[0].error
            assert first is not None
            for other in failed[1:11]:
                if other.error is not first:
                    first.add_note(f"Another op failed unseen: {other.error!r:.300}")
            failed[0].raise_error()

    def _serve(self) -> None:
        while node := self._nodes.get():
            self._run(node)
            del node  # or its outputs would live as long as the queue is empty

    def _run(self, node: Node) -> None:
        poison, error = self.poison, None
        try:
            if poison and poison.error is not None:
                node.drop(poison.error)
            else:
                node.run()
        except BaseException as caught:
            error = caught
        with self._lock:
            if poison:
                node.error, node._cause = poison.error, poison
            elif error is not None:
                node.error, node._trace = error, error.__traceback__
                if node.must_be_seen:
                    self.uncollected[node] = None
                if self.is_async and node.poisons_queue:
                    self.poison = node
            self.unfinished -= 1
            self._line.popleft()
            if not self.unfinished:
                self.is_direct, self._last = self._is_direct_when_idle, None
            node.is_done = True
        # Last of all, so that a joiner finds the queue as this op leaves it.
        node._unfinished.release()


def _stopped_error() -> FailedPreconditionError:
    return FailedPreconditionError("the executor has been shut down")
