"""Places to keep checkpoint files, in which a file appears whole or not at all."""

from __future__ import annotations

import errno
import fcntl
import os
import posixpath
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO, Protocol

from paradev.status import (
    Code,
    FailedPreconditionError,
    InvalidArgumentError,
    StatusError,
    error_for,
)

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# Only what opens like one of these is a URL. Anything else is a path, whatever it holds.
_CACHES = "(?:(?:blockcache|simplecache|filecache|cached)::)*"
_SCHEME = r"[A-Za-z][\w+.-]*"
_REMOTE_URL = re.compile(rf"(?:{_SCHEME}::)*(?!file://|local://){_SCHEME}://")
_LOCAL_OPENING = re.compile(rf"{_CACHES}(?:(?:file|local):(?://|(?=/)))?")

_TEMPORARY_PATTERN = ".paradev-" + "[0-9a-f]" * 16 + ".partial"
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_READ_AHEAD_BYTES = 4 * 2**20
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 24 * 3600

# Filesystem plugins raise OSError's subclasses without a number, so types are matched too.
_CODES_BY_TYPE: dict[type[Exception], Code] = {
    MemoryError: Code.RESOURCE_EXHAUSTED,
    PermissionError: Code.PERMISSION_DENIED,
    FileNotFoundError: Code.NOT_FOUND,
    FileExistsError: Code.FAILED_PRECONDITION,
    NotADirectoryError: Code.FAILED_PRECONDITION,
    TimeoutError: Code.DEADLINE_EXCEEDED,
}
_CODES_BY_ERRNO: dict[int | None, Code] = {
    errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
    errno.EDQUOT: Code.RESOURCE_EXHAUSTED,
    errno.EFBIG: Code.RESOURCE_EXHAUSTED,
    errno.EROFS: Code.PERMISSION_DENIED,
}


class Folder(Protocol):
    """What the store needs of a place to keep files.

    Each method that reads or changes what is there raises FileNotFoundError if it is not.
    """

    location: str

    def subfolder(self, name: str) -> Folder:
        """Gives a folder in this one, without touching either."""

    def sizes(self) -> dict[str, int]:
        """Gives the size of each file, by name."""

    def open(self, name: str, *, cached: bool, follows_links: bool = True) -> BinaryIO:
        """Opens a file to read, through the location's cache if `cached`."""

    def make(self) -> object:
        """Makes the folder, if it is not there."""

    def create(self, name: str, *, tidies: bool = True) -> AbstractContextManager[BinaryIO]:
        """Opens a file that appears whole and durable when the block ends, or never.

        If it `tidies`, it first removes what killed writers left. Ranks that write together must
        not, since a lock may be invisible from another host.
        """

    def rename(self, name: str, new_name: str) -> None:
        """Makes a file appear under a new name, whole and durable, and removes the old one."""

    def remove(self, name: str) -> None:
        """Deletes a file."""


def folder_at(location: str | os.PathLike[str]) -> Folder:
    """Gives the folder that a path or an fsspec URL names, without touching it."""
    if not isinstance(location, str | os.PathLike) or not location:
        raise InvalidArgumentError(f"checkpoint must be a path or a URL, not {location!r}")
    name = os.fsdecode(location)
    if _REMOTE_URL.match(name):
        return _remote_folder(name)
    if not isinstance(location, PurePath):
        name = _LOCAL_OPENING.sub("", name, count=1)
    return LocalFolder(os.path.join(os.getcwd(), os.path.expanduser(name)))


def _remote_folder(url: str) -> Folder:
    from fsspec.core import split_protocol, url_to_fs
    from fsspec.implementations.arrow import ArrowFSWrapper
    from fsspec.implementations.cached import CachingFileSystem

    protocol = split_protocol(url.rpartition("::")[2])[0]
    if not protocol:
        raise _misread(url, "::", "a link in a chain of URLs")
    try:
        # A transaction covers every write through an instance, so the origin's is not shared.
        filesystem, path = url_to_fs(url, **{protocol: {"skip_instance_cache": True}})
    except ImportError as error:
        raise FailedPreconditionError(f"cannot open the checkpoint folder: {error}") from error
    except ValueError as error:
        raise InvalidArgumentError(f"cannot open the checkpoint folder: {error}") from error
    origin = filesystem
    while isinstance(origin, CachingFileSystem):
        origin = origin.fs
    for mark in "?#":
        bare, options = url.partition(mark)[0], origin._get_kwargs_from_urls
        if bare != url and mark not in path and options(bare) == options(url):
            raise _misread(url, mark, "the end of the path, and ignores the rest")
    kind = RenamingFolder if isinstance(origin, ArrowFSWrapper) else RemoteFolder
    return kind(origin, filesystem, path)


def _misread(url: str, mark: str, meaning: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot keep checkpoints in {url}: fsspec takes {mark!r} for {meaning}, so runs could "
        "come to share a folder. Choose a name without it."
    )


class LocalFolder:
    """A folder on a mounted filesystem. fsspec's own local files are neither synced nor locked.

    Files appear by rename. A writer locks its temporary file, so an unlocked one is abandoned.
    """

    def __init__(self, path: str) -> None:
        self.location = path
        self._path = Path(path)

    def subfolder(self, name: str) -> Folder:
        return LocalFolder(os.path.join(self.location, name))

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

    def open(self, name: str, *, cached: bool, follows_links: bool = True) -> BinaryIO:
        extra = 0 if follows_links else os.O_NOFOLLOW
        return open(
            self._path / name, "rb", opener=lambda path, flags: os.open(path, flags | extra)
        )

    def make(self) -> None:
        _make_folder(self._path)

    @contextmanager
    def create(self, name: str, *, tidies: bool = True) -> Iterator[BinaryIO]:
        self.make()
        if tidies:
            self._remove_abandoned_temporaries()  # first, as the new file may need their space
        with self._locked_temporary() as (path, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            path.rename(self._path / name)
        _sync_folder(self._path)

    def rename(self, name: str, new_name: str) -> None:
        (self._path / name).rename(self._path / new_name)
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


class RemoteFolder:
    """A folder behind an fsspec plugin, such as an object store. Files appear by transactions.

    `cache` is `origin`, or the caches that are chained before it.
    """

    def __init__(self, origin: AbstractFileSystem, cache: AbstractFileSystem, path: str) -> None:
        self.location: str = origin.unstrip_protocol(path)
        self._origin = origin
        self._cache = cache
        self._path = path
        self._exists = False

    def subfolder(self, name: str) -> Folder:
        # It shares the filesystem, and so its transactions: write to one folder at a time.
        return type(self)(self._origin, self._cache, posixpath.join(self._path, name))

    def sizes(self) -> dict[str, int]:
        self._origin.invalidate_cache()  # other processes write here too
        self._exists = False
        entries = self._origin.ls(self._path, detail=True)
        self._exists = bool(entries)
        return {
            posixpath.basename(entry["name"]): entry["size"]
            for entry in entries
            if entry["type"] == "file"
        }

    def open(self, name: str, *, cached: bool, follows_links: bool = True) -> BinaryIO:
        self._origin.invalidate_cache()  # Another rank may have made it since the last listing.
        filesystem = self._cache if cached else self._origin
        path = posixpath.join(self._path, name)
        file: BinaryIO = filesystem.open(path, "rb", block_size=_READ_AHEAD_BYTES)
        return file

    @contextmanager
    def create(self, name: str, *, tidies: bool = True) -> Iterator[BinaryIO]:
        denial = self.make()
        if tidies:
            self._remove_abandoned_temporaries()
        try:
            with self._whole_file(name) as file:
                yield file
        except FileNotFoundError as error:
            raise denial or error from None

    def rename(self, name: str, new_name: str) -> None:
        try:  # Not `mv`, which takes marks in a name for a pattern.
            self._origin.cp_file(*(posixpath.join(self._path, each) for each in (name, new_name)))
        except NotImplementedError:
            with self.open(name, cached=False) as old, self._whole_file(new_name) as new:
                shutil.copyfileobj(old, new, _READ_AHEAD_BYTES)
        except OSError as error:
            if name in self.sizes():
                raise
            raise FileNotFoundError(name) from error  # SeaweedFS calls a missing source invalid.
        with suppress(FileNotFoundError):
            self.remove(name)

    def remove(self, name: str) -> None:
        self._origin.rm_file(posixpath.join(self._path, name))

    def make(self) -> PermissionError | None:
        """Makes the folder, or gives the denial: keys for one prefix may write there even so."""
        try:
            if not self._exists:
                self._origin.makedirs(self._path, exist_ok=True)
        except PermissionError as error:
            return error
        return None

    @contextmanager
    def _whole_file(self, name: str) -> Iterator[BinaryIO]:
        path = posixpath.join(self._path, name)
        with self._origin.transaction, self._origin.open(path, "wb") as file:
            yield file

    def _remove_abandoned_temporaries(self) -> None:
        """A transaction leaves none."""


class RenamingFolder(RemoteFolder):
    """Arrow's filesystems, such as HDFS, have no transactions. Files appear by rename."""

    @contextmanager
    def _whole_file(self, name: str) -> Iterator[BinaryIO]:
        temporary = posixpath.join(self._path, f".paradev-{name}{_PARTIAL}")
        try:
            with self._origin.open(temporary, "wb") as file:
                yield file
            self._origin.mv(temporary, posixpath.join(self._path, name))
        except BaseException:
            with suppress(OSError):
                self._origin.rm_file(temporary)
            raise

    def _remove_abandoned_temporaries(self) -> None:
        """Removes old temporaries. Without locks, only age tells that a writer is dead."""
        with suppress(OSError):
            for entry in self._origin.ls(self._path, detail=True):
                name = posixpath.basename(entry["name"])
                is_temporary = name.startswith(".paradev-") and name.endswith(_PARTIAL)
                if is_temporary and time.time() - entry["mtime"].timestamp() > _ABANDONED_SECONDS:
                    self.remove(name)


@contextmanager
def storage_errors(action: str, *passed: type[Exception]) -> Iterator[None]:
    """Turns whatever a filesystem raises into a StatusError that says "cannot `action`".

    Exceptions of the types `passed` stay as they are.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (StatusError, *passed)):
            raise
        cause = f"{type(error).__name__}: {error}"
        raise error_for(_code_of(error), f"cannot {action}: {cause}") from error


def _code_of(error: Exception) -> Code:
    for error_type, code in _CODES_BY_TYPE.items():
        if isinstance(error, error_type):
            return code
    # Never UNAVAILABLE, even for a server that is down: that code tells the caller to shrink.
    return _CODES_BY_ERRNO.get(getattr(error, "errno", None), Code.UNKNOWN)
