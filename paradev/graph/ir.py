"""A graph as plain data: its nodes, the ops that only graphs have, and the dtypes of outputs.

Nodes refer to values by name, so nothing here is recursive.
"""

from __future__ import annotations

import dataclasses
import inspect
import operator
import struct
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from paradev.collectives.catalog import Collective
from paradev.core.dispatch import refuse_writes, without_options
from paradev.ops import registry
from paradev.ops.registry import Kernel, Op, Trait
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.nests import Nest

T = TypeVar("T")
Input = str | int | float | complex
"""The name of a value, or a Python scalar."""
ValueType = np.dtype[np.generic] | type | None
"""A value's dtype, `int` or `float` for a Python number, or None if only running can tell."""
Attrs = Mapping[str, Any]
Shape = tuple[int, ...]

UNKNOWN_LENGTHS = (
    "Lengths that depend on other ranks or on values are known only when the graph runs. Use them "
    "as in `x / x.shape[0]` or `x.reshape(x.shape[0], -1)`, not through len(), range() or if."
)


@dataclass(frozen=True, slots=True)
class Operand:
    """Marks the place of a tensor in an attr, or in a function's arguments or result."""

    index: int


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A node is one use of an op in a graph. It is immutable.

    Nodes are named after their ops, and a function's placeholders after its parameters, as in
    `params/w`.

    ```python
    node = paradev.function(np.tanh).graph(device.tensor(1.0)).node("tanh")
    assert (node.op, node.outputs, node.dtypes) == ("tanh", ("tanh",), (np.float64,))
    ```
    """

    name: str
    """The node's name, which is unique in its graph."""
    _op: Op = field(repr=False)
    inputs: tuple[Input, ...]
    """Names of other nodes' outputs, and Python scalars."""
    attrs: Attrs
    """The op's keyword arguments."""
    outputs: tuple[str, ...]
    """The node's own name, or `name:0`, `name:1` and so on if it has several outputs."""
    dtypes: tuple[ValueType, ...]
    """Each output's dtype: `int` or `float` for a Python number, None if only running can tell."""
    site: str = ""
    """The file and line that made the node."""
    _operands: int = 0
    """How many of the last inputs belong in the attrs."""

    @property
    def op(self) -> str:
        """The name of the node's op."""
        return self._op.name

    def replace(
        self,
        *,
        op: str | None = None,
        inputs: Sequence[Input] | None = None,
        attrs: Attrs | None = None,
    ) -> Node:
        """Gives a node that makes the same outputs in another way, as a pass returns it."""
        return dataclasses.replace(
            self,
            _op=self._op if op is None else registry.find(op),
            inputs=self.inputs if inputs is None else tuple(inputs),
            attrs=self.attrs if attrs is None else dict(attrs),
        )

    def __reduce__(self) -> tuple[object, ...]:
        """A built-in op goes by name, and so without the rule that a custom gradient gave it."""
        op = self.op if type(self._op) is Op and self._op.is_builtin else self._op
        fields = self.inputs, self.attrs, self.outputs, self.dtypes, self.site, self._operands
        return _unpickled, (self.name, op, *fields)

    def __repr__(self) -> str:
        shown = [x if isinstance(x, str) else repr(x) for x in self.inputs]
        for key, value in self.attrs.items():
            if value is not None and key != "nest":
                shown.append(f"{key}={_brief(value)}")
        made = f"{', '.join(self.outputs)} = " if self.outputs else ""
        return f"{made}{self.op}({', '.join(shown)})"


def _unpickled(name: str, op: Op | str, *fields: Any) -> Node:
    return Node(name, registry.find(op) if isinstance(op, str) else op, *fields)


def _brief(value: object) -> str:
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"{value.dtype}{list(value.shape)}"
    return str(value) if isinstance(value, np.dtype | np.ndarray) else repr(value)


@dataclass(frozen=True)
class Body:
    """A body is what one call runs: nodes in order, with their inputs and outputs."""

    nodes: Sequence[Node]
    inputs: Mapping[str, int]
    """Which argument of a call each placeholder takes."""
    outputs: Sequence[str]

    def dtypes(self) -> dict[str, ValueType]:
        return {n: d for node in self.nodes for n, d in zip(node.outputs, node.dtypes, strict=True)}


class Interface(NamedTuple):
    """This makes a graph callable. An `Operand` in a nest is a place in the list after it."""

    arguments: object
    inputs: list[str]
    results: object
    outputs: list[str]
    node_count: int
    """Later nodes were added after the trace, and are no part of a call."""


def sources(node: Node) -> list[str]:
    return [x for x in node.inputs if isinstance(x, str)]


def with_sources(node: Node, renamed: Mapping[str, str]) -> Node:
    """Gives the node with the new name of each input that has one."""
    if renamed.keys().isdisjoint(sources(node)):
        return node
    return node.replace(
        inputs=[renamed.get(x, x) if isinstance(x, str) else x for x in node.inputs]
    )


def input_values(node: Node, values: Mapping[str, T]) -> list[T | float | complex]:
    return [values[x] if isinstance(x, str) else x for x in node.inputs]


def split_inputs(node: Node, values: Sequence[T]) -> tuple[Sequence[T], dict[str, Any]]:
    """Gives the inputs and attrs that the node's op takes, from the values of the node's inputs."""
    attrs = dict(node.attrs)
    if not node._operands:
        return values, attrs
    cut = len(values) - node._operands
    for name, value in node.attrs.items():
        if not (name == "nest" and node._op.is_collective):
            attrs[name] = fill(value, values[cut:])
    return values[:cut], attrs


def output_names(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple([f"{name}:{index}" for index in range(count)])


def where(node: Node) -> str:
    """Gives the line that an error ends with, to say which node failed."""
    return f"  in node {node.name!r}" + (f", traced at {node.site}" if node.site else "")


def has_effects(op: Op) -> bool:
    """Says whether nodes of the op must keep their order and number. A user's may do anything."""
    return op.is_collective or not op.is_builtin


# The values of attrs


def plain(nest: object) -> object:
    """Puts dicts, lists and tuples in place of their relatives, so that a nest can be stored."""
    if isinstance(nest, dict):
        return {key: plain(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple | deque):
        return (tuple if isinstance(nest, tuple) else list)(map(plain, nest))
    return nest


def fill(template: object, values: Sequence[object]) -> object:
    """Puts a value in the place of each `Operand`."""
    return mapped(template, lambda x: values[x.index] if type(x) is Operand else x)


def mapped(value: Any, function: Callable[[object], object]) -> object:
    """Applies a function to the leaves of an attr. Unlike `Nest`, it reaches into slices."""
    if type(value) in (tuple, list):
        return type(value)([mapped(item, function) for item in value])
    if type(value) is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    if type(value) is slice:
        return slice(*[mapped(item, function) for item in (value.start, value.stop, value.step)])
    return function(value)


def identity(value: Any) -> Hashable:
    """Gives a key that is equal only for values that no op can tell apart.

    So 0.0 and -0.0 differ, as do 1 and True. It raises TypeError for an unhashable object.
    """
    kind: type = type(value)
    if kind is float or kind is complex:
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, tuple | list):
        return kind, *map(identity, value)
    if kind is dict:
        return kind, *map(identity, value.items())
    if kind is slice:
        return kind, identity((value.start, value.stop, value.step))
    hash(value)
    return kind, value


# The ops that exist only inside graphs

PRIMITIVES: dict[str, Primitive] = {}
OPERATORS = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
}


class Primitive(Op):
    """An op that only graphs have. Unlike any other, it may give a Python number."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.name,)


def _find(name: str) -> Primitive:
    return PRIMITIVES[name]


def _primitive(
    rule: Callable[..., Any] | None, traits: Trait = Trait.NONE
) -> Callable[[Kernel], Primitive]:
    """Defines a primitive by its kernel. Without a dtype rule it is a check, and has no output."""

    def define(kernel: Kernel) -> Primitive:
        signature = inspect.signature(kernel)
        op = Primitive(kernel.__name__, kernel, rule, 1 if rule else 0, signature, traits=traits)
        return PRIMITIVES.setdefault(op.name, op)

    return define


@_primitive(lambda dtype, shape=None: None if dtype is None else np.dtype(dtype))
def placeholder(*, dtype: ValueType, shape: object = None) -> None:
    raise InvalidArgumentError("a placeholder must be fed")


@_primitive(lambda value: value.dtype)
def constant(*, value: Array) -> Array:
    return value


@_primitive(lambda x, axis: int)
def dimension(x: Array, /, *, axis: int) -> int:
    return int(np.shape(x)[axis])


@_primitive(lambda x: _python_type(x), Trait.SHAPED_BY_VALUES)
def item(x: Array, /) -> object:
    return np.asarray(x).item()


@_primitive(lambda x, y, operator: type(OPERATORS[operator](x(1), y(1))))
def arithmetic(x: float, y: float, /, *, operator: str) -> object:
    return OPERATORS[operator](x, y)


@_primitive(None)
def check_shape(x: Array, /, *, shape: Sequence[int | None], is_guess: bool = False) -> None:
    """Holds a graph to a shape that its Python code has seen. None stands for any length."""
    found = np.shape(x)
    if found != shape and (
        len(found) != len(shape)
        or any(n not in (None, m) for n, m in zip(shape, found, strict=True))
    ):
        hint = f". {UNKNOWN_LENGTHS}" if is_guess else ""
        raise ValueError(f"the graph was made for the shape {list(shape)}{hint}")


@_primitive(None)
def check_equal(x: float, /, *, expected: float) -> None:
    if x != expected:
        raise ValueError(f"the trace took this number to be {expected}. {UNKNOWN_LENGTHS}")


GIVEN = (placeholder, constant)
"""The ops whose outputs are there before anything runs."""


# Collectives as nodes. Each leaf is an input, and the attr `nest` shows where it belongs.


def collective_arguments(attrs: dict[str, Any], inputs: Sequence[object]) -> list[object]:
    """Takes `nest` out of the attrs, and gives the collective's value. A barrier has none."""
    return [fill(attrs.pop("nest"), inputs)] if "nest" in attrs else []


def present_leaves(nest: object) -> list[Any]:
    return [leaf for leaf in Nest(nest).leaves if leaf is not None]


def origins(collective: Collective, attrs: Attrs, size: int) -> list[int]:
    """Gives, for each output of a collective, the place of the input that it is like."""
    form = collective.result_form(attrs.get("nest"), attrs, size)
    return [operand.index for operand in present_leaves(form)]


# The dtypes of outputs


def is_number(dtype: ValueType) -> TypeGuard[type]:
    """Says whether the value is a Python number, which gives way to the dtype of an array."""
    return isinstance(dtype, type)


def compute_dtypes(op: Op, dtypes: Sequence[ValueType], attrs: Attrs) -> tuple[ValueType, ...]:
    """Checks a use of a compute op as far as can be before it runs, and gives its dtypes."""
    op.check_arguments(dtypes, attrs)
    if isinstance(op, Primitive):
        rule: Callable[..., Any] | None = op.dtype_rule
        return (rule(*dtypes, **attrs),) if rule else ()
    known = [dtype for dtype in dtypes if dtype is not None]
    found = op.output_dtypes(known, attrs) if len(known) == len(dtypes) else None
    return (None,) * op.output_count if found is None else tuple(found)


def collective_dtypes(
    op: Op, dtypes: Sequence[ValueType], attrs: Attrs, size: int
) -> tuple[ValueType, ...]:
    """Does the same for a collective, on a rank that gets its result."""
    assert op.collective
    own = without_options(dict(attrs))
    op.check_arguments(collective_arguments(own, dtypes), own)
    refuse_writes(op, own, "a graph")
    keeps_numbers = own.get("parts") or op.collective.keeps_shape

    def one(dtype: ValueType) -> ValueType:
        found = None if dtype is None else op.output_dtypes([np.dtype(dtype)], own)
        if found and keeps_numbers and is_number(dtype) and found[0].kind != "b":
            return _python_type(found[0])
        return found[0] if found else None

    return tuple([one(dtypes[place]) for place in origins(op.collective, attrs, size)])


def _python_type(dtype: ValueType) -> type:
    return type(np.zeros((), dtype).item())
