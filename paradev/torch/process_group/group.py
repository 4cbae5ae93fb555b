"""The process group itself. Torch fixes the names of its methods."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as _c10d

from paradev.parallel_device import ParallelDevice
from paradev.process import frames
from paradev.recovery.spares import unseen_by_spares
from paradev.status import Code, StatusError, name_ranks
from paradev.torch.process_group import transfers
from paradev.torch.process_group.entries import entry, seconds
from paradev.torch.process_group.transfers import Arrays, Options, Staged, Transfer
from paradev.torch.process_group.works import Body, Done, Event, Lane, Receiving

NAME = "paradev"
DEVICE_TYPES = ["cpu", "cuda"]

_DDP_CHECK = "_verify_param_shape_across_processes"
_BACKWARD = "_engine_run_backward"
_SAVING_THREAD = "AsyncCheckpointExecutor"
_OP_NAMES = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

Tensors: TypeAlias = Tensor | Sequence[Any]
"""A tensor, a list of them or a list of lists, as torch's overloads differ."""


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The backend "paradev". It owns its device.

    After its tensors, a collective takes torch's options, or else a root, an op and a timeout.
    """

    def __init__(self, device: ParallelDevice) -> None:
        super().__init__(device.rank, device.size)
        self.device = device
        self._lane = Lane(device)
        self._name = self._description = ""
        for kind in DEVICE_TYPES:
            self._register_backend(torch.device(kind), self.BackendType.CUSTOM, None)
        wrappers = inspect.getfile(dist.distributed_c10d.deprecated)
        frames.look_past(os.path.dirname(torch.__file__) + os.sep, wrappers)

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

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self.device._group.sequence.number

    def get_group_store(self) -> dist.Store:
        return dist.distributed_c10d._get_process_group_store(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self.device._group.set_timeout(seconds(timeout) or math.inf)

    # Groups

    @entry
    def new_group(
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None,
        **_: object,
    ) -> ProcessGroup | None:
        """As on Gloo, it involves only the members."""
        if self.device.rank not in ranks:
            return None
        group = ProcessGroup(self._part(ranks, f"new_group of {name_ranks(ranks)}"[:200]))
        group.set_timeout(timeout)
        group._name, group._description = group_name, group_desc or "undefined"
        return group

    def _part(self, ranks: Iterable[int], name: str) -> ParallelDevice:
        assert self.device._local
        return ParallelDevice._over(self.device._local.part_among(list(ranks), name))

    @functools.cached_property
    def _saving_lane(self) -> Lane:
        """`async_save` makes collectives while training goes on, in no common order with its."""
        return Lane(self._part(range(self.size()), "async_save"))

    def shutdown(self) -> None:
        try:
            self.device.close()
        except StatusError as error:  # Raising would leave torch unable to start another group.
            logging.getLogger("paradev").warning(
                "paradev: a call failed, and nothing waited for it: %s", error
            )

    @entry
    def abort(self) -> None:
        self.device.abort_collectives(Code.ABORTED, "the process group was aborted")

    # Collectives

    @entry
    def barrier(self, *more: object, **named: object) -> Done:
        return self._start(transfers.barrier, [], [], _options(more, named))

    @entry
    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Its error always names every rank that is missing."""
        limit = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        options = Options(timeout=None if limit is None else max(limit, 1e-9), is_async=False)
        self._start(transfers.monitored_barrier, [], [], options).wait()

    @entry
    def allreduce(self, tensors: Tensors, *more: object, **named: object) -> Done:
        tensors, options = _listed(tensors), _options(more, named)
        if _is_called_by(_BACKWARD):
            options = options._replace(is_bucket=True)
        if tensors and tensors[0].is_sparse:
            body = functools.partial(transfers.sparse_all_reduce, tensors, options)
            return self._run("sparse_all_reduce", body, tensors, tensors, options)
        return self._start(transfers.all_reduce, tensors, tensors, options)

    @entry
    def allreduce_coalesced(self, tensors: Tensors, *more: object, **named: object) -> Done:
        return self._start(transfers.all_reduce_coalesced, tensors, tensors, _options(more, named))

    @entry
    def reduce(self, tensors: Tensors, *more: object, **named: object) -> Done:
        options = _options(more, named)
        outputs = tensors if self.rank() == options.root else []
        return self._start(transfers.reduce, outputs, tensors, options, tensors)

    @entry
    def broadcast(self, tensors: Tensors, *more: object, **named: object) -> Done:
        options, outputs, inputs = _options(more, named), _listed(tensors), []
        if self.rank() == options.root:
            inputs = [outputs.pop(options.root_tensor)]
        return self._start(transfers.broadcast, outputs, inputs, options, tensors)

    @entry
    def allgather(self, outputs: Tensors, inputs: Tensors, *more: object, **named: object) -> Done:
        group, options = self.device._group, _options(more, named)
        if group.gate.spectator and _is_called_by(_DDP_CHECK):
            with unseen_by_spares(group):
                return Done(self._start(transfers.all_gather, outputs, inputs, options).result())
        return self._start(transfers.all_gather, outputs, inputs, options)

    @entry
    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_rows: Sequence[int],
        rows: Sequence[int],
        *more: object,
        **named: object,
    ) -> Done:
        def all_to_all(device: ParallelDevice, outs: Arrays, xs: Arrays, options: Options) -> None:
            outs = transfers.split_rows(outs[0], output.shape, output_rows, device.size)
            xs = transfers.split_rows(xs[0], given.shape, rows, device.size)
            transfers.all_to_all(device, outs, xs, options)

        return self._start(all_to_all, output, given, _options(more, named))

    alltoall_base = all_to_all_single

    @staticmethod
    def _method(transfer: Transfer) -> Any:
        """Makes a collective that takes its outputs and then its inputs."""

        @entry
        def method(
            self: ProcessGroup, outputs: Tensors, inputs: Tensors, *more: object, **named: object
        ) -> Done:
            return self._start(transfer, outputs, inputs, _options(more, named))

        return method

    gather = _method(transfers.gather)
    scatter = _method(transfers.scatter)
    alltoall = _method(transfers.all_to_all)
    allgather_coalesced = _method(transfers.all_gather_coalesced)
    reduce_scatter = _method(transfers.reduce_scatter)
    all_gather_single = _allgather_base = _method(transfers.all_gather_single)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single
    reduce_scatter_single = _reduce_scatter_base = _method(transfers.reduce_scatter_single)
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single

    def _start(
        self,
        transfer: Transfer,
        outputs: Tensors,
        inputs: Tensors,
        options: Options,
        results: Tensors | None = None,
    ) -> Done:
        outputs, inputs = _listed(outputs), _listed(inputs)
        body = functools.partial(transfers.on_tensors, transfer, outputs, inputs, options)
        results = outputs if results is None else _listed(results)
        return self._run(transfer.__name__, body, results, inputs or results, options)

    def _run(
        self, kind: str, body: Body, results: list[Tensor], inputs: list[Tensor], options: Options
    ) -> Done:
        if inputs and inputs[0].is_cuda:  # Another thread does not know this one's stream.
            torch.cuda.current_stream(inputs[0].device).synchronize()
        is_saving = threading.current_thread().name.startswith(_SAVING_THREAD)
        lane = self._saving_lane if is_saving else self._lane
        work = lane.run(kind, body, results, options, _event(kind, inputs))
        if options.is_async and _c10d._allow_inflight_collective_as_graph_input():
            for tensor in results:  # Compiled code will wait for the tensor, not for the work.
                _c10d._register_work(tensor, work)
        return work

    # Pairs

    @entry
    def send(self, tensors: Sequence[Tensor], dest: int, tag: int) -> Done:
        event = _event("send", list(tensors))
        self.device.send(Staged(tensors[0], is_read=True).array, dest, name=f"tag {tag}")
        if event:
            event.end()
        return Done(list(tensors))

    @entry
    def recv(self, tensors: Sequence[Tensor], source: int, tag: int) -> Done:
        event = _event("recv", list(tensors))
        return Receiving(self.device, tensors[0], source, f"tag {tag}", event)

    @entry
    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Done:
        event = _event("recvAnySource", list(tensors))
        return Receiving(self.device, tensors[0], None, f"tag {tag}", event)


@torch.library.impl("_c10d_functional::all_gather_into_tensor_out", "cpu")  # type: ignore[untyped-decorator]
def _all_gather_into(given: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
    """Replaces the one functional collective whose C++ cannot reach a group written in Python."""
    if isinstance(group, str):
        group = _c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    _c10d._register_work(out, group.all_gather_single(out, given.contiguous()))
    return out


def _is_called_by(function: str) -> bool:
    """Looks at the Python frame above an `entry`. A thread of torch's C++ has none."""
    frame = sys._getframe(2).f_back
    return frame is not None and frame.f_code.co_name == function


def _event(kind: str, inputs: list[Tensor]) -> Event | None:
    return Event(f"{NAME}:{kind}", inputs) if torch.autograd._profiler_enabled() else None


def _listed(tensors: Tensors) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        return [tensors]
    if tensors and isinstance(tensors[0], list | tuple):
        return [tensor for inner in tensors for tensor in inner]
    return list(tensors)


def _options(more: tuple[Any, ...], named: dict[str, Any]) -> Options:
    options = Options()
    for given in (*more, *named.values()):
        if hasattr(given, "asyncOp"):
            op = _op_name(given.reduceOp) if hasattr(given, "reduceOp") else options.op
            root, tensor = getattr(given, "rootRank", 0), getattr(given, "rootTensor", 0)
            return Options(op, root, seconds(given.timeout), given.asyncOp, tensor)
        if isinstance(given, dist.ReduceOp):
            options = options._replace(op=_op_name(given))
        elif isinstance(given, timedelta):
            options = options._replace(timeout=seconds(given))
        elif given is not None:
            options = options._replace(root=given)
    return options


def _op_name(op: dist.ReduceOp) -> str:
    name: str = _OP_NAMES[int(getattr(op, "op", op))]
    return name
