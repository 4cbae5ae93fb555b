"""What a device owns on one rank, and how its ops run there."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from paradev.collectives.call import Call, Origin
from paradev.collectives.group import Group
from paradev.collectives.pairs import Pairs
from paradev.config.run_scopes import RunScopes
from paradev.config.settings import ExecutorSettings, Placement, RunSettings
from paradev.core.dispatch import (
    WEAK_SCALARS,
    Dispatcher,
    PerThread,
    active,
    array_of,
    attr_key,
    refuse_in_trace,
)
from paradev.core.pending import CancellationToken, checked_token
from paradev.core.tensor import ParallelTensor
from paradev.executor.local import Executor, queue_of
from paradev.executor.op_queue import Node, OpQueue
from paradev.executor.preparing import collective_task, compute_task, holds_only_tensors
from paradev.executor.step_scopes import Resources, StepScopes
from paradev.executor.invocation import LocalOp, Placeholder, Task
from paradev.ops import kernels, registry
from paradev.ops.registry import Op
from paradev.ops.running import NUMPY_REFUSALS, Target, refusal
from paradev.process.frames import call_site
from paradev.status import Code, FailedPreconditionError, Status
from paradev.transport import lifetime
from paradev.values.arrays import Array

T = TypeVar("T")


class _PerThread(PerThread):
    task: Task | None = None
    """The op whose kernel this thread is running."""
    has_queued = False
    barred_because: str | None = None
    """Why this thread may make no collectives."""

    def __init__(self, queue: OpQueue, run_scopes: RunScopes) -> None:
        self.queue, self._run_scopes = queue, run_scopes

    @property
    def run_options(self) -> RunSettings:
        """Inside a queued op, those under which it was issued."""
        return self._run_scopes.current


class Context(Dispatcher):
    thread: _PerThread
    target = Target()
    tensor_type = ParallelTensor

    def __init__(self, device: Any, group: Group, switches: ExecutorSettings) -> None:
        super().__init__(device)
        self.group = group
        self.pairs = Pairs(group, self.wrap)
        self.steps, self.resources = StepScopes(), Resources()
        self.children: list[Context] = []
        self.parent: Context | None = None
        self._own_queue = OpQueue(switches)
        self._queues = {self._own_queue}
        self.thread = _PerThread(self._own_queue, self.run_scopes)
        self._is_closing = False
        self.counts_failures = True
        group.may_express = lambda: (
            self.thread.queue.is_clear
            and not (self.thread.task or self.thread.barred_because or group.spectator)
        )
        group.call_timeout = lambda: self.run_scopes.current.timeout or group.timeout
        group.is_cancelled = lambda: bool(self.thread.task and self.thread.task.is_cancelled())
        kernels.dispatchers.add(self)
        lifetime.enrol(self)

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def size(self) -> int:
        return self.group.size

    def stop_express(self) -> None:
        self.group.stop_express()

    def fail_collective(self, name: str, error: Exception) -> None:
        def fail(call: Call) -> NoReturn:
            raise error

        self.blocking(name, fail)

    def wrap(self, array: Array) -> ParallelTensor:
        return ParallelTensor(self, array)

    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        self.group.check_open()
        return ParallelTensor(self, array_of(value, dtype))

    def stored(self, tensor: ParallelTensor) -> Any:
        """The value where it lies, once it is there."""
        return tensor._wait()

    def name_for(self, op: Op) -> str:
        if op.takes_buffers:
            return str(self.device.name)
        return f"{self.device.name.rpartition('/')[0]}/device:{op.device_type}:0"

    def check_open(self) -> None:
        self.group.check_open()

    def run_eagerly(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        if self.thread.queue.is_direct and op.is_builtin:
            values = []
            key: list[Any] = [op, *attr_key(attrs)] if attrs else [op]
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
                        self.count_failure()
                        if isinstance(error, NUMPY_REFUSALS):
                            raise refusal(op, values, error) from None
                        raise
                    return ParallelTensor(
                        self, result if type(result) is np.ndarray else np.asarray(result)
                    )
        return self.issue(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)

    def run_for_all(
        self, op: Op | str, inputs: Sequence[Any], attrs: dict[str, Any], start: bool, token: Any
    ) -> Any:
        return self.issue(op, inputs, attrs, reports_for_all=True, start=start, token=token)

    def run_graph(
        self,
        op: Op,
        inputs: Sequence[ParallelTensor],
        communicates: bool,
        direct: Callable[..., Sequence[Array]] | None,
    ) -> Any:
        if direct and self.thread.queue.is_direct:
            values = [x._value for x in inputs if x._value is not None]
            if len(values) == len(inputs):
                self.group.check_open()
                try:
                    results = direct(self, values)
                except BaseException:
                    self.count_failure()
                    raise
                outputs = tuple([ParallelTensor(self, np.asarray(result)) for result in results])
                return outputs[0] if len(outputs) == 1 else outputs
        return self.issue(
            op, inputs, {}, reports_for_all=communicates or not self.thread.queue.streaming
        )

    def run_node(
        self, op: Op, values: Sequence[Any], attrs: dict[str, Any], name: str
    ) -> list[Any]:
        """Runs a graph's node inside the graph's kernel, on values as `stored` gives them."""
        tensors = [x if type(x) in WEAK_SCALARS else self.tensor_type(self, x) for x in values]
        task, _ = compute_task(self, op, tensors, attrs, False, None)
        task.node_name, outputs = name, task.outputs
        task.run()
        return [self.stored(tensor) for tensor in outputs]

    @property
    def is_in_kernel(self) -> bool:
        """Whether the calling thread is running the kernel of an op."""
        return self.thread.task is not None

    def issue(
        self,
        op: Op | str,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        *,
        reports_for_all: bool,
        start: bool = False,
        token: CancellationToken | None = None,
    ) -> Any:
        group, queue, is_in_kernel = self.group, self.thread.queue, self.thread.task is not None
        group.check_open()
        if is_in_kernel and start:
            raise FailedPreconditionError("a kernel cannot start ops: they would queue behind it")
        is_queued = start or (queue.is_async and not is_in_kernel)
        takes_number = reports_for_all and not is_in_kernel
        try:
            op = op if isinstance(op, Op) else registry.find(op)
            if op.is_collective and self.thread.barred_because:
                takes_number = False
                raise FailedPreconditionError(self.thread.barred_because)
            takes_number = takes_number or op.is_collective
            if not is_in_kernel:
                queue.check_usable()
            checked_token(token)
            prepare = collective_task if op.is_collective else compute_task
            task, result = prepare(self, op, inputs, attrs, takes_number, token)
            if is_queued:
                task.freeze(Origin(group.calling_thread(), call_site()))
                self._enqueue(task)
            elif queue.unfinished:
                self._wait_for_turn(op.name, attrs.get("timeout") if op.is_collective else None)
        except BaseException as error:
            self._refuse(op.name if isinstance(op, Op) else str(op), error, takes_number, is_queued)
            raise
        if not is_queued:
            task.run()
            return task.result if result is None else result
        if start:
            return LocalOp(task, result)
        return LocalOp(task, result).join() if result is None and op.is_collective else result

    def reject(self, name: str, error: Exception) -> NoReturn:
        self.group.check_open()
        queue = self.thread.queue
        self._refuse(name, error, not queue.streaming and not self.thread.task, queue.is_async)
        raise error from None

    def run_collective(self, op: Op, x: Any, name: Any, timeout: Any, attrs: dict[str, Any]) -> Any:
        # Where dispatching could make no difference, tensors take the shorter way too.
        if (
            type(x) is not np.ndarray
            and (self.thread.queue.is_async or self.policy is not Placement.SILENT)
            and attrs.get("out") is None
            and holds_only_tensors(x)
        ):
            attrs = {**attrs, "name": name, "timeout": timeout}
            return self.issue(op, (x,), attrs, reports_for_all=True)
        return self.blocking(
            op.name, lambda call: op.kernel(call, self.wrap, x, **attrs), name, timeout
        )

    def blocking(
        self, kind: str, body: Callable[[Call], T], name: Any = None, timeout: Any = None
    ) -> T:
        """Runs a collective on this thread, after all that is queued."""
        refuse_in_trace(kind)
        if self.thread.barred_because:
            raise FailedPreconditionError(self.thread.barred_because)
        task, queue = self.thread.task, self.thread.queue
        if task:
            return self.group.run(kind, body, name=name, timeout=timeout, origin=task.inner_origin)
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
        """This device and all that were split from it, if open, in an order that ranks share."""
        if self.group.closed_because:
            return []
        found = [self]
        for child in self.children:
            found += child.family()
        return found

    def count_exchanges(self) -> int:
        return self.pairs.waiting_count

    def count_failure(self) -> None:
        """Inside a kernel a failure is either handled, or counted as that of the kernel's op."""
        if self.counts_failures and not self.thread.task:
            self.group.failed_ops += 1
            self.group.stop_express()

    @contextlib.contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        """The queue runs out at both ends of the block, so that collectives keep their order."""
        self.group.check_open()
        inner, outer = queue_of(executor), self.thread.queue
        if self.thread.task:
            raise FailedPreconditionError("a kernel cannot change executors: its ops run in place")
        self._queues.difference_update([old for old in list(self._queues) if old.is_spent])
        self._queues.add(inner)
        if self.thread.has_queued:  # Other threads' ops are no reason to wait.
            outer.drain()
        self.thread.queue = inner
        self.group.stop_express()
        try:
            yield
        except Exception:  # Ctrl-C and sys.exit do not wait.
            inner.drain()
            raise
        else:
            inner.drain()
        finally:
            self.thread.queue = outer
            self.group.stop_express()

    def drain(self) -> None:
        self.group.check_open()
        self._drain_queues()

    def end(self, ending: BaseException | None) -> None:
        """Closes the device. After an exception, pending ops are cancelled and not waited for."""
        if self._is_closing:
            return
        self._is_closing = True
        with contextlib.ExitStack() as stack:  # runs last to first, whatever raises
            stack.callback(self._let_go)
            stack.callback(self.resources.free)
            stack.callback(self.steps.resources.free)
            stack.push(lambda _, error, __: self.group.depart(error if ending is None else ending))
            stack.callback(self._own_queue.stop)
            for child in self.children:
                stack.callback(child.end, ending)
            if not lifetime.is_failure(ending):
                self._drain_queues()
                for queue in list(self._queues):
                    stack.callback(queue.raise_uncollected)
                stack.callback(self._own_queue.shut_down)

    def disown(self) -> None:
        self._is_closing = True
        self.group.disown()
        self.kernels.clear()

    def _let_go(self) -> None:
        self.traces.clear()
        self.kernels.clear()
        lifetime.dismiss(self)
        if self.parent:
            self.parent.children.remove(self)
            self.parent.pairs.inherit(self.pairs)

    def _enqueue(self, node: Node, *, waits_for_room: bool = True) -> None:
        self.group.stop_express()
        self.thread.has_queued = True
        self.thread.queue.put(node, waits_for_room=waits_for_room)

    def _drain_queues(self) -> None:
        if not self.thread.task:
            for queue in list(self._queues):
                queue.drain()

    def _wait_for_turn(self, kind: str, timeout: Any) -> None:
        timeout = self.run_scopes.current.timeout if timeout is None else timeout

        def check(waited: float) -> None:
            if isinstance(timeout, numbers.Real) and 0 < float(timeout) < waited:
                message = f"{kind} waited {timeout:g} s behind ops queued on rank {self.group.rank}"
                status = Status(Code.DEADLINE_EXCEEDED, message)
                failures = self.group.failures
                raise failures.stoppage_error(failures.abort(status, [self.group.rank]), kind)

        if not self.thread.task:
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
            if self.thread.task:
                return False
            with contextlib.suppress(FailedPreconditionError):  # from a queue that has stopped
                self._enqueue(Placeholder(mark), waits_for_room=not is_interrupt)
                return True
            return False

        if not takes_number:
            # Behind a failure, timing decides whether an op is refused or dropped. Neither counts.
            def count() -> None:
                if not queue.poison:
                    self.count_failure()

            if not (queue.unfinished and enqueue(count)):
                count()
        elif not group.failures.is_aborted():
            must_not_wait = is_queued or is_interrupt
            if not (must_not_wait and enqueue(lambda: group.skip(kind, error, site))):
                self._wait_for_turn(kind, None)
                group.run(kind, fail)
