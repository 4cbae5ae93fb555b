"""Ctrl-C on both sides: held back while a controller's books are open, and passed on to workers."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from paradev import calls
from paradev.controller import plugins
from paradev.diagnostics import tracing
from paradev.tasks import Task

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DOORS = (
    calls.invoke.__code__,
    Task._run_kernel.__code__,
    Task._call_kernel.__code__,
    plugins._Sent.__call__.__code__,
    *(each for each in tracing.timed.__code__.co_consts if isinstance(each, CodeType)),
)

_outermost: Shield | None = None


class Shield:
    """A block in which Ctrl-C strikes only at `admit`, or else at the end.

    The handler is swapped each time, since Jupyter installs its own for every cell. A shield inside
    another is part of it.
    """

    __slots__ = ("_frames", "_previous")

    def __enter__(self) -> Shield:
        global _outermost
        self._frames: list[FrameType | None] = []
        self._previous: Any = None
        if threading.current_thread() is threading.main_thread():
            if _outermost:
                return _outermost
            self._previous = signal.signal(signal.SIGINT, self._note) or signal.SIG_DFL
            _outermost = self
        return self

    def __exit__(self, *_: object) -> None:
        global _outermost
        if self._previous is not None:
            _outermost = None
            signal.signal(signal.SIGINT, self._previous)
            self.admit()

    def admit(self) -> None:
        if self._frames:
            frame, self._frames = self._frames[0], []
            if callable(self._previous):
                self._previous(signal.SIGINT, frame)
            elif self._previous == signal.SIG_DFL:
                raise KeyboardInterrupt

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._frames.append(frame)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_in_user_code(frame: FrameType | None) -> bool:
    """Whether an exception here would leave a function or a kernel, and nothing of ours."""
    while frame and not is_ours(frame):
        frame = frame.f_back
    return frame is not None and frame.f_code in _DOORS


def interrupt(thread: threading.Thread) -> bool:
    """Raises KeyboardInterrupt in a thread's user code. False if it is elsewhere just now."""
    ident, set_exception = thread.ident or 0, ctypes.pythonapi.PyThreadState_SetAsyncExc
    if not is_in_user_code(sys._current_frames().get(ident)):
        return False
    set_exception(ctypes.c_ulong(ident), ctypes.py_object(KeyboardInterrupt))
    if not is_in_user_code(sys._current_frames().get(ident)):  # It got to run in between.
        set_exception(ctypes.c_ulong(ident), None)
    return True
