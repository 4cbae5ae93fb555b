"""`out=` on a controller, whose own arrays take a result from the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.collectives import targets
from paradev.core.pending import FinishedOp, PendingOp
from paradev.status import InvalidArgumentError
from paradev.values.leaves import Kind, as_array, kind_of
from paradev.values.nests import OpenNest


def one_for_each(out: object, size: int, what: str) -> list[Any]:
    if not isinstance(out, list) or len(out) != size:
        raise InvalidArgumentError(
            f"each rank has its own result of {what}, so a controller's takes no out= but a list "
            f"of {size}, with an item for each rank"
        )
    return out


def has_content(value: object) -> bool:
    return any(leaf is not None for leaf in OpenNest(value).leaves)


def write(outs: Sequence[object], values: Sequence[object]) -> None:
    """Fills each `out` whose rank has a value. None of them changes unless all fit."""
    pairs = [pair for pair in zip(outs, values, strict=True) if has_content(pair[1])]
    targets.write([each for pair in pairs for each in targets.checked_writes(*pair)])


class Blank:
    """Becomes an array like a leaf of an `out` on a rank, without its bytes being sent there."""

    def __init__(self, leaf: object) -> None:
        kind = kind_of(leaf)
        array = np.empty(0) if kind in (Kind.TENSOR, Kind.OBJECT) else as_array(leaf, kind)
        targets.checked_target(leaf, array.dtype, array.shape)
        self._layout = array.shape, array.dtype

    def __reduce__(self) -> tuple[object, ...]:
        return np.empty, self._layout


def blanks_like(out: object) -> object:
    if out is None:
        raise InvalidArgumentError("out needs an array for each rank that has a source, not None")
    return OpenNest(out).map(lambda leaf: None if leaf is None else Blank(leaf))


class Delivery(PendingOp):
    """A collective whose first join brings its result into `out`."""

    def __init__(self, pending: PendingOp, deliver: Callable[[object], object]) -> None:
        self._pending, self._deliver = pending, deliver
        self._outcome: FinishedOp | None = None

    @property
    def done(self) -> bool:
        return self._pending.done

    def join(self, timeout: float | None = None) -> object:
        self._outcome = self._outcome or FinishedOp(self._deliver(self._pending.join(timeout)))
        return self._outcome.join()

    def cancel(self) -> None:
        self._pending.cancel()
