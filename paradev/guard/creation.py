"""Making and freeing communicators. What is made from a guarded one is guarded."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from paradev.guard.communicators import Guarded
from paradev.guard.patches import Wrapped, guards, raw, wrapped


def _guard_maker(cls: type, name: str) -> None:
    make = raw(cls, name)

    @guards(cls, name)
    def method(guarded: Guarded, comm: MPI.Comm, *args: Any, **kwargs: Any) -> MPI.Comm:
        child: MPI.Comm = make(comm, *args, **kwargs)
        is_guarded = guarded.adopt(child)
        return wrapped(child) if is_guarded and isinstance(comm, Wrapped) else child


for _name in "Dup", "Clone", "Split", "Split_type", "Create":
    _guard_maker(MPI.Comm, _name)
_guard_maker(MPI.Intracomm, "Create_cart")
