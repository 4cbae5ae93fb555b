"""A device whose tensors lie in a plugin's memory. Whatever reads one gets a copy on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from paradev.collectives.group import Group
from paradev.config.settings import DeviceOptions, ExecutorSettings, Placement
from paradev.core.dispatch import Attrs, array_of
from paradev.core.tensor import ParallelTensor
from paradev.executor.context import Context
from paradev.ops.device_types import DeviceType, on_host
from paradev.ops.kernels import Target
from paradev.ops.plugins import libraries
from paradev.ops.registry import Op
from paradev.values.arrays import Array


class PluginTensor(ParallelTensor):
    """Its value is a `Buffer`, or an array of a dtype that the plugin cannot hold."""

    __slots__ = ()

    def _stored(self) -> Any:
        return super()._wait()

    def _wait(self) -> Array:
        array: Array = on_host(self._stored())
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._stored().shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._stored().size)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __repr__(self) -> str:
        if self._value is None:
            return super().__repr__()
        shown = repr(ParallelTensor(self._context, on_host(self._value)))
        return f"{shown[:-1]}, device_type={self._context.device.device_type})"


class PluginContext(Context):
    """A context that puts each new value in the plugin's memory, and has no fast path."""

    tensor_type = PluginTensor

    def __init__(
        self, group: Group, switches: ExecutorSettings, options: DeviceOptions, plugin: DeviceType
    ) -> None:
        target = Target(plugin, is_soft=options.placement is not Placement.EXPLICIT)
        super().__init__(group, switches, options, target)
        self._hold = plugin.hold

    def wrap(self, array: Array) -> ParallelTensor:
        return PluginTensor(self, self._hold(array))

    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        self.group.check_open()
        return self.wrap(array_of(value, dtype))

    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        return self.issue(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)


def open_context(group: Group, switches: ExecutorSettings, options: DeviceOptions) -> Context:
    """Makes a rank's context of the kind that the device type needs."""
    if plugin := libraries.device_type(options.device_type):
        return PluginContext(group, switches, options, plugin)
    return Context(group, switches, options, Target())
