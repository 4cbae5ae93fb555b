"""Rewrites that make a graph cheaper and keep the bits of its results.

None of these drops, merges or reorders a node that has effects. Each rank optimises its own graph,
and a collective that is dead on one may be needed on another.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import numpy as np

from paradev.config.settings import DeviceOptions
from paradev.graph import primitives
from paradev.graph.ir import Body, Input, Node, has_effects, identity, sources, split_inputs
from paradev.ops import kernels
from paradev.status import AlreadyExistsError, InvalidArgumentError, StatusError

Producer = Callable[[Input], Node | None]
Rule = Callable[[Node, Producer], Node | str | None]
R = TypeVar("R", bound=Rule)

_DEFAULT_MIN_NODES = 4
_LARGEST_CONSTANT = 2**20
_MARKERS = ("copy", "stop_gradient", "custom_gradient")
_PRODUCTS = ("matmul", "dot", "einsum", "tensordot", "cofactor")
_VIEWS = {"transpose", "swapaxes", "moveaxis", "reshape", "ravel", "squeeze", "expand_dims"}
_VIEWS |= {"getitem", "section", "broadcast_to", "conform", "reshape_like", "sum_like", "part_like"}
_VIEWS |= {"broadcast_like"}

_user_rules: dict[str, Rule] = {}


def register_pass(name: str) -> Callable[[R], R]:
    """Has the decorated `rule(node, producer)` rewrite the graphs that are optimised from now on.

    It is shown each built-in compute op in order, and `producer(input)` is the node that makes an
    input, or None for a Python scalar. It gives None to keep the node, `node.replace(...)`, or the
    name of an earlier value that is to stand for the node's output.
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
    body = rewrite(rewrite(drop_dead_nodes(body), skip_marker), fold_constant)
    body = merge_common_subexpressions(body)
    for name, rule in list(_user_rules.items()):
        body = merge_common_subexpressions(rewrite(body, _checked(name, rule)))
    return drop_dead_nodes(body)


def rewrite(body: Body, rule: Rule) -> Body:
    nodes: list[Node] = []
    producers: dict[Any, Node] = {}
    renamed: dict[Any, Any] = {}

    def current(x: Input) -> Any:
        return renamed.get(x, x) if isinstance(x, str) else x

    for node in body.nodes:
        if any(x in renamed for x in sources(node)):
            node = node.replace(inputs=[current(x) for x in node.inputs])
        is_free = len(node.outputs) == 1 and node._op is not primitives.placeholder
        found = rule(node, producers.get) if is_free and not has_effects(node._op) else None
        if isinstance(found, str):
            renamed[node.outputs[0]] = found
        else:
            nodes.append(found or node)
            producers.update(dict.fromkeys(node.outputs, nodes[-1]))
    return Body(nodes, body.inputs, [current(name) for name in body.outputs])


def drop_dead_nodes(body: Body) -> Body:
    needed, kept = set(body.outputs), []
    for node in reversed(body.nodes):
        if has_effects(node._op) or not node.outputs or needed.intersection(node.outputs):
            needed.update(sources(node))
            kept.append(node)
    return Body(kept[::-1], body.inputs, body.outputs)


def skip_marker(node: Node, producer: Producer) -> str | None:
    """These ops speak only to tapes, and hand on their first input."""
    source = producer(node.inputs[0]) if node.op in _MARKERS else None
    if source and not any(map(primitives.is_weak, source.dtypes)):
        return sources(node)[0]
    return None


def fold_constant(node: Node, producer: Producer) -> Node | None:
    if isinstance(node._op, primitives.Primitive) or node._op.takes_context:
        return None
    if kernels.has_choice(node._op):
        return None
    values: list[Any] = []
    for x in node.inputs:
        source = producer(x)
        if source and source._op is not primitives.constant:
            return None
        values.append(source.attrs["value"] if source else x)
    inputs, attrs = split_inputs(node, values)
    try:
        with np.errstate(all="raise"):
            value = np.asarray(node._op.kernel(*inputs, **attrs))
    except Exception:  # The error or warning belongs to each run.
        return None
    # The order of a later sum follows strides, and only these survive the way to a worker.
    if value.nbytes > _LARGEST_CONSTANT or not value.flags.forc:
        return None
    changes: dict[str, Any] = {"inputs": (), "attrs": {"value": value}, "_operands": 0}
    return dataclasses.replace(node, _op=primitives.constant, **changes)


def merge_common_subexpressions(body: Body) -> Body:
    """BLAS has another routine, with other bits, for a matrix times its own transpose. So the two
    factors of a product are never made to share memory."""
    merged = _merged(body, ())
    before, after = _owners(body), _owners(merged)
    products = {node.name: node for node in merged.nodes if node.op in _PRODUCTS}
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
    """For each value, the one whose memory it may be a view of."""
    owners: dict[str, str] = {}
    for node in body.nodes:
        viewed = sources(node)[:1] if node.op in _VIEWS else []
        owners.update({name: owners[viewed[0]] if viewed else name for name in node.outputs})
    return owners


def _checked(name: str, rule: Rule) -> Rule:
    def checked(node: Node, producer: Producer) -> Node | str | None:
        if isinstance(node._op, primitives.Primitive) or node._operands:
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


def _dtypes_of(found: object, node: Node, producer: Producer) -> tuple[Any, ...]:
    def dtype_of(x: Input) -> Any:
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
    return primitives.output_dtypes(found._op, [dtype_of(x) for x in found.inputs], found.attrs)
