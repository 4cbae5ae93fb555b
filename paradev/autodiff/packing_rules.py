"""The derivatives of `tensor`, `mirror`, `shard`, `pack` and `unpack`.

The plain value that `mirror`, `shard` and `pack` take is one value that all ranks hold, so each
gets the whole of its gradient. That of `tensor` is each process's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.autodiff.stand_ins import as_tensor, here
from paradev.core.dispatch import Dispatcher
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.context import Context
from paradev.ops.builtin.collective import AppliedToNest, Leaves, items, joined, on_nests
from paradev.ops.builtin.indexing import INDEX_INPUT
from paradev.ops.derivatives import Changes, Derivative, Tensor, total


def is_controller(context: Dispatcher) -> bool:
    return context is not here and not isinstance(context, Context)


def _is_own(applied: AppliedToNest, x: Any) -> bool:
    return isinstance(x, ParallelTensor) and x._context is applied.context


def _returned(applied: AppliedToNest, g: Tensor, x: Any, merge: Callable[[Any], Any]) -> Any:
    """`g` on the device of `x`. A controller has no component, so it merges those of its ranks."""
    if not isinstance(x, ParallelTensor):
        return None
    if is_controller(applied.context) and not is_controller(x._context):
        g = merge(applied.device.unpack(g))
    return x._context.device.tensor(g)


def _first(parts: Sequence[Any]) -> Any:
    return parts[0]


def _tensor_reverse(applied: Any, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    return [
        None
        if g is None or not is_needed
        else g
        if _is_own(applied, x)
        else _returned(applied, g, x, total)
        for g, x, is_needed in zip(cotangents, applied.inputs, needed, strict=True)
    ]


def _tensor_forward(applied: Any, tangents: Changes) -> Changes:
    return [None if d is None else applied.device.tensor(d) for d in tangents]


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

    def whole(g: Tensor, x: Any) -> Tensor:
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
    if is_controller(applied.context):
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
