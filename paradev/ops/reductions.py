"""Reductions along the axes of one component."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paradev.ops.registry import Kernel, builtin

Reduction = Callable[..., Any]


def _plain(function: Reduction) -> Kernel:
    def kernel(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
        return function(x, axis, keepdims=keepdims)

    return kernel


def _with_dtype(function: Reduction) -> Kernel:
    def kernel(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return function(x, axis, dtype, keepdims=keepdims)

    return kernel


def _with_ddof(function: Reduction) -> Kernel:
    def kernel(
        x: Any, /, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        return function(x, axis, dtype, ddof=ddof, keepdims=keepdims)

    return kernel


def _add(function: Reduction, kernel: Kernel) -> None:
    def dtype_rule(source: Any, dtype: Any = None, **attrs: Any) -> Any:
        if dtype is not None and np.dtype(dtype).hasobject:
            return dtype
        chosen = {} if dtype is None else {"dtype": dtype}
        return function(np.zeros(1, source), **chosen).dtype

    kernel.__name__ = function.__name__
    builtin(function, dtype_rule)(kernel)


_function: Reduction
for _function in np.max, np.min, np.argmax, np.argmin, np.any, np.all:
    _add(_function, _plain(_function))
for _function in np.sum, np.prod, np.mean:
    _add(_function, _with_dtype(_function))
for _function in np.var, np.std:
    _add(_function, _with_ddof(_function))
