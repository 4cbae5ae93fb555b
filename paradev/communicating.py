"""A device's collectives and pair calls, as users write them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.core.dispatch import active, refuse_in_trace
from paradev.executor.context import Context
from paradev.ops.builtin.collective import ops as _OPS

T = TypeVar("T")


class Communicating:
    """A part of `ParallelDevice`."""

    _group: Group
    _context: Context

    # Collectives

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        weight: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The sum, mean, prod, min, max, any or all of the ranks' values, on every rank."""
        if weight is None:
            try:
                result = self._group.express.express_all_reduce(x, op, out, name, timeout)
            except BaseException as error:
                raise self._group.conclude_express(error, x, op) from None
            if result is not NotImplemented:
                return result
        return self._context.collective(
            _OPS["all_reduce"], x, name, timeout, op=op, out=out, weight=weight
        )

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        root: int = 0,
        *,
        out: Any = None,
        weight: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """`all_reduce` for the root alone. The others get None."""
        return self._context.collective(
            _OPS["reduce"], x, name, timeout, op=op, root=root, out=out, weight=weight
        )

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        weight: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """This rank's slice of axis 0 of what `all_reduce` gives."""
        return self._context.collective(
            _OPS["reduce_scatter"], x, name, timeout, op=op, weight=weight
        )

    def all_gather(
        self, x: Any, *, parts: bool = False, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """The ranks' values joined on axis 0, or with `parts` a list of them, on every rank."""
        return self._join_rows("all_gather", x, parts, name, timeout)

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        parts: bool = False,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """`all_gather` for the root alone. The others get None."""
        return self._context.collective(_OPS["gather"], x, name, timeout, root=root, parts=parts)

    def broadcast(
        self, x: Any, root: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """A copy of the root's value. The others may pass None."""
        return self._context.collective(_OPS["broadcast"], x, name, timeout, root=root)

    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        parts: bool = False,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """This rank's slice of axis 0 of the root's value, or with `parts` its item of a list."""
        return self._context.collective(_OPS["scatter"], x, name, timeout, root=root, parts=parts)

    def all_to_all(
        self, x: Any, *, parts: bool = False, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Every rank scatters its value, and joins what it gets."""
        return self._join_rows("all_to_all", x, parts, name, timeout)

    def _join_rows(self, kind: str, x: Any, parts: bool, name: Any, timeout: Any) -> Any:
        if not parts:
            try:
                result = self._group.express.express_rows(kind, x, name, timeout)
            except BaseException as error:
                raise self._group.conclude_express(error, x, None) from None
            if result is not NotImplemented:
                return result
        return self._context.collective(_OPS[kind], x, name, timeout, parts=parts)

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        if active.tracer:
            self._context.execute("barrier", (), {"name": name, "timeout": timeout})
        else:
            self._context.blocking("barrier", Call.meet, name, timeout)

    def lockstep(self, items: Iterable[T], fill: Any = None) -> Iterator[Any]:
        """Yields this rank's items, then `fill` for as long as any other rank has more."""
        iterator, missing = iter(items), object()
        while True:
            item = next(iterator, missing)
            if not self.all_reduce(item is not missing, "any", name="lockstep"):
                return
            yield fill if item is missing else item

    # Pairs

    def send(
        self, x: Any, dest: int | None, *, name: str | None = None, timeout: float | None = None
    ) -> None:
        """Sends a copy of `x`, without waiting for the receiver."""
        refuse_in_trace("send")
        self._context.pairs.send(x, dest, name, timeout)

    def recv(
        self,
        source: int | None,
        *,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The next value that `source` sent under this name. Without a source it gives `out`."""
        refuse_in_trace("recv")
        return self._context.pairs.receive(source, out, name, timeout)

    def send_recv(
        self,
        x: Any,
        *,
        dest: int | None,
        source: int | None,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        self.send(x, dest, name=name, timeout=timeout)
        return self.recv(source, out=out, name=name, timeout=timeout)
