"""What the store needs of a place to keep files, and the choice of one by its URL."""

import os
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

from paradev.recovery.checkpoints.local_folder import LocalFolder
from paradev.recovery.checkpoints.remote_folder import RemoteFolder
from paradev.status import FailedPreconditionError, InvalidArgumentError


class Folder(Protocol):
    """Each method but `create` raises FileNotFoundError if its folder or file is not there."""

    location: str

    def sizes(self) -> dict[str, int]:
        """The size of each file, by name."""

    def open(self, name: str, *, cached: bool) -> BinaryIO:
        """A file to read, through the location's cache if `cached`."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that appears whole and durable when the block ends, or never if it raises."""

    def remove(self, name: str) -> None:
        """Deletes a file."""


def folder_at(location: str | os.PathLike[str]) -> Folder:
    from fsspec.core import split_protocol, url_to_fs
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    if not isinstance(location, str | os.PathLike) or not location:
        raise InvalidArgumentError(f"checkpoint must be a path or a URL, not {location!r}")
    url = os.fspath(location)
    protocol = split_protocol(url.rpartition("::")[2])[0] or "file"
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
    if isinstance(origin, LocalFileSystem):
        return LocalFolder(path)
    return RemoteFolder(origin, filesystem, path)
