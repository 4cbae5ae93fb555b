"""The bytes of one block in a part. With its `Place`, each can be read and verified alone."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from paradev.checkpoints.codec import Decoder, Encoded
from paradev.checkpoints.file_format import (
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    DamagedFileError,
    check_header,
    excess_of,
    malformed_as_damage,
    read_hashed,
)
from paradev.checkpoints.tables import Place
from paradev.values.arrays import CHUNK_BYTES, Bytes, byte_chunks


class Record:
    """A block that is ready to be written. It shares the block's arrays."""

    def __init__(self, encoded: Encoded, what: str) -> None:
        sizes = {name: array.nbytes for name, array in encoded.arrays.items()}
        header = json.dumps({"tree": encoded.tree, "sizes": sizes}, separators=(",", ":")).encode()
        check_header(header, what)
        self._opening = len(header).to_bytes(LENGTH_BYTES, "little") + header
        self._arrays = list(encoded.arrays.values())
        self._is_live = '"torch_tensor"' in encoded.tree or '"state_dict"' in encoded.tree
        self.size = len(self._opening) + sum(array.nbytes for array in self._arrays)
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk)
        self.checksum = hasher.hexdigest()

    def outlast_steps(self, copies_arrays: bool) -> None:
        """Copies what a step may change in place: torch's memory, and numpy's on request."""
        if copies_arrays or self._is_live:
            self._arrays = [np.concatenate(list(byte_chunks(a))) for a in self._arrays if a.nbytes]

    def chunks(self) -> Iterator[memoryview]:
        yield memoryview(self._opening)
        for array in self._arrays:
            yield from (chunk.data for chunk in byte_chunks(array))


@dataclass(frozen=True)
class Stored(Encoded):
    """A block that has been read and verified. Nothing else has its bytes, so none is copied."""

    where: str

    def decode(self, template: object = None) -> Any:
        """Gives the value and its notes, or raises DamagedFileError or NewerFormatError."""
        with _damage_at(self.where), malformed_as_damage():
            decoder = Decoder(dict(self.arrays), template, shares=True)
            value, notes = decoder.decode(json.loads(self.tree))
            return value, dict(notes)


def read_record(file: BinaryIO, place: Place, what: str) -> Stored:
    where = f"in {what}, in its part {place.part}"
    with _damage_at(where):
        return Stored(*_read_verified(file, place), where)


@contextmanager
def _damage_at(where: str) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        raise DamagedFileError(f"{where}, {error}") from None


def _read_verified(file: BinaryIO, place: Place) -> tuple[str, dict[str, Bytes]]:
    hasher = xxhash.xxh3_128()
    file.seek(place.offset)
    length = int.from_bytes(read_hashed(file, LENGTH_BYTES, hasher).data, "little")
    if length > min(MAX_HEADER_BYTES, place.size - LENGTH_BYTES):
        raise DamagedFileError(f"it has {place.size} bytes and claims a header of {length}")
    text = read_hashed(file, length, hasher).tobytes()
    if excess := excess_of(text):
        raise DamagedFileError(f"its header holds {excess}")
    with malformed_as_damage():
        header = json.loads(text)
        tree, sizes = str(header["tree"]), header["sizes"]
        if not all(type(size) is int and size >= 0 for size in sizes.values()):
            raise ValueError("a size is not a count")
        if LENGTH_BYTES + length + sum(sizes.values()) != place.size:
            raise ValueError("its arrays do not fill it")
    buffers = {name: read_hashed(file, size, hasher) for name, size in sizes.items()}
    if hasher.hexdigest() != place.checksum:
        raise DamagedFileError("its data does not match its checksum")
    for buffer in buffers.values():
        buffer.flags.writeable = False  # Or a State would copy the arrays that are views of it.
    return tree, buffers


def is_intact(file: BinaryIO, place: Place) -> bool:
    """Checks every byte of a block, keeping none."""
    hasher = xxhash.xxh3_128()
    file.seek(place.offset)
    for start in range(0, place.size, CHUNK_BYTES):
        hasher.update(file.read(min(CHUNK_BYTES, place.size - start)))
    return hasher.hexdigest() == place.checksum
