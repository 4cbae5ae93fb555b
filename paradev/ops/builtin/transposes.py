"""The derivatives of the collectives.

Gradients are those of the sum of all ranks' outputs, so the transpose of a collective is another.
Each rule sends all its leaves in one call, with zeros for those that have no cotangent here, since
a peer's may have one. A rank that passed or got None has no inputs, or no outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paradev.ops.builtin.reductions import shares_of_extreme
from paradev.ops.derivatives import Applied, Changes, Derivative, Tensor, filled, total

Leaves = Sequence[Tensor]


@dataclass(slots=True)
class AppliedToNest(Applied):
    """Its inputs and outputs are the leaves of nests, a list's items one after another."""

    input_counts: Sequence[int]
    """How many of the inputs each item of a list has. Any other value is one item."""
    output_counts: Sequence[int]
    is_rooted: bool
    """Whether only the root has outputs. Under a controller no op can take those, not even
    `zeros_like`, so the reverse rule gets None as it is."""

    @property
    def device(self) -> Any:
        return self.context.device

    def collect(self, kind: str, value: Any, **attrs: Any) -> Any:
        """Runs a collective under the deadline of this one, and under a name made from its own."""
        name = f"derivative of {self.attrs.get('name') or 'a collective'}"
        return getattr(self.device, kind)(
            value, name=name, timeout=self.attrs.get("timeout"), **attrs
        )

    def ranks(self) -> Tensor:
        return self.device.pack(list(range(self.device.size)))

    def on_root(self, leaves: Leaves) -> Leaves:
        """Zeros on the other ranks, whose inputs were not used."""
        if not self.inputs:
            return []
        is_root = self.ranks() == self.attrs.get("root", 0)
        return [np.where(is_root, leaf, 0) for leaf in leaves]


Transpose = Callable[[AppliedToNest, Leaves], Changes]


def items(leaves: Leaves, counts: Sequence[int]) -> list[tuple[Tensor, ...]]:
    remaining = iter(leaves)
    return [tuple([next(remaining) for _ in range(count)]) for count in counts]


def joined(parts: Sequence[Leaves | None] | None) -> list[Tensor]:
    return [leaf for part in parts or () for leaf in part or ()]


def on_nests(transpose: Transpose, forward: Transpose) -> Derivative:
    """The rules get zeros in place of None."""

    def reverse(applied: Any, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        if not applied.is_rooted:
            cotangents = filled(cotangents, applied.outputs)
        return transpose(applied, cotangents)

    def push(applied: Any, tangents: Changes) -> Changes:
        return forward(applied, filled(tangents, applied.inputs))

    return Derivative(reverse, push, communicates=True)


def _chosen(applied: Applied, *names: str) -> dict[str, Any]:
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


def reduction(kind: str, spread: str) -> Derivative:
    """`spread` is the collective that gives each rank the whole of the cotangents."""

    def transpose(applied: AppliedToNest, cotangents: Leaves) -> Changes:
        whole = tuple(filled(cotangents or [None] * len(applied.inputs), applied.inputs))
        return _slopes(applied, applied.collect(spread, whole, **_chosen(applied, "root")))

    def forward(applied: AppliedToNest, tangents: Leaves) -> Changes:
        terms = tuple(_slopes(applied, tangents))
        return applied.collect(kind, terms, **_chosen(applied, "root")) or ()

    return on_nests(transpose, forward)


def move(kind: str, transpose: Transpose, transpose_parts: Transpose | None = None) -> Derivative:
    def either(applied: AppliedToNest, cotangents: Leaves) -> Changes:
        rule = transpose_parts if transpose_parts and applied.attrs.get("parts") else transpose
        return rule(applied, cotangents)

    def forward(applied: AppliedToNest, tangents: Leaves) -> Changes:
        has_parts = applied.attrs.get("parts")
        is_dealt = has_parts and kind in ("scatter", "all_to_all")
        value = items(tangents, applied.input_counts) if is_dealt else tuple(tangents)
        is_absent = not tangents and kind in ("broadcast", "scatter")
        result = applied.collect(
            kind, None if is_absent else value, **_chosen(applied, "root", "parts")
        )
        return joined(result if has_parts and kind != "scatter" else [result])

    return on_nests(either, forward)


def _gathered_counts(applied: AppliedToNest) -> Any:
    own = [applied.call("row_counts", x, parts=1) for x in applied.inputs]
    return applied.collect("all_gather", tuple(own))


def _own_rows(applied: AppliedToNest, wholes: Leaves, counts: Leaves) -> Changes:
    ranks = applied.ranks()
    return [
        applied.call("reshape_like", whole[applied.call("row_range", rows, ranks)], x)
        for whole, rows, x in zip(wholes, counts, applied.inputs, strict=True)
    ]


def of_all_gather(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    """A reduce_scatter would cut evenly, and the rows need not have come so."""
    wholes = applied.collect("all_reduce", tuple(cotangents))
    return _own_rows(applied, wholes, _gathered_counts(applied))


def of_gather(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    counts = _gathered_counts(applied)
    wholes = [
        applied.call("zero_rows", x, rows) if g is None else g
        for g, x, rows in zip(
            cotangents or [None] * len(counts), applied.inputs, counts, strict=True
        )
    ]
    spread = applied.collect("broadcast", tuple(wholes), **_chosen(applied, "root"))
    return _own_rows(applied, spread, counts)


def of_broadcast(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return applied.on_root(applied.collect("all_reduce", tuple(cotangents)))


def of_scatter(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return applied.on_root(applied.collect("all_gather", tuple(cotangents)))


def of_all_to_all(applied: AppliedToNest, cotangents: Leaves) -> Changes:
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


def _swapped(applied: AppliedToNest, cotangents: Leaves) -> Any:
    return applied.collect("all_to_all", items(cotangents, applied.output_counts), parts=True)


def of_all_gather_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return [total(column) for column in zip(*_swapped(applied, cotangents), strict=True)]


def of_all_to_all_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    return joined(_swapped(applied, cotangents))


def of_gather_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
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


def of_scatter_parts(applied: AppliedToNest, cotangents: Leaves) -> Changes:
    parts = joined(applied.collect("all_gather", tuple(cotangents), parts=True))
    if len(parts) != len(applied.inputs):  # What a rank other than the root passed was ignored.
        return [None] * len(applied.inputs)
    is_root = applied.ranks() == applied.attrs.get("root", 0)
    pairs = zip(parts, applied.inputs, strict=True)
    return [applied.call("keep_like", g, x, is_root) for g, x in pairs]
