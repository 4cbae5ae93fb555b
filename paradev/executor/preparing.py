"""From a call of an op to its task, with the tensors that the task promises."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paradev.core.dispatch import collective_dtypes, known_dtype
from paradev.core.tensor import ParallelTensor
from paradev.executor.invocation import Task
from paradev.ops import kernels
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.executor.context import Context


def compute_task(
    context: Context,
    op: Op,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    takes_number: bool,
    token: Any,
) -> tuple[Task, Any]:
    inputs, chosen = context.place_all(op, inputs), op
    if context.target.plugin or kernels.has_choice(op):
        dtypes = [known_dtype(x) for x in inputs]
        # The variant is cached in place of the op, which so stays off the eager fast path.
        if all(dtype is not None for dtype in dtypes):
            chosen = context.target.choices(op, dtypes, attrs)[0]
    task = Task(context, op, inputs, attrs, takes_number, token)
    outputs = task.promise(op.output_count, context.checked_dtypes(chosen, inputs, attrs))
    return task, outputs[0] if op.output_count == 1 else tuple(outputs) or None


def collective_task(
    context: Context,
    op: Op,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    takes_number: bool,
    token: Any,
) -> tuple[Task, Any]:
    """The result is None where its form is only known afterwards."""
    nests = context.placed_nests(op, inputs, attrs)
    placed = [nest.rebuild(nest.leaves) for nest in nests]
    task = Task(context, op, placed, attrs, takes_number, token)
    leaves = nests[0].leaves if nests else []
    is_kept = op.name not in ("reduce", "gather") or attrs.get("root", 0) == context.group.rank
    if not leaves or not is_kept or attrs.get("parts") or any(x is None for x in leaves):
        return task, None
    known = collective_dtypes(op, leaves, attrs)
    return task, nests[0].rebuild(task.promise(len(leaves), known))


def holds_only_tensors(x: Any) -> bool:
    with contextlib.suppress(InvalidArgumentError):
        leaves = Nest(x).leaves
        return bool(leaves) and all(isinstance(leaf, ParallelTensor) for leaf in leaves)
    return False
