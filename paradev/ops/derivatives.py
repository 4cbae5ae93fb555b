"""How an op carries its derivative.

Rules are written in ops, so they can be differentiated and traced in turn. They never read a value,
a shape or the rank: a tensor may be symbolic, or live on a controller's workers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import Handle


class Tensor(Protocol):
    """What a rule may do with a tensor, besides passing it to numpy's functions and to ops.

    Any `ParallelTensor` is one. So is an array, which is what a type checker takes numpy's
    functions to give. Among an op's inputs, a Python scalar may stand in its place.
    """

    @property
    def mT(self) -> Tensor: ...
    def __array__(self) -> Array: ...
    def __getitem__(self, key: Any, /) -> Tensor: ...
    def __neg__(self) -> Tensor: ...
    def __add__(self, other: Tensor | float, /) -> Tensor: ...
    def __radd__(self, other: float, /) -> Tensor: ...
    def __sub__(self, other: Tensor | float, /) -> Tensor: ...
    def __rsub__(self, other: float, /) -> Tensor: ...
    def __mul__(self, other: Tensor | float, /) -> Tensor: ...
    def __rmul__(self, other: float, /) -> Tensor: ...
    def __truediv__(self, other: Tensor | float, /) -> Tensor: ...
    def __rtruediv__(self, other: float, /) -> Tensor: ...
    def __floordiv__(self, other: Tensor | float, /) -> Tensor: ...
    def __pow__(self, other: Tensor | float, /) -> Tensor: ...
    def __matmul__(self, other: Tensor, /) -> Tensor: ...
    def __and__(self, other: Tensor, /) -> Tensor: ...
    def __eq__(self, other: object, /) -> Tensor: ...  # type: ignore[override]
    def __ne__(self, other: object, /) -> Tensor: ...  # type: ignore[override]


class OpRunner(Protocol):
    """Where an op ran, and where its rules run theirs. `core.dispatch.Dispatcher` is the one."""

    @property
    def device(self) -> Any:
        """The `ParallelDevice`, on which the rules of collectives call other collectives."""

    def apply_named(self, name: str, inputs: Sequence[object], attrs: dict[str, Any], /) -> Tensor:
        """Runs the op of that name, which has one output."""


def runner_of(*values: object) -> OpRunner:
    """Gives where the ops of the first tensor among the values run."""
    tensor: Any = next(x for x in values if isinstance(x, Handle))
    runner: OpRunner = tensor._context
    return runner


Changes = Sequence[Tensor | None]
"""Tangents or cotangents. None stands for zeros."""


@dataclass(slots=True)
class Applied:
    """A call of an op that has been made, as its rules see it."""

    context: OpRunner
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: dict[str, Any]

    @property
    def places(self) -> tuple[list[int], list[int]]:
        """A number for each input and each output. An output depends on those of its number."""
        return [0] * len(self.inputs), [0] * len(self.outputs)

    def call(self, op: str, /, *inputs: object, **attrs: object) -> Tensor:
        """Runs another op on the same device."""
        return self.context.apply_named(op, inputs, attrs)


Reverse = Callable[[Applied, Changes, Sequence[bool]], Changes]
"""From a cotangent for each output, and whether each input needs one, to one for each input."""
Forward = Callable[[Applied, Changes], Changes]
"""From a tangent for each input to one for each output."""


@dataclass(frozen=True, slots=True)
class Derivative:
    """The rules of an op, for the reverse and the forward mode.

    A tangent or cotangent has the shape of its tensor, and is cast to its dtype by the caller.
    """

    reverse: Reverse
    forward: Forward | None = None
    """If None, it is found by transposing `reverse`."""
    communicates: bool = False
    """Whether the rules run collectives. If one rank calls such a rule then all do, so a rank may
    find that all it is given is None, or that none of its inputs is needed."""
    is_composite: bool = False
    """Whether the rules replay other ops, as a graph's do. Those then refuse what they cannot
    differentiate, if it matters, and the forward rule takes and gives `Lost` tangents."""


class Lost(str):
    """Stands for a tangent that cannot be found. It is the name of the function in its way."""


CONSTANT = Derivative(lambda applied, cotangents, needed: [None] * len(needed))
"""Of an op whose outputs do not vary smoothly with its inputs. Its uses are not recorded."""


def filled(changes: Changes, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Gives the tangents or cotangents with zeros in place of None."""
    return [np.zeros_like(x) if d is None else d for d, x in zip(changes, tensors, strict=True)]


Term = Callable[[Applied, Tensor, int], Tensor | None]
"""A rule of an op with one output, as far as it concerns the input at an index."""


def per_input(term: Term) -> Reverse:
    """Makes a reverse rule of a term that takes the output's cotangent and gives an input's."""

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        g = cotangents[0]
        assert g is not None
        return [term(applied, g, n) if is_needed else None for n, is_needed in enumerate(needed)]

    return reverse


def summed(term: Term) -> Forward:
    """Makes a forward rule of a term that takes an input's tangent and gives what that adds."""

    def forward(applied: Applied, tangents: Changes) -> Changes:
        return [total([term(applied, d, n) for n, d in enumerate(tangents) if d is not None])]

    return forward


def from_gradient(name: str, gradient: Callable[..., object], communicates: bool) -> Derivative:
    """Makes the rules of a user's `gradient(g, y, *inputs, **attrs)`."""

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        g, y = tuple(filled(cotangents, applied.outputs)), tuple(applied.outputs)
        seen = (g[0], y[0]) if len(y) == 1 else (g, y)
        found = gradient(*seen, *applied.inputs, **applied.attrs)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(needed):
            raise InvalidArgumentError(
                f"the gradient of {name} must give a value, or None, for each of its "
                f"{len(needed)} inputs, and it gave {len(found)}"
            )
        return [
            applied.call("sum_like", d, x) if is_needed and d is not None else None
            for d, x, is_needed in zip(found, applied.inputs, needed, strict=True)
        ]

    return Derivative(reverse, communicates=communicates)


def linear(name: str, transpose: Callable[..., Tensor]) -> Derivative:
    """Makes the rules of an op that is linear in its first input, and constant in the others.

    `transpose(applied, g, *inputs, **attrs)` gives that input's cotangent.
    """

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        inputs = applied.inputs
        found = transpose(applied, cotangents[0], *inputs, **applied.attrs) if needed[0] else None
        return [found, *[None] * (len(inputs) - 1)]

    def forward(applied: Applied, tangents: Changes) -> Changes:
        if tangents[0] is None:
            return [None]
        return [applied.call(name, tangents[0], *applied.inputs[1:], **applied.attrs)]

    return Derivative(reverse, forward)


def pointwise(*partials: Callable[..., Tensor] | None) -> Derivative:
    """Makes the rules of an op that works element by element, and broadcasts.

    Each input has a `partial(d, *inputs, y)` that multiplies `d` by the slope, or else None.
    Both modes use it. An op whose last inputs are optional has partials to spare.
    """

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        inputs, found = applied.inputs, []
        may_broadcast = _may_broadcast(inputs)
        for partial, x, is_needed in zip(partials, inputs, needed, strict=False):
            d = partial(cotangents[0], *inputs, *applied.outputs) if is_needed and partial else None
            found.append(applied.call("sum_like", d, x) if may_broadcast and d is not None else d)
        return found

    def forward(applied: Applied, tangents: Changes) -> Changes:
        pairs = zip(partials, tangents, strict=False)
        d = total(
            [p(d, *applied.inputs, *applied.outputs) for p, d in pairs if p and d is not None]
        )
        if d is not None and _may_broadcast(applied.inputs):
            d = applied.call("broadcast_like", d, *applied.outputs)
        return [d]

    return Derivative(reverse, forward)


def _may_broadcast(inputs: Sequence[Tensor]) -> bool:
    return len(inputs) > 1 and len([x for x in inputs if isinstance(x, Handle)]) > 1


def over_nonzero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Gives the quotient, or 0 where the denominator is 0. Its derivatives are 0 there too."""
    is_zero = denominator == 0
    return np.where(is_zero, 0, numerator / np.where(is_zero, 1, denominator))


def total(terms: Changes) -> Tensor | None:
    """Adds up the terms that are not None."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


@functools.cache
def is_real(dtype: DType) -> bool:
    """Says whether the dtype is floating point, ml_dtypes' narrow kinds included."""
    return "float" in dtype.name


@functools.cache
def widened(dtype: DType) -> DType:
    """Gives the dtype to add in: a sum of ones stops at 2048 in float16, and 256 in bfloat16."""
    return np.dtype(np.float32) if dtype.itemsize < 4 and is_real(dtype) else dtype
