"""What the store needs of a place to keep files, and the choice of one by its URL."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import BinaryIO, Protocol

from paradev.checkpoints.local_folder import LocalFolder
from paradev.checkpoints.remote_folder import RemoteFolder, RenamingFolder
from paradev.status import FailedPreconditionError, InvalidArgumentError

# Only what opens like one of these is a URL. Anything else is a path, whatever it holds.
_CACHES = "(?:(?:blockcache|simplecache|filecache|cached)::)*"
_SCHEME = r"[A-Za-z][\w+.-]*"
_REMOTE_URL = re.compile(rf"(?:{_SCHEME}::)*(?!file://|local://){_SCHEME}://")
_LOCAL_OPENING = re.compile(rf"{_CACHES}(?:(?:file|local):(?://|(?=/)))?")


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
