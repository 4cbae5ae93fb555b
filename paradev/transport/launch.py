"""What the launcher and the supervisor tell a rank, and what it tells them."""

import contextlib
import json
import os
from pathlib import Path

_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "a PMI launcher, such as MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}
# Launchers that do not say how many ranks they started still leave one of these.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_PORT", "PALS_RANKID", "ALPS_APP_PE")


def launched_size() -> tuple[str, int] | None:
    """The launcher that started this process and its number of ranks, if it says."""
    for variable, launcher in _SIZE_VARIABLES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


def is_launched() -> bool:
    return launched_size() is not None or any(name in os.environ for name in _RANK_VARIABLES)


def is_supervised() -> bool:
    # A rank's subprocess inherits the variable, but not the pipe.
    return Path(f"/proc/self/fd/{os.environ.get('PARADEV_SUPERVISOR_FD')}").is_fifo()


def grace_seconds() -> float:
    """How long a failed rank stays, so that its peers can catch their errors."""
    return float(os.environ.get("PARADEV_GRACE", 15))


def tell_supervisor(event: str, **details: object) -> None:
    if is_supervised():
        line = json.dumps({"event": event, **details}) + "\n"
        with contextlib.suppress(BrokenPipeError):  # The job is being ended anyway.
            os.write(int(os.environ["PARADEV_SUPERVISOR_FD"]), line.encode())


def spares() -> int:
    """How many of the launched ranks, the last ones, wait to replace a lost rank."""
    return int(os.environ.get("PARADEV_SPARES", 0)) if is_supervised() else 0


def restarts() -> int:
    return int(os.environ.get("PARADEV_RESTARTS", 0)) if is_supervised() else 0
