"""What a worker can be told to do, and what it keeps for its controller."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from paradev.controller.pickling import pickled
from paradev.controller.protocol import DEVICE, NUMBERED, Form
from paradev.core.dispatch import active, known_dtype
from paradev.core.pending import CancellationToken, PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.context import Context
from paradev.ops import kernels, registry
from paradev.ops.kernels import Attrs
from paradev.ops.registry import Op
from paradev.parallel_device import ParallelDevice
from paradev.process.shielding import Lock
from paradev.status import (
    CancelledError,
    Code,
    InvalidArgumentError,
    NotFoundError,
    Status,
    error_for,
)
from paradev.values import parcels
from paradev.values.arrays import Array, bytes_of
from paradev.values.leaves import contiguous
from paradev.values.nests import Nest

_NO_ATTRS: Attrs = {}


class MissingValue(LookupError):
    """No component has this number, since the op that was to make it has failed."""


class _Components(dict[int, Any]):
    """This rank's components, by the tensors' numbers."""

    def __missing__(self, number: int) -> NoReturn:
        raise MissingValue(number)


class _Ops(dict[str | int, Op]):
    """Built-in ops by name, and others by the number that the controller gave them."""

    def __init__(self) -> None:
        self.definitions: dict[int, tuple[str | None, bytes | str]] = {}

    def __missing__(self, key: str | int) -> Op:
        self[key] = op = registry.find(key) if isinstance(key, str) else self._load(key)
        return op

    def _load(self, number: int) -> Op:
        name, data = self.definitions[number]
        with contextlib.suppress(NotFoundError):
            if name:
                return registry.find(name)
        if isinstance(data, str):
            raise InvalidArgumentError(data)
        op: Op = pickle.loads(data)
        return op


class Store:
    """The devices, tensors and ops that a worker keeps under its controller's numbers.

    All lanes share it without a lock: each change is one operation on a dict, and the controller
    orders the uses of a number.
    """

    def __init__(self, device: ParallelDevice, on_close: Callable[[], None]) -> None:
        """`on_close` is called whenever a device has been closed."""
        self.member, self._on_close = device._group.hub.own, on_close
        self.values, self.ops = _Components(), _Ops()
        self.contexts: dict[int, Context] = {}
        self.adopt(0, device)

    def adopt(self, number: int, device: ParallelDevice) -> list[int]:
        """Keeps a device, and gives its members."""
        assert device._local
        context = self.contexts[number] = device._local.context
        # A controller cannot skip a call on one rank, so there is nothing to find by counting.
        context.runtime.counts_failures = False
        return context.group.peers

    def close_device(self, context: Context) -> None:
        try:
            context.end(None)
        finally:
            for number, found in list(self.contexts.items()):
                if found.group.closed_because:
                    self.contexts.pop(number, None)
            for number, value in list(self.values.items()):
                if getattr(value, "_context", None) is context:
                    self.values.pop(number, None)
            self._on_close()


class Handlers:
    """Carries out one lane's instructions. Each names a method, whose result is the reply.

    It is used on the lane's thread. Only `token` and `free_peers` are for other threads.
    """

    def __init__(self, store: Store, context: Context) -> None:
        self.store, self.values, self.context = store, store.values, context
        self.mode, self.token = 0, CancellationToken()
        """Those of the instruction that is running."""
        self.poison: BaseException | None = None
        """The failure behind which instructions are dropped, until `reopen`."""
        self.arrays: list[Array] = []
        """Those that came with the batch."""
        self.attached: list[Array] = []
        """Those that go with the reply."""
        self._scopes: list[contextlib.ExitStack] = []
        self._is_inside_run = False
        self._run_lock = Lock()  # taken before the hub's

    def nothing(self) -> None:
        """Does nothing. It is sent for the tensors that go with it, to be freed."""

    def reopen(self) -> None:
        self.poison = None

    def apply(self, key: str | int, output: int, inputs: list[Any], attrs: bytes | None) -> None:
        """Runs a built-in op with one output. Inputs are numbers, or scalars in tuples."""
        values = self.values
        values[output] = self.context.run_eagerly(
            self.store.ops[key],
            [_present(values[x]) if type(x) is int else x[0] for x in inputs],
            pickle.loads(attrs) if attrs else _NO_ATTRS,
        )

    def issue(
        self, key: str | int, outputs: list[int], inputs: list[Any], attrs: bytes
    ) -> list[np.dtype | None]:
        """Runs any compute op, and gives the dtypes of its outputs."""
        result = self.context.issue(
            self.store.ops[key],
            [_present(self.values[x]) if type(x) is int else x[0] for x in inputs],
            self._unpickled(attrs) if attrs else {},
            reports_for_all=bool(self.mode & NUMBERED),
            token=self.token,
        )
        tensors = (result,) if len(outputs) == 1 else result or ()
        self.values.update(zip(outputs, tensors, strict=True))
        return [known_dtype(tensor) for tensor in tensors]

    def collective(self, name: str, outputs: list[int], arguments: bytes) -> None:
        inputs, attrs = self._unpickled(arguments)
        result = self.context.issue(name, inputs, attrs, reports_for_all=True, token=self.token)
        leaves = [] if result is None else [x for x in Nest(result).leaves if x is not None]
        self.values.update(zip(outputs, leaves or [None] * len(outputs), strict=True))

    def receive(
        self, outputs: list[int], parts: list[Array] | dict[int, list[Array]] | None
    ) -> None:
        """Keeps new components. Small ones are in `parts`, for all members or for each."""
        if isinstance(parts, dict):
            parts = parts[self.store.member]
        for output, array in zip(outputs, self.arrays if parts is None else parts, strict=True):
            self.values[output] = self.context.wrap(array)

    def copy(self, output: int, source: int, dtype: np.dtype | None) -> None:
        self.values[output] = self.context.copy_of(_present(self.values[source]), dtype)

    def describe(self, number: int) -> Form:
        tensor = self.values[number]
        if tensor is None:
            return None
        if tensor._value is None:
            return type(tensor._held()).__name__
        return tensor.dtype, tensor.shape

    def read(self, number: int, sender: int) -> object:
        """Has one member send its component. Digests show whether the others' are the same."""
        import xxhash

        if (tensor := self.values[number]) is None:
            return None
        array = contiguous(tensor._wait())
        if sender == self.store.member:
            self.attached.append(array)
        return array.dtype, array.shape, xxhash.xxh3_128_digest(_significant_bytes(array))

    def fetch(self, numbers: list[int], sender: int | None) -> list[bytes | None] | None:
        """Gives a pickle for each component, or None where it is the next attached array."""
        if sender not in (None, self.store.member):
            return None
        found: list[bytes | None] = []
        for tensor in map(self.values.__getitem__, numbers):
            if tensor is None or isinstance(tensor, packing.Held):
                found.append(pickled(None if tensor is None else tensor._held(), "the value"))
            else:
                found.append(None)
                self.attached.append(contiguous(tensor._wait()))
        return found

    def run(self, output: int, call: bytes) -> object:
        """Calls the user's function, keeps its result whole, and gives the result's form."""
        context = self.context
        try:
            with self._inside_run():
                if self.token.cancelled:
                    raise CancelledError("run was cancelled")
                function, arguments = self._unpickled(call, self.arrays)
                result = packing.invoke(function, context.device, *packing.components(arguments))
                return self._keep(output, result, packing.results(result))
        finally:
            active.stack = ()

    def call_numpy(self, output: int, inputs: list[int], call: bytes) -> object:
        """Does the same for a numpy call. It also gives the leaves that are no arrays, pickled."""
        tensors = [_present(self.values[number]) for number in inputs]
        result = self.context.run_numpy(self._unpickled(call), tensors, reports_for_all=False)
        whole = result.with_arrays([tensor._wait() for tensor in result.arrays]).value()
        others = pickled(result.others, "the result")
        return self._keep(output, whole, result.nest), result.places, others

    def _keep(self, output: int, whole: object, nest: Nest) -> object:
        handles = [packing.handle(self.context, leaf) for leaf in nest.leaves]
        self.values[output] = whole, handles
        dtypes = [None if handle is None else known_dtype(handle) for handle in handles]
        nesting = pickled(nest.map(lambda leaf: None), "the result's nesting")
        return repr(nest.keys), dtypes, nesting  # A key may be of the user's own class.

    def spread(self, source: int, outputs: list[int | None]) -> None:
        """Gives each leaf of a run's result a number."""
        pairs = zip(outputs, self.values.pop(source)[1], strict=True)
        self.values.update({output: leaf for output, leaf in pairs if output is not None})

    def hold(self, number: int) -> None:
        """Makes one handle of a run's result, whose form differs between ranks."""
        self.values[number] = packing.Held(self.context, self.values[number][0])

    def withhold(self, numbers: list[int]) -> None:
        """Leaves these tensors without a component on the first rank."""
        if self.context.group.rank == 0:
            self.values.update(dict.fromkeys(numbers))

    def start(self, output: int, call: bytes) -> bool:
        """Calls a function that gives a `PendingOp`, keeps that, and tells its `progress`."""
        function, argument = self._unpickled(call, self.arrays)
        pending = function(self.context.device, packing.components(argument))
        self.values[output] = packing.Held(self.context, pending)
        return self.progress(output)

    def progress(self, number: int) -> bool:
        """Tells whether a pending op has ended well, and raises its error if it has failed."""
        pending: PendingOp = self.values[number]._held()
        if is_done := pending.done:
            pending.join()
        return is_done

    def cancel(self, number: int) -> None:
        if (handle := self.values.get(number)) is not None:
            handle._held().cancel()

    def refuse(self, status: Status) -> None:
        """Fails for a call that the controller has refused, and whose error is due at its join."""
        raise error_for(status.code, status.message)

    def split(self, wishes: dict[int, tuple[int | None, int, int]]) -> list[int] | None:
        color, key, number = wishes[self.store.member]
        part = self.context.device.split(color, key)
        return None if part is None else self.store.adopt(number, part)

    def method(self, name: str, args: Sequence[object], kwargs: Attrs) -> object:
        """Calls a method of the rank's own device."""
        return getattr(self.context.device, name)(*args, **kwargs)

    def borrow_kernels(self, sent: list[kernels.KernelDef]) -> None:
        kernels.borrow(sent)

    def enter_options(self, options: str) -> None:
        self._scopes.append(contextlib.ExitStack())
        self._scopes[-1].enter_context(self.context.device.run_options(options))

    def exit_options(self) -> None:
        self._scopes.pop().close()

    def realign(self) -> None:
        """Resets after a failed run, in which ranks may have made different collectives."""
        if not set(self.context.group.ledger.departures) & set(self.context.group.peers):
            self.context.device.reset_collectives()

    def close(self) -> None:
        self.store.close_device(self.context)

    def free_peers(self) -> None:
        """Aborts for a cancelled function, which may wait in any call, as may its peers'."""
        with self._run_lock:
            if self._is_inside_run and self.mode & NUMBERED and self.token.cancelled:
                self._abort("was cancelled")

    @contextlib.contextmanager
    def _inside_run(self) -> Iterator[None]:
        self._is_inside_run = True
        try:
            yield
        except BaseException:
            if self.mode & NUMBERED:
                self._abort("failed")
            raise
        finally:
            with self._run_lock:
                self._is_inside_run = False

    def _abort(self, what: str) -> None:
        group = self.context.group
        status = Status(Code.CANCELLED, f"the function {what} on rank {group.rank}")
        group.failures.abort(status, [group.rank], is_weak=True)

    def _unpickled(self, data: bytes, arrays: Sequence[Array] = ()) -> Any:
        def resolve(number: int) -> object:
            return self.context.device if number == DEVICE else self.values[number]

        return parcels.loads(data, resolve, arrays)


def _significant_bytes(array: Array) -> bytes | memoryview:
    """Gives an array's bytes without the padding of a long double, which holds anything."""
    if array.dtype.type in (np.longdouble, np.clongdouble):
        return repr(array.tolist()).encode()
    return bytes_of(array).data


def _present(tensor: ParallelTensor | None) -> ParallelTensor:
    if tensor is None:
        raise InvalidArgumentError(
            "an input has no component here: gather and reduce leave their result on the root, "
            "and an exclusive scan without an identity leaves none on rank 0"
        )
    return tensor
