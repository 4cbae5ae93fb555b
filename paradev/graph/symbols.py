"""The tensors of a trace, which have a dtype and a place in a graph but no value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from paradev.core.interpreters import active
from paradev.core.tensor import ParallelTensor
from paradev.graph import primitives
from paradev.status import FailedPreconditionError

if TYPE_CHECKING:
    from paradev.core.dispatch import Dispatcher
    from paradev.graph.tracing.tracer import Tracer


class Symbol(ParallelTensor):
    __slots__ = ("_name", "_tracer")

    def __init__(self, tracer: Tracer, name: str, dtype: Any) -> None:
        self._tracer, self._name, self._dtype, self._value = tracer, name, dtype, None

    @property
    def _context(self) -> Dispatcher:  # type: ignore[override]
        """Every op reads this, so here a tensor is caught outside its trace."""
        self._check_in_trace()
        return self._tracer.context

    def _check_in_trace(self) -> None:
        if active.tracer is not self._tracer:
            raise FailedPreconditionError(
                f"{self._describe()} has left its trace, and has no value. Return it from the "
                "traced function, and do not store it or hand it to another thread. A tensor of a "
                "Graph is used inside `with graph:`, and fetched with graph.run."
            )

    def _describe(self) -> str:
        site = self._tracer.producers[self._name].site
        return f"the traced tensor {self._name!r} of {self._tracer.name}, made at {site},"

    def _wait(self) -> NoReturn:
        self._check_in_trace()
        raise FailedPreconditionError(
            f"{self._describe()} has no value while tracing. Use ops on it in place of float(), "
            "item(), numpy() or np.asarray(), or return it and read it outside the function."
        )

    def __bool__(self) -> bool:
        self._check_in_trace()
        raise FailedPreconditionError(
            f"cannot branch on {self._describe()} since it has no value while tracing. Choose "
            "with np.where(condition, a, b), decide outside the function, or pass a Python value, "
            "which gets a trace of its own."
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._dtype is None:
            raise FailedPreconditionError(
                f"{self._describe()} comes from an op whose dtype only running can tell. Give that "
                "op a rule, as in register_op(name, dtype=...)."
            )
        return np.dtype(self._dtype)

    @property
    def shape(self) -> Any:
        return self._tracer.shapes.read(self)

    @property
    def ndim(self) -> int:
        return self._tracer.shapes.ndim(self)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __len__(self) -> int:
        shape = self.shape
        if shape == ():
            raise TypeError("len() of unsized object")
        return operator.index(shape[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.size and (len(args) > 1 or kwargs.get("axis") is not None):
            return self.shape[args[1] if len(args) > 1 else kwargs["axis"]]
        if function in (np.shape, np.ndim, np.size):
            return getattr(self, function.__name__)
        return super().__array_function__(function, types, args, kwargs)

    def __repr__(self) -> str:
        dtype = getattr(self._dtype, "__name__", self._dtype)
        return f"ParallelTensor({self._name!r} traced in {self._tracer.name}, dtype={dtype})"


def _arithmetic(name: str, *, is_reflected: bool = False) -> Callable[[Number, Any], Any]:
    on_tensors = getattr(ParallelTensor, f"__{'r' * is_reflected}{name}__")

    def method(self: Number, other: Any) -> Any:
        if type(other) not in (int, float, Number):
            return on_tensors(self, other)
        self._check_in_trace()
        if name == "pow" and type(other) is int and other < 0:
            other = float(other)  # The result is a float, which the types alone would not say.
        inputs = (other, self) if is_reflected else (self, other)
        return self._tracer.add(primitives.arithmetic, inputs, {"operator": name})[0]

    return method


def _comparison(name: str) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if type(other) in (int, float, Number) and self._tracer.shapes.has_guess(self):
            return getattr(operator, name)(self._tracer.shapes.assume(self), other)
        return getattr(ParallelTensor, f"__{name}__")(self, other)

    return method


class Number(Symbol):
    """A Python number that is known only when the graph runs, such as a gathered length.

    As Python's numbers do, it gives way to the dtype of an array.
    """

    __slots__ = ()

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", is_reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", is_reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", is_reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", is_reflected=True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", is_reflected=True)
    __truediv__ = _arithmetic("truediv")
    __rtruediv__ = _arithmetic("truediv", is_reflected=True)
    __floordiv__ = _arithmetic("floordiv")
    __rfloordiv__ = _arithmetic("floordiv", is_reflected=True)
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Any:
        return self * -1

    def __index__(self) -> int:
        return operator.index(self._tracer.shapes.assume(self))

    def __int__(self) -> int:
        return int(self._tracer.shapes.assume(self))

    def __float__(self) -> float:
        return float(self._tracer.shapes.assume(self))

    def __bool__(self) -> bool:
        return bool(self._tracer.shapes.assume(self))
