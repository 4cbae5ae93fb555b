"""Noticing processes that torch's launchers started, which to MPI are each a job of one.

Their variables are inherited by subprocesses and by jobs that those launch. So the variables alone
prove nothing: what counts is which ancestor set them.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from paradev.process import launch
from paradev.status import FailedPreconditionError

_TORCHRUNS = ("TORCHELASTIC_RUN_ID", "RANK")
_MPIS = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


def check_world() -> None:
    """Refuses to take one of torchrun's several workers for a whole job."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdigit() or int(size) < 2 or launch.is_supervised():
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if _is_worker():
            raise FailedPreconditionError(
                f"torchrun started {size} processes, but they are not MPI's ranks, so each would "
                f"be a job of one and do all the work. Run `paradev run -n {size} SCRIPT` or "
                f"`mpirun -n {size} python SCRIPT` in place of torchrun."
            )
    elif not launch.is_launched() and "PARADEV_SUPERVISOR_FD" not in os.environ:
        _warn_of_being_alone(size)


def environment_at_start(pid: int) -> dict[str, str]:
    """It is empty for a process that has gone, or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


@functools.cache
def _warn_of_being_alone(size: str) -> None:
    logging.getLogger("paradev").warning(
        "paradev: WORLD_SIZE is %s, but no MPI launcher started this process, so it is a job of "
        "one. For several ranks, run `paradev run -n %s SCRIPT`. For one, unset WORLD_SIZE.",
        *(size, size),
    )


def _is_worker() -> bool:
    """Whether only wrappers, such as a shell script, stand between torchrun and this process."""
    pid = os.getppid()
    while _agrees(environment := environment_at_start(pid), _MPIS):
        if not _agrees(environment, _TORCHRUNS):
            return True
        if Path(f"/proc/{pid}/exe").resolve().name.startswith("python"):
            return False
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def _agrees(environment: Mapping[str, str], names: Iterable[str]) -> bool:
    return all(environment.get(name) == os.environ.get(name) for name in names)
