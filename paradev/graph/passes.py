"""Rewrites that make a graph cheaper and keep the bits of its results.

`optimize` never drops, merges or reorders a node that has effects: each rank optimises its own
graph, and a collective that is dead on one may be needed on another. Only `fuse_all_reduces`
touches collectives, and its caller sees to it that all ranks fuse alike.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

import numpy as np

from paradev.config.settings import DeviceOptions
from paradev.graph import ir
from paradev.graph.ir import Body, Input, Node, Operand, ValueType, has_effects, identity, sources
from paradev.ops import kernels
from paradev.ops.registry import Trait
from paradev.status import AlreadyExistsError, InvalidArgumentError, StatusError

Producer = Callable[[Input], Node | None]
Rule = Callable[[Node, Producer], Node | str | None]
R = TypeVar("R", bound=Rule)

_DEFAULT_MIN_NODES = 4
_LARGEST_CONSTANT = 2**20

_user_rules: dict[str, Rule] = {}


def register_pass(name: str) -> Callable[[R], R]:
    """Has the decorated `rule(node, producer)` rewrite each graph that is optimised afterwards.

    The rule is shown each built-in compute op in order, after the built-in passes. An input is a
    value's name or a Python scalar, and `producer(input)` gives the node that makes it, or None
    for a scalar. The rule returns None to keep the node, `node.replace(...)`, or the name of an
    earlier value that is to stand for the node's output. The dtype must stay the same.

    ```python
    @paradev.register_pass("exp_of_log")
    def exp_of_log(node, producer):
        source = producer(node.inputs[0]) if node.op == "exp" else None
        if source and source.op == "log":
            return source.inputs[0]


    graph = paradev.function(lambda x: np.exp(np.log(x)) + 1).graph(device.tensor(2.0))
    assert [node.op for node in graph.optimized()] == ["placeholder", "add"]
    ```
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f'a pass needs a name, as in @register_pass("x"), not {name!r}')

    def register(rule: R) -> R:
        if not callable(rule):
            raise InvalidArgumentError(f"the pass {name!r} must be a function, not {rule!r}")
        if name in _user_rules:
            raise AlreadyExistsError(f"there is already a pass named {name!r}")
        _user_rules[name] = rule
        return rule

    return register


def is_worth_optimizing(body: Body, options: DeviceOptions) -> bool:
    least = options.min_graph_nodes or _DEFAULT_MIN_NODES
    return options.optimizes_graphs and len(body.nodes) >= least


def optimize(body: Body) -> Body:
    body = rewrite(rewrite(drop_dead_nodes(body), skip_identity), fold_constant)
    body = merge_common_subexpressions(body)
    for name, rule in list(_user_rules.items()):
        body = merge_common_subexpressions(rewrite(body, _checked(name, rule)))
    return drop_dead_nodes(body)


def rewrite(body: Body, rule: Rule) -> Body:
    """Shows the rule each node that has one output and no effects, and takes what it gives."""
    nodes: list[Node] = []
    producers: dict[Input, Node] = {}
    renamed: dict[str, str] = {}
    for node in body.nodes:
        node = ir.with_sources(node, renamed)
        is_free = len(node.outputs) == 1 and node._op is not ir.placeholder
        found = rule(node, producers.get) if is_free and not has_effects(node._op) else None
        if isinstance(found, str):
            renamed[node.outputs[0]] = found
        else:
            nodes.append(found or node)
            producers.update(dict.fromkeys(node.outputs, nodes[-1]))
    return Body(nodes, body.inputs, [renamed.get(name, name) for name in body.outputs])


def drop_dead_nodes(body: Body) -> Body:
    needed, kept = set(body.outputs), []
    for node in reversed(body.nodes):
        if has_effects(node._op) or not node.outputs or needed.intersection(node.outputs):
            needed.update(sources(node))
            kept.append(node)
    return Body(kept[::-1], body.inputs, body.outputs)


def skip_identity(node: Node, producer: Producer) -> str | None:
    """Skips an op that speaks only to tapes, and hands on its first input."""
    source = producer(node.inputs[0]) if Trait.IDENTITY in node._op.traits else None
    if source and not any(map(ir.is_number, source.dtypes)):
        return sources(node)[0]
    return None


def fold_constant(node: Node, producer: Producer) -> Node | None:
    if isinstance(node._op, ir.Primitive) or node._op.takes_context or kernels.has_choice(node._op):
        return None
    values = []
    for x in node.inputs:
        source = producer(x)
        if source and source._op is not ir.constant:
            return None
        values.append(source.attrs["value"] if source else x)
    inputs, attrs = ir.split_inputs(node, values)
    try:
        with np.errstate(all="raise"):
            value = np.asarray(node._op.kernel(*inputs, **attrs))
    except Exception:  # The error or warning belongs to each run.
        return None
    # The order of a later sum follows strides, and only these survive the way to a worker.
    if value.nbytes > _LARGEST_CONSTANT or not value.flags.forc:
        return None
    return Node(node.name, ir.constant, (), {"value": value}, node.outputs, node.dtypes, node.site)


def merge_common_subexpressions(body: Body) -> Body:
    """Merges equal nodes, unless that makes the two factors of a product share memory.

    BLAS has another routine, with other bits, for a matrix times its own transpose.
    """
    merged = _merged(body, ())
    before, after = _owners(body), _owners(merged)
    products = {node.name: node for node in merged.nodes if Trait.PRODUCT in node._op.traits}
    pinned: set[str] = set()
    for node in body.nodes:
        if node.name in products:
            owners = {before[x] for x in sources(node)}
            if len({after[x] for x in sources(products[node.name])}) < len(owners):
                pinned |= owners
    return _merged(body, pinned) if pinned else merged


def _merged(body: Body, pinned: Collection[str]) -> Body:
    seen: dict[Hashable, str] = {}

    def reuse(node: Node, _: Producer) -> str | None:
        first = name = node.outputs[0]
        if name not in pinned:
            with contextlib.suppress(TypeError):  # an attr that cannot be compared
                key = node._op, identity(node.inputs), identity(dict(node.attrs))
                first = seen.setdefault(key, name)
        return None if first == name else first

    return rewrite(body, reuse)


def _owners(body: Body) -> dict[str, str]:
    """Gives, for each value, the one whose memory it may be a view of."""
    owners: dict[str, str] = {}
    for node in body.nodes:
        viewed = sources(node)[:1] if Trait.VIEW in node._op.traits else []
        owners.update({name: owners[viewed[0]] if viewed else name for name in node.outputs})
    return owners


def _checked(name: str, rule: Rule) -> Rule:
    """Wraps a user's rule, so that a bad result is an error that names the pass."""

    def checked(node: Node, producer: Producer) -> Node | str | None:
        if isinstance(node._op, ir.Primitive) or node._operands:
            return None
        found = rule(node, producer)
        try:
            if found is not None and (dtypes := _dtypes_of(found, node, producer)) != node.dtypes:
                raise InvalidArgumentError(f"it gives {dtypes[0]}, not {node.dtypes[0]}")
        except StatusError as error:
            raise InvalidArgumentError(
                f"the pass {name!r} cannot put {found!r} in place of `{node!r}`: {error.message}"
            ) from None
        return found

    return checked


def _dtypes_of(found: object, node: Node, producer: Producer) -> tuple[ValueType, ...]:
    def dtype_of(x: Input) -> ValueType:
        if type(x) in (int, float, complex):
            return type(x)
        if not isinstance(x, str) or not (source := producer(x)):
            raise InvalidArgumentError(f"{x!r} is no earlier value, and no Python scalar")
        return source.dtypes[source.outputs.index(x)]

    if isinstance(found, str):
        return (dtype_of(found),)
    if not isinstance(found, Node) or found.outputs != node.outputs:
        raise InvalidArgumentError("a rule gives None, a value's name or node.replace(...)")
    if found._op.is_collective or found._op.output_count != 1:
        raise InvalidArgumentError("a pass can add only compute ops that have one output")
    return ir.compute_dtypes(found._op, [dtype_of(x) for x in found.inputs], found.attrs)


# Fusing all-reduces


def may_fuse(body: Body) -> bool:
    """Says whether like all-reduces follow each other.

    It looks only at what all ranks have in common, so all enter the exchange that follows, or none.
    """
    kinds = [_fusable_op(node) for node in body.nodes if node._op.is_collective]
    return any(a is not None and a == b for a, b in itertools.pairwise(kinds))


def fusion_plan(body: Body) -> list[int]:
    """Gives how many leaves each collective carries, which shows what has been joined."""
    return [len(node.inputs) for node in body.nodes if node._op.is_collective]


def fuse_all_reduces(body: Body) -> Body:
    """Joins all-reduces that follow each other, and are independent, into one call."""
    nodes: list[Node] = []
    group: list[Node] = []
    deferred: list[Node] = []  # They need the group's results, so they move behind it.
    awaited: set[str] = set()

    def close_group() -> None:
        nodes.extend([_joined(group)] if len(group) > 1 else group)
        nodes.extend(deferred)
        for collection in group, deferred, awaited:
            collection.clear()

    for node in body.nodes:
        must_wait = not awaited.isdisjoint(sources(node))
        if has_effects(node._op):
            if must_wait or not (group and _are_alike(group[0], node)):
                close_group()
            must_wait = _fusable_op(node) is not None
            (group if must_wait else nodes).append(node)
        else:
            (deferred if must_wait else nodes).append(node)
        if must_wait:
            awaited.update(node.outputs)
    close_group()
    return Body(nodes, body.inputs, body.outputs)


def _fusable_op(node: Node) -> object:
    """Gives the reduction of an all-reduce that can be fused, and None for any other node."""
    is_plain = node.op == "all_reduce" and node.attrs.get("weight") is None
    return node.attrs.get("op", "sum") if is_plain and node.inputs else None


def _are_alike(first: Node, second: Node) -> bool:
    return _fusable_op(first) == _fusable_op(second) and (
        first.attrs.get("timeout") == second.attrs.get("timeout")
    )


def _joined(group: Sequence[Node]) -> Node:
    nest, inputs = {}, list[Input]()
    for index, node in enumerate(group):
        # Keys sort in the order of the outputs, and ranks that disagree on a name are still told.
        key = f"{index:0{len(str(len(group)))}} {node.attrs.get('name') or 'all_reduce'}"
        moved = [Operand(len(inputs) + place) for place in range(len(node.inputs))]
        nest[key] = ir.fill(node.attrs["nest"], moved)
        inputs += node.inputs
    return dataclasses.replace(
        group[0],
        name="+".join(node.name for node in group),
        inputs=tuple(inputs),
        attrs={**group[0].attrs, "name": "fused", "nest": nest},
        outputs=tuple(name for node in group for name in node.outputs),
        dtypes=tuple(dtype for node in group for dtype in node.dtypes),
        site=", ".join(dict.fromkeys(node.site for node in group)),
    )
