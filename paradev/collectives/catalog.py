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

from paradev.collectives.call import Call
from paradev.collectives.operators import identity_of, name_of
from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.values.arrays import DType
from paradev.values.leaves import Wrap
from paradev.values.nests import Nest, OpenNest

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Collective:
    """What a collective takes and returns. `options` are a call's keyword arguments."""

    name: str
    general: Callable[..., Any]
    """Runs it on any value, as `general(call, wrap, x, **options)`. A barrier has no `x`."""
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
    scans: bool
    """Whether a rank's result is of the ranks up to it."""

    @cached_property
    def pattern(self) -> int:
        """All that native code needs to know of it: the `Pattern` of native/offers.h."""
        reduces = self.reduced_dtype is not None
        fields = self.from_root, self.to_root, self.splits, self.joins, reduces, self.scans
        return sum(field << place for place, field in enumerate(fields))

    @cached_property
    def kernel(self) -> Callable[..., Any]:
        """Carries it out as `general` does, in step with ranks that take the express path."""
        if self.reduced_dtype or not self.pattern:
            return self.general

        def offer_first(call: Call, wrap: Wrap, x: object, **options: Any) -> object:
            root, parts = self.note(call, x, options), bool(options.get("parts"))
            result = call.offer(self.pattern, x, root, parts, options.get("out"))
            if result is _native.DECLINED:
                return self.general(call, wrap, x, **options)
            return result

        return offer_first

    def note(self, call: Call, x: object, options: Mapping[str, object]) -> int:
        """Notes on a call what its ranks must agree on, and gives its root, or else 0."""
        if options.get("exclusive"):
            call.facts["exclusive"] = True
        if self.gives_parts(options):  # In a scatter, only the root's `parts` counts.
            call.facts["parts"] = True
        call.subject, call.has_free_rows = x, self.joins and not options.get("parts")
        if self.reduced_dtype:
            call.op = name_of(options.get("op", "sum"))
        is_rooted = self.from_root or self.to_root
        return call.checked_root(options.get("root", 0), x) if is_rooted else 0

    @cached_property
    def signature(self) -> inspect.Signature:
        """The value and the options, such as `(x, *, root=0)`.

        The kernel's keyword-only parameters are for paradev's own calls, and are left out.
        """
        _call, _wrap, *parameters = inspect.signature(self.general).parameters.values()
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
        if self.to_root:
            return options.get("root", 0) == rank
        return rank > 0 or not self.leaves_some_out(options)

    def leaves_some_out(self, options: Mapping[str, object]) -> bool:
        """Whether a rank may get None: all but a root, or a scan's first with nothing to fold."""
        if self.scans and options.get("exclusive"):
            return identity_of(options.get("op", "sum")) is None
        return self.to_root

    def takes_parts(self, options: Mapping[str, object]) -> bool:
        """Whether the value is a list with one item for each rank."""
        return self.splits and bool(options.get("parts"))

    def gives_parts(self, options: Mapping[str, object]) -> bool:
        """Whether the result is a list with one item from each rank."""
        return self.joins and bool(options.get("parts"))

    def nest_of(self, x: object, options: Mapping[str, object]) -> Nest:
        """Takes its value apart. A gather that joins rows lists records whole, as any object."""
        is_joined = self.joins and not (self.splits or options.get("parts"))
        return Nest(x) if is_joined else OpenNest(x)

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
    scans: bool = False,
) -> Callable[[F], F]:
    """Enters the decorated function in `COLLECTIVES`, as the `general` way under its name."""

    def enter(kernel: F) -> F:
        name = kernel.__name__
        COLLECTIVES[name] = Collective(
            name, kernel, reduced_dtype, from_root, to_root, splits, joins, scans
        )
        return kernel

    return enter
