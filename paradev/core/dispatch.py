"""The one point through which every op passes, however the device is driven.

A `Dispatcher` checks an op, places its inputs, and shows it to the thread's *interpreters*: tapes,
accumulators and tracers. A subclass then runs it, on this rank or on a controller's workers.

Each thread has a stack of interpreters. An op goes to the newest, which runs with only the older
ones active. So the ops that an interpreter issues itself are seen by those outside it, and
transformations nest without knowing of each other.
"""

from __future__ import annotations

import abc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from paradev.config.run_scopes import RunScopes
from paradev.config.settings import DeviceOptions, Placement
from paradev.core.pending import CancellationToken, FinishedOp, PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.ops import registry
from paradev.ops.kernels import NUMPY_REFUSALS, Attrs
from paradev.ops.numpy_calls import NumpyCall, Result
from paradev.ops.registry import Kernel, Op
from paradev.process.frames import call_site
from paradev.status import FailedPreconditionError, InvalidArgumentError, StatusError
from paradev.values.arrays import Array
from paradev.values.leaves import ADAPTED_KINDS, Handle, Kind, as_array, kind_of
from paradev.values.nests import Nest, OpenNest
from paradev.values.records import is_record

WEAK_SCALARS = (int, float, complex)
OBJECT = np.dtype(object)
"""The dtype of a handle to something that is no array."""
_HASHABLE_DTYPES = (type(None), type, str, np.dtype)

Run = Callable[[Op, Sequence[Any], Attrs], Any]
"""Runs an op on its inputs, and gives a tensor, a tuple of them, a nest or None."""
DTypes = Sequence[np.dtype]


@dataclass(slots=True)
class Use:
    """One call of an op, on its way down the stack of interpreters.

    A compute op's inputs are tensors of `context` and Python scalars. A collective or a packing op
    has the user's value as its one input, whatever nest that is.
    """

    context: Dispatcher
    op: Op
    inputs: Sequence[Any]
    attrs: Attrs
    run: Run

    def proceed(self) -> Any:
        """Gives what the user's call would, by way of the older interpreters."""
        stack = active.stack
        if not stack:
            return self.run(self.op, self.inputs, self.attrs)
        active.stack = stack[:-1]
        try:
            return stack[-1].interpret(self)
        finally:
            active.stack = stack


class Interpreter(Protocol):
    def interpret(self, use: Use) -> object:
        """Gives the result of `use.proceed()`, or stands in for it."""


class Follower(abc.ABC):
    """An interpreter that follows values, and so may object when one is read out of its tensor."""

    @abc.abstractmethod
    def check_read(self, tensor: ParallelTensor, how: str) -> None: ...


class _Active(threading.local):
    stack: tuple[Interpreter, ...] = ()
    tracer: Any = None
    """The oldest of the stack, while ops are recorded in a graph and not run."""


active = _Active()
onlookers: list[Callable[[Op, Sequence[object], object], None]] = []
"""Each is shown the op, inputs and result of the compute ops of all threads."""
dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def push(interpreter: Interpreter) -> None:
    active.stack += (interpreter,)


def remove(interpreter: Interpreter) -> None:
    active.stack = tuple(other for other in active.stack if other is not interpreter)


def under(interpreter: Interpreter, use: Use) -> Use:
    """Gives the same use, with the interpreter active while the op itself runs."""

    def run(op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        push(interpreter)
        try:
            return use.run(op, inputs, attrs)
        finally:
            remove(interpreter)

    return replace(use, run=run)


def refuse_in_trace(what: str) -> None:
    if active.tracer:
        raise FailedPreconditionError(
            f"{what} cannot be part of a graph, and would happen only once, while tracing. Call it "
            "outside the traced function, or in the kernel of an op (see paradev.register_op)."
        )


class PerThread(threading.local):
    placement: Placement | None = None


class Dispatcher(abc.ABC):
    """Takes a device's ops from the user's call to where they run.

    A tensor or a device calls its dispatcher its *context*. Callers use `apply`, `execute`,
    `collective`, `convey` and `call_numpy`. Each passes the thread's interpreters, and ends in one
    of the `run_` methods that a subclass supplies.

    Any thread may dispatch, and no lock is taken here. What differs between threads lies in
    `thread`. The caches are shared, but an entry that two threads race to make is only made twice.
    """

    thread: PerThread
    is_controller = False
    """Whether the components lie in other processes, which this one drives."""
    has_objects = False
    """Whether there may be handles to objects among its tensors."""

    def __init__(self, device: Any = None, options: DeviceOptions | None = None) -> None:
        self.device = device
        """The `ParallelDevice`, which kernels and derivative rules call as a user would."""
        self.options = options or DeviceOptions()
        self.run_scopes = RunScopes(tracing.scope)
        self.placement = self.options.placement
        self.kernels: dict[tuple[Any, ...], tuple[Kernel, DTypes | None]] = {}
        """Each kernel and its output dtypes, by op, attrs and input dtypes, once checked."""
        tracing.time_kernels_of(self)
        self.traces: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What each `paradev.function` has traced on this device."""
        dispatchers.add(self)

    @property
    def rank(self) -> int | None:
        """This process's rank, or None if it is not one of the device's ranks."""
        return None

    @property
    def size(self) -> int:
        """The number of components that a tensor has. A shrink changes it."""
        return 1

    def apply(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> Any:
        """Runs an op as the executor's switches say. Operators and numpy's functions come here."""
        if active.stack:
            result = self._interpret(op, inputs, attrs, self.run_eagerly)
        else:
            result = self.run_eagerly(op, inputs, attrs)
        if onlookers:
            for onlooker in onlookers[:]:
                onlooker(op, inputs, result)
        return result

    def apply_named(self, name: str, inputs: Sequence[object], attrs: Attrs) -> Any:
        return self.apply(registry.find(name), inputs, attrs)

    def execute(
        self,
        op: Op | str,
        inputs: Sequence[object],
        attrs: Attrs,
        *,
        start: bool = False,
        token: CancellationToken | None = None,
    ) -> Any:
        """Runs or starts an op that reports for all ranks."""
        if not active.stack:
            return self.run_for_all(op, inputs, attrs, start, token)
        started: list[PendingOp] = []

        def run(op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
            outcome = self.run_for_all(op, inputs, attrs, start, token)
            started.append(outcome)
            return outcome._promised() if start else outcome

        result = self._interpret(op, inputs, attrs, run)
        if not start:
            return result
        return started[0] if started else FinishedOp(result)

    def collective(
        self,
        op: Op,
        x: object,
        name: str | None,
        timeout: float | None,
        wait: object = True,
        /,
        **attrs: object,
    ) -> Any:
        """Blocks for plain values. On tensors it is an op like any other."""
        if self.has_objects and attrs.get("out") is None and holds_objects(x):
            # No op takes those, so each rank makes the call on its own.
            result = self.device.run(_collect, op.name, x, name=name, timeout=timeout, **attrs)
            return result if wait else FinishedOp(result)
        if (self.is_controller or active.tracer) and op.name.endswith("gather") and is_record(x):
            attrs["parts"] = True  # It is the same list, in the form that an op can promise.
        if not wait:
            return self.start_collective(op, x, name, timeout, attrs)
        if not active.stack:
            return self.run_collective(op, x, name, timeout, attrs)

        def run(op: Op, inputs: Sequence[object], _: Attrs) -> object:
            return self.run_collective(op, inputs[0], name, timeout, attrs)

        options = {**attrs, "name": name, "timeout": timeout}
        return Use(self, op, (self._adopted(x),), options, run).proceed()

    def start_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> PendingOp:
        """Issues a collective that was called with `wait=False`."""
        inputs = () if op.name == "barrier" else (x,)
        options = {**attrs, "name": name, "timeout": timeout}
        pending: PendingOp = self.execute(op, inputs, options, start=True)
        return pending

    def convey(self, op: Op, value: object, /, **attrs: object) -> Any:
        """Takes a value to or from the ranks, with an op of `packing`."""
        return Use(self, op, (value,), attrs, self.run_packing).proceed()

    def call_numpy(self, call: NumpyCall, tensors: Sequence[ParallelTensor]) -> Any:
        """Runs a call that has no op. Its arrays come as tensors, and the rest as it is."""
        op, results = call.op(), list[Result]()
        try:
            inputs = self.place_all(op, tensors)
        except StatusError as error:
            self.reject(op.name, error)
        if active.tracer:
            planned = active.tracer.plan(call, inputs)
            found = self.apply(op := planned.op(), inputs, {})
            return planned.form.with_arrays(
                [found] if op.output_count == 1 else found or ()
            ).value()

        def run(op: Op, inputs: Sequence[Any], attrs: Attrs) -> object:
            results.append(self.run_numpy(call, inputs))
            return tuple(results[0].arrays)

        outputs = Use(self, op, inputs, {}, run).proceed()
        for onlooker in onlookers[:]:
            onlooker(op, inputs, outputs)
        for x in inputs if results[0].hides_values else ():
            self.check_read(x, f"{op.name}, whose result is no plain array,")
        return results[0].value()

    @abc.abstractmethod
    def run_numpy(self, call: NumpyCall, inputs: Sequence[ParallelTensor]) -> Result:
        """Runs a call for `call_numpy`, and waits for it. The result has tensors for arrays."""

    @abc.abstractmethod
    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> Any:
        """Runs an op for `apply`, below the interpreters."""

    @abc.abstractmethod
    def run_for_all(
        self,
        op: Op | str,
        inputs: Sequence[object],
        attrs: Attrs,
        start: bool,
        token: CancellationToken | None,
    ) -> Any:
        """Runs an op for `execute`. With `start` it gives a `PendingOp`."""

    @abc.abstractmethod
    def run_collective(
        self, op: Op, x: object, name: str | None, timeout: float | None, attrs: Attrs
    ) -> Any:
        """Runs an op for `collective`."""

    def run_packing(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> Any:
        """Runs an op for `convey`."""
        return op.kernel(self, *inputs, **attrs)

    def run_graph(
        self,
        op: Op,
        inputs: Sequence[ParallelTensor],
        communicates: bool,
        direct: Callable[..., Sequence[Array]] | None,
    ) -> Any:
        """Runs the op of a traced function, below the interpreters.

        One that communicates needs a number among the collectives, so that its failure frees the
        peers. `direct(context, values)` is a shorter way, which a rank with an idle queue takes.
        """
        if communicates:
            return self.run_for_all(op, inputs, {}, False, None)
        return self.run_eagerly(op, inputs, {})

    @abc.abstractmethod
    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        """Makes a tensor of this device, with the value on each rank."""

    @abc.abstractmethod
    def check_open(self) -> None: ...

    def reject(self, name: str, error: Exception) -> NoReturn:
        """Raises for an operator or numpy function that cannot even be dispatched."""
        self.check_open()
        raise error from None

    def except_on_first(self, value: object) -> object:
        """Gives a nest of new tensors as the result of a call that leaves rank 0 without one."""
        return None if self.rank == 0 else value

    def fail_collective(self, name: str, error: Exception) -> None:
        """On a rank, raises the error from within the next collective, which frees the peers."""
        return

    @staticmethod
    def check_read(tensor: ParallelTensor, how: str) -> None:
        """Lets interpreters object to a value's leaving its tensor: no derivative can follow it."""
        for interpreter in active.stack:
            if isinstance(interpreter, Follower):
                interpreter.check_read(tensor, how)

    def clear_caches(self) -> None:
        self.kernels.clear()
        self.traces.clear()

    def name_for(self, op: Op) -> str:
        """Names the device on which the op's kernel runs."""
        return str(self.device.name)

    @property
    def policy(self) -> Placement:
        return self.placement if self.thread.placement is None else self.thread.placement

    def place(self, op: Op, x: object) -> ParallelTensor:
        """Makes a tensor of this device from an input, if the placement policy allows it."""
        if isinstance(x, ParallelTensor) and x._context is self:
            return x
        # Interpreters must see a tensor change devices, or its derivative would be lost.
        is_seen = active.stack and isinstance(x, ParallelTensor)
        tensor: ParallelTensor = self.device.tensor(x) if is_seen else self.copy_of(x)
        policy = self.policy
        is_free = policy is Placement.SILENT_FOR_INT32 and tensor.dtype == np.int32
        if policy is Placement.SILENT or is_free or isinstance(x, (*WEAK_SCALARS, np.generic)):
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

    def place_all(self, op: Op, inputs: Sequence[object]) -> list[Any]:
        return [x if type(x) in WEAK_SCALARS else self.place(op, x) for x in inputs]

    def checked_dtypes(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> DTypes | None:
        """Checks all that can be before the op runs. Gives its output dtypes, if they are known."""
        dtypes = [known_dtype(x) for x in inputs]
        key = (op, *(attr_key(attrs) if attrs and op.is_builtin else attrs), *dtypes)
        if found := self.kernels.get(key):
            return op.output_dtypes(dtypes, attrs) if attrs and not op.is_builtin else found[1]
        op.check_arguments(inputs, attrs)
        if self.options.log_device_placement:
            shown = ", ".join("?" if t is None else registry.show_dtypes([t]) for t in dtypes)
            logging.getLogger("paradev").warning("%s(%s): %s", op.name, shown, self.name_for(op))
        # A user's op without a dtype rule may not have run yet, and we must not wait for it here.
        if any(dtype is None for dtype in dtypes):
            return None
        known = op.output_dtypes(dtypes, attrs)
        if registry.holds(op):  # A graph's op must be free to go with its function.
            self.kernels[key] = tracing.timed(op.name, op.kernel), known
        return known

    def placed_nests(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> list[Nest]:
        """Checks a collective that is to run as an op, and makes tensors of its leaves."""
        op.check_arguments(inputs, without_options(attrs))
        refuse_writes(op, attrs, "an op")
        assert op.collective
        nests = [op.collective.nest_of(x, attrs) for x in inputs]
        for nest in nests:
            nest.leaves = [x if x is None else self.place(op, x) for x in nest.leaves]
        return nests

    def _adopted(self, value: object) -> object:
        """Moves other devices' tensors in a collective's value here, in sight of interpreters."""

        def is_foreign(x: object) -> bool:
            return isinstance(x, ParallelTensor) and x._context is not self

        try:
            nest = OpenNest(value)
        except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
            return value
        if not any(map(is_foreign, nest.leaves)):
            return value
        return nest.map(lambda x: self.device.tensor(x) if is_foreign(x) else x)

    def _interpret(
        self, op: Op | str, inputs: Sequence[object], attrs: Attrs, run: Callable[..., object]
    ) -> Any:
        try:
            op = op if isinstance(op, Op) else registry.find(op)
            is_nest = op.is_collective
            placed = list(map(self._adopted, inputs)) if is_nest else self.place_all(op, inputs)
        except StatusError:
            pass  # Running it raises the same error, and keeps the ranks in step.
        else:
            return Use(self, op, placed, attrs, run).proceed()
        return run(op, inputs, attrs)


def array_of(value: object, dtype: DTypeLike | None = None, *, copy: bool | None = True) -> Array:
    """Converts a value to the array that a tensor would hold."""
    kind = kind_of(value)
    if kind is Kind.OBJECT and isinstance(value, np.ndarray):
        raise InvalidArgumentError(
            f"cannot make a tensor of this {type(value).__name__} of {value.dtype}"
        )
    try:
        source = as_array(value, kind) if kind in ADAPTED_KINDS else value
        array = np.array(source, dtype, order="C", copy=copy)
    except NUMPY_REFUSALS as error:
        raise InvalidArgumentError(f"cannot make a tensor of {value!r:.80}: {error}") from None
    if array.dtype.hasobject:
        raise InvalidArgumentError(
            f"cannot make a tensor of {value!r:.80}: it has no fixed-size dtype"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def attr_key(attrs: Attrs) -> list[object]:
    """Keys a built-in op's attrs. Only the value of `dtype` bears on its checks and outputs."""
    dtype = attrs.get("dtype")
    return [*attrs, dtype if isinstance(dtype, _HASHABLE_DTYPES) else repr(dtype)]


def known_dtype(x: object) -> Any:
    """Gives an input's dtype without waiting, or None if only running its op can tell."""
    if not isinstance(x, ParallelTensor):
        return type(x)
    return x._dtype if x._value is None else x._value.dtype


def holds_objects(value: object) -> bool:
    """Says whether a nest has a handle to something that is no array."""
    try:
        leaves = Nest(value).leaves
    except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
        return False
    return any(isinstance(x, ParallelTensor) and known_dtype(x) == OBJECT for x in leaves)


def _collect(device: object, kind: str, x: object, **options: object) -> object:
    return getattr(device, kind)(x, **options)


def collective_dtypes(op: Op, leaves: Sequence[object], attrs: Attrs) -> DTypes | None:
    dtypes = [known_dtype(x) for x in leaves]
    if any(dtype is None for dtype in dtypes):
        return None
    return op.output_dtypes(dtypes, without_options(attrs))


def refuse_writes(op: Op, attrs: Attrs, maker: str) -> None:
    """Raises if a collective is asked to write into the caller's arrays."""
    if attrs.get("out") is not None or attrs.get("in_place"):
        option = "in_place=True" if attrs.get("in_place") else "out="
        raise InvalidArgumentError(f"{op.name}: {maker} makes new tensors, so it takes no {option}")


def without_options(attrs: Attrs) -> Attrs:
    return {name: value for name, value in attrs.items() if name not in ("name", "timeout")}


class Device(Protocol):
    """A `ParallelDevice`, as the layers below it see it."""

    @property
    def _context(self) -> Dispatcher: ...


def context_of(device: Device) -> Dispatcher:
    """Gives the dispatcher of what a user has passed as a device."""
    context = getattr(device, "_context", None) if hasattr(device, "all_reduce") else None
    if not isinstance(context, Dispatcher):
        raise InvalidArgumentError(f"expected a ParallelDevice, not {device!r:.80}")
    return context
