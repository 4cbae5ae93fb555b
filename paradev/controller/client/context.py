"""A controller's tensors, which stay on the workers, and its ops, turned into instructions."""

from __future__ import annotations

import contextlib
import logging
import math
import numbers
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives.catalog import COLLECTIVES
from paradev.controller.client import outs
from paradev.controller.client.lanes import Lane, Request, Stretch, Workers
from paradev.controller.client.queues import RemoteOp, RemoteQueue, Turns
from paradev.controller.client.session import Session
from paradev.controller.pickling import kernels_for, pickled
from paradev.controller.protocol import ALWAYS, DEVICE, Form, Greeting
from paradev.core.dispatch import (
    WEAK_SCALARS,
    Dispatcher,
    DTypes,
    PerThread,
    active,
    array_of,
    attr_key,
    collective_dtypes,
)
from paradev.core.pending import CancellationToken, PendingOp, checked_token
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.op_queue import Executor, OpQueue, queue_of
from paradev.graph.runtime.kernel import GraphKernel
from paradev.graph.tracing.captures import Guards, guards_of_copies
from paradev.ops import kernels, registry
from paradev.ops.kernels import Attrs
from paradev.ops.numpy_calls import NumpyCall, Result
from paradev.ops.registry import Kernel, Op
from paradev.status import InvalidArgumentError, Status, StatusError
from paradev.values.arrays import Array
from paradev.values.nests import Nest, OpenNest
from paradev.values.records import is_record

H = TypeVar("H", bound=Hashable)

NUMPY = Op("numpy", NumpyCall.__call__, None)
"""Stands among the `packers` for every numpy call that has no op."""

_EACH = "device.unpack(t) gives each of them."
_REPR_SECONDS = 0.5
_INLINE_BYTES = 16 << 10  # Up to here, values ride in the batch that all workers get.
_DEAREST_GUARD = 2000  # About 1 MiB. Each use of the op pays for it.


class RemoteTensor(ParallelTensor):
    """A number, under which each worker keeps its component until this handle goes."""

    # Python would swallow a Ctrl-C that struck in a finaliser, so this one runs no bytecode.
    __slots__ = ("__del__", "_forms", "_number", "_serial", "_stretch")

    _context: ControllerContext
    _serial: int
    """The serial of the instruction that makes it, once that has been queued."""

    def __init__(
        self, context: ControllerContext, stretch: Stretch, dtype: np.dtype | None
    ) -> None:
        self._stretch, self._number = stretch, next(context.session.tensor_numbers)
        self._context, self._value, self._dtype = context, None, dtype
        self._forms: dict[int, Form] | None = None
        self.__del__ = MethodType(stretch.lane.free, self._number)

    def _wait(self) -> Array:
        members = self._context.workers.members
        sender = members[0]
        request = self._ask("read", sender)
        replies = zip(members, request.results(), strict=True)
        found = {member: reply for member, reply in replies if reply}
        if len(set(found.values())) != 1:
            raise InvalidArgumentError(
                f"the components of this tensor differ, so it has no one value. {_EACH}"
            )
        if sender not in found:
            sender = next(iter(found))
            request = self._ask("read", sender)
            request.results()
        return request.arrays[sender][0]

    @property
    def dtype(self) -> np.dtype:
        if self._dtype is None:
            self._dtype = self._common("dtype", [dtype for dtype, _ in self._components()])
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._common("shape", [shape for _, shape in self._components()])

    @property
    def ndim(self) -> int:
        return self._common("ndim", [len(shape) for _, shape in self._components()])

    @property
    def size(self) -> int:
        return self._common("size", [math.prod(shape) for _, shape in self._components()])

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._common("length", [shape[0] for _, shape in self._components()])

    def __repr__(self) -> str:
        """Lists the shapes, which show that `sum()` is each component's and not the whole's."""
        shapes = self._shapes_at_hand()
        dtype = "" if self._dtype is None else f"dtype={self._dtype}, "
        state = "failed, " if self._has_failed() else "" if shapes else "pending, "
        listed = f", shapes {_listed(shapes)}" if shapes else ""
        return f"ParallelTensor({state}{dtype}on {self._context.size} ranks{listed})"

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for _, shape in self._components())

    def _has_failed(self) -> bool:
        return getattr(self, "_serial", 0) >= self._stretch.failed_at

    def _shapes_at_hand(self) -> list[object]:
        """Gives the shapes if they come in a moment. Any failure is left to be raised later."""
        workers, lane = self._context.workers, self._stretch.lane
        members = workers.members
        is_usable = not (workers.is_closed or self._has_failed()) and lane.unfinished < lane.limit
        is_usable &= workers.session.dead.isdisjoint(members)
        if self._forms is None and is_usable and hasattr(self, "_serial"):
            with contextlib.suppress(StatusError):
                request = lane.request("repr", "describe", (self._number,), kept=self)
                request.wait(_REPR_SECONDS, has_deadline=False, outlasts_deaths=True)
                if request.replies.keys() >= set(members):
                    self._forms = dict(request.replies)
        forms = [self._forms[member] for member in members] if self._forms else []
        return [form[1] if isinstance(form, tuple) else form for form in forms]

    def _components(self) -> list[tuple[np.dtype, tuple[int, ...]]]:
        """Gives the dtype and shape of each."""
        self._context.check_open()
        if self._forms is None:
            found = self._ask("describe").results()
            self._forms = dict(zip(self._context.workers.members, found, strict=True))
        forms = [self._forms[member] for member in self._context.workers.members]
        for form in forms:
            if isinstance(form, str):
                packing.refuse_object(form)
        return [form for form in forms if isinstance(form, tuple)]

    def _ask(self, handler: str, *arguments: object) -> Request:
        lane = self._context.thread.queue.lane()
        number = self._context.number_on(lane, self)
        return lane.request("reading a tensor", handler, (number, *arguments), kept=self)

    def _common(self, what: str, found: list[H]) -> H:
        if len(set(found)) != 1:
            raise InvalidArgumentError(
                f"the components of this tensor differ in {what} ({_listed(found)}). {_EACH}"
            )
        return found[0]


class _Encoded(NamedTuple):
    """An op as an instruction, with the tensors that it will make and those that it uses."""

    handler: str
    arguments: tuple[object, ...]
    outputs: list[RemoteTensor]
    result: object
    used: Sequence[object]


class _PerThread(PerThread):
    def __init__(self, queue: RemoteQueue, session: Session) -> None:
        self.queue = queue
        session.users.add(threading.current_thread())


class ControllerContext(Dispatcher):
    """The dispatcher of a controller. It checks each op, and queues it on the thread's lane.

    It owns the device's queues, and the turn among its lanes. An op's outputs are numbered here, so
    a pipelined op waits for no reply. Any thread may issue ops. The set of queues changes under the
    session's lock.
    """

    thread: _PerThread
    is_controller = has_objects = True

    def __init__(
        self,
        session: Session,
        number: int,
        members: list[int],
        greeting: Greeting,
        packers: Mapping[Op, Kernel],
    ) -> None:
        """`packers` has the controller's own kernel for each op of `packing`."""
        super().__init__(options=greeting.options)
        self.session, self._packers = session, packers
        self.workers = Workers(
            session, number, members, lambda: self.run_scopes.current.timeout or greeting.timeout
        )
        self.own_queue = RemoteQueue(self.workers, greeting.switches)
        self.queues: dict[OpQueue, RemoteQueue] = {}
        """Those of the users' executors."""
        self.thread = _PerThread(self.own_queue, session)
        self.turns = Turns(self.workers.lanes[0])
        self.is_aborted = False
        self.borrowers: dict[Lane, int] = {}
        """Other devices' lanes, and the last instruction on each that copies a tensor of ours."""
        self._kernels_sent: dict[Lane, int] = {}
        self._guards: weakref.WeakKeyDictionary[Op, Guards] = weakref.WeakKeyDictionary()
        kernels.dispatchers.add(self)

    def check_open(self) -> None:
        self.workers.check_open()

    @property
    def size(self) -> int:
        return len(self.workers.members)

    def run_graph(
        self, op: Op, inputs: Sequence[ParallelTensor], communicates: bool, direct: object
    ) -> object:
        # A pipelined op has a number anyway, and need not be waited for.
        return super().run_graph(
            op, inputs, communicates and not self.thread.queue.is_pipelined, None
        )

    @contextlib.contextmanager
    def using(self, executor: object) -> Iterator[None]:
        """Gives this thread the executor's queue, and takes back the lanes of spent ones."""
        self.check_open()
        local, outer = queue_of(executor), self.thread.queue
        with self.session.lock:
            for old, queue in list(self.queues.items()):
                if old.is_stopped and queue.is_spent:
                    self.workers.spare_lanes += self.queues.pop(old).lanes
                    queue.leave_executor()
            if local not in self.queues:
                self.queues[local] = RemoteQueue(self.workers, local.settings)
                self.queues[local].is_stopped = local.is_stopped
                assert isinstance(executor, Executor)
                self.queues[local].join_executor(executor)
        self.thread.queue = self.queues[local]
        try:
            yield
        finally:
            self.thread.queue = outer

    def send_kernels(self, lane: Lane) -> None:
        """Gives the workers the kernels that this process has registered, if any are new."""
        if self._kernels_sent.get(lane, 0) != (version := kernels.version):
            sent = kernels_for(self.options.device_type)
            lane.enqueue("register_kernel", "borrow_kernels", (sent,), ALWAYS)
            self._kernels_sent[lane] = version

    def number_on(self, lane: Lane, tensor: ParallelTensor) -> int:
        """Gives the number of an input of the lane's next instruction, which must keep it alive.

        A lane's order says nothing of a tensor from another, nor of one from before a failure.
        """
        if not isinstance(tensor, RemoteTensor):
            tensor._wait()  # Such as a traced tensor, which says what is wrong.
            raise InvalidArgumentError("this tensor is not of the controller's device")
        if tensor._stretch is not lane.stretch:
            tensor._stretch.settle(tensor._serial)
        return tensor._number

    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        if not isinstance(value, RemoteTensor) or value._context.session is not self.session:
            return self.upload("tensor", [[array_of(value, dtype, copy=None)]])[0]
        value._context.check_open()
        if not set(self.workers.members) <= set(value._context.workers.members):
            raise InvalidArgumentError(
                "a tensor of another device has no component on some of this device's ranks"
            )
        lane = self.thread.queue.lane()
        wanted = None if dtype is None else array_of([], dtype).dtype
        copy = RemoteTensor(self, lane.stretch, value._dtype if wanted is None else wanted)
        arguments = copy._number, self.number_on(lane, value), wanted
        if self.thread.queue.is_pipelined:
            copy._serial = lane.enqueue("tensor", "copy", arguments, kept=value)
            value._context.borrowers[lane] = copy._serial
        else:
            request = lane.request("tensor", "copy", arguments, kept=value)
            copy._serial = request.serial
            request.results()
        return copy

    def upload(self, what: str, parts: list[list[Array]]) -> list[RemoteTensor]:
        """Makes a tensor of each array. `parts` has one list for all ranks, or one for each."""
        lane, members = self.thread.queue.lane(), self.workers.members
        tensors = [RemoteTensor(self, lane.stretch, array.dtype) for array in parts[0]]
        numbers = [tensor._number for tensor in tensors]
        by_member = dict(zip(members, parts * len(members), strict=False))
        if sum(array.nbytes for part in parts for array in part) > _INLINE_BYTES:
            serial = lane.upload(what, numbers, by_member)
        else:
            copies = [[array.copy() for array in part] for part in parts]
            inline = copies[0] if len(parts) == 1 else dict(zip(members, copies, strict=True))
            serial = lane.enqueue(what, "receive", (numbers, inline))
        for index, tensor in enumerate(tensors):
            tensor._serial = serial
            tensor._forms = {
                m: (part[index].dtype, part[index].shape) for m, part in by_member.items()
            }
        return tensors

    def run_packing(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        return self._packers[op](self, *inputs, **attrs)

    def run_numpy(self, call: NumpyCall, inputs: Sequence[ParallelTensor]) -> Result:
        result: Result = self._packers[NUMPY](self, inputs, call)
        return result

    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        queue = self.thread.queue
        # A built-in op that has been checked on these dtypes needs only its inputs' numbers.
        if op.is_builtin and op.output_count == 1 and not op.takes_context:
            lane = queue.lane()
            stretch = lane.stretch
            encoded: list[object] = []
            key: list[object] = [op, *attr_key(attrs)] if attrs else [op]
            for x in inputs:
                if type(x) is RemoteTensor and x._stretch is stretch:
                    encoded.append(x._number)
                    key.append(x._dtype)
                elif type(x) in WEAK_SCALARS:
                    encoded.append((x,))
                    key.append(type(x))
                else:
                    break
            else:
                if (found := self.kernels.get(tuple(key))) and found[1]:
                    output = RemoteTensor(self, stretch, found[1][0])
                    arguments = op.name, output._number, encoded, _plain(op, attrs)
                    if queue.is_pipelined:
                        output._serial = lane.enqueue(op.name, "apply", arguments)
                    else:
                        request = lane.request(op.name, "apply", arguments)
                        output._serial = request.serial
                        request.results()
                    return output
        return self._issue(op, inputs, attrs, replies=not queue.is_pipelined)

    def run_for_all(
        self,
        op: Op | str,
        inputs: Sequence[object],
        attrs: Attrs,
        start: bool,
        token: CancellationToken | None,
    ) -> object:
        op, token = op if isinstance(op, Op) else registry.find(op), checked_token(token)
        replies = start or token is not None or not self.thread.queue.is_async
        return self._issue(op, inputs, attrs, replies=replies, start=start, token=token)

    def run_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> object:
        deliver = self._checked_collective(op, x, attrs)
        attrs = {**attrs, "out": None, "name": name, "timeout": timeout}
        if deliver and callable(attrs.get("op")):  # Without out=, the device makes ops of it.
            return deliver(getattr(self.device, op.name)(x, **attrs))
        if deliver:
            return deliver(self._issue(op, (x,), attrs, replies=True))
        return self._issue(op, (x,), attrs, replies=not self.thread.queue.is_pipelined)

    def start_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> PendingOp:
        if active.tracer:
            return super().start_collective(op, x, name, timeout, attrs)
        try:
            if deliver := self._checked_collective(op, x, attrs):
                attrs = {**attrs, "out": None}
            if deliver and callable(attrs.get("op")):
                method = getattr(self.device, op.name)
                pending: PendingOp = method(x, **attrs, name=name, timeout=timeout, wait=False)
            else:
                pending = super().start_collective(op, x, name, timeout, attrs)
        except InvalidArgumentError as error:
            return self.refused(op.name, error)
        if isinstance(pending, RemoteOp):
            pending._request.is_call = True
        return outs.Delivery(pending, deliver) if deliver else pending

    def refused(self, what: str, error: InvalidArgumentError) -> PendingOp:
        """Gives an op that fails at its join, or else at a sync or a close, as on a rank."""
        queue = self.thread.queue
        request = queue.lane().request(what, "refuse", (Status(error.code, error.message),), ALWAYS)
        queue.uncollected[request], request.is_call = None, True
        return RemoteOp(request, None, queue.uncollected)

    def except_on_first(self, value: object) -> object:
        lane = self.thread.queue.lane()
        tensors = present(OpenNest(value))
        numbers = [self.number_on(lane, tensor) for tensor in tensors]
        serial = lane.enqueue("scan", "withhold", (numbers,))
        for tensor in tensors:
            tensor._serial, tensor._forms = serial, None
        return value

    def _checked_collective(
        self, op: Op, x: object, attrs: Attrs
    ) -> Callable[[object], object] | None:
        """Refuses what only a rank can do. With `out`, gives what brings the result there."""
        self.check_open()
        leaves = COLLECTIVES[op.name].nest_of(x, attrs).leaves
        if any(map(is_record, leaves)):
            raise InvalidArgumentError(
                f"{op.name}: to gather dataclasses in a nest, pass parts=True"
            )
        if not all(isinstance(leaf, ParallelTensor | None) for leaf in leaves):
            raise InvalidArgumentError(
                f"{op.name}: a controller has no component of its own, so its collectives take "
                "tensors, not plain values. Make one with device.pack, shard or mirror."
            )
        if attrs.get("in_place"):
            raise InvalidArgumentError(
                f"{op.name}: with in_place=True, the value must be a writable array, and a tensor "
                "never changes. Assign the result, or reduce arrays inside device.run."
            )
        if (out := attrs.get("out")) is None:
            return None
        record, members = COLLECTIVES[op.name], self.workers.members
        is_shared = not (record.splits or record.scans)
        items = [out] * self.size if is_shared else outs.one_for_each(out, self.size, op.name)
        by_member = dict(zip(members, items, strict=True))

        def deliver(result: object) -> object:
            is_common = is_shared and not record.to_root
            found: Any = self._packers[packing.UNPACK](self, result, is_common)
            outs.write([by_member[m] for m in self.workers.members][: len(found)], found)
            return out

        return deliver

    def _issue(
        self,
        op: Op,
        inputs: Sequence[object],
        attrs: Attrs,
        *,
        replies: bool,
        start: bool = False,
        token: CancellationToken | None = None,
    ) -> object:
        """Queues any op. With `replies` its failure is its own, and it is awaited or started."""
        queue = self.thread.queue
        lane = queue.lane()
        self.send_kernels(lane)
        encode = self._encode_collective if op.is_collective else self._encode
        handler, arguments, outputs, result, used = encode(lane, op, inputs, attrs)
        # Other lanes free their tensors in their own time. This one's last as long as `used`.
        kept = op, [x for x in used if isinstance(x, RemoteTensor) and x._stretch.lane is not lane]

        def send(mode: int) -> tuple[Request | None, int]:
            if not replies:
                return None, lane.enqueue(op.name, handler, arguments, mode, kept)
            request = lane.request(op.name, handler, arguments, mode, kept, token)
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
            found = request.results()
            if found[0] and found.count(found[0]) == len(found):
                for tensor, dtype in zip(outputs, found[0], strict=True):
                    tensor._dtype = dtype
        return result

    def _encode(self, lane: Lane, op: Op, inputs: Sequence[object], attrs: Attrs) -> _Encoded:
        inputs = self.place_all(op, inputs)
        dtypes = self.checked_dtypes(op, inputs, attrs)
        encoded = [(x,) if type(x) in WEAK_SCALARS else self.number_on(lane, x) for x in inputs]
        if not op.is_builtin:
            self._check_sent_variables(op)
        key = op.name if op.is_builtin else self.session.key_of(op, self.workers.members)
        outputs = self._new_tensors(lane, op.output_count, dtypes)
        data, kept = self.pickle(lane, attrs, f"an attribute of {op.name}") if attrs else (b"", [])
        arguments = key, [tensor._number for tensor in outputs], encoded, data
        result = outputs[0] if op.output_count == 1 else tuple(outputs) or None
        return _Encoded("issue", arguments, outputs, result, [*inputs, *kept])

    def _encode_collective(
        self, lane: Lane, op: Op, inputs: Sequence[object], attrs: Attrs
    ) -> _Encoded:
        nests = self.placed_nests(op, inputs, attrs)
        placed = [nest.rebuild(nest.leaves) for nest in nests]
        form = OpenNest(_result_form(op, placed[0], attrs, self.size) if placed else None)
        models = present(form)
        known = collective_dtypes(op, models, attrs) if models else None
        outputs = self._new_tensors(lane, len(models), known)
        result = refilled(form, outputs)
        bare = [nest.bare(nest.leaves) for nest in nests]
        data, kept = self.pickle(lane, (bare, attrs), f"an argument of {op.name}")
        arguments = op.name, [tensor._number for tensor in outputs], data
        return _Encoded("collective", arguments, outputs, result, kept)

    def _new_tensors(self, lane: Lane, count: int, dtypes: DTypes | None) -> list[RemoteTensor]:
        return [
            RemoteTensor(self, lane.stretch, dtypes[i] if dtypes else None) for i in range(count)
        ]

    def _check_sent_variables(self, op: Op) -> None:
        """Warns when a variable has changed of which the workers' kernel has an older copy.

        Sending the kernel again would be no cure: it would wipe what the kernel keeps there.
        """
        if op not in self._guards:
            ops = op.kernel.ops() if isinstance(op.kernel, GraphKernel) else {op}
            own = [k.function for each in ops if each.is_users for k in kernels.all_of(each)]
            found = guards_of_copies(own)
            self._guards[op] = Guards(guard for guard in found if guard.cost < _DEAREST_GUARD)
        elif not self._guards[op].hold() and (broken := self._guards[op].first_broken()):
            self._guards[op] = Guards([])
            logging.getLogger("paradev").warning(
                "paradev: %s has changed since the op %s was sent to the workers, which go on with "
                "the old value. Pass it as an input or an attribute.",
                *(broken.name, op.name),
            )

    def pickle(
        self, lane: Lane, value: object, what: str, arrays: list[Array] | None = None
    ) -> tuple[bytes, list[ParallelTensor]]:
        """Pickles a value for the workers, and also gives the tensors to which it refers."""
        found: list[ParallelTensor] = []

        def refer(part: object) -> int | None:
            if not isinstance(part, ParallelTensor):
                return DEVICE if part is self.device else None
            self.check_read(part, f"sending it as {what}")
            found.append(part if part._context is self else self.copy_of(part))
            return self.number_on(lane, found[-1])

        return pickled(value, what, refer, arrays), found


def _plain(op: Op, attrs: Attrs) -> bytes | None:
    try:
        return pickle.dumps(attrs, 5) if attrs else None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(f"{op.name}: an attribute cannot be sent: {error}") from None


def _listed(found: Sequence[object]) -> str:
    return ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")


def _result_form(op: Op, x: Any, attrs: Attrs, size: int) -> object:
    """Gives a nest like a collective's result. Each of its tensors has one dtype on all ranks."""
    collective = COLLECTIVES[op.name]
    form = collective.result_form(x, attrs, size)
    if collective.takes_parts(attrs):
        first, *others = nests = list(map(OpenNest, x))
        if any((nest.keys, nest.statics) != (first.keys, first.statics) for nest in others):
            raise InvalidArgumentError(f"{op.name}: the items must have the same nesting")
        if len({tuple(getattr(t, "_dtype", None) for t in nest.leaves) for nest in nests}) > 1:
            raise InvalidArgumentError(f"{op.name}: the items must have the same dtypes")
    return form


def present(nest: Nest) -> list[Any]:
    """Lists the leaves that are not None."""
    return [leaf for leaf in nest.leaves if leaf is not None]


def refilled(nest: Nest, leaves: Sequence[object]) -> object:
    """Rebuilds a nest, with these in place of the leaves that `present` gives."""
    remaining = iter(leaves)
    return nest.map(lambda leaf: None if leaf is None else next(remaining))
