"""A device's collectives, as users call them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from paradev.collectives.call import Call
from paradev.collectives.express import express_collective
from paradev.core.dispatch import active
from paradev.methods.base import DeviceBase, refuse
from paradev.ops.builtin.collective import ops as _OPS
from paradev.values.arrays import Array

T = TypeVar("T")
U = TypeVar("U")


class _Options(TypedDict, total=False):
    name: str | None
    timeout: float | None


class _Reducing(_Options, total=False):
    out: object
    weight: object


class CollectiveMethods(DeviceBase):
    """The calls that every rank makes, in the same order."""

    @overload
    def all_reduce(
        self, x: NDArray[np.integer], op: Literal["mean"], **options: Unpack[_Reducing]
    ) -> Array: ...
    @overload
    def all_reduce(self, x: int, op: Literal["mean"], **options: Unpack[_Reducing]) -> float: ...
    @overload
    def all_reduce(self, x: T, op: str = ..., **options: Unpack[_Reducing]) -> T: ...
    @express_collective
    def all_reduce(
        self,
        x: object,
        op: str = "sum",
        *,
        out: object = None,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> object:
        """Gives every rank the sum, mean, prod, min, max, any or all of the ranks' values.

        All ranks get the same bits. `out` takes the result and is returned, and may be `x` itself.
        `weight` is this rank's share in a mean, such as its number of samples.

        ```python
        means = device.all_reduce({"loss": 0.5, "grad": np.ones(2)}, "mean")
        assert means["loss"] == 0.5
        ```
        """
        return self._context.collective(
            _OPS["all_reduce"], x, name, timeout, op=op, out=out, weight=weight
        )

    @express_collective
    def reduce(
        self,
        x: T,
        op: str = "sum",
        root: int = 0,
        *,
        out: object = None,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> T | None:
        """Gives the root what `all_reduce` would, and the other ranks None.

        ```python
        assert device.reduce(1) == (device.size if device.rank == 0 else None)
        ```
        """
        result: T | None = self._context.collective(
            _OPS["reduce"], x, name, timeout, op=op, root=root, out=out, weight=weight
        )
        return result

    @express_collective
    def reduce_scatter(
        self,
        x: T,
        op: str = "sum",
        *,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Gives each rank its slice of axis 0 of what `all_reduce` would.

        ```python
        assert device.reduce_scatter(np.ones(device.size)).tolist() == [device.size]
        ```
        """
        result: T = self._context.collective(
            _OPS["reduce_scatter"], x, name, timeout, op=op, weight=weight
        )
        return result

    @overload
    def all_gather(self, x: T, *, parts: Literal[True], **options: Unpack[_Options]) -> list[T]: ...
    @overload
    def all_gather(self, x: Array | complex, **options: Unpack[_Options]) -> Array: ...
    @overload
    def all_gather(self, x: object, *, parts: bool = ..., **options: Unpack[_Options]) -> Any: ...
    @express_collective
    def all_gather(
        self,
        x: object,
        *,
        parts: bool = False,
        name: str | None = None,
        timeout: float | None = None,
    ) -> object:
        """Gives every rank the ranks' values, joined on axis 0. Their lengths may differ.

        Scalars are stacked. With `parts` it takes any picklable value, and gives a list of them.

        ```python
        assert device.all_gather(device.rank).tolist() == list(range(device.size))
        ```
        """
        return self._context.collective(_OPS["all_gather"], x, name, timeout, parts=parts)

    @express_collective
    def gather(
        self,
        x: object,
        root: int = 0,
        *,
        parts: bool = False,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Gives the root what `all_gather` would, and the other ranks None.

        ```python
        greetings = device.gather(f"from {device.rank}", parts=True)
        ```
        """
        return self._context.collective(_OPS["gather"], x, name, timeout, root=root, parts=parts)

    @overload
    def broadcast(self, x: None, root: int = 0, **options: Unpack[_Options]) -> Any: ...
    @overload
    def broadcast(self, x: T | None, root: int = 0, **options: Unpack[_Options]) -> T: ...
    @express_collective
    def broadcast(
        self, x: object, root: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> object:
        """Gives every rank a copy of the root's value, which may be anything picklable.

        The other ranks pass None, or arrays with the keys, shapes and dtypes of the root's.

        ```python
        assert device.broadcast({"rate": 0.1} if device.rank == 0 else None) == {"rate": 0.1}
        ```
        """
        return self._context.collective(_OPS["broadcast"], x, name, timeout, root=root)

    @express_collective
    def scatter(
        self,
        x: object,
        root: int = 0,
        *,
        parts: bool = False,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Gives each rank its slice of axis 0 of the root's value. The others may pass None.

        With `parts` the value is a list with one picklable item for each rank.

        ```python
        assert device.scatter(np.arange(device.size)).tolist() == [device.rank]
        ```
        """
        return self._context.collective(_OPS["scatter"], x, name, timeout, root=root, parts=parts)

    @express_collective
    def all_to_all(
        self, x: T, *, parts: bool = False, name: str | None = None, timeout: float | None = None
    ) -> T:
        """Gives each rank its slice of every rank's value, joined in rank order.

        With `parts` it takes a list with an item for each rank, and gives an item from each.

        ```python
        letters = [f"{device.rank} to {dest}" for dest in range(device.size)]
        assert device.all_to_all(letters, parts=True)[0] == f"0 to {device.rank}"
        ```
        """
        result: T = self._context.collective(_OPS["all_to_all"], x, name, timeout, parts=parts)
        return result

    @express_collective
    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Returns once every rank has called it."""
        if self._local and not active.tracer:
            self._local.context.blocking("barrier", Call.meet, name, timeout)
        else:
            self._context.execute("barrier", (), {"name": name, "timeout": timeout})

    @overload
    def lockstep(self, items: Iterable[T]) -> Iterator[T | None]: ...
    @overload
    def lockstep(self, items: Iterable[T], fill: U) -> Iterator[T | U]: ...
    def lockstep(self, items: Iterable[object], fill: object = None) -> Iterator[object]:
        """Yields this rank's items, and then `fill` for as long as any other rank has more.

        Each turn is a collective, so leave the loop on all ranks or on none.

        ```python
        for count in device.lockstep([4] * device.rank, fill=0):
            total = device.all_reduce(count)
        ```
        """

        def turns() -> Iterator[object]:
            iterator, missing = iter(items), object()
            while True:
                item = next(iterator, missing)
                if not self.all_reduce(item is not missing, "any", name="lockstep"):
                    return
                yield fill if item is missing else item

        return turns() if self._local else refuse("lockstep")
