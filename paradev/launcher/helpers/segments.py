"""Removes the shared memory that MPI leaves when ranks are killed.

Open MPI can be told to use the job's folder. The others cannot, and their names say nothing of the
job, so what marks a leftover is that it is new, ours, and in use by nobody.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator

SHARED_MEMORY = "/dev/shm"
_PREFIXES = ("mpich_shm_", "mpich_vci_", "mpich_shar_", "Intel_MPI_", "ucx_shm_posix_")


@contextlib.contextmanager
def removing_leftovers() -> Iterator[None]:
    """The ranks must have gone by the end of the block."""
    before = _segments()
    try:
        yield
    finally:
        for path in _segments() - before:
            with contextlib.suppress(OSError):
                _remove_if_unused(path)


def _segments() -> set[str]:
    try:
        names = os.listdir(SHARED_MEMORY)
    except OSError:
        return set()
    return {os.path.join(SHARED_MEMORY, name) for name in names if name.startswith(_PREFIXES)}


def _remove_if_unused(path: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # By default a broken lease kills.
            # This fails while any other process, in any namespace, has the file open or mapped.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
