"""Keeps a rank's child from starting MPI in the rank's place, where it would wait for ever."""

import os
import sys

from paradev.process import launch
from paradev.status import FailedPreconditionError

_HOLDER = "PARADEV_MPI_STARTED_BY"


def take_our_place(is_running: bool) -> None:
    """A launcher admits one process for each rank. `is_running` says that it has admitted us."""
    if not launch.is_launched():
        return
    holder = os.environ.get(_HOLDER)
    # Further descendants may be the ranks of another job.
    is_child = holder and (holder == str(os.getppid()) or _is_from_multiprocessing())
    if is_child and not is_running:
        raise FailedPreconditionError(
            f"a child of a rank (pid {holder}) tried to open a device, but only the rank itself "
            "can. If it is a worker of multiprocessing or of a DataLoader, put the script's work "
            'under `if __name__ == "__main__":`. From Python 3.14, such workers import the script.'
        )
    os.environ[_HOLDER] = str(os.getpid())


def _is_from_multiprocessing() -> bool:
    if (module := sys.modules.get("multiprocessing")) is None:
        return False
    # While it imports the script, a child does not know its parent yet.
    return bool(module.parent_process()) or hasattr(module.current_process(), "_inheriting")
