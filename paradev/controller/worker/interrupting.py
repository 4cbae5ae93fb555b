"""Passes a controller's Ctrl-C on to the user's code that a worker runs."""

from __future__ import annotations

import ctypes
import sys
import threading
from types import CodeType, FrameType

from paradev.controller import plugins
from paradev.diagnostics import tracing
from paradev.executor import calls
from paradev.executor.invocation import Task
from paradev.process.frames import is_ours

_DOORS = (
    calls.invoke.__code__,
    Task._run_kernel.__code__,
    Task._call_kernel.__code__,
    plugins._Sent.__call__.__code__,
    *(each for each in tracing.timed.__code__.co_consts if isinstance(each, CodeType)),
)


def is_in_user_code(frame: FrameType | None) -> bool:
    """Whether an exception here would leave a function or a kernel, and nothing of ours."""
    while frame and not is_ours(frame.f_code.co_filename):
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
