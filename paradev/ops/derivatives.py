"""How an op carries its derivative.

Rules are written in ops, so they can be differentiated and traced in turn. They never read a value,
a shape or the rank: a tensor may be symbolic, or live on a controller's workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from paradev.status import InvalidArgumentError

if TYPE_CHECKING:
    from paradev.dispatch import Dispatcher

Tensor = Any
"""A `ParallelTensor` of any kind. Among an op's inputs it may be a Python scalar."""


@dataclass(slots=True)
class Applied:
    """A use of an op that has been made."""

    context: Dispatcher
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: dict[str, Any]

    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Tensor:
        """Runs another op on the same device."""
        return self.context.apply_named(op, inputs, attrs)


Reverse = Callable[[Applied, Sequence[Tensor | None], Sequence[bool]], Sequence[Tensor | None]]
"""From a cotangent for each output, and whether each input needs one, to one for each input."""
Forward = Callable[[Applied, Sequence[Tensor | None]], Sequence[Tensor | None]]
"""From a tangent for each input to one for each output."""


@dataclass(frozen=True, slots=True)
class Derivative:
    """An op's rules. None stands for zeros, going in and coming out.

    A tangent or cotangent has the shape of its tensor, and is cast to its dtype by the caller.
    """

    reverse: Reverse
    forward: Forward | None = None
    """If None, it is found by transposing `reverse`."""
    communicates: bool = False
    """Whether the rules run collectives. If one rank calls such a rule then all do, so a rank may
    find that all it is given is None, or that none of its inputs is needed."""


CONSTANT = Derivative(lambda applied, cotangents, needed: [None] * len(needed))
"""Of an op whose outputs do not vary smoothly with its inputs. Its uses are not recorded."""


def filled(changes: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tangents or cotangents, with zeros for None."""
    return [np.zeros_like(x) if d is None else d for d, x in zip(changes, tensors, strict=True)]


def from_gradient(name: str, gradient: Callable[..., Any], communicates: bool) -> Derivative:
    """For a user's `gradient(g, y, *inputs, **attrs)`."""

    def reverse(
        applied: Applied, cotangents: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[Tensor | None]:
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
