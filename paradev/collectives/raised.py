"""An exception of the user's function, on its way to be raised in another process."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import NamedTuple

from paradev.process.ids import Rank
from paradev.status import Status, error_for, quoted_traceback, status_of

Dumps = Callable[[object], bytes]


class Raised(NamedTuple):
    rank: Rank
    status: Status
    notes: list[str]
    pickled: bytes | None

    @staticmethod
    def of(error: Exception, rank: Rank, dumps: Dumps | None = None) -> Raised:
        notes = list(getattr(error, "__notes__", ()))
        return Raised(rank, status_of(error), notes, _pickled(error, dumps or pickle.dumps))

    @property
    def traceback(self) -> str:
        """Its traceback, as lines to append to a note."""
        return quoted_traceback(self.rank, self.status.traceback)

    def rebuilt(self, *notes: str) -> Exception:
        """Gives a copy with these notes added, or else a `StatusError` with the same text."""
        try:
            error: Exception = pickle.loads(self.pickled or b"")
        except Exception:
            error = error_for(self.status.code, self.status.message, [self.rank])
        vars(error)["__notes__"] = [*self.notes, *notes]
        return error


def _pickled(error: Exception, dumps: Dumps) -> bytes | None:
    """Pickle passes `args` to `__init__`. Many classes refuse them, or word the message twice."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(data := dumps(error))) == str(error):
            return data
    with contextlib.suppress(Exception):
        return dumps(_WithoutInit(error))
    return None


class _WithoutInit:
    def __init__(self, error: Exception) -> None:
        self._parts = type(error), error.args, vars(error)

    def __reduce__(self) -> tuple[object, ...]:
        return _assembled, self._parts


def _assembled(
    kind: type[Exception], args: tuple[object, ...], fields: dict[str, object]
) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
