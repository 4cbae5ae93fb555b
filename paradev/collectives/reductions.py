"""all_reduce, reduce and reduce_scatter, and their rules on dtypes."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from typing import Any

import numpy as np

from paradev.collectives.call import Call
from paradev.collectives.catalog import collective
from paradev.collectives.moves import split_rows
from paradev.native import _native
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError
from paradev.transport.channels import Streams
from paradev.values.arrays import Array, DType, is_ml_dtype
from paradev.values.leaves import (
    ADAPTED_KINDS,
    Kind,
    Wrap,
    adapter_of,
    as_array,
    contiguous,
    kind_of,
    object_name,
    restore,
)
from paradev.values.nests import Nest

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def result_dtype(dtype: DType, op: object) -> DType:
    if not isinstance(op, str) or op not in _UFUNCS:
        known = ", ".join(_UFUNCS)
        raise InvalidArgumentError(f"op must be one of {known}, not {op!r}")
    if dtype.kind not in "biufc" and not is_ml_dtype(dtype):
        raise InvalidArgumentError(f"cannot reduce values of dtype {dtype}")
    if op in ("any", "all"):
        return np.dtype(bool)
    if op == "mean" and (dtype.kind in "biu" or "int" in dtype.name):
        return np.dtype(np.float64)
    if dtype.kind == "b" and op in ("sum", "prod"):
        return np.dtype(np.int64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _accumulator(dtype: DType) -> type[np.generic]:
    """What one of ml_dtypes' numbers is widened to."""
    if "int" in dtype.name:
        return np.int64
    return np.complex64 if "complex" in dtype.name else np.float32


class _Reduction:
    """One call's leaves, converted to dtypes that reduce without rounding on the way."""

    def __init__(self, call: Call, x: object, op: str, weight: object) -> None:
        call.subject, call.op = x, op if isinstance(op, str) else repr(op)
        result_dtype(np.dtype(bool), op)
        self.call, self.nest = call, Nest(x)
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
        call.reduce(self.op, streams, kept, *self.signature)
        if self.weight is not None and outputs:
            if not total[0]:
                raise InvalidArgumentError("the weights of all ranks are 0, so there is no mean")
            for output in outputs[:-1]:
                _divide(output, total.item())

    def _fold_with_numpy(self, streams: Streams, own: int, outputs: list[Array]) -> None:
        """For the rare dtypes and ops that have no kernel."""
        view = self.call.view
        self.call.meet(*self.signature)
        received = [[np.empty_like(array) for array in streams[own]] for _ in range(view.size)]
        self.call.move(streams, received)
        for output, *parts in zip(outputs, *received, strict=False):
            output[...] = view.topology.fold(functools.partial(_fold_into, self.op), parts)
            if self.op == "mean":
                _divide(output, view.size)

    def results(self, outputs: list[Array], wrap: Wrap) -> object:
        leaves = list(self.nest.leaves)
        for index, output, dtype, kind in zip(
            self.indices, outputs, self.dtypes, self.kinds, strict=True
        ):
            leaves[index] = restore(output.astype(dtype, copy=False), kind, wrap, leaves[index])
        return self.nest.rebuild(leaves)

    def targets(self, out: object) -> list[Array]:
        """The arrays of the user's `out`, checked."""
        nest = Nest(out)
        if nest.keys != self.nest.keys:
            raise InvalidArgumentError("out must have the same keys and nesting as the input")
        return [
            checked_target(nest.leaves[index], dtype, array.shape)
            for index, dtype, array in zip(self.indices, self.dtypes, self.inputs, strict=True)
        ]


def _may_wrap(value: int, op: str, size: int) -> bool:
    """Unless this holds on some rank, the result fits 64 bits whatever the others pass."""
    if op == "prod":
        return abs(value) > 1 and bool(abs(value) ** min(size, 63) >= 2**63)
    return op == "sum" and abs(value) * size >= 2**63


@functools.cache
def _warn_of_wrapping(op: str) -> None:
    logging.getLogger("paradev").warning(
        "paradev: the %s of Python integers is taken in 64 bits, and one at %s is large enough for "
        "it to wrap. For the exact result, reduce the list from all_gather(x, parts=True). If "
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
        _UFUNCS[op](total, part, out=total)
    return total


def _divide(total: Array, divisor: float) -> None:
    """Part by part as the kernels do, since a complex division would round twice."""
    for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
        part /= divisor


def checked_target(out: object, dtype: DType, shape: tuple[int, ...]) -> Array:
    kind = kind_of(out)
    if kind in ADAPTED_KINDS:
        adapter_of(kind).check_out(out)
    elif kind is not Kind.ARRAY:
        raise InvalidArgumentError(f"out must be a writable array, not {type(out).__name__}")
    target = as_array(out, kind)
    if not target.flags.writeable:
        raise InvalidArgumentError("out is read-only")
    if (target.dtype.newbyteorder("="), target.shape) != (dtype.newbyteorder("="), shape):
        raise InvalidArgumentError(
            f"out must be {dtype}{list(shape)}, not {target.dtype}{list(target.shape)}"
        )
    return target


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
    call: Call, wrap: Wrap, x: Any, op: str = "sum", out: Any = None, weight: object = None
) -> object:
    if weight is not None or not _is_plain(x, op):
        return _reduce_nest(call, wrap, x, op, out, weight, keep=True)
    if out is None:
        out = _native.empty(x.shape, x.dtype)
    elif not (
        _is_plain(out, op)
        and out.flags.writeable
        and out.shape == x.shape
        and _can_receive([x], [out])
    ):
        return _reduce_nest(call, wrap, x, op, out, weight, keep=True)
    call.subject, call.op = x, op
    call.reduce(op, [[x]], [[out]], None, x)
    return out


def _is_plain(x: object, op: object) -> bool:
    """Whether it is a lone array that a kernel can take as it lies."""
    return (
        type(x) is np.ndarray
        and type(op) is str
        and _native.has_kernel(x.dtype, op)
        and x.flags.c_contiguous
        and x.flags.aligned
    )


# The kernels never warn of overflow, and a warning made an error would fail only some ranks.
@np.errstate(all="ignore")
def _reduce_nest(
    call: Call, wrap: Wrap, x: object, op: str, out: object, weight: object, keep: bool
) -> object:
    reduction = _Reduction(call, x, op, weight)
    inputs = reduction.inputs
    if not keep:
        reduction.run([inputs], None)
        return None
    targets = None if out is None else reduction.targets(out)
    if targets and not reduction.has_copies and _can_receive(inputs, targets):
        reduction.run([inputs], targets)
        return out
    outputs = [_native.empty(array.shape, array.dtype) for array in inputs]
    reduction.run([inputs], outputs)
    if targets is None:
        return reduction.results(outputs, wrap)
    for target, output in zip(targets, outputs, strict=True):
        np.copyto(target, output, casting="unsafe")
    return out


def _can_receive(inputs: list[Array], targets: list[Array]) -> bool:
    """An `out` that overlaps an input is written last, so that a failure leaves the input whole."""
    pairs = zip(inputs, targets, strict=True)
    fits = all(t.dtype == a.dtype and t.flags.c_contiguous and t.flags.aligned for a, t in pairs)
    return fits and not _native.overlap(inputs, targets)


@collective(reduced_dtype=result_dtype, to_root=True)
def reduce(
    call: Call,
    wrap: Wrap,
    x: object,
    op: str = "sum",
    root: int = 0,
    out: object = None,
    weight: object = None,
) -> object:
    is_root = call.checked_root(root, x) == call.view.rank
    return _reduce_nest(call, wrap, x, op, out, weight, keep=is_root)


@collective(reduced_dtype=result_dtype, splits=True)
@np.errstate(all="ignore")
def reduce_scatter(
    call: Call, wrap: Wrap, x: object, op: str = "sum", weight: object = None
) -> object:
    reduction, view = _Reduction(call, x, op, weight), call.view
    parts = [split_rows(array, view.size) for array in reduction.inputs]
    streams = [[rows[rank] for rows in parts] for rank in range(view.size)]
    outputs = [_native.empty(array.shape, array.dtype) for array in streams[view.rank]]
    reduction.run(streams, outputs)
    return reduction.results(outputs, wrap)
