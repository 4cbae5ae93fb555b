"""Makes a node of a numpy call that has no op, by trying the call on made-up values.

A node must know its outputs, and the trials only suggest them. So each run is held to what they
showed, and a wrong guess is an error and never a wrong number.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paradev.graph.ir import Shape, ValueType, is_number
from paradev.ops.numpy_calls import NumpyCall, NumpyOp, Result
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType

Sample = tuple[ValueType, Shape | None, float | complex | None]
"""What is known of an input: its dtype, its shape, and its value if it is a Python number."""

_OUTSIDE = "Make this call outside the traced function, or in an op (see paradev.register_op)."


@dataclass(frozen=True)
class Planned:
    """The kernel of such a node."""

    call: NumpyCall
    form: Result
    """The result, with None for each array."""
    dtypes: list[DType] | None
    """It is None if only running can tell."""

    def __call__(self, *values: Array) -> object:
        result = self.call(*values)
        arrays, found = result.arrays, [array.dtype for array in result.arrays]
        if _outline(result) != _outline(self.form) or self.dtypes not in (None, found):
            raise InvalidArgumentError(
                f"{self.call.name} gave {_shown(result, found)}, but the graph was made for "
                f"{_shown(self.form, self.dtypes)}. {_OUTSIDE}"
            )
        return arrays[0] if len(arrays) == 1 else arrays

    def output_dtypes(self, *inputs: object) -> Any:
        return self.dtypes

    def op(self) -> NumpyOp:
        rule = None if self.dtypes is None else self.output_dtypes
        return NumpyOp(self.call.name, self, rule, len(self.form.places), is_builtin=False)


def plan(call: NumpyCall, samples: Sequence[Sample]) -> Planned:
    if any(callable(x) and not isinstance(x, type) for x in call.arguments.leaves):
        raise InvalidArgumentError(f"{call.name}: a graph cannot hold a function. {_OUTSIDE}")
    first, *others = results = trials(call, samples)
    if first.hides_values or any(_outline(other) != _outline(first) for other in others):
        raise InvalidArgumentError(
            f"{call.name} gives structured arrays, or Python values or a number of arrays that "
            f"only running can tell, and a graph cannot hold those. {_OUTSIDE}"
        )
    found = [[array.dtype for array in result.arrays] for result in results]
    is_known = found.count(found[0]) == len(found) and all(s[0] is not None for s in samples)
    return Planned(
        call, first.with_arrays([None] * len(first.places)), found[0] if is_known else None
    )


def trials(call: NumpyCall, samples: Sequence[Sample]) -> list[Result]:
    """Gives the results on those of three kinds of value that the call takes, at least one."""
    results, errors = [], []
    for fill in _units, _alternating, _mixed:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results.append(call(*[_made_up(fill, *sample) for sample in samples]))
        except Exception as error:
            errors.append(error)
    if not results:
        raise InvalidArgumentError(f"{errors[0]}\nA trace tries the call on made-up values.")
    return results


def _made_up(
    fill: Callable[[Shape], Array], dtype: ValueType, shape: Shape | None, number: complex | None
) -> Any:
    if is_number(dtype):
        return dtype(1) if number is None else number
    values, dtype = fill((2, 2) if shape is None else shape), np.dtype(dtype)
    return np.asarray(abs(values) if dtype.kind == "u" else values).astype(dtype)


def _units(shape: Shape) -> Array:
    """Identity matrices suit all of linear algebra."""
    return (
        np.ones(shape) if len(shape) < 2 else np.broadcast_to(np.eye(shape[-2], shape[-1]), shape)
    )


def _alternating(shape: Shape) -> Array:
    """Zeros and ones. With zeros alone, LAPACK would meet NaN, and print a complaint."""
    return np.arange(math.prod(shape)).reshape(shape) % 2


def _mixed(shape: Shape) -> Array:
    """Distinct numbers, negative below the diagonal, so that roots and eigenvalues turn complex."""
    sizes = 3 + 3 * (np.arange(math.prod(shape)).reshape(shape) * 0.618 % 1)
    if len(shape) < 2:
        return np.where(_alternating(shape), sizes, -sizes)
    return np.where(np.tri(shape[-2], shape[-1], -1), -sizes, sizes)


def _outline(result: Result) -> object:
    return result.nest.keys, result.places, repr(result.others)


def _shown(result: Result, dtypes: Sequence[DType] | None) -> str:
    names = ["array"] * len(result.places) if dtypes is None else list(map(str, dtypes))
    return repr(result.with_arrays(names).value())
