"""The kernels of each op: which there are, which one is chosen, and how it is run.

A chosen kernel runs as a variant of its op: an `Op` like a user's, which stands for the original.
The eager fast path knows only the originals, so it has nothing to look up. A new kernel just drops
its op from the devices' caches, and with it the traces that may hold the op.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paradev.ops import registry
from paradev.ops.definitions import InputDType, PartialShape
from paradev.ops.device_types import Buffer, DeviceType, on_host, read_only
from paradev.ops.registry import CPU, Kernel, Op, show_dtypes
from paradev.status import InternalError, InvalidArgumentError, NotFoundError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import as_array, kind_of

NUMPY_REFUSALS = (ValueError, TypeError, IndexError, OverflowError)
"""What numpy raises for arguments that it cannot take."""

Attrs = dict[str, Any]
Caller = Callable[[Op, list[Any], Attrs], object]
"""Calls the op's kernel on these arguments, after its context if it takes one."""


@dataclass(frozen=True, eq=False)
class KernelDef:
    """A kernel of an op, with the device type and the dtypes for which it may be chosen."""

    op: str
    device_type: str
    dtypes: Mapping[str, tuple[DType, ...]]
    """What each constrained input may be, by its name."""
    priority: int
    takes_context: bool
    function: Kernel

    def __str__(self) -> str:
        limits = ", ".join(f"{k}: {'|'.join(map(str, each))}" for k, each in self.dtypes.items())
        call = f"{self.op}({limits})" if limits else self.op
        return f"{call} on {self.device_type}, priority {self.priority}"

    def accepts(self, names: Sequence[str], dtypes: Sequence[InputDType]) -> bool:
        """Says whether it takes inputs of these names and dtypes. A Python scalar always fits."""
        return all(
            name not in self.dtypes or isinstance(dtype, type) or dtype in self.dtypes[name]
            for name, dtype in zip(names, dtypes, strict=False)
        )

    def ties_with(self, other: KernelDef) -> bool:
        """Says whether some call could fit both, with nothing to choose between them."""
        if (self.device_type, self.priority) != (other.device_type, other.priority):
            return False
        shared = self.dtypes.keys() & other.dtypes.keys()
        return all(set(self.dtypes[name]) & set(other.dtypes[name]) for name in shared)


registered: dict[str, tuple[KernelDef, ...]] = {}
"""The kernels that users have added in this process, by op. An op's own is not among them."""
_borrowed: dict[str, tuple[KernelDef, ...]] = {}
"""The kernels that a controller has sent, which yield to this process's own."""
dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those whose caches, `kernels` and `traces`, must forget an op when its kernels change."""
version = 0
"""Rises whenever a choice may have changed."""


def add(kernel: KernelDef) -> None:
    for rival in (*_own(registry.find(kernel.op)), *registered.get(kernel.op, ())):
        if kernel.ties_with(rival):
            raise _tie(kernel, rival)
    registered[kernel.op] = (*registered.get(kernel.op, ()), kernel)
    _forget_choices(kernel.op)


def remove(kernel: KernelDef) -> None:
    registered[kernel.op] = tuple(other for other in registered[kernel.op] if other is not kernel)
    _forget_choices(kernel.op)


def checked_device_type(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise InvalidArgumentError(f'a device type is a word such as "CPU", not {name!r:.80}')
    return name.upper()


def borrow(kernels: Sequence[KernelDef]) -> None:
    """Replaces the kernels that came from a controller."""
    # A worker that shares its controller's process has them all, and must see no change.
    new = [k for k in kernels if not any(map(k.ties_with, registered.get(k.op, ())))]
    for op in {kernel.op for kernel in new}.union(op for op in _borrowed if _borrowed[op]):
        _borrowed[op] = tuple(kernel for kernel in new if kernel.op == op)
        _forget_choices(op)


def all_of(op: Op) -> list[KernelDef]:
    """Gives the op's kernels, highest priority first."""
    return sorted([*_own(op), *_added(op.name)], key=lambda kernel: -kernel.priority)


def _takes_kernels(op: Op) -> bool:
    """Says whether the kernels of its name serve it. A traced function's name is only a label."""
    return op.is_users or (op.is_builtin and not op.takes_context)


def has_choice(op: Op) -> bool:
    """Says whether anything but a call of `op.kernel` may be needed to run it on the CPU."""
    if op.name not in registered and op.name not in _borrowed:
        return op.definition is not None
    is_served = _takes_kernels(op) and any(kernel.device_type == CPU for kernel in _added(op.name))
    return is_served or op.definition is not None


def _choose(op: Op, device_type: str, dtypes: Sequence[InputDType]) -> tuple[Op, ...]:
    """Gives the op, or its variants, that can take these dtypes there, in order of trial."""
    if op.is_builtin:  # A copy with a derivative of its own must not be kept alive by the cache.
        op = registry.find(op.name)
    return _cached_choice(op, device_type, tuple(dtypes), version)


@functools.lru_cache(4096)
def _cached_choice(
    op: Op, device_type: str, dtypes: tuple[InputDType, ...], _version: int
) -> tuple[Op, ...]:
    names = op.described().input_names(len(dtypes))
    fitting = [k for k in all_of(op) if k.device_type == device_type and k.accepts(names, dtypes)]
    for first, second in itertools.pairwise(fitting):
        if first.priority == second.priority:
            raise _tie(first, second)
    return tuple([_variant(op, kernel) if kernel in _added(op.name) else op for kernel in fitting])


@functools.lru_cache(4096)
def _variant(op: Op, kernel: KernelDef) -> Op:
    return dataclasses.replace(
        op,
        kernel=kernel.function,
        is_builtin=False,
        takes_context=kernel.takes_context,
        device_type=kernel.device_type,
        stands_for=op,
    )


def _own(op: Op) -> list[KernelDef]:
    if op.definition:
        return []
    return [KernelDef(op.name, CPU, {}, 0, op.takes_context, op.kernel)]


def _added(name: str) -> list[KernelDef]:
    own = registered.get(name, ())
    return [*own, *(k for k in _borrowed.get(name, ()) if not any(map(k.ties_with, own)))]


def _tie(first: KernelDef, second: KernelDef) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"two kernels tie: {first}, and {second}. Give one another priority, or other dtypes."
    )


def _forget_choices(name: str) -> None:
    global version
    version += 1
    for dispatcher in list(dispatchers):
        dispatcher.traces.clear()
        for key in list(dispatcher.kernels):
            if key[0].name == name:
                dispatcher.kernels.pop(key, None)


@dataclass(frozen=True)
class Target:
    """Where a device's compute ops run. It tries kernels, and holds each to its op's rules."""

    plugin: DeviceType | None = None
    is_soft: bool = True
    """Whether an op that has no kernel for the plugin may run on the CPU."""

    def choices(self, op: Op, dtypes: Sequence[InputDType], attrs: Attrs) -> tuple[Op, ...]:
        """Gives the op, or its variants, in order of trial. Raises if there is none."""
        plugin = self.plugin
        if not _takes_kernels(op) or not (plugin or has_choice(op)):
            return (op,)
        if op.definition:
            op.check_arguments(dtypes, attrs)
            op.output_dtypes(dtypes, attrs)
            dtypes = op.definition.input_dtypes(dtypes, attrs)
        found: tuple[Op, ...] = ()
        if plugin and all(isinstance(d, type) or plugin.supports(d) for d in dtypes):
            found = _choose(op, plugin.name, dtypes)
        if self.is_soft or not plugin:
            found += _choose(op, CPU, dtypes)
        if not found:
            raise self._no_kernel(op, show_dtypes(dtypes))
        return found

    def run(self, op: Op, values: Sequence[Any], attrs: Attrs, call: Caller) -> list[Any]:
        """Runs the op on arrays, buffers and Python scalars. Nothing will change the outputs."""
        dtypes = [getattr(value, "dtype", type(value)) for value in values]
        choices = self.choices(op, dtypes, attrs)
        shapes: Sequence[PartialShape] = [None] * op.output_count
        if definition := op.definition:
            values = _typed(op, values, definition.input_dtypes(dtypes, attrs))
            attrs = definition.completed(attrs)
            shapes = definition.output_shapes([value.shape for value in values], attrs)
        for choice in choices:
            try:
                outputs = self._attempt(choice, values, attrs, call)
            except NUMPY_REFUSALS as error:
                if (choice.stands_for or choice).is_builtin:
                    raise refusal(op, values, error) from None
                raise
            if outputs is not None:
                if choice.stands_for:
                    _check(op, outputs, op.output_dtypes(dtypes, attrs), shapes)
                return list(map(self.plugin.hold, outputs)) if self.plugin else outputs
        raise self._no_kernel(op, _shown(values), " that takes these arguments")

    def _attempt(
        self, op: Op, values: Sequence[object], attrs: Attrs, call: Caller
    ) -> list[Array | Buffer] | None:
        """Runs one kernel. Gives None if it declines."""
        if op.device_type != CPU:
            assert self.plugin
            values = list(map(self.plugin.hold, values))
            arguments = [x.memory if type(x) is Buffer else x for x in values]
        elif op.takes_buffers:
            arguments = list(values)
        else:
            arguments = [_for_host_kernel(x) for x in values]
        result = call(op, arguments, attrs)
        if result is NotImplemented and op.stands_for:
            return None
        if op.is_builtin:
            return [np.asarray(result)]
        results = [result] if op.output_count == 1 else [] if result is None else result
        if not isinstance(results, tuple | list) or len(results) != op.output_count:
            raise InternalError(
                f"the kernel of {op.name} must return {op.output_count} outputs: {result!r:.200}"
            )
        if op.device_type == CPU:
            return [x if type(x) is Buffer else _copied(op, x) for x in results]
        assert self.plugin
        outputs: list[Array | Buffer] = []
        for memory in results:
            outputs.append(self.plugin.adopt(memory, op.name, [*values, *outputs]))
        return outputs

    def _no_kernel(self, op: Op, inputs: str, which: str = "") -> NotFoundError:
        types = [self.plugin.name] if self.plugin else []
        types += [CPU] if self.is_soft or not self.plugin else []
        known = "".join(f"\n  {kernel}" for kernel in all_of(op))
        cure = "paradev.register_kernel adds one."
        if CPU not in types:
            cure += " With allow_soft_placement, an op may run on the CPU."
        return NotFoundError(
            f"{op.name}({inputs}) has no {' or '.join(types)} kernel{which}. {cure}"
            + (f" Its kernels are:{known}" if known else "")
        )


def refusal(op: Op, values: Sequence[object], error: Exception) -> InvalidArgumentError:
    """Makes the error for one of `NUMPY_REFUSALS` from a built-in kernel."""
    return InvalidArgumentError(f"{op.name}({_shown(values)}): {error}")


@dataclass(frozen=True)
class HostKernel:
    """Stands as the kernel of a defined op, for those that call it on arrays with no device."""

    name: str

    def __call__(self, /, *values: object, **attrs: object) -> object:
        outputs = run_alone(registry.find(self.name), values, attrs)
        return outputs[0] if len(outputs) == 1 else outputs


def run_alone(op: Op, values: Sequence[object], attrs: Attrs) -> list[Array]:
    """Runs an op on the CPU with no device, and so with no context."""
    return Target().run(op, values, attrs, _call_alone)


def _call_alone(op: Op, arguments: list[object], attrs: Attrs) -> object:
    if op.takes_context:
        raise InvalidArgumentError(f"{op.name} needs a device. Pass it device.tensor(x).")
    return op.kernel(*arguments, **attrs)


def _shown(values: Sequence[object]) -> str:
    return ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, np.ndarray | Buffer) else repr(v)
        for v in values
    )


def _typed(op: Op, values: Sequence[object], dtypes: Sequence[DType]) -> list[Any]:
    """Makes arrays of Python scalars, since a defined op's kernel gets none."""
    pairs = zip(values, dtypes, strict=True)
    try:
        return [x if hasattr(x, "dtype") else np.asarray(x, dtype) for x, dtype in pairs]
    except OverflowError as error:
        raise refusal(op, values, error) from None


def _for_host_kernel(value: object) -> object:
    value = on_host(value)
    return read_only(value) if isinstance(value, np.ndarray) else value


def _copied(op: Op, result: object) -> Array:
    """Copies a result, since the kernel may go on to change what it returned."""
    array = np.array(as_array(result, kind_of(result)))
    if array.dtype.hasobject:
        raise InternalError(f"the kernel of {op.name} must return arrays: {result!r:.200}")
    return array


def _check(
    op: Op,
    outputs: Sequence[Array | Buffer],
    dtypes: Sequence[DType] | None,
    shapes: Sequence[PartialShape],
) -> None:
    for output, dtype in zip(outputs, dtypes or (), strict=False):
        if output.dtype != dtype:
            raise InternalError(f"{op.name} gave {output.dtype}, but its rule says {dtype}")
    for output, shape in zip(outputs, shapes, strict=True):
        if shape is not None and (
            len(shape) != output.ndim
            or any(n not in (None, m) for n, m in zip(shape, output.shape, strict=True))
        ):
            raise InternalError(
                f"{op.name} gave the shape {list(output.shape)}, but its rule says {list(shape)}"
            )
