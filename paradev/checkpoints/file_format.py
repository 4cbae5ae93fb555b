"""The bytes of a checkpoint file. docs/reference/formats.md specifies them.

The file is valid safetensors, but is written here: that library can neither stream to an open
file nor hash on the way. There are two checksums. The header has its own, so that a flipped bit
is never taken for a newer version, nor a damaged size for memory to allocate. The whole file's
comes last, so that saving is one pass, to a store that cannot seek.
"""

from __future__ import annotations

import io
import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import xxhash

from paradev.checkpoints.codec import Decoder, Encoded, NewerFormatError, encode
from paradev.checkpoints.tables import Table, dump_table, parse_table
from paradev.native import _scans
from paradev.status import InvalidArgumentError
from paradev.values.arrays import CHUNK_BYTES, Array, Bytes, byte_chunks

VERSION = 2
"""That of a manifest. A checkpoint without blocks has version 1, which every release reads."""

LENGTH_BYTES = 8
_MAGIC = b'{"__metadata__":{"format":"paradev-checkpoint","header_checksum":"'
_HEADER_CHECKSUM_DIGITS = 32
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHECKSUM_NAME = "__checksum__"
_CHECKSUM_BYTES = 16
_MAX_MEMBERS = 2**20

_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}

# Saves keep to these limits too, so that what is saved can be loaded.
MAX_TENSORS = 750_000  # More than a header of honest entries has room for.
MAX_PUNCTUATION = 20_000_000


@dataclass(frozen=True)
class Snapshot:
    """A job's state at one step.

    `per_rank` and `member_notes` are keyed by member id. To be saved, their values may be `Encoded`
    already, under the paths `("per_rank", member)` and `("member_notes", member)`.
    """

    step: int
    seed: int
    fields: dict[str, Any]
    per_rank: dict[int, Any]
    notes: dict[str, Any] = field(default_factory=dict)
    """What is known of the fields and the run, beyond the values. Early releases wrote none."""
    member_notes: dict[int, Any] = field(default_factory=dict)
    short_of: tuple[int, ...] = ()
    """If `per_rank` lacks members that the run has lost, all those that it began with."""
    blocks: Table | None = None


@dataclass(frozen=True)
class EncodedSnapshot:
    """A `Snapshot` as JSON and arrays. It can be written while the original's containers change."""

    step: int
    tree: str
    notes: str
    short_of: tuple[int, ...]
    arrays: dict[str, Array]
    blocks: str | None


def encode_snapshot(snapshot: Snapshot) -> EncodedSnapshot:
    if type(snapshot.step) is not int or snapshot.step < 0:
        raise InvalidArgumentError(
            f"a checkpoint's step must be an int of 0 or more, not {snapshot.step!r}"
        )
    arrays: dict[str, Array] = {}

    def node(value: object, *path: Hashable) -> str:
        encoded = value if isinstance(value, Encoded) else encode(value, *path)
        arrays.update(encoded.arrays)
        return encoded.tree

    def by_member(part: str) -> str:
        items = getattr(snapshot, part).items()
        pairs = (f"[{node(member, part)},{node(value, part, member)}]" for member, value in items)
        return f'["dict",[{",".join(pairs)}]]'

    seed, fields = node(snapshot.seed, "seed"), node(snapshot.fields, "fields")
    tree = f'{{"seed":{seed},"fields":{fields},"per_rank":{by_member("per_rank")}}}'
    notes = (
        f'{{"notes":{node(snapshot.notes, "notes")},"member_notes":{by_member("member_notes")}}}'
    )
    blocks = dump_table(snapshot.blocks) if snapshot.blocks else None
    return EncodedSnapshot(snapshot.step, tree, notes, snapshot.short_of, arrays, blocks)


class DamagedFileError(Exception):
    """A file is not a whole checkpoint."""


class ForeignFileError(DamagedFileError):
    """A file has a checkpoint's name, but nothing shows that paradev wrote it."""


def write_checkpoint(file: BinaryIO, snapshot: EncodedSnapshot) -> None:
    """Writes a whole file in one pass, with no copy of an array that is in C order."""
    header, arrays = _lay_out(snapshot)
    hasher = xxhash.xxh3_128(header)
    file.write(header)
    for array in arrays.values():
        for chunk in byte_chunks(array):
            hasher.update(chunk.data)
            file.write(chunk.data)
    file.write(hasher.digest())


def file_size(snapshot: EncodedSnapshot) -> int:
    header, arrays = _lay_out(snapshot)
    return len(header) + sum(array.nbytes for array in arrays.values()) + _CHECKSUM_BYTES


def _lay_out(snapshot: EncodedSnapshot) -> tuple[bytes, dict[str, Array]]:
    # safetensors allows no gaps, so only this order aligns each tensor for readers that map it.
    arrays = dict(sorted(snapshot.arrays.items(), key=lambda item: -_alignment(item[1])))
    return _build_header(snapshot, arrays), arrays


def _alignment(array: Array) -> int:
    return array.itemsize if _safetensors_dtype(array) else 1


def _safetensors_dtype(array: Array) -> str | None:
    return None if array.dtype.str[0] == ">" else _SAFETENSORS_DTYPES.get(array.dtype.name)


def _build_header(snapshot: EncodedSnapshot, arrays: dict[str, Array]) -> bytes:
    entries: dict[str, object] = {
        "__metadata__": {
            "format": "paradev-checkpoint",
            "header_checksum": "",
            "version": str(VERSION if snapshot.blocks else 1),
            "step": str(snapshot.step),
            "tree": snapshot.tree,
            "notes": snapshot.notes,
            "short_of": " ".join(map(str, snapshot.short_of)),
            **({"blocks": snapshot.blocks} if snapshot.blocks else {}),
        }
    }
    offset = 0
    for name, array in {**arrays, _CHECKSUM_NAME: np.empty(_CHECKSUM_BYTES, np.uint8)}.items():
        dtype = _safetensors_dtype(array)
        entries[name] = {
            "dtype": dtype or "U8",
            "shape": array.shape if dtype else [array.nbytes],
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    rest = json.dumps(entries, separators=(",", ":")).encode().removeprefix(_MAGIC)
    rest += b" " * (-(len(_MAGIC) + _HEADER_CHECKSUM_DIGITS + len(rest)) % 8)
    header = _MAGIC + xxhash.xxh3_128_hexdigest(rest).encode() + rest
    check_header(header, f"step {snapshot.step}")
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def check_header(header: bytes, what: str) -> None:
    """Refuses to save what could not be loaded."""
    excess = excess_of(header)
    if len(header) > MAX_HEADER_BYTES:
        excess = f"{len(header)} bytes, and the limit is {MAX_HEADER_BYTES}"
    if excess:
        raise InvalidArgumentError(
            f"cannot store {what}: its structure and Python values take {excess}\n"
            "Keep long lists of numbers as numpy arrays, and long text as bytes."
        )


@dataclass(frozen=True)
class _Header:
    tree: str
    notes: str
    short_of: tuple[int, ...]
    sizes: dict[str, int]  # of the arrays, in file order
    blocks: Table | None


class CheckpointReader:
    """One pass over the file of `step`: the header on creation, then `load` or `verify`.

    Each raises DamagedFileError or NewerFormatError for a file that it cannot use.
    """

    def __init__(self, file: BinaryIO, step: int) -> None:
        self._file = file
        self._step = step
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self._hasher = xxhash.xxh3_128()
        text = self._read_header()
        with malformed_as_damage():
            self._header = self._parse_header(text, data_bytes=self._size - file.tell())

    @property
    def short_of(self) -> tuple[int, ...]:
        return self._header.short_of

    @property
    def blocks(self) -> Table | None:
        return self._header.blocks

    def load(self, template: object = None) -> Snapshot:
        with malformed_as_damage():
            tree, notes = json.loads(self._header.tree), json.loads(self._header.notes)
        buffers = {name: self._read(size) for name, size in self._header.sizes.items()}
        self._compare_checksum()
        decoder = Decoder(buffers, template)
        with malformed_as_damage():
            parts = {part: decoder.decode(node) for part, node in (tree | notes).items()}
            snapshot = Snapshot(self._step, short_of=self.short_of, blocks=self.blocks, **parts)
            nests = [*snapshot.per_rank.values(), *snapshot.member_notes.values()]
            if not all(
                isinstance(nest, dict) for nest in (snapshot.fields, snapshot.notes, *nests)
            ):
                raise TypeError("fields must be in a dict")
            return snapshot

    def verify(self) -> None:
        """Checks every byte, keeping none."""
        total = sum(self._header.sizes.values())
        for start in range(0, total, CHUNK_BYTES):
            self._read(min(CHUNK_BYTES, total - start))
        self._compare_checksum()

    def _read_header(self) -> bytes:
        opening = self._read(min(self._size, LENGTH_BYTES + len(_MAGIC))).tobytes()
        if not _MAGIC.startswith(opening[LENGTH_BYTES:]):
            raise ForeignFileError("it is not a paradev checkpoint")
        length = int.from_bytes(opening[:LENGTH_BYTES], "little")
        if not len(_MAGIC) <= length <= min(MAX_HEADER_BYTES, self._size - LENGTH_BYTES):
            raise DamagedFileError(f"it has {self._size} bytes and claims a header of {length}")
        rest = self._read(length - len(_MAGIC)).data
        stored = bytes(rest[:_HEADER_CHECKSUM_DIGITS])
        if stored != xxhash.xxh3_128_hexdigest(rest[_HEADER_CHECKSUM_DIGITS:]).encode():
            raise DamagedFileError("its header does not match its checksum")
        return _MAGIC + rest

    def _parse_header(self, text: bytes, data_bytes: int) -> _Header:
        if excess := excess_of(text):
            raise DamagedFileError(f"its header holds {excess}")
        entries = json.loads(text)
        metadata = entries.pop("__metadata__")
        version = int(metadata["version"])
        if version > (VERSION if "blocks" in metadata else 1):
            raise NewerFormatError(
                f"it has format version {version}, and this release reads 1, or 2 with blocks"
            )
        if int(metadata["step"]) != self._step:
            raise ForeignFileError(f"it holds step {metadata['step']}, not that of its name")
        tree, notes = metadata["tree"], metadata.get("notes", "{}")
        del entries[_CHECKSUM_NAME]
        sizes = {}
        offset = 0
        for name, entry in entries.items():
            start, end = map(int, entry["data_offsets"])
            if not offset == start <= end:
                raise DamagedFileError(f"its tensor {name!r:.200} is out of place")
            sizes[name], offset = end - start, end
        if data_bytes != offset + _CHECKSUM_BYTES:
            expected = self._size - data_bytes + offset + _CHECKSUM_BYTES
            raise DamagedFileError(f"it has {self._size} bytes and should have {expected}")
        short_of = tuple(map(int, metadata.get("short_of", "").split(maxsplit=_MAX_MEMBERS)))
        blocks = parse_table(metadata["blocks"]) if version == VERSION else None
        return _Header(tree, notes, short_of, sizes, blocks)

    def _read(self, size: int) -> Bytes:
        return read_hashed(self._file, size, self._hasher)

    def _compare_checksum(self) -> None:
        if self._file.read(_CHECKSUM_BYTES) != self._hasher.digest():
            raise DamagedFileError("its data does not match its checksum")


def read_hashed(file: BinaryIO, size: int, hasher: xxhash.xxh3_128) -> Bytes:
    buffer = np.empty(size, np.uint8)
    unfilled = buffer.data
    while unfilled:
        count = file.readinto(unfilled[:CHUNK_BYTES])  # type: ignore[attr-defined]
        if not count:
            raise DamagedFileError("it was cut short while being read")
        hasher.update(unfilled[:count])
        unfilled = unfilled[count:]
    return buffer


@contextmanager
def malformed_as_damage() -> Iterator[None]:
    """Reports a header that breaks the format as damage. Checksums only show it unchanged."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedFileError(f"its header is malformed: {error!r:.300}") from error


def excess_of(header: bytes) -> str | None:
    """Says what a header has too much of to be parsed in bounded memory, if anything."""
    if header.count(b'"data_offsets"') > MAX_TENSORS:
        return f"more than {MAX_TENSORS} tensors"
    if _scans.count_punctuation(header) > MAX_PUNCTUATION:
        return f"more than {MAX_PUNCTUATION} commas and opening brackets"
    return None
