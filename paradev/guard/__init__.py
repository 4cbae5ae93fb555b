"""Gives a program that was written for mpi4py the errors and the speed of paradev.

| Module | Its job |
|---|---|
| `hooks`, `__main__` | stepping in when an unedited program starts MPI |
| `runtime` | loading the rest, which needs a running MPI |
| `patches` | putting the guard's methods in mpi4py's classes |
| `company`, `communicators` | the state of the processes on one hub, and of one communicator |
| `claims`, `buffers`, `signatures`, `checks` | whether the ranks' calls match |
| `blocking`, `nonblocking`, `objects`, `creation` | the collectives |
| `waits`, `watcher`, `operations`, `accounts` | point-to-point calls and requests |

Importing this package loads none of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from paradev.status import InvalidArgumentError

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["wrap"]

C = TypeVar("C", bound="MPI.Comm")


def wrap(comm: C, *, timeout: float | None = None) -> C:
    """Gives a guarded communicator with the same handle, of a subclass of `comm`'s class.

    Every rank of `comm` must call it, and then use the result for its collectives. What is made
    from the result is guarded too. Its waits have no deadline, unless `timeout` gives the seconds.

    ```python
    import paradev.guard
    from mpi4py import MPI

    comm = paradev.guard.wrap(MPI.COMM_WORLD)
    assert comm.allreduce(1) == comm.size
    ```
    """
    from paradev.transport import mpi

    if not mpi.is_running():
        raise InvalidArgumentError(f"wrap takes a communicator of a running MPI, not {comm!r}")
    from paradev.guard import runtime

    return runtime.wrap(comm, timeout)
