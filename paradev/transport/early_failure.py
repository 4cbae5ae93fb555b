"""Lets a rank that fails before it has started MPI end a plain launcher's job.

MPICH's launcher ignores such a rank, and its peers wait for ever. Open MPI 5's kills the peers, and
may deadlock if one is just connecting to it. Both cope with a rank that exits after MPI's start-up,
which lets no rank through until all have connected. So the failed rank goes through it first.
"""

import contextlib
import faulthandler
import os
from pathlib import Path

from paradev.process import launch
from paradev.status import FailedPreconditionError
from paradev.transport import mpi

# The parents of ranks: Open MPI 5's on the first host and on the others, and MPICH's.
_LAUNCHERS = {"prterun", "prted", "hydra_pmi_proxy"}
_LONGEST_WAIT_SECONDS = 1e6


def meet_peers() -> None:
    """Starts MPI, or exits with 1 if some peer has not done so within the grace period."""
    if not _is_a_launchers_child():
        return
    seconds = min(launch.grace_seconds(), _LONGEST_WAIT_SECONDS)
    if seconds <= 0:
        return
    with open(os.devnull, "w") as nowhere:
        # The one watchdog that needs neither the GIL nor a new Python thread during shutdown.
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
        try:
            with contextlib.suppress(FailedPreconditionError):
                mpi.start()
        finally:
            faulthandler.cancel_dump_traceback_later()


def _is_a_launchers_child() -> bool:
    """A rank's subprocess inherits the launcher's variables, and must not take the rank's place."""
    try:
        return Path(f"/proc/{os.getppid()}/comm").read_text().strip() in _LAUNCHERS
    except OSError:
        return False
