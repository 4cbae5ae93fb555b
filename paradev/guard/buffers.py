"""Reads mpi4py's ways of giving a buffer, such as `[array, (counts, displacements), MPI.INT]`.

Where mpi4py would refuse one, this raises too. Its errors are never shown: the caller then leaves
the call to mpi4py, which has its own.
"""

from __future__ import annotations

import contextlib
from itertools import accumulate
from operator import index
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from paradev.guard.signatures import Signature, signature_of
from paradev.values.arrays import Bytes

_NOTHING = np.empty(0, np.uint8)


class Block(NamedTuple):
    """What goes to one rank, or comes from one."""

    items: int
    type: Signature
    data: Bytes | None
    """None unless it lies in one piece, where this processor can reach it."""

    @property
    def size(self) -> int:
        return self.items * self.type.size


class _Buffer:
    def __init__(self, given: Any, is_written: bool) -> None:
        self._given, self.size = given, 0
        self._memory: Bytes | None = None
        if given is None or given is MPI.BOTTOM:
            return
        is_fortran = isinstance(given, np.ndarray) and given.flags.fnc
        found = MPI.buffer(given.T if is_fortran else given)
        require(not (is_written and found.readonly))
        self.size = found.nbytes
        with contextlib.suppress(BufferError):  # It is on a GPU.
            found.cast("B")
            # A rank that keeps its own block names it as an output, though nothing is written.
            writable: Any = MPI.buffer.fromaddress(found.address, self.size)
            self._memory = np.frombuffer(writable, np.uint8)

    def signature(self, datatype: Any) -> Signature:
        if datatype is None:
            datatype = self._typecode()
        if isinstance(datatype, str):
            datatype = MPI.Datatype.fromcode(datatype)
        require(isinstance(datatype, MPI.Datatype))
        return signature_of(datatype)

    def _typecode(self) -> str | MPI.Datatype:
        given = self._given
        require(given is not None and given is not MPI.BOTTOM)
        with contextlib.suppress(TypeError):
            return memoryview(given).format.lstrip("@<")
        # It offers DLPack or CUDA's interface, as the arrays of torch and CuPy do.
        name = str(getattr(given, "dtype", None)).removeprefix("torch.")
        # If only mpi4py can tell its type, it has to match anything.
        return np.dtype(name).char if name in np.sctypeDict else MPI.PACKED

    def items(self, of: Signature, start: int = 0) -> int:
        if start == self.size:
            return 0
        require(of.extent > 0 and (self.size - start) % of.extent == 0)
        return (self.size - start) // of.extent

    def block(self, items: int, of: Signature, start: int) -> Block:
        stop = start + items * of.size
        require(items >= 0)
        if stop == start:
            return Block(items, of, _NOTHING)
        if self._memory is None or not (of.is_dense and start >= 0 and stop <= self.size):
            return Block(items, of, None)
        return Block(items, of, self._memory[start:stop])


def require(is_legal: object) -> None:
    if not is_legal:
        raise ValueError("mpi4py will refuse this")


def c_int(value: Any) -> int:
    """Converts as mpi4py does an argument such as `root`, which may even be a float."""
    if isinstance(value, str | bytes):
        raise TypeError("an integer is required")
    return int(value)


def is_in_place(spec: object) -> bool:
    first = spec[0] if isinstance(spec, list | tuple) and spec else None  # as C gives it
    return spec is None or spec is MPI.IN_PLACE or first is MPI.IN_PLACE


def whole_block(spec: Any, is_written: bool, blocks: int = 1) -> Block:
    """Reads a buffer as one block, though its count may be that of one among several."""
    buffer, items, of, start = _even(spec, blocks, is_written)
    return buffer.block(items * blocks, of, start)


def even_blocks(spec: Any, blocks: int, is_written: bool) -> list[Block]:
    """Reads a buffer that holds so many blocks of one length."""
    buffer, items, of, start = _even(spec, blocks, is_written)
    return [buffer.block(items, of, start + n * items * of.extent) for n in range(blocks)]


def _even(spec: Any, blocks: int, is_written: bool) -> tuple[_Buffer, int, Signature, int]:
    given, items, offset, datatype = _fields(spec, (tuple, list))
    buffer = _Buffer(given, is_written)
    of = buffer.signature(datatype)
    start = 0 if offset is None else index(offset) * of.extent
    require(0 <= start <= buffer.size)
    if items is None:
        items, left = divmod(buffer.items(of, start), blocks)
        require(not left)
    require(given is not None or not items)
    return buffer, index(items), of, start


def uneven_blocks(spec: Any, blocks: int, is_written: bool) -> list[Block]:
    """Reads the buffer of a call such as `Gatherv`."""
    given, counts, offsets, datatype = _fields(spec, (tuple,))
    buffer = _Buffer(given, is_written)
    of = buffer.signature(datatype)
    if counts is None:
        each, left = divmod(buffer.items(of), blocks)
        counts = [each + (n < left) for n in range(blocks)]
    counts = integers([counts] * blocks if np.ndim(counts) == 0 else counts, blocks)
    if offsets is None:
        offsets = [0, *accumulate(counts)][:-1]
    elif np.ndim(offsets) == 0:
        offsets = [offsets * n for n in range(blocks)]
    places = zip(counts, integers(offsets, blocks), strict=True)
    return [buffer.block(items, of, offset * of.extent) for items, offset in places]


def mixed_blocks(spec: Any, blocks: int, is_written: bool) -> list[Block]:
    """Reads the buffer of a call such as `Alltoallw`, whose displacements are in bytes."""
    given, *layout, datatypes = spec
    counts, starts = layout[0] if len(layout) == 1 else layout or (None, None)
    if counts is None and starts is None:
        require(given is not None and given is not MPI.BOTTOM)
        counts, starts = [1] * blocks, [0] * blocks
    buffer = _Buffer(given, is_written)
    fields = zip(integers(counts, blocks), datatypes, integers(starts, blocks), strict=True)
    return [
        buffer.block(items, signature_of(datatype if items else MPI.BYTE), start)
        for items, datatype, start in fields
    ]


def integers(values: Any, length: int) -> list[int]:
    require(len(values) == length)
    return list(map(index, values))


def _fields(spec: Any, pairs: tuple[type, ...]) -> tuple[Any, Any, Any, Any]:
    """Gives the buffer, the count, the displacement and the datatype, with None for the unsaid."""
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    if len(spec) == 4:
        return spec[0], spec[1], spec[2], spec[3]
    if len(spec) == 2 and isinstance(spec[1], MPI.Datatype | str):
        return spec[0], None, None, spec[1]
    given, layout, datatype = [*spec, None] if len(spec) == 2 else spec
    place: Any = layout if isinstance(layout, pairs) else (layout, None)
    count, offset = place
    return given, count, offset, datatype
