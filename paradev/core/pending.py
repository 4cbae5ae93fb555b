"""Ops that have been started: how to wait for one, and how to cancel it."""

from __future__ import annotations

import abc
from typing import Any

from paradev.status import InvalidArgumentError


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


class PendingOp(abc.ABC):
    """An op that `device.start_execute` has started.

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
    def join(self, timeout: float | None = None) -> Any:
        """Waits for the op, and gives its outputs or raises its error.

        Ranks may join in any order, and more than once. After `timeout` seconds it raises
        `DeadlineExceededError` on this rank alone, and the op goes on.
        """

    @abc.abstractmethod
    def cancel(self) -> None:
        """Ends the op with `CancelledError` on every rank, unless it has ended.

        A queued op ends when its turn comes, a waiting collective at once, and a running kernel
        when it returns. Ops behind it fail only if they use its output. It need not be joined.
        """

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
