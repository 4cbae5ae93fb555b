"""The collectives that combine the ranks' values: all_reduce, reduce, reduce_scatter and scan."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paradev.collectives.call import Call
from paradev.collectives.catalog import COLLECTIVES, collective
from paradev.collectives.folds import fold
from paradev.collectives.moves import split_rows
from paradev.collectives.operators import UFUNCS, identity_of, name_of, result_dtype
from paradev.collectives.targets import can_stand_for, checked_target
from paradev.native import _native
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError
from paradev.transport.channels import Streams
from paradev.values.arrays import Array, DType, is_ml_dtype
from paradev.values.leaves import (
    Kind,
    Wrap,
    as_array,
    contiguous,
    kind_of,
    object_name,
    restore,
)
from paradev.values.nests import OpenNest

_IN_PLACE = "with in_place=True, the value"


def _accumulator(dtype: DType) -> type[np.generic]:
    """What one of ml_dtypes' numbers is widened to."""
    if "int" in dtype.name:
        return np.int64
    return np.complex64 if "complex" in dtype.name else np.float32


# The kernels never warn of overflow, and a warning made an error would fail only some ranks.
_quietly = np.errstate(all="ignore")


class _Reduction:
    """One call's leaves, converted to dtypes that reduce without rounding on the way."""

    @_quietly
    def __init__(self, call: Call, x: object, op: str, weight: object) -> None:
        call.subject, call.op = x, name_of(op)
        result_dtype(np.dtype(bool), op)
        self.call, self.nest = call, OpenNest(x)
        call.facts.update(self.nest.statics)
        self.weight = _checked_weight(weight, op)
        self.op = "sum" if weight is not None else op
        if weight is not None:
            call.facts["use of weight="] = "yes"
        self.indices = [i for i, leaf in enumerate(self.nest.leaves) if leaf is not None]
        self.kinds = [kind_of(self.nest.leaves[index]) for index in self.indices]
        self.dtypes: list[DType] = []
        self.inputs: list[Array] = []
        self.signature: list[object] = []
        self.has_copies = False
        """Whether some input is not the user's own memory."""
        self._scanned: int | None = None
        """In a scan, how many ranks' values this rank folds."""
        keys = self.nest.keys
        for index, kind in zip(self.indices, self.kinds, strict=True):
            leaf = self.nest.leaves[index]
            if kind is Kind.OBJECT:
                what = object_name(leaf)
                raise InvalidArgumentError(f"cannot reduce {self.nest.name(index)}: it is {what}")
            if type(leaf) is int and _may_wrap(leaf, op, call.view.size):
                _warn_of_wrapping(op)
            array = as_array(leaf, kind)
            self.dtypes.append(result_dtype(array.dtype, op))
            self.inputs.append(self._widen(array, self.dtypes[-1]))
            self.has_copies |= self.inputs[-1] is not array
            self.signature += keys[index], self.inputs[-1]
            original = array.dtype.newbyteorder("=")
            if original != self.inputs[-1].dtype or not _native.has_kernel(original, op):
                self.signature.append(original.name)
        for key, leaf in zip(keys, self.nest.leaves, strict=True):
            if leaf is None:
                self.signature += key, None

    def _widen(self, array: Array, dtype: DType) -> Array:
        if dtype.kind == "b":
            return np.asarray(array != 0, order="C")
        if self.weight is not None:
            wide = np.promote_types(
                _accumulator(dtype) if is_ml_dtype(dtype) else dtype, np.float32
            )
            if not self.weight:  # The mean of no samples is NaN, and must not count.
                return np.zeros(array.shape, wide)
            return np.asarray(array.astype(wide, copy=False) * self.weight, order="C")
        if is_ml_dtype(dtype) and dtype.name != "bfloat16":
            dtype = np.dtype(_accumulator(dtype))
        return contiguous(array.astype(dtype, copy=False))

    @_quietly
    def run(self, streams: list[list[Array]], outputs: list[Array] | None) -> None:
        """Reduces the common stream, or this rank's, into `outputs` unless that is None."""
        call, view = self.call, self.call.view
        own = 0 if len(streams) == 1 else view.rank
        if self.weight is not None:
            total = np.empty(1)
            streams = [[*stream, np.array([self.weight])] for stream in streams]
            outputs = [*(outputs or map(np.empty_like, streams[own][:-1])), total]
        kept = [outputs or [] if rank == own else [] for rank in range(len(streams))]
        usual = [_native.has_kernel(array.dtype, self.op) for array in streams[own]]
        if not all(usual):
            rare = [not has_kernel for has_kernel in usual]
            self._fold_with_numpy(_chosen(streams, rare), own, _chosen(kept, rare)[own])
            streams, kept = _chosen(streams, usual), _chosen(kept, usual)
        transfer = call.reduce if self._scanned is None else call.scan
        transfer(self.op, streams, kept, *self.signature)
        if self.weight is not None and outputs:
            if not total[0]:
                raise InvalidArgumentError("the weights of all ranks are 0, so there is no mean")
            for output in outputs[:-1]:
                _divide(output, total.item())

    def scan(self, is_exclusive: bool, outputs: list[Array] | None) -> None:
        self._scanned = self.call.view.rank + (not is_exclusive)
        self.run([self.inputs], outputs)
        if outputs and not self._scanned:
            for output in outputs:
                output[...] = np.array(identity_of(self.op)).astype(output.dtype)

    def _fold_with_numpy(self, streams: Streams, own: int, outputs: list[Array]) -> None:
        """For the rare dtypes and ops that have no kernel."""
        view = self.call.view
        self.call.meet(*self.signature)
        received = [[np.empty_like(array) for array in streams[own]] for _ in range(view.size)]
        self.call.move(streams, received)
        folded = received[: self._scanned]
        in_order = view.topology.fold if self._scanned is None else functools.reduce
        for output, *parts in zip(outputs if folded else [], *folded, strict=False):
            output[...] = in_order(functools.partial(_fold_into, self.op), parts)
            if self.op == "mean":
                _divide(output, len(parts))

    @_quietly
    def finish(
        self,
        run: Callable[[list[Array]], None],
        own: list[Array],
        wrap: Wrap,
        out: object,
        in_place: bool = False,
    ) -> object:
        """Gives the result, which `run` writes into arrays like `own`."""
        targets = None if out is None else self._targets(out, own, in_place)
        if targets and self._can_receive(own, targets, in_place):
            run(targets)
            return out
        outputs = [_native.empty(array.shape, array.dtype) for array in own]
        run(outputs)
        if targets is None:
            return self._results(outputs, wrap)
        for target, output in zip(targets, outputs, strict=True):
            target[...] = output
        return out

    def _results(self, outputs: list[Array], wrap: Wrap) -> object:
        leaves = list(self.nest.leaves)
        for index, output, dtype, kind in zip(
            self.indices, outputs, self.dtypes, self.kinds, strict=True
        ):
            leaves[index] = restore(output.astype(dtype, copy=False), kind, wrap, leaves[index])
        return self.nest.rebuild(leaves)

    def _targets(self, out: object, own: list[Array], in_place: bool) -> list[Array]:
        """The arrays of the user's `out`, checked."""
        nest, role = OpenNest(out), _IN_PLACE if in_place else "out"
        if nest.keys != self.nest.keys:
            raise InvalidArgumentError("out must have the same keys and nesting as the input")
        return [
            checked_target(nest.leaves[index], dtype, array.shape, role)
            for index, dtype, array in zip(self.indices, self.dtypes, own, strict=True)
        ]

    def _can_receive(self, own: list[Array], targets: list[Array], in_place: bool) -> bool:
        """An `out` over an input is written last, so that a failure leaves the input whole."""
        if self.has_copies and not in_place:
            return False
        fits = all(map(can_stand_for, targets, own))
        return fits and not _native.overlap([] if in_place else self.inputs, targets)


def _may_wrap(value: int, op: str, size: int) -> bool:
    """Unless this holds on some rank, the result fits 64 bits whatever the others pass."""
    if op == "prod":
        return abs(value) > 1 and bool(abs(value) ** min(size, 63) >= 2**63)
    return op == "sum" and abs(value) * size >= 2**63


@functools.cache
def _warn_of_wrapping(op: str) -> None:
    logging.getLogger("paradev").warning(
        "paradev: the %s of Python integers is taken in 64 bits, and one at %s is large enough for "
        "it to wrap. For the exact result, pass operator.add or operator.mul as the op. If "
        "wrapping is meant or cannot happen, pass np.int64(x).",
        *(op, call_site()),
    )


def _chosen(streams: Streams, choices: list[bool]) -> Streams:
    return [list(itertools.compress(stream, choices)) for stream in streams]


def _fold_into(op: str, total: Array, part: Array) -> Array:
    if op == "prod" and total.dtype.kind == "c":
        # numpy's own product fuses a multiply and an add at some lengths and not at others.
        a, b, c, d = total.real, total.imag, part.real, part.imag
        a[...], b[...] = a * c - b * d, a * d + b * c
    else:
        UFUNCS[op](total, part, out=total)
    return total


def _divide(total: Array, divisor: float) -> None:
    """Part by part as the kernels do, since a complex division would round twice."""
    for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
        part /= divisor


def _checked_weight(weight: object, op: str) -> float | None:
    if weight is None:
        return None
    if op != "mean":
        raise InvalidArgumentError(f'weight= goes with op="mean", not with op="{op}"')
    kind = kind_of(weight)
    value = None if kind is Kind.OBJECT else as_array(weight, kind)
    if value is None or value.ndim or value.dtype.kind not in "biuf" or not 0 <= value < math.inf:
        raise InvalidArgumentError(f"weight must be a finite number of 0 or more, not {weight!r}")
    return float(value)


@collective(reduced_dtype=result_dtype)
def all_reduce(
    call: Call,
    wrap: Wrap,
    x: Any,
    op: Any = "sum",
    out: Any = None,
    weight: object = None,
    in_place: bool = False,
) -> object:
    call.subject, call.op = x, name_of(op)
    if in_place and out is not None:
        raise InvalidArgumentError("in_place=True writes the result into x, so it takes no out=")
    out = call.out = x if in_place else out
    if _is_function(op, weight):
        return fold(call, "all_reduce", x, out, _IN_PLACE if in_place else "out", op=op)
    if weight is None and _is_plain(x, op):
        target = _native.empty(x.shape, x.dtype) if out is None else out
        is_fit = _is_plain(target, op) and target.flags.writeable and can_stand_for(target, x)
        if is_fit and (in_place or not _native.overlap([x], [target])):
            call.reduce(op, [[x]], [[target]], None, x)
            return target
    return _reduce_nest(call, wrap, x, op, out, weight, in_place=bool(in_place))


def _is_function(op: object, weight: object) -> bool:
    if callable(op):
        _checked_weight(weight, name_of(op))
    return callable(op)


def _is_plain(x: object, op: object) -> bool:
    """Whether it is a lone array that a kernel can take as it lies."""
    return (
        type(x) is np.ndarray
        and type(op) is str
        and _native.has_kernel(x.dtype, op)
        and x.flags.c_contiguous
        and x.flags.aligned
    )


def _reduce_nest(
    call: Call,
    wrap: Wrap,
    x: object,
    op: str,
    out: object,
    weight: object,
    *,
    keep: bool = True,
    in_place: bool = False,
) -> object:
    reduction = _Reduction(call, x, op, weight)
    run = functools.partial(reduction.run, [reduction.inputs])
    return reduction.finish(run, reduction.inputs, wrap, out, in_place) if keep else run(None)


@collective(reduced_dtype=result_dtype, to_root=True)
def reduce(
    call: Call,
    wrap: Wrap,
    x: object,
    op: Any = "sum",
    root: int = 0,
    out: object = None,
    weight: object = None,
) -> object:
    if _is_function(op, weight):
        return fold(call, "reduce", x, out, "out", op=op, root=root)
    is_root = call.checked_root(root, x) == call.view.rank
    return _reduce_nest(call, wrap, x, op, out, weight, keep=is_root)


@collective(reduced_dtype=result_dtype, splits=True)
def reduce_scatter(
    call: Call, wrap: Wrap, x: object, op: Any = "sum", out: object = None, weight: object = None
) -> object:
    if _is_function(op, weight):
        return fold(call, "reduce_scatter", x, out, "out", op=op)
    reduction, view = _Reduction(call, x, op, weight), call.view
    parts = [split_rows(array, view.size) for array in reduction.inputs]
    streams = [[rows[rank] for rows in parts] for rank in range(view.size)]
    return reduction.finish(
        functools.partial(reduction.run, streams), streams[view.rank], wrap, out
    )


@collective(reduced_dtype=result_dtype, scans=True)
def scan(
    call: Call, wrap: Wrap, x: object, op: Any = "sum", exclusive: bool = False, out: object = None
) -> object:
    if callable(op):
        return fold(call, "scan", x, out, "out", op=op, exclusive=exclusive)
    if exclusive:
        call.facts["exclusive"] = True
    reduction = _Reduction(call, x, op, None)
    run = functools.partial(reduction.scan, bool(exclusive))
    if not COLLECTIVES["scan"].has_result(call.view.rank, {"op": op, "exclusive": exclusive}):
        return run(None)
    return reduction.finish(run, reduction.inputs, wrap, out)
