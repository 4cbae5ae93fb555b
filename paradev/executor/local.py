"""The eager executor of one rank: a queue of ops and the thread that runs them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from paradev.config.settings import ExecutorSettings
from paradev.status import FailedPreconditionError

_CHECK_SECONDS = 0.02


class Node:
    """An op in a queue."""

    error: BaseException | None = None
    is_collected = False
    """Whether its error has been raised to the user."""
    cause: Node | None = None
    """The failed op behind which this one was dropped."""
    poisons_queue = True

    def __init__(self) -> None:
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self.is_done = False

    def run(self) -> None:
        raise NotImplementedError

    def drop(self, cause: BaseException) -> None:
        """Called in place of `run` behind an op that has failed."""
        raise NotImplementedError

    def finish(self, error: BaseException | None) -> None:
        self.error, self._trace = error, error.__traceback__ if error else None
        self.is_done = True
        self._unfinished.release()

    def wait(self, timeout: float | None = None) -> bool:
        limit = -1 if timeout is None or timeout >= threading.TIMEOUT_MAX else timeout
        if not self.is_done and self._unfinished.acquire(timeout=limit):
            self._unfinished.release()
        return self.is_done

    def raise_error(self) -> None:
        if self.error:
            (self.cause or self).is_collected = True
            # Without this the traceback would grow with every raise.
            raise self.error.with_traceback(self._trace)


class Executor:
    """Runs a rank's ops in order.

    `is_async` gives every op to the executor's thread. Otherwise only started ops go there.
    `streaming` lets an op end without waiting for the other ranks. `in_flight_limit` bounds the
    unfinished ops; 0 is no bound.
    """

    def __init__(
        self, *, streaming: bool = True, is_async: bool = False, in_flight_limit: int = 0
    ) -> None:
        self._settings = ExecutorSettings(streaming, is_async, in_flight_limit)
        self._changed = threading.Condition(threading.Lock())
        self._queue: queue.SimpleQueue[Node | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unfinished = 0
        self._poison: Node | None = None
        self._failed: list[Node] = []
        self._is_shut_down = False
        self._is_direct = streaming and not is_async
        """Whether the caller can simply run an op, with nothing to wait for or to tell."""

    @property
    def streaming(self) -> bool:
        return self._settings.streaming

    @property
    def is_async(self) -> bool:
        return self._settings.is_async

    @property
    def in_flight(self) -> int:
        """The number of unfinished ops."""
        return self._unfinished

    def sync(self) -> None:
        """Waits for every op, and raises a failure that is blocking the queue or was never seen."""
        self._drain()
        with self._changed:
            poison, self._poison = self._poison, None
        if poison:
            poison.raise_error()
        self._raise_uncollected()

    def shutdown(self) -> None:
        """Lets the queue run out, and raises a failure that nobody has seen."""
        self._stop()
        self._drain()
        if self._thread and not self._is_own_thread():
            self._thread.join()
        self._raise_uncollected()

    def _stop(self) -> None:
        with self._changed:
            if not self._is_shut_down:
                self._is_shut_down, self._is_direct = True, False
                self._queue.put(None)
                self._changed.notify_all()

    def _is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _is_idle(self) -> bool:
        return not self._unfinished and not self._poison

    def _check_usable(self) -> None:
        if self._is_shut_down:
            raise FailedPreconditionError("the executor has been shut down")
        if poison := self._poison:
            poison.raise_error()

    def _enqueue(self, node: Node) -> None:
        limit = self._settings.in_flight_limit
        with self._changed:
            while limit and self._unfinished >= limit and not self._is_shut_down:
                self._changed.wait()
            if self._is_shut_down:
                raise FailedPreconditionError("the executor has been shut down")
            if not self._thread:
                self._thread = threading.Thread(
                    target=self._serve, name="paradev-executor", daemon=True
                )
                self._thread.start()
            self._is_direct = False
            self._unfinished += 1
            self._queue.put(node)

    def _drain(self, check: Callable[[float], None] | None = None) -> None:
        """`check` is told how long the wait has been, and may end it by raising."""
        if not self._unfinished or self._is_own_thread():
            return
        start = time.monotonic()
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not self._unfinished, check and _CHECK_SECONDS):
                    return
            if check:
                check(time.monotonic() - start)

    def _raise_uncollected(self) -> None:
        with self._changed:
            failed, self._failed = [node for node in self._failed if not node.is_collected], []
        if failed:
            for other in failed[1:11]:
                assert failed[0].error
                failed[0].error.add_note(f"Another op failed unseen: {other.error!r:.300}")
            failed[0].raise_error()

    def _serve(self) -> None:
        while node := self._queue.get():
            self._run(node)
            del node  # or its outputs would live as long as the queue is empty

    def _run(self, node: Node) -> None:
        poison, error = self._poison, None
        try:
            if poison and poison.error:
                node.drop(poison.error)
            else:
                node.run()
        except BaseException as caught:
            error = caught
        with self._changed:
            if poison:
                error, node.cause = poison.error, poison
            elif error:
                if len(self._failed) % 64 == 63:
                    self._failed = [old for old in self._failed if not old.is_collected]
                self._failed.append(node)
                if self.is_async and node.poisons_queue:
                    node.error, node._trace, self._poison = error, error.__traceback__, node
            # Finished under the lock, a node's joiner finds the executor as this leaves it.
            self._unfinished -= 1
            if not self._unfinished and not self._is_shut_down:
                self._is_direct = self.streaming and not self.is_async
            node.finish(error)
            self._changed.notify_all()
