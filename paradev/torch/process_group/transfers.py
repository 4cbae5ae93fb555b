"""Torch's collectives as blocking calls of a device.

Each takes flat arrays, since torch asks only that tensors agree in their number of elements.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paradev.collectives.operators import UFUNCS
from paradev.parallel_device import ParallelDevice
from paradev.status import InvalidArgumentError
from paradev.torch.leaves import from_torch, is_plain, overwrite
from paradev.values.arrays import Array, DType

_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "bitwise_and", "BOR": "bitwise_or", "BXOR": "bitwise_xor"}
_OPS_OF_BOOL = {**_OPS, "SUM": "any", "PRODUCT": "all"}  # Our sums and products would count.

_Memory: Any = ctypes.c_char * sys.maxsize

Arrays = list[Array]


class Options(NamedTuple):
    """What torch's many classes of options hold."""

    op: str = "SUM"
    root: int = 0
    timeout: float | None = None
    is_async: bool = True
    root_tensor: int = 0
    is_bucket: bool = False
    """Whether DDP's own reducer makes the call, which the end of the backward pass will join."""


Transfer = Callable[[ParallelDevice, Arrays, Arrays, Options], None]
"""Takes the outputs, and then the inputs."""


class Staged:
    """A tensor as a flat array: its own memory if that will do, and otherwise a copy."""

    def __init__(self, tensor: Tensor, *, is_read: bool) -> None:
        self._tensor = self._host = tensor
        if not (is_plain(tensor) and tensor.is_contiguous() and tensor.data_ptr()):
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if is_read:
                self._host.copy_(tensor.detach())
        # `Tensor.numpy` would forbid resizing the storage for good, and FSDP frees it that way.
        memory = _Memory.from_address(self._host.data_ptr())
        memory.owner = self._host
        self.array: Array = np.frombuffer(memory, _dtype_for(tensor.dtype), tensor.numel())

    def write_back(self) -> None:
        if self._host is not self._tensor:
            overwrite(self._tensor, self._host)


@functools.cache
def _dtype_for(dtype: torch.dtype) -> DType:
    try:
        return from_torch(torch.empty(0, dtype=dtype, device="cpu")).dtype
    except InvalidArgumentError:  # What numpy does not know can still be moved.
        return np.dtype(f"V{dtype.itemsize}")


def on_tensors(
    transfer: Transfer,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    options: Options,
    device: ParallelDevice,
) -> None:
    read = {id(tensor): Staged(tensor, is_read=True) for tensor in inputs}
    written = [read.get(id(tensor)) or Staged(tensor, is_read=False) for tensor in outputs]
    given = [read[id(tensor)].array for tensor in inputs]
    transfer(device, [staged.array for staged in written], given, options)
    for staged in written:
        staged.write_back()


def barrier(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    device.barrier(timeout=options.timeout)


def monitored_barrier(
    device: ParallelDevice, outs: Arrays, given: Arrays, options: Options
) -> None:
    """As on Gloo, only rank 0 keeps the time, so it may itself be late."""
    device.barrier(name="monitored", timeout=None if device.rank else options.timeout)


# Reductions


def all_reduce(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    """Several tensors count as those of so many more ranks, and all get the one result."""
    first, *others = outs
    for other in others:
        UFUNCS[_op_for(first, options)](first, other, out=first)
    _reduce(device, device.all_reduce, first, options, in_place=True)
    for other in others:
        other[...] = first


def all_reduce_coalesced(
    device: ParallelDevice, outs: Arrays, given: Arrays, options: Options
) -> None:
    if len(outs) > 1 and not any(array.dtype.kind in "biu" for array in outs):
        device.all_reduce(outs, _op_for(outs[0], options), in_place=True, timeout=options.timeout)
        return
    for array in outs:
        _reduce(device, device.all_reduce, array, options, in_place=True)


def sparse_all_reduce(tensors: Sequence[Tensor], options: Options, device: ParallelDevice) -> None:
    if options.op != "SUM":
        raise InvalidArgumentError(f"sparse tensors reduce only by SUM, not by {options.op}")
    own = functools.reduce(torch.add, [tensor.detach() for tensor in tensors]).coalesce()
    parts = device.all_gather(own, parts=True, timeout=options.timeout)
    total = functools.reduce(torch.add, parts).coalesce()
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total)


def reduce(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    x = _only(given)
    _reduce(device, functools.partial(device.reduce, root=options.root), x, options, out=x)


def reduce_scatter(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    out, whole = _only(outs), np.concatenate(_one_per_rank(device, given))
    _check_length("the output", out, len(given[device.rank]))
    if len(set(map(len, given))) == 1:
        _reduce(device, device.reduce_scatter, whole, options, out=out)
        return
    _reduce(device, device.all_reduce, whole, options, in_place=True)
    out[...] = _cut(whole, list(map(len, given)))[device.rank]


def reduce_scatter_single(
    device: ParallelDevice, outs: Arrays, given: Arrays, options: Options
) -> None:
    for out, x in zip(outs, given, strict=True):
        _check_length("the input", x, len(out) * device.size)
        _reduce(device, device.reduce_scatter, x, options, out=out)


def _reduce(
    device: ParallelDevice, call: Callable[..., Any], x: Array, options: Options, **target: Any
) -> None:
    if options.op != "AVG" or x.dtype.kind not in "biu":
        call(x, _op_for(x, options), timeout=options.timeout, **target)
        return
    # The mean of integers is cut towards zero. Dividing first keeps its sum from overflowing.
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    pairs = np.stack(np.divmod(wide, device.size), axis=1)
    if (sums := call(pairs, name=f"AVG of {x.dtype}", timeout=options.timeout)) is not None:
        carry, rest = np.divmod(sums[:, 1], device.size)
        floor = sums[:, 0] + carry
        target.get("out", x)[...] = floor + ((floor < 0) & (rest != 0))


def _op_for(x: Array, options: Options) -> str:
    if options.op not in _OPS:
        raise InvalidArgumentError(f"the op must be one of {', '.join(_OPS)}, not {options.op}")
    return (_OPS_OF_BOOL if x.dtype.kind == "b" else _OPS)[options.op]


# Moves


def broadcast(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    x = (given or outs)[0]
    device.broadcast(x, options.root, out=x, timeout=options.timeout)
    for out in outs:
        if out is not x:
            out[...] = x


def all_gather(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    outs = _one_per_rank(device, outs)
    device.all_gather(_only(given), parts=True, out=outs, timeout=options.timeout)


def all_gather_coalesced(
    device: ParallelDevice, outs: Arrays, given: Arrays, options: Options
) -> None:
    count = len(given)
    rows = [outs[start : start + count] for start in range(0, len(outs), count or 1)]
    device.all_gather(given, parts=True, out=_one_per_rank(device, rows), timeout=options.timeout)


def all_gather_single(
    device: ParallelDevice, outs: Arrays, given: Arrays, options: Options
) -> None:
    """An input that lies in its place in the output, as FSDP's does, is not copied."""
    for out, x in zip(outs, given, strict=True):
        _check_length("the output", out, len(x) * device.size)
        device.all_gather(x[None], out=out.reshape(device.size, len(x)), timeout=options.timeout)


def gather(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    out = _one_per_rank(device, outs) if device.rank == options.root else None
    device.gather(_only(given), options.root, parts=True, out=out, timeout=options.timeout)


def scatter(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    parts = _one_per_rank(device, given) if device.rank == options.root else None
    device.scatter(parts, options.root, parts=True, out=_only(outs), timeout=options.timeout)


def all_to_all(device: ParallelDevice, outs: Arrays, given: Arrays, options: Options) -> None:
    outs, given = _one_per_rank(device, outs), _one_per_rank(device, given)
    device.all_to_all(given, parts=True, out=outs, timeout=options.timeout)


def split_rows(array: Array, shape: Sequence[int], rows: Sequence[int], count: int) -> Arrays:
    """Cuts a tensor's flat array into parts of so many rows, or without any into equal parts."""
    total = shape[0] if shape else 1
    rows = rows or [total // count] * count
    if sum(rows) != total or min(rows) < 0:
        raise InvalidArgumentError(f"parts of {list(rows)} rows do not make up {total} rows")
    return _cut(array, [each * math.prod(shape[1:]) for each in rows])


def _cut(array: Array, lengths: list[int]) -> Arrays:
    bounds = itertools.accumulate(lengths, initial=0)
    return [array[start:stop] for start, stop in itertools.pairwise(bounds)]


def _only(arrays: Arrays) -> Array:
    if len(arrays) != 1:
        raise InvalidArgumentError(f"it takes one tensor, not a list of {len(arrays)}")
    return arrays[0]


def _one_per_rank(device: ParallelDevice, items: list[Any]) -> list[Any]:
    if len(items) != device.size:
        raise InvalidArgumentError(
            f"the list must have an item for each of the {device.size} ranks, not {len(items)}"
        )
    return items


def _check_length(role: str, array: Array, length: int) -> None:
    if len(array) != length:
        raise InvalidArgumentError(f"{role} must have {length} elements, not {len(array)}")
