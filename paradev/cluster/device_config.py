"""Settles a device's arguments against its config, and one rank's config against its peers'."""

from __future__ import annotations

import dataclasses
import os

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.config import files, settings
from paradev.config.layout import Layout, TaskId
from paradev.config.settings import Config, DeviceOptions
from paradev.ops import device_types, kernels
from paradev.ops.plugins import libraries
from paradev.process.ids import Peer
from paradev.status import InvalidArgumentError, StatusError
from paradev.transport.peers import BLAS_VARIABLES

# These shape the graphs that ranks run together. The others concern each rank alone.
_AGREED_OPTIONS = {
    "jit_level": "global_jit_level",
    "min_graph_nodes": "min_graph_nodes",
    "optimizes_graphs": "graph optimisation",
    "device_type": "device_type",
}


class DeviceConfig:
    """One rank's config and timeout for a device that is being opened.

    The opening calls `choose_device_type`, `agreed`, `confer` and `take_effect`, in that order.
    Making one raises nothing, since a rank with a bad config must still come to tell the others.
    """

    def __init__(self, source: object, timeout: float = settings.DEFAULT_TIMEOUT) -> None:
        self._describes_launch = source is None
        self._config, self._error = Config(), None
        try:
            self._config = files.load(source)
        except StatusError as error:
            self._error = error
        self.options = self._config.options
        is_default = timeout is settings.DEFAULT_TIMEOUT
        self.timeout = (self.options.timeout or timeout) if is_default else timeout
        is_usable = isinstance(self.timeout, int | float) and self.timeout > 0
        self.patience = self.timeout if is_usable else settings.DEFAULT_TIMEOUT
        """The deadline of the opening itself."""

    def choose_device_type(self, named: object) -> None:
        """Loads its plugin. A config may ask for a type that has none, as TensorFlow's do."""
        chosen = self.options.device_type if named is None else kernels.checked_device_type(named)
        if named is None and not libraries.knows_device_type(chosen):
            ignored = {f'device_count["{chosen}"]': "no plugin supplies that device type"}
            self._config = dataclasses.replace(self._config, ignored=ignored | self._config.ignored)
            chosen = "CPU"
        libraries.device_type(chosen)
        self.options = dataclasses.replace(self.options, device_type=chosen)

    @property
    def allows_streaming(self) -> bool:
        return self.options.allows_streaming and settings.environment_allows_streaming()

    @property
    def layout(self) -> Layout | None:
        return self._config.layout

    def agreed(self) -> dict[str, object]:
        """Gives what must be the same on every rank. Raises if this rank's config is bad."""
        if self._error:
            raise self._error
        facts: dict[str, object] = {"cluster": f"({self.layout})"} if self.layout else {}
        for option, topic in _AGREED_OPTIONS.items():
            if getattr(self.options, option) != getattr(DeviceOptions, option):
                facts[topic] = getattr(self.options, option)
        return facts

    def confer(self, call: Call) -> None:
        """Checks which task each rank takes itself for. Rank 0 warns for all."""
        if plugin := device_types.registered.get(self.options.device_type):
            hub = call.hub
            hosts = [hub.peers[peer].host for peer in range(hub.own + 1)]
            plugin.start(hosts.count(hosts[-1]) - 1)
        said = call.share((self._config.task, self._config.ignored))
        claims = [task for task, _ in said]
        ignored = {name: why for _, found in said for name, why in found.items()}
        if len(claims) > 1 and claims[0] and len(set(claims)) == 1:
            ignored |= files.SHARED_IDENTITY
        elif self.layout:
            _check_claims(claims, self.layout)
        if call.view.rank == 0:
            files.warn_of(ignored, "config")

    def take_effect(self, group: Group, spare_count: int) -> dict[Peer, TaskId]:
        """Applies the config to a new group, or closes it as a misfit. Gives each peer's task."""
        hub, size = group.hub, group.size - spare_count
        layout = self.layout or Layout.of_one_job(size)
        places = {peer: rank for rank, peer in enumerate(group.peers)}
        if self.layout and self._describes_launch and hub.wire and not hub.wire.is_world:
            places = {peer: hub.peers[peer].member for peer in group.peers}
        else:
            try:
                layout.check_fits(size)
            except InvalidArgumentError:
                group.depart(None)
                raise
        if self.options.intra_op_threads:
            _limit_threads(self.options.intra_op_threads)
        kind = self.options.device_type
        tasks = [task._replace(device_type=kind) for task in layout.tasks()]
        return {
            peer: tasks[place] if place < len(tasks) else TaskId("spare", place, kind)
            for peer, place in places.items()
        }


def _check_claims(claims: list[TaskId | None], layout: Layout) -> None:
    for rank, (claim, task) in enumerate(zip(claims, layout.tasks(), strict=False)):
        if claim not in (None, task):
            raise InvalidArgumentError(
                f"the ServerDef of rank {rank} says that it is {claim}, but that rank is {task}. "
                "A task's rank is its index plus the number of tasks in earlier jobs."
            )


def _limit_threads(count: int) -> None:
    import threadpoolctl

    threadpoolctl.threadpool_limits(count)
    os.environ.update(dict.fromkeys(BLAS_VARIABLES, str(count)))  # for libraries not yet loaded
