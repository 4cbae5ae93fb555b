"""One record for each collective, which says what it takes and returns.

The layers above build a collective's op, its shapes and its dtypes from the record, and know no
collective by name. To add one, write a function like those in `reductions.py` and `moves.py`, and
decorate it with `@collective(...)`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from paradev.status import InvalidArgumentError
from paradev.values.arrays import DType

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Collective:
    """What a collective takes and returns. `options` are a call's keyword arguments."""

    name: str
    kernel: Callable[..., Any]
    """Carries it out, as `kernel(call, wrap, x, **options)`. A barrier has no `x`."""
    reduced_dtype: Callable[[DType, object], DType] | None
    """For a reduction, the dtype of the result, from that of the input and from `op`."""
    from_root: bool
    """Whether only the root's value is used, so that the other ranks may pass None."""
    to_root: bool
    """Whether only the root gets a result. The other ranks get None."""
    splits: bool
    """Whether it cuts axis 0 into a part for each rank. `parts=True` takes a list of them."""
    joins: bool
    """Whether it joins a part from each rank on axis 0. `parts=True` gives a list of them."""

    @cached_property
    def signature(self) -> inspect.Signature:
        """The value and the options, such as `(x, *, root=0)`.

        The kernel's keyword-only parameters are for paradev's own calls, and are left out.
        """
        _call, _wrap, *parameters = inspect.signature(self.kernel).parameters.values()
        options = [p for p in parameters[1:] if p.kind is not p.KEYWORD_ONLY]
        return inspect.Signature(parameters[:1] + [p.replace(kind=p.KEYWORD_ONLY) for p in options])

    @property
    def keeps_shape(self) -> bool:
        """Whether each leaf of the result has its input's shape, and a number stays a number."""
        return not (self.splits or self.joins)

    def result_dtype(self, dtype: DType, options: Mapping[str, object]) -> DType:
        """The dtype that a leaf of this dtype has in the result."""
        if self.reduced_dtype:
            return self.reduced_dtype(dtype, options.get("op", "sum"))
        return dtype.newbyteorder("=")

    def has_result(self, rank: int, options: Mapping[str, object]) -> bool:
        return not self.to_root or options.get("root", 0) == rank

    def takes_parts(self, options: Mapping[str, object]) -> bool:
        """Whether the value is a list with one item for each rank."""
        return self.splits and bool(options.get("parts"))

    def gives_parts(self, options: Mapping[str, object]) -> bool:
        """Whether the result is a list with one item from each rank."""
        return self.joins and bool(options.get("parts"))

    def result_form(self, x: object, options: Mapping[str, object], size: int) -> object:
        """A nest like the result, made of the leaves of `x`, if all ranks pass nests like `x`."""
        if self.takes_parts(options):
            if not isinstance(x, list | tuple) or len(x) != size:
                raise InvalidArgumentError(f"{self.name}: parts=True takes a list of {size} items")
            x = x[0]
        return [x] * size if self.gives_parts(options) else x


COLLECTIVES: dict[str, Collective] = {}
"""Every collective, by name. Importing this package fills it."""


def collective(
    *,
    reduced_dtype: Callable[[DType, object], DType] | None = None,
    from_root: bool = False,
    to_root: bool = False,
    splits: bool = False,
    joins: bool = False,
) -> Callable[[F], F]:
    """Enters the decorated kernel in `COLLECTIVES`, under its own name."""

    def enter(kernel: F) -> F:
        name = kernel.__name__
        COLLECTIVES[name] = Collective(
            name, kernel, reduced_dtype, from_root, to_root, splits, joins
        )
        return kernel

    return enter
