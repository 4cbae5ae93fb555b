"""Running one op on one rank, and all that its kernel may reach while it runs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from paradev.collectives.call import Call, Origin
from paradev.collectives.group import Group
from paradev.core.dispatch import Dispatcher, PerThread
from paradev.core.pending import CancellationToken, PendingOp, checked_patience, still_pending
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.executor.op_queue import Entry, OpQueue
from paradev.ops import kernels
from paradev.ops.attributes import KeptAttrs
from paradev.ops.definitions import InputDType
from paradev.ops.kernels import NUMPY_REFUSALS, Attrs, Target, refusal
from paradev.ops.registry import Op
from paradev.process import threads
from paradev.process.shielding import Lock
from paradev.status import (
    CancelledError,
    FailedPreconditionError,
    InternalError,
    UnavailableError,
    UnknownError,
    status_of,
)
from paradev.values.arrays import Array
from paradev.values.leaves import Kind, Wrap, kind_of
from paradev.values.nests import OpenNest

T = TypeVar("T")


class Resources:
    """The values that kernels keep by name, for a step or for the life of a device."""

    def __init__(self) -> None:
        self._held: dict[str, object] = {}

    def get(self, name: str, create: Callable[[], object]) -> object:
        if name not in self._held:
            made = create()
            if self._held.setdefault(name, made) is not made:  # Another thread was faster.
                _close(made)
        return self._held[name]

    def free(self) -> None:
        """Closes those that have a `close`, newest first, even if one of them raises."""
        held, self._held = self._held, {}
        with contextlib.ExitStack() as stack:
            for resource in held.values():
                stack.callback(_close, resource)


def _close(resource: object) -> None:
    if hasattr(resource, "close"):
        resource.close()


class StepScopes:
    """The scopes of `start_step`, which all threads share. `_lock` guards them."""

    def __init__(self) -> None:
        self.step_id: int | None = None
        self.resources = Resources()
        self._lock = Lock()
        self._depth = self._count = 0

    def start(self) -> int:
        with self._lock:
            self._depth += 1
            self._count += self._depth == 1
            self.step_id = self._count
            return self._count

    def end(self, drain: Callable[[], None]) -> None:
        with self._lock:
            if not self._depth:
                raise FailedPreconditionError("end_step() has no start_step() to match")
            self._depth -= 1
            if self._depth:
                return
            self.step_id, resources, self.resources = None, self.resources, Resources()
        try:
            drain()
        finally:
            resources.free()


class ThreadState(PerThread):
    running: Invocation | None = None
    """The op whose kernel this thread is running."""
    has_queued = False

    def __init__(self, queue: OpQueue) -> None:
        self.queue = queue
        threads.note_user()  # This runs once on each thread that uses the device.


@dataclass(eq=False)
class Runtime:
    """What the ops of one device share while they run on this rank."""

    dispatcher: Dispatcher
    group: Group
    thread: ThreadState
    target: Target
    wrap: Wrap
    steps: StepScopes = field(default_factory=StepScopes)
    resources: Resources = field(default_factory=Resources)
    counts_failures: bool = True
    """Whether the next collective compares the ranks' numbers of failed ops."""

    def count_failure(self) -> None:
        """Counts a failed op. One inside a kernel is handled there, or fails the kernel's op."""
        if self.counts_failures and not self.thread.running:
            self.group.gate.count_failure()


class NodeDef(NamedTuple):
    """One use of an op, as its kernel sees it."""

    name: str
    """The name of the node in a graph, and otherwise that of the op."""
    op: str
    device: str
    """The name of the device on which the kernel runs."""
    dtypes: tuple[InputDType, ...]
    """The dtypes of the inputs. A Python scalar has its type."""
    attrs: Mapping[str, Any]


class KernelContext:
    """What a kernel registered with `takes_context=True` gets as its first argument.

    ```python
    @paradev.register_op("centred", takes_context=True)
    def centred(context, x):
        return x - context.device.all_reduce(x.mean(), "mean", weight=x.size)

    device.execute("centred", device.shard(np.arange(10.0)))
    ```
    """

    def __init__(self, invocation: Invocation, op: Op, attrs: Attrs) -> None:
        self._invocation, self._op, self._attrs = invocation, op, attrs
        self.device = invocation.runtime.dispatcher.device
        """The rank's device. Its collectives, pairs and ops run in place.

        A kernel cannot start ops, or change executors.
        """
        self.rank = invocation.runtime.group.view.rank
        """The rank on which the kernel runs."""
        self.step_id = invocation.step_id
        """The id of the step scope in which the op was issued, or None."""

    @property
    def node(self) -> NodeDef:
        """This use of the op: its name, device, input dtypes and attrs, defaults included."""
        invocation, op = self._invocation, self._op
        attrs = {
            k: attr.default for k, attr in op.described().attrs.items() if not attr.is_required
        }
        return NodeDef(
            invocation.node_name or op.name,
            op.name,
            invocation.runtime.dispatcher.name_for(op),
            tuple([getattr(x, "dtype", type(x)) for x in invocation.inputs]),
            MappingProxyType({**attrs, **self._attrs}),
        )

    @property
    def cancelled(self) -> bool:
        """Whether the op was cancelled, or has failed on a peer.

        A long kernel should poll it, and may then return anything.
        """
        return self._invocation.is_cancelled() or self._invocation.has_failed_on_a_peer()

    def resource(self, name: str, create: Callable[[], T], *, per_step: bool = False) -> T:
        """Gives the result of `create()`, which is made once for the device or for the step.

        Its `close()`, if it has one, is called when the device closes or the step ends, newest
        first.
        """
        if per_step and self.step_id is None:
            raise FailedPreconditionError("a per-step resource needs device.start_step() first")
        invocation = self._invocation
        resources = invocation.step_resources if per_step else invocation.runtime.resources
        return cast(T, resources.get(name, create))


class Invocation(Entry):
    """One use of an op on this rank. It is checked before it is made, and runs then or later.

    It belongs to the thread that issues it until it is queued, and then to the executor's thread.
    Other threads only cancel it, or wait for it.
    """

    origin: Origin | None = None
    result: object = None
    """The result of a collective whose outputs could not be promised."""
    node_name = ""
    _is_cancelled = False
    _variables: contextvars.Context | None = None
    _queued: KeptAttrs | None = None
    """Set if the op runs later, and has objects among its attrs."""

    def __init__(
        self,
        runtime: Runtime,
        op: Op,
        inputs: Sequence[object],
        attrs: Attrs,
        takes_number: bool,
        token: CancellationToken | None,
    ) -> None:
        """`inputs` are tensors of this device and Python scalars, or a collective's one value."""
        self.runtime, self.op, self.inputs, self.attrs = runtime, op, inputs, attrs
        self.takes_number, self._token = takes_number, token
        self.outputs: list[ParallelTensor] = []
        self._outer: Invocation | None = runtime.thread.running  # whose kernel issued this op
        outer, steps = self._outer, runtime.steps
        self.step_id: int | None = outer.step_id if outer else steps.step_id
        self.step_resources: Resources = outer.step_resources if outer else steps.resources

    def freeze(self, origin: Origin) -> None:
        """Lets an op that runs later see its attrs and `np.errstate` as they are at the call."""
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
            or self.runtime.group.closed_because
        )

    def has_failed_on_a_peer(self) -> bool:
        group = self.runtime.group
        return group.calls.is_inside and group.failures.has_reports()

    def run(self) -> None:
        thread = self.runtime.thread
        try:
            try:
                thread.running = self
                values = self._variables.run(self._run) if self._variables else self._run()
            finally:
                thread.running = self._outer
            for tensor, value in zip(self.outputs, values, strict=True):
                tensor._value = value
        except BaseException as error:
            if isinstance(error, CancelledError):
                self.poisons_queue, self.must_be_seen = False, not self.is_cancelled()
            if not self.takes_number:
                self.runtime.count_failure()
            if self.origin and not isinstance(error, Exception):
                # Raised at a join, a SystemExit would end the script without a word.
                raise UnknownError(f"{self.op.name} raised {status_of(error).message}") from error
            raise
        finally:
            self._let_go()

    def drop(self, cause: BaseException) -> None:
        if self.takes_number:
            self.runtime.group.skip(self.op.name, cause, self.origin.site if self.origin else "")
        self._let_go()

    def _let_go(self) -> None:
        """Drops the inputs. Outputs refer to this, and must not keep a chain of values alive."""
        self.inputs, self.outputs, self.attrs, self._variables = (), [], {}, None
        self._queued = None

    def _run(self) -> list[Array]:
        group = self.runtime.group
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
        attrs, wrap = dict(self.attrs), self.runtime.wrap
        name, timeout = attrs.pop("name", None), attrs.pop("timeout", None)

        def body(call: Call) -> object:
            self._check_cancelled()
            return self.op.kernel(call, wrap, *self.inputs, **attrs)

        origin = self.origin or self.inner_origin
        result = self.runtime.group.run(
            self.op.name, body, name=name, timeout=timeout, origin=origin
        )
        if not self.outputs:
            self.result = result
            return []
        return [
            leaf._stored() if isinstance(leaf, ParallelTensor) else np.asarray(leaf)
            for leaf in OpenNest(result).leaves
            if kind_of(leaf) is not Kind.OBJECT
        ]

    def _run_kernel(self, call: Call | None) -> list[Array]:
        op = self.op
        if call:
            call.enter_kernel(self.inputs)
        self._check_cancelled()
        target = self.runtime.target
        values = [x._stored() if isinstance(x, ParallelTensor) else x for x in self.inputs]
        if op.is_builtin and not (target.plugin or kernels.has_choice(op)):
            kernel = op.kernel if call else tracing.timed(op.name, op.kernel)
            try:
                return [np.asarray(kernel(*values, **self.attrs))]
            except NUMPY_REFUSALS as error:
                raise refusal(op, values, error) from None
        outputs = target.run(op, values, self.attrs, partial(self._call_kernel, call))
        for output, tensor in zip(outputs, self.outputs, strict=True):
            if tensor._dtype is not None and tensor._dtype != output.dtype:
                raise InternalError(
                    f"{op.name} gave {output.dtype}, but its rule says {tensor._dtype}"
                )
        return outputs

    def _call_kernel(
        self, call: Call | None, op: Op, arguments: list[object], attrs: Attrs
    ) -> object:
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
            self.runtime.group.calls.check_running()
        return result


class LocalOp(PendingOp):
    """An op that has been started on this rank."""

    def __init__(self, invocation: Invocation, result: object) -> None:
        self._invocation, self._result = invocation, result

    @property
    def done(self) -> bool:
        return self._invocation.is_done

    def join(self, timeout: float | None = None) -> object:
        invocation = self._invocation
        if timeout is None:
            timeout = invocation.runtime.dispatcher.run_scopes.current.timeout
        timeout = checked_patience(timeout)
        if not invocation.is_done:
            group = invocation.runtime.group
            group.check_open()
            if not invocation.wait(timeout):
                what = f"{invocation.op.name} has not ended on rank {group.rank}"
                raise still_pending(what, timeout)
        invocation.raise_error()
        return invocation.result if self._result is None else self._result

    def cancel(self) -> None:
        self._invocation.cancel()
        self._invocation.runtime.group.calls.channel.interrupt()
