"""Reusing the memory of a step's old blocks for the next step's new ones.

A rollback needs the old blocks, so a commit frees them all at once. malloc hands that much back to
the system, and the page faults of the next step then take a third of a stencil's time.
"""

import contextvars
from collections.abc import Callable

from paradev.native import _native

# numpy keeps its allocator in a context variable, which is the only one that this call sets.
_inside = contextvars.Context().run(_native.call_recycling, contextvars.copy_context)
assert isinstance(_inside, contextvars.Context)
[(_ALLOCATOR, _RECYCLING)] = _inside.items()
_USUAL = contextvars.Context().run(_ALLOCATOR.get)


def start() -> Callable[[], object]:
    """Has this thread's new arrays use recycled memory, and gives the function that ends that."""
    before = _ALLOCATOR.get()
    if before is _USUAL:  # A program's own allocator may do more, such as pin its memory.
        _ALLOCATOR.set(_RECYCLING)
    return lambda: _ALLOCATOR.set(before)
