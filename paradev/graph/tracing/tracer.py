"""The interpreter that records ops as nodes, and does not run them."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paradev.collectives.call import checked_rank
from paradev.collectives.moves import row_bounds
from paradev.core.dispatch import WEAK_SCALARS, Dispatcher, array_of, dispatchers, known_dtype
from paradev.core.interpreters import Use, active, refuse_in_trace
from paradev.core.tensor import ParallelTensor
from paradev.executor import calls, packing
from paradev.executor.context import Context
from paradev.graph import collectives, primitives
from paradev.graph.ir import Input, Node, Operand, mapped, plain
from paradev.graph.symbols import Number, Symbol
from paradev.graph.tracing.shapes import Shape, Shapes
from paradev.ops import registry
from paradev.ops.attributes import Likeness, snapshot
from paradev.ops.registry import Op
from paradev.process.frames import call_site
from paradev.status import FailedPreconditionError, InvalidArgumentError, NotFoundError
from paradev.values.leaves import Kind, kind_of, object_name
from paradev.values.nests import Nest

_PACKING = (packing.TENSOR, packing.MIRROR, packing.SHARD, packing.PACK)


class Tracer:
    def __init__(
        self, context: Dispatcher, name: str, tensors: list[ParallelTensor], rank: int | None = None
    ) -> None:
        """`tensors` are the real inputs, and grow by those that the traced code captures. On a
        controller, `rank` is the one whose shapes the code is told."""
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
        self.shapes = Shapes(self, self._shape_of_input)
        self.replaying: Node | None = None
        self.recalled: Sequence[Any] | None = None
        """The outputs of the node being replayed, if it has already run."""
        self._rank = context.group.rank if isinstance(context, Context) else rank
        self._captures: dict[int, Symbol] = {}
        self._name_counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Hides the interpreters outside, which see the whole graph later as one op."""
        for context in list(dispatchers):
            if isinstance(context, Context):
                context.group.stop_express()  # An express collective passes no interpreter.
        outside = active.stack, active.tracer
        active.stack, active.tracer = (self,), self
        try:
            yield
        finally:
            active.stack, active.tracer = outside

    def rank(self) -> int:
        if self._rank is None:
            raise FailedPreconditionError(
                f"{self.name} would differ between ranks, and a controller's Graph is the same on "
                "all. Shard outside the graph, or use paradev.function."
            )
        self.uses_rank = True
        return self._rank

    def dtype_of(self, x: Input) -> Any:
        return self.symbols[x]._dtype if isinstance(x, str) else type(x)

    def take(self, place: int, name: str) -> Symbol:
        """Makes a placeholder for one of `tensors`."""
        attrs = {"dtype": known_dtype(self.tensors[place])}
        symbol: Symbol = self.add(primitives.placeholder, (), attrs, name)[0]
        self.inputs[symbol._name] = place
        return symbol

    def constant(self, value: Any, dtype: Any = None) -> Symbol:
        symbol: Symbol = self.add(primitives.constant, (), {"value": array_of(value, dtype)})[0]
        return symbol

    def add(
        self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str | None = None
    ) -> list[Any]:
        names, operands = [self.reference(x) for x in inputs], list[Input]()
        dtypes = self.output_dtypes(op, names, attrs)

        def lift(value: Any) -> Any:
            if isinstance(value, ParallelTensor):
                operands.append(self.reference(value))
                return Operand(len(operands) - 1)
            return snapshot(value, self._note_object)

        kept = attrs if op is primitives.constant else mapped(dict(attrs), lift)
        name = self._new_name(name or op.name)
        site = self.replaying.site if self.replaying else call_site()
        outputs = output_names(name, len(dtypes))
        node = Node(name, op, (*names, *operands), kept, outputs, dtypes, site, len(operands))
        return self.append(node)

    def _note_object(self, value: Any) -> Any:
        self.objects.append(Likeness(value))
        return value

    def output_dtypes(self, op: Op, inputs: Sequence[Input], attrs: Mapping[str, Any]) -> Any:
        dtypes = [self.dtype_of(x) for x in inputs]
        if not op.is_collective:
            return primitives.output_dtypes(op, dtypes, attrs)
        found = collectives.output_dtypes(op, dtypes, attrs, self.context.device.size)
        return () if op.name in ("reduce", "gather") and not self._is_root(op, attrs) else found

    def append(self, node: Node) -> list[Any]:
        self.nodes.append(node)
        self.named[node.name] = node
        for name, dtype in zip(node.outputs, node.dtypes, strict=True):
            self.producers[name] = node
            self.symbols[name] = (Number if primitives.is_weak(dtype) else Symbol)(
                self, name, dtype
            )
        return [self.symbols[name] for name in node.outputs]

    def reference(self, x: Any) -> Input:
        """How a node refers to a tensor of this device, or to a Python scalar."""
        if type(x) in WEAK_SCALARS:
            scalar: Input = x
            return scalar
        self._check_device(x._context)
        if isinstance(x, Symbol):
            return x._name
        if id(x) not in self._captures:
            self.tensors.append(x)
            self._captures[id(x)] = self.take(len(self.tensors) - 1, "captured")
        return self._captures[id(x)]._name

    def check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name or ":" in name:
            raise InvalidArgumentError(f"a node's name is a string without a colon, not {name!r}")
        if name in self.named:
            raise InvalidArgumentError(f"{self.name} already has a node named {name!r}")

    def missing(self, name: Any) -> NotFoundError:
        close = difflib.get_close_matches(str(name), self.symbols, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        return NotFoundError(f"{self.name} has nothing named {name!r}.{hint}")

    def rename(self, node: Node, name: str) -> dict[str, str]:
        """Gives the new name of each of the node's outputs."""
        self.check_free(name)
        outputs = output_names(name, len(node.outputs))
        renamed = dict(zip(node.outputs, outputs, strict=True))
        tables: list[dict[str, Any]] = [self.producers, self.symbols, self.inputs, self.examples]
        for old, new in renamed.items():
            self.symbols[old]._name = new
            for table in (*tables, *self.shapes.tables):
                items = [(new if key == old else key, value) for key, value in table.items()]
                table.clear()
                table.update(items)
        del self.named[node.name]
        for index, user in enumerate(self.nodes):
            if user is node:
                user = dataclasses.replace(node, name=name, outputs=outputs)
            elif not renamed.keys().isdisjoint(user.inputs):
                user = user.replace(inputs=[renamed.get(x, x) for x in user.inputs])  # type: ignore[arg-type]
            self.nodes[index] = self.named[user.name] = user
            self.producers.update(dict.fromkeys(user.outputs, user))
        return renamed

    def interpret(self, use: Use) -> Any:
        self._check_device(use.context)
        if use.op in (packing.UNPACK, calls.RUN):
            refuse_in_trace(use.op.name)
        if use.op in _PACKING:
            return self._convey(use)
        if use.op.is_collective:
            return self._collective(use.op, use.inputs, use.attrs)
        outputs = self._record(use.op, use.inputs, use.attrs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _record(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        if self.recalled is not None and self.replaying and self.replaying._op is op:
            outputs, self.recalled = self.recalled, None
            return outputs
        return self.add(op, inputs, attrs)

    def _collective(self, op: Op, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if not inputs:
            self._record(op, (), attrs)
            return None
        nest = Nest(inputs[0])
        places = [index for index, leaf in enumerate(nest.leaves) if leaf is not None]
        if not places and op.name in ("broadcast", "scatter"):
            raise InvalidArgumentError(
                f"{op.name}: a graph must know the dtypes of what arrives, so every rank passes "
                "a value like the root's, and not None"
            )
        leaves = [self._as_input(op, nest, index) for index in places]
        operands = dict(zip(places, map(Operand, itertools.count()), strict=False))
        form = nest.rebuild([operands.get(index) for index in range(len(nest.leaves))])
        outputs = iter(self._record(op, leaves, {**attrs, "nest": plain(form)}))
        if op.name in ("reduce", "gather") and not self._is_root(op, attrs):
            return None
        result = Nest(collectives.result_form(op, form, attrs, self.context.device.size))
        return result.map(lambda leaf: None if leaf is None else next(outputs))

    def _as_input(self, op: Op, nest: Nest, index: int) -> Any:
        leaf = nest.leaves[index]
        if kind_of(leaf) is Kind.OBJECT:
            raise InvalidArgumentError(
                f"{op.name}: a graph holds only tensors, and {nest.name(index)} is "
                f"{object_name(leaf)}. Make this call outside the traced function."
            )
        is_ready = isinstance(leaf, ParallelTensor) or type(leaf) in WEAK_SCALARS
        return leaf if is_ready else self.constant(leaf)

    def _is_root(self, op: Op, attrs: Mapping[str, Any]) -> bool:
        if not isinstance(self.context, Context):
            raise InvalidArgumentError(
                f"{op.name} gives a value on one rank only, which a controller's graph cannot "
                f"hold. Use all_{op.name}."
            )
        return self.rank() == checked_rank(attrs.get("root", 0), self.context.device.size, "root")

    def _convey(self, use: Use) -> Any:
        value, dtype = use.inputs[0], use.attrs.get("dtype")

        def tensor(leaf: Any) -> Any:
            if not isinstance(leaf, ParallelTensor):
                return None if leaf is None else self.constant(leaf, dtype)
            return self._copy(leaf, dtype)

        def own_rows(leaf: Any) -> Any:
            if not isinstance(leaf, ParallelTensor):
                return use.run(use.op, (leaf,), use.attrs)
            leaf = self.symbols[str(self.reference(leaf))]
            if leaf.shape == ():
                raise InvalidArgumentError("cannot split a 0-d value among ranks: it has no axis 0")
            bounds, rank = row_bounds(len(leaf), self.context.device.size), self.rank()
            rows = slice(bounds[rank], bounds[rank + 1])
            return self._copy(self.add(registry.find("getitem"), [leaf], {"key": (rows,)})[0])

        if use.op in (packing.PACK, packing.SHARD):
            self.uses_rank |= isinstance(self.context, Context)
            return use.proceed() if use.op is packing.PACK else packing.Values(value).map(own_rows)
        tensors = packing.Values(value).map(tensor)
        if use.op is packing.TENSOR:
            return tensors
        return self._collective(registry.find("broadcast"), (tensors,), {"root": 0})

    def _copy(self, x: ParallelTensor, dtype: Any = None) -> Any:
        """In C order, as packing makes it, since the order of a later sum follows the layout."""
        [flat] = self.add(registry.find("ravel"), [x], {})
        attrs = {"dtype": x.dtype if dtype is None else dtype}
        [flat] = self.add(registry.find("astype"), [flat], attrs)
        return self.add(registry.find("reshape_like"), [flat, x], {})[0]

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

    def _new_name(self, stem: str) -> str:
        for count in itertools.count(self._name_counts[stem]):
            name = f"{stem}_{count}" if count else stem
            if name not in self.named:
                break
        self._name_counts[stem] = count + 1
        return name

    def _shape_of_input(self, node: Node) -> Any:
        place = self.inputs.get(node.name, self.examples.get(node.name))
        if place is None:
            return node.attrs.get("shape")
        self.measured.add(place)
        shapes = component_shapes(self.tensors[place])
        return shapes[self._rank or 0 if len(shapes) > 1 else 0]


def component_shapes(tensor: ParallelTensor) -> tuple[Shape, ...]:
    """Of the components that this process traces for: its own, or on a controller all."""
    if isinstance(tensor._context, Context):
        return (tensor.shape,)
    return tuple([shape for _, shape in tensor._components()])  # type: ignore[attr-defined]


def output_names(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple([f"{name}:{index}" for index in range(count)])
