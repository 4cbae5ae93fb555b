"""Works out shapes while tracing, and only those that the traced code asks for.

A trace that never asks serves every shape, and never waits for one. Otherwise the nodes that lead
to the tensor run on zeros. Tracing must not communicate, since ranks retrace at different calls, so
lengths that depend on peers or on values stay symbolic. Whatever the code is told, a node checks
when the graph runs, so a wrong guess is an error and never a wrong number.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paradev.collectives.catalog import Collective
from paradev.collectives.moves import row_bounds
from paradev.graph import ir
from paradev.graph.ir import Node, Shape, ValueType
from paradev.graph.tracing.trials import Planned, Sample, trials
from paradev.ops.definitions import OpDef
from paradev.ops.kernels import NUMPY_REFUSALS, refusal
from paradev.ops.registry import Trait
from paradev.status import InvalidArgumentError


class Doubt(enum.IntEnum):
    NONE = 0
    PEERS = 1
    """The guess is right if the other ranks' lengths are the same as this one's."""
    VALUES = 2
    """Only the number of axes is right."""


class Guess(NamedTuple):
    shape: Shape
    doubt: Doubt
    number: float | complex | None = None
    """For a Python number, its value, which is then what the doubt is about."""


@dataclass
class ShapeGuesser:
    """Guesses the shapes of one graph's values, and remembers them. None stands for no idea."""

    producers: Mapping[str, Node]
    dtype_of: Callable[[ir.Input], ValueType]
    placeholder_shape: Callable[[Node], Sequence[int | None] | None]
    size: Callable[[], int]
    rank: Callable[[], int]
    """Asking for it, or for a placeholder's shape, ties the trace to the answer."""
    guesses: dict[str, Guess | None] = field(default_factory=dict)

    def guess(self, name: str) -> Guess | None:
        pending = [name]
        while pending:
            node = self.producers[pending[-1]]
            if pending[-1] in self.guesses:
                pending.pop()
            elif missing := [x for x in ir.sources(node) if x not in self.guesses]:
                pending += missing
            else:
                self.guesses.update(zip(node.outputs, self._infer(node), strict=True))
        return self.guesses[name]

    def _infer(self, node: Node) -> list[Guess | None]:
        if node._op is ir.placeholder:
            return [_with_gaps(self.placeholder_shape(node))]
        inputs = [
            self.guesses[x] if isinstance(x, str) else Guess((), Doubt.NONE, x) for x in node.inputs
        ]
        if collective := node._op.collective:
            like = [inputs[place] for place in ir.origins(collective, node.attrs, self.size())]
            return [
                guess and self._of_collective(collective, node.attrs, guess, dtype)
                for guess, dtype in zip(like, node.dtypes, strict=False)
            ]
        known = [guess for guess in inputs if guess]
        if (definition := node._op.definition) and len(known) == len(inputs):
            return _by_rule(node, definition, known)
        if isinstance(planned := node._op.kernel, Planned) and len(known) == len(inputs):
            return _by_trials(planned, known, [self.dtype_of(x) for x in node.inputs])
        # A user's kernel is not ours to call on made-up values.
        if len(known) < len(inputs) or not node._op.is_builtin or node._op.takes_context:
            return [None] * len(node.outputs)
        return [_by_running(node, known, [self.dtype_of(x) for x in node.inputs])]

    def _of_collective(
        self, collective: Collective, attrs: ir.Attrs, guess: Guess, dtype: ValueType
    ) -> Guess:
        if ir.is_number(dtype):
            return Guess((), Doubt.VALUES, dtype(1))
        doubt, size = guess.doubt if guess.number is None else Doubt.NONE, self.size()
        if collective.keeps_shape:
            return Guess(guess.shape, doubt)
        if attrs.get("parts"):
            return Guess(guess.shape, max(doubt, Doubt.PEERS))
        if not guess.shape:
            return Guess((size,), doubt)
        rows, *others = guess.shape
        if collective.splits:
            rank = self.rank() if rows % size else 0
            bounds = row_bounds(rows, size)
            rows = bounds[rank + 1] - bounds[rank]
        if not collective.joins or size == 1:
            return Guess((rows, *others), doubt)
        return Guess((rows * size, *others), max(doubt, Doubt.PEERS))


def _by_running(node: Node, inputs: list[Guess], dtypes: list[ValueType]) -> Guess | None:
    doubt = _doubt(node, inputs, dtypes)
    # A mask that selects everything leaves later reductions something to work on.
    values = [
        (np.ones if dtype == np.bool_ else np.zeros)(guess.shape, dtype)
        if guess.number is None
        else guess.number
        for guess, dtype in zip(inputs, dtypes, strict=True)
    ]
    if Trait.INVERTS in node._op.traits and len(shape := inputs[0].shape) > 1:
        values[0] = np.broadcast_to(np.eye(shape[-2], shape[-1], dtype=dtypes[0]), shape)
    arguments, attrs = ir.split_inputs(node, values)
    try:
        with np.errstate(all="ignore"):
            result = node._op.kernel(*arguments, **attrs)
    except (*NUMPY_REFUSALS, ArithmeticError) as error:
        if doubt or isinstance(error, np.linalg.LinAlgError | ArithmeticError):
            return None
        message = f"{refusal(node._op, arguments, error).message}\n{ir.where(node)}"
        raise InvalidArgumentError(message) from None
    if ir.is_number(node.dtypes[0]):
        return Guess((), doubt, result)
    return Guess(np.shape(result), doubt)


def sample_of(dtype: ValueType, guess: Guess | None) -> Sample:
    return (dtype, guess.shape, guess.number) if guess else (dtype, None, None)


def _by_trials(
    planned: Planned, inputs: list[Guess], dtypes: list[ValueType]
) -> list[Guess | None]:
    """A length that is 0, or is not the same in all trials, is taken to depend on the values."""
    results = trials(planned.call, list(map(sample_of, dtypes, inputs)))
    doubt = max([guess.doubt for guess in inputs], default=Doubt.NONE)
    guesses: list[Guess | None] = []
    for arrays in zip(*(result.arrays for result in results), strict=True):
        first, *others = shapes = [array.shape for array in arrays]
        if any(len(shape) != len(first) for shape in others):
            guesses.append(None)
        elif 0 in first or any(shape != first for shape in others):
            longest = tuple([max(1, *lengths) for lengths in zip(*shapes, strict=True)])
            guesses.append(Guess(longest, Doubt.VALUES))
        else:
            guesses.append(Guess(first, doubt))
    return guesses


def _by_rule(node: Node, definition: OpDef, inputs: list[Guess]) -> list[Guess | None]:
    if node._operands or any(guess.doubt for guess in inputs):
        return [None] * len(node.outputs)
    shapes = definition.output_shapes([g.shape for g in inputs], definition.completed(node.attrs))
    return [_with_gaps(shape) for shape in shapes]


def _with_gaps(shape: Sequence[int | None] | None) -> Guess | None:
    if shape is None:
        return None
    doubt = Doubt.VALUES if None in shape else Doubt.NONE
    return Guess(tuple([1 if n is None else n for n in shape]), doubt)


def _doubt(node: Node, inputs: list[Guess], dtypes: list[ValueType]) -> Doubt:
    traits, cut = node._op.traits, len(inputs) - node._operands
    if (
        Trait.SHAPED_BY_VALUES in traits
        or (Trait.TAKES_MASKS in traits and any(dtype == np.bool_ for dtype in dtypes[1:cut]))
        or (Trait.TAKES_COUNTS in traits and inputs[1].number is None)
        or any(guess.number is None for guess in inputs[cut:])
    ):
        return Doubt.VALUES
    # Otherwise the value of a number bears on a shape only from within an attr.
    is_number = ir.is_number(node.dtypes[0]) or Trait.TAKES_COUNTS in traits
    counted = [g for index, g in enumerate(inputs) if is_number or index >= cut or g.number is None]
    return max([guess.doubt for guess in counted], default=Doubt.NONE)
