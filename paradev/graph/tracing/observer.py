"""Sees which code a trace runs, wherever it is installed and however it is reached."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_TRUSTED_PACKAGES = ("numpy", "ml_dtypes", "optree", "cloudpickle", "mpi4py")
# What these do gives the traced code no value.
_MUTED_MODULES = ("importlib", "_frozen_importlib", "logging", "warnings", "traceback", "pdb")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_OUTSIDE_WORLD = {
    **{clock + unit: "the clock" for clock in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys(["now", "utcnow", "today"], "the clock"),
    **dict.fromkeys(["open", "read", "readline", "readlines", "listdir", "stat"], "a file"),
    "urandom": "the system's random numbers",
}

OnCode = Callable[[types.CodeType, dict[str, Any] | None], None]
"""Takes code, and its globals if it is the user's."""


class Origin(enum.Enum):
    USER = enum.auto()
    """Installed packages too, since nothing tells the user's own from the others."""
    STANDARD = enum.auto()
    TRUSTED = enum.auto()
    """A library whose results depend on its arguments alone."""
    PARADEV = enum.auto()
    MUTED = enum.auto()


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Of the module that has these globals."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "paradev":
        return Origin.PARADEV
    if package in _TRUSTED_PACKAGES:
        return Origin.TRUSTED
    file = namespace.get("__file__") or _STANDARD_FOLDER
    if package in sys.stdlib_module_names and file.startswith(_STANDARD_FOLDER):
        return Origin.MUTED if package in _MUTED_MODULES else Origin.STANDARD
    return Origin.USER


class Watch:
    _on_code: OnCode

    def __init__(self) -> None:
        self.unknowable = ""
        """Something that the code has read, and that cannot be checked for changes."""
        self._origins: dict[int, tuple[Origin, Any]] = {}
        self._told: dict[tuple[int, int], types.CodeType] = {}
        self._muted_by: types.FrameType | None = None

    @contextlib.contextmanager
    def watching(self, on_code: OnCode) -> Iterator[None]:
        """Tells of the user's code, and of standard code that it calls, before that runs.

        A profiler has the same hook, and is paused meanwhile.
        """
        outer: Any = sys.getprofile()
        hook = self._on_event
        if not (outer is None or callable(outer) or hasattr(outer, "enable")):
            self.unknowable = "what a profiler keeps paradev from seeing"
            yield
            return
        self._on_code = on_code
        sys.setprofile(hook)
        try:
            yield
        finally:
            if sys.getprofile() is not hook:
                self.unknowable = "what a profiler keeps paradev from seeing"
            elif outer is None or callable(outer):
                sys.setprofile(outer)
            else:
                outer.enable()
            self._muted_by = None
            del self._on_code  # Its owner has this watch, and the cycle would keep values alive.

    def _on_event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if self._muted_by:
            if frame is self._muted_by and (event == "return" or called is print):
                self._muted_by = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call":
            if called is print:  # A notebook's stream is Python code, and reads the clock.
                self._muted_by = frame
            elif called.__name__ in _OUTSIDE_WORLD and self._works_for_user(frame):
                self.unknowable = _OUTSIDE_WORLD[called.__name__]

    def _on_call(self, frame: types.FrameType) -> None:
        origin = self._origin(frame)
        if origin is Origin.MUTED:
            self._muted_by = frame
        elif origin is Origin.USER or origin is Origin.STANDARD:
            key = id(frame.f_code), id(frame.f_globals)
            if key not in self._told and self._works_for_user(frame):
                self._told[key] = frame.f_code
                self._on_code(frame.f_code, frame.f_globals if origin is Origin.USER else None)

    def _origin(self, frame: types.FrameType) -> Origin:
        namespace = frame.f_globals
        if id(namespace) not in self._origins:
            self._origins[id(namespace)] = origin_of(namespace), namespace
        return self._origins[id(namespace)][0]

    def _works_for_user(self, frame: types.FrameType | None) -> bool:
        while frame and self._origin(frame) in (Origin.STANDARD, Origin.TRUSTED):
            frame = frame.f_back
        return frame is not None and self._origin(frame) is Origin.USER
