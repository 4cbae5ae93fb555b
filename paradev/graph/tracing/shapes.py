"""Shapes while tracing, worked out only when the traced code asks for one.

A trace that never asks serves every shape, and never waits for one. Otherwise the nodes that lead
to the tensor run on zeros. Tracing must not communicate, since ranks retrace at different calls, so
lengths that depend on peers or on values stay symbolic. Whatever the code is told, a node checks
when the graph runs, so a wrong guess is an error and never a wrong number.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paradev.collectives.moves import row_bounds
from paradev.graph import collectives, primitives
from paradev.graph.ir import Node, sources, split_inputs
from paradev.graph.symbols import Number, Symbol
from paradev.ops.definitions import OpDef
from paradev.ops.running import NUMPY_REFUSALS, refusal
from paradev.status import InvalidArgumentError

if TYPE_CHECKING:
    from paradev.graph.tracing.tracer import Tracer

Shape = tuple[int, ...]
_SHAPED_BY_VALUES = ("item", "row_range", "zero_rows", "keep_like")
_INVERTING = ("inv", "solve_columns")


class Doubt(enum.IntEnum):
    NONE = 0
    PEERS = 1
    """Right if the other ranks' lengths are the same as this one's."""
    VALUES = 2
    """Only the number of axes is right."""


class Guess(NamedTuple):
    shape: Shape
    doubt: Doubt
    number: Any = None
    """For a Python number, its value, which is then what the doubt is about."""


class Shapes:
    def __init__(self, tracer: Tracer, shape_of_input: Callable[[Node], Any]) -> None:
        self._tracer, self._shape_of_input = tracer, shape_of_input
        self._guesses: dict[str, Guess | None] = {}
        self._told: dict[str, Any] = {}
        self.tables: list[dict[str, Any]] = [self._guesses, self._told]
        """Those that go by the names of values."""

    def read(self, symbol: Symbol) -> Any:
        if isinstance(symbol, Number):
            return ()
        if symbol._name not in self._told:
            self._told[symbol._name] = self._tell(symbol)
        return self._told[symbol._name]

    def ndim(self, symbol: Symbol) -> int:
        return len(self.read(symbol))

    def has_guess(self, number: Number) -> bool:
        guess = self._guess(number._name)
        return guess is not None and guess.doubt < Doubt.VALUES

    def assume(self, number: Number) -> Any:
        """The value of a number that Python code cannot do without."""
        guess = self._guess(number._name)
        if guess is None or guess.doubt is Doubt.VALUES:
            raise primitives.unknown_length(f"the value of {number._describe()}")
        self._tracer.add(primitives.check_equal, [number], {"expected": guess.number})
        return guess.number

    def _tell(self, symbol: Symbol) -> Any:
        guess, add = self._guess(symbol._name), self._tracer.add
        if guess is None:
            return _Axes(symbol)
        if guess.doubt is Doubt.NONE:
            is_guess = self._tracer.producers[symbol._name]._op is not primitives.placeholder
            add(primitives.check_shape, [symbol], {"shape": guess.shape, "is_guess": is_guess})
            return guess.shape
        axes = range(len(guess.shape))
        add(primitives.check_shape, [symbol], {"shape": (None,) * len(axes)})
        return tuple([add(primitives.dimension, [symbol], {"axis": axis})[0] for axis in axes])

    def _guess(self, name: str) -> Guess | None:
        pending = [name]
        while pending:
            node = self._tracer.producers[pending[-1]]
            if pending[-1] in self._guesses:
                pending.pop()
            elif missing := [x for x in sources(node) if x not in self._guesses]:
                pending += missing
            else:
                self._guesses.update(zip(node.outputs, self._infer(node), strict=True))
        return self._guesses[name]

    def _infer(self, node: Node) -> list[Guess | None]:
        if node._op is primitives.placeholder:
            shape = self._shape_of_input(node)
            return [None if shape is None else _with_gaps(shape)]
        inputs = [
            self._guesses[x] if isinstance(x, str) else Guess((), Doubt.NONE, x)
            for x in node.inputs
        ]
        if node._op.is_collective:
            size = self._tracer.context.device.size
            places = collectives.origins(node._op, node.attrs, size)
            pairs = zip([inputs[place] for place in places], node.dtypes, strict=False)
            return [guess and self._of_collective(node, guess, dtype) for guess, dtype in pairs]
        known = [guess for guess in inputs if guess]
        if (definition := node._op.definition) and len(known) == len(inputs):
            return _by_rule(node, definition, known)
        # A user's kernel is not ours to call on made-up values.
        if len(known) < len(inputs) or not node._op.is_builtin or node._op.takes_context:
            return [None] * len(node.outputs)
        return [self._by_running(node, known)]

    def _of_collective(self, node: Node, guess: Guess, dtype: Any) -> Guess:
        if primitives.is_weak(dtype):
            return Guess((), Doubt.VALUES, dtype(1))
        doubt = guess.doubt if guess.number is None else Doubt.NONE
        if node.op in ("all_reduce", "reduce", "broadcast"):
            return Guess(guess.shape, doubt)
        if node.attrs.get("parts"):
            return Guess(guess.shape, max(doubt, Doubt.PEERS))
        size = self._tracer.context.device.size
        if not guess.shape:
            return Guess((size,), doubt)
        rows, *others = guess.shape
        if node.op not in ("all_gather", "gather"):
            rank = self._tracer.rank() if rows % size else 0
            bounds = row_bounds(rows, size)
            rows = bounds[rank + 1] - bounds[rank]
        if node.op in ("scatter", "reduce_scatter") or size == 1:
            return Guess((rows, *others), doubt)
        return Guess((rows * size, *others), max(doubt, Doubt.PEERS))

    def _by_running(self, node: Node, inputs: list[Guess]) -> Guess | None:
        dtypes = [self._tracer.dtype_of(x) for x in node.inputs]
        doubt = _doubt(node, inputs, dtypes)
        # A mask that selects everything leaves later reductions something to work on.
        values = [
            (np.ones if dtype == np.bool_ else np.zeros)(guess.shape, dtype)
            if guess.number is None
            else guess.number
            for guess, dtype in zip(inputs, dtypes, strict=True)
        ]
        if node.op in _INVERTING and len(shape := inputs[0].shape) > 1:
            values[0] = np.broadcast_to(np.eye(*shape[-2:], dtype=dtypes[0]), shape)
        arguments, attrs = split_inputs(node, values)
        try:
            with np.errstate(all="ignore"):
                result = node._op.kernel(*arguments, **attrs)
        except (*NUMPY_REFUSALS, ArithmeticError) as error:
            if doubt or isinstance(error, np.linalg.LinAlgError | ArithmeticError):
                return None
            message = f"{refusal(node._op, arguments, error).message}\n{where(node)}"
            raise InvalidArgumentError(message) from None
        if primitives.is_weak(node.dtypes[0]):
            return Guess((), doubt, result)
        return Guess(np.shape(result), doubt)


def _by_rule(node: Node, definition: OpDef, inputs: list[Guess]) -> list[Guess | None]:
    if node._operands or any(guess.doubt for guess in inputs):
        return [None] * len(node.outputs)
    shapes = definition.output_shapes([g.shape for g in inputs], definition.completed(node.attrs))
    return [None if shape is None else _with_gaps(shape) for shape in shapes]


def _with_gaps(shape: tuple[int | None, ...]) -> Guess:
    doubt = Doubt.VALUES if None in shape else Doubt.NONE
    return Guess(tuple([1 if n is None else n for n in shape]), doubt)


def _doubt(node: Node, inputs: list[Guess], dtypes: list[Any]) -> Doubt:
    cut = len(inputs) - node._operands
    is_masking = node.op == "getitem" and any(dtype == np.bool_ for dtype in dtypes[1:cut])
    if is_masking or node.op in _SHAPED_BY_VALUES or any(g.number is None for g in inputs[cut:]):
        return Doubt.VALUES
    if node.op == "repeat" and inputs[1].number is None:
        return Doubt.VALUES
    # The value of a number bears on a shape only from within an attr.
    is_number = primitives.is_weak(node.dtypes[0]) or node.op == "repeat"
    counted = [g for index, g in enumerate(inputs) if is_number or index >= cut or g.number is None]
    return max([guess.doubt for guess in counted], default=Doubt.NONE)


def where(node: Node) -> str:
    return f"  in node {node.name!r}" + (f", traced at {node.site}" if node.site else "")


class _Axes:
    """The shape of a tensor whose number of axes only running can tell."""

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol

    def __getitem__(self, axis: int) -> Any:
        if not isinstance(axis, int):
            len(self)
        return self._symbol._tracer.add(primitives.dimension, [self._symbol], {"axis": axis})[0]

    def __len__(self) -> int:
        raise primitives.unknown_length(f"the number of axes of {self._symbol._describe()}")

    __iter__ = __len__

    def __repr__(self) -> str:
        return "(...)"
