"""A device whose tensors lie in a plugin's memory. Whatever reads one gets a copy on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paradev.collectives.group import Group
from paradev.config.settings import DeviceOptions, ExecutorSettings, Placement
from paradev.core.dispatch import array_of
from paradev.core.tensor import ParallelTensor
from paradev.executor.context import Context
from paradev.ops.device_types import on_host
from paradev.ops.plugins import libraries
from paradev.ops.registry import Op
from paradev.ops.running import Target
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
    tensor_type = PluginTensor

    def __init__(
        self, device: Any, group: Group, switches: ExecutorSettings, target: Target
    ) -> None:
        super().__init__(device, group, switches)
        assert target.plugin
        self.target, self._hold = target, target.plugin.hold

    def wrap(self, array: Array) -> ParallelTensor:
        return PluginTensor(self, self._hold(array))

    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        self.group.check_open()
        return self.wrap(array_of(value, dtype))

    def stored(self, tensor: ParallelTensor) -> Any:
        return tensor._stored() if isinstance(tensor, PluginTensor) else tensor._wait()

    def run_eagerly(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        return self.issue(op, inputs, attrs, reports_for_all=not self.thread.queue.streaming)


def open_context(
    device: Any, group: Group, switches: ExecutorSettings, options: DeviceOptions
) -> Context:
    plugin = libraries.device_type(options.device_type)
    if plugin is None:
        return Context(device, group, switches)
    target = Target(plugin, is_soft=options.placement is not Placement.EXPLICIT)
    return PluginContext(device, group, switches, target)
