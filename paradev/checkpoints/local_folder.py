"""A folder on a mounted filesystem. fsspec's own local files are neither synced nor locked."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_PATTERN = ".paradev-" + "[0-9a-f]" * 16 + ".partial"
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LocalFolder:
    """Files appear by rename. A writer locks its temporary, so an unlocked one is a dead one's."""

    def __init__(self, path: str) -> None:
        self.location = path
        self._path = Path(path)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name in os.listdir(self._path):
            try:
                if (self._path / name).is_dir():
                    continue
                sizes[name] = (self._path / name).lstat().st_size
            except FileNotFoundError:
                # Another job pruned it. Listing it makes a reader look again, not find nothing.
                sizes[name] = 0
        return sizes

    def open(self, name: str, *, cached: bool) -> BinaryIO:
        return (self._path / name).open("rb")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        _make_folder(self._path)
        self._remove_abandoned_temporaries()  # first, as the new file may need their space
        with self._locked_temporary() as (path, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            path.rename(self._path / name)
        _sync_folder(self._path)

    def remove(self, name: str) -> None:
        (self._path / name).unlink()

    @contextmanager
    def _locked_temporary(self) -> Iterator[tuple[Path, BinaryIO]]:
        while True:
            path = self._path / f".paradev-{os.urandom(8).hex()}.partial"
            with path.open("xb") as file:
                try:
                    _lock(file)
                    # Another job may have found it unlocked just now, and removed it.
                    if path.exists():
                        yield path, file
                        return
                finally:
                    path.unlink(missing_ok=True)

    def _remove_abandoned_temporaries(self) -> None:
        for path in self._path.glob(_TEMPORARY_PATTERN):
            # An error means that it is locked, gone or another user's. NFS locks need "+".
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        # Lustre can be mounted without locks. Then nobody can take this file for abandoned.
        if error.errno not in _LOCKS_UNSUPPORTED:
            raise


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
