"""The types of arrays, and an array as its bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]


def bytes_of(array: Array) -> Bytes:
    """Gives a view of the bytes of a C-contiguous array of any fixed-size dtype."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
