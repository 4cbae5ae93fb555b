"""A controller's handle to a value that stays on the workers."""

from __future__ import annotations

import contextlib
import math
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from paradev.controller.client import requests
from paradev.controller.client.lanes import Request, Stream
from paradev.core.tensor import ParallelTensor
from paradev.executor import calls
from paradev.status import InvalidArgumentError, StatusError
from paradev.values.arrays import Array

if TYPE_CHECKING:
    from paradev.controller.client.context import ControllerContext

_EACH = "device.unpack(t) gives each of them."
_REPR_SECONDS = 0.5


class RemoteTensor(ParallelTensor):
    # Python would swallow a Ctrl-C that struck in a finaliser, so this one runs no bytecode.
    __slots__ = ("__del__", "_forms", "_number", "_serial", "_stream")

    _context: ControllerContext
    _serial: int
    """Of the instruction that makes it, once that has been queued."""

    def __init__(self, context: ControllerContext, stream: Stream, dtype: Any) -> None:
        self._stream, self._number = stream, next(context.session.tensor_numbers)
        self._context, self._value, self._dtype = context, None, dtype
        self._forms: dict[int, Any] | None = None
        self.__del__ = MethodType(stream.lane.free, self._number)

    def _wait(self) -> Array:
        members = self._context.members
        sender = members[0]
        request = self._ask("read", sender)
        replies = zip(members, requests.replies(request), strict=True)
        found = {member: reply for member, reply in replies if reply}
        if len(set(found.values())) != 1:
            raise InvalidArgumentError(
                f"the components of this tensor differ, so it has no one value. {_EACH}"
            )
        if sender not in found:
            sender = next(iter(found))
            requests.replies(request := self._ask("read", sender))
        return request.arrays[sender][0]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._dtype is None:
            self._dtype = self._common("dtype", [dtype for dtype, _ in self._components()])
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._common("shape", [s for _, s in self._components()])
        return shape

    @property
    def ndim(self) -> int:
        return int(self._common("ndim", [len(shape) for _, shape in self._components()]))

    @property
    def size(self) -> int:
        return int(self._common("size", [math.prod(shape) for _, shape in self._components()]))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return int(self._common("length", [shape[0] for _, shape in self._components()]))

    def __repr__(self) -> str:
        """The shapes show that `sum()` is each component's, and not that of what was sharded."""
        shapes = self._shapes_at_hand()
        dtype = "" if self._dtype is None else f"dtype={self._dtype}, "
        state = "failed, " if self._has_failed() else "" if shapes else "pending, "
        listed = f", shapes {_listed(shapes)}" if shapes else ""
        return f"ParallelTensor({state}{dtype}on {len(self._context.members)} ranks{listed})"

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for _, shape in self._components())

    def _has_failed(self) -> bool:
        return getattr(self, "_serial", 0) >= self._stream.failed_at

    def _shapes_at_hand(self) -> list[Any]:
        """It waits only a moment, raises nothing, and leaves any failure to be raised later."""
        context, lane = self._context, self._stream.lane
        members, session = context.members, context.session
        is_usable = not (context.closed_because or session.closed_because or self._has_failed())
        is_usable &= session.dead.isdisjoint(members) and lane.unfinished < lane.limit
        if self._forms is None and is_usable and hasattr(self, "_serial"):
            with contextlib.suppress(StatusError):
                request = lane.request("repr", "describe", (self._number,), kept=self)
                requests.wait(request, _REPR_SECONDS, has_deadline=False, outlasts_deaths=True)
                if request.replies.keys() >= set(members):
                    self._forms = dict(request.replies)
        forms = [self._forms[member] for member in members] if self._forms else []
        return [form[1] if isinstance(form, tuple) else form for form in forms]

    def _components(self) -> list[tuple[Any, tuple[int, ...]]]:
        """The dtype and shape of each."""
        self._context.check_open()
        if self._forms is None:
            found = requests.replies(self._ask("describe"))
            self._forms = dict(zip(self._context.members, found, strict=True))
        forms = [self._forms[member] for member in self._context.members if self._forms[member]]
        for form in forms:
            if isinstance(form, str):
                calls.refuse_object(form)
        return forms

    def _ask(self, deed: str, *arguments: Any) -> Request:
        lane = self._context.thread.queue.lane()
        number = self._context.number_on(lane, self)
        return lane.request("reading a tensor", deed, (number, *arguments), kept=self)

    def _common(self, what: str, found: list[Any]) -> Any:
        if len(set(found)) != 1:
            raise InvalidArgumentError(
                f"the components of this tensor differ in {what} ({_listed(found)}). {_EACH}"
            )
        return found[0]


def _listed(found: list[Any]) -> str:
    return ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")
