"""Pieces of a State as bytes, and their way from rank to rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from paradev.checkpoints import Encoded
from paradev.executor.context import Context
from paradev.process.ids import Rank
from paradev.recovery.safe_points.protocol import Piece
from paradev.values.arrays import Bytes, byte_chunks

_LENGTH_BYTES = 8
# What a rank sends to one peer at a time, so that moving any amount takes little memory.
_BATCH_BYTES = 2**20
_NOTHING = np.empty(0, np.uint8)


class Packed(NamedTuple):
    """The bytes of a piece, which are read only when they are asked for."""

    size: int
    chunks: Callable[[], Iterable[Bytes]]


UNCHANGED = Packed(0, lambda: [_NOTHING])
"""Stands for a piece that its holder has from the last safe point. No other is empty."""


class Fragment(NamedTuple):
    """The bytes from `start` on, of a piece of that `size`."""

    piece: Piece
    size: int
    start: int
    data: Bytes


def pack(encoded: Encoded) -> Packed:
    sizes = {name: array.nbytes for name, array in encoded.arrays.items()}
    head = pickle.dumps((encoded.tree, sizes), 5)
    head = len(head).to_bytes(_LENGTH_BYTES, "little") + head

    def chunks() -> Iterator[Bytes]:
        yield np.frombuffer(head, np.uint8)
        for array in encoded.arrays.values():
            yield from byte_chunks(array)

    return Packed(len(head) + sum(sizes.values()), chunks)


def unpack(data: Bytes) -> Encoded:
    """Undoes `pack`. The arrays are views of `data`, which decoding copies."""
    at = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].data, "little")
    tree, sizes = pickle.loads(data[_LENGTH_BYTES:at].data)
    arrays = {}
    for name, size in sizes.items():
        arrays[name], at = data[at : at + size], at + size
    return Encoded(tree, arrays)


def fragments(pieces: Mapping[Piece, Packed]) -> Iterator[Fragment]:
    for piece, packed in pieces.items():
        start = 0
        for chunk in packed.chunks():
            for at in range(0, len(chunk) or 1, _BATCH_BYTES):
                yield Fragment(piece, packed.size, start + at, chunk[at : at + _BATCH_BYTES])
            start += len(chunk)


def assembled(arriving: Iterable[Fragment]) -> Iterator[tuple[Piece, Bytes]]:
    """Yields each piece as soon as it is whole."""
    partial: dict[Piece, Bytes] = {}
    for piece, size, start, data in arriving:
        if not start:
            partial[piece] = np.empty(size, np.uint8)
        partial[piece][start : start + len(data)] = data
        if start + len(data) == size:
            yield piece, partial.pop(piece)


def swap(context: Context, outgoing: Mapping[Rank, Mapping[Piece, Packed]]) -> Iterator[Fragment]:
    """Sends pieces to other ranks, and yields what they send. All ranks run it to its end."""
    streams = {rank: _Stream(pieces) for rank, pieces in outgoing.items()}
    goes_on = True
    while goes_on:
        batches = {rank: stream.take() for rank, stream in streams.items()}
        has_more = any(stream.has_more for stream in streams.values())
        sent = [(has_more, batches.get(rank)) for rank in range(context.size)]
        received = context.device.all_to_all(sent, parts=True, name="pieces")
        goes_on = any(more for more, _ in received)
        for labels, data in (batch for _, batch in received if batch):
            at = 0
            for piece, size, start, length in pickle.loads(labels.data):
                yield Fragment(piece, size, start, data[at : at + length])
                at += length


class _Stream:
    """Cuts the pieces for one peer into batches."""

    def __init__(self, pieces: Mapping[Piece, Packed]) -> None:
        self._rest = fragments(pieces)
        self._next = next(self._rest, None)

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def take(self) -> tuple[Bytes, Bytes] | None:
        """Gives the labels and the bytes of some fragments. Only arrays go to one rank alone."""
        batch: list[Fragment] = []
        size = 0
        while self._next and size + len(self._next.data) <= _BATCH_BYTES:
            batch.append(self._next)
            size += len(self._next.data)
            self._next = next(self._rest, None)
        if not batch:
            return None
        labels = pickle.dumps([(*each[:3], len(each.data)) for each in batch], 5)
        data = np.concatenate([each.data for each in batch]) if batch[1:] else batch[0].data
        return np.frombuffer(labels, np.uint8), data
