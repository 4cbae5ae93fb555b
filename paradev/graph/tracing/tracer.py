"""The interpreter that records ops as nodes, and the tensors without values that it hands out."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives.call import checked_rank
from paradev.collectives.gate import hold_everywhere
from paradev.collectives.moves import row_bounds
from paradev.core.dispatch import (
    WEAK_SCALARS,
    Dispatcher,
    Use,
    active,
    array_of,
    known_dtype,
    refuse_in_trace,
)
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.graph import ir
from paradev.graph.ir import Attrs, Input, Node, Operand, Shape, ValueType
from paradev.graph.tracing import trials
from paradev.graph.tracing.shapes import Doubt, ShapeGuesser, sample_of
from paradev.ops import registry
from paradev.ops.attributes import Likeness, snapshot
from paradev.ops.numpy_calls import NumpyCall
from paradev.ops.registry import Op
from paradev.process.frames import call_site
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values.leaves import Kind, kind_of, object_name
from paradev.values.nests import Nest, OpenNest

_PACKING = (packing.TENSOR, packing.MIRROR, packing.SHARD, packing.PACK)


class Tracer:
    """A tracer owns the nodes of one graph, and adds one for each op while it is `recording`.

    It has no lock: one thread at a time records. `tensors` are the real inputs, and grow by those
    that the traced code captures. On a controller, `rank` is the one whose shapes the code is told.
    """

    def __init__(
        self, context: Dispatcher, name: str, tensors: list[ParallelTensor], rank: int | None = None
    ) -> None:
        self.context, self.name, self.tensors = context, name, tensors
        self.nodes: list[Node] = []
        self.named: dict[str, Node] = {}
        self.producers: dict[str, Node] = {}
        self.symbols: dict[str, Symbol] = {}
        self.inputs: dict[str, int] = {}
        """The place in `tensors` of each placeholder that has one."""
        self.examples: dict[str, int] = {}
        """The same for those whose tensor only lends its shape."""
        self.measured: set[int] = set()
        """The places of the tensors on whose shapes the trace rests."""
        self.objects: list[Likeness] = []
        """The attrs that nodes hold as they are, and what those were like when they were passed."""
        self.uses_rank = False
        """Whether the nodes are right for one rank only."""
        self.shapes = ShapeGuesser(
            self.producers, self.dtype_of, self._shape_of, lambda: context.size, self.rank
        )
        self._rank = rank if context.rank is None else context.rank
        self._captured: dict[int, Symbol] = {}
        self._name_counts: Counter[str] = Counter()
        self._replaying: Node | None = None
        self._recalled: list[Symbol] | None = None
        """The outputs of the node being replayed, if it has already run."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records this thread's ops. Interpreters outside see the whole graph later, as one op."""
        hold_everywhere("a trace", lambda: active.tracer)  # Express calls pass no interpreter.
        outside = active.stack, active.tracer
        active.stack, active.tracer = (self,), self
        try:
            yield
        finally:
            active.stack, active.tracer = outside

    def rank(self) -> int:
        """Gives the rank that is traced for, which ties the graph to it."""
        if self._rank is None:
            raise FailedPreconditionError(
                f"{self.name} would differ between ranks, and a controller's Graph is the same on "
                "all. Shard outside the graph, or use paradev.function."
            )
        self.uses_rank = True
        return self._rank

    # Adding nodes

    def add(self, op: Op, inputs: Sequence[object], attrs: Attrs, name: str = "") -> list[Symbol]:
        """Checks a use of an op and adds its node. Tensors within the attrs become inputs too."""
        names, operands = [self.reference(x) for x in inputs], list[Input]()
        dtypes = self.output_dtypes(op, names, attrs)

        def lift(value: object) -> object:
            if isinstance(value, ParallelTensor):
                operands.append(self.reference(value))
                return Operand(len(operands) - 1)
            return snapshot(value, self._note_object)

        if op is not ir.constant:
            attrs = {key: ir.mapped(value, lift) for key, value in attrs.items()}
        name = self._new_name(name or op.name)
        site = self._replaying.site if self._replaying else call_site()
        outputs = ir.output_names(name, len(dtypes))
        node = Node(name, op, (*names, *operands), attrs, outputs, dtypes, site, len(operands))
        return self.append(node)

    def append(self, node: Node) -> list[Symbol]:
        """Adds a node that has been checked, and gives its outputs."""
        self.nodes.append(node)
        self.named[node.name] = node
        for name, dtype in zip(node.outputs, node.dtypes, strict=True):
            kind = Number if ir.is_number(dtype) else Symbol
            self.producers[name], self.symbols[name] = node, kind(self, name, dtype)
        return [self.symbols[name] for name in node.outputs]

    def take(self, place: int, name: str) -> Symbol:
        """Adds a placeholder for one of `tensors`."""
        [symbol] = self.add(ir.placeholder, (), {"dtype": known_dtype(self.tensors[place])}, name)
        self.inputs[symbol._name] = place
        return symbol

    def reference(self, x: Any) -> Input:
        """Gives the input by which a node refers to a tensor of this device, or a Python scalar."""
        if type(x) in WEAK_SCALARS:
            scalar: Input = x
            return scalar
        return self.symbol_for(x)._name

    def symbol_for(self, x: ParallelTensor) -> Symbol:
        """Gives a symbol as it is, and captures a real tensor as an input."""
        self._check_device(x._context)
        if isinstance(x, Symbol):
            return x
        if id(x) not in self._captured:
            self.tensors.append(x)
            self._captured[id(x)] = self.take(len(self.tensors) - 1, "captured")
        return self._captured[id(x)]

    def dtype_of(self, x: Input) -> ValueType:
        return self.symbols[x]._dtype if isinstance(x, str) else type(x)

    def output_dtypes(self, op: Op, inputs: Sequence[Input], attrs: Attrs) -> tuple[ValueType, ...]:
        dtypes = [self.dtype_of(x) for x in inputs]
        if not op.is_collective:
            return ir.compute_dtypes(op, dtypes, attrs)
        found = ir.collective_dtypes(op, dtypes, attrs, self.context.size)
        return found if self._gets_result(op, attrs) else ()

    def _note_object(self, value: object) -> object:
        self.objects.append(Likeness(value))
        return value

    def _shape_of(self, placeholder: Node) -> Sequence[int | None] | None:
        place = self.inputs.get(placeholder.name, self.examples.get(placeholder.name))
        if place is None:
            return placeholder.attrs.get("shape")
        self.measured.add(place)
        shapes = self.tensors[place]._shapes()
        return shapes[self._rank or 0 if len(shapes) > 1 else 0]

    def _check_device(self, context: Dispatcher) -> None:
        if context is self.context:
            return
        if context.device is context:
            raise FailedPreconditionError(
                f"{self.name} uses a plain array that is being differentiated, and a graph cannot "
                "follow it. Pass it as an argument, or make it a tensor first."
            )
        raise FailedPreconditionError(
            f"{self.name} is traced on {self.context.device}, and cannot use another device or its "
            "tensors. Trace a function for each device."
        )

    # Names

    def check_free(self, name: object) -> None:
        if not isinstance(name, str) or not name or ":" in name:
            raise InvalidArgumentError(f"a node's name is a string without a colon, not {name!r}")
        if name in self.named:
            raise InvalidArgumentError(f"{self.name} already has a node named {name!r}")

    def rename(self, node: Node, name: str) -> dict[str, str]:
        """Renames a node, and gives the new name of each of its outputs."""
        self.check_free(name)
        outputs = ir.output_names(name, len(node.outputs))
        renamed = dict(zip(node.outputs, outputs, strict=True))
        for old, new in renamed.items():
            self.symbols[old]._name = new
        tables: list[dict[str, Any]] = [self.producers, self.symbols, self.inputs, self.examples]
        for table in (*tables, self.shapes.guesses):
            items = [(renamed.get(key, key), value) for key, value in table.items()]
            table.clear()
            table.update(items)
        del self.named[node.name]
        for index, user in enumerate(self.nodes):
            if user is node:
                user = dataclasses.replace(node, name=name, outputs=outputs)
            self.nodes[index] = self.named[user.name] = user = ir.with_sources(user, renamed)
            self.producers.update(dict.fromkeys(user.outputs, user))
        return renamed

    def _new_name(self, stem: str) -> str:
        for count in itertools.count(self._name_counts[stem]):
            name = f"{stem}_{count}" if count else stem
            if name not in self.named:
                break
        self._name_counts[stem] = count + 1
        return name

    # Interpreting ops

    def interpret(self, use: Use) -> object:
        self._check_device(use.context)
        if use.op in (packing.UNPACK, packing.RUN):
            refuse_in_trace(use.op.name)
        if use.op in _PACKING:
            return self._packing(use)
        if use.op.collective:
            return self._collective(use.op, use.inputs, use.attrs)
        outputs = self._record(use.op, use.inputs, use.attrs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def plan(self, call: NumpyCall, inputs: Sequence[ParallelTensor]) -> trials.Planned:
        """Finds the outputs of a numpy call. Those of a plain ufunc do not depend on shapes."""
        is_plain = call.is_elementwise
        names = [self.symbol_for(x)._name for x in inputs]
        guesses = [None if is_plain else self.shapes.guess(name) for name in names]
        return trials.plan(call, list(map(sample_of, map(self.dtype_of, names), guesses)))

    def replay(
        self, nodes: Sequence[Node], values: dict[str, Any], *, has_run: bool = False
    ) -> None:
        """Issues another graph's ops in this one, where tapes and accumulators see each.

        It adds each node's outputs to `values`. If that graph `has_run`, they are there already,
        and only the interpreters see the ops.
        """
        outer = self._replaying
        try:
            for node in nodes:
                if isinstance(node._op, ir.Primitive) and (
                    node.outputs[0] in values if node.outputs else has_run
                ):
                    continue
                is_recalled = has_run and node._op is not ir.constant
                self._replaying = node
                self._recalled = [values[name] for name in node.outputs] if is_recalled else None
                values.update(zip(node.outputs, self._issue(node, values), strict=True))
        finally:
            self._replaying, self._recalled = outer, None

    def _issue(self, node: Node, values: dict[str, ParallelTensor]) -> Sequence[ParallelTensor]:
        op, (inputs, attrs) = node._op, ir.split_inputs(node, ir.input_values(node, values))
        if isinstance(op, ir.Primitive):
            return self.add(op, inputs, attrs)
        if op.is_collective:
            nests = ir.collective_arguments(attrs, inputs)
            return ir.present_leaves(self.context.execute(op, nests, attrs))
        result = self.context.apply(op, inputs, attrs)
        return [result] if op.output_count == 1 else result or ()

    def _record(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> list[Symbol]:
        if self._recalled is not None and self._replaying and self._replaying._op is op:
            outputs, self._recalled = self._recalled, None
            return outputs
        return self.add(op, inputs, attrs)

    def _collective(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        assert op.collective
        if not inputs:
            self._record(op, (), attrs)
            return None
        nest = op.collective.nest_of(inputs[0], attrs)
        places = [index for index, leaf in enumerate(nest.leaves) if leaf is not None]
        if not places and op.collective.from_root:
            raise InvalidArgumentError(
                f"{op.name}: a graph must know the dtypes of what arrives, so every rank passes "
                "a value like the root's, and not None"
            )
        leaves = [self._as_input(op, nest, index) for index in places]
        operands = {index: Operand(count) for count, index in enumerate(places)}
        form = nest.bare([operands.get(index) for index in range(len(nest.leaves))])
        if statics := ", ".join(nest.statics.values()):  # A node has none, but ranks compare names.
            attrs = {**attrs, "name": f"{attrs.get('name') or op.name} of {statics}"}
        outputs = iter(self._record(op, leaves, {**attrs, "nest": ir.plain(form)}))
        if not self._gets_result(op, attrs):
            return None
        result = OpenNest(op.collective.result_form(inputs[0], attrs, self.context.size))
        return result.map(lambda leaf: None if leaf is None else next(outputs))

    def _as_input(self, op: Op, nest: Nest, index: int) -> object:
        leaf = nest.leaves[index]
        if kind_of(leaf) in (Kind.OBJECT, Kind.JAX):  # As a tensor, a gather would join JAX's.
            raise InvalidArgumentError(
                f"{op.name}: a graph holds only tensors, and {nest.name(index)} is "
                f"{object_name(leaf)}. Make this call outside the traced function."
            )
        is_ready = isinstance(leaf, ParallelTensor) or type(leaf) in WEAK_SCALARS
        return leaf if is_ready else self._constant(leaf)

    def _gets_result(self, op: Op, attrs: Attrs) -> bool:
        if not (op.collective and op.collective.leaves_some_out(attrs)):
            return True
        if op.collective.scans:
            if self.context.is_controller:
                raise InvalidArgumentError(
                    "this exclusive scan gives rank 0 None, which a controller's graph cannot hold"
                )
            return self.rank() > 0
        if self.context.is_controller:
            raise InvalidArgumentError(
                f"{op.name} gives a value on one rank only, which a controller's graph cannot "
                f"hold. Use all_{op.name}."
            )
        return self.rank() == checked_rank(attrs.get("root", 0), self.context.size, "root")

    def _packing(self, use: Use) -> object:
        """Records `tensor`, `mirror`, `shard` or `pack` as the ops that it amounts to."""
        value, dtype = use.inputs[0], use.attrs.get("dtype")

        def tensor(leaf: object) -> Symbol | None:
            if not isinstance(leaf, ParallelTensor):
                return None if leaf is None else self._constant(leaf, dtype)
            return self._copy(leaf, dtype)

        def own_rows(leaf: object) -> object:
            if not isinstance(leaf, ParallelTensor):
                return use.run(use.op, (leaf,), use.attrs)
            whole = self.symbol_for(leaf)
            if whole.shape == ():
                raise InvalidArgumentError("cannot split a 0-d value among ranks: it has no axis 0")
            bounds, rank = row_bounds(len(whole), self.context.size), self.rank()
            rows = slice(bounds[rank], bounds[rank + 1])
            return self._copy(self._call("getitem", whole, key=(rows,)))

        if use.op in (packing.PACK, packing.SHARD):
            self.uses_rank |= not self.context.is_controller
            return use.proceed() if use.op is packing.PACK else packing.Values(value).map(own_rows)
        tensors = packing.Values(value).map(tensor)
        if use.op is packing.TENSOR:
            return tensors
        return self._collective(registry.find("broadcast"), (tensors,), {"root": 0})

    def _copy(self, x: ParallelTensor, dtype: DTypeLike | None = None) -> Symbol:
        """Copies in C order, as packing does, since the order of a later sum follows the layout."""
        flat = self._call("ravel", x)
        flat = self._call("astype", flat, dtype=x.dtype if dtype is None else dtype)
        return self._call("reshape_like", flat, x)

    def _constant(self, value: object, dtype: DTypeLike | None = None) -> Symbol:
        return self.add(ir.constant, (), {"value": array_of(value, dtype)})[0]

    def _call(self, op: str, *inputs: object, **attrs: object) -> Symbol:
        return self.add(registry.find(op), inputs, attrs)[0]


class Symbol(ParallelTensor):
    """A symbol is a tensor of a trace. It has a dtype and a name in a graph, but no value."""

    __slots__ = ("_name", "_shape", "_tracer")

    def __init__(self, tracer: Tracer, name: str, dtype: Any) -> None:
        self._tracer, self._name, self._dtype, self._value = tracer, name, dtype, None
        self._shape: tuple[int | Symbol, ...] | _Axes | None = None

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
    def dtype(self) -> np.dtype[np.generic]:
        if self._dtype is None:
            raise FailedPreconditionError(
                f"{self._describe()} comes from an op whose dtype only running can tell. Give that "
                "op a rule, as in register_op(name, dtype=...)."
            )
        return np.dtype(self._dtype)

    @property
    def shape(self) -> Any:
        if self._shape is None:
            self._shape = self._checked_shape()
        return self._shape

    def _checked_shape(self) -> tuple[int | Symbol, ...] | _Axes:
        """Gives what is known of the shape, and adds the node that holds each run to that."""
        tracer = self._tracer
        guess = tracer.shapes.guess(self._name)
        if guess is None:
            return _Axes(self)
        if guess.doubt is Doubt.NONE:
            is_guess = tracer.producers[self._name]._op is not ir.placeholder
            tracer.add(ir.check_shape, [self], {"shape": guess.shape, "is_guess": is_guess})
            return guess.shape
        tracer.add(ir.check_shape, [self], {"shape": (None,) * len(guess.shape)})
        return tuple([self._length(axis) for axis in range(len(guess.shape))])

    def _length(self, axis: int) -> Symbol:
        return self._tracer.add(ir.dimension, [self], {"axis": axis})[0]

    def _unknown(self, what: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"the {what} of {self._describe()} is not known while tracing. {ir.UNKNOWN_LENGTHS}"
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if self.shape == ():
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> object:
        if function is np.size and (len(args) > 1 or kwargs.get("axis") is not None):
            return self.shape[args[1] if len(args) > 1 else kwargs["axis"]]
        if function in (np.shape, np.ndim, np.size):
            return getattr(self, function.__name__)
        return super().__array_function__(function, types, args, kwargs)

    def __repr__(self) -> str:
        dtype = getattr(self._dtype, "__name__", self._dtype)
        return f"ParallelTensor({self._name!r} traced in {self._tracer.name}, dtype={dtype})"


class _Axes:
    """Stands for the shape of a tensor whose number of axes only running can tell."""

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol

    def __getitem__(self, axis: int) -> Symbol:
        if not isinstance(axis, int):
            len(self)
        return self._symbol._length(axis)

    def __len__(self) -> int:
        raise self._symbol._unknown("number of axes")

    __iter__ = __len__

    def __repr__(self) -> str:
        return "(...)"


def _arithmetic(name: str, *, is_reflected: bool = False) -> Callable[[Number, object], Any]:
    on_tensors = getattr(ParallelTensor, f"__{'r' * is_reflected}{name}__")

    def method(self: Number, other: object) -> object:
        if type(other) not in (int, float, Number):
            return on_tensors(self, other)
        self._check_in_trace()
        if name == "pow" and type(other) is int and other < 0:
            other = float(other)  # The result is a float, which the types alone would not say.
        inputs = (other, self) if is_reflected else (self, other)
        return self._tracer.add(ir.arithmetic, inputs, {"operator": name})[0]

    return method


def _comparison(name: str) -> Callable[[Number, object], Any]:
    def method(self: Number, other: object) -> object:
        if type(other) in (int, float, Number) and self._guessed() is not None:
            return getattr(operator, name)(self._assumed(), other)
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
        return operator.index(self._assumed())

    def __int__(self) -> int:
        return int(self._assumed())

    def __float__(self) -> float:
        return float(self._assumed())

    def __bool__(self) -> bool:
        return bool(self._assumed())

    def _checked_shape(self) -> Shape:
        return ()

    def _guessed(self) -> float | complex | None:
        guess = self._tracer.shapes.guess(self._name)
        return guess.number if guess and guess.doubt < Doubt.VALUES else None

    def _assumed(self) -> Any:
        """Gives a value to Python code that cannot do without one, and has each run check it."""
        if (number := self._guessed()) is None:
            raise self._unknown("value")
        self._tracer.add(ir.check_equal, [self], {"expected": number})
        return number
