"""Reductions of tensors by a function, made of a gather and the function's own ops.

So tapes and traces see every op. All ranks must issue the same ops, so each folds all values.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from paradev.collectives.call import checked_rank
from paradev.collectives.catalog import COLLECTIVES
from paradev.collectives.operators import check_function, name_of
from paradev.core.dispatch import Dispatcher, active, holds_objects
from paradev.core.tensor import ParallelTensor
from paradev.ops.builtin.collective import ops
from paradev.status import InvalidArgumentError
from paradev.values.nests import OpenNest


def is_for_tensors(x: object, attrs: dict[str, Any]) -> bool:
    if attrs["out"] is not None or attrs.get("weight") is not None or attrs.get("in_place"):
        return False
    try:
        leaves = OpenNest(x).leaves
    except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
        return False
    has_tensors = any(isinstance(leaf, ParallelTensor) for leaf in leaves)
    return bool(active.tracer) or (has_tensors and not holds_objects(x))


def fold_tensors(
    context: Dispatcher,
    kind: str,
    x: object,
    name: str | None,
    timeout: float | None,
    attrs: dict[str, Any],
) -> object:
    record = COLLECTIVES[kind]
    with _freeing_peers(context, kind):
        check_function(attrs["op"])
        checked_rank(attrs.get("root", 0), context.size, "root")

    name = _name_with_options(name, kind, attrs)

    def collect(kind: str, value: object, **options: object) -> Any:
        return context.collective(ops[kind], value, name, timeout, **options)

    def extend(total: object, value: object) -> object:
        """The function may change its first argument, which in a scan is also a rank's result."""
        return attrs["op"](OpenNest(total).map(_copy) if record.scans else total, value)

    values = collect("all_gather", x, parts=True)
    with _freeing_peers(context, kind):
        totals = list(itertools.accumulate(values, extend))
    if record.to_root:
        found = collect("gather", totals[-1], root=attrs["root"], parts=True)
        return found and found[0]
    if not record.scans:
        return collect("scatter" if record.splits else "broadcast", totals[-1])
    if not attrs["exclusive"]:
        return collect("scatter", totals, parts=True)
    own = collect("scatter", totals[:1] + totals[:-1], parts=True)
    if active.tracer:
        return None if active.tracer.rank() == 0 else own
    return context.except_on_first(own)


@contextlib.contextmanager
def _freeing_peers(context: Dispatcher, kind: str) -> Iterator[None]:
    """Has an exception fail the collective to which the other ranks go on."""
    try:
        yield
    except Exception as error:
        if not active.tracer:
            context.fail_collective(kind, error)
        raise


def _name_with_options(name: str | None, kind: str, attrs: dict[str, Any]) -> str | None:
    """The moves know nothing of the reduction, so ranks compare that as a part of their name."""
    what = f"{'exclusive ' if attrs.get('exclusive') else ''}{kind} by {name_of(attrs['op'])}"
    if name is None:
        return what
    return f"{name}: {what}" if isinstance(name, str) else name


def _copy(leaf: object) -> object:
    return leaf if isinstance(leaf, ParallelTensor) else copy.deepcopy(leaf)
