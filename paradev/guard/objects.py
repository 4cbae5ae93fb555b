"""The lower-case collectives, which carry pickles. Their results are mpi4py's to the bit.

A small pickle travels with its rank's note, and a large one in a move that follows. Pickling comes
before the call and unpickling after it, so an error in either is the rank's own, as it is without
the guard.
"""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import mpi4py
import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from paradev.collectives.call import Call
from paradev.guard import checks, claims
from paradev.guard.buffers import Block, c_int
from paradev.guard.checks import NOT_ENCLOSED, NOTE, Claim
from paradev.guard.communicators import Guarded
from paradev.guard.patches import guards, raw
from paradev.guard.signatures import UNTYPED, Signature
from paradev.native import _native

Op = Callable[[Any, Any], Any]
Outbox = bytes | dict[int, bytes]
"""One pickle for all, or one for each of some places."""

_ENCLOSED_BYTES_IN_ALL, _LEAST_ENCLOSED_BYTES = 1 << 16, 512
_OBJECT = Block(1, Signature("object", 1, 1, 0, 0, False), None)
_FUNCTIONS = {id(min): "MIN", id(max): "MAX", id(operator.add): "SUM", id(operator.mul): "PROD"}
_IS_TREE = bool(mpi4py.rc.fast_reduce)
_lock = MPI._comm_lock


def _exchange(
    guarded: Guarded,
    comm: MPI.Comm,
    kind: str,
    claim: Claim,
    outbox: Outbox,
    sources: Sequence[int],
    *,
    is_common: bool,
    instead: Callable[[Call], Any] | None = None,
) -> Any:
    """Gives the pickles from these places, or if any is large, what `instead` makes of the call."""
    parcel, flags = _parcel(guarded, outbox)
    note = claim.note(guarded, flags)

    def rest(guarded: Guarded, call: Call, notes: list[bytes]) -> Any:
        flags = checks.settle(guarded, call, claim, notes)
        if instead and flags & NOT_ENCLOSED:
            return instead(call)
        return _receive(guarded, call, notes, outbox, sources, is_common)

    with _lock(comm, kind):  # mpi4py lets threads take turns in these.
        found = guarded.express.share(kind, note, parcel, rest)
        if found is _native.DECLINED:
            return guarded.run(kind, lambda c: rest(guarded, c, c.share_bytes(note + parcel)))
    if type(found) is tuple:
        return [_opened(guarded, found[source], is_common) for source in sources]
    return found


def _parcel(guarded: Guarded, outbox: Outbox) -> tuple[bytes, int]:
    """Gives what follows the note, which is the outbox or else its lengths, and the flags."""
    limit = max(_ENCLOSED_BYTES_IN_ALL // len(guarded.members), _LEAST_ENCLOSED_BYTES)
    if isinstance(outbox, bytes):
        return (outbox, 0) if len(outbox) <= limit else (pickle.dumps(len(outbox)), NOT_ENCLOSED)
    lengths = {place: len(data) for place, data in outbox.items()}
    if sum(lengths.values()) <= limit:
        return pickle.dumps(outbox), 0
    return pickle.dumps(lengths), NOT_ENCLOSED


def _opened(guarded: Guarded, parcel: bytes, is_common: bool) -> Any:
    return parcel if is_common else pickle.loads(parcel)[guarded.place]


def _receive(
    guarded: Guarded,
    call: Call,
    notes: list[bytes],
    outbox: Outbox,
    sources: Sequence[int],
    is_common: bool,
) -> list[Any]:
    places = range(len(notes))
    large = {place for place in places if NOTE.unpack_from(notes[place])[-1] & NOT_ENCLOSED}
    found = {place: _opened(guarded, notes[place][NOTE.size :], is_common) for place in sources}
    if large:
        for place in large.intersection(sources):
            length = pickle.loads(found[place]) if is_common else found[place]
            found[place] = _native.empty(length, np.uint8)
        if guarded.place not in large:
            outbox = b"" if is_common else {}
        sent = [outbox] if isinstance(outbox, bytes) else [outbox.get(p, b"") for p in places]
        call.move(
            [[np.frombuffer(data, np.uint8)] if data else [] for data in sent],
            [[found[place]] if place in large and place in found else [] for place in places],
        )
    return [found[place] for place in sources]


def _among_all(
    guarded: Guarded,
    comm: MPI.Comm,
    kind: str,
    claim: Claim,
    data: bytes,
    targets: Sequence[int],
    sources: Sequence[int],
) -> list[Any]:
    """Sends one pickle to all its targets. Only if every rank gets it is that a common move."""
    is_common = not guarded.is_inter
    outbox = data if is_common else dict.fromkeys(targets, data)
    found: list[Any] = _exchange(guarded, comm, kind, claim, outbox, sources, is_common=is_common)
    return found


def _pickler(comm: MPI.Comm) -> MPI.Pickle:
    return pkl5.pickle if isinstance(comm, pkl5.Comm) else MPI.pickle


def _rooted(guarded: Guarded, comm: MPI.Comm, root: int) -> claims.Rooted:
    try:
        return claims.Rooted(guarded, root)
    except ValueError:
        comm.Call_errhandler(MPI.ERR_ROOT)
        raise MPI.Exception(MPI.ERR_ROOT) from None


def _claim(
    guarded: Guarded, facts: dict[str, int | str], targets: Sequence[int], sources: Sequence[int]
) -> Claim:
    """On an intercommunicator, only who sends to whom shows whether the roots are the same."""
    if not guarded.is_inter:
        return Claim(facts)
    return Claim(facts, [(place, _OBJECT) for place in targets], [(p, _OBJECT) for p in sources])


def _dealt(comm: MPI.Comm, objects: Any, count: int) -> list[bytes]:
    items = [None] * count if objects is None else list(objects)
    if len(items) != count:
        raise ValueError(f"expecting {count} items, got {len(items)}")
    return list(map(_pickler(comm).dumps, items))


def _loaded(comm: MPI.Comm, pickles: list[Any]) -> list[Any]:
    return list(map(_pickler(comm).loads, pickles))


@guards(MPI.Comm)
def barrier(guarded: Guarded, comm: MPI.Comm) -> None:
    MPI.Comm.Barrier(comm)


@guards(MPI.Comm)
def bcast(guarded: Guarded, comm: MPI.Comm, obj: Any, root: int = 0) -> Any:
    rooted, pickler = _rooted(guarded, comm, root), _pickler(comm)
    data = pickler.dumps(obj) if rooted.is_root else b""
    claim = _claim(guarded, rooted.facts, rooted.others, rooted.root)
    found = _among_all(guarded, comm, "bcast", claim, data, rooted.others, rooted.root)
    return pickler.loads(found[0]) if found else None


@guards(pkl5.Comm, "bcast")
def _bcast_out_of_band(guarded: Guarded, comm: MPI.Comm, obj: Any, root: int = 0) -> Any:
    """Within a group, pkl5's own is made of guarded `Bcast`s, and copies less."""
    if guarded.is_inter:
        return bcast(guarded, comm, obj, root)
    return raw(pkl5.Comm, "bcast")(comm, obj, root)


def _to_root(
    guarded: Guarded, comm: MPI.Comm, kind: str, rooted: claims.Rooted, claim: Claim, obj: Any
) -> list[Any]:
    outbox = {place: _pickler(comm).dumps(obj) for place in rooted.root}
    found = _exchange(guarded, comm, kind, claim, outbox, rooted.others, is_common=False)
    return _loaded(comm, found)


@guards(MPI.Comm)
@guards(pkl5.Comm)
def gather(guarded: Guarded, comm: MPI.Comm, sendobj: Any, root: int = 0) -> list[Any] | None:
    rooted = _rooted(guarded, comm, root)
    claim = _claim(guarded, rooted.facts, rooted.root, rooted.others)
    return _to_root(guarded, comm, "gather", rooted, claim, sendobj) or None


@guards(MPI.Comm)
@guards(pkl5.Comm)
def scatter(guarded: Guarded, comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    rooted = _rooted(guarded, comm, root)
    pickles = _dealt(comm, sendobj, len(rooted.others)) if rooted.is_root else []
    outbox = dict(zip(rooted.others, pickles, strict=True))
    claim = _claim(guarded, rooted.facts, rooted.others, rooted.root)
    found = _exchange(guarded, comm, "scatter", claim, outbox, rooted.root, is_common=False)
    return _pickler(comm).loads(found[0]) if found else None


def _from_all(guarded: Guarded, comm: MPI.Comm, kind: str, claim: Claim, obj: Any) -> list[Any]:
    places = guarded.target_places
    return _among_all(guarded, comm, kind, claim, _pickler(comm).dumps(obj), places, places)


@guards(MPI.Comm)
@guards(pkl5.Comm)
def allgather(guarded: Guarded, comm: MPI.Comm, sendobj: Any) -> list[Any]:
    return _loaded(comm, _from_all(guarded, comm, "allgather", Claim(), sendobj))


@guards(MPI.Comm)
@guards(pkl5.Comm)
def alltoall(guarded: Guarded, comm: MPI.Comm, sendobj: Any) -> list[Any]:
    places = guarded.target_places
    outbox = dict(zip(places, _dealt(comm, sendobj, len(places)), strict=True))
    found = _exchange(guarded, comm, "alltoall", Claim(), outbox, places, is_common=False)
    return _loaded(comm, found)


def _with_neighbours(
    guarded: Guarded, comm: MPI.Comm, kind: str, pickles: Callable[[int], list[bytes]]
) -> list[Any]:
    """Two ranks may be joined more than once, so each gets a list from the other."""
    sources, destinations = claims.neighbours(comm)
    edges = list(zip(destinations, pickles(len(destinations)), strict=True))
    if comm.topology == MPI.CART:  # What goes up an axis arrives from below.
        edges = [edges[slot ^ 1] for slot in range(len(edges))]
    outbox = {
        place: pickle.dumps([data for to, data in edges if to == place])
        for place in set(destinations) - {MPI.PROC_NULL}
    }
    senders = sorted(set(sources) - {MPI.PROC_NULL})
    found = _exchange(guarded, comm, kind, Claim(), outbox, senders, is_common=False)
    queues = dict(zip(senders, map(pickle.loads, found), strict=True))
    return [MPI.pickle.loads(queues[rank].pop(0)) if rank in queues else None for rank in sources]


@guards(MPI.Topocomm)
def neighbor_allgather(guarded: Guarded, comm: MPI.Comm, sendobj: Any) -> list[Any]:
    data = MPI.pickle.dumps(sendobj)
    return _with_neighbours(guarded, comm, "neighbor_allgather", lambda count: [data] * count)


@guards(MPI.Topocomm)
def neighbor_alltoall(guarded: Guarded, comm: MPI.Comm, sendobj: Any) -> list[Any]:
    pickles = functools.partial(_dealt, comm, sendobj)
    return _with_neighbours(guarded, comm, "neighbor_alltoall", pickles)


# Reductions


def _name_of(op: Op) -> str | None:
    """None for a function, which may well do what a peer's op does under another name."""
    name = checks.name_of(op) if isinstance(op, MPI.Op) else _FUNCTIONS.get(id(op))
    return None if name == checks.USERS_OP else name


def _reduction(guarded: Guarded, op: Op, facts: dict[str, int | str]) -> Claim:
    claim = claims.ring(guarded, _OBJECT, facts)
    claim.op = _name_of(op)
    claim.flags = 0 if claim.op else UNTYPED
    return claim


def _folded(values: list[Any], op: Op) -> Any:
    """Folds in mpi4py's order, which is by a binomial tree unless `rc.fast_reduce` is off."""
    if not _IS_TREE:
        return functools.reduce(op, values)
    while len(values) > 1:
        values = [*map(op, values[::2], values[1::2]), *values[len(values) // 2 * 2 :]]
    return values[0]


def _climb_tree(guarded: Guarded, call: Call, data: bytes, op: Op, root: int | None) -> list[Any]:
    """Folds by the same tree among the ranks, so that none holds more than two values.

    Gives the result's pickle to the root, or without one to all.
    """

    def swap(outbox: Outbox, sources: Sequence[int]) -> list[Any]:
        parcel, flags = _parcel(guarded, outbox)
        notes = call.share_bytes(NOTE.pack(0, 0, 0, flags) + parcel)
        return _receive(guarded, call, notes, outbox, sources, isinstance(outbox, bytes))

    rank, size, reach = guarded.rank, guarded.size, 1
    while reach < size:
        is_sender = rank % (2 * reach) == reach
        is_receiver = rank % (2 * reach) == 0 and rank + reach < size
        for other in swap({rank - reach: data} if is_sender else {}, [rank + reach] * is_receiver):
            data = MPI.pickle.dumps(op(MPI.pickle.loads(data), MPI.pickle.loads(other)))
        reach *= 2
    if root is None:
        return swap(b"" if rank else data, [0])
    return swap({} if rank else {root: data}, [0] * (rank == root))


@guards(MPI.Comm)
def reduce(guarded: Guarded, comm: MPI.Comm, sendobj: Any, op: Op = MPI.SUM, root: int = 0) -> Any:
    rooted = _rooted(guarded, comm, root)
    if guarded.is_inter:
        claim = _claim(guarded, {}, rooted.root, rooted.others)
        values = _to_root(guarded, comm, "reduce", rooted, claim, sendobj)
        return _folded(values, op) if values else None
    data, claim = MPI.pickle.dumps(sendobj), _reduction(guarded, op, rooted.facts)
    tree = (lambda call: _climb_tree(guarded, call, data, op, c_int(root))) if _IS_TREE else None
    outbox = {c_int(root): data}
    found = _exchange(
        guarded, comm, "reduce", claim, outbox, rooted.others, is_common=False, instead=tree
    )
    return _folded(list(map(MPI.pickle.loads, found)), op) if found else None


@guards(MPI.Comm)
def allreduce(guarded: Guarded, comm: MPI.Comm, sendobj: Any, op: Op = MPI.SUM) -> Any:
    claim = _reduction(guarded, op, {})
    if guarded.is_inter or not _IS_TREE:
        return _folded(_loaded(comm, _from_all(guarded, comm, "allreduce", claim, sendobj)), op)
    if not isinstance(op, MPI.Op):
        # A function could give each rank another result, so each of its steps is taken once.
        claim.flags |= NOT_ENCLOSED
    data = MPI.pickle.dumps(sendobj)
    found = _exchange(
        *(guarded, comm, "allreduce", claim, data, guarded.target_places),
        is_common=True,
        instead=lambda call: _climb_tree(guarded, call, data, op, None),
    )
    return _folded(list(map(MPI.pickle.loads, found)), op)


def _scanned(pickles: list[Any], rank: int, op: Op, is_exclusive: bool) -> Any:
    """Puts ever larger subtrees of the ranks before this one in front, as mpi4py does."""
    values = list(map(MPI.pickle.loads, pickles[: rank + (not is_exclusive)]))
    if not (_IS_TREE and values):
        return functools.reduce(op, values) if values else None
    parts, stop = values[rank:], rank
    while stop:
        start = stop & (stop - 1)
        parts.append(_folded(values[start:stop], op))
        stop = start
    return functools.reduce(lambda later, earlier: op(earlier, later), parts)


@guards(MPI.Intracomm)
def scan(guarded: Guarded, comm: MPI.Comm, sendobj: Any, op: Op = MPI.SUM) -> Any:
    pickles = _from_all(guarded, comm, "scan", _reduction(guarded, op, {}), sendobj)
    return _scanned(pickles, guarded.rank, op, is_exclusive=False)


@guards(MPI.Intracomm)
def exscan(guarded: Guarded, comm: MPI.Comm, sendobj: Any, op: Op = MPI.SUM) -> Any:
    pickles = _from_all(guarded, comm, "exscan", _reduction(guarded, op, {}), sendobj)
    return _scanned(pickles, guarded.rank, op, is_exclusive=True)
