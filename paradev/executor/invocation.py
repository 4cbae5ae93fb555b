"""One use of an op on one rank: checked when it is made, and run then or later."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paradev.collectives.call import Call, Origin, checked_timeout
from paradev.core.pending import CancellationToken, PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.executor.op_queue import Node
from paradev.executor.step_scopes import Resources
from paradev.ops import kernels
from paradev.ops.attributes import KeptAttrs
from paradev.ops.registry import Op
from paradev.ops.running import NUMPY_REFUSALS, refusal
from paradev.status import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    UnavailableError,
    UnknownError,
    status_of,
)
from paradev.values.arrays import Array
from paradev.values.leaves import Kind, kind_of
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.executor.context import Context


class NodeDef(NamedTuple):
    """One use of an op."""

    name: str
    """The node's in a graph, and otherwise the op's."""
    op: str
    device: str
    """The name of the device on which the kernel runs."""
    dtypes: tuple[Any, ...]
    """Of the inputs. A Python scalar has its type."""
    attrs: Mapping[str, Any]


class KernelContext:
    """What a kernel registered with `takes_context=True` gets as its first argument."""

    def __init__(self, task: Task, op: Op, attrs: Mapping[str, Any]) -> None:
        self._task, self._op, self._attrs = task, op, attrs
        self.device = task.context.device
        """Its collectives and pairs may be used on plain arrays."""
        self.rank = task.context.group.rank
        self.step_id = task.step_id
        """Of the step scope in which the op was issued, or None."""

    @property
    def node(self) -> NodeDef:
        task, op = self._task, self._op
        attrs = {
            k: attr.default for k, attr in op.described().attrs.items() if not attr.is_required
        }
        return NodeDef(
            task.node_name or op.name,
            op.name,
            task.context.name_for(op),
            tuple([getattr(x, "dtype", type(x)) for x in task.inputs]),
            MappingProxyType({**attrs, **self._attrs}),
        )

    @property
    def cancelled(self) -> bool:
        """Whether the result is no longer wanted: the op was cancelled, or failed on a peer."""
        return self._task.is_cancelled() or self._task.has_failed_on_a_peer()

    def resource(self, name: str, create: Callable[[], Any], *, per_step: bool = False) -> Any:
        """A value that is made once, and closed when the device is, or the step ends."""
        if per_step and self.step_id is None:
            raise FailedPreconditionError("a per-step resource needs device.start_step() first")
        return (self._task.step_resources if per_step else self._task.context.resources).get(
            name, create
        )


class Task(Node):
    origin: Origin | None = None
    result: Any = None
    """Of a collective whose outputs could not be promised."""
    node_name = ""
    _is_cancelled = False
    _variables: contextvars.Context | None = None
    _queued: KeptAttrs | None = None
    """Set if the op runs later, and has objects among its attrs."""

    def __init__(
        self,
        context: Context,
        op: Op,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        takes_number: bool,
        token: CancellationToken | None,
    ) -> None:
        """`inputs` are tensors of this device and Python scalars, or a collective's one value."""
        self.context, self.op, self.inputs, self.attrs = context, op, inputs, attrs
        self.takes_number, self._token = takes_number, token
        self.outputs: list[ParallelTensor] = []
        self._outer: Task | None = context.thread.task  # whose kernel issued this op
        scope = self._outer or context.steps
        self.step_id: int | None = scope.step_id
        self.step_resources: Resources = (
            self._outer.step_resources if self._outer else context.steps.resources
        )

    def promise(self, count: int, dtypes: Sequence[np.dtype[Any]] | None) -> list[ParallelTensor]:
        """Makes the outputs, which get their values when the op has run."""
        for index in range(count):
            tensor = self.context.tensor_type(self.context, None)
            tensor._producer, tensor._dtype = self, dtypes[index] if dtypes else None
            self.outputs.append(tensor)
        return self.outputs

    def freeze(self, origin: Origin) -> None:
        """For an op that runs later, and must see its attrs and `np.errstate` as they are now."""
        self.origin, self._variables = origin, contextvars.copy_context()
        if self.attrs:
            queued = KeptAttrs(self.op.name, self.attrs)
            self.attrs, self._queued = queued.attrs, queued if queued.objects else None

    @property
    def inner_origin(self) -> Origin | None:
        """Collectives in a kernel belong to the thread that issued its op, wherever it runs."""
        if self._outer:
            return self._outer.inner_origin
        return self.origin and Origin(self.origin.thread, "")

    def cancel(self) -> None:
        self._is_cancelled = True

    def is_cancelled(self) -> bool:
        return bool(
            self._is_cancelled
            or (self._token and self._token.cancelled)
            or (self._outer and self._outer.is_cancelled())
            or self.context.group.closed_because
        )

    def has_failed_on_a_peer(self) -> bool:
        group = self.context.group
        return group.is_inside_call and group.failures.has_reports()

    def run(self) -> None:
        thread = self.context.thread
        try:
            try:
                thread.task = self
                values = self._variables.run(self._run) if self._variables else self._run()
            finally:
                thread.task = self._outer
            for tensor, value in zip(self.outputs, values, strict=True):
                tensor._value = value
        except BaseException as error:
            if isinstance(error, CancelledError):
                self.poisons_queue, self.must_be_seen = False, not self.is_cancelled()
            if not self.takes_number:
                self.context.count_failure()
            if self.origin and not isinstance(error, Exception):
                # Raised at a join, a SystemExit would end the script without a word.
                raise UnknownError(f"{self.op.name} raised {status_of(error).message}") from error
            raise
        finally:
            self._let_go()

    def drop(self, cause: BaseException) -> None:
        if self.takes_number:
            self.context.group.skip(self.op.name, cause, self.origin.site if self.origin else "")
        self._let_go()

    def _let_go(self) -> None:
        """Outputs refer to their task, which must not keep a whole chain of values alive."""
        self.inputs, self.outputs, self.attrs, self._variables = (), [], {}, None
        self._queued = None

    def _run(self) -> list[Array]:
        group = self.context.group
        if queued := self._queued:
            self._queued = None
            with queued.lent() as self.attrs:
                return self._run()
        if self.op.is_collective:
            return self._run_collective()
        if self.takes_number and not group.failures.is_aborted():
            return group.run(self.op.name, self._run_kernel, origin=self.origin, is_op=True)
        return self._run_kernel(None)

    def _check_cancelled(self) -> None:
        if self.is_cancelled():
            raise CancelledError(f"{self.op.name} was cancelled")

    def _run_collective(self) -> list[Array]:
        attrs, wrap = dict(self.attrs), self.context.wrap
        name, timeout = attrs.pop("name", None), attrs.pop("timeout", None)

        def body(call: Call) -> Any:
            self._check_cancelled()
            return self.op.kernel(call, wrap, *self.inputs, **attrs)

        origin = self.origin or self.inner_origin
        result = self.context.group.run(
            self.op.name, body, name=name, timeout=timeout, origin=origin
        )
        if not self.outputs:
            self.result = result
            return []
        return [
            self.context.stored(leaf) if isinstance(leaf, ParallelTensor) else np.asarray(leaf)
            for leaf in Nest(result).leaves
            if kind_of(leaf) is not Kind.OBJECT
        ]

    def _run_kernel(self, call: Call | None) -> list[Array]:
        op = self.op
        if call:
            call.subject = self.inputs
            call.group.sequence.begin_kernel(self.inputs)
        self._check_cancelled()
        context = self.context
        values = [context.stored(x) if isinstance(x, ParallelTensor) else x for x in self.inputs]
        if op.is_builtin and not (context.target.plugin or kernels.has_choice(op)):
            kernel = op.kernel if call else tracing.timed(op.name, op.kernel)
            try:
                return [np.asarray(kernel(*values, **self.attrs))]
            except NUMPY_REFUSALS as error:
                raise refusal(op, values, error) from None
        outputs = context.target.run(op, values, self.attrs, partial(self._call_kernel, call))
        for output, tensor in zip(outputs, self.outputs, strict=True):
            if tensor._dtype is not None and tensor._dtype != output.dtype:
                raise InternalError(
                    f"{op.name} gave {output.dtype}, but its rule says {tensor._dtype}"
                )
        return outputs

    def _call_kernel(
        self, call: Call | None, op: Op, arguments: list[Any], attrs: dict[str, Any]
    ) -> Any:
        kernel = op.kernel if call else tracing.timed(op.name, op.kernel)
        if op.takes_context:
            arguments.insert(0, KernelContext(self, op, attrs))
        try:
            result = kernel(*arguments, **attrs)
        except UnavailableError as error:
            if error.ranks:  # Only a peer's problem may have this code.
                raise
            raise InternalError(f"{op.name} reported UNAVAILABLE: {error.message}") from error
        # A kernel that has seen `cancelled` may return anything, and that is not the error.
        self._check_cancelled()
        if call and op.takes_context and self.has_failed_on_a_peer():
            call.group.failures.check_call()
        return result


class Placeholder(Node):
    """Marks the failure of an op that never ran, once those queued before it have."""

    def __init__(self, mark: Callable[[], None]) -> None:
        self._mark = mark

    def run(self) -> None:
        self._mark()

    def drop(self, cause: BaseException) -> None:
        self._mark()


class LocalOp(PendingOp):
    def __init__(self, task: Task, result: Any) -> None:
        self._task, self._result = task, result

    @property
    def done(self) -> bool:
        return self._task.is_done

    def join(self, timeout: float | None = None) -> Any:
        task = self._task
        if timeout is None:
            timeout = task.context.run_scopes.current.timeout
        elif timeout != 0:
            timeout = checked_timeout(timeout)
        if not task.is_done:
            task.context.group.check_open()
            if not task.wait(timeout):
                raise DeadlineExceededError(
                    f"{task.op.name} has not ended on rank {task.context.group.rank} after "
                    f"{timeout:g} s. It goes on, and can be joined again or cancelled."
                )
        task.raise_error()
        return task.result if self._result is None else self._result

    def cancel(self) -> None:
        self._task.cancel()
        self._task.context.group.channel.interrupt()
