"""The part of a graph that one run needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from paradev.graph import primitives
from paradev.graph.ir import Body, Node, Operand, has_effects, identity, sources
from paradev.graph.tracing.tracer import Tracer
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest, show_path


class Interface(NamedTuple):
    """What makes a graph a function. An `Operand` in a nest is a place in the list after it."""

    arguments: Any
    inputs: list[str]
    results: Any
    outputs: list[str]
    node_count: int
    """Later nodes were added after the trace, and are no part of a call."""


def bind(name: str, interface: Interface, args: Any, kwargs: Any) -> dict[str, Any]:
    """The feeds of a call."""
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


def _shown(path: tuple[Any, ...]) -> str:
    return (str(path[1]) if path[0] else f"argument {path[1]}") + show_path(path[2:])


def cut(tracer: Tracer, fetches: Sequence[str], feeds: Sequence[str], count: int | None) -> Body:
    """Its inputs are the feeds and then the captured tensors. With a `count`, the effects among
    that many nodes are kept too."""
    fed = {name: f"{name}:fed" for name in feeds}
    inputs = {name: place for place, name in enumerate([*fed.values(), *tracer.inputs])}
    nodes = [_placeholder(tracer, name, new) for name, new in fed.items()]
    for node in tracer.nodes[:count]:
        is_cut = not fed.keys().isdisjoint(sources(node))
        renamed = [fed.get(x, x) if isinstance(x, str) else x for x in node.inputs]
        nodes.append(node.replace(inputs=renamed) if is_cut else node)
    outputs = [fed.get(name, name) for name in fetches if name in tracer.symbols]
    available = _available(nodes, inputs)
    needed, kept = {*outputs, *(set(fetches) - tracer.symbols.keys())}, list[Node]()
    for node in reversed(nodes):
        # What comes later may rest on a shape that is checked here.
        is_check = isinstance(node._op, primitives.Primitive) and not node.outputs
        if (
            not needed.isdisjoint(node.outputs or [node.name])
            or (count is not None and has_effects(node._op))
            or (is_check and (kept or count) and available.issuperset(sources(node)))
        ):
            if node._op is primitives.placeholder and node.name not in inputs:
                raise InvalidArgumentError(
                    f"{tracer.name}: the placeholder {node.name!r} needs a feed"
                )
            needed.update(sources(node))
            kept.append(node)
    used = {name: place for name, place in inputs.items() if name in needed}
    return Body(kept[::-1], used, outputs)


def _placeholder(tracer: Tracer, name: str, new: str) -> Node:
    dtype = tracer.dtype_of(name)
    changes: dict[str, Any] = {"inputs": (), "attrs": {"dtype": dtype}, "dtypes": (dtype,)}
    changes |= {"name": new, "outputs": (new,), "_op": primitives.placeholder, "_operands": 0}
    return dataclasses.replace(tracer.producers[name], **changes)


def _available(nodes: Sequence[Node], inputs: dict[str, int]) -> set[str]:
    """The values that need no placeholder beyond those given."""
    available = set(inputs)
    for node in nodes:
        if node._op is not primitives.placeholder and available.issuperset(sources(node)):
            available.update(node.outputs)
    return available
