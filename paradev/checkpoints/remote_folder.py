"""A folder behind an fsspec plugin, such as an object store."""

import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

_READ_AHEAD_BYTES = 4 * 2**20
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 24 * 3600


class RemoteFolder:
    """Files appear by fsspec's transactions. `cache` is `origin`, or caches chained before it."""

    def __init__(self, origin: Any, cache: Any, path: str) -> None:
        self.location: str = origin.unstrip_protocol(path)
        self._origin = origin
        self._cache = cache
        self._path = path
        self._exists = False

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

    def open(self, name: str, *, cached: bool) -> BinaryIO:
        filesystem = self._cache if cached else self._origin
        path = posixpath.join(self._path, name)
        return cast(BinaryIO, filesystem.open(path, "rb", block_size=_READ_AHEAD_BYTES))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        denial = self._make()
        try:
            with self._whole_file(name) as file:
                yield file
        except FileNotFoundError as error:
            raise denial or error from None

    def remove(self, name: str) -> None:
        self._origin.rm_file(posixpath.join(self._path, name))

    def _make(self) -> PermissionError | None:
        """Keys that are limited to a prefix may write there, though not ask after the bucket."""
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


class RenamingFolder(RemoteFolder):
    """Arrow's filesystems, such as HDFS, have no transactions. Files appear by rename."""

    @contextmanager
    def _whole_file(self, name: str) -> Iterator[BinaryIO]:
        self._remove_abandoned_temporaries()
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
        """Without locks, only its age tells a dead writer's file from another job's."""
        with suppress(OSError):
            for entry in self._origin.ls(self._path, detail=True):
                name = posixpath.basename(entry["name"])
                is_temporary = name.startswith(".paradev-") and name.endswith(_PARTIAL)
                if is_temporary and time.time() - entry["mtime"].timestamp() > _ABANDONED_SECONDS:
                    self.remove(name)
