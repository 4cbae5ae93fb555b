"""A device's collectives, as users call them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from paradev.collectives.call import Call
from paradev.collectives.express import express_collective
from paradev.core.dispatch import active
from paradev.core.pending import FinishedOp, PendingOp
from paradev.methods.base import DeviceBase, refuse
from paradev.methods.tensor_folds import fold_tensors, is_for_tensors
from paradev.ops.builtin.collective import ops as _OPS
from paradev.values.arrays import Array

T = TypeVar("T")
U = TypeVar("U")

Function = Callable[[Any, Any], object]
WithIdentity = Literal["sum", "prod", "any", "all", "bitwise_and", "bitwise_or", "bitwise_xor"]
_Yes = Literal[True]
_No = Literal[False]


class _Options(TypedDict, total=False):
    name: str | None
    timeout: float | None


class _Writing(_Options, total=False):
    out: object


class _Reducing(_Writing, total=False):
    weight: object


class _AllReducing(_Reducing, total=False):
    in_place: bool


class CollectiveMethods(DeviceBase):
    """The calls that every rank makes, in the same order."""

    @overload
    def all_reduce(
        self,
        x: NDArray[np.integer],
        op: Literal["mean"],
        *,
        wait: _Yes = ...,
        **options: Unpack[_AllReducing],
    ) -> Array: ...
    @overload
    def all_reduce(
        self, x: int, op: Literal["mean"], *, wait: _Yes = ..., **options: Unpack[_AllReducing]
    ) -> float: ...
    @overload
    def all_reduce(
        self, x: T, op: str | Function = ..., *, wait: _Yes = ..., **options: Unpack[_AllReducing]
    ) -> T: ...
    @overload
    def all_reduce(
        self,
        x: int | NDArray[np.integer],
        op: Literal["mean"],
        *,
        wait: _No,
        **options: Unpack[_AllReducing],
    ) -> PendingOp[Any]: ...
    @overload
    def all_reduce(
        self, x: T, op: str | Function = ..., *, wait: _No, **options: Unpack[_AllReducing]
    ) -> PendingOp[T]: ...
    @overload
    def all_reduce(
        self, x: object, op: str | Function = ..., *, wait: bool, **options: Unpack[_AllReducing]
    ) -> Any: ...
    @express_collective
    def all_reduce(
        self,
        x: object,
        op: str | Function = "sum",
        *,
        out: object = None,
        in_place: bool = False,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives every rank the sum of the ranks' values, or what another `op` makes of them.

        `op` is "sum", "mean", "prod", "min", "max", "any", "all", "bitwise_and", "bitwise_or" or
        "bitwise_xor", or a function of two whole values. All ranks get the same bits.

        `out` takes the result and is returned, and may be `x` itself. `in_place` overwrites `x`
        without the copy that this costs, so a failed call leaves no defined value there. `weight`
        is this rank's share in a mean, such as its number of samples.

        ```python
        means = device.all_reduce({"loss": 0.5, "grad": np.ones(2)}, "mean")
        assert means["loss"] == 0.5
        assert device.all_reduce((0.5, device.rank), max) == (0.5, device.size - 1)
        ```
        """
        return self._reduce(
            "all_reduce", x, name, timeout, wait, op=op, out=out, weight=weight, in_place=in_place
        )

    @overload
    def reduce(
        self,
        x: T,
        op: str | Function = ...,
        root: int = ...,
        *,
        wait: _Yes = ...,
        **options: Unpack[_Reducing],
    ) -> T | None: ...
    @overload
    def reduce(
        self,
        x: T,
        op: str | Function = ...,
        root: int = ...,
        *,
        wait: _No,
        **options: Unpack[_Reducing],
    ) -> PendingOp[T | None]: ...
    @overload
    def reduce(
        self,
        x: object,
        op: str | Function = ...,
        root: int = ...,
        *,
        wait: bool,
        **options: Unpack[_Reducing],
    ) -> Any: ...
    @express_collective
    def reduce(
        self,
        x: object,
        op: str | Function = "sum",
        root: int = 0,
        *,
        out: object = None,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives the root what `all_reduce` would, and the other ranks None.

        ```python
        assert device.reduce(1) == (device.size if device.rank == 0 else None)
        ```
        """
        return self._reduce(
            "reduce", x, name, timeout, wait, op=op, root=root, out=out, weight=weight
        )

    @overload
    def reduce_scatter(
        self, x: T, op: str | Function = ..., *, wait: _Yes = ..., **options: Unpack[_Reducing]
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, x: T, op: str | Function = ..., *, wait: _No, **options: Unpack[_Reducing]
    ) -> PendingOp[T]: ...
    @overload
    def reduce_scatter(
        self, x: object, op: str | Function = ..., *, wait: bool, **options: Unpack[_Reducing]
    ) -> Any: ...
    @express_collective
    def reduce_scatter(
        self,
        x: object,
        op: str | Function = "sum",
        *,
        out: object = None,
        weight: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives each rank its slice of axis 0 of what `all_reduce` would.

        ```python
        assert device.reduce_scatter(np.ones(device.size)).tolist() == [device.size]
        ```
        """
        return self._reduce("reduce_scatter", x, name, timeout, wait, op=op, out=out, weight=weight)

    @overload
    def scan(
        self,
        x: NDArray[np.integer],
        op: Literal["mean"],
        *,
        exclusive: Literal[False] = ...,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> Array: ...
    @overload
    def scan(
        self,
        x: int,
        op: Literal["mean"],
        *,
        exclusive: Literal[False] = ...,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> float: ...
    @overload
    def scan(
        self,
        x: object,
        op: Literal["mean"],
        *,
        exclusive: bool,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> Any: ...
    @overload
    def scan(
        self,
        x: T,
        op: WithIdentity = ...,
        *,
        exclusive: bool = ...,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> T: ...
    @overload
    def scan(
        self,
        x: T,
        op: str | Function,
        *,
        exclusive: Literal[False] = ...,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> T: ...
    @overload
    def scan(
        self,
        x: T,
        op: str | Function,
        *,
        exclusive: bool,
        wait: _Yes = ...,
        **options: Unpack[_Writing],
    ) -> T | None: ...
    @overload
    def scan(
        self,
        x: T,
        op: WithIdentity = ...,
        *,
        exclusive: bool = ...,
        wait: _No,
        **options: Unpack[_Writing],
    ) -> PendingOp[T]: ...
    @overload
    def scan(
        self,
        x: object,
        op: str | Function = ...,
        *,
        exclusive: bool = ...,
        wait: _No,
        **options: Unpack[_Writing],
    ) -> PendingOp[Any]: ...
    @overload
    def scan(
        self,
        x: object,
        op: str | Function = ...,
        *,
        exclusive: bool = ...,
        wait: bool,
        **options: Unpack[_Writing],
    ) -> Any: ...
    @express_collective
    def scan(
        self,
        x: object,
        op: str | Function = "sum",
        *,
        exclusive: bool = False,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives each rank what `all_reduce` would over the ranks up to it, in rank order.

        With `exclusive` a rank's own value is left out. Rank 0 then gets the op's identity, or None
        for "min", "max", "mean" and a function.

        ```python
        first_row = device.scan(10, exclusive=True)
        assert first_row == 10 * device.rank
        ```
        """
        return self._reduce("scan", x, name, timeout, wait, op=op, exclusive=exclusive, out=out)

    def _reduce(
        self,
        kind: str,
        x: object,
        name: str | None,
        timeout: float | None,
        wait: bool,
        **attrs: Any,
    ) -> Any:
        if callable(attrs["op"]) and is_for_tensors(x, attrs):
            result = fold_tensors(self._context, kind, x, name, timeout, attrs)
            return result if wait else FinishedOp(result)
        return self._context.collective(_OPS[kind], x, name, timeout, wait, **attrs)

    @overload
    def all_gather(
        self, x: T, *, parts: Literal[True], wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> list[T]: ...
    @overload
    def all_gather(
        self, x: Array | complex, *, wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> Array: ...
    @overload
    def all_gather(
        self, x: object, *, parts: bool = ..., wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> Any: ...
    @overload
    def all_gather(
        self, x: T, *, parts: Literal[True], wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[list[T]]: ...
    @overload
    def all_gather(
        self, x: Array | complex, *, wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[Array]: ...
    @overload
    def all_gather(
        self, x: object, *, parts: bool = ..., wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[Any]: ...
    @overload
    def all_gather(
        self, x: object, *, parts: bool = ..., wait: bool, **options: Unpack[_Writing]
    ) -> Any: ...
    @express_collective
    def all_gather(
        self,
        x: object,
        *,
        parts: bool = False,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives every rank the ranks' values, joined on axis 0. Their lengths may differ.

        Scalars are stacked. With `parts` it takes any picklable value, and gives a list of them.

        ```python
        assert device.all_gather(device.rank).tolist() == list(range(device.size))
        ```
        """
        return self._context.collective(
            _OPS["all_gather"], x, name, timeout, wait, parts=parts, out=out
        )

    @overload
    def gather(
        self,
        x: object,
        root: int = ...,
        *,
        parts: bool = ...,
        wait: _No,
        **options: Unpack[_Writing],
    ) -> PendingOp[Any]: ...
    @overload
    def gather(
        self,
        x: object,
        root: int = ...,
        *,
        parts: bool = ...,
        wait: bool = ...,
        **options: Unpack[_Writing],
    ) -> Any: ...
    @express_collective
    def gather(
        self,
        x: object,
        root: int = 0,
        *,
        parts: bool = False,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives the root what `all_gather` would, and the other ranks None.

        ```python
        greetings = device.gather(f"from {device.rank}", parts=True)
        ```
        """
        return self._context.collective(
            _OPS["gather"], x, name, timeout, wait, root=root, parts=parts, out=out
        )

    @overload
    def broadcast(
        self, x: None, root: int = 0, *, wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> Any: ...
    @overload
    def broadcast(
        self, x: T | None, root: int = 0, *, wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> T: ...
    @overload
    def broadcast(
        self, x: None, root: int = ..., *, wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[Any]: ...
    @overload
    def broadcast(
        self, x: T | None, root: int = ..., *, wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[T]: ...
    @overload
    def broadcast(
        self, x: object, root: int = ..., *, wait: bool, **options: Unpack[_Writing]
    ) -> Any: ...
    @express_collective
    def broadcast(
        self,
        x: object,
        root: int = 0,
        *,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives every rank a copy of the root's value, which may be anything picklable.

        The other ranks pass None, or arrays with the keys, shapes and dtypes of the root's.
        `out=x` overwrites theirs, and costs the root no copy.

        ```python
        assert device.broadcast({"rate": 0.1} if device.rank == 0 else None) == {"rate": 0.1}
        ```
        """
        return self._context.collective(
            _OPS["broadcast"], x, name, timeout, wait, root=root, out=out
        )

    @overload
    def scatter(
        self,
        x: object,
        root: int = ...,
        *,
        parts: bool = ...,
        wait: _No,
        **options: Unpack[_Writing],
    ) -> PendingOp[Any]: ...
    @overload
    def scatter(
        self,
        x: object,
        root: int = ...,
        *,
        parts: bool = ...,
        wait: bool = ...,
        **options: Unpack[_Writing],
    ) -> Any: ...
    @express_collective
    def scatter(
        self,
        x: object,
        root: int = 0,
        *,
        parts: bool = False,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives each rank its slice of axis 0 of the root's value. The others may pass None.

        With `parts` the value is a list with one picklable item for each rank.

        ```python
        assert device.scatter(np.arange(device.size)).tolist() == [device.rank]
        ```
        """
        return self._context.collective(
            _OPS["scatter"], x, name, timeout, wait, root=root, parts=parts, out=out
        )

    @overload
    def all_to_all(
        self, x: T, *, parts: bool = ..., wait: _Yes = ..., **options: Unpack[_Writing]
    ) -> T: ...
    @overload
    def all_to_all(
        self, x: T, *, parts: bool = ..., wait: _No, **options: Unpack[_Writing]
    ) -> PendingOp[T]: ...
    @overload
    def all_to_all(
        self, x: object, *, parts: bool = ..., wait: bool, **options: Unpack[_Writing]
    ) -> Any: ...
    @express_collective
    def all_to_all(
        self,
        x: object,
        *,
        parts: bool = False,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Gives each rank its slice of every rank's value, joined in rank order.

        With `parts` it takes a list with an item for each rank, and gives an item from each.

        ```python
        letters = [f"{device.rank} to {dest}" for dest in range(device.size)]
        assert device.all_to_all(letters, parts=True)[0] == f"0 to {device.rank}"
        ```
        """
        return self._context.collective(
            _OPS["all_to_all"], x, name, timeout, wait, parts=parts, out=out
        )

    @overload
    def barrier(self, *, wait: _Yes = ..., **options: Unpack[_Options]) -> None: ...
    @overload
    def barrier(self, *, wait: _No, **options: Unpack[_Options]) -> PendingOp[None]: ...
    @overload
    def barrier(self, *, wait: bool, **options: Unpack[_Options]) -> Any: ...
    @express_collective
    def barrier(
        self, *, name: str | None = None, timeout: float | None = None, wait: bool = True
    ) -> object:
        """Returns once every rank has called it."""
        if not wait:
            return self._context.start_collective(_OPS["barrier"], None, name, timeout, {})
        if self._local and not active.tracer:
            self._local.context.blocking("barrier", Call.meet, name, timeout)
        else:
            self._context.execute("barrier", (), {"name": name, "timeout": timeout})
        return None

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
