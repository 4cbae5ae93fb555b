"""A folder behind an fsspec plugin, such as an object store."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

_READ_AHEAD_BYTES = 4 * 2**20


class RemoteFolder:
    """Files appear by fsspec's transactions. `cache` is `origin`, or caches chained before it."""

    def __init__(self, origin: Any, cache: Any, path: str) -> None:
        self.location: str = origin.unstrip_protocol(path)
        self._origin = origin
        self._cache = cache
        self._path = path

    def sizes(self) -> dict[str, int]:
        self._origin.invalidate_cache()  # other processes write here too
        entries = self._origin.ls(self._path, detail=True)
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
        self._origin.makedirs(self._path, exist_ok=True)
        path = posixpath.join(self._path, name)
        with self._origin.transaction, self._origin.open(path, "wb") as file:
            yield file

    def remove(self, name: str) -> None:
        self._origin.rm_file(posixpath.join(self._path, name))
