"""The executor: a queue of ops, and the thread that runs them in order."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Protocol

from paradev.config.settings import ExecutorSettings
from paradev.process import clock
from paradev.process.shielding import Lock
from paradev.status import FailedPreconditionError, InvalidArgumentError

_CHECK_SECONDS = 0.02
_LONGEST_NAP = 0.1


class Entry:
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
    _cause: Entry | None = None  # the failed op behind which this one was dropped

    def run(self) -> None:
        raise NotImplementedError

    def drop(self, cause: BaseException) -> None:
        """Takes the place of `run`, behind an op that has failed."""
        raise NotImplementedError

    def wait(self, timeout: float | None = None) -> bool:
        """Gives False if the timeout came first."""
        if self.is_done:
            return True
        if self._queue.is_own_thread():
            raise FailedPreconditionError("a kernel cannot wait for an op that is queued behind it")
        deadline = clock.Deadline(timeout, clock.awake)
        # In naps, for the clock, and since Ctrl-C can leave the lock with another waiter.
        while not self.is_done and (left := deadline.left) > 0:
            if self._unfinished.acquire(timeout=min(left, _LONGEST_NAP)):
                self._unfinished.release()
        return self.is_done

    def raise_error(self) -> None:
        if self.error is not None:
            original = self._cause or self
            self._queue.uncollected.pop(original, None)
            # Without this the traceback would grow with every raise.
            raise self.error.with_traceback(original._trace)


class Placeholder(Entry):
    """Marks the failure of an op that never ran, once those queued before it have."""

    def __init__(self, mark: Callable[[], None]) -> None:
        self._mark = mark

    def run(self) -> None:
        self._mark()

    def drop(self, cause: BaseException) -> None:
        self._mark()


class OpQueue:
    """Runs entries in order on a thread of its own, which starts with the first.

    Any thread may put and wait. `_lock` guards every change of the counts and the failures, which
    are read without it. No op runs under it, and no other lock is taken under it.
    """

    def __init__(self, settings: ExecutorSettings) -> None:
        self.settings = settings
        self.streaming, self.is_async = settings.streaming, settings.is_async
        self.unfinished = 0
        self.poison: Entry | None = None
        """The failed op that blocks an async queue until `sync` has reported it."""
        self.uncollected: dict[Entry, None] = {}
        """Failed ops whose error the user has not seen, oldest first."""
        self.is_stopped = False
        self.is_direct = self._is_direct_when_idle = self.streaming and not self.is_async
        """Whether the caller can simply run an op, with nothing to wait for or to tell."""
        self._limit = settings.in_flight_limit
        self._lock = Lock()
        self._line: deque[Entry] = deque()  # the unfinished ops
        self._entries: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._last: Entry | None = None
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
            raise stopped_error()
        if poison := self.poison:
            poison.raise_error()

    def put(self, entry: Entry, *, waits_for_room: bool = True) -> None:
        entry._queue, entry._unfinished = self, threading.Lock()
        entry._unfinished.acquire()
        while oldest := self._append(entry, self._limit if waits_for_room else 0):
            oldest.wait(_LONGEST_NAP)

    def _append(self, entry: Entry, limit: int) -> Entry | None:
        """Appends the entry, or gives the op to wait for if there is no room."""
        with self._lock:
            if self.is_stopped:
                raise stopped_error()
            if 0 < limit <= self.unfinished:
                return self._line[0]
            if not self._thread:
                thread = threading.Thread(target=self._serve, name="paradev-executor", daemon=True)
                thread.start()
                self._thread = thread
            self.is_direct, self._last = False, entry
            self.unfinished += 1
            self._line.append(entry)
            self._entries.put(entry)
            return None

    def drain(self, check: Callable[[float], None] | None = None) -> None:
        """Waits for the ops queued so far. `check` is told for how long, and may raise."""
        last = self._last
        if not last or self.is_own_thread():
            return
        watch = clock.Deadline(None, clock.now)
        while not last.wait(_CHECK_SECONDS if check else None):
            if check:
                check(watch.waited)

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
        """Stops a queue that nobody can use. It takes no lock, so a finaliser may call it."""
        self.is_stopped = True
        self.is_direct = self._is_direct_when_idle = False
        self._entries.put(None)

    def raise_uncollected(self) -> None:
        with self._lock:
            failed, self.uncollected = list(self.uncollected), {}
        if failed:
            note_unseen([entry.error for entry in failed if entry.error is not None])
            failed[0].raise_error()

    def _serve(self) -> None:
        while entry := self._entries.get():
            self._run(entry)
            del entry  # or its outputs would live as long as the queue is empty

    def _run(self, entry: Entry) -> None:
        poison, error = self.poison, None
        try:
            if poison and poison.error is not None:
                entry.drop(poison.error)
            else:
                entry.run()
        except BaseException as caught:
            error = caught
        with self._lock:
            if poison:
                entry.error, entry._cause = poison.error, poison
            elif error is not None:
                entry.error, entry._trace = error, error.__traceback__
                if entry.must_be_seen:
                    self.uncollected[entry] = None
                if self.is_async and entry.poisons_queue:
                    self.poison = entry
            self.unfinished -= 1
            self._line.popleft()
            if not self.unfinished:
                self.is_direct, self._last = self._is_direct_when_idle, None
            entry.is_done = True
        # Last of all, so that a joiner finds the queue as this op leaves it.
        entry._unfinished.release()


def stopped_error() -> FailedPreconditionError:
    return FailedPreconditionError("the executor has been shut down")


def note_unseen(errors: Sequence[BaseException]) -> None:
    """Tells of the other errors on the first, which is the one to be raised."""
    for other in errors[1:11]:
        if other is not errors[0]:
            errors[0].add_note(f"Another op failed unseen: {other!r:.300}")


class Queue(Protocol):
    """What an `Executor` asks of the queue that it has on a controller's device."""

    @property
    def unfinished(self) -> int: ...
    def sync(self) -> None: ...
    def shut_down(self) -> None: ...


class Executor:
    """Runs ops in order, with other switches than those of the device's own executor.

    - `streaming` lets an operator or numpy function end without waiting for the other ranks.
      Otherwise each op ends with an exchange of statuses, and its failure raises on every rank.
    - `is_async` gives every op to the executor's thread. Otherwise only started ops go there.
    - `in_flight_limit` makes a call wait while that many ops are unfinished. 0 is no limit.

    ```python
    executor = paradev.Executor(is_async=True, in_flight_limit=8)
    with device.executor_scope(executor):
        y = device.tensor([1.0, 2.0]) * 2
    executor.shutdown()
    ```

    It does not order one thread's collectives against another's. Give each thread that
    communicates its own device.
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
        """Whether an op may end without waiting for the other ranks."""
        return self._queue.streaming

    @property
    def is_async(self) -> bool:
        """Whether every op runs on the executor's thread."""
        return self._queue.is_async

    @property
    def in_flight(self) -> int:
        """The number of unfinished ops."""
        return self._queue.unfinished + sum(remote.unfinished for remote in self._remote_queues)

    def sync(self) -> None:
        """Waits for every op, and raises a failure that is blocking the queue or was never seen."""
        self._queue.sync()
        for remote in self._remote_queues:
            remote.sync()

    def shutdown(self) -> None:
        """Lets the queue run out, and raises a failure that nobody has seen. Later ops raise."""
        self._queue.shut_down()
        for remote in self._remote_queues:
            remote.shut_down()


def queue_of(executor: object) -> OpQueue:
    if not isinstance(executor, Executor):
        raise InvalidArgumentError(f"expected a paradev.Executor, not {executor!r}")
    return executor._queue
