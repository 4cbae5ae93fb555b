"""What a device owns on one rank, and the one point through which every op is dispatched."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from paradev.collectives.call import Call, Origin
from paradev.collectives.description import call_site
from paradev.collectives.group import Group
from paradev.collectives.leaves import Handle, Kind, as_array, kind_of
from paradev.collectives.nests import Nest
from paradev.collectives.pairs import Pairs
from paradev.config.settings import Placement
from paradev.executor.cancellation import CancellationToken
from paradev.executor.local import Executor
from paradev.ops import registry
from paradev.ops.registry import Kernel, Op
from paradev.status import Code, FailedPreconditionError, InvalidArgumentError, Status
from paradev.step_scopes import Resources, StepScopes
from paradev.tasks import NUMPY_REFUSALS, PendingOp, Refusal, Task, refusal
from paradev.tensor import ParallelTensor
from paradev.transport import lifetime
from paradev.transport.channel import Array

T = TypeVar("T")

_WEAK_SCALARS = (int, float, complex)


class _PerThread(threading.local):
    placement: Placement | None = None
    task: Task | None = None
    """The op whose kernel this thread is running."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor


class Context:
    def __init__(self, device: Any, group: Group, executor: Executor) -> None:
        self.device, self.group, self.default_executor = device, group, executor
        self.pairs = Pairs(group, self.wrap)
        self.placement = Placement.SILENT
        self.steps, self.resources = StepScopes(), Resources()
        self.children: list[Context] = []
        self.parent: Context | None = None
        self.thread = _PerThread(executor)
        self.kernels: dict[tuple[Any, ...], tuple[Kernel, Any]] = {}
        """By op, attr names and input dtypes, once those have been checked."""
        self._executors = weakref.WeakSet([executor])
        self._is_closing = False
        group.may_express = lambda: self.thread.executor._is_idle() and not self.thread.task
        group.is_cancelled = lambda: bool(self.thread.task and self.thread.task.token.cancelled)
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
        if self.thread.executor._is_direct:
            values, key = [], [op, *attrs]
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
                if op.is_builtin and (found := self.kernels.get(tuple(key))):
                    try:
                        result = found[0](*values, **attrs)
                    except BaseException as error:
                        self.count_failure()
                        if isinstance(error, NUMPY_REFUSALS):
                            raise refusal(op, values, error) from None
                        raise
                    return ParallelTensor(
                        self, result if type(result) is np.ndarray else np.asarray(result)
                    )
        return self.dispatch(op, inputs, attrs, reports_for_all=not self.thread.executor.streaming)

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
        self.group.check_open()
        executor, is_in_kernel = self.thread.executor, self.thread.task is not None
        if is_in_kernel and start:
            raise FailedPreconditionError("a kernel cannot start ops: they would queue behind it")
        is_queued = start or (executor.is_async and not is_in_kernel)
        reports_for_all = reports_for_all and not is_in_kernel
        try:
            if not is_in_kernel:
                executor._check_usable()
            op = op if isinstance(op, Op) else registry.find(op)
            if token is not None and not isinstance(token, CancellationToken):
                raise InvalidArgumentError(
                    f"cancellation must be a CancellationToken, not {token!r}"
                )
            prepare = self._prepare_collective if op.is_collective else self._prepare
            task, result = prepare(op, inputs, attrs, reports_for_all, token)
        except Exception as error:
            if reports_for_all or (isinstance(op, Op) and op.is_collective):
                self._refuse(op.name if isinstance(op, Op) else str(op), error, is_queued)
            elif executor._poison is None:
                self.count_failure()
            raise
        if not is_queued:
            self._wait_for_turn(task.op.name, None)
            task.run()
            task.finish(None)
            return task.result if result is None else result
        task.freeze(Origin(self.group.calling_thread(), call_site()))
        self.group.stop_express()
        executor._enqueue(task)
        if start:
            return PendingOp(task, result)
        return PendingOp(task, result).join() if result is None and op.is_collective else result

    def collective(self, op: Op, x: Any, name: Any, timeout: Any, /, **attrs: Any) -> Any:
        """Blocks for plain values. On tensors it is an op like any other."""
        if self.thread.executor.is_async and type(x) is not np.ndarray and _holds_only_tensors(x):
            attrs.update(name=name, timeout=timeout)
            return self.dispatch(op, (x,), attrs, reports_for_all=True)
        return self.blocking(
            op.name, lambda call: op.kernel(call, self.wrap, x, **attrs), name, timeout
        )

    def blocking(
        self, kind: str, body: Callable[[Call], T], name: Any = None, timeout: Any = None
    ) -> T:
        """Runs a collective on this thread, after all that is queued."""
        executor = self.thread.executor
        if executor._unfinished or executor._poison:
            self._wait_for_turn(kind, timeout)
            if not self.thread.task and (poison := executor._poison) and poison.error:
                self.group.skip(kind, poison.error, call_site())
                poison.raise_error()
        return self.group.run(kind, body, name=name, timeout=timeout)

    def count_failure(self) -> None:
        self.group.failed_ops += 1
        self.group.stop_express()

    @contextlib.contextmanager
    def running(self, task: Task) -> Iterator[None]:
        outer, self.thread.task = self.thread.task, task
        try:
            yield
        finally:
            self.thread.task = outer

    @contextlib.contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        """The queue runs out at both ends of the block, so that collectives keep their order."""
        self.group.check_open()
        self._executors.add(executor)
        outer = self.thread.executor
        outer._drain()
        self.thread.executor = executor
        self.group.stop_express()
        try:
            yield
            executor._drain()
        finally:
            self.thread.executor = outer
            self.group.stop_express()

    def drain(self) -> None:
        self.group.check_open()
        if not self.thread.task:
            for executor in list(self._executors):
                executor._drain()

    def end(self, ending: BaseException | None) -> None:
        """Closes the device. After an exception, pending ops are cancelled and not waited for."""
        if self._is_closing:
            return
        self._is_closing = True
        with contextlib.ExitStack() as stack:  # runs last to first, whatever raises
            stack.callback(self._let_go)
            stack.callback(self.resources.free)
            stack.callback(self.steps.resources.free)
            stack.push(lambda _, error, __: self.group.depart(ending or error))
            stack.callback(self.default_executor._stop)
            for child in self.children:
                stack.callback(child.end, ending)
            if not lifetime.is_failure(ending):
                stack.callback(self.default_executor.shutdown)
                for executor in self._executors:
                    stack.callback(executor._raise_uncollected)
                self.drain()

    def disown(self) -> None:
        self._is_closing = True
        self.group.disown()
        self.kernels.clear()

    def _let_go(self) -> None:
        self.kernels.clear()
        lifetime.dismiss(self)
        if self.parent:
            self.parent.children.remove(self)

    def _wait_for_turn(self, kind: str, timeout: Any) -> None:
        def check(waited: float) -> None:
            if isinstance(timeout, int | float) and 0 < timeout < waited:
                message = f"{kind} waited {timeout:g} s behind ops queued on rank {self.group.rank}"
                status = Status(Code.DEADLINE_EXCEEDED, message)
                failures = self.group.failures
                raise failures.stoppage_error(failures.abort(status, [self.group.rank]), kind)

        if not self.thread.task:
            self.thread.executor._drain(None if timeout is None else check)

    def _refuse(self, kind: str, error: Exception, is_queued: bool) -> None:
        """Takes the op's place among the collectives, so that peers get its error."""
        if is_queued:
            self.group.stop_express()
            with contextlib.suppress(FailedPreconditionError):
                return self.thread.executor._enqueue(Refusal(self, kind, error, call_site()))

        def fail(call: Call) -> None:
            raise error

        if not self.group.failures.is_aborted():
            self.blocking(kind, fail)

    def _prepare(
        self,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        reports_for_all: bool,
        token: Any,
    ) -> tuple[Task, Any]:
        inputs = [x if type(x) in _WEAK_SCALARS else self._place(op, x) for x in inputs]
        # A user's op without a dtype rule may not have run yet, and we must not wait for it here.
        dtypes = [_known_dtype(x) for x in inputs]
        key, known = (op, *attrs, *dtypes), None
        if any(dtype is None for dtype in dtypes):
            op.check_arguments(inputs, attrs)
        elif key not in self.kernels:
            op.check_arguments(inputs, attrs)
            known = op.output_dtypes(dtypes, attrs)
            self.kernels[key] = op.kernel, known
        else:
            known = op.output_dtypes(dtypes, attrs) if attrs else self.kernels[key][1]
        if known is not None and len(known) != op.output_count:
            raise InvalidArgumentError(
                f"the dtype rule of {op.name} must give {op.output_count} dtypes"
            )
        task = Task(self, op, inputs, attrs, reports_for_all, token)
        outputs = task.promise(op.output_count, known)
        return task, outputs[0] if op.output_count == 1 else tuple(outputs)

    def _prepare_collective(
        self,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        reports_for_all: bool,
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
        task = Task(self, op, [nest.rebuild(nest.leaves) for nest in nests], attrs, True, token)
        is_kept = op.name not in ("reduce", "gather") or attrs.get("root", 0) == self.group.rank
        if (
            not nests
            or not is_kept
            or attrs.get("parts")
            or any(x is None for x in nests[0].leaves)
        ):
            return task, None
        dtypes = [_known_dtype(x) for x in nests[0].leaves]
        known = None if any(dtype is None for dtype in dtypes) else op.output_dtypes(dtypes, own)
        return task, nests[0].rebuild(task.promise(len(dtypes), known))

    def _place(self, op: Op, x: Any) -> ParallelTensor:
        if type(x) is ParallelTensor and x._context is self:
            return x
        tensor = self.copy_of(x)
        policy = self.placement if self.thread.placement is None else self.thread.placement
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


def _known_dtype(x: Any) -> Any:
    if type(x) is not ParallelTensor:
        return type(x)
    return x._dtype if x._value is None else x._value.dtype


def _holds_only_tensors(x: Any) -> bool:
    with contextlib.suppress(InvalidArgumentError):
        leaves = Nest(x).leaves
        return bool(leaves) and all(type(leaf) is ParallelTensor for leaf in leaves)
    return False
