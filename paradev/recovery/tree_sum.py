"""A sum over shards whose bits do not depend on how many ranks compute it.

The order of addition is a binary tree over the shard numbers. Each rank takes a run of shards and
adds up the subtrees that lie within it, like carries in a binary counter, so it holds only
O(log shards) partial sums. The rest of the tree is added slice by slice, one slice on each rank.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.collectives import moves, reductions
from paradev.collectives.call import Call
from paradev.executor.context import Context
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import Kind, Wrap, as_array, kind_of, restore
from paradev.values.nests import Nest


class _Subtree(NamedTuple):
    """The sum of `width` shards from `start`, as an array for each leaf."""

    start: int
    width: int
    sums: list[Array]


class _Form(NamedTuple):
    """What every shard's result must have in common."""

    keys: list[str | None]
    leaves: list[tuple[DType, tuple[int, ...]] | None]
    """The dtype and shape of each, unless it is None."""

    def __str__(self) -> str:
        shown = [
            f"{(key or '').lstrip(chr(0))} {leaf and f'{leaf[0]}{list(leaf[1])}'}".strip()
            for key, leaf in zip(self.keys, self.leaves, strict=True)
        ]
        return ", ".join(shown)[:400]


def own_shards(count: int, rank: int, size: int) -> range:
    """Gives the run of shards that a rank computes."""
    return range(*moves.row_bounds(count, size)[rank : rank + 2])


class TreeSum:
    """One sum on one rank. Give `add` each of `own_shards` in order, and then call `total`."""

    def __init__(self, context: Context, count: int) -> None:
        self._context, self._count = context, count
        self.own_shards = own_shards(count, context.group.rank, context.group.size)
        self._stack: list[_Subtree] = []
        self._form: _Form | None = None
        self._template: object = None
        self._spent: list[Array] | None = None

    def add(self, shard: int, compute: Callable[[], object]) -> None:
        arrays = self._arrays_of(Nest(compute()), shard)
        stack = self._stack
        if not (stack and _are_siblings(stack[-1], _Subtree(shard, 1, arrays))):
            # These become running sums, so they must be ours. The function may reuse its buffers.
            for index in range(len(arrays)):
                is_ours = sys.getrefcount(arrays[index]) == 2 and arrays[index].flags.owndata
                if not (is_ours and arrays[index].flags.carray):
                    arrays[index] = arrays[index].copy()
        # Used again for the result, these spare the page faults of new arrays.
        is_last = shard == self.own_shards[-1]
        self._spent = stack[-1].sums if is_last and len(stack) > 1 else None
        _push(stack, _Subtree(shard, 1, arrays))

    def total(self) -> Any:
        """Gives the sum over all ranks' shards. It is collective."""
        return self._context.blocking("step.sum", self._combine)

    def _arrays_of(self, nest: Nest, shard: int) -> list[Array]:
        arrays, kinds = [], []
        leaves: list[tuple[DType, tuple[int, ...]] | None] = []
        for index, leaf in enumerate(nest.leaves):
            kinds.append(kind := kind_of(leaf))
            if leaf is None:
                leaves.append(None)
                continue
            if kind is Kind.OBJECT:
                raise InvalidArgumentError(
                    f"cannot add {nest.name(index)}: it is {type(leaf).__name__}"
                )
            array = as_array(leaf, kind)
            dtype = reductions.result_dtype(array.dtype, "sum")
            leaves.append((dtype, array.shape))
            is_narrow = dtype.kind not in "iu" and dtype.itemsize <= 2
            arrays.append(array.astype(np.float32 if is_narrow else dtype, copy=False))
        form = _Form(nest.keys, leaves)
        if self._form is None:
            self._form, self._template = form, nest.rebuild([kind.value for kind in kinds])
        elif form != self._form:
            raise _unlike(self._stack[0].start, self._form, shard, form)
        return arrays

    def _combine(self, call: Call) -> object:
        call.facts["number of shards"] = self._count
        view, stack, wrap = call.view, self._stack, self._context.wrap
        spans = [(subtree.start, subtree.width) for subtree in stack]
        shared = call.share((self._form, spans, self._template if view.rank == 0 else None))
        form, _, template = shared[0]
        for other, their_spans, _ in shared:
            if other and other != form:
                raise _unlike(0, form, their_spans[0][0], other)
        if view.size == 1:
            sums = _collapse(stack)
        elif [len(their_spans) for _, their_spans, _ in shared] == [1, 1]:
            sums = self._spent or [np.empty_like(array) for array in stack[0].sums]
            reductions.all_reduce(call, wrap, stack[0].sums, "sum", sums, None)
        else:
            sums = self._combine_by_slices(call, wrap)
        return _rebuild(form, template, sums, wrap)

    def _combine_by_slices(self, call: Call, wrap: Wrap) -> list[Array]:
        size = call.view.size
        sliced = [[moves.split_rows(a.reshape(-1), size) for a in s.sums] for s in self._stack]
        outgoing = [
            [
                (s.start, s.width, [cuts[to] for cuts in sums])
                for s, sums in zip(self._stack, sliced, strict=True)
            ]
            for to in range(size)
        ]
        stack: list[_Subtree] = []
        for subtrees in moves.all_to_all(call, wrap, outgoing, parts=True):
            for subtree in subtrees:
                _push(stack, _Subtree(*subtree))
        joined: list[Array] = moves.all_gather(call, wrap, _collapse(stack), parts=False)
        return joined


def _are_siblings(left: _Subtree, right: _Subtree) -> bool:
    return left.width == right.width and left.start % (2 * left.width) == 0


def _merge(left: _Subtree, right: _Subtree) -> _Subtree:
    for total, more in zip(left.sums, right.sums, strict=True):
        np.add(total, more, out=total)
    return _Subtree(left.start, left.width + right.width, left.sums)


def _push(stack: list[_Subtree], subtree: _Subtree) -> None:
    while stack and _are_siblings(stack[-1], subtree):
        subtree = _merge(stack.pop(), subtree)
    stack.append(subtree)


def _collapse(stack: list[_Subtree]) -> list[Array]:
    """Adds what a count that is no power of two leaves over, from the small end."""
    subtree = stack.pop()
    while stack:
        subtree = _merge(stack.pop(), subtree)
    return subtree.sums


def _rebuild(form: _Form, template: object, sums: Sequence[Array], wrap: Wrap) -> object:
    nest, remaining = Nest(template), iter(sums)
    return nest.rebuild(
        [
            leaf
            and restore(
                next(remaining).reshape(leaf[1]).astype(leaf[0], copy=False), Kind(kind), wrap
            )
            for leaf, kind in zip(form.leaves, nest.leaves, strict=True)
        ]
    )


def _unlike(first: int, first_form: _Form, other: int, other_form: _Form) -> InvalidArgumentError:
    return InvalidArgumentError(
        "step.sum: every shard must give the same keys, dtypes and shapes\n"
        f"  shard {first}  {first_form}\n  shard {other}  {other_form}"
    )
