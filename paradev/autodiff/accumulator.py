"""Forward mode: each op's tangents, computed as it runs."""

from __future__ import annotations

import weakref
from typing import TypeVar

import numpy as np

from paradev.autodiff.differentiator import (
    Differentiator,
    cast_like,
    checked,
    conformed,
    on_any_rank,
    open_nest,
    paired,
)
from paradev.autodiff.stand_ins import can_vary
from paradev.autodiff.tape import GradientTape
from paradev.core.dispatch import Use
from paradev.core.tensor import ParallelTensor
from paradev.ops.derivatives import Applied, Changes, Derivative, Tensor
from paradev.status import InvalidArgumentError

T = TypeVar("T")


class ForwardAccumulator(Differentiator[tuple[Tensor, weakref.ref[Tensor]]]):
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
                self._keep(x, conformed(tangent, x))

    def jvp(self, value: T) -> T:
        """Gives the tangent of a tensor, or of each in a nest: zeros if no primal moves it."""

        def tangent_or_zeros(y: Tensor | None) -> Tensor | None:
            tangent = self._tangent(y)
            return np.zeros_like(y) if tangent is None and y is not None else tangent

        nest = open_nest(value, "the value to differentiate")
        self._check_other_threads(nest.leaves)
        tangents: T = nest.map(tangent_or_zeros)
        return tangents

    def _tangent(self, x: object) -> Tensor | None:
        entry = self._followed.get(id(x))
        return None if entry is None else entry[0]

    def _keep(self, x: Tensor, tangent: Tensor) -> None:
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
        derivative = checked(use.op.name, derivative, applied)
        if derivative.forward:
            found = derivative.forward(applied, tangents)
        else:
            found = _transposed(derivative, applied, tangents)
        for y, tangent in zip(applied.outputs, found, strict=True):
            if tangent is not None and can_vary(y):
                self._keep(y, cast_like(tangent, y))


def _transposed(derivative: Derivative, applied: Applied, tangents: Changes) -> Changes:
    """Stands in for a forward rule. The reverse rule is linear, so that is its own gradient."""
    with GradientTape() as tape:
        probes = tape.watch([np.zeros_like(y) if can_vary(y) else None for y in applied.outputs])
        found = derivative.reverse(applied, probes, [d is not None for d in tangents])
    return tape.gradient(tuple(found), probes, tuple(tangents))
