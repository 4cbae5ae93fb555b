"""Puts the guard's methods in mpi4py's own classes.

A subclass would not do. `pkl5`, `mpi4py.futures` and users call `MPI.Comm.Bcast(comm, ...)`, or
copy a handle into a class of their own, and a rank that slipped past the guard that way would never
meet its peers. In place, every type, identity and pickle also stays as it is.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

from paradev.guard import hooks
from paradev.native import _native
from paradev.transport import mpi

F = TypeVar("F", bound=Callable[..., object])
C = TypeVar("C", bound=MPI.Comm)

by_handle: dict[int, Any] = {}
"""The `Guarded` of each communicator that has one."""

_originals: dict[tuple[type, str], Any] = {}


class Wrapped(MPI.Comm):
    """Marks the objects that are guarded, in a program that is not so as a whole."""


_MARKER = MPI.Comm if hooks.is_installed else Wrapped


def guards(cls: type, name: str | None = None) -> Callable[[F], F]:
    """Has the method of that name call `function(guarded, comm, ...)` on a guarded communicator."""

    def install(function: F) -> F:
        method = name or function.__name__
        is_narrow = mpi.has_narrow_handles()
        dispatch = _native.Dispatch(raw(cls, method), function, by_handle, _MARKER, is_narrow)
        replace(cls, method, dispatch)
        return function

    return install


def replace(cls: type, name: str, value: object) -> None:
    """Sets an attribute of a class, also of one that Python holds to be immutable."""
    _originals[cls, name] = raw(cls, name)
    [attributes] = gc.get_referents(vars(cls))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def raw(cls: type, name: str) -> Any:
    """Gives what `cls.name` is without the guard."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    return _originals.get((owner, name)) or getattr(cls, name)


def is_marked(comm: MPI.Comm) -> bool:
    """Says whether this object's calls go to the guard, if its handle has a `Guarded`."""
    return isinstance(comm, _MARKER)


def wrapped(comm: C) -> C:
    """Gives an object for the same handle that is `Wrapped`, and still of its class."""
    if isinstance(comm, Wrapped):
        return comm
    cls: type = type(comm)
    twin: C = MPI.Comm.__new__(_wrapped_class(cls), comm)
    vars(twin).update(getattr(comm, "__dict__", {}))
    return twin


@functools.cache
def _wrapped_class(cls: type) -> Any:
    return type(cls.__name__, (Wrapped, cls), {"__module__": "paradev.guard"})
