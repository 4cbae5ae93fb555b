"""What each collective on buffers sends and expects, read from the arguments of mpi4py's method.

A reader takes the `Guarded`, the communicator and those arguments. It raises for a call that
mpi4py or MPI will refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from mpi4py import MPI

from paradev.guard.buffers import (
    Block,
    c_int,
    even_blocks,
    integers,
    is_in_place,
    mixed_blocks,
    require,
    uneven_blocks,
    whole_block,
)
from paradev.guard.checks import Claim, Edge, name_of
from paradev.guard.communicators import Guarded
from paradev.native import _native
from paradev.values.arrays import Array

Layout = Callable[[Any, int, bool], list[Block]]

KERNELS = {
    "SUM": "sum",
    "PROD": "prod",
    "MIN": "min",
    "MAX": "max",
    "LAND": "all",
    "LOR": "any",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}
"""paradev's op for each of MPI's that it has."""


class Rooted:
    """Who takes part in a call with a root. On an intercommunicator, only one side can name it."""

    def __init__(self, guarded: Guarded, root: int) -> None:
        root = c_int(root)
        is_aside = guarded.is_inter and root in (MPI.ROOT, MPI.PROC_NULL)
        require(is_aside or 0 <= root < len(guarded.targets))
        self.is_root = root == (MPI.ROOT if guarded.is_inter else guarded.rank)
        self.others: Sequence[int] = guarded.target_places if self.is_root else ()
        """The places that this rank deals with as the root."""
        self.root: Sequence[int] = () if is_aside else [guarded.target_places[root]]
        """The root's place, if this rank deals with it."""
        self.facts: dict[str, int | str] = {} if guarded.is_inter else {"root": root}


def _edges(places: Sequence[int], layout: Layout, spec: Any, is_written: bool) -> list[Edge]:
    """Reads a buffer with a block for each place. Without places, mpi4py ignores it."""
    return list(zip(places, layout(spec, len(places), is_written), strict=True)) if places else []


def _single(spec: Any, blocks: int, is_written: bool) -> list[Block]:
    """The layout of a buffer whose one block serves every place."""
    return [whole_block(spec, is_written)] * blocks


def _move(
    guarded: Guarded,
    sends: list[Edge],
    receives: list[Edge],
    facts: dict[str, int | str] | None = None,
    *,
    is_common: bool = False,
    is_swap: bool = False,
) -> Claim:
    """A swap sends from the memory that it fills. In a common move, all get the same blocks."""
    claim = Claim(facts or {}, sends, receives)
    inputs, outputs = _by_place(sends), _by_place(receives)
    if inputs is None or outputs is None:
        return claim
    kept = outputs.get(guarded.place)
    read = {id(data): data for data in inputs.values() if data is not kept}
    if not is_swap and _native.overlap(list(read.values()), list(outputs.values())):
        return claim

    def transfer(carrier: _native.Carrier) -> None:
        places = range(len(guarded.members))
        given = {place: data.copy() for place, data in inputs.items()} if is_swap else inputs
        targets = [guarded.place] if is_common and not guarded.is_inter else places
        carrier.move(_streams(given, targets), _streams(outputs, places))

    claim.transfer = transfer
    return claim


def _by_place(edges: list[Edge]) -> dict[int, Array] | None:
    """None if a block is not plain, or if neighbours are joined more than once."""
    found: dict[int, Array] = {p: block.data for p, block in edges if block.data is not None}
    return found if len(found) == len(edges) else None


def _streams(arrays: dict[int, Array], places: Iterable[int]) -> list[list[Array]]:
    return [[arrays[place]] if place in arrays else [] for place in places]


def barrier(guarded: Guarded, comm: MPI.Comm) -> Claim:
    return Claim(transfer=lambda carrier: None)


def bcast(guarded: Guarded, comm: MPI.Comm, buf: Any, root: int = 0) -> Claim:
    rooted = Rooted(guarded, root)
    sends = _edges(rooted.others, _single, buf, False)
    if rooted.is_root and not guarded.is_inter:
        receives = [sends[guarded.place]]
    else:
        receives = _edges(rooted.root, _single, buf, True)
    return _move(guarded, sends, receives, rooted.facts, is_common=True)


def gather(
    layout: Layout, guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0
) -> Claim:
    rooted = Rooted(guarded, root)
    receives = _edges(rooted.others, layout, recvbuf, True)
    if rooted.is_root and rooted.root and is_in_place(sendbuf):
        return _move(guarded, [receives[guarded.place]], receives, rooted.facts)
    return _move(guarded, _edges(rooted.root, _single, sendbuf, False), receives, rooted.facts)


def scatter(
    layout: Layout, guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0
) -> Claim:
    rooted = Rooted(guarded, root)
    sends = _edges(rooted.others, layout, sendbuf, False)
    if rooted.is_root and rooted.root and is_in_place(recvbuf):
        return _move(guarded, sends, [sends[guarded.place]], rooted.facts)
    return _move(guarded, sends, _edges(rooted.root, _single, recvbuf, True), rooted.facts)


def allgather(
    layout: Layout, guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any
) -> Claim:
    places = guarded.target_places
    receives = _edges(places, layout, recvbuf, True)
    if is_in_place(sendbuf) and not guarded.is_inter:
        sends = [(place, receives[guarded.place][1]) for place in places]
    else:
        sends = _edges(places, _single, sendbuf, False)
    return _move(guarded, sends, receives, is_common=True)


def alltoall(layout: Layout, guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> Claim:
    receives = _edges(guarded.target_places, layout, recvbuf, True)
    if is_in_place(sendbuf) and not guarded.is_inter:
        return _move(guarded, receives, receives, is_swap=True)
    return _move(guarded, _edges(guarded.target_places, layout, sendbuf, False), receives)


def neighbours(comm: MPI.Comm) -> tuple[list[int], list[int]]:
    """Gives the sources and the destinations, whatever class the communicator is of."""
    topocomm: Any = MPI.Comm.fromhandle(comm.handle)
    sources, destinations = topocomm.inoutedges
    return sources, destinations


def with_neighbours(
    sent_layout: Layout,
    layout: Layout,
    guarded: Guarded,
    comm: MPI.Comm,
    sendbuf: Any,
    recvbuf: Any,
) -> Claim:
    sources, destinations = neighbours(comm)
    sends, receives = (
        [edge for edge in edges if edge[0] != MPI.PROC_NULL]
        for edges in (
            _edges(destinations, sent_layout, sendbuf, False),
            _edges(sources, layout, recvbuf, True),
        )
    )
    return _move(guarded, sends, receives)


def ring(guarded: Guarded, block: Block, facts: dict[str, int | str]) -> Claim:
    """In a reduction all pass the same, which they do if each passes what the next rank does."""
    place, size = guarded.place, len(guarded.members)
    sends, receives = [((place + 1) % size, block)], [((place - 1) % size, block)]
    return Claim(facts, sends, receives, is_reduction=True)


def _reduction(guarded: Guarded, block: Block, op: MPI.Op, facts: dict[str, int | str]) -> Claim:
    require(isinstance(op, MPI.Op))
    return ring(guarded, block, {**facts, "op": name_of(op)})


def _operands(
    guarded: Guarded, op: MPI.Op, given: Block, kept: Block | None
) -> tuple[str, Array, list[Array]] | None:
    """Gives paradev's op, its input and its outputs, if it has a kernel for them."""
    kernel, dtype = KERNELS.get(name_of(op)), given.type.dtype
    if guarded.is_inter or kernel is None or dtype is None or given.data is None:
        return None
    if (dtype == np.bool_) != (kernel in ("all", "any")) or not _native.has_kernel(dtype, kernel):
        return None
    if kept and kept.data is None:
        return None
    values = given.data.view(dtype)
    outputs = [kept.data.view(dtype)] if kept and kept.data is not None else []
    if kept is not given and _native.overlap([values], outputs):
        return None
    return (kernel, values, outputs) if all(x.flags.aligned for x in (values, *outputs)) else None


def _both_buffers(guarded: Guarded, sendbuf: Any, recvbuf: Any) -> tuple[Block, Block]:
    kept = whole_block(recvbuf, True)
    if is_in_place(sendbuf) and not guarded.is_inter:
        return kept, kept
    given = whole_block(sendbuf, False)
    require((given.items, given.type) == (kept.items, kept.type))
    return given, kept


def _fold(
    guarded: Guarded, given: Block, kept: Block | None, op: MPI.Op, facts: dict[str, int | str]
) -> Claim:
    claim = _reduction(guarded, given, op, facts)
    if operands := _operands(guarded, op, given, kept):
        kernel, values, outputs = operands
        claim.transfer = lambda carrier: carrier.reduce(0, kernel, [[values]], [outputs])
    return claim


def allreduce(
    guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM
) -> Claim:
    return _fold(guarded, *_both_buffers(guarded, sendbuf, recvbuf), op, {})


def reduce(
    guarded: Guarded,
    comm: MPI.Comm,
    sendbuf: Any,
    recvbuf: Any,
    op: MPI.Op = MPI.SUM,
    root: int = 0,
) -> Claim:
    rooted = Rooted(guarded, root)
    if guarded.is_inter:
        sends = _edges(rooted.root, _single, sendbuf, False)
        receives = _edges(rooted.others, _single, recvbuf, True)
        return Claim({}, sends, receives, op=name_of(op) if sends or receives else None)
    if rooted.is_root:
        return _fold(guarded, *_both_buffers(guarded, sendbuf, recvbuf), op, rooted.facts)
    return _fold(guarded, whole_block(sendbuf, False), None, op, rooted.facts)


def scan(
    is_exclusive: bool,
    guarded: Guarded,
    comm: MPI.Comm,
    sendbuf: Any,
    recvbuf: Any,
    op: MPI.Op = MPI.SUM,
) -> Claim:
    given, kept = _both_buffers(guarded, sendbuf, recvbuf)
    claim = _reduction(guarded, given, op, {})
    if operands := _operands(
        guarded, op, given, None if is_exclusive and not guarded.rank else kept
    ):
        kernel, values, outputs = operands
        claim.transfer = lambda carrier: carrier.scan(
            0, kernel, [[values]], [outputs], is_exclusive
        )
    return claim


def _fold_apart(
    guarded: Guarded, claim: Claim, given: Block, kept: Block, counts: list[int], op: MPI.Op
) -> Claim:
    """Gives the claim a transfer in which each rank gets its own count of the result."""
    if operands := _operands(guarded, op, given, kept):
        kernel, values, [output] = operands

        def transfer(carrier: _native.Carrier) -> None:
            # In place, the result goes to the start of the buffer, over another rank's input.
            parts = np.split(values.copy() if kept is given else values, list(accumulate(counts)))
            outputs = _streams({guarded.rank: output[: counts[guarded.rank]]}, range(len(counts)))
            carrier.reduce(0, kernel, [[part] for part in parts[:-1]], outputs)

        claim.transfer = transfer
    return claim


def reduce_scatter_block(
    guarded: Guarded, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM
) -> Claim:
    is_swap, size = is_in_place(sendbuf) and not guarded.is_inter, guarded.size
    given = whole_block(recvbuf if is_swap else sendbuf, is_swap, size)
    kept = given if is_swap else whole_block(recvbuf, True)
    require(is_swap or (kept.items * size, kept.type) == (given.items, given.type))
    claim = _reduction(guarded, given, op, {})
    return _fold_apart(guarded, claim, given, kept, [given.items // size] * size, op)


def reduce_scatter(
    guarded: Guarded,
    comm: MPI.Comm,
    sendbuf: Any,
    recvbuf: Any,
    recvcounts: Sequence[int] | None = None,
    op: MPI.Op = MPI.SUM,
) -> Claim:
    kept = whole_block(recvbuf, True)
    is_swap = is_in_place(sendbuf) and not guarded.is_inter
    given = kept if is_swap else whole_block(sendbuf, False)
    require(given.type == kept.type)
    if recvcounts is None:  # mpi4py then gathers them.
        require(not (is_swap or guarded.is_inter))
        return _reduction(guarded, given, op, {"recvcounts": "None"})
    counts = integers(recvcounts, guarded.size)
    require(min(counts) >= 0 and given.items == sum(counts))
    require(is_swap or kept.items == counts[guarded.rank])
    claim = _reduction(guarded, given, op, {} if guarded.is_inter else {"recvcounts": str(counts)})
    return _fold_apart(guarded, claim, given, kept, counts, op)


READERS: dict[str, Callable[..., Claim]] = {
    "Barrier": barrier,
    "Bcast": bcast,
    "Gather": partial(gather, even_blocks),
    "Gatherv": partial(gather, uneven_blocks),
    "Scatter": partial(scatter, even_blocks),
    "Scatterv": partial(scatter, uneven_blocks),
    "Allgather": partial(allgather, even_blocks),
    "Allgatherv": partial(allgather, uneven_blocks),
    "Alltoall": partial(alltoall, even_blocks),
    "Alltoallv": partial(alltoall, uneven_blocks),
    "Alltoallw": partial(alltoall, mixed_blocks),
    "Reduce": reduce,
    "Allreduce": allreduce,
    "Reduce_scatter_block": reduce_scatter_block,
    "Reduce_scatter": reduce_scatter,
    "Scan": partial(scan, False),
    "Exscan": partial(scan, True),
    "Neighbor_allgather": partial(with_neighbours, _single, even_blocks),
    "Neighbor_allgatherv": partial(with_neighbours, _single, uneven_blocks),
    "Neighbor_alltoall": partial(with_neighbours, even_blocks, even_blocks),
    "Neighbor_alltoallv": partial(with_neighbours, uneven_blocks, uneven_blocks),
    "Neighbor_alltoallw": partial(with_neighbours, mixed_blocks, mixed_blocks),
}
"""By the name of the blocking method."""


def read(name: str, guarded: Guarded, comm: MPI.Comm, args: Any, kwargs: Any) -> Claim | None:
    """None for a call that the guard cannot read. mpi4py then most likely refuses it."""
    try:
        return READERS[name](guarded, comm, *args, **kwargs)
    except Exception:
        return None


def class_of(name: str) -> type[MPI.Comm]:
    """Gives the class of mpi4py's that has this method."""
    return next(cls for cls in (MPI.Comm, MPI.Intracomm, MPI.Topocomm) if name in vars(cls))


def array_among(*specs: object) -> object:
    """Gives the first array of a call, for the flight record."""
    buffers = (spec[0] if isinstance(spec, list | tuple) and spec else spec for spec in specs)
    return next((buffer for buffer in buffers if isinstance(buffer, np.ndarray)), None)
