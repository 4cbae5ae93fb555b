"""The RunOptions in force on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from paradev.config import files
from paradev.config.settings import RunSettings

_NONE = RunSettings()


class RunScopes:
    """Holds the RunOptions of each thread's innermost block. `trace` opens a block of tracing."""

    def __init__(self, trace: Callable[[bool], contextlib.AbstractContextManager[None]]) -> None:
        self._trace = trace
        # Not a thread-local: a queued op takes its issuer's variables to the executor's thread.
        self._current = ContextVar("run_options", default=_NONE)

    @property
    def current(self) -> RunSettings:
        return self._current.get()

    @contextlib.contextmanager
    def using(self, source: object) -> Iterator[None]:
        """Opens a block. What `source` leaves unset stays as the enclosing block has it."""
        from paradev.config import messages  # Late, since it imports protobuf.

        (inner, ignored), outer = messages.of_run_options(source), self.current
        files.warn_of(ignored, "RunOptions")
        token = self._current.set(
            RunSettings(inner.trace_level or outer.trace_level, inner.timeout or outer.timeout)
        )
        try:
            with self._trace(bool(inner.trace_level)):
                yield
        finally:
            self._current.reset(token)
