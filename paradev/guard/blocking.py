"""Blocking collectives on buffers. The ranks check their calls, and choose the path together.

If every rank's buffers are plain, paradev moves the data. Otherwise MPI's nonblocking call does,
since that can be given up when a peer dies. The commonest calls first try native/courier.c.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from paradev.collectives.call import Call
from paradev.collectives.catalog import COLLECTIVES
from paradev.guard import checks, claims, waits
from paradev.guard.checks import NOT_PLAIN, UNREAD, Claim
from paradev.guard.communicators import Guarded, Settled
from paradev.guard.patches import guards, raw
from paradev.guard.signatures import signature_of
from paradev.native import _native
from paradev.status import UnknownError

Start = Callable[[], MPI.Request]

_EXPRESS = {
    "Barrier": "barrier",
    "Bcast": "broadcast",
    "Gather": "gather",
    "Gatherv": "gather",
    "Scatter": "scatter",
    "Scatterv": "scatter",
    "Allgather": "all_gather",
    "Allgatherv": "all_gather",
    "Alltoall": "all_to_all",
    "Alltoallv": "all_to_all",
    "Reduce": "reduce",
    "Allreduce": "all_reduce",
    "Scan": "scan",
}
"""The methods that have an entry in C, each with paradev's collective of the same pattern."""


def _exists(datatype: MPI.Datatype) -> bool:
    """A library may have a handle for a type that it was built without."""
    try:
        return bool(datatype and signature_of(datatype).size)
    except MPI.Exception:
        return False


# These are as native/courier.c reads them.
_FIELDS = "comm", "sendbuf", "recvbuf", "op", "root"
_OPS = tuple((getattr(MPI, name), name, kernel) for name, kernel in claims.KERNELS.items())
_DATATYPES = tuple(
    (datatype, dtype)
    for datatype in (getattr(MPI, name) for name in ["DOUBLE", "FLOAT", "INT", "BYTE", *dir(MPI)])
    if isinstance(datatype, MPI.Datatype) and _exists(datatype)
    if (dtype := np.dtype("V1") if datatype == MPI.BYTE else signature_of(datatype).dtype)
)
"""The commonest come first."""

_given_up: list[Start] = []
"""They hold the buffers of calls that MPI may yet write to."""


def _guard(name: str) -> None:
    cls = claims.class_of(name)
    blocking, nonblocking = raw(cls, name), raw(cls, f"I{name.lower()}")

    def begin(guarded: Guarded, *args: Any, **kwargs: Any) -> MPI.Request:
        # Open MPI's nonblocking calls hang if a rank of an intercommunicator has no part, and swap
        # the blocks of two ranks that are neighbours on both sides.
        if guarded.is_inter or cls is MPI.Topocomm:
            blocking(*args, **kwargs)
            return MPI.Request()
        request: MPI.Request = nonblocking(*args, **kwargs)
        return request

    def method(guarded: Guarded, comm: MPI.Comm, *args: Any, **kwargs: Any) -> None:
        start = partial(begin, guarded, comm, *args, **kwargs)
        claim = claims.read(name, guarded, comm, args, kwargs)
        # mpi4py's refusal must come before the call has a number, since the rank may try again.
        request = None if claim else nonblocking(comm, *args, **kwargs)
        known = claim or Claim(flags=UNREAD)

        def body(call: Call) -> None:
            call.subject = claims.array_among(*args, *kwargs.values())
            _go_on(guarded, call, call.share_bytes(known.note(guarded)), known, start, request)

        guarded.run(name, body)

    guards(cls, name)(_with_express(name, method, nonblocking) if name in _EXPRESS else method)


def _with_express(name: str, method: Callable[..., None], nonblocking: Any) -> Any:
    _guarded, *parameters = inspect.signature(claims.READERS[name]).parameters.values()
    by_field = {"sendbuf" if p.name == "buf" else p.name: p for p in parameters}
    found = [by_field.get(field) for field in _FIELDS]

    def rest(
        guarded: Guarded, call: Call, notes: list[bytes], comm: MPI.Comm, *fields: Any
    ) -> None:
        args = [value for value, p in zip(fields, found[1:], strict=True) if p]
        claim = claims.READERS[name](guarded, comm, *args)
        _go_on(guarded, call, notes, claim, partial(nonblocking, comm, *args), None)

    pattern, is_uneven = COLLECTIVES[_EXPRESS[name]].pattern, name.endswith("v")
    record = name, pattern, is_uneven, rest, MPI.IN_PLACE, _OPS, _DATATYPES
    return _native.ExpressMethod(
        method,
        "express",
        (record, *(p and (... if p.default is p.empty else p.default) for p in found)),
        (None, *(p.name if p else None for p in found)),
        bytes(1 + _FIELDS.index(field) for field in by_field),
    )


def _go_on(
    guarded: Guarded,
    call: Call,
    notes: list[bytes],
    claim: Claim,
    start: Start,
    request: MPI.Request | None,
) -> None:
    """Does what follows the exchange of notes."""
    flags = checks.settle(guarded, call, claim, notes)
    if claim.transfer and not flags & NOT_PLAIN:
        claim.transfer(guarded.group.calls.channel.carrier)
        return
    try:
        waits.wait(_started(guarded, call, start, request), guarded.group.check)
    except BaseException as error:
        if not isinstance(error, Settled):
            _given_up.append(start)
        if isinstance(error, MPI.Exception):
            guarded.group.check()  # A death makes the better error.
        raise


def _started(
    guarded: Guarded, call: Call, start: Start, request: MPI.Request | None
) -> MPI.Request:
    """MPI may still refuse, as for an op that does not fit the type. All then raise at once."""
    own: Exception | None = None
    try:
        request = start() if request is None else request
    except (MPI.Exception, ValueError) as error:
        own = error
    words = b"" if own is None else str(own).encode()
    refusals = zip(guarded.members, call.share_bytes(words), strict=True)
    if not (refused := {peer: text.decode() for peer, text in refusals if text}):
        assert request is not None
        return request
    who, why = guarded.company.name(refused), refused[min(refused)]
    message = f"{call.watch.label} was refused on {who}: {why}"
    if len(refused) < len(guarded.members):
        guarded.spoil(message)
        _given_up.append(start)
    raise Settled(UnknownError(message, guarded.company.members(refused)) if own is None else own)


for _name in claims.READERS:
    _guard(_name)
