"""Runs an op by the best kernel that takes it, and holds that kernel to the op's rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from paradev.ops import kernels
from paradev.ops.device_types import Buffer, DeviceType, on_host, read_only
from paradev.ops.registry import CPU, Op, find
from paradev.status import InternalError, InvalidArgumentError, NotFoundError
from paradev.values.leaves import as_array, kind_of

NUMPY_REFUSALS = (ValueError, TypeError, IndexError, OverflowError)


class Caller(Protocol):
    def __call__(self, op: Op, arguments: list[Any], attrs: dict[str, Any], /) -> Any:
        """Calls `op.kernel`, after its context if it takes one."""


@dataclass(frozen=True)
class Target:
    """Where a device's compute ops run."""

    plugin: DeviceType | None = None
    is_soft: bool = True
    """Whether an op that has no kernel for the plugin may run on the CPU."""

    def choices(self, op: Op, dtypes: Sequence[Any], attrs: dict[str, Any]) -> tuple[Op, ...]:
        """In order of trial, and never none."""
        plugin = self.plugin
        if not kernels.is_open(op) or not (plugin or kernels.has_choice(op)):
            return (op,)
        if op.definition:
            op.check_arguments(dtypes, attrs)
            op.output_dtypes(dtypes, attrs)
            dtypes = op.definition.input_dtypes(dtypes, attrs)
        found: tuple[Op, ...] = ()
        if plugin and all(isinstance(d, type) or plugin.supports(d) for d in dtypes):
            found = kernels.choose(op, plugin.name, dtypes)
        if self.is_soft or not plugin:
            found += kernels.choose(op, CPU, dtypes)
        if not found:
            shown = ", ".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
            raise self._no_kernel(op, shown)
        return found

    def run(self, op: Op, values: Sequence[Any], attrs: dict[str, Any], call: Caller) -> list[Any]:
        """Takes arrays, buffers and Python scalars. Gives values that nothing else will change."""
        dtypes = [getattr(value, "dtype", type(value)) for value in values]
        choices, shapes = self.choices(op, dtypes, attrs), [None] * op.output_count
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
        self, op: Op, values: Sequence[Any], attrs: dict[str, Any], call: Caller
    ) -> list[Any] | None:
        """None if the kernel declines."""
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
        outputs: list[Any] = []
        for memory in results:
            outputs.append(self.plugin.adopt(memory, op.name, [*values, *outputs]))
        return outputs

    def _no_kernel(self, op: Op, inputs: str, which: str = "") -> NotFoundError:
        types = [self.plugin.name] if self.plugin else []
        types += [CPU] if self.is_soft or not self.plugin else []
        known = "".join(f"\n  {kernel}" for kernel in kernels.all_of(op))
        cure = "paradev.register_kernel adds one."
        if CPU not in types:
            cure += " With allow_soft_placement, an op may run on the CPU."
        return NotFoundError(
            f"{op.name}({inputs}) has no {' or '.join(types)} kernel{which}. {cure}"
            + (f" Its kernels are:{known}" if known else "")
        )


def refusal(op: Op, values: Sequence[Any], error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"{op.name}({_shown(values)}): {error}")


@dataclass(frozen=True)
class HostKernel:
    """Stands as the kernel of a defined op, for those that call it on arrays with no device."""

    name: str

    def __call__(self, /, *values: Any, **attrs: Any) -> Any:
        outputs = run_alone(find(self.name), values, attrs)
        return outputs[0] if len(outputs) == 1 else outputs


def run_alone(op: Op, values: Sequence[Any], attrs: dict[str, Any]) -> list[Any]:
    return Target().run(op, values, attrs, _call_alone)


def _call_alone(op: Op, arguments: list[Any], attrs: dict[str, Any]) -> Any:
    if op.takes_context:
        raise InvalidArgumentError(f"{op.name} needs a device. Pass it device.tensor(x).")
    return op.kernel(*arguments, **attrs)


def _shown(values: Sequence[Any]) -> str:
    return ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, np.ndarray | Buffer) else repr(v)
        for v in values
    )


def _typed(op: Op, values: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """A defined op's kernel gets no Python scalars."""
    pairs = zip(values, dtypes, strict=True)
    try:
        return [x if hasattr(x, "dtype") else np.asarray(x, dtype) for x, dtype in pairs]
    except OverflowError as error:
        raise refusal(op, values, error) from None


def _for_host_kernel(value: Any) -> Any:
    value = on_host(value)
    return read_only(value) if isinstance(value, np.ndarray) else value


def _copied(op: Op, result: Any) -> Any:
    """The kernel may go on to change what it returned."""
    array = np.array(as_array(result, kind_of(result)))
    if array.dtype.hasobject:
        raise InternalError(f"the kernel of {op.name} must return arrays: {result!r:.200}")
    return array


def _check(op: Op, outputs: Sequence[Any], dtypes: Any, shapes: Sequence[Any]) -> None:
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
