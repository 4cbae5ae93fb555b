"""What users have registered, who did, and how to undo it. Libraries are loaded against this."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["op", "kernel", "device type"]


@dataclass(frozen=True, eq=False)
class Entry:
    kind: Kind
    subject: Any
    remove: Callable[[], object]
    modules: tuple[str, ...]
    """Those that were being imported, innermost first."""

    def undo(self) -> None:
        entries.remove(self)
        self.remove()


class _Capture(threading.local):
    entries: list[Entry] | None = None


entries: list[Entry] = []
_capture = _Capture()


def record(kind: Kind, subject: Any, remove: Callable[[], object]) -> None:
    modules, frame = [], inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    entry = Entry(kind, subject, remove, tuple(modules))
    entries.append(entry)
    if _capture.entries is not None:
        _capture.entries.append(entry)


@contextlib.contextmanager
def capturing(captured: list[Entry]) -> Iterator[None]:
    """Collects what this thread registers, but for what an inner block does."""
    outer, _capture.entries = _capture.entries, captured
    try:
        yield
    finally:
        _capture.entries = outer
