"""What a reduction's `op` may be, and what it makes of a dtype."""

from __future__ import annotations

import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import DType, is_ml_dtype

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
}

# The functions that reduce one collection, by name, each with the op that does its job here.
_OF_PYTHON = {"sum": "sum", "any": "any", "all": "all", "fsum": "sum", "prod": "prod"}
_OF_TORCH = {**_OF_PYTHON, "mean": "mean", "amin": "min", "amax": "max"}
_OF_NUMPY = {
    **_OF_TORCH,
    "min": "min",
    "max": "max",
    "average": "mean",
    **{f"nan{op}": op for op in ("sum", "mean", "prod", "min", "max")},
    **dict.fromkeys(("std", "var", "median", "ptp", "argmin", "argmax", "count_nonzero"), ""),
    **dict.fromkeys(("nanstd", "nanvar", "nanmedian", "nanargmin", "nanargmax"), ""),
    **dict.fromkeys(("cumsum", "cumprod", "reduce", "accumulate"), ""),
}
_MISREADING = {"builtins": _OF_PYTHON, "math": _OF_PYTHON, "torch": _OF_TORCH, "numpy": _OF_NUMPY}


def result_dtype(dtype: DType, op: object) -> DType:
    if not isinstance(op, str) or op not in UFUNCS:
        known = ", ".join(UFUNCS)
        raise InvalidArgumentError(
            f"op must be one of {known}, or a function of two values, not {op!r}"
        )
    if dtype.kind not in "biufc" and not is_ml_dtype(dtype):
        raise InvalidArgumentError(f"cannot reduce values of dtype {dtype}")
    is_whole = dtype.kind in "biu" or (is_ml_dtype(dtype) and "int" in dtype.name)
    if op.startswith("bitwise") and not is_whole:
        raise InvalidArgumentError(f'op="{op}" takes integers and booleans, not {dtype.name}')
    if op in ("any", "all"):
        return np.dtype(bool)
    if op == "mean" and is_whole:
        return np.dtype(np.float64)
    if dtype.kind == "b" and op in ("sum", "prod"):
        return np.dtype(np.int64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def identity_of(op: object) -> int | None:
    """The fold of no values, as numpy has it. A mean, an extreme and a function have none."""
    has_ufunc = isinstance(op, str) and op in UFUNCS and op != "mean"
    return UFUNCS[str(op)].identity if has_ufunc else None


def name_of(op: object) -> str:
    """What ranks compare, and errors show. A function's holds no address."""
    if callable(op):
        return f"function {getattr(op, '__name__', type(op).__name__)}"
    return op if isinstance(op, str) else repr(op)


def check_function(function: object) -> None:
    """Refuses one that would take the second rank's value for an axis or a start."""
    name = getattr(function, "__name__", None)
    if name not in _OF_NUMPY:
        return
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    module = getattr(function, "__module__", None) or owner.__module__
    op = _MISREADING.get(module.partition(".")[0], {}).get(name)
    if op is not None:
        advice = f'Pass op="{op}"' if op else 'Pass a string such as op="sum", or a ufunc'
        raise InvalidArgumentError(
            f"op={name} reduces one collection, and would misread a second rank's value. {advice}."
        )
