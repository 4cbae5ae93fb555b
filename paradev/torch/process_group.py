"""The backend "paradev" of `torch.distributed`: a process group over a device.

Torch fixes the names of its methods. Only `allreduce`, which DistributedDataParallel overlaps with
the backward pass, runs in the background. Other collectives have finished when they return.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import paradev_autoload
from paradev.collectives import opening
from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.process import launch
from paradev.recovery.spares import unseen_by_spares
from paradev.status import Code, FailedPreconditionError, InvalidArgumentError
from paradev.torch import background
from paradev.torch.leaves import describe, from_torch
from paradev.values.arrays import Array

_PLACE = {"RANK", "WORLD_SIZE"}
_WITHOUT_SPAWN = 'replace `spawn(main, ...)` with `main(int(os.environ["RANK"]), ...)`.'

NAME = "paradev"

_DDP_CHECK = "_verify_param_shape_across_processes"
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "bitwise_and", "BOR": "bitwise_or", "BXOR": "bitwise_xor"}
_OPS_OF_BOOL = {**_OPS, "SUM": "any", "PRODUCT": "all"}  # Our sums and products would count.

Tensors = Sequence[Tensor]

_executor = threading.local()
_in_backward: list[PendingOp] = []


def init_process_group(
    original: Callable[..., None], *arguments: object, **options: object
) -> None:
    """Opens a device and makes it torch's world. MPI has introduced the ranks, so no port opens."""
    given = inspect.signature(original).bind(NAME, *arguments, **options).arguments
    if dist.is_initialized():
        return original(**given)  # Torch says what is wrong.
    if multiprocessing.parent_process() and paradev_autoload.launched_ranks():
        # It would start MPI under its parent's name, as would its siblings.
        raise FailedPreconditionError(
            'the backend "paradev" cannot start in a process that a rank has spawned. The launcher '
            f"has made the ranks already: {_WITHOUT_SPAWN}"
        )
    launch.check_world()
    _export_ranks()
    timeout = given.get("timeout") or dist.default_pg_timeout
    device = ParallelDevice(timeout=timeout.total_seconds())
    try:
        if not device._spares.is_spare:  # Until it joins, a spare is alone, whatever it asks for.
            _check_launch(device, given)
            os.environ.update(RANK=str(device.rank), WORLD_SIZE=str(device.size))
        if device._spares.waiting:  # A script that opens a device next will take its steps there.
            opening.offer_spares(device._group, device._spares.release)
        if device.size == 1:
            os.environ.setdefault("LOCAL_RANK", "0")
        dist.Backend.register_backend(
            NAME, lambda *_: ProcessGroup(device), devices=["cpu", "cuda"]
        )
        # With a device_id, torch would look for a native backend to connect eagerly.
        given.update(init_method=None, store=dist.HashStore(), device_id=None)
        return original(**given | {"rank": device.rank, "world_size": device.size})
    except BaseException as error:
        device.__exit__(type(error), error, None)
        raise


def _export_ranks() -> None:
    """Leaves what the script or its wrapper has set, but not what the launcher was started with."""
    ours, inherited = paradev_autoload.launched_ranks(), launch.environment_at_start(os.getppid())
    is_foreign = any(os.environ.get(k, ours[k]) != ours[k] for k in ours.keys() & _PLACE)
    for name, value in ours.items():
        if is_foreign or os.environ.get(name) in (None, inherited.get(name)):
            os.environ[name] = value


def _check_launch(device: ParallelDevice, given: dict[str, object]) -> None:
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    is_launched, own = launch.is_launched(), (device.rank, device.size)
    variables = {} if is_launched else dict(os.environ)
    rank = int(variables.get("RANK", device.rank)) if rank == -1 else rank
    size = int(variables.get("WORLD_SIZE", device.size)) if size == -1 else size
    if (rank, size) == own:
        return
    remedy = (
        "The launcher has numbered the ranks, so leave out rank= and world_size=. If the script "
        "takes them from RANK and WORLD_SIZE, those were inherited: unset them before the launch."
        if is_launched
        else "It needs ranks that MPI has started, which those of torchrun, "
        f"torch.multiprocessing and a pod are not. Run `paradev run -n {size} SCRIPT` or "
        f"`mpirun -n {size} python SCRIPT`, and {_WITHOUT_SPAWN}"
    )
    raise FailedPreconditionError(
        f'the backend "paradev" was asked for rank {rank} of {size}, but to MPI this process is '
        f"rank {device.rank} of {device.size}. {remedy}"
    )


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The backend "paradev". It owns its device."""

    def __init__(self, device: ParallelDevice) -> None:
        super().__init__(device.rank, device.size)
        self.device = device
        self._name = self._description = ""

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
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None,
        **_: object,
    ) -> ProcessGroup | None:
        device = self.device
        device.barrier(name=f"new_group({list(ranks)})")
        is_member = device.rank in ranks
        part = device.split(0, ranks.index(device.rank)) if is_member else device.split(None)
        if part is None:
            return None
        part._group.set_timeout(timeout.total_seconds())
        group = ProcessGroup(part)
        group._name, group._description = group_name, group_desc or "undefined"
        return group

    def shutdown(self) -> None:
        self.device.close()

    def abort(self) -> None:
        self.device.abort_collectives(Code.ABORTED, "the process group was aborted")

    def barrier(self, opts: dist.BarrierOptions | None = None) -> Done:
        self.device.barrier(timeout=_seconds(opts and opts.timeout))
        return Done([])

    def allreduce(
        self,
        tensors: Tensor | Tensors,
        opts: dist.AllreduceOptions | dist.ReduceOp = dist.ReduceOp.SUM,
    ) -> Done:
        tensors = _listed(tensors)
        op = _op_name(opts)

        def run() -> None:
            for tensor in tensors:
                self._reduce_in_place(tensor, op)

        return _start(self.device, tensors, run, is_async=getattr(opts, "asyncOp", True))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: dist.ReduceOptions) -> Done:
        op, root = _op_for(tensors[0], _op_name(opts)), opts.rootRank
        with _arrays_of(tensors, is_written=self.device.rank == root) as arrays:
            self.device.reduce(arrays[0], op, root, out=arrays[0])
        return Done(list(tensors))

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: dist.ReduceScatterOptions
    ) -> Done:
        flat = torch.cat([part.detach().reshape(-1) for part in inputs[0]])
        if len({part.numel() for part in inputs[0]}) == 1:
            return self.reduce_scatter_single(outputs[0], flat, opts)
        self._reduce_in_place(flat, _op_name(opts))
        parts = flat.split([part.numel() for part in inputs[0]])
        return _filled(outputs, [parts[self.device.rank]])

    def reduce_scatter_single(
        self, output: Tensor, given: Tensor, opts: dist.ReduceScatterOptions
    ) -> Done:
        with _flat_outs([output]) as outs:
            self.device.reduce_scatter(_flat(given), _op_for(given, _op_name(opts)), out=outs[0])
        return Done([output])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: dist.ReduceScatterOptions
    ) -> Done:
        for output, given in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, given, opts)
        return Done(list(outputs))

    def broadcast(self, tensors: Tensors, opts: dist.BroadcastOptions) -> Done:
        with _arrays_of(tensors, is_written=self.device.rank != opts.rootRank) as arrays:
            # Scripts often receive a scalar into `torch.zeros(1)`.
            given = [np.atleast_1d(array) for array in arrays]
            value = given[0] if len(given) == 1 else given
            self.device.broadcast(value, opts.rootRank, out=value)
        return Done(list(tensors))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: object = None) -> Done:
        with contextlib.ExitStack() as stack:
            if self.device._group.gate.spectator and sys._getframe(1).f_code.co_name == _DDP_CHECK:
                stack.enter_context(unseen_by_spares(self.device._group))
            outs = stack.enter_context(_flat_outs(outputs[0]))
            self.device.all_gather(_flat(inputs[0]), parts=True, out=outs)
        return Done(list(outputs[0]))

    def all_gather_single(self, output: Tensor, given: Tensor, opts: object = None) -> Done:
        with _flat_outs([output]) as outs:  # In parts, so that uneven ones are refused.
            rows = np.array_split(outs[0], self.device.size)
            self.device.all_gather(_flat(given), parts=True, out=rows)
        return Done([output])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: object) -> Done:
        for output, given in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, given)
        return Done(list(outputs))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: dist.GatherOptions) -> Done:
        kept = list(outputs[0]) if self.device.rank == opts.rootRank else []
        with _flat_outs(kept) as outs:
            self.device.gather(_flat(inputs[0]), opts.rootRank, parts=True, out=outs)
        return Done(kept)

    def scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: dist.ScatterOptions
    ) -> Done:
        parts = list(map(_flat, inputs[0])) if inputs else None
        with _flat_outs(outputs) as outs:
            self.device.scatter(parts, opts.rootRank, parts=True, out=outs[0])
        return Done(list(outputs))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> Done:
        with _flat_outs(outputs) as outs:
            self.device.all_to_all(list(map(_flat, inputs)), parts=True, out=outs)
        return Done(list(outputs))

    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_rows: list[int],
        rows: list[int],
        opts: object = None,
    ) -> Done:
        def split(tensor: Tensor, sizes: list[int]) -> Tensors:
            whole = tensor.detach()
            return list(whole.split(sizes) if sizes else whole.tensor_split(self.device.size))

        self.alltoall(split(output, output_rows), split(given, rows))
        return Done([output])

    def send(self, tensors: Tensors, dest: int, tag: int) -> Done:
        self.device.send(tensors[0].detach(), dest, name=f"tag {tag}")
        return Done(list(tensors))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Done:
        return Receiving(
            list(tensors), self.device.recv(source, name=f"tag {tag}", wait=False), source
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        return Receiving(list(tensors), self.device.recv_any(name=f"tag {tag}", wait=False), None)

    def _reduce_in_place(self, tensor: Tensor, op: str) -> None:
        if tensor.is_sparse:
            parts = self.device.all_gather(tensor.detach().coalesce(), parts=True, name=op)
            if op != "SUM":
                raise InvalidArgumentError(f"sparse tensors reduce only by SUM, not by {op}")
            with torch.no_grad():
                tensor.copy_(functools.reduce(torch.add, parts).coalesce())
            return
        with _arrays_of([tensor], is_written=True) as arrays:
            self.device.all_reduce(arrays[0], _op_for(tensor, op), in_place=True)


@contextlib.contextmanager
def _arrays_of(tensors: Tensors, *, is_written: bool) -> Iterator[list[Array]]:
    """Gives contiguous arrays, which are views where they can be and are otherwise copied back."""
    own = [tensor.detach() for tensor in tensors]
    hosts = [tensor.cpu().resolve_conj().resolve_neg().contiguous() for tensor in own]
    yield list(map(from_torch, hosts))
    for tensor, host in zip(own, hosts, strict=True):
        if is_written and host is not tensor:
            tensor.copy_(host)


@contextlib.contextmanager
def _flat_outs(tensors: Tensors) -> Iterator[list[Array]]:
    """Torch asks only that an output has as many elements as what comes."""
    with _arrays_of(tensors, is_written=True) as arrays:
        yield [array.reshape(-1) for array in arrays]


def _flat(tensor: Tensor) -> Array:
    return from_torch(tensor).reshape(-1)


def _op_for(tensor: Tensor, op: str) -> str:
    return (_OPS_OF_BOOL if tensor.dtype == torch.bool else _OPS).get(op, op)


def _listed(tensors: Tensor | Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _op_name(opts: dist.ReduceOp | dist.ReduceOptions) -> str:
    op = getattr(opts, "reduceOp", opts)
    name: str = getattr(op, "op", op).name
    return name


def _filled(targets: Tensors, values: Tensors) -> Done:
    if len(targets) != len(values):
        raise InvalidArgumentError(f"{len(values)} tensors came, for a list of {len(targets)}")
    for target, value in zip(targets, values, strict=True):
        if target.numel() != value.numel() or target.dtype != value.dtype:
            raise InvalidArgumentError(
                f"{describe(value)} came, for a tensor of {describe(target)}"
            )
        target.detach().copy_(value.reshape(target.shape))
    return Done(list(targets))


class Done(dist.Work):  # type: ignore[misc]
    """The handle of a call that has finished."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> Future:
        self.wait()
        future = Future()
        future.set_result(self._tensors)
        return future


class Receiving(Done):
    """The handle of a receive. A `source` of None is any, until the message has come."""

    def __init__(self, tensors: list[Tensor], pending: PendingOp, source: int | None) -> None:
        super().__init__(tensors)
        self._pending: PendingOp | None = pending
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._pending:
            found = self._pending.join(_seconds(timeout))
            source, value = found if self._source is None else (self._source, found)
            _filled(self._tensors, [value])
            self._pending, self._source = None, source
        return True

    def is_completed(self) -> bool:
        return not self._pending or (self._pending.done and self.wait())

    def _source_rank(self) -> int | None:
        return self._source


class _OrderedFuture(Future):  # type: ignore[misc]
    """A future whose callbacks wait for it, and run on the thread that adds them.

    They may make collectives, as PowerSGD's do. If a race chose their thread, one rank would make
    those inside the executor's op and another after it, and the two would not pair.
    """

    def then(self, callback: Callable[[Future], object]) -> Future:
        self._await()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Future], None]) -> None:
        self._await()
        super().add_done_callback(callback)

    def _await(self) -> None:
        with contextlib.suppress(Exception):  # The callback will find it.
            self.wait()


class Running(Done):
    """The handle of a collective on the executor's thread."""

    def __init__(
        self, device: ParallelDevice, tensors: list[Tensor], run: Callable[[], None]
    ) -> None:
        super().__init__(tensors)
        future = self._future = _OrderedFuture()

        def work() -> None:
            _executor.is_current = True
            try:
                run()
            except Exception as error:
                future.set_exception(error)
                raise
            future.set_result(tensors)

        self._pending: PendingOp = background.start(device, work)
        if torch._C._current_graph_task_id() != -1:
            # DistributedDataParallel waits on the future, and would take our error for its
            # value. This runs just before, at the end of the backward pass.
            _in_backward.append(self._pending)
            torch.autograd.Variable._execution_engine.queue_callback(_raise_failure_of_backward)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._pending.join(_seconds(timeout))
        return True

    def is_completed(self) -> bool:
        return self._pending.done

    def get_future(self) -> Future:
        return self._future


def _start(
    device: ParallelDevice, tensors: list[Tensor], run: Callable[[], None], *, is_async: bool
) -> Done:
    """Starts or runs a collective. Ranks may differ in `is_async`, as under DDP's `join`."""
    # In a callback of joined futures, a started collective would wait behind its own caller.
    if is_async and not getattr(_executor, "is_current", False):
        return Running(device, tensors, run)
    background.run_now(device, run)
    return Done(tensors)


def _raise_failure_of_backward() -> None:
    started, _in_backward[:] = list(_in_backward), []
    if failure := background.first_failure(started):
        raise failure


def _seconds(timeout: timedelta | None) -> float | None:
    """Converts a timeout, in which torch writes "none of its own" as zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None
