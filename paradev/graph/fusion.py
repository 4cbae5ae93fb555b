"""Joins all-reduces that follow each other and do not depend on each other into one call.

Ranks issue the same collectives, but the ops between them may differ, and so may what can be
joined. So ranks compare their plans in each run, and unless all are the same nothing is joined.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from paradev.graph.ir import Body, Input, Node, Operand, fill, has_effects, sources


def has_candidates(body: Body) -> bool:
    """Looks only at what all ranks have in common, so all give the same answer."""
    kinds = [_kind(node) for node in body.nodes if node._op.is_collective]
    return any(a is not None and a == b for a, b in itertools.pairwise(kinds))


def plan(body: Body) -> list[int]:
    """How many leaves each collective carries, which shows what has been joined."""
    return [len(node.inputs) for node in body.nodes if node._op.is_collective]


def fuse_all_reduces(body: Body) -> Body:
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
            must_wait = _kind(node) is not None
            (group if must_wait else nodes).append(node)
        else:
            (deferred if must_wait else nodes).append(node)
        if must_wait:
            awaited.update(node.outputs)
    close_group()
    return Body(nodes, body.inputs, body.outputs)


def _kind(node: Node) -> Any:
    is_plain = node.op == "all_reduce" and node.attrs.get("weight") is None
    return node.attrs.get("op", "sum") if is_plain and node.inputs else None


def _are_alike(first: Node, second: Node) -> bool:
    return _kind(first) == _kind(second) and (
        first.attrs.get("timeout") == second.attrs.get("timeout")
    )


def _joined(group: Sequence[Node]) -> Node:
    nest, inputs = {}, list[Input]()
    for index, node in enumerate(group):
        # Keys sort in the order of the outputs, and ranks that disagree on a name are still told.
        key = f"{index:0{len(str(len(group)))}} {node.attrs.get('name') or 'all_reduce'}"
        moved = [Operand(len(inputs) + place) for place in range(len(node.inputs))]
        nest[key] = fill(node.attrs["nest"], moved)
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
