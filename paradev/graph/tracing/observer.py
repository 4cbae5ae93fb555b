"""Sees which code a trace runs, however it is reached, and reads the names in its bytecode."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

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

OnCode = Callable[[types.CodeType, dict[str, object] | None], None]
"""Takes code, and its globals if it is the user's."""


class Origin(enum.Enum):
    """This says whose a piece of code is, and so how far it is searched for captures."""

    USER = enum.auto()
    """Installed packages too, since nothing tells the user's own from the others."""
    STANDARD = enum.auto()
    TRUSTED = enum.auto()
    """A library whose results depend on its arguments alone."""
    PARADEV = enum.auto()
    MUTED = enum.auto()


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Gives the origin of the module that has these globals."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "paradev":
        return Origin.PARADEV
    if package == "lazy_loader":  # It imports a name of ours that the code is the first to use.
        return Origin.MUTED
    if package in _TRUSTED_PACKAGES:
        return Origin.TRUSTED
    file = namespace.get("__file__") or _STANDARD_FOLDER
    if package in sys.stdlib_module_names and file.startswith(_STANDARD_FOLDER):
        return Origin.MUTED if package in _MUTED_MODULES else Origin.STANDARD
    return Origin.USER


class CodeObserver:
    """This sees the calls of one thread, through Python's hook for profilers."""

    _on_code: OnCode

    def __init__(self) -> None:
        self.unknowable = ""
        """Something that the code has read, and that cannot be checked for changes."""
        self._origins: dict[int, tuple[Origin, object]] = {}
        self._told: dict[tuple[int, int], types.CodeType] = {}
        self._muted_by: types.FrameType | None = None

    @contextlib.contextmanager
    def observing(self, on_code: OnCode) -> Iterator[None]:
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
            del self._on_code  # Its owner has this observer, and the cycle would keep values alive.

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


# The names in a piece of code

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_ADDERS = ("append", "appendleft", "extend")
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "globals", "eval", "asdict", "astuple"}
_REFLECTION |= {"__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
# What follows `getattr` in `getattr(self.a, "b", None)`, which names its attribute after all.
_LITERAL_ARGUMENTS = re.compile(
    r"LOAD_(FAST\w*|DEREF|GLOBAL) (LOAD_ATTR )*LOAD_CONST (LOAD_(CONST|SMALL_INT) )?(PRE)?CALL\b"
)


class CodeNames(NamedTuple):
    """These are the names in a piece of code, sorted by what it does with them."""

    attributes: frozenset[str]
    """These include the strings that could be given to `getattr`."""
    globals: frozenset[str]
    assigned: frozenset[str]
    """Attributes that it sets."""
    only_written: frozenset[str]
    """Those that it only sets or updates, as in `calls += 1` or `self.log.append(x)`."""
    read: frozenset[str]
    imports: tuple[str, ...]
    """The modules that it imports, with their leading dots."""
    reflects: bool
    """Whether it can reach attributes that it does not name."""


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> CodeNames:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    attributes = [step for step in steps if step.opname in _ATTRIBUTE_LOADS]
    globals_ = [step for step in steps if step.opname in _GLOBAL_LOADS]
    loads = [*attributes, *globals_, *(step for step in steps if step.opname == "LOAD_DEREF")]
    # Every link of `self.counts["a"] += 1` begins at the column at which the whole target does.
    targets = {_start(step) for step in steps if step.opname in _STORES}
    targets |= {_start(step) for step in attributes if step.argval in _ADDERS}
    stores = [step for step in steps if step.opname in _STORES and step.argval]
    kept_lines = {_start(step)[0] for step in steps if step.opname.startswith("STORE_FAST")}
    written = {
        (line, step.argval)
        for step in (*loads, *stores)
        for line, column in [_start(step)]
        if column is not None and (line, column) in targets and line not in kept_lines
    }
    strings = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    read = strings | {s.argval for s in loads if (_start(s)[0], s.argval) not in written}
    return CodeNames(
        frozenset(strings | {step.argval for step in attributes}),
        frozenset(step.argval for step in globals_),
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(name for _, name in written) - read,
        frozenset(read),
        tuple(
            "." * steps[index - 2].argval + step.argval
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
        any(_reflects(steps, index) for index in range(len(steps))),
    )


def _reflects(steps: list[dis.Instruction], index: int) -> bool:
    step = steps[index]
    if step.opname not in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) or step.argval not in _REFLECTION:
        return False
    following = " ".join(later.opname for later in steps[index + 1 : index + 10])
    return not (step.argval in ("getattr", "hasattr") and _LITERAL_ARGUMENTS.match(following))


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    place = step.positions or dis.Positions()
    return place.lineno, place.col_offset
