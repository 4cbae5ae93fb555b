"""Reductions whose `op` is a function of two values.

The values are gathered, and the function runs on one rank, so that all get the same result whatever
it does. In a scan each rank folds its own. A second round then shares the result or the exception.

Both rounds are offers, so the express path makes the first in native code and the rest here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from paradev.collectives import targets
from paradev.collectives.call import Call, Interruption
from paradev.collectives.catalog import COLLECTIVES
from paradev.collectives.moves import split_nest
from paradev.collectives.operators import check_function, name_of
from paradev.collectives.raised import Raised
from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.values import parcels

Offer = Callable[[int, object, int, bool, None], Any]
"""`Call.offer`, or the same on the express path."""

_TO_ALL, _TO_ROOT = COLLECTIVES["all_gather"].pattern, COLLECTIVES["gather"].pattern


def fold(call: Call, kind: str, x: object, out: object, role: str, **options: Any) -> object:
    """Carries out the reduction `kind`, with its `op`, `root` and `exclusive` in `options`."""
    record = COLLECTIVES[kind]
    root = record.note(call, x, options)
    check_function(options["op"])
    values = call.offer(_TO_ALL if record.scans else _TO_ROOT, x, root, True, None)
    place = call.view.rank, call.view.size, root, bool(options.get("exclusive"))
    return _finish(call.offer, kind, x, values, options["op"], *place, out, role)


def _name_for_express(function: object) -> str | None:
    try:
        check_function(function)
    except InvalidArgumentError:
        return None
    return name_of(function)


def _finish(
    offer: Offer,
    kind: str,
    x: object,
    values: Any,
    function: Callable[[Any, Any], Any],
    rank: int,
    size: int,
    root: int,
    is_exclusive: bool,
    out: object = None,
    role: str = "out",
) -> object:
    """Goes on from the first round, which gave `values`."""
    record = COLLECTIVES[kind]
    if values is _native.DECLINED:
        values = _gather_sealed(offer, _TO_ALL if record.scans else _TO_ROOT, x, root)
    if record.scans:
        values = values[: rank + 1 - is_exclusive]
    is_shared = not (record.scans or record.to_root)
    total: Any = None
    error = None
    try:
        if values:
            total = functools.reduce(function, values)
            if total is NotImplemented:
                raise TypeError(f"{name_of(function)} does not take these values")
            if record.splits:
                total = split_nest(total, size, np.asarray)
    except Exception as caught:
        error = caught
    writes = None
    if values and out is not None and error is None:
        writes = targets.checked_writes(out, total[rank] if record.splits else total, role)

    # A rank that has nothing to tell says whether it has yet to check an `out`.
    word = (total if values else out is not None) if is_shared else None
    words = _gather(offer, word if error is None else Raised.of(error, rank))
    for found in words:
        if type(found) is Raised:
            note = f"the reduction's function raised it{found.traceback}"
            _raise_everywhere(offer, error or found.rebuilt(note))
    if is_shared:
        total = words[0][rank] if record.splits else words[0]
        if out is not None:
            writes = targets.checked_writes(out, total, role)
        words[0] = False
        if True in words:
            _gather(offer, None)
    if writes is None:
        return total
    targets.write(writes)
    return out


def _gather(offer: Offer, value: object) -> Any:
    found = offer(_TO_ALL, value, 0, True, None)
    return _gather_sealed(offer, _TO_ALL, value, 0) if found is _native.DECLINED else found


def _gather_sealed(offer: Offer, pattern: int, value: object, root: int) -> list[object] | None:
    """For the values that native code declines, such as nests of arrays."""
    body, start = parcels.seal(value)
    bodies, starts = (offer(pattern, part, root, True, None) for part in (body, start))
    if bodies is None:
        return None
    return [parcels.unseal(*pair, np.asarray) for pair in zip(bodies, starts, strict=True)]


def _raise_everywhere(offer: Offer, error: Exception) -> NoReturn:
    """Waits until all ranks hold the error, since the first to raise interrupts the others."""
    with contextlib.suppress(Interruption):
        _gather(offer, None)
    raise error


_native.name_of_fold, _native.finish_fold = _name_for_express, _finish
