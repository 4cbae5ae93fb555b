"""The derivatives of `tensor`, `mirror`, `shard`, `pack` and `unpack`.

The plain value that `mirror`, `shard` and `pack` take is one value that all ranks hold, so each
gets the whole of its gradient. That of `tensor` is each process's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.autodiff.stand_ins import as_tensor
from paradev.core.dispatch import Dispatcher
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.ops.builtin.collective import AppliedToNest, Leaves, items, joined, on_nests
from paradev.ops.builtin.indexing import INDEX_INPUT
from paradev.ops.derivatives import Applied, Changes, Derivative, Tensor, total


def _is_controller(context: object) -> bool:
    return isinstance(context, Dispatcher) and context.is_controller


def _is_own(applied: Applied, x: object) -> bool:
    return isinstance(x, ParallelTensor) and x._context is applied.context


def _returned(
    applied: Applied, g: Tensor | None, x: object, merge: Callable[[Leaves], Tensor | None]
) -> Tensor | None:
    """Takes `g` to the device of `x`. A controller has no component, so it merges its ranks'."""
    if not isinstance(x, ParallelTensor):
        return None
    if _is_controller(applied.context) and not x._context.is_controller:
        g = merge(applied.context.device.unpack(g))
    returned: Tensor = x._context.device.tensor(g)
    return returned


def _first(parts: Leaves) -> Tensor:
    return parts[0]


def _tensor_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    def to_source(g: Tensor, x: Tensor) -> Tensor | None:
        return g if _is_own(applied, x) else _returned(applied, g, x, total)

    return [
        to_source(g, x) if is_needed and g is not None else None
        for g, x, is_needed in zip(cotangents, applied.inputs, needed, strict=True)
    ]


def _tensor_forward(applied: Applied, tangents: Changes) -> Changes:
    return [None if d is None else applied.context.device.tensor(d) for d in tangents]


def _mirror_reverse(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    sums = applied.collect("all_reduce", tuple(cotangents))
    if len(applied.inputs) != len(sums):  # What a rank other than the first passed was ignored.
        return [None] * len(applied.inputs)
    return [
        applied.on_root([g])[0] if _is_own(applied, x) else _returned(applied, g, x, _first)
        for g, x in zip(sums, applied.inputs, strict=True)
    ]


def _shard_reverse(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    def in_place(g: Tensor, x: Tensor) -> Tensor:
        counts = applied.call("row_counts", x, parts=applied.device.size)
        rows = applied.call("row_range", counts, applied.ranks())
        return applied.call("scatter_add", np.zeros_like(x), g, rows, key=(INDEX_INPUT,))

    def whole(g: Tensor, x: Tensor) -> Tensor | None:
        if not isinstance(x, ParallelTensor):
            return None
        return _returned(applied, applied.collect("all_gather", g), x, _first)

    return [
        in_place(g, x) if _is_own(applied, x) else whole(g, x)
        for g, x in zip(cotangents, applied.inputs, strict=True)
    ]


def _pack_reverse(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return [as_tensor(g) for g in joined(applied.device.unpack(tuple(cotangents)))]


def _pack_forward(applied: AppliedToNest, tangents: Leaves) -> Any:
    return applied.device.pack(items(tangents, applied.input_counts))


def _unpack_reverse(applied: AppliedToNest, cotangents: Leaves) -> Any:
    parts = items(cotangents, applied.output_counts)
    if _is_controller(applied.context):
        # A rank that has no component of a gathered tensor ignores what it is given for it.
        return applied.device.pack([part or max(parts, key=len) for part in parts])
    returned = applied.collect("all_to_all", applied.device.tensor(parts), parts=True)
    return [total(column) for column in zip(*returned, strict=True)]


def _unpack_forward(applied: AppliedToNest, tangents: Leaves) -> Changes:
    return [as_tensor(d) for d in joined(applied.device.unpack(tuple(tangents)))]


DERIVATIVES = {
    packing.TENSOR: Derivative(_tensor_reverse, _tensor_forward),
    packing.MIRROR: on_nests(_mirror_reverse, lambda a, ds: a.device.mirror(tuple(ds))),
    packing.SHARD: on_nests(_shard_reverse, lambda a, ds: a.device.shard(tuple(ds))),
    packing.PACK: on_nests(_pack_reverse, _pack_forward),
    packing.UNPACK: on_nests(_unpack_reverse, _unpack_forward),
}
