"""How a device's ops are issued on a rank: in place or through a queue, and in what order."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives.call import Call, Caller, Origin
from paradev.collectives.catalog import COLLECTIVES
from paradev.collectives.group import Group
from paradev.collectives.membership import Membership
from paradev.config.settings import DeviceOptions, ExecutorSettings, Placement
from paradev.core.dispatch import (
    WEAK_SCALARS,
    Dispatcher,
    DTypes,
    active,
    array_of,
    attr_key,
    collective_dtypes,
    known_dtype,
    refuse_in_trace,
)
from paradev.core.pending import CancellationToken, FinishedOp, PendingOp, checked_token
from paradev.core.tensor import ParallelTensor
from paradev.executor.invocation import Invocation, LocalOp, Runtime, ThreadState
from paradev.executor.op_queue import Entry, OpQueue, Placeholder, note_unseen, queue_of
from paradev.executor.pending_calls import PendingCall
from paradev.ops import kernels, registry
from paradev.ops.device_types import DeviceType, on_host
from paradev.ops.kernels import NUMPY_REFUSALS, Attrs, Target, refusal
from paradev.ops.numpy_calls import NumpyCall, Result
from paradev.ops.plugins import libraries
from paradev.ops.registry import Op
from paradev.process.frames import call_site
from paradev.status import (
    CancelledError,
    Code,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
)
from paradev.transport import lifetime
from paradev.transport.exit_hook import is_failure
from paradev.values.arrays import Array
from paradev.values.nests import Nest, OpenNest

T = TypeVar("T")


class Context(Dispatcher):
    """The dispatcher of a rank. It owns the device's queues, pair calls, membership and parts.

    Ranks stay in step by one rule: an op that reports for all takes its number among the
    collectives in the order in which it was issued, even if it is refused, cancelled or dropped.
    So a collective first waits for the calling thread's queue, and a refusal leaves a mark there.

    Any thread may issue ops, and `thread` holds each one's queue and running op. There is no lock
    here: a queue has its own, and the group is under the hub's.
    """

    thread: ThreadState
    tensor_type = ParallelTensor

    def __init__(
        self, group: Group, switches: ExecutorSettings, options: DeviceOptions, target: Target
    ) -> None:
        super().__init__(options=options)
        self.group, self.target = group, target
        self.children: list[Context] = []
        self.parent: Context | None = None
        self._own_queue = OpQueue(switches)
        self._queues = {self._own_queue}
        self.thread = ThreadState(self._own_queue)
        self.runtime = Runtime(self, group, self.thread, target, self.wrap)
        self._is_closing = False
        self.items_mapped = 0
        """A sign of life in a map, which makes no collectives while its items run."""
        thread = self.thread
        caller = Caller(
            is_busy=lambda: not thread.queue.is_clear or thread.running,
            timeout=lambda: self.run_scopes.current.timeout,
            is_cancelled=lambda: thread.running and thread.running.is_cancelled(),
            has_queued=lambda: any(queue.unfinished for queue in list(self._queues)),
        )
        group.line.ticket_type = PendingCall
        self.pairs = group.serve(caller, self.wrap)
        self.membership = Membership(group, self.blocking, self.drain)
        kernels.dispatchers.add(self)
        lifetime.enrol(self)

    @property
    def rank(self) -> int:
        return self.group.view.rank

    @property
    def size(self) -> int:
        return self.group.view.size

    def fail_collective(self, name: str, error: Exception) -> None:
        def fail(call: Call) -> NoReturn:
            raise error

        self.blocking(name, fail)

    def wrap(self, array: Array) -> ParallelTensor:
        return ParallelTensor(self, array)

    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        self.group.check_open()
        return ParallelTensor(self, array_of(value, dtype))

    def name_for(self, op: Op) -> str:
        if op.takes_buffers:
            return str(self.device.name)
        return f"{self.device.name.rpartition('/')[0]}/device:{op.device_type}:0"

    def check_open(self) -> None:
        self.group.check_open()

    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        # A built-in op that has been checked on these dtypes goes straight to its kernel.
        if self.thread.queue.is_direct and op.is_builtin:
            values: list[object] = []
            key: list[object] = [op, *attr_key(attrs)] if attrs else [op]
            for x in inputs:
                if type(x) is ParallelTensor:
                    value = x._value
                    if value is None or x._context is not self:
                        break
                    values.append(value)
                    key.append(value.dtype)
                elif type(x) in WEAK_SCALARS:
                    values.append(x)
                    key.append(type(x))
                else:
                    break
            else:
                if found := self.kernels.get(tuple(key)):
                    try:
                        result = found[0](*values, **attrs) if attrs else found[0](*values)
                    except BaseException as error:
                        self.runtime.count_failure()
                        if isinstance(error, NUMPY_REFUSALS):
                            raise refusal(op, values, error) from None
                        raise
                    return ParallelTensor(
                        self, result if type(result) is np.ndarray else np.asarray(result)
                    )
        return self.issue(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)

    def run_for_all(
        self,
        op: Op | str,
        inputs: Sequence[object],
        attrs: Attrs,
        start: bool,
        token: CancellationToken | None,
    ) -> object:
        return self.issue(op, inputs, attrs, reports_for_all=True, start=start, token=token)

    def run_graph(
        self,
        op: Op,
        inputs: Sequence[ParallelTensor],
        communicates: bool,
        direct: Callable[..., Sequence[Array]] | None,
    ) -> object:
        if direct and self.thread.queue.is_direct:
            values = [x._value for x in inputs if x._value is not None]
            if len(values) == len(inputs):
                self.group.check_open()
                try:
                    results = direct(self, values)
                except BaseException:
                    self.runtime.count_failure()
                    raise
                outputs = tuple([ParallelTensor(self, np.asarray(result)) for result in results])
                return outputs[0] if len(outputs) == 1 else outputs
        return self.issue(
            op, inputs, {}, reports_for_all=communicates or not self.thread.queue.streaming
        )

    def run_numpy(
        self, call: NumpyCall, inputs: Sequence[ParallelTensor], reports_for_all: bool | None = None
    ) -> Result:
        queue, results = self.thread.queue, list[Result]()
        if queue.unfinished:
            self._wait_for_turn(call.name, None)
        op = call.op(lambda *values: results.append(call(*values)))
        reports_for_all = not queue.streaming if reports_for_all is None else reports_for_all
        self.issue(op, inputs, {}, reports_for_all=reports_for_all, may_queue=False)
        return results[0].with_arrays(list(map(self.wrap, results[0].arrays)))

    def run_node(self, op: Op, values: Sequence[Any], attrs: Attrs, name: str) -> list[Any]:
        """Runs a graph's node inside the graph's kernel, on values where they lie."""
        tensors = [x if type(x) in WEAK_SCALARS else self.tensor_type(self, x) for x in values]
        invocation, _ = self._prepare(op, tensors, attrs, False, None)
        invocation.node_name, outputs = name, invocation.outputs
        invocation.run()
        return [tensor._stored() for tensor in outputs]

    @property
    def is_in_kernel(self) -> bool:
        """Whether the calling thread is running the kernel of an op."""
        return self.thread.running is not None

    def issue(
        self,
        op: Op | str,
        inputs: Sequence[object],
        attrs: Attrs,
        *,
        reports_for_all: bool,
        start: bool = False,
        token: CancellationToken | None = None,
        may_queue: bool = True,
    ) -> Any:
        """Checks an op, and then runs it on this thread or queues it."""
        group, queue, is_in_kernel = self.group, self.thread.queue, self.thread.running is not None
        group.check_open()
        if is_in_kernel and start:
            raise FailedPreconditionError("a kernel cannot start ops: they would queue behind it")
        is_queued = start or (may_queue and queue.is_async and not is_in_kernel)
        takes_number = reports_for_all and not is_in_kernel
        try:
            op = op if isinstance(op, Op) else registry.find(op)
            if op.is_collective and (barred := group.gate.thread.barred_because):
                takes_number = False
                raise FailedPreconditionError(barred)
            takes_number = takes_number or op.is_collective
            if not is_in_kernel:
                queue.check_usable()
            checked_token(token)
            prepare = self._prepare_collective if op.is_collective else self._prepare
            invocation, result = prepare(op, inputs, attrs, takes_number, token)
            if is_queued:
                invocation.freeze(Origin(group.calling_thread(), call_site()))
                self._enqueue(invocation)
            elif queue.unfinished:
                self._wait_for_turn(op.name, attrs.get("timeout") if op.is_collective else None)
        except BaseException as error:
            self._refuse(op.name if isinstance(op, Op) else str(op), error, takes_number, is_queued)
            raise
        if not is_queued:
            invocation.run()
            return invocation.result if result is None else result
        if start:
            return LocalOp(invocation, result)
        return LocalOp(invocation, result).join() if result is None and op.is_collective else result

    def reject(self, name: str, error: Exception) -> NoReturn:
        self.group.check_open()
        queue = self.thread.queue
        self._refuse(name, error, not queue.streaming and not self.thread.running, queue.is_async)
        raise error from None

    def run_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> object:
        # Where dispatching could make no difference, tensors take the shorter way too.
        if (
            type(x) is not np.ndarray
            and (self.thread.queue.is_async or self.policy is not Placement.SILENT)
            and attrs.get("out") is None
            and _holds_only_tensors(x)
        ):
            attrs = {**attrs, "name": name, "timeout": timeout}
            return self.issue(op, (x,), attrs, reports_for_all=True)
        return self.blocking(
            op.name, lambda call: op.kernel(call, self.wrap, x, **attrs), name, timeout
        )

    def start_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> PendingOp:
        inputs = () if op.name == "barrier" else (x,)
        if active.tracer or (active.stack and inputs and _may_be_followed(x)):
            # Interpreters need the result, and only an op can promise one.
            is_op = attrs.get("out") is None and not attrs.get("in_place")
            if not inputs or (is_op and _holds_only_tensors(x)):
                return super().start_collective(op, x, name, timeout, attrs)
            return FinishedOp(self.collective(op, x, name, timeout, **attrs))

        def body(call: Call) -> object:
            return op.kernel(call, self.wrap, *inputs, **attrs)

        group, queue = self.group, self.thread.queue
        if self.thread.running or group.calls.is_inside:
            return FinishedOp(self.blocking(op.name, body, name, timeout))
        group.check_open()
        if barred := group.gate.thread.barred_because or group.gate.barred_because:
            raise FailedPreconditionError(barred)
        pending = PendingCall(group.line, op.name, call_site())
        pending.thread = group.calling_thread()

        def unless_poisoned(poison: Entry | None, call: Call) -> object:
            if poison:
                poison.raise_error()
            return body(call)

        def enter_line() -> None:
            work = partial(unless_poisoned, queue.poison)
            pending.work = partial(group.run_issued, op.name, work, name, timeout)
            group.issue(pending)

        if queue.unfinished:
            self._enqueue(Placeholder(enter_line), waits_for_room=False)
        else:
            enter_line()
        return pending

    def blocking(
        self,
        kind: str,
        body: Callable[[Call], T],
        name: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Runs a collective on this thread, after all that is queued."""
        refuse_in_trace(kind)
        if barred := self.group.gate.thread.barred_because:
            raise FailedPreconditionError(barred)
        outer, queue = self.thread.running, self.thread.queue
        if outer:
            return self.group.run(kind, body, name=name, timeout=timeout, origin=outer.inner_origin)
        if queue.unfinished or queue.poison:
            self.group.check_open()
            try:
                self._wait_for_turn(kind, timeout)
                if poison := queue.poison:
                    poison.raise_error()
            except BaseException as error:
                self._refuse(kind, error, takes_number=True, is_queued=True)
                raise
        return self.group.run(kind, body, name=name, timeout=timeout)

    def family(self) -> list[Context]:
        """Lists this device and its parts at any depth, if open, in an order that ranks share."""
        if self.group.closed_because:
            return []
        found = [self]
        for child in self.children:
            found += child.family()
        return found

    @contextlib.contextmanager
    def using(self, executor: object) -> Iterator[None]:
        """Changes this thread's queue. Each runs out first, so collectives keep their order."""
        self.group.check_open()
        inner, outer = queue_of(executor), self.thread.queue
        if self.thread.running:
            raise FailedPreconditionError("a kernel cannot change executors: its ops run in place")
        self._queues.difference_update([old for old in list(self._queues) if old.is_spent])
        self._queues.add(inner)
        if self.thread.has_queued:  # Other threads' ops are no reason to wait.
            outer.drain()
        self.thread.queue = inner
        self.group.gate.note_queued()
        try:
            yield
        except Exception:  # Ctrl-C and sys.exit do not wait.
            inner.drain()
            raise
        else:
            inner.drain()
        finally:
            self.thread.queue = outer
            self.group.gate.note_queued()

    def drain(self) -> None:
        """Waits for the ops of all executors, and for the pending collectives."""
        self.group.check_open()
        self._drain_queues()

    def sync(self) -> None:
        """Waits for this thread's queue and the pending collectives, and raises what is unseen."""
        self.group.check_open()
        self.thread.queue.sync()
        self.group.line.drain()
        self._raise_unseen()

    def finish_turn(self) -> None:
        """Does a `sync`, and then joins the receives that this turn of a loop has issued."""
        self.sync()
        for posted in self.pairs.postings.of_turn():
            posted.finish()
            self._raise_unseen()

    def cancel_pending(self, reason: str) -> None:
        """Ends what is pending, once an abort has told the peers to expect none of it."""
        line = self.group.line
        self.thread.queue.drain()  # Calls may still enter the line from there.
        with self.group.hub.lock:
            cancelled = [*line.unseen, *line.tickets]
            line.drop_all(reason)
        line.drain()
        line.take_unseen()
        for ticket in cancelled:
            if ticket.error is not None:
                cause, ticket.error = ticket.error, CancelledError(f"{ticket.kind} {reason}")
                ticket.error.__cause__ = cause

    def _raise_unseen(self) -> None:
        if errors := self.group.line.take_unseen():
            note_unseen(errors)
            raise errors[0]

    def end(self, ending: BaseException | None) -> None:
        """Closes the device. After an exception, pending ops are cancelled and not waited for."""
        if self._is_closing:
            return
        self._is_closing = True
        with contextlib.ExitStack() as stack:  # runs last to first, whatever raises
            stack.callback(self._let_go)
            stack.callback(self.runtime.resources.free)
            stack.callback(self.runtime.steps.resources.free)
            stack.push(lambda _, error, __: self.group.depart(error if ending is None else ending))
            stack.callback(self.pairs.postings.drop, "was pending when the device closed")
            stack.callback(self._own_queue.stop)
            for child in self.children:
                stack.callback(child.end, ending)
            if ending is not None and is_failure(ending):
                note_unseen([ending, *self.group.line.take_unseen()])  # One may be the cause.
            else:
                self._drain_queues()
                for posted in () if self.group.closed_because else self.pairs.postings.all():
                    posted.poll()
                stack.callback(self._raise_unseen)
                for queue in list(self._queues):
                    stack.callback(queue.raise_uncollected)
                stack.callback(self._own_queue.shut_down)

    def disown(self) -> None:
        """Makes the device unusable in a forked child, without a word to the peers."""
        self._is_closing = True
        self.group.disown()
        self.kernels.clear()

    def _prepare(
        self,
        op: Op,
        inputs: Sequence[object],
        attrs: Attrs,
        takes_number: bool,
        token: CancellationToken | None,
    ) -> tuple[Invocation, object]:
        """Checks a compute op, and gives its invocation and the result that it promises."""
        inputs, chosen = self.place_all(op, inputs), op
        if self.target.plugin or kernels.has_choice(op):
            dtypes = [known_dtype(x) for x in inputs]
            # The variant is cached in place of the op, which so stays off the eager fast path.
            if all(dtype is not None for dtype in dtypes):
                chosen = self.target.choices(op, dtypes, attrs)[0]
        invocation = Invocation(self.runtime, op, inputs, attrs, takes_number, token)
        outputs = self._promise(
            invocation, op.output_count, self.checked_dtypes(chosen, inputs, attrs)
        )
        return invocation, outputs[0] if op.output_count == 1 else tuple(outputs) or None

    def _prepare_collective(
        self,
        op: Op,
        inputs: Sequence[object],
        attrs: Attrs,
        takes_number: bool,
        token: CancellationToken | None,
    ) -> tuple[Invocation, object]:
        """Does the same for a collective. The result is None if only running can tell its form."""
        nests = self.placed_nests(op, inputs, attrs)
        placed = [nest.rebuild(nest.leaves) for nest in nests]
        invocation = Invocation(self.runtime, op, placed, attrs, takes_number, token)
        leaves = nests[0].leaves if nests else []
        is_kept = COLLECTIVES[op.name].has_result(self.group.view.rank, attrs)
        if not leaves or not is_kept or attrs.get("parts") or any(x is None for x in leaves):
            return invocation, None
        known = collective_dtypes(op, leaves, attrs)
        return invocation, nests[0].rebuild(self._promise(invocation, len(leaves), known))

    def _promise(
        self, invocation: Invocation, count: int, dtypes: DTypes | None
    ) -> list[ParallelTensor]:
        """Makes the outputs, which get their values when the op has run."""
        for index in range(count):
            tensor = self.tensor_type(self, None)
            tensor._producer, tensor._dtype = invocation, dtypes[index] if dtypes else None
            invocation.outputs.append(tensor)
        return invocation.outputs

    def _let_go(self) -> None:
        self.clear_caches()
        lifetime.dismiss(self)
        if self.parent:
            self.parent.children.remove(self)
            self.parent.pairs.inherit(self.pairs)

    def _enqueue(self, entry: Entry, *, waits_for_room: bool = True) -> None:
        self.group.gate.note_queued()
        self.thread.has_queued = True
        self.thread.queue.put(entry, waits_for_room=waits_for_room)

    def _drain_queues(self) -> None:
        if not self.thread.running:
            for queue in list(self._queues):
                queue.drain()
            if not self.group.closed_because:
                self.group.line.drain()

    def _wait_for_turn(self, kind: str, timeout: object) -> None:
        """Waits for this thread's queue. A collective's deadline covers that wait too."""
        timeout = self.run_scopes.current.timeout if timeout is None else timeout

        def check(waited: float) -> None:
            if isinstance(timeout, numbers.Real) and 0 < float(timeout) < waited:
                rank = self.rank
                message = f"{kind} waited {timeout:g} s behind ops queued on rank {rank}"
                status = Status(Code.DEADLINE_EXCEEDED, message)
                failures = self.group.failures
                raise failures.stoppage_error(failures.abort(status, [rank]), kind)

        if not self.thread.running:
            self.thread.queue.drain(None if timeout is None else check)

    def _refuse(self, kind: str, error: BaseException, takes_number: bool, is_queued: bool) -> None:
        """Leaves the mark of an op that will not run, in its place among the collectives."""
        if active.tracer:  # The traced function fails as one op.
            return
        group, queue, site = self.group, self.thread.queue, call_site()
        is_interrupt = not isinstance(error, Exception)

        def fail(call: Call) -> None:
            raise error

        def enqueue(mark: Callable[[], None]) -> bool:
            if self.thread.running:
                return False
            with contextlib.suppress(FailedPreconditionError):  # from a queue that has stopped
                self._enqueue(Placeholder(mark), waits_for_room=not is_interrupt)
                return True
            return False

        if not takes_number:
            # Behind a failure, timing decides whether an op is refused or dropped. Neither counts.
            def count() -> None:
                if not queue.poison:
                    self.runtime.count_failure()

            if not (queue.unfinished and enqueue(count)):
                count()
        elif not group.failures.is_aborted():
            must_not_wait = is_queued or is_interrupt
            if not (must_not_wait and enqueue(lambda: group.skip(kind, error, site))):
                self._wait_for_turn(kind, None)
                group.run(kind, fail)


def _holds_only_tensors(x: object) -> bool:
    with contextlib.suppress(InvalidArgumentError):
        leaves = Nest(x).leaves
        return bool(leaves) and all(isinstance(leaf, ParallelTensor) for leaf in leaves)
    return False


def _may_be_followed(x: object) -> bool:
    """Whether a tape may care for a collective of this value. None stands for the root's."""
    with contextlib.suppress(InvalidArgumentError):
        leaves = OpenNest(x).leaves or [None]
        return any(isinstance(leaf, ParallelTensor | None) for leaf in leaves)
    return False


class PluginTensor(ParallelTensor):
    """A tensor in a plugin's memory. Whatever reads it gets a copy on the host.

    Its value is a `Buffer`, or an array of a dtype that the plugin cannot hold.
    """

    __slots__ = ()

    def _stored(self) -> Any:
        return super()._wait()

    def _wait(self) -> Array:
        array: Array = on_host(self._stored())
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._stored().shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._stored().size)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __repr__(self) -> str:
        if self._value is None:
            return super().__repr__()
        shown = repr(ParallelTensor(self._context, on_host(self._value)))
        return f"{shown[:-1]}, device_type={self._context.device.device_type})"


class PluginContext(Context):
    """A context that puts each new value in the plugin's memory, and has no fast path."""

    tensor_type = PluginTensor

    def __init__(
        self, group: Group, switches: ExecutorSettings, options: DeviceOptions, plugin: DeviceType
    ) -> None:
        target = Target(plugin, is_soft=options.placement is not Placement.EXPLICIT)
        super().__init__(group, switches, options, target)
        self._hold = plugin.hold

    def wrap(self, array: Array) -> ParallelTensor:
        return PluginTensor(self, self._hold(array))

    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        self.group.check_open()
        return self.wrap(array_of(value, dtype))

    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        return self.issue(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)


def open_context(group: Group, switches: ExecutorSettings, options: DeviceOptions) -> Context:
    """Makes a rank's context of the kind that the device type needs."""
    if plugin := libraries.device_type(options.device_type):
        return PluginContext(group, switches, options, plugin)
    return Context(group, switches, options, Target())
