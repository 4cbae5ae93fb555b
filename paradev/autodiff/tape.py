"""Reverse mode: a list of the ops that ran, walked backwards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paradev.autodiff.differentiator import (
    Differentiator,
    cast_like,
    checked,
    conformed,
    is_complex,
    lost_by,
    no_derivative,
    on_any_rank,
    open_nest,
    paired,
    released,
)
from paradev.autodiff.stand_ins import as_tensor, can_vary
from paradev.core import dispatch
from paradev.core.dispatch import Dispatcher, Use
from paradev.core.tensor import ParallelTensor
from paradev.ops.builtin.collective import AppliedToNest
from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor
from paradev.ops.numpy_calls import NumpyOp
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.nests import Nest

T = TypeVar("T")


class _Record(NamedTuple):
    op: Op
    context: Dispatcher
    derivative: Derivative | None
    applied: Applied

    def on_any_rank(self, flag: bool) -> bool:
        is_shared = self.derivative and self.derivative.communicates
        return on_any_rank(self.context, flag) if is_shared else flag


class GradientTape(Differentiator[ParallelTensor]):
    """Inside a `with` block, a tape records this thread's ops that depend on a watched tensor.

    It gives gradients once and then frees what it held, unless it is `persistent`. To
    differentiate a derivative, compute that inside the block of an outer tape or accumulator.

    ```python
    x = device.tensor([1.0, 2.0])
    with paradev.GradientTape() as tape:
        tape.watch(x)
        y = np.sum(x * x)
    assert tape.gradient(y, x).tolist() == [2, 4]
    ```
    """

    def __init__(self, persistent: bool = False) -> None:
        self._is_persistent, self._is_spent = persistent, False
        self._followed = {}
        self._records: list[_Record] = []
        self._doubtful: set[int] = set()
        """Those followed only because a peer may have watched its input to a collective."""
        self._reads: dict[int, str] = {}
        """How doubtful tensors were read, which is an error if that turns out to matter."""

    def watch(self, value: T) -> T:
        """Follows a floating-point tensor, or a nest of them, and gives it back.

        In place of a plain array it gives a stand-in, which must be used from then on:
        `w = tape.watch(w)`.
        """
        self._check_unspent()
        nest = Nest(value)
        tensors = [as_tensor(leaf) for leaf in nest.leaves]
        self._watch_all(tensors)
        watched: T = nest.rebuild(tensors)
        return watched

    def gradient(self, target: object, sources: T, output_gradients: object = None) -> T:
        """Gives the gradient by each source of the sum of `target`, over its elements and ranks.

        Both may be nests. A source on which the target does not depend gets None. The elements are
        weighted by `output_gradients`, if given. It is collective if the tape saw a collective.
        """
        self._check_unspent()
        wanted = Nest(sources)
        for index, x in enumerate(wanted.leaves):
            if not isinstance(x, ParallelTensor | None):
                raise InvalidArgumentError(
                    f"{wanted.name(index)} among the sources is a plain {type(x).__name__}, which "
                    "no tape can follow. Write `x = tape.watch(x)`, or use paradev.grad."
                )
        found = self._gradients(target, wanted.leaves, output_gradients)
        gradients: T = wanted.map(lambda x: released(found.get(id(x))))
        return gradients

    def check_read(self, tensor: object, how: str) -> None:
        if id(tensor) in self._doubtful:
            self._reads[id(tensor)] = how
        else:
            super().check_read(tensor, how)

    def _watch_all(self, tensors: Sequence[object]) -> None:
        for x in filter(can_vary, tensors):
            self._followed[id(x)] = x
            self._doubtful.discard(id(x))

    def _gradients(
        self, target: object, sources: Sequence[object], seeds: object = None
    ) -> dict[int, Tensor | None]:
        """Gives the gradients by the `id` of each source."""
        cotangents: dict[int, Tensor] = {}
        for y, seed in self._seeds(target, seeds):
            _accumulate(cotangents, y, seed)
        path = self._path_from(sources)
        if not self._is_persistent:
            dispatch.remove(self)
            self._is_spent, self._followed, self._records = True, {}, []
            self._doubtful, self._reads = set(), {}
        return _walk_back(path, cotangents, set(map(id, sources)))

    def _follow(
        self, use: Use, derivative: Derivative | None, applied: Applied, is_certain: bool
    ) -> None:
        followed, doubtful = self._followed, self._doubtful
        outputs = [y for y in applied.outputs if can_vary(y)]
        is_shared = derivative and derivative.communicates
        if not (outputs or is_shared):
            return
        self._records.append(_Record(use.op, use.context, derivative, applied))
        for y in outputs:
            followed[id(y)] = y
        if (doubtful or is_shared) and not is_certain:
            inputs = [id(x) for x in applied.inputs if id(x) in followed]
            if doubtful.issuperset(inputs):
                doubtful.update(map(id, outputs))

    def _has_collectives(self) -> bool:
        return any(r.derivative and r.derivative.communicates for r in self._records)

    def _check_unspent(self) -> None:
        if self._is_spent:
            raise FailedPreconditionError(
                "this tape has given its gradients and let go of its record. To ask more than "
                "once, use GradientTape(persistent=True)."
            )

    def _seeds(self, target: object, given: object) -> list[tuple[Tensor, Tensor]]:
        leaves = open_nest(target, "the value to differentiate").leaves
        self._check_other_threads(leaves)
        if given is None:
            targets = [y for y in leaves if id(y) in self._followed]
            return [(y, np.ones_like(self._on_every_rank(y))) for y in targets]
        return [
            (y, conformed(seed, self._on_every_rank(y)))
            for y, seed in paired(target, given, "output gradients")
            if seed is not None and id(y) in self._followed
        ]

    def _on_every_rank(self, y: ParallelTensor) -> Any:
        """Broadcasts a result that some ranks lack, on which a controller can run no op."""
        for *_, applied in self._records if y._context.is_controller else ():
            is_rooted = isinstance(applied, AppliedToNest) and applied.is_rooted
            if is_rooted and any(output is y for output in applied.outputs):
                last = y._context.size - 1  # An exclusive scan leaves out only the first rank.
                owner = last if applied.attrs.get("exclusive") else applied.attrs.get("root", 0)
                return y._context.device.broadcast(y, owner)
        return y

    def _path_from(self, sources: Sequence[object]) -> list[tuple[_Record, list[bool]]]:
        """Gives the records that depend on a source, and which of their inputs do."""
        followed, path = self._followed, []
        reached = {id(x) for x in sources} & followed.keys()
        for record in self._records:
            needed = [id(x) in reached for x in record.applied.inputs]
            if record.on_any_rank(True in needed):
                path.append((record, needed))
                reached.update([id(y) for y in record.applied.outputs if id(y) in followed])
        for key in reached & self._reads.keys():
            raise lost_by(self._reads[key])
        return path


def _walk_back(
    path: list[tuple[_Record, list[bool]]], cotangents: dict[int, Tensor], sources: set[int]
) -> dict[int, Tensor | None]:
    """Applies the reverse rules, and lets go of each record and cotangent once it is used."""
    kept = {}
    calls = [record for record, _ in path if isinstance(record.op, NumpyOp)]
    felt = set(cotangents)  # With such calls, the tensors known to bear on this rank's target.
    while path:
        record, needed = path.pop()
        op, _, derivative, applied = record
        given, has_any = [], False
        for key in map(id, applied.outputs):
            given.append(g := cotangents.pop(key, None))
            has_any = has_any or g is not None
            if key in sources:
                kept[key] = g
        if not record.on_any_rank(has_any):
            continue
        if calls and (culprit := _culprit(record, calls)):
            _refuse(culprit, record, given, felt)
            continue
        found = checked(op.name, derivative, applied).reverse(applied, given, needed)
        for x, g, is_needed in zip(applied.inputs, found, needed, strict=True):
            if is_needed and g is not None:
                _accumulate(cotangents, x, cast_like(g, x))
        if calls:
            felt.update(_felt_inputs(applied, found, felt))
    return kept | cotangents


def _culprit(record: _Record, calls: list[_Record]) -> str | None:
    """Names the numpy call without an op that stops the walk at this record, if one does."""
    if isinstance(record.op, NumpyOp):
        return record.op.name
    is_composite = record.derivative and record.derivative.is_composite
    has_complex = any(map(is_complex, record.applied.outputs))  # Such as a product of FFTs.
    if has_complex and not is_composite:
        sources = [call for call in calls if any(map(is_complex, call.applied.outputs))]
        return sources[-1].op.name if sources else None
    return None


def _refuse(name: str, record: _Record, cotangents: Changes, felt: set[int]) -> None:
    """Raises, unless only a collective has brought the cotangents, and they turn out to be 0.

    A collective gives every leaf a cotangent, also a metric that travels with the loss.
    """
    if not felt.isdisjoint(map(id, record.applied.outputs)):
        raise no_derivative(name)
    kernel = functools.partial(_check_zeros, name)
    check = NumpyOp(name, kernel, None, 0, is_builtin=False, derivative=CONSTANT)
    record.context.apply(check, [g for g in cotangents if g is not None], {})


def _check_zeros(name: str, *cotangents: Array) -> None:
    if any(np.any(abs(g) > 0) for g in cotangents):
        raise no_derivative(name)


def _felt_inputs(applied: Applied, found: Changes, felt: set[int]) -> list[int]:
    sources, targets = applied.places
    places = {at for at, y in zip(targets, applied.outputs, strict=True) if id(y) in felt}
    triples = zip(sources, applied.inputs, found, strict=True)
    return [id(x) for at, x, g in triples if at in places and g is not None]


def _accumulate(cotangents: dict[int, Tensor], x: Tensor, g: Tensor) -> None:
    earlier = cotangents.get(id(x))
    cotangents[id(x)] = g if earlier is None else earlier + g
