"""A `torch.distributed` process group over a device. Torch fixes the names of its methods.

Only `allreduce`, which DistributedDataParallel overlaps with the backward pass, runs in the
background. Other collectives have finished when they return.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paradev.parallel_device import ParallelDevice
from paradev.recovery.spares import unseen_by_spares
from paradev.status import Code, InvalidArgumentError, UnimplementedError
from paradev.torch import work
from paradev.torch.leaves import describe, from_torch
from paradev.torch.work import Done, Receiving

NAME = "paradev"

# A reduction cannot write over its input, so it goes by way of a scratch array that stays cached.
_PIECE_BYTES = 2 * 2**20
_DDP_CHECK = "_verify_param_shape_across_processes"
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE_OPS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}

Tensors = Sequence[Any]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, device: ParallelDevice) -> None:
        super().__init__(device.rank, device.size)
        self.device = device
        self._name = self._description = ""
        self._receives: defaultdict[tuple[int, int], list[Receiving]] = defaultdict(list)

    def getBackendName(self) -> str:
        return NAME

    # Torch keeps these on a native backend, which this group does not have.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def new_group(
        self, ranks: list[int], timeout: timedelta, group_name: str, group_desc: Any, **_: Any
    ) -> ProcessGroup | None:
        device = self.device
        device.barrier(name=f"new_group({list(ranks)})")
        is_member = device.rank in ranks
        part = device.split(0, ranks.index(device.rank)) if is_member else device.split(None)
        if part is None:
            return None
        part._group.timeout = timeout.total_seconds()
        group = ProcessGroup(part)
        group._name, group._description = group_name, group_desc or "undefined"
        return group

    def shutdown(self) -> None:
        self.device.close()

    def abort(self) -> None:
        self.device.abort_collectives(Code.ABORTED, "the process group was aborted")

    def barrier(self, opts: Any = None) -> Done:
        self.device.barrier(timeout=work.seconds(opts and opts.timeout))
        return Done([])

    def allreduce(self, tensors: Any, opts: Any = dist.ReduceOp.SUM) -> Done:
        tensors = _listed(tensors)
        op = _op_name(opts)

        def run() -> None:
            for tensor in tensors:
                self._reduce_in_place(tensor, op)

        return work.start(self.device, tensors, run, is_async=getattr(opts, "asyncOp", True))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Done:
        op, root = _op_name(opts), opts.rootRank
        if op in _BITWISE_OPS:
            total = self._reduced(tensors[0], op)
        else:
            total = self.device.reduce(tensors[0], _OPS.get(op, op), root)
        return _filled(tensors, [total]) if self.device.rank == root else Done(list(tensors))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Done:
        flat = torch.cat([part.detach().reshape(-1) for part in inputs[0]])
        if len({part.numel() for part in inputs[0]}) == 1:
            return self.reduce_scatter_single(outputs[0], flat, opts)
        parts = self._reduced(flat, _op_name(opts)).split([part.numel() for part in inputs[0]])
        return _filled(outputs, [parts[self.device.rank]])

    def reduce_scatter_single(self, output: Any, given: Any, opts: Any) -> Done:
        op, flat = _op_name(opts), given.detach().reshape(-1)
        if op in _BITWISE_OPS:
            own = self._reduced(flat, op).tensor_split(self.device.size)[self.device.rank]
        else:
            own = self.device.reduce_scatter(flat, _OPS.get(op, op))
        return _filled([output], [own])

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Done:
        for output, given in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, given, opts)
        return Done(list(outputs))

    def broadcast(self, tensors: Tensors, opts: Any) -> Done:
        # Scripts often receive a scalar into `torch.zeros(1)`.
        given = [torch.atleast_1d(tensor.detach()) for tensor in tensors]
        values = self.device.broadcast(given, opts.rootRank)
        return (
            Done(list(tensors)) if self.device.rank == opts.rootRank else _filled(tensors, values)
        )

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Done:
        with contextlib.ExitStack() as stack:
            if self.device._group.spectator and sys._getframe(1).f_code.co_name == _DDP_CHECK:
                stack.enter_context(unseen_by_spares(self.device._group))
            return _filled(outputs[0], self.device.all_gather(inputs[0].detach(), parts=True))

    def all_gather_single(self, output: Any, given: Any, opts: Any = None) -> Done:
        self.device.barrier(
            name=f"all_gather of {describe(given)}"
        )  # Ours would take uneven parts.
        return _filled([output], [self.device.all_gather(given.detach().reshape(-1))])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Done:
        for output, given in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, given)
        return Done(list(outputs))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Done:
        parts = self.device.gather(inputs[0].detach(), opts.rootRank, parts=True)
        return Done([]) if parts is None else _filled(outputs[0], parts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Done:
        parts = [part.detach() for part in inputs[0]] if inputs else None
        return _filled(outputs, [self.device.scatter(parts, opts.rootRank, parts=True)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Done:
        return _filled(outputs, self.device.all_to_all([x.detach() for x in inputs], parts=True))

    def all_to_all_single(
        self, output: Any, given: Any, output_rows: list[int], rows: list[int], opts: Any = None
    ) -> Done:
        def split(tensor: Any, sizes: list[int]) -> Any:
            whole = tensor.detach()
            return whole.split(sizes) if sizes else whole.tensor_split(self.device.size)

        self.alltoall(split(output, output_rows), split(given, rows))
        return Done([output])

    def send(self, tensors: Tensors, dest: int, tag: int) -> Done:
        self.device.send(tensors[0].detach(), dest, name=f"tag {tag}")
        return Done(list(tensors))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Done:
        def receive(timeout: float | None) -> None:
            _filled(tensors, [self.device.recv(source, name=f"tag {tag}", timeout=timeout)])

        return Receiving(list(tensors), receive, self._receives[source, tag])

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        raise UnimplementedError('the backend "paradev" receives only from a named rank: pass src=')

    def _reduced(self, tensor: Any, op: str) -> Any:
        if op in _BITWISE_OPS:
            parts = self.device.all_gather(tensor.detach().unsqueeze(0), name=op)
            return functools.reduce(_BITWISE_OPS[op], parts)
        return self.device.all_reduce(tensor, _OPS.get(op, op))

    def _reduce_in_place(self, tensor: Any, op: str) -> None:
        if tensor.is_sparse:
            parts = self.device.all_gather(tensor.detach().coalesce(), parts=True, name=op)
            if op != "SUM":
                raise InvalidArgumentError(f"sparse tensors reduce only by SUM, not by {op}")
            with torch.no_grad():
                tensor.copy_(functools.reduce(torch.add, parts).coalesce())
        elif op in _OPS and tensor.is_floating_point() and tensor.nbytes > _PIECE_BYTES:
            self._reduce_in_pieces(tensor.detach(), _OPS[op])
        else:
            _filled([tensor], [self._reduced(tensor, op)])

    def _reduce_in_pieces(self, tensor: Any, op: str) -> None:
        host, name = tensor.cpu().contiguous(), describe(tensor)
        flat = from_torch(host).reshape(-1)
        scratch = np.empty(_PIECE_BYTES // flat.itemsize, flat.dtype)
        for start in range(0, len(flat), len(scratch)):
            piece = flat[start : start + len(scratch)]
            piece[:] = self.device.all_reduce(piece, op, out=scratch[: len(piece)], name=name)
        if host is not tensor:
            tensor.copy_(host)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _op_name(opts: Any) -> str:
    op = getattr(opts, "reduceOp", opts)
    name: str = getattr(op, "op", op).name
    return name


def _filled(targets: Tensors, values: Tensors) -> Done:
    if len(targets) != len(values):
        raise InvalidArgumentError(f"{len(values)} tensors came, for a list of {len(targets)}")
    for target, value in zip(targets, values, strict=True):
        is_widened = (target.dtype, value.dtype) == (torch.bool, torch.int64)  # Our sums count.
        if target.numel() != value.numel() or (target.dtype != value.dtype and not is_widened):
            raise InvalidArgumentError(
                f"{describe(value)} came, for a tensor of {describe(target)}"
            )
        target.detach().copy_(value.reshape(target.shape))
    return Done(list(targets))
