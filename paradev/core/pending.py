"""What `start_execute` gives back."""

from __future__ import annotations

import abc
from typing import Any


class PendingOp(abc.ABC):
    """An op that `start_execute` has started."""

    _result: Any
    """Its outputs, which get their values later. None if only running it can tell their form."""

    @property
    @abc.abstractmethod
    def done(self) -> bool: ...

    @abc.abstractmethod
    def join(self, timeout: float | None = None) -> Any:
        """Waits for the op, and gives its outputs or raises its error. It can be called again."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Ends the op with CANCELLED, unless it has ended. Peers that wait for it are freed."""

    def _promised(self) -> Any:
        return self.join() if self._result is None else self._result


class FinishedOp(PendingOp):
    """For an op that has run in place, or that an interpreter has taken over."""

    def __init__(self, result: Any, error: Exception | None = None) -> None:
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
