"""Forward mode: each op's tangents, computed as it runs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from paradev.autodiff.differentiator import (
    Differentiator,
    cast_like,
    checked,
    conformed,
    no_derivative,
    on_any_rank,
    open_nest,
    paired,
    ranks_may_differ,
)
from paradev.autodiff.stand_ins import can_vary
from paradev.autodiff.tape import GradientTape
from paradev.core.dispatch import Use, active
from paradev.core.tensor import ParallelTensor
from paradev.ops.derivatives import Applied, Changes, Derivative, Lost, Tensor
from paradev.ops.numpy_calls import NumpyOp
from paradev.status import InvalidArgumentError

T = TypeVar("T")


class ForwardAccumulator(Differentiator[tuple[Any, weakref.ref[Tensor]]]):
    """Inside a `with` block, this finds how each result moves as `primals` move along `tangents`.

    Both are tensors, or nests of the same form. Tangents are computed as this thread's ops run,
    and each is freed with its tensor.

    ```python
    x = device.tensor([1.0, 2.0])
    with paradev.ForwardAccumulator(x, np.array([1.0, 0.0])) as accumulator:
        y = x**3
    assert accumulator.jvp(y).tolist() == [3, 0]
    ```
    """

    def __init__(self, primals: object, tangents: object) -> None:
        self._followed = {}
        for x, tangent in paired(primals, tangents, "tangents"):
            if not isinstance(x, ParallelTensor | None):
                raise InvalidArgumentError(
                    f"a primal is a plain {type(x).__name__}, which no accumulator can follow. "
                    "Make it a tensor, or use paradev.jvp."
                )
            if id(x) in self._followed:
                raise InvalidArgumentError("a tensor is among the primals twice")
            if tangent is not None and can_vary(x):
                self._keep(x, tangent if isinstance(tangent, Lost) else conformed(tangent, x))

    def jvp(self, value: T) -> T:
        """Gives the tangent of a tensor, or of each in a nest: zeros if no primal moves it."""

        def tangent_or_zeros(y: Tensor | None) -> Tensor | None:
            tangent: Tensor | None = self._tangent(y)
            if isinstance(tangent, Lost):
                raise no_derivative(tangent)
            return np.zeros_like(y) if tangent is None and y is not None else tangent

        nest = open_nest(value, "the value to differentiate")
        self._check_other_threads(nest.leaves)
        tangents: T = nest.map(tangent_or_zeros)
        return tangents

    def _tangent(self, x: object) -> Any:
        """Gives a tensor, a `Lost` or None."""
        entry = self._followed.get(id(x))
        return None if entry is None else entry[0]

    def _keep(self, x: Tensor, tangent: Tensor | Lost) -> None:
        key, owner = id(x), weakref.ref(self)  # A strong one would make a cycle, and delay freeing.

        def forget(_: object) -> None:
            if accumulator := owner():
                accumulator._followed.pop(key, None)

        self._followed[key] = tangent, weakref.ref(x, forget)

    def _follow(
        self, use: Use, derivative: Derivative | None, applied: Applied, is_certain: bool
    ) -> None:
        tangents = [self._tangent(x) for x in applied.inputs]
        if derivative and derivative.communicates:
            has_any = any(tangent is not None for tangent in tangents)
            if not (is_certain or on_any_rank(use.context, has_any)):
                return
        elif not any(map(can_vary, applied.outputs)):
            return
        for y, tangent in zip(
            applied.outputs, _pushed(use, derivative, applied, tangents), strict=True
        ):
            if tangent is not None and can_vary(y):
                self._keep(y, tangent if isinstance(tangent, Lost) else cast_like(tangent, y))


def _pushed(
    use: Use, derivative: Derivative | None, applied: Applied, tangents: list[Any]
) -> Sequence[Tensor | Lost | None]:
    """Gives the outputs' tangents. One that is lost is an error only when it is asked for."""
    name, count = use.op.name, len(applied.outputs)
    if isinstance(use.op, NumpyOp):
        return [Lost(name)] * count
    if derivative and derivative.is_composite:
        assert derivative.forward
        return derivative.forward(applied, tangents)
    sources, targets = applied.places
    lost = {at: d for at, d in zip(sources, tangents, strict=True) if isinstance(d, Lost)}
    if not (derivative and derivative.communicates):
        if lost and lost.keys() >= set(targets):
            return [lost[at] for at in targets]
    elif ranks_may_differ(use.context) and not active.tracer:
        everyones = use.context.device.all_gather(lost, parts=True, name="differentiation")
        lost = {at: loss for theirs in everyones for at, loss in theirs.items()}
    # In a trace the peers cannot hear of a loss, and must not take it for 0.
    pairs = zip(applied.inputs, tangents, strict=True)
    tangents = [np.full_like(x, np.nan) if isinstance(d, Lost) else d for x, d in pairs]
    derivative = checked(name, derivative, applied)
    rule = derivative.forward or functools.partial(_transposed, derivative)
    return [lost.get(at, d) for at, d in zip(targets, rule(applied, tangents), strict=True)]


def _transposed(derivative: Derivative, applied: Applied, tangents: Changes) -> Changes:
    """Stands in for a forward rule. The reverse rule is linear, so that is its own gradient."""
    with GradientTape() as tape:
        probes = tape.watch([np.zeros_like(y) if can_vary(y) else None for y in applied.outputs])
        found = derivative.reverse(applied, probes, [d is not None for d in tangents])
    return tape.gradient(tuple(found), probes, tuple(tangents))
