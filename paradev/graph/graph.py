"""A graph that can be read, built on, run in part, and exported."""

from __future__ import annotations

import contextlib
import difflib
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from paradev.core.dispatch import Device, active, context_of
from paradev.core.tensor import ParallelTensor
from paradev.graph import ir, passes
from paradev.graph.compiled import Compiled, Tensors
from paradev.graph.ir import Body, Interface, Node, Operand, has_effects, identity, sources
from paradev.graph.tracing.recording import Arguments, record, result_leaf
from paradev.graph.tracing.tracer import Symbol, Tracer
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError, NotFoundError
from paradev.values.nests import Nest, show_path


class Graph:
    """A graph holds ops on a device as nodes, which can be read, run in part, and exported.

    `Graph(device)` starts an empty one, and `f.graph(*args)` gives that of a traced function.
    Inside `with graph:`, this thread's ops add nodes and do not run. Only one thread at a time
    may change a graph. `print(graph)` shows its nodes.

    ```python
    with paradev.Graph(device, "model") as graph:
        x = graph.placeholder(np.float64, (None,), name="x")
        graph.rename(np.sum(x * x), "norm")

    assert graph.run("norm", {"x": [3.0, 4.0]}).item() == 25
    loaded = paradev.Graph.load(device, graph.export())
    assert loaded.run("norm", {"x": [2.0]}).item() == 4
    ```
    """

    def __init__(self, device: Device, name: str = "graph") -> None:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a graph's name must be a string, not {name!r}")
        self._tracer = Tracer(context_of(device), name, [])
        self._interface: Interface | None = None
        self._functions: dict[str, Graph] = {}
        self._runs: dict[object, tuple[Body, Compiled]] = {}
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    @classmethod
    def _traced(cls, python: Callable[..., object], name: str, arguments: Arguments) -> Self:
        """Gives the graph of a function, whose arguments are placeholders to be fed."""
        graph, count = cls(arguments.context.device), len(arguments.tensors)
        graph._tracer = tracer = Tracer(arguments.context, name, list(arguments.tensors))
        recording = record(python, arguments, tracer)
        names = list(tracer.inputs)[:count]
        tracer.examples = {name: tracer.inputs.pop(name) for name in names}
        graph._interface = Interface(
            ir.plain(arguments.unflatten(arguments.with_tensors([*map(Operand, range(count))]))),
            names,
            ir.plain(recording.spec.unflatten(recording.leaves)),
            list(recording.body.outputs),
            len(tracer.nodes),
        )
        return graph

    def __enter__(self) -> Self:
        self._blocks.append(self._tracer.recording())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self._tracer.nodes)} nodes>"

    def __str__(self) -> str:
        return "\n".join(map(repr, self._tracer.nodes))

    @property
    def name(self) -> str:
        """The name by which errors and exports know the graph."""
        return self._tracer.name

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes, in the order in which they were made."""
        return tuple(self._tracer.nodes)

    @property
    def functions(self) -> Mapping[str, Graph]:
        """The graphs that `add_function` has kept, by name."""
        return types.MappingProxyType(self._functions)

    def node(self, name: str) -> Node:
        """Gives the node of that name."""
        if name not in self._tracer.named:
            raise self._missing(name)
        return self._tracer.named[name]

    def tensor(self, name: str) -> ParallelTensor:
        """Gives a node's output, to build on or fetch. `name:1` is the second of several."""
        if name not in self._tracer.symbols:
            raise self._missing(name)
        return self._tracer.symbols[name]

    def placeholder(
        self,
        dtype: DTypeLike,
        shape: Sequence[int | None] | None = None,
        *,
        name: str | None = None,
    ) -> ParallelTensor:
        """Adds a tensor that each run feeds. None stands for any length, or for any shape."""
        try:
            known, lengths = np.dtype(dtype), None if shape is None else tuple(shape)
        except TypeError as error:
            raise InvalidArgumentError(f"placeholder: {error}") from None
        if not all(n is None or (type(n) is int and n >= 0) for n in lengths or ()):
            raise InvalidArgumentError(f"a shape is made of lengths and None, not {shape!r}")
        if name is not None:
            self._tracer.check_free(name)
        with self:
            attrs = {"dtype": known, "shape": lengths}
            [symbol] = self._tracer.add(ir.placeholder, (), attrs, name or "")
            if shape is not None:
                self._tracer.add(ir.check_shape, [symbol], {"shape": lengths})
        return symbol

    def rename(self, tensor: ParallelTensor | str, name: str) -> ParallelTensor:
        """Names the node that makes a tensor, and gives the tensor."""
        symbol = self.tensor(self._name_of(tensor))
        renamed = self._tracer.rename(self._tracer.producers[self._name_of(symbol)], name)
        if interface := self._interface:
            for names in interface.inputs, interface.outputs:
                names[:] = [renamed.get(old, old) for old in names]
        self._runs.clear()
        return symbol

    @overload
    def run(
        self, fetches: ParallelTensor | str, feeds: Mapping[str, object] | None = None
    ) -> ParallelTensor: ...
    @overload
    def run(self, fetches: object, feeds: Mapping[str, object] | None = None) -> Any: ...
    def run(self, fetches: object, feeds: Mapping[str, object] | None = None) -> object:
        """Runs just what `fetches` need, as one op, and gives tensors in their place.

        `fetches` is a tensor of this graph, a name, or a nest of those. `feeds` gives values by
        name to placeholders, or to any other node. All ranks must reach the same collectives.
        """
        if not isinstance(feeds, Mapping | None):
            raise InvalidArgumentError(f"feeds must be a dict of names and values: {feeds!r:.80}")
        nest, symbols = Nest(fetches), self._tracer.symbols
        names = [self._name_of(leaf) for leaf in nest.leaves]
        for name in names:
            if name not in symbols and self.node(name).outputs:
                raise self._missing(name)
        results = iter(self._run(names, feeds or {}, None))
        return nest.rebuild([next(results) if name in symbols else None for name in names])

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Calls the graph of a function.

        The arguments have the nesting and the Python values that it was traced for, and go by
        position or keyword as they did then.
        """
        interface = self._checked_interface()
        feeds = _bind(self.name, interface, args, kwargs)
        outputs = self._run(interface.outputs, feeds, interface.node_count)
        return Nest(interface.results).map(lambda leaf: result_leaf(leaf, outputs))

    def optimized(self) -> tuple[Node, ...]:
        """Gives the nodes that a call of a function's graph runs, after the passes."""
        interface = self._checked_interface()
        body = Body(self._tracer.nodes[: interface.node_count], {}, interface.outputs)
        if passes.is_worth_optimizing(body, self._tracer.context.options):
            body = passes.fuse_all_reduces(passes.optimize(body))
        return tuple(body.nodes)

    def add_function(self, function: Graph) -> None:
        """Keeps the graph of a function in `functions`, to be exported with this one.

        The same function again is fine. Another body under the same name is INVALID_ARGUMENT.
        """
        if not isinstance(function, Graph) or not function._interface:
            raise InvalidArgumentError(
                f"add_function takes the graph of a function, as from f.graph(x), not {function!r}"
            )
        known = self._functions.setdefault(function.name, function)
        if known is not function and known._essence() != function._essence():
            raise InvalidArgumentError(
                f"{self.name} already has a function named {function.name!r}, with another body. "
                "Give one another name, with paradev.function(..., name=)."
            )

    def export(self) -> bytes:
        """Gives the graph and its functions as protobuf. Captured tensors become constants."""
        from paradev.graph import export  # Protobuf is slow to import.

        return export.dump([(g._tracer, g._interface) for g in (self, *self._functions.values())])

    @staticmethod
    def load(device: Device, source: bytes | str | os.PathLike[str]) -> Graph:
        """Reads a graph from what `export` gave, or from the path of a file that holds that.

        It checks every node. It unpickles nothing, and runs no text of the file as code.

        | The source is | Error |
        |---|---|
        | not an export | INVALID_ARGUMENT |
        | damaged, cut short or inconsistent | DATA_LOSS |
        | of a newer version | UNIMPLEMENTED |
        | over 1 GiB or 1,000,000 nodes | RESOURCE_EXHAUSTED, from `export` too |
        | missing, or uses an op that is not registered | NOT_FOUND |
        | right for another rank or number of ranks only | FAILED_PRECONDITION |
        """
        from paradev.graph import export

        graphs: list[Graph] = []
        for message in export.read(source):
            graphs.append(graph := Graph(device, message.name))
            graph._interface = export.decode_graph(graph._tracer, message)
            if graph is not graphs[0]:
                graphs[0].add_function(graph)
        return graphs[0]

    def _essence(self) -> bytes:
        from paradev.graph import export

        return export.essence(self._tracer, self._interface)

    def _missing(self, name: object) -> NotFoundError:
        close = difflib.get_close_matches(str(name), self._tracer.symbols, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        return NotFoundError(f"{self.name} has nothing named {name!r}.{hint}")

    def _checked_interface(self) -> Interface:
        if not self._interface:
            raise FailedPreconditionError(
                f"{self.name} is not the graph of a function. Use run(fetches, feeds)."
            )
        return self._interface

    def _name_of(self, value: object) -> str:
        if isinstance(value, Symbol) and value._tracer is self._tracer:
            return value._name
        if not isinstance(value, str):
            raise InvalidArgumentError(
                f"expected a tensor of {self.name} or its name, not {value!r:.80}"
            )
        return value

    def _run(
        self, fetches: Sequence[str], feeds: Mapping[str, object], count: int | None
    ) -> Tensors:
        """Runs what `_cut` keeps, or adds it to the trace that this thread is in."""
        tracer, outer = self._tracer, active.tracer
        if outer is tracer:
            raise FailedPreconditionError(f"{self.name} cannot run inside its own `with` block")
        fed = [self._fed(name, value) for name, value in feeds.items()]
        tensors = [*fed, *[tracer.tensors[place] for place in tracer.inputs.values()]]
        key = tuple(fetches), tuple(feeds), count
        if key not in self._runs:
            body = _cut(tracer, fetches, list(feeds), count)
            self._runs[key] = body, Compiled(tracer.context, self.name, [body])
        body, compiled = self._runs[key]
        if not outer:
            return compiled(tensors)
        values = {name: tensors[place] for name, place in body.inputs.items()}
        outer.uses_rank |= tracer.uses_rank
        outer.replay(body.nodes, values)
        return [values[name] for name in body.outputs]

    def _fed(self, name: str, value: object) -> ParallelTensor:
        context, dtype = self._tracer.context, self.tensor(self._name_of(name))._dtype
        if ir.is_number(dtype):
            raise InvalidArgumentError(f"{name!r} is a Python number, which cannot be fed")
        if not isinstance(value, ParallelTensor | np.ndarray | np.generic):
            found = context.copy_of(value)
            is_castable = dtype is not None and np.can_cast(found.dtype, dtype, "same_kind")
            value = context.copy_of(value, dtype) if is_castable else found
        tensor = context.place(Op(self.name, self.run, None), value)
        if dtype is not None and tensor.dtype != dtype:
            raise InvalidArgumentError(
                f"{self.name}: {name!r} is {dtype}, but was given {tensor.dtype}. Cast it first."
            )
        return tensor


def _bind(name: str, interface: Interface, args: object, kwargs: object) -> dict[str, object]:
    """Gives the feeds of a call."""
    traced, given = Nest(interface.arguments), Nest((args, kwargs))
    if traced.paths != given.paths:
        wanted, found = ([_shown(path) for path in nest.paths] for nest in (traced, given))
        raise InvalidArgumentError(
            f"{name} was traced for ({', '.join(wanted)}), and cannot take ({', '.join(found)})"
        )
    feeds = {}
    for path, old, new in zip(traced.paths, traced.leaves, given.leaves, strict=True):
        if type(old) is Operand:
            feeds[interface.inputs[old.index]] = new
        elif old is not new and (type(old) is not type(new) or identity(old) != identity(new)):
            raise InvalidArgumentError(
                f"{name} was traced with {_shown(path)} = {old!r:.80}, and cannot take {new!r:.80}"
            )
    return feeds


def _shown(path: tuple[object, ...]) -> str:
    return (str(path[1]) if path[0] else f"argument {path[1]}") + show_path(path[2:])


def _cut(tracer: Tracer, fetches: Sequence[str], feeds: Sequence[str], count: int | None) -> Body:
    """Gives the part of a graph that one run needs. It takes the feeds, then the captured tensors.

    With a `count`, all effects among that many nodes are kept too, as a call has them.
    """
    fed = {name: f"{name}:fed" for name in feeds}
    inputs = {name: place for place, name in enumerate([*fed.values(), *tracer.inputs])}
    nodes = [_placeholder(tracer, name, new) for name, new in fed.items()]
    nodes += [ir.with_sources(node, fed) for node in tracer.nodes[:count]]
    outputs = [fed.get(name, name) for name in fetches if name in tracer.symbols]
    available = _available(nodes, inputs)
    needed, kept = {*outputs, *(set(fetches) - tracer.symbols.keys())}, list[Node]()
    for node in reversed(nodes):
        # What comes later may rest on a shape that is checked here.
        is_check = isinstance(node._op, ir.Primitive) and not node.outputs
        if (
            not needed.isdisjoint(node.outputs or [node.name])
            or (count is not None and has_effects(node._op))
            or (is_check and (kept or count) and available.issuperset(sources(node)))
        ):
            if node._op is ir.placeholder and node.name not in inputs:
                raise InvalidArgumentError(
                    f"{tracer.name}: the placeholder {node.name!r} needs a feed"
                )
            needed.update(sources(node))
            kept.append(node)
    used = {name: place for name, place in inputs.items() if name in needed}
    return Body(kept[::-1], used, outputs)


def _placeholder(tracer: Tracer, name: str, new: str) -> Node:
    dtype, site = tracer.dtype_of(name), tracer.producers[name].site
    return Node(new, ir.placeholder, (), {"dtype": dtype}, (new,), (dtype,), site)


def _available(nodes: Sequence[Node], inputs: dict[str, int]) -> set[str]:
    """Gives the values that need no placeholder beyond those given."""
    available = set(inputs)
    for node in nodes:
        if node._op is not ir.placeholder and available.issuperset(sources(node)):
            available.update(node.outputs)
    return available
