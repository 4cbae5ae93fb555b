"""The device type PAGED. Each value has pages of its own, which paradev knows only by a handle."""

import itertools
import math
import mmap

import numpy as np

import paradev

paradev.load_library("activations")

_FLOATS = ["float32", "float64"]


class Memory:
    def __init__(self):
        self.blocks = {}
        self._handles = itertools.count()

    def allocate(self, shape, dtype):
        pages = mmap.mmap(-1, max(1, math.prod(shape) * dtype.itemsize))
        handle = Handle(next(self._handles))
        self.blocks[handle.number] = np.ndarray(shape, dtype, pages)
        return handle

    def copy_to_device(self, array, handle):
        self.blocks[handle.number][...] = array

    def copy_to_host(self, handle, array):
        array[...] = self.blocks[handle.number]

    def describe(self, handle):
        return self.blocks[handle.number].shape, self.blocks[handle.number].dtype

    def free(self, handle):
        del self.blocks[handle.number]


class Handle:
    def __init__(self, number):
        self.number = number


memory = Memory()
paradev.register_device("PAGED", memory, version=(1, 0))


def _add_kernel(op, function):
    @paradev.register_kernel(op, "PAGED", dtypes=_FLOATS, priority=0)
    def kernel(*inputs, **attrs):
        blocks = [memory.blocks[x.number] if isinstance(x, Handle) else x for x in inputs]
        result = np.asarray(function(*blocks, **attrs))
        handle = memory.allocate(result.shape, result.dtype)
        memory.copy_to_device(result, handle)
        return handle


_add_kernel("add", np.add)
_add_kernel("multiply", np.multiply)
_add_kernel("leaky_relu", lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0))
