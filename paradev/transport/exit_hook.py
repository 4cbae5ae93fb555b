"""The exit handler, which `import paradev` installs so that it runs after those of the script.

This is all that has to happen at import, so the module loads nothing heavy. Once `lifetime` is
loaded, it takes the handler over. Until then only a rank that fails needs anything done.
"""

import atexit
import contextlib
import logging  # noqa: F401 (Its own exit handler closes the log, and so must run after ours.)
import os
import sys
from collections.abc import Callable

# The parents of ranks: Open MPI 5's on the first host and on the others, and MPICH's.
_LAUNCHERS = {"prterun", "prted", "hydra_pmi_proxy"}
_LONGEST_WAIT_SECONDS = 1e6

_successor: Callable[[], None] | None = None


def take_over(handler: Callable[[], None]) -> None:
    """Has `handler` run at exit in place of this module's, at the same place in the order."""
    global _successor
    _successor = handler


@atexit.register
def _at_exit() -> None:
    if _successor:
        _successor()
    elif is_failure(uncaught_exception()):
        fail_before_opening(may_start_mpi=True)


def is_failure(ending: BaseException | None) -> bool:
    """Says whether a script or a block that ended with this exception, or none, has failed."""
    if isinstance(ending, SystemExit):
        return ending.code not in (None, 0)
    return ending is not None and not isinstance(ending, GeneratorExit)


def uncaught_exception() -> BaseException | None:
    """Gives what ended the script. Python leaves it in `sys`, whoever has `sys.excepthook`."""
    trace = getattr(sys, "last_traceback", None)
    # pytest and prompts put exceptions there too, which have ended nothing.
    if trace is None or trace.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def fail_before_opening(*, may_start_mpi: bool) -> None:
    """Lets a rank that fails before it has any hub end a plain launcher's job.

    If it has not even started MPI, MPICH's launcher ignores it, and its peers wait for ever. Open
    MPI 5's kills the peers, and may deadlock if one is just connecting to it. Both cope with a rank
    that exits after MPI's start-up, which lets no rank through until all have connected. So the
    rank goes through it first, or exits with 1 if some peer has not come within the grace period.
    """
    import faulthandler

    from paradev.process import launch

    if not launch.is_launched():
        return
    from paradev.status import FailedPreconditionError
    from paradev.transport import mpi

    if mpi.is_running():
        if not mpi.must_finalise():
            mpi.abort_instead_of_finalising()  # Peers may be waiting to open their first device.
        return
    flush_output()
    if not (may_start_mpi and _is_a_launchers_child()):
        return
    if (seconds := min(launch.grace_seconds(), _LONGEST_WAIT_SECONDS)) <= 0:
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
        with open(f"/proc/{os.getppid()}/comm") as name:
            return name.read().strip() in _LAUNCHERS
    except OSError:
        return False
