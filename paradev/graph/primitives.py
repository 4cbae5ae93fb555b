"""The ops that exist only inside graphs, and the dtypes of any node's outputs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError

_OPERATORS = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
}
_UNKNOWN_LENGTHS = (
    "Lengths that depend on other ranks or on values are known only when the graph runs. Use them "
    "as in `x / x.shape[0]` or `x.reshape(x.shape[0], -1)`, not through len(), range() or if."
)

by_name: dict[str, Primitive] = {}


class Primitive(Op):
    """Its dtype rule may give `int` or `float`, and its kernel then gives a Python number."""

    __slots__ = ()

    def __reduce__(self) -> Any:
        return _find, (self.name,)


def _find(name: str) -> Primitive:
    return by_name[name]


def _primitive(rule: Callable[..., Any] | None) -> Callable[[Callable[..., Any]], Primitive]:
    """Without a rule, it is a check and has no output."""

    def define(kernel: Callable[..., Any]) -> Primitive:
        op = Primitive(kernel.__name__, kernel, rule, 1 if rule else 0, inspect.signature(kernel))
        return by_name.setdefault(op.name, op)

    return define


@_primitive(lambda dtype, shape=None: None if dtype is None else np.dtype(dtype))
def placeholder(*, dtype: Any, shape: Any = None) -> Any:
    raise InvalidArgumentError("a placeholder must be fed")


@_primitive(lambda value: value.dtype)
def constant(*, value: Any) -> Any:
    return value


@_primitive(lambda x, axis: int)
def dimension(x: Any, /, *, axis: int) -> int:
    return int(np.shape(x)[axis])


@_primitive(lambda x: python_type(x))
def item(x: Any, /) -> Any:
    return np.asarray(x).item()


@_primitive(lambda x, y, operator: type(_OPERATORS[operator](x(1), y(1))))
def arithmetic(x: Any, y: Any, /, *, operator: str) -> Any:
    return _OPERATORS[operator](x, y)


@_primitive(None)
def check_shape(x: Any, /, *, shape: Sequence[int | None], is_guess: bool = False) -> None:
    """Holds a graph to a shape that its Python code has seen. None stands for any length."""
    found = np.shape(x)
    if found != shape and (
        len(found) != len(shape)
        or any(n not in (None, m) for n, m in zip(shape, found, strict=True))
    ):
        hint = f". {_UNKNOWN_LENGTHS}" if is_guess else ""
        raise ValueError(f"the graph was made for the shape {list(shape)}{hint}")


@_primitive(None)
def check_equal(x: Any, /, *, expected: Any) -> None:
    if x != expected:
        raise ValueError(f"the trace took this number to be {expected}. {_UNKNOWN_LENGTHS}")


def unknown_length(what: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{what} is not known while tracing. {_UNKNOWN_LENGTHS}")


def python_type(dtype: Any) -> type:
    return type(np.zeros((), dtype).item())


def is_weak(dtype: Any) -> bool:
    return isinstance(dtype, type)


def output_dtypes(op: Op, dtypes: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Checks a use of a compute op, as far as that can be done before it runs."""
    op.check_arguments(dtypes, attrs)
    if isinstance(op, Primitive):
        return (op.dtype_rule(*dtypes, **attrs),) if op.dtype_rule else ()
    found = op.output_dtypes(dtypes, attrs) if all(d is not None for d in dtypes) else None
    return (None,) * op.output_count if found is None else tuple(found)
