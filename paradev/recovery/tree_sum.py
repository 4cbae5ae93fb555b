"""A sum over shards whose bits do not depend on how many ranks compute it.

The order of addition is a binary tree over the shard numbers. Each rank takes a run of shards and
adds up the subtrees that lie within it, like carries in a binary counter, so it holds only
O(log shards) partial sums. The rest of the tree is added slice by slice, one slice on each rank,
or for small values whole on every rank.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paradev.collectives import moves, operators
from paradev.collectives.call import Call
from paradev.executor.context import Context
from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType, dtype_code
from paradev.values.leaves import (
    ADAPTED_KINDS,
    Kind,
    adapter_of,
    as_array,
    kind_of,
    object_name,
    restore,
)
from paradev.values.nests import OpenNest

S = TypeVar("S")

_SMALL_BYTES = 64 << 10  # Up to here in all, the subtrees travel with their forms, in one round.

_Span = tuple[int, int]
"""A subtree's first shard, and the one after its last."""


class _Form(NamedTuple):
    """What every shard's result must have in common."""

    keys: list[str | None]
    leaves: list[tuple[str | DType, tuple[int, ...]] | None]
    """The dtype and shape of each, unless it is None."""
    statics: dict[str, str]

    def layouts(self) -> list[tuple[tuple[int, ...], DType]]:
        """Gives the shape and dtype of each array of a sum that is under way."""
        return [(leaf[1], _dtypes(leaf[0])[1]) for leaf in self.leaves if leaf]

    def __str__(self) -> str:
        shown = [
            f"{(key or '').lstrip(chr(0))} {leaf and f'{np.dtype(leaf[0])}{list(leaf[1])}'}".strip()
            for key, leaf in zip(self.keys, self.leaves, strict=True)
        ]
        return ", ".join(shown)[:400]

    def shown_beside(self, other: _Form) -> str:
        """Describes it by the first class or static field in which the two differ, if any."""
        for topic in self.statics | other.statics:
            if self.statics.get(topic) != other.statics.get(topic):
                return f"the {topic} is {self.statics.get(topic, 'none')}"
        return str(self)


class _Model(NamedTuple):
    """A rank's first result, without its values. That of shard 0 shapes the sum."""

    form: _Form
    kinds: list[int]
    traits: list[object]
    nest: OpenNest | None
    """It is None in the model of another rank, if pickle cannot carry its records."""

    def pickled(self) -> bytes:
        assert self.nest
        head = tuple(self.form), self.kinds, self.traits
        if not self.nest.has_records:
            return pickle.dumps((*head, self.nest.rebuild(self.kinds)), 5)
        try:
            return pickle.dumps((*head, self.nest), 5)
        except (pickle.PicklingError, TypeError, AttributeError):
            return pickle.dumps((*head, None), 5)

    @staticmethod
    def unpickled(data: bytes) -> _Model:
        form, kinds, traits, nest = pickle.loads(data)
        return _Model(_Form(*form), kinds, traits, nest if form[2] else OpenNest(nest))


def own_shards(count: int, rank: int, size: int) -> range:
    """Gives the run of shards that a rank computes."""
    return range(*moves.row_bounds(count, size)[rank : rank + 2])


class TreeSum:
    """One sum on one rank. Give `add` each of `own_shards` in order, and then call `total`."""

    def __init__(
        self,
        context: Context,
        count: int,
        sketch: object = None,
        keys: Sequence[object] | None = None,
        hint: int = 0,
    ) -> None:
        """The ranks must agree on `sketch`. If the shards are blocks, errors name their `keys`."""
        self._context, self._count, self._sketch, self._keys = context, count, sketch, keys
        self._hint, self.do_hints_differ = hint, False
        self.own_shards = own_shards(count, context.group.rank, context.group.size)
        self._stack: list[list[Array]] = []
        """The sums of the subtrees so far, each as an array for each leaf."""
        self._model: _Model | None = None
        self._places: object = None
        """The model's nest with each leaf's index in a sum, for native code to find the leaves."""

    def add(self, shard: int, function: Callable[[S], object], argument: S) -> None:
        """Adds the function's result. Arrays that nothing else holds are used up, not copied."""
        stack, value = self._stack, function(argument)
        terms = _native.terms_like(value, self._places, stack[0]) if stack else None
        if terms is None:
            terms = self._terms_of(OpenNest(value), shard)
        del value
        first = self.own_shards.start
        _native.push_terms(stack, terms, False, first, shard, shard + 1, self._count)

    def total(self) -> Any:
        """Gives the sum over all ranks' shards. It is collective."""
        return self._context.blocking("step.sum", self._combine)

    def _terms_of(self, nest: OpenNest, shard: int) -> list[Array]:
        """Takes any result apart and checks it, where native code takes only the usual ones."""
        terms: list[Array] = []
        form, kinds = _Form(nest.keys, [], nest.statics), []
        traits: list[object] = []
        places: list[object] = []
        for index, leaf in enumerate(nest.leaves):
            kinds.append(int(kind := kind_of(leaf)))
            traits.append(adapter_of(kind).traits(leaf) if kind in ADAPTED_KINDS else None)
            if leaf is None:
                form.leaves.append(None)
                places.append(None)
                continue
            if kind is Kind.OBJECT:
                raise InvalidArgumentError(
                    f"cannot add {nest.name(index)}: it is {object_name(leaf)}"
                )
            array = as_array(leaf, kind)
            code, wide = _dtypes(array.dtype)
            form.leaves.append((code, array.shape))
            places.append(len(terms) if wide == code else ...)
            terms.append(array.astype(wide, copy=False))
        if not self._model:
            nest.leaves = []
            self._model = _Model(form, kinds, traits, nest)
            self._places = ... if nest.has_records else nest.rebuild(places)
        elif form != self._model.form:
            raise self._unlike(self.own_shards.start, self._model.form, shard, form)
        return terms

    def _combine(self, call: Call) -> object:
        call.facts["number of shards"] = self._count
        call.facts["hash of the shards"] = self._sketch
        stack, spans = self._stack, _spans(self._count, call.view.size)
        nbytes = sum([array.nbytes for array in stack[0]]) * sum(map(len, spans)) if stack else 0
        is_sent = len(spans) > 1 and nbytes <= _SMALL_BYTES
        data = [[array.tobytes() for array in sums] for sums in stack] if is_sent else None
        own = self._model.pickled() if self._model else b""
        models, datas, hints = zip(*call.share((own, data, self._hint)), strict=True)
        self.do_hints_differ = len(set(hints)) > 1
        model = self._agreed_model(own, models)
        if len(spans) == 1:
            [sums] = stack
        elif datas[0] is not None:
            layouts = model.form.layouts()
            subtrees = [
                [np.ndarray(*layout, part) for layout, part in zip(layouts, parts, strict=True)]
                for parts in _chained(datas)
            ]
            sums = self._joined(spans, subtrees, are_ours=False)
        elif [len(each) for each in spans] == [1, 1] and all(map(_has_kernel, stack[0])):
            [sums] = stack
            call.reduce("sum", [sums], [sums])
        else:
            sums = self._combine_by_slices(call, model.form, spans)
        remaining, wrap = iter(sums), self._context.wrap
        leaves = [
            leaf and restore(next(remaining).astype(leaf[0], copy=False), Kind(kind), wrap, like)
            for leaf, kind, like in zip(model.form.leaves, model.kinds, model.traits, strict=True)
        ]
        assert model.nest
        return model.nest.rebuild(leaves)

    def _agreed_model(self, own: bytes, shared: Sequence[bytes]) -> _Model:
        """Gives that of shard 0, if all ranks have its form."""
        model = self._model if self._model and own == shared[0] else _Model.unpickled(shared[0])
        for rank, theirs in enumerate(shared):
            form = model.form if theirs in (b"", shared[0]) else _Model.unpickled(theirs).form
            if form != model.form:
                raise self._unlike(
                    0, model.form, own_shards(self._count, rank, len(shared)).start, form
                )
        if not model.form.statics:
            return model
        if b"" in shared and not _Model.unpickled(shared[0]).nest:
            raise InvalidArgumentError(
                "step.sum: a rank has no shard, and pickle cannot take the result's class and "
                "static fields there. Define them at the top of a module, or use more shards."
            )
        return model._replace(nest=self._model.nest) if self._model else model

    def _unlike(self, first: int, first_form: _Form, other: int, form: _Form) -> Exception:
        names = [
            f"block {self._keys[at]!r}" if self._keys else f"shard {at}" for at in (first, other)
        ]
        return InvalidArgumentError(
            "step.sum: every shard must give the same keys, dtypes and shapes\n"
            f"  {names[0]}  {first_form.shown_beside(form)}\n"
            f"  {names[1]}  {form.shown_beside(first_form)}"
        )

    def _combine_by_slices(
        self, call: Call, form: _Form, spans: Sequence[list[_Span]]
    ) -> list[Array]:
        rank, size = call.view.rank, call.view.size
        sums = [_native.empty(*layout) for layout in form.layouts()]
        targets, held = _slices(sums, size), [_slices(each, size) for each in self._stack]
        coming = [
            [[_native.empty(part.shape, part.dtype) for part in targets[rank]] for _ in theirs]
            for theirs in (*spans[:rank], [], *spans[rank + 1 :])
        ]
        sends = [[] if to == rank else _chained([each[to] for each in held]) for to in range(size)]
        call.move(sends, list(map(_chained, coming)))
        coming[rank] = [each[rank] for each in held]
        call.move([self._joined(spans, _chained(coming), are_ours=True)], targets)
        return sums

    def _joined(
        self, spans: Sequence[list[_Span]], subtrees: list[list[Array]], *, are_ours: bool
    ) -> list[Array]:
        """Adds up the subtrees of all ranks."""
        stack: list[list[Array]] = []
        for span, terms in zip(_chained(spans), subtrees, strict=True):
            _native.push_terms(stack, terms, are_ours, 0, *span, self._count)
        return stack[0]


@functools.lru_cache(64)
def _dtypes(given: str | DType) -> tuple[str | DType, DType]:
    """Gives the code of a sum's dtype, and the dtype in which it is added."""
    dtype = operators.result_dtype(np.dtype(given), "sum")
    is_narrow = dtype.kind not in "iu" and dtype.itemsize <= 2
    return dtype_code(dtype), np.dtype(np.float32) if is_narrow else dtype


@functools.lru_cache(16)
def _spans(count: int, size: int) -> list[list[_Span]]:
    """Lists for each rank the largest subtrees within its shards."""
    spans: list[list[_Span]] = []
    for start, stop in itertools.pairwise(moves.row_bounds(count, size)):
        spans.append([])
        while start < stop:
            width = start & -start or 1 << count.bit_length()
            while (end := min(start + width, count)) > stop:
                width //= 2
            spans[-1].append((start, end))
            start = end
    return spans


def _has_kernel(array: Array) -> bool:
    return _native.has_kernel(array.dtype, "sum")


def _slices(arrays: list[Array], size: int) -> list[list[Array]]:
    """Gives for each rank its slice of each array."""
    cuts = [moves.split_rows(array.reshape(-1), size) for array in arrays]
    return [[each[rank] for each in cuts] for rank in range(size)]


def _chained(lists: Sequence[list[S]]) -> list[S]:
    return list(itertools.chain.from_iterable(lists))
