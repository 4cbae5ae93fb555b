"""A graph as plain data. Nodes refer to values by name, so nothing here is recursive."""

from __future__ import annotations

import dataclasses
import struct
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paradev.ops import registry
from paradev.ops.registry import Op

Input = str | int | float | complex
"""The name of a value, or a Python scalar."""


@dataclass(frozen=True, slots=True)
class Operand:
    """Marks the place of a tensor in an attr or in a function's result."""

    index: int


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of an op in a graph."""

    name: str
    _op: Op = field(repr=False)
    inputs: tuple[Input, ...]
    """Names of other nodes' outputs, and Python scalars."""
    attrs: Mapping[str, Any]
    outputs: tuple[str, ...]
    """The node's own name, or `name:0`, `name:1` and so on if it has several outputs."""
    dtypes: tuple[Any, ...]
    """Of the outputs: `int` or `float` for a Python number, and None if only running can tell."""
    site: str = ""
    """The file and line that made it."""
    _operands: int = 0
    """How many of the last inputs belong in the attrs."""

    @property
    def op(self) -> str:
        return self._op.name

    def replace(
        self,
        *,
        op: str | None = None,
        inputs: Sequence[Input] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Node:
        """A node that makes the same outputs in another way."""
        return dataclasses.replace(
            self,
            _op=self._op if op is None else registry.find(op),
            inputs=self.inputs if inputs is None else tuple(inputs),
            attrs=self.attrs if attrs is None else dict(attrs),
        )

    def __reduce__(self) -> Any:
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


@dataclass(frozen=True)
class Body:
    """Nodes in the order in which they run."""

    nodes: Sequence[Node]
    inputs: Mapping[str, int]
    """Which argument of a call each placeholder takes."""
    outputs: Sequence[str]


def sources(node: Node) -> list[str]:
    return [x for x in node.inputs if isinstance(x, str)]


def has_effects(op: Op) -> bool:
    """Such a node is never dropped, merged or reordered. A user's kernel may do anything."""
    return op.is_collective or not op.is_builtin


def may_communicate(op: Op) -> bool:
    return op.is_collective or (op.takes_context and not op.is_builtin)


def split_inputs(node: Node, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The inputs and attrs that the node's op takes."""
    attrs = dict(node.attrs)
    if not node._operands:
        return values, attrs
    cut = len(values) - node._operands
    for name, value in node.attrs.items():
        attrs[name] = (
            value if name == "nest" and node._op.is_collective else fill(value, values[cut:])
        )
    return values[:cut], attrs


def plain(nest: Any) -> Any:
    """With dicts, lists and tuples in place of their relatives, so that it can be stored."""
    if isinstance(nest, dict):
        return {key: plain(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple | deque):
        return (tuple if isinstance(nest, tuple) else list)(map(plain, nest))
    return nest


def fill(template: Any, values: Sequence[Any]) -> Any:
    return mapped(template, lambda x: values[x.index] if type(x) is Operand else x)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Reaches into what attrs are made of, which includes the slices that nests leave whole."""
    if type(value) in (tuple, list):
        return type(value)([mapped(item, function) for item in value])
    if type(value) is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    if type(value) is slice:
        return slice(*[mapped(item, function) for item in (value.start, value.stop, value.step)])
    return function(value)


def identity(value: Any) -> Hashable:
    """Equal only for values that no op can tell apart, as 0.0 and -0.0, or 1 and True, are not.

    Raises TypeError for an unhashable object.
    """
    kind: Any = type(value)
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


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"{value.dtype}{list(value.shape)}"
    return str(value) if isinstance(value, np.dtype | np.ndarray) else repr(value)
