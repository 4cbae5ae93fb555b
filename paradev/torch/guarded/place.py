"""Where this rank stands in its job, for libraries that expect torchrun to have told them."""

import functools
import logging
import os
import socket
from collections import Counter
from dataclasses import dataclass

import paradev_autoload
from paradev.parallel_device import ParallelDevice
from paradev.process import launch

_LOOPBACK, _TORCHRUNS_PORT = "127.0.0.1", "29500"
_COUNTS = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"


@dataclass(frozen=True)
class Place:
    rank: int
    hosts: list[str]
    """The host of each rank."""

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.hosts)

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @property
    def host_number(self) -> int:
        return list(self.counts).index(self.hosts[self.rank])

    def export(self) -> None:
        """Sets those of torchrun's variables that are missing. Only NCCL uses the address."""
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.counts[self.hosts[self.rank]],
            "GROUP_RANK": self.host_number,
            "MASTER_ADDR": self.hosts[0],
            "MASTER_PORT": _TORCHRUNS_PORT,
        }
        for name, value in variables.items():
            os.environ.setdefault(name, str(value))


def on_one_host() -> Place | None:
    """The place, if the launcher's variables show that the job has only this host."""
    if not launch.is_launched():
        return Place(0, [_LOOPBACK])
    told = paradev_autoload.launched_ranks()
    rank, size, here = (int(told.get(name, 0)) for name in _COUNTS)
    return Place(rank, [_LOOPBACK] * size) if rank < size <= here else None


@functools.cache
def find() -> Place:
    """Finds and exports the place. On several hosts, the first call is a collective."""
    place = on_one_host()
    if place is None:
        with ParallelDevice() as device:
            place = Place(device.rank, device.all_gather(socket.gethostname(), parts=True))
    place.export()
    return place


@functools.cache
def warn_of_copies(cause: str) -> None:
    logging.getLogger("paradev").warning(
        "paradev: %s, so each rank that trains does so alone, on a copy of its own.", cause
    )
