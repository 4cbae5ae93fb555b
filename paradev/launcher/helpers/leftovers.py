"""Removes the files that a job would leave on a host: its folders, and MPI's shared memory."""

import contextlib
import fcntl
import os
import shutil
import signal
from collections.abc import Iterator

_SHARED_MEMORY = "/dev/shm"
_PREFIXES = ("mpich_shm_", "mpich_vci_", "mpich_shar_", "Intel_MPI_", "ucx_shm_posix_")


class FolderError(OSError):
    """A temporary folder could not be made."""


def private_folder(
    resources: contextlib.ExitStack, parent: str | None = None, mark: str = ""
) -> str:
    """Makes a folder that goes when `resources` is closed, or at `remove_marked`."""
    import tempfile  # The launcher parent would pay for it at every start.

    try:
        folder = tempfile.mkdtemp(prefix=f"paradev-{mark}", dir=parent)
    except OSError as error:
        raise FolderError(str(error)) from error
    resources.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def memory_folder(resources: contextlib.ExitStack, mark: str = "") -> str | None:
    """Makes a private folder in shared memory, if this host has any."""
    is_usable = os.access(_SHARED_MEMORY, os.W_OK)
    return private_folder(resources, _SHARED_MEMORY, mark) if is_usable else None


def remove_marked(mark: str) -> None:
    """Removes the folders that a process which was killed has made with that mark."""
    import glob
    import tempfile

    with contextlib.suppress(FileNotFoundError):  # There is no temporary folder.
        for parent in _SHARED_MEMORY, tempfile.gettempdir():
            for name in glob.glob(f"paradev-{mark}*", root_dir=parent):
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)


@contextlib.contextmanager
def removing_segments() -> Iterator[None]:
    """Removes the shared memory that killed ranks leave. They must have gone by the block's end.

    Open MPI can be told to use the job's folder. The others cannot, and their names say nothing of
    the job, so what marks a leftover is that it is new, ours, and in use by nobody.
    """
    before = _segments()
    try:
        yield
    finally:
        for path in _segments() - before:
            with contextlib.suppress(OSError):
                _remove_if_unused(path)


def _segments() -> set[str]:
    try:
        names = os.listdir(_SHARED_MEMORY)
    except OSError:
        return set()
    return {os.path.join(_SHARED_MEMORY, name) for name in names if name.startswith(_PREFIXES)}


def _remove_if_unused(path: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # By default a broken lease kills.
            # This fails while any other process, in any namespace, has the file open or mapped.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
