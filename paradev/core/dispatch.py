"""The one point through which every op passes, however the device is driven.

Here an op is checked, its inputs are placed, and the thread's interpreters see it. A subclass then
runs it: on this rank, or on a controller's workers.
"""

from __future__ import annotations

import abc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from paradev.config.run_scopes import RunScopes
from paradev.config.settings import DeviceOptions, Placement
from paradev.core.cancellation import CancellationToken
from paradev.core.interpreters import Use, active, onlookers
from paradev.core.pending import FinishedOp, PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.ops import registry
from paradev.ops.registry import Kernel, Op
from paradev.ops.running import NUMPY_REFUSALS
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError, StatusError
from paradev.values.arrays import Array
from paradev.values.leaves import Handle, Kind, as_array, kind_of
from paradev.values.nests import Nest

WEAK_SCALARS = (int, float, complex)
_HASHABLE_DTYPES = (type(None), type, str, np.dtype)

dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class PerThread(threading.local):
    placement: Placement | None = None


class Dispatcher(abc.ABC):
    thread: PerThread

    def __init__(self, device: Any) -> None:
        self.device = device
        self.options = DeviceOptions()
        self.run_scopes = RunScopes(tracing.scope)
        self.placement = Placement.SILENT
        self.kernels: dict[tuple[Any, ...], tuple[Kernel, Any]] = {}
        """Each kernel and its output dtypes, by op, attrs and input dtypes, once checked."""
        tracing.time_kernels_of(self)
        self.traces: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What each `paradev.function` has traced on this device."""
        dispatchers.add(self)

    def apply(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Runs an op as the executor's switches say. Operators and numpy's functions come here."""
        if active.stack:
            result = self._interpret(op, inputs, attrs, self.run_eagerly)
        else:
            result = self.run_eagerly(op, inputs, attrs)
        if onlookers:
            for onlooker in onlookers[:]:
                onlooker(op, inputs, result)
        return result

    def apply_named(self, name: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        return self.apply(registry.find(name), inputs, attrs)

    def execute(
        self,
        op: Op | str,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        *,
        start: bool = False,
        token: CancellationToken | None = None,
    ) -> Any:
        """Runs or starts an op that reports for all ranks."""
        if not active.stack:
            return self.run_for_all(op, inputs, attrs, start, token)
        started: list[PendingOp] = []

        def run(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
            outcome = self.run_for_all(op, inputs, attrs, start, token)
            started.append(outcome)
            return outcome._promised() if start else outcome

        result = self._interpret(op, inputs, attrs, run)
        if not start:
            return result
        return started[0] if started else FinishedOp(result)

    def collective(self, op: Op, x: Any, name: Any, timeout: Any, /, **attrs: Any) -> Any:
        """Blocks for plain values. On tensors it is an op like any other."""
        if not active.stack:
            return self.run_collective(op, x, name, timeout, attrs)

        def run(op: Op, inputs: Sequence[Any], _: dict[str, Any]) -> Any:
            return self.run_collective(op, inputs[0], name, timeout, attrs)

        options = {**attrs, "name": name, "timeout": timeout}
        return Use(self, op, (self._adopted(x),), options, run).proceed()

    def convey(self, op: Op, value: Any, /, **attrs: Any) -> Any:
        """Takes a value to or from the ranks, with an op of `packing`."""
        return Use(self, op, (value,), attrs, self.run_packing).proceed()

    @abc.abstractmethod
    def run_eagerly(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def run_for_all(
        self, op: Op | str, inputs: Sequence[Any], attrs: dict[str, Any], start: bool, token: Any
    ) -> Any: ...

    @abc.abstractmethod
    def run_collective(
        self, op: Op, x: Any, name: Any, timeout: Any, attrs: dict[str, Any]
    ) -> Any: ...

    @abc.abstractmethod
    def run_packing(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        """A tensor of this device with the value on each rank."""

    @abc.abstractmethod
    def reject(self, name: str, error: Exception) -> NoReturn:
        """Raises for an operator or numpy function that cannot even be dispatched."""

    @abc.abstractmethod
    def check_open(self) -> None: ...

    def name_for(self, op: Op) -> str:
        """Of the device on which the op's kernel runs."""
        return str(self.device.name)

    @property
    def policy(self) -> Placement:
        return self.placement if self.thread.placement is None else self.thread.placement

    def place(self, op: Op, x: Any) -> ParallelTensor:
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

    def place_all(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        return [x if type(x) in WEAK_SCALARS else self.place(op, x) for x in inputs]

    def checked_dtypes(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Checks all that can be before the op runs. Gives its output dtypes, if they are known."""
        dtypes = [known_dtype(x) for x in inputs]
        key = (op, *(attr_key(attrs) if attrs and op.is_builtin else attrs), *dtypes)
        if found := self.kernels.get(key):
            return op.output_dtypes(dtypes, attrs) if attrs and not op.is_builtin else found[1]
        op.check_arguments(inputs, attrs)
        if self.options.log_device_placement:
            shown = ", ".join("?" if t is None else getattr(t, "__name__", str(t)) for t in dtypes)
            logging.getLogger("paradev").warning("%s(%s): %s", op.name, shown, self.name_for(op))
        # A user's op without a dtype rule may not have run yet, and we must not wait for it here.
        if any(dtype is None for dtype in dtypes):
            return None
        known = op.output_dtypes(dtypes, attrs)
        if registry.holds(op):  # A graph's op must be free to go with its function.
            self.kernels[key] = tracing.timed(op.name, op.kernel), known
        return known

    def placed_nests(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Nest]:
        """Checks a collective that is to run as an op, and makes tensors of its leaves."""
        op.check_arguments(inputs, without_options(attrs))
        if attrs.get("out") is not None:
            raise InvalidArgumentError(f"{op.name}: an op makes new tensors, so it takes no out=")
        nests = [Nest(x) for x in inputs]
        for nest in nests:
            nest.leaves = [x if x is None else self.place(op, x) for x in nest.leaves]
        return nests

    def _adopted(self, value: Any) -> Any:
        """A collective's value, with other devices' tensors moved here in sight of interpreters."""

        def is_foreign(x: Any) -> bool:
            return isinstance(x, ParallelTensor) and x._context is not self

        try:
            nest = Nest(value)
        except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
            return value
        if not any(map(is_foreign, nest.leaves)):
            return value
        return nest.map(lambda x: self.device.tensor(x) if is_foreign(x) else x)

    def _interpret(
        self, op: Any, inputs: Sequence[Any], attrs: dict[str, Any], run: Callable[..., Any]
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


def array_of(value: Any, dtype: Any = None, *, copy: bool | None = True) -> Array:
    """The value as a tensor holds it."""
    kind = kind_of(value)
    if kind is Kind.OBJECT and isinstance(value, np.ndarray):
        raise InvalidArgumentError(
            f"cannot make a tensor of this {type(value).__name__} of {value.dtype}"
        )
    try:
        source = as_array(value, kind) if kind is Kind.TORCH else value
        array = np.array(source, dtype, order="C", copy=copy)
    except NUMPY_REFUSALS as error:
        raise InvalidArgumentError(f"cannot make a tensor of {value!r:.80}: {error}") from None
    if array.dtype.hasobject:
        raise InvalidArgumentError(
            f"cannot make a tensor of {value!r:.80}: it has no fixed-size dtype"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def attr_key(attrs: dict[str, Any]) -> list[Any]:
    """Of a built-in op's attrs, only `dtype` has a value that bears on its checks and outputs."""
    dtype = attrs.get("dtype")
    return [*attrs, dtype if isinstance(dtype, _HASHABLE_DTYPES) else repr(dtype)]


def known_dtype(x: Any) -> Any:
    """Without waiting. None if only running the op that makes `x` can tell."""
    if not isinstance(x, ParallelTensor):
        return type(x)
    return x._dtype if x._value is None else x._value.dtype


def collective_dtypes(op: Op, leaves: Sequence[Any], attrs: dict[str, Any]) -> Any:
    dtypes = [known_dtype(x) for x in leaves]
    if any(dtype is None for dtype in dtypes):
        return None
    return op.output_dtypes(dtypes, without_options(attrs))


def without_options(attrs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if name not in ("name", "timeout")}


def checked_token(token: object) -> CancellationToken | None:
    if not isinstance(token, CancellationToken | None):
        raise InvalidArgumentError(f"cancellation must be a CancellationToken, not {token!r}")
    return token
