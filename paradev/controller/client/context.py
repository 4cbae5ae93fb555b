"""A device's ops, turned into instructions for its workers."""

from __future__ import annotations

import contextlib
import numbers
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from paradev.config.settings import ExecutorSettings
from paradev.controller import plugins
from paradev.controller.client import requests, running, transfers
from paradev.controller.client.lanes import Lane, Request
from paradev.controller.client.queues import RemoteQueue
from paradev.controller.client.requests import RemoteOp
from paradev.controller.client.sent_kernels import SentKernels
from paradev.controller.client.session import Session
from paradev.controller.client.tensors import RemoteTensor
from paradev.controller.client.turns import Turns
from paradev.controller.pickling import pickled
from paradev.controller.protocol import ALWAYS, DEVICE
from paradev.core.dispatch import WEAK_SCALARS, Dispatcher, PerThread, attr_key, collective_dtypes
from paradev.core.pending import checked_token
from paradev.core.tensor import ParallelTensor
from paradev.executor import calls
from paradev.executor.local import Executor, queue_of
from paradev.executor.op_queue import OpQueue
from paradev.ops import kernels, registry
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.nests import Nest

_ONE_FROM_EACH = ("all_gather", "gather", "all_to_all")


class _PerThread(PerThread):
    def __init__(self, queue: RemoteQueue) -> None:
        self.queue = queue


class ControllerContext(Dispatcher):
    thread: _PerThread
    is_controller = True

    def __init__(
        self,
        device: Any,
        session: Session,
        number: int,
        members: list[int],
        switches: ExecutorSettings,
        timeout: float,
    ) -> None:
        super().__init__(device)
        self.session, self.number, self.members = session, number, members
        self.switches, self.default_timeout = switches, timeout
        self.closed_because: str | None = None
        self.lanes: list[Lane] = []
        self._spare_lanes: list[Lane] = []
        self.own_queue = RemoteQueue(self, switches)
        self.queues: dict[OpQueue, RemoteQueue] = {}
        """Those of the users' executors."""
        self.is_aborted = False
        self.thread = _PerThread(self.own_queue)
        self._kernels_sent: dict[Lane, int] = {}
        self._sent_kernels = SentKernels()
        kernels.dispatchers.add(self)
        self.turns = Turns(self.lanes[0])
        self.borrowers: dict[Lane, int] = {}
        """Other devices' lanes, and the last instruction on each that copies a tensor of ours."""

    @property
    def timeout(self) -> float:
        return self.run_scopes.current.timeout or self.default_timeout

    def check_open(self) -> None:
        if reason := self.closed_because or self.session.closed_because:
            raise FailedPreconditionError(reason)

    @property
    def size(self) -> int:
        return len(self.members)

    def run_graph(
        self, op: Op, inputs: Sequence[ParallelTensor], communicates: bool, direct: object
    ) -> Any:
        # A pipelined op has a number anyway, and need not be waited for.
        return super().run_graph(
            op, inputs, communicates and not self.thread.queue.is_pipelined, None
        )

    def take_lane(self, limit: int) -> Lane:
        with self.session.lock:
            if not self._spare_lanes:
                self.lanes.append(Lane(self, limit))
                return self.lanes[-1]
            lane = self._spare_lanes.pop()
            lane.recycle(limit)
            return lane

    def lose_members(self, survivors: list[int]) -> None:
        self.members = survivors
        for lane in list(self.lanes):
            lane.count_finished()

    @contextlib.contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        self.check_open()
        local, outer = queue_of(executor), self.thread.queue
        with self.session.lock:
            for old, queue in list(self.queues.items()):
                if old.is_stopped and queue.is_spent:
                    self._spare_lanes += self.queues.pop(old).lanes
                    queue.leave_executor()
            if local not in self.queues:
                self.queues[local] = RemoteQueue(self, local.settings)
                self.queues[local].is_stopped = local.is_stopped
                self.queues[local].join_executor(executor)
        self.thread.queue = self.queues[local]
        try:
            yield
        finally:
            self.thread.queue = outer

    def drain(self) -> None:
        self.check_open()
        for lane in list(self.lanes):
            lane.wait_for(lane.serial)

    def call(self, name: str, *args: Any) -> list[Any]:
        """Calls a method of each rank's own device that waits for no peer."""
        request = self.thread.queue.lane().request(name, "method", (name, args, {}), ALWAYS)
        return requests.replies(request)

    def send_kernels(self, lane: Lane) -> None:
        if self._kernels_sent.get(lane, 0) != (version := kernels.version):
            sent = plugins.kernels_for(self.options.device_type)
            lane.enqueue("register_kernel", "borrow_kernels", (sent,), ALWAYS)
            self._kernels_sent[lane] = version

    def count_exchanges(self) -> int:
        return sum(stats.pending_exchanges for stats in self.call("cache_stats"))

    def number_on(self, lane: Lane, tensor: ParallelTensor) -> int:
        """For an input of a lane's next instruction, which must keep the tensor alive.

        A lane's order says nothing of a tensor from another, nor of one from before a failure.
        """
        if not isinstance(tensor, RemoteTensor):
            tensor._wait()  # Such as a traced tensor, which says what is wrong.
            raise InvalidArgumentError("this tensor is not of the controller's device")
        if tensor._stream is not lane.stream:
            tensor._stream.settle(tensor._serial)
        return tensor._number

    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        return transfers.copy_of(self, value, dtype)

    def run_packing(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        if op is calls.RUN:
            self.send_kernels(self.thread.queue.lane())
            return running.run(self, inputs[0], attrs["function"])
        return transfers.BY_NAME[op.name](self, *inputs, **attrs)

    def run_eagerly(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        queue = self.thread.queue
        if op.is_builtin and op.output_count == 1 and not op.takes_context:
            lane = queue.lane()
            stream, encoded = lane.stream, []
            key: list[Any] = [op, *attr_key(attrs)] if attrs else [op]
            for x in inputs:
                if type(x) is RemoteTensor and x._stream is stream:
                    encoded.append(x._number)
                    key.append(x._dtype)
                elif type(x) in WEAK_SCALARS:
                    encoded.append((x,))  # type: ignore[arg-type]
                    key.append(type(x))
                else:
                    break
            else:
                if (found := self.kernels.get(tuple(key))) and found[1]:
                    output = RemoteTensor(self, stream, found[1][0])
                    arguments = op.name, output._number, encoded, _plain(op, attrs)
                    if queue.is_pipelined:
                        output._serial = lane.enqueue(op.name, "apply", arguments)
                    else:
                        request = lane.request(op.name, "apply", arguments)
                        output._serial = request.serial
                        requests.replies(request)
                    return output
        return self._issue(op, inputs, attrs, replies=not queue.is_pipelined)

    def run_for_all(
        self, op: Op | str, inputs: Sequence[Any], attrs: dict[str, Any], start: bool, token: Any
    ) -> Any:
        op, token = op if isinstance(op, Op) else registry.find(op), checked_token(token)
        replies = start or token is not None or not self.thread.queue.is_async
        return self._issue(op, inputs, attrs, replies=replies, start=start, token=token)

    def run_collective(self, op: Op, x: Any, name: Any, timeout: Any, attrs: dict[str, Any]) -> Any:
        self.check_open()
        if not all(isinstance(leaf, ParallelTensor | None) for leaf in Nest(x).leaves):
            raise InvalidArgumentError(
                f"{op.name}: a controller has no component of its own, so its collectives take "
                "tensors, not plain values. Make one with device.pack, shard or mirror."
            )
        attrs = {**attrs, "name": name, "timeout": timeout}
        return self._issue(op, (x,), attrs, replies=not self.thread.queue.is_pipelined)

    def _issue(
        self,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        *,
        replies: bool,
        start: bool = False,
        token: Any = None,
    ) -> Any:
        queue = self.thread.queue
        lane = queue.lane()
        self.send_kernels(lane)
        encode = self._encode_collective if op.is_collective else self._encode
        deed, arguments, outputs, result, used = encode(lane, op, inputs, attrs)
        # Other lanes free their tensors in their own time. This one's last as long as `used`.
        kept = op, [x for x in used if isinstance(x, RemoteTensor) and x._stream.lane is not lane]

        def send(mode: int) -> tuple[Request | None, int]:
            if not replies:
                return None, lane.enqueue(op.name, deed, arguments, mode, kept)
            request = lane.request(op.name, deed, arguments, mode, kept, token)
            return request, request.serial

        if op.is_collective or op.takes_context:
            may_go_alone = not op.is_collective and not queue.is_pipelined
            request, serial = self.turns.take(
                lane, send, needs_room=True, may_go_alone=may_go_alone
            )
        else:
            request, serial = send(0)
        if op.is_collective and isinstance(timeout := attrs.get("timeout"), numbers.Real):
            lane.patience = max(lane.patience, float(timeout))
        for tensor in outputs:
            tensor._serial = serial
        if request and start:
            queue.forget_finished()
            queue.uncollected[request] = None
            return RemoteOp(request, result, queue.uncollected)
        if request:
            found = requests.replies(request)
            if found[0] and found.count(found[0]) == len(found):
                for tensor, dtype in zip(outputs, found[0], strict=True):
                    tensor._dtype = dtype
        return result

    def _encode(self, lane: Lane, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        inputs = self.place_all(op, inputs)
        dtypes: Any = self.checked_dtypes(op, inputs, attrs) or [None] * op.output_count
        encoded = [(x,) if type(x) in WEAK_SCALARS else self.number_on(lane, x) for x in inputs]
        if not op.is_builtin:
            self._sent_kernels.check(op)
        key = op.name if op.is_builtin else self.session.key_of(op, self.members)
        outputs = [RemoteTensor(self, lane.stream, dtype) for dtype in dtypes]
        data, kept = self.pickle(lane, attrs, f"an attribute of {op.name}") if attrs else (b"", [])
        arguments = key, [tensor._number for tensor in outputs], encoded, data
        result = outputs[0] if op.output_count == 1 else tuple(outputs) or None
        return "issue", arguments, outputs, result, [*inputs, *kept]

    def _encode_collective(
        self, lane: Lane, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]
    ) -> Any:
        nests = self.placed_nests(op, inputs, attrs)
        placed = [nest.rebuild(nest.leaves) for nest in nests]
        form = Nest(self._form_of_result(op, placed[0], attrs) if placed else None)
        models = [leaf for leaf in form.leaves if leaf is not None]
        dtypes: Any = (models and collective_dtypes(op, models, attrs)) or [None] * len(models)
        outputs = [RemoteTensor(self, lane.stream, dtype) for dtype in dtypes]
        remaining = iter(outputs)
        result = form.map(lambda leaf: None if leaf is None else next(remaining))
        data, kept = self.pickle(lane, (placed, attrs), f"an argument of {op.name}")
        arguments = op.name, [tensor._number for tensor in outputs], data
        return "collective", arguments, outputs, result, kept

    def _form_of_result(self, op: Op, x: Any, attrs: dict[str, Any]) -> Any:
        if not attrs.get("parts"):
            return x
        if op.name == "scatter" or op.name == "all_to_all":
            if not isinstance(x, list | tuple) or len(x) != len(self.members):
                raise InvalidArgumentError(
                    f"{op.name}: parts=True takes a list of {len(self.members)} items"
                )
            if any(Nest(item).keys != Nest(x[0]).keys for item in x):
                raise InvalidArgumentError(f"{op.name}: the items must have the same nesting")
            if len({tuple(getattr(t, "_dtype", None) for t in Nest(i).leaves) for i in x}) > 1:
                raise InvalidArgumentError(f"{op.name}: the items must have the same dtypes")
            x = x[0]
        return [x] * len(self.members) if op.name in _ONE_FROM_EACH else x

    def pickle(
        self, lane: Lane, value: Any, what: str, arrays: list[Array] | None = None
    ) -> tuple[bytes, list[ParallelTensor]]:
        """Also gives the tensors to which the pickle refers."""
        found: list[ParallelTensor] = []

        def refer(part: Any) -> int | None:
            if not isinstance(part, ParallelTensor):
                return DEVICE if part is self.device else None
            self.check_read(part, f"sending it as {what}")
            found.append(part if part._context is self else self.copy_of(part))
            return self.number_on(lane, found[-1])

        return pickled(value, what, refer, arrays), found


def _plain(op: Op, attrs: dict[str, Any]) -> bytes | None:
    try:
        return pickle.dumps(attrs, 5) if attrs else None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(f"{op.name}: an attribute cannot be sent: {error}") from None
