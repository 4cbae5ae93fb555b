"""Ops that have been started: how to wait for one, and how to cancel it."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from paradev.collectives.call import Watch, checked_timeout
from paradev.process import clock
from paradev.status import DeadlineExceededError, InvalidArgumentError

if TYPE_CHECKING:  # The default lets a bare `PendingOp` pass a strict checker.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


class CancellationToken:
    """Cancels every op that was given it, or a token made from it. That cannot be undone.

    ```python
    token = paradev.CancellationToken()
    child = paradev.CancellationToken(token)
    token.cancel()
    try:
        device.execute("all_reduce", 1.0, cancellation=child)
    except paradev.CancelledError:
        assert device.all_reduce(1) == device.size  # Collectives still work.
    ```
    """

    __slots__ = ("_is_set", "_parent")

    def __init__(self, parent: CancellationToken | None = None) -> None:
        if not isinstance(parent, CancellationToken | None):
            raise InvalidArgumentError(f"parent must be a CancellationToken, not {parent!r}")
        self._parent = parent
        self._is_set = False

    def cancel(self) -> None:
        """Cancels the ops, as `PendingOp.cancel` does each. Any thread may call it."""
        self._is_set = True

    @property
    def cancelled(self) -> bool:
        """Whether this token, or one that it was made from, has been cancelled."""
        token: CancellationToken | None = self
        while token and not token._is_set:
            token = token._parent
        return token is not None


def checked_token(token: object) -> CancellationToken | None:
    if not isinstance(token, CancellationToken | None):
        raise InvalidArgumentError(f"cancellation must be a CancellationToken, not {token!r}")
    return token


class PendingOp(abc.ABC, Generic[T_co]):
    """An op that `device.start_execute` has started, or a call that was made with `wait=False`.

    ```python
    pending = device.start_execute("all_reduce", device.tensor(1.0))
    assert pending.join(timeout=30).item() == device.size and pending.done
    ```
    """

    _result: object
    """Its outputs, which get their values later. None if only running it can tell their form."""

    @property
    @abc.abstractmethod
    def done(self) -> bool:
        """Whether the op has ended, well or badly."""

    @abc.abstractmethod
    def join(self, timeout: float | None = None) -> T_co:
        """Waits for the op, and gives its outputs or raises its error.

        Ranks may join in any order, and more than once. After `timeout` seconds it raises
        `DeadlineExceededError` on this rank alone, and the op goes on.
        """

    @abc.abstractmethod
    def cancel(self) -> None:
        """Ends the op with `CancelledError` on every rank, unless it has ended.

        A queued op ends when its turn comes, a waiting collective at once, and a running kernel
        when it returns. Ops behind it fail only if they use its output. It need not be joined.
        A receive ends on this rank alone, and leaves its message to the next.
        """

    def _declare_wait(self, ops: Sequence[PendingOp[object]], watch: Watch) -> None:
        """Tells the proof of deadlock, if it can, that this thread waits for any of these ops."""
        return

    def _promised(self) -> object:
        return self.join() if self._result is None else self._result


class FinishedOp(PendingOp):
    """An op that has run in place, or that an interpreter has taken over."""

    def __init__(self, result: object, error: Exception | None = None) -> None:
        self._result, self._error = result, error

    @property
    def done(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> Any:
        if self._error:
            raise self._error
        return self._result

    def cancel(self) -> None:
        pass


def checked_patience(timeout: float | None) -> float | None:
    """Checks the timeout of a join, where 0 means only to look."""
    return timeout if timeout is None or timeout == 0 else checked_timeout(timeout)


def still_pending(what: str, timeout: float | None) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"{what} after {timeout:g} s. It goes on, and can be joined again or cancelled."
    )


def join_any(pendings: Iterable[PendingOp[object]], timeout: float | None = None) -> int:
    """Waits until one of the ops is done, and gives the index of the first that is.

    They may be of any kinds and devices. Its `join` then gives its result or raises its error.
    After `timeout` seconds this raises `DeadlineExceededError`, and the ops go on.

    ```python
    pendings = [device.recv(device.rank, wait=False), device.all_reduce(1, wait=False)]
    assert paradev.join_any(pendings) == 1
    pendings[0].cancel()
    ```
    """
    ops = list(pendings) if isinstance(pendings, Iterable) else []
    if not ops or not all(isinstance(op, PendingOp) for op in ops):
        raise InvalidArgumentError(f"join_any takes a list of PendingOps, not {pendings!r:.80}")
    deadline = clock.Deadline(checked_patience(timeout), clock.awake)
    watch = Watch("join_any", math.inf)
    while True:
        for index, op in enumerate(ops):
            if op.done:
                return index
        if deadline.has_passed:
            raise still_pending("every op given to join_any has yet to end", timeout)
        if timeout is None:
            ops[0]._declare_wait(ops, watch)
        time.sleep(min(deadline.waited / 8, 2e-3))  # No spinning: the ops' threads need the GIL.
