"""From the nests that a collective or a packing op takes and gives to the leaves that rules see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.autodiff.stand_ins import as_tensor
from paradev.core.dispatch import Use, known_dtype
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.ops.builtin.collective import AppliedToNest, joined
from paradev.ops.derivatives import is_real
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest

Items = list[list[Any]]


def can_vary(x: Any) -> bool:
    """Complex tensors are followed too, though only so that they can be refused."""
    if not isinstance(x, ParallelTensor):
        return False
    dtype = known_dtype(x)
    return dtype is None or _is_inexact(dtype)


def _is_inexact(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "fc" or is_real(dtype))


def leaves_of(value: Any) -> list[Any]:
    try:
        return Nest(value).leaves
    except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
        return []


def with_stand_ins(value: Any) -> Any:
    def replaced(x: Any) -> Any:
        return as_tensor(x) if isinstance(x, np.ndarray) and _is_inexact(x.dtype) else x

    return Nest(value).map(replaced)


def flattened(use: Use, result: Any) -> AppliedToNest | None:
    """None if nothing in the call can vary."""
    op, value = use.op, use.inputs[0]
    if op is packing.UNPACK:
        inputs, outputs = _varying([value]), _varying(result)
    elif op.is_collective:
        inputs, outputs = _collected(op.name, value, result, use.attrs)
    else:
        inputs, outputs = _conveyed(value if op is packing.PACK else [value], result)
    if not (any(inputs) or any(outputs)):
        return None
    counts = list(map(len, inputs)), list(map(len, outputs))
    is_rooted = op.name in ("reduce", "gather")
    return AppliedToNest(
        use.context, joined(inputs), joined(outputs), use.attrs, *counts, is_rooted
    )


def _varying(items: Any) -> Items:
    found = items if isinstance(items, list | tuple) else ()
    return [[x for x in leaves_of(item) if can_vary(x)] for item in found]


def _collected(kind: str, value: Any, result: Any, attrs: dict[str, Any]) -> tuple[Items, Items]:
    if attrs.get("op") in ("any", "all"):
        return [], []
    if attrs.get("op") == "mean" and result is not None:  # That of integers is a constant float.
        pairs = zip(leaves_of(value), leaves_of(result), strict=True)
        return _varying([value]), [[y for x, y in pairs if can_vary(x)]]
    takes_parts = attrs.get("parts") and kind in ("scatter", "all_to_all")
    gives_parts = attrs.get("parts") and kind != "scatter"
    return _varying(value if takes_parts else [value]), _varying(
        result if gives_parts else [result]
    )


def _conveyed(values: Sequence[Any], result: Any) -> tuple[Items, Items]:
    """The outputs that can vary, and the leaves of each value that stand in the same places."""
    nest = Nest(result)
    outputs = {p: y for p, y in zip(nest.paths, nest.leaves, strict=True) if can_vary(y)}
    inputs = []
    for value in map(packing.Values, values):
        found = dict(zip(value.paths, value.leaves, strict=True))
        is_whole = all(found.get(path) is not None for path in outputs)
        inputs.append([found[path] for path in outputs] if is_whole else [])
    return inputs, [list(outputs.values())]
