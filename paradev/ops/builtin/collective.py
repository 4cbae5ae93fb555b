"""The collectives as ops, and their derivatives.

Gradients are those of the sum of all ranks' outputs, so the transpose of a collective is another.
Each rule sends all its leaves in one call, with zeros for those that have no cotangent here, since
a peer's may have one. A rank that passed or got None has no inputs, or no outputs.
"""

# numpy's stubs leave the results of indexing and of most methods untyped.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paradev.collectives.catalog import COLLECTIVES, Collective
from paradev.collectives.moves import row_bounds
from paradev.ops.builtin.reductions import shares_of_extreme
from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor, filled, total
from paradev.ops.registry import Op, Trait, add, builtin, index_dtype
from paradev.values.arrays import Array, DType

Leaves = Sequence[Tensor]


@dataclass(slots=True)
class AppliedToNest(Applied):
    """A call whose inputs and outputs are the leaves of nests, a list's items one after another."""

    input_counts: Sequence[int]
    """How many of the inputs each item of a list has. Any other value is one item."""
    output_counts: Sequence[int]
    is_rooted: bool
    """Whether some ranks have no outputs. Under a controller no op can take those, not even
    `zeros_like`, so the reverse rule gets None as it is."""

    @property
    def device(self) -> Any:
        return self.context.device

    @property
    def places(self) -> tuple[list[int], list[int]]:
        """The place of each leaf in its item."""
        inputs, outputs = (
            [place for count in counts for place in range(count)]
            for counts in (self.input_counts, self.output_counts)
        )
        return inputs, outputs

    def collect(self, kind: str, value: object, **attrs: object) -> Any:
        """Runs a collective under the deadline of this one, and under a name made from its own."""
        name = f"derivative of {self.attrs.get('name') or 'a collective'}"
        return getattr(self.device, kind)(
            value, name=name, timeout=self.attrs.get("timeout"), **attrs
        )

    def ranks(self) -> Tensor:
        """Gives a tensor whose component on each rank is that rank."""
        return self.device.pack(list(range(self.device.size)))

    def is_root(self) -> Tensor:
        return self.ranks() == self.attrs.get("root", 0)

    def on_root(self, leaves: Leaves) -> Leaves:
        """Gives zeros on the other ranks, whose inputs were not used."""
        if not self.inputs:
            return []
        is_root = self.is_root()
        return [np.where(is_root, leaf, 0) for leaf in leaves]


Transpose = Callable[[AppliedToNest, Leaves], Changes]


def items(leaves: Leaves, counts: Sequence[int]) -> list[tuple[Tensor, ...]]:
    """Cuts the leaves into items of so many leaves each. `joined` undoes it."""
    remaining = iter(leaves)
    return [tuple([next(remaining) for _ in range(count)]) for count in counts]


def joined(parts: Sequence[Leaves | None] | None) -> list[Tensor]:
    return [leaf for part in parts or () for leaf in part or ()]


def on_nests(transpose: Transpose, forward: Transpose) -> Derivative:
    """Makes a derivative of two rules that get zeros in place of None."""

    def reverse(applied: Any, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        given: Any = cotangents if applied.is_rooted else filled(cotangents, applied.outputs)
        return transpose(applied, given)

    def push(applied: Any, tangents: Changes) -> Changes:
        return forward(applied, filled(tangents, applied.inputs))

    return Derivative(reverse, push, communicates=True)


def _chosen(applied: Applied, *names: str) -> dict[str, object]:
    return {name: applied.attrs[name] for name in names if name in applied.attrs}


def _slopes(applied: AppliedToNest, changes: Leaves) -> Leaves:
    """Multiplies by the derivative of a reduction by this rank's inputs."""
    op, weight = applied.attrs.get("op", "sum"), applied.attrs.get("weight")

    def reduce(x: Tensor, op: str) -> Tensor:
        return applied.collect("all_reduce", x, op=op)

    if op == "sum":
        return changes
    if weight is not None:
        weight = applied.device.tensor(weight, np.float64)
        share = weight / reduce(weight, "sum")
        # A rank without weight may hold NaN, as the mean of no rows is.
        return [np.where(share == 0, 0, d) * share for d in changes]
    if op == "mean":
        return [d / applied.device.size for d in changes]
    pairs = zip(changes, applied.inputs, strict=True)
    if op != "prod":
        return [d * shares_of_extreme(x, reduce(x, op), reduce) for d, x in pairs]
    factors = [(d, applied.collect("all_gather", x[None])) for d, x in pairs]
    return [d * applied.call("prod_slopes", x, axis=0)[applied.ranks()] for d, x in factors]


def _reduction(kind: str, spread: str) -> Derivative:
    """Makes a reduction's rules. The collective `spread` gives each rank the whole cotangents."""

    def transpose(applied: AppliedToNest, cotangents: Leaves) -> Changes:
        whole = tuple(filled(cotangents or [None] * len(applied.inputs), applied.inputs))
        return _slopes(applied, applied.collect(spread, whole, **_chosen(applied, "root")))

    def forward(applied: AppliedToNest, tangents: Leaves) -> Changes:
        terms = tuple(_slopes(applied, tangents))
        return applied.collect(kind, terms, **_chosen(applied, "root")) or ()

    return on_nests(transpose, forward)


def _prefix_slopes(applied: AppliedToNest, x: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each rank that folds any values, with the slopes of its result by them on axis 0."""
    op, is_exclusive = applied.attrs["op"], bool(applied.attrs.get("exclusive"))
    values = applied.collect("all_gather", x[None])

    def along_ranks(x: Tensor, op: str) -> Tensor:
        return applied.call(op, x, axis=0)

    for rank in range(is_exclusive, applied.device.size):
        folded = values[: rank + 1 - is_exclusive]
        if op == "prod":
            yield rank, applied.call("prod_slopes", folded, axis=0)
        else:
            yield rank, shares_of_extreme(folded, along_ranks(folded, op), along_ranks)


def _of_scan(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    """An input gets the cotangents of the ranks that fold it, which are the later ones."""
    op, is_exclusive = applied.attrs.get("op", "sum"), bool(applied.attrs.get("exclusive"))
    size, ranks = applied.device.size, applied.ranks()
    own = filled(cotangents or [None] * len(applied.inputs), applied.inputs)
    if op == "mean":
        own = [g / np.maximum(ranks + 1 - is_exclusive, 1) for g in own]
    stacks = applied.collect("all_gather", tuple([g[None] for g in own]))
    if op in ("sum", "mean"):
        later = size - ranks - is_exclusive
        sums = [np.cumsum(np.flip(stack, 0), 0)[np.maximum(later - 1, 0)] for stack in stacks]
        return [np.where(later > 0, g, 0) for g in sums]

    def terms(stack: Tensor, x: Tensor) -> Iterator[Tensor]:
        for rank, slopes in _prefix_slopes(applied, x):
            last = rank - is_exclusive
            yield np.where(
                np.less_equal(ranks, last), stack[rank] * slopes[np.minimum(ranks, last)], 0
            )

    return [total(list(terms(*pair))) for pair in zip(stacks, applied.inputs, strict=True)]


def _along_scan(applied: AppliedToNest, tangents: Leaves) -> Changes:
    op, is_exclusive = applied.attrs.get("op", "sum"), bool(applied.attrs.get("exclusive"))
    if op in ("sum", "mean"):
        return applied.collect("scan", tuple(tangents), op=op, exclusive=is_exclusive) or ()
    ranks = applied.ranks()
    stacks = applied.collect("all_gather", tuple([t[None] for t in tangents]))

    def term(stack: Tensor, slopes: Tensor, rank: int) -> Tensor:
        change = applied.call("sum", slopes * stack[: rank + 1 - is_exclusive], axis=0)
        return np.where(ranks == rank, change, 0)

    found = [
        total([term(stack, slopes, rank) for rank, slopes in _prefix_slopes(applied, x)])
        for stack, x in zip(stacks, applied.inputs, strict=True)
    ]
    return found if applied.outputs else ()


def _move(kind: str, transpose: Transpose, transpose_parts: Transpose | None = None) -> Derivative:
    """Makes the rules of a collective that only moves values, and so moves tangents alike."""
    record = COLLECTIVES[kind]

    def either(applied: AppliedToNest, cotangents: Leaves) -> Changes:
        rule = transpose_parts if transpose_parts and applied.attrs.get("parts") else transpose
        return rule(applied, cotangents)

    def forward(applied: AppliedToNest, tangents: Leaves) -> Changes:
        is_dealt = record.takes_parts(applied.attrs)
        value = items(tangents, applied.input_counts) if is_dealt else tuple(tangents)
        is_absent = not tangents and record.from_root
        result = applied.collect(
            kind, None if is_absent else value, **_chosen(applied, "root", "parts")
        )
        return joined(result if record.gives_parts(applied.attrs) else [result])

    return on_nests(either, forward)


def _gathered_counts(applied: AppliedToNest) -> Leaves:
    own = [applied.call("row_counts", x, parts=1) for x in applied.inputs]
    return applied.collect("all_gather", tuple(own))


def _own_rows(applied: AppliedToNest, wholes: Leaves, counts: Leaves) -> Changes:
    ranks = applied.ranks()
    return [
        applied.call("reshape_like", whole[applied.call("row_range", rows, ranks)], x)
        for whole, rows, x in zip(wholes, counts, applied.inputs, strict=True)
    ]


def _of_all_gather(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    """A reduce_scatter would cut evenly, and the rows need not have come so."""
    wholes = applied.collect("all_reduce", tuple(cotangents))
    return _own_rows(applied, wholes, _gathered_counts(applied))


def _of_gather(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    counts = _gathered_counts(applied)
    given: Changes = cotangents or [None] * len(counts)
    wholes = [
        applied.call("zero_rows", x, rows) if g is None else g
        for g, x, rows in zip(given, applied.inputs, counts, strict=True)
    ]
    spread = applied.collect("broadcast", tuple(wholes), **_chosen(applied, "root"))
    return _own_rows(applied, spread, counts)


def _of_broadcast(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return applied.on_root(applied.collect("all_reduce", tuple(cotangents)))


def _of_scatter(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return applied.on_root(applied.collect("all_gather", tuple(cotangents)))


def _of_all_to_all(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    """It cuts evenly, so the pieces that came from each rank go back padded to one length."""
    size = applied.device.size
    sent = tuple([applied.call("row_counts", x, parts=size) for x in applied.inputs])
    pairs = zip(cotangents, applied.collect("all_to_all", sent), strict=True)
    padded = tuple([g[applied.call("padded_rows", counts)] for g, counts in pairs])
    returned = applied.collect("all_to_all", padded)
    widths = applied.collect("all_reduce", sent, op="max")
    return [
        g[applied.call("unpadded_rows", counts, width)]
        for g, counts, width in zip(returned, sent, widths, strict=True)
    ]


def _swapped(applied: AppliedToNest, cotangents: Leaves) -> Sequence[Leaves]:
    return applied.collect("all_to_all", items(cotangents, applied.output_counts), parts=True)


def _of_all_gather_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return [total(column) for column in zip(*_swapped(applied, cotangents), strict=True)]


def _of_all_to_all_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return joined(_swapped(applied, cotangents))


def _of_gather_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    """One zero stands for a missing cotangent, since only its own rank need know the shape."""
    sent = [
        applied.device.tensor(0, y.dtype) if g is None else g
        for g, y in zip(cotangents, applied.outputs, strict=True)
    ]
    parts = items(sent, applied.output_counts) if sent else None
    found = applied.collect("scatter", parts, **_chosen(applied, "root", "parts"))
    return [
        applied.call("broadcast_like", *pair) for pair in zip(found, applied.inputs, strict=True)
    ]


def _of_scatter_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    parts = joined(applied.collect("all_gather", tuple(cotangents), parts=True))
    if len(parts) != len(applied.inputs):  # What a rank other than the root passed was ignored.
        return [None] * len(applied.inputs)
    is_root = applied.is_root()
    pairs = zip(parts, applied.inputs, strict=True)
    return [applied.call("keep_like", g, x, is_root) for g, x in pairs]


_DERIVATIVES = {
    "barrier": CONSTANT,
    "all_reduce": _reduction("all_reduce", spread="all_reduce"),
    "reduce": _reduction("reduce", spread="broadcast"),
    "reduce_scatter": _reduction("reduce_scatter", spread="all_gather"),
    "scan": on_nests(_of_scan, _along_scan),
    "broadcast": _move("broadcast", _of_broadcast),
    "all_gather": _move("all_gather", _of_all_gather, _of_all_gather_parts),
    "gather": _move("gather", _of_gather, _of_gather_parts),
    "scatter": _move("scatter", _of_scatter, _of_scatter_parts),
    "all_to_all": _move("all_to_all", _of_all_to_all, _of_all_to_all_parts),
}
"""A collective that is missing here is an op all the same, but cannot be differentiated."""


def _as_op(record: Collective) -> Op:
    def dtype_rule(*dtypes: DType, **attrs: object) -> list[DType]:
        return [record.result_dtype(dtype, attrs) for dtype in dtypes]

    return Op(
        record.name,
        record.kernel,
        dtype_rule,
        signature=record.signature,
        collective=record,
        derivative=_DERIVATIVES.get(record.name),
    )


ops = {name: add(_as_op(record)) for name, record in COLLECTIVES.items()}


# Where each rank's rows lie in a joined array. These are ops, since rules read no shape or rank.


@builtin(dtype=index_dtype, derivative=CONSTANT)
def row_counts(x: Array, /, *, parts: int) -> Array:
    """Gives how many rows each of so many parts gets. A 0-d value is one row."""
    return np.diff(row_bounds(len(x) if x.ndim else 1, parts))


@builtin(dtype=index_dtype, derivative=CONSTANT, traits=Trait.SHAPED_BY_VALUES)
def row_range(counts: Array, part: int, /) -> Array:
    start = counts[:part].sum()
    return np.arange(start, start + counts[part])


@builtin(dtype=index_dtype, derivative=CONSTANT)
def padded_rows(counts: Array, /) -> Array:
    """Indexes parts of these lengths, each filled up with any rows to the longest."""
    starts = np.cumsum(counts) - counts
    return np.minimum(np.add.outer(starts, np.arange(counts.max())).ravel(), counts.sum() - 1)


@builtin(dtype=index_dtype, derivative=CONSTANT)
def unpadded_rows(counts: Array, widths: Array, /) -> Array:
    """Indexes the first `counts` rows of parts that are `widths` long."""
    padding = widths - counts
    return np.arange(counts.sum()) + np.repeat(np.cumsum(padding) - padding, counts)


@builtin(derivative=CONSTANT, traits=Trait.SHAPED_BY_VALUES)
def zero_rows(like: Array, counts: Array, /) -> Array:
    return np.zeros((counts.sum(), *like.shape[1:]), like.dtype)


def _keep_back(applied: Applied, h: Tensor, x: Tensor, like: Tensor, is_kept: Tensor) -> Tensor:
    return applied.call("keep_like", h, x, is_kept)


@builtin(transpose=_keep_back, traits=Trait.SHAPED_BY_VALUES)
def keep_like(x: Array, like: Array, is_kept: Array, /) -> Array:
    """Gives `x` on the ranks that keep it, and on the others zeros of the shape of `like`."""
    return x if is_kept else np.zeros(like.shape, x.dtype)
