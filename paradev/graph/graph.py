"""A graph that can be read, built on, run in part, and exported."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from paradev.core.dispatch import Dispatcher
from paradev.core.interpreters import active
from paradev.core.tensor import ParallelTensor
from paradev.graph import fusion, passes, primitives, slicing
from paradev.graph.compiled import Compiled
from paradev.graph.ir import Body, Node, Operand, plain
from paradev.graph.replay import replay
from paradev.graph.slicing import Interface
from paradev.graph.symbols import Symbol
from paradev.graph.traces import Recording, result_leaf
from paradev.graph.tracing.recording import Arguments
from paradev.graph.tracing.tracer import Tracer
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.parallel_device import ParallelDevice


def context_of(device: Any) -> Dispatcher:
    context = getattr(device, "_context", None) if hasattr(device, "all_reduce") else None
    if not isinstance(context, Dispatcher):
        raise InvalidArgumentError(f"expected a ParallelDevice, not {device!r:.80}")
    return context


class Graph:
    """Nodes on a device. Inside `with graph:`, this thread's ops add nodes and do not run."""

    def __init__(self, device: ParallelDevice, name: str = "graph") -> None:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a graph's name must be a string, not {name!r}")
        self._tracer = Tracer(context_of(device), name, [])
        self._interface: Interface | None = None
        self._functions: dict[str, Graph] = {}
        self._runs: dict[Any, tuple[Body, Compiled]] = {}
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    @classmethod
    def _of_call(cls, tracer: Tracer, arguments: Arguments, recording: Recording) -> Self:
        graph = cls(tracer.context.device)
        graph._tracer, leaves = tracer, list(arguments.leaves)
        for place, index in enumerate(arguments.places):
            leaves[index] = Operand(place)
        names = list(tracer.inputs)[: len(arguments.places)]
        tracer.examples = {name: tracer.inputs.pop(name) for name in names}
        graph._interface = Interface(
            plain(arguments.spec.unflatten(leaves)),
            names,
            plain(recording.spec.unflatten(recording.leaves)),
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
        return self._tracer.name

    @property
    def nodes(self) -> tuple[Node, ...]:
        """In the order in which they were made."""
        return tuple(self._tracer.nodes)

    @property
    def functions(self) -> Mapping[str, Graph]:
        return types.MappingProxyType(self._functions)

    def node(self, name: str) -> Node:
        if name not in self._tracer.named:
            raise self._tracer.missing(name)
        return self._tracer.named[name]

    def tensor(self, name: str) -> ParallelTensor:
        """A node's output, to build on, feed or fetch."""
        if name not in self._tracer.symbols:
            raise self._tracer.missing(name)
        return self._tracer.symbols[name]

    def placeholder(
        self, dtype: Any, shape: Sequence[int | None] | None = None, *, name: str | None = None
    ) -> ParallelTensor:
        """A tensor that each run feeds. None stands for any length, or for any shape."""
        try:
            attrs = {"dtype": np.dtype(dtype), "shape": None if shape is None else tuple(shape)}
        except TypeError as error:
            raise InvalidArgumentError(f"placeholder: {error}") from None
        if attrs["shape"] and not all(
            n is None or (type(n) is int and n >= 0) for n in shape or ()
        ):
            raise InvalidArgumentError(f"a shape is made of lengths and None, not {shape!r}")
        if name is not None:
            self._tracer.check_free(name)
        with self:
            symbol: Symbol = self._tracer.add(primitives.placeholder, (), attrs, name)[0]
            if shape is not None:
                self._tracer.add(primitives.check_shape, [symbol], {"shape": attrs["shape"]})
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

    def run(self, fetches: Any, feeds: Mapping[str, Any] | None = None) -> Any:
        """Runs just what `fetches` need, as one op, and gives tensors in their place.

        `fetches` is a tensor of this graph, a name, or a nest of those. `feeds` gives values by
        name to placeholders, or to any other node. Collective, if it reaches a collective.
        """
        if not isinstance(feeds, Mapping | None):
            raise InvalidArgumentError(f"feeds must be a dict of names and values: {feeds!r:.80}")
        nest, symbols = Nest(fetches), self._tracer.symbols
        names = [self._name_of(leaf) for leaf in nest.leaves]
        for name in names:
            if name not in symbols and self.node(name).outputs:
                raise self._tracer.missing(name)
        results = iter(self._run(names, feeds or {}, None))
        return nest.rebuild([next(results) if name in symbols else None for name in names])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For the graph of a function: calls it, with arguments like those it was traced for."""
        interface = self._checked_interface()
        feeds = slicing.bind(self.name, interface, args, kwargs)
        outputs = self._run(interface.outputs, feeds, interface.node_count)
        return Nest(interface.results).map(lambda leaf: result_leaf(leaf, outputs))

    def optimized(self) -> tuple[Node, ...]:
        """For the graph of a function: the nodes that a call runs, after the passes."""
        interface = self._checked_interface()
        body = Body(self._tracer.nodes[: interface.node_count], {}, interface.outputs)
        if passes.is_worth_optimizing(body, self._tracer.context.options):
            body = fusion.fuse_all_reduces(passes.optimize(body))
        return tuple(body.nodes)

    def add_function(self, function: Graph) -> None:
        """Keeps the graph of a function in `functions`, to be exported with this one."""
        from paradev.graph import export

        if not isinstance(function, Graph) or not function._interface:
            raise InvalidArgumentError(
                f"add_function takes the graph of a function, as from f.graph(x), not {function!r}"
            )
        known = self._functions.setdefault(function.name, function)
        if known is not function and export.essence(known) != export.essence(function):
            raise InvalidArgumentError(
                f"{self.name} already has a function named {function.name!r}, with another body. "
                "Give one another name, with paradev.function(..., name=)."
            )

    def export(self) -> bytes:
        """The graph and its functions as protobuf. Captured tensors become constants."""
        from paradev.graph import export

        return export.dump(self)

    @staticmethod
    def load(device: ParallelDevice, source: bytes | str | os.PathLike[str]) -> Graph:
        """From what `export` gave, or from the path of a file that holds it."""
        from paradev.graph import export

        return export.load(device, source)

    def _checked_interface(self) -> Interface:
        if not self._interface:
            raise FailedPreconditionError(
                f"{self.name} is not the graph of a function. Use run(fetches, feeds)."
            )
        return self._interface

    def _name_of(self, value: Any) -> str:
        if isinstance(value, Symbol) and value._tracer is self._tracer:
            return value._name
        if not isinstance(value, str):
            raise InvalidArgumentError(
                f"expected a tensor of {self.name} or its name, not {value!r:.80}"
            )
        return value

    def _run(self, fetches: Sequence[str], feeds: Mapping[str, Any], count: int | None) -> Any:
        """With a `count`, all effects among that many nodes happen, as in a call."""
        tracer, outer = self._tracer, active.tracer
        if outer is tracer:
            raise FailedPreconditionError(f"{self.name} cannot run inside its own `with` block")
        fed = [self._fed(name, value) for name, value in feeds.items()]
        tensors = [*fed, *[tracer.tensors[place] for place in tracer.inputs.values()]]
        key = tuple(fetches), tuple(feeds), count
        if key not in self._runs:
            body = slicing.cut(tracer, fetches, list(feeds), count)
            self._runs[key] = body, Compiled(tracer.context, self.name, [body])
        body, compiled = self._runs[key]
        if not outer:
            return compiled(tensors)
        values = {name: tensors[place] for name, place in body.inputs.items()}
        outer.uses_rank |= tracer.uses_rank
        replay(outer, body.nodes, values)
        return [values[name] for name in body.outputs]

    def _fed(self, name: Any, value: Any) -> ParallelTensor:
        context, dtype = self._tracer.context, self.tensor(self._name_of(name))._dtype
        if primitives.is_weak(dtype):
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
