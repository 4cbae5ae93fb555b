"""What a worker can be told to do. Each deed runs on a lane's thread, and may give a reply."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from paradev.controller.pickling import pickled, unpickled
from paradev.controller.protocol import DEVICE, NUMBERED
from paradev.core.dispatch import active, known_dtype
from paradev.executor import calls
from paradev.ops import kernels
from paradev.process import launch
from paradev.status import CancelledError, InvalidArgumentError
from paradev.values.arrays import Array, bytes_of
from paradev.values.leaves import contiguous
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.controller.worker.runner import Runner

deeds: dict[str, Callable[..., Any]] = {}
_NO_ATTRS: dict[str, Any] = {}


def _deed(function: Callable[..., Any]) -> None:
    deeds[function.__name__] = function


@_deed
def nothing(runner: Runner) -> None:
    """Carries frees."""


@_deed
def reopen(runner: Runner) -> None:
    runner.poison = None


@_deed
def apply(runner: Runner, key: Any, output: int, inputs: list[Any], attrs: bytes | None) -> None:
    """A built-in op with one output. Inputs are tensors' numbers, and scalars in tuples."""
    values = runner.values
    values[output] = runner.context.run_eagerly(
        runner.worker.ops[key],
        [_present(values[x]) if type(x) is int else x[0] for x in inputs],
        pickle.loads(attrs) if attrs else _NO_ATTRS,
    )


@_deed
def issue(runner: Runner, key: Any, outputs: list[int], inputs: list[Any], attrs: bytes) -> Any:
    """Any compute op. Gives the dtypes of its outputs."""
    result = runner.context.issue(
        runner.worker.ops[key],
        [_present(runner.values[x]) if type(x) is int else x[0] for x in inputs],
        _unpickled(runner, attrs) if attrs else {},
        reports_for_all=bool(runner.mode & NUMBERED),
        token=runner.token,
    )
    tensors = (result,) if len(outputs) == 1 else result or ()
    runner.values.update(zip(outputs, tensors, strict=True))
    return [known_dtype(tensor) for tensor in tensors]


@_deed
def collective(runner: Runner, name: str, outputs: list[int], arguments: bytes) -> None:
    inputs, attrs = _unpickled(runner, arguments)
    result = runner.context.issue(name, inputs, attrs, reports_for_all=True, token=runner.token)
    leaves = [] if result is None else [x for x in Nest(result).leaves if x is not None]
    runner.values.update(zip(outputs, leaves or [None] * len(outputs), strict=True))


@_deed
def receive(runner: Runner, outputs: list[int], parts: Any) -> None:
    """Small components come in the instruction: a list for all, or one for each member."""
    if isinstance(parts, dict):
        parts = parts[runner.worker.member]
    for output, array in zip(outputs, runner.arrays if parts is None else parts, strict=True):
        runner.values[output] = runner.context.wrap(array)


@_deed
def copy(runner: Runner, output: int, source: int, dtype: Any) -> None:
    runner.values[output] = runner.context.copy_of(_present(runner.values[source]), dtype)


@_deed
def describe(runner: Runner, number: int) -> Any:
    """The dtype and shape, or the name of a type that is no array, or None."""
    tensor = runner.values[number]
    if tensor is None:
        return None
    if tensor._value is None:
        return type(tensor._held()).__name__
    return tensor.dtype, tensor.shape


@_deed
def read(runner: Runner, number: int, sender: int) -> Any:
    """One member sends its component. Digests show whether the others' are the same."""
    import xxhash

    if (tensor := runner.values[number]) is None:
        return None
    array = contiguous(tensor._wait())
    if sender == runner.worker.member:
        runner.attached.append(array)
    return array.dtype, array.shape, xxhash.xxh3_128_digest(_significant_bytes(array))


def _significant_bytes(array: Array) -> Any:
    """A long double has padding, which holds anything."""
    if array.dtype.type in (np.longdouble, np.clongdouble):
        return repr(array.tolist()).encode()
    return bytes_of(array)


@_deed
def fetch(runner: Runner, numbers: list[int]) -> list[bytes | None]:
    """A pickle for each component, or None where it is the next array beside the reply."""
    found: list[bytes | None] = []
    for tensor in map(runner.values.__getitem__, numbers):
        if tensor is None or isinstance(tensor, calls.Held):
            found.append(pickled(None if tensor is None else tensor._held(), "the value"))
        else:
            found.append(None)
            runner.attached.append(contiguous(tensor._wait()))
    return found


@_deed
def run(runner: Runner, output: int, call: bytes) -> Any:
    """Keeps the result whole, and gives its form."""
    context = runner.context
    try:
        with runner.inside_run():
            if runner.token.cancelled:
                raise CancelledError("run was cancelled")
            function, arguments = _unpickled(runner, call, runner.arrays)
            result = calls.invoke(function, context.device, *calls.components(arguments))
            nest = calls.results(result)
            handles = [calls.handle(context, leaf) for leaf in nest.leaves]
            runner.values[output] = result, handles
            dtypes = [None if handle is None else known_dtype(handle) for handle in handles]
            nesting = pickled(nest.map(lambda leaf: None), "the result's nesting")
            return repr(nest.keys), dtypes, nesting  # A key may be of the user's own class.
    finally:
        active.stack = ()
        launch.tell_supervisor("resilient", on=True)  # `device.steps` turns it off as it ends.


@_deed
def spread(runner: Runner, source: int, outputs: list[int | None]) -> None:
    """Gives each leaf of a run's result a number."""
    pairs = zip(outputs, runner.values.pop(source)[1], strict=True)
    runner.values.update({output: leaf for output, leaf in pairs if output is not None})


@_deed
def hold(runner: Runner, number: int) -> None:
    """For a run whose results differ in form."""
    runner.values[number] = calls.Held(runner.context, runner.values[number][0])


@_deed
def split(runner: Runner, wishes: dict[int, tuple[Any, Any, int]]) -> Any:
    color, key, number = wishes[runner.worker.member]
    part = runner.context.device.split(color, key)
    return None if part is None else runner.worker.adopt(number, part)


@_deed
def method(runner: Runner, name: str, args: Any, kwargs: Any) -> Any:
    """One of the rank's own device."""
    return getattr(runner.context.device, name)(*args, **kwargs)


@_deed
def borrow_kernels(runner: Runner, sent: list[kernels.KernelDef]) -> None:
    kernels.borrow(sent)


@_deed
def enter_options(runner: Runner, options: str) -> None:
    runner.scopes.append(contextlib.ExitStack())
    runner.scopes[-1].enter_context(runner.context.device.run_options(options))


@_deed
def exit_options(runner: Runner) -> None:
    runner.scopes.pop().close()


@_deed
def realign(runner: Runner) -> None:
    """After a run that failed, ranks may have made different numbers of collectives."""
    if not set(runner.context.group.ledger.departures) & set(runner.context.group.peers):
        runner.context.device.reset_collectives()


@_deed
def close(runner: Runner) -> None:
    runner.worker.close_device(runner.context)


def _present(tensor: Any) -> Any:
    if tensor is None:
        raise InvalidArgumentError(
            "an input has no component here: gather and reduce leave their result on the root"
        )
    return tensor


def _unpickled(runner: Runner, data: bytes, arrays: Sequence[Array] = ()) -> Any:
    def resolve(number: int) -> Any:
        return runner.context.device if number == DEVICE else runner.values[number]

    return unpickled(data, resolve, arrays)
