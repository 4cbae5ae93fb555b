"""Products of vectors and matrices."""

from typing import Any

import numpy as np

from paradev.ops.elementwise import add_ufunc
from paradev.ops.registry import builtin

add_ufunc(np.matmul)


def _product_dtype(left: Any, right: Any) -> Any:
    return np.dot(np.zeros(1, left), np.zeros(1, right)).dtype


@builtin(np.dot, _product_dtype)
def dot(left: Any, right: Any, /) -> Any:
    return np.dot(left, right)


@builtin(np.outer, _product_dtype)
def outer(left: Any, right: Any, /) -> Any:
    return np.outer(left, right)
