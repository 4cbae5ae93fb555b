"""Steps in when an unedited program imports a library. It loads no library itself."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paradev.process import launch
from paradev_autoload import guarded, launched_ranks

Hook = Callable[[ModuleType], contextlib.AbstractContextManager[object]]
"""Gives the block in which a module's body runs."""

_RUNTIME = "paradev.guard.runtime"
# mpi4py prefers these to its `rc`. A program must accept a higher level than it has asked for.
_THREAD_SETTINGS = {"MPI4PY_RC_THREADS": "1", "MPI4PY_RC_THREAD_LEVEL": "multiple"}

is_installed = False
"""Whether the whole program is guarded, and not only what it wraps."""


def install() -> None:
    """Guards the program that is about to run. It starts nothing that the program does not."""
    global is_installed
    if is_installed:
        return
    is_installed = True
    _watcher.watch("mpi4py.MPI", _loading_mpi)
    guarded.turn_on(after_import)
    if launch.is_launched():  # A script for torchrun may read these before it imports torch.
        for name, value in launched_ranks().items():
            os.environ.setdefault(name, value)


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls back with a module when its body has run, or at once if it is loaded."""

    @contextlib.contextmanager
    def hook(module: ModuleType) -> Iterator[None]:
        yield
        callback(module)

    _watcher.watch(name, hook)


class _Watcher:
    """An import finder that leaves the finding to the others."""

    def __init__(self) -> None:
        self._hooks: defaultdict[str, list[Hook]] = defaultdict(list)
        self._finding: set[str] = set()

    def watch(self, name: str, hook: Hook) -> None:
        if module := sys.modules.get(name):
            with hook(module):
                return
        self._hooks[name].append(hook)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._load, loader.exec_module)
        return spec

    def _load(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            for hook in self._hooks.get(module.__name__, ()):
                stack.enter_context(hook(module))
            execute(module)


_watcher = _Watcher()


@contextlib.contextmanager
def _loading_mpi(mpi: Any) -> Iterator[None]:
    before = {name: os.environ[name] for name in _THREAD_SETTINGS if name in os.environ}
    os.environ.update(_THREAD_SETTINGS)
    try:
        yield
    finally:
        for name in _THREAD_SETTINGS:
            del os.environ[name]
        os.environ.update(before)
    if mpi.Is_initialized():
        _guard_world()
        return
    start = mpi.Init_thread

    def Init_thread(required: int = mpi.THREAD_MULTIPLE) -> int:
        provided: int = start(mpi.THREAD_MULTIPLE)
        _guard_world()
        return provided

    def Init() -> None:
        Init_thread()

    @atexit.register
    def warn_if_bypassed() -> None:
        if mpi.Is_initialized() and _RUNTIME not in sys.modules:
            print("paradev: a C library started MPI, so mpi4py was not guarded", file=sys.stderr)

    mpi.Init, mpi.Init_thread = Init, Init_thread


def _guard_world() -> None:
    importlib.import_module(_RUNTIME).guard_world()
