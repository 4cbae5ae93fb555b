"""What a device owns on one rank, and the one point through which every op is dispatched."""

from __future__ import annotations

import contextlib
import numbers
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from paradev.collectives.call import Call, Origin
from paradev.collectives.description import call_site
from paradev.collectives.group import Group
from paradev.collectives.leaves import Handle, Kind, as_array, kind_of
from paradev.collectives.nests import Nest
from paradev.collectives.pairs import Pairs
from paradev.config.settings import ExecutorSettings, Placement
from paradev.executor.cancellation import CancellationToken
from paradev.executor.local import Executor, queue_of
from paradev.executor.op_queue import Node, OpQueue
from paradev.ops import registry
from paradev.ops.registry import Kernel, Op
from paradev.status import Code, FailedPreconditionError, InvalidArgumentError, Status
from paradev.step_scopes import Resources, StepScopes
from paradev.tasks import NUMPY_REFUSALS, PendingOp, Placeholder, Task, refusal
from paradev.tensor import ParallelTensor
from paradev.transport import lifetime
from paradev.transport.channel import Array

T = TypeVar("T")

_WEAK_SCALARS = (int, float, complex)
_HASHABLE_DTYPES = (type(None), type, str, np.dtype)


class _PerThread(threading.local):
    placement: Placement | None = None
    task: Task | None = None
    """The op whose kernel this thread is running."""
    has_queued = False

    def __init__(self, queue: OpQueue) -> None:
        self.queue = queue


class Context:
    def __init__(self, device: Any, group: Group, switches: ExecutorSettings) -> None:
        self.device, self.group = device, group
        self.pairs = Pairs(group, self.wrap)
        self.placement = Placement.SILENT
        self.steps, self.resources = StepScopes(), Resources()
        self.children: list[Context] = []
        self.parent: Context | None = None
        self._own_queue = OpQueue(switches)
        self._queues = {self._own_queue}
        self.thread = _PerThread(self._own_queue)
        self.kernels: dict[tuple[Any, ...], tuple[Kernel, Any]] = {}
        """Each kernel and its output dtypes, by op, attrs and input dtypes, once checked."""
        self._is_closing = False
        group.may_express = lambda: self.thread.queue.is_clear and not self.thread.task
        group.is_cancelled = lambda: bool(self.thread.task and self.thread.task.is_cancelled())
        lifetime.enrol(self)

    def wrap(self, array: Array) -> ParallelTensor:
        return ParallelTensor(self, array)

    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        self.group.check_open()
        kind = kind_of(value)
        if kind is Kind.OBJECT and isinstance(value, np.ndarray):
            raise InvalidArgumentError(
                f"cannot make a tensor of this {type(value).__name__} of {value.dtype}"
            )
        try:
            array = np.array(
                value if kind is not Kind.TORCH else as_array(value, kind), dtype, order="C"
            )
        except NUMPY_REFUSALS as error:
            raise InvalidArgumentError(f"cannot make a tensor of {value!r:.80}: {error}") from None
        if array.dtype.hasobject:
            raise InvalidArgumentError(
                f"cannot make a tensor of {value!r:.80}: it has no fixed-size dtype"
            )
        return ParallelTensor(
            self, array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        )

    def apply(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Runs an op as the executor's switches say. Operators and numpy's functions come here."""
        if self.thread.queue.is_direct and op.is_builtin:
            values = []
            key: list[Any] = [op, *_attr_key(attrs)] if attrs else [op]
            for x in inputs:
                if type(x) is ParallelTensor:
                    value = x._value
                    if value is None or x._context is not self:
                        break
                    values.append(value)
                    key.append(value.dtype)
                elif type(x) in _WEAK_SCALARS:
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
        return self.dispatch(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)

    def dispatch(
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
            takes_number = takes_number or op.is_collective
            if not is_in_kernel:
                queue.check_usable()
            if token is not None and not isinstance(token, CancellationToken):
                raise InvalidArgumentError(
                    f"cancellation must be a CancellationToken, not {token!r}"
                )
            prepare = self._prepare_collective if op.is_collective else self._prepare
            task, result = prepare(op, inputs, attrs, takes_number, token)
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
            return PendingOp(task, result)
        return PendingOp(task, result).join() if result is None and op.is_collective else result

    def reject(self, name: str, error: Exception) -> NoReturn:
        """Raises for an operator or numpy function that cannot even be dispatched."""
        self.group.check_open()
        queue = self.thread.queue
        self._refuse(name, error, not queue.streaming and not self.thread.task, queue.is_async)
        raise error from None

    def collective(self, op: Op, x: Any, name: Any, timeout: Any, /, **attrs: Any) -> Any:
        """Blocks for plain values. On tensors it is an op like any other."""
        # Where dispatching could make no difference, tensors take the shorter way too.
        if (
            type(x) is not np.ndarray
            and (self.thread.queue.is_async or self._policy is not Placement.SILENT)
            and attrs.get("out") is None
            and _holds_only_tensors(x)
        ):
            attrs.update(name=name, timeout=timeout)
            return self.dispatch(op, (x,), attrs, reports_for_all=True)
        return self.blocking(
            op.name, lambda call: op.kernel(call, self.wrap, x, **attrs), name, timeout
        )

    def blocking(
        self, kind: str, body: Callable[[Call], T], name: Any = None, timeout: Any = None
    ) -> T:
        """Runs a collective on this thread, after all that is queued."""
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

    def count_failure(self) -> None:
        """Inside a kernel a failure is either handled, or counted as that of the kernel's op."""
        if not self.thread.task:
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
        self.kernels.clear()
        lifetime.dismiss(self)
        if self.parent:
            self.parent.children.remove(self)

    def _enqueue(self, node: Node, *, waits_for_room: bool = True) -> None:
        self.group.stop_express()
        self.thread.has_queued = True
        self.thread.queue.put(node, waits_for_room=waits_for_room)

    def _drain_queues(self) -> None:
        if not self.thread.task:
            for queue in list(self._queues):
                queue.drain()

    def _wait_for_turn(self, kind: str, timeout: Any) -> None:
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

    def _prepare(
        self,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        takes_number: bool,
        token: Any,
    ) -> tuple[Task, Any]:
        inputs = [x if type(x) in _WEAK_SCALARS else self._place(op, x) for x in inputs]
        task = Task(self, op, inputs, attrs, takes_number, token)
        outputs = task.promise(op.output_count, self._checked_dtypes(op, inputs, attrs))
        return task, outputs[0] if op.output_count == 1 else tuple(outputs) or None

    def _checked_dtypes(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Checks all that can be before the op runs. Gives its output dtypes, if they are known."""
        dtypes = [_known_dtype(x) for x in inputs]
        key = (op, *(_attr_key(attrs) if attrs and op.is_builtin else attrs), *dtypes)
        if found := self.kernels.get(key):
            return op.output_dtypes(dtypes, attrs) if attrs and not op.is_builtin else found[1]
        op.check_arguments(inputs, attrs)
        # A user's op without a dtype rule may not have run yet, and we must not wait for it here.
        if any(dtype is None for dtype in dtypes):
            return None
        known = op.output_dtypes(dtypes, attrs)
        self.kernels[key] = op.kernel, known
        return known

    def _prepare_collective(
        self,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        takes_number: bool,
        token: Any,
    ) -> tuple[Task, Any]:
        """The result is None where its form is only known afterwards."""
        own = {name: value for name, value in attrs.items() if name not in ("name", "timeout")}
        op.check_arguments(inputs, own)
        if attrs.get("out") is not None:
            raise InvalidArgumentError(f"{op.name}: an op makes new tensors, so it takes no out=")
        nests = [Nest(x) for x in inputs]
        for nest in nests:
            nest.leaves = [x if x is None else self._place(op, x) for x in nest.leaves]
        placed = [nest.rebuild(nest.leaves) for nest in nests]
        task = Task(self, op, placed, attrs, takes_number, token)
        leaves = nests[0].leaves if nests else []
        is_kept = op.name not in ("reduce", "gather") or attrs.get("root", 0) == self.group.rank
        if not leaves or not is_kept or attrs.get("parts") or any(x is None for x in leaves):
            return task, None
        dtypes = [_known_dtype(x) for x in leaves]
        known = None if any(dtype is None for dtype in dtypes) else op.output_dtypes(dtypes, own)
        return task, nests[0].rebuild(task.promise(len(dtypes), known))

    @property
    def _policy(self) -> Placement:
        return self.placement if self.thread.placement is None else self.thread.placement

    def _place(self, op: Op, x: Any) -> ParallelTensor:
        if type(x) is ParallelTensor and x._context is self:
            return x
        tensor, policy = self.copy_of(x), self._policy
        is_free = policy is Placement.SILENT_FOR_INT32 and tensor.dtype == np.int32
        if policy is Placement.SILENT or is_free or isinstance(x, (*_WEAK_SCALARS, np.generic)):
            return tensor
        what = (
            "a tensor of another device"
            if isinstance(x, Handle)
            else f"a plain {tensor.dtype} array"
        )
        if policy is not Placement.WARN:
            raise InvalidArgumentError(
                f"{op.name}: an input is {what}, which the placement policy {policy.name} does not "
                "copy. Pass it through device.tensor, mirror or shard."
            )
        warnings.warn(f"{op.name}: copying {what} to the device, at {call_site()}", stacklevel=2)
        return tensor


def _attr_key(attrs: dict[str, Any]) -> list[Any]:
    """Of a built-in op's attrs, only `dtype` has a value that bears on its checks and outputs."""
    dtype = attrs.get("dtype")
    return [*attrs, dtype if isinstance(dtype, _HASHABLE_DTYPES) else repr(dtype)]


def _known_dtype(x: Any) -> Any:
    if type(x) is not ParallelTensor:
        return type(x)
    return x._dtype if x._value is None else x._value.dtype


def _holds_only_tensors(x: Any) -> bool:
    with contextlib.suppress(InvalidArgumentError):
        leaves = Nest(x).leaves
        return bool(leaves) and all(type(leaf) is ParallelTensor for leaf in leaves)
    return False
