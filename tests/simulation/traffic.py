"""Counts the messages of each collective. As a script, it prints the table of docs/scaling.md.

PYTHONPATH=tests python -m simulation.traffic
"""

import os
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from paradev.collectives import catalog, reductions
from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.native import _native
from paradev.process.syscalls import memfd_create
from paradev.transport import hub, shared_memory
from paradev.transport.peers import ProcessInfo
from simulation import world
from simulation.network import Wire

_LARGE = 256 << 10


def _kernel(name):
    return catalog.COLLECTIVES[name].kernel


def _reduction(nbytes):
    x = np.arange(nbytes // 8)

    def all_reduce(call):
        total = reductions.all_reduce(call, None, x, "sum", None, None)
        assert np.array_equal(total, x * call.view.size)

    return all_reduce


def _broadcast(nbytes):
    x = np.arange(nbytes // 8)

    def broadcast(call):
        assert np.array_equal(_kernel("broadcast")(call, None, None if call.view.rank else x), x)

    return broadcast


def _all_gather(call):
    found = _kernel("all_gather")(call, None, np.array([call.view.rank]))
    assert np.array_equal(found, np.arange(call.view.size))


COLLECTIVES = {
    "`barrier`": Call.meet,
    "`all_reduce`, 8 B": _reduction(8),
    "`all_reduce`, 256 KiB": _reduction(_LARGE),
    "`broadcast`, 8 B": _broadcast(8),
    "`broadcast`, 256 KiB": _broadcast(_LARGE),
    "`all_gather`, 8 B each": _all_gather,
}


class Traffic(NamedTuple):
    """Each is that of the rank which has the most."""

    messages: int
    """Sent or received, whichever is more."""
    peers: int
    nbytes: int


class _Hub(hub.Hub):
    """Connected by hand, since opening takes a message between every two ranks."""

    def __init__(self, process):
        super().__init__(Wire(process), process.clock)
        self.peers = process.world.peers
        self.piece_bytes = self.wire.piece_bytes(one_host=False)
        host = self.peers[self.own].host
        self.neighbours = {rank: peer for rank, peer in self.peers.items() if peer.host == host}

    def send(self, peer, address, message, body=None):
        raise AssertionError(f"a collective that succeeds has sent {message}")


class _Process(world.Process):
    def _run(self, script):
        self.hub = _Hub(self)
        group, segment, seats = Group(self.hub, 60), None, len(self.hub.neighbours)
        if seats > 1 and self.world.transport == "auto":
            descriptor = self.world.segments[self.world.hosts[self.member]]
            arguments = descriptor, seats, True, group.sequence, group.check
            segment = shared_memory.attach_segment(os.getpid(), *arguments)
        group.connect(dict.fromkeys(self.hub.peers, group.messenger.address), segment)
        for name, body in script.items():
            self.traffic = []
            group.run("collective", body)
            self.note(name, self.traffic)

    def pause(self, least, most):
        self.world.pass_baton(self)

    def _leave(self):
        self.fate = "finished"


class _World(world.World):
    """Ranks take turns and no time passes, which is quick for many ranks."""

    process_type = _Process

    def delay(self):
        return 0.0

    def next_to_run(self):
        self.running.append(self.running.pop(0))
        return self.running[-1]


def count(hosts, ranks_per_host, transport="auto"):
    """The traffic of each collective. The simulation must be installed."""
    names = [str(host) for host in range(hosts) for _ in range(ranks_per_host)]
    job = _World(names, 0, 60, 0, (), transport)
    job.peers = {
        rank: ProcessInfo(rank, host, host, 0, frozenset(), host) for rank, host in enumerate(names)
    }
    job.segments = {host: memfd_create("host") for host in set(names) if ranks_per_host > 1}
    try:
        for descriptor in job.segments.values():
            os.ftruncate(descriptor, ranks_per_host * _native.REGION_BYTES)
        job.run(COLLECTIVES)
    finally:
        for descriptor in job.segments.values():
            os.close(descriptor)
    for process in job.processes:
        if process.error:
            raise process.error
    return {name: _busiest([p.noted(name)[0][0] for p in job.processes]) for name in COLLECTIVES}


def _busiest(sent_by_rank):
    received = Counter(peer for sent in sent_by_rank for peer, _ in sent)
    return Traffic(
        max(*map(len, sent_by_rank), *received.values()),
        max(len({peer for peer, _ in sent}) for sent in sent_by_rank),
        max(sum(length for _, length in sent) for sent in sent_by_rank),
    )


def row(hosts, ranks_per_host, counts):
    messages = [traffic.messages for traffic in counts.values()]
    return _cells(f"{hosts * ranks_per_host:,}", f"{hosts:,}", *messages)


def _cells(*cells):
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    world.install(pytest.MonkeyPatch())
    print(_cells("Ranks", "Hosts", *COLLECTIVES))
    print("|---" * (2 + len(COLLECTIVES)) + "|")
    for ranks in 8, 64, 1024:
        for ranks_per_host in 1, 4:
            shape = ranks // ranks_per_host, ranks_per_host
            print(row(*shape, count(*shape)), flush=True)
