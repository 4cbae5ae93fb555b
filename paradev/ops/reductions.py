"""Reductions along the axes of one component."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paradev.ops.registry import builtin


def _add(function: Callable[..., Any], *, takes_dtype: bool) -> None:
    def typed(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return function(x, axis, dtype, keepdims=keepdims)

    def untyped(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
        return function(x, axis, keepdims=keepdims)

    def dtype_rule(source: Any, axis: Any = None, keepdims: bool = False, **attrs: Any) -> Any:
        return function(np.zeros(1, source), **attrs).dtype

    kernel: Any = typed if takes_dtype else untyped
    kernel.__name__ = function.__name__
    builtin(function, dtype_rule)(kernel)


for _function in np.sum, np.prod, np.mean, np.var, np.std:
    _add(_function, takes_dtype=True)
for _other in np.max, np.min, np.argmax, np.argmin, np.any, np.all:
    _add(_other, takes_dtype=False)
