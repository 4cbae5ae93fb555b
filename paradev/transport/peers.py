"""Who the other processes are, and whether those on this host still live."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from paradev.process import cgroups, ids, syscalls

BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


class ProcessInfo(NamedTuple):
    """What a process tells its peers about itself when they connect."""

    member: ids.Member
    host: str
    machine: str
    """Equal for two processes only if each can name the other by its pid."""
    pid: int
    cores: frozenset[int]
    kernel: str
    """Containers that count as different hosts may still run on one kernel, and share its cores."""
    quotas: tuple[cgroups.Quota, ...] = ()


def this_process(member: ids.Member) -> ProcessInfo:
    host = socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    machine = f"{host} {boot} {os.readlink('/proc/self/ns/pid')}"
    cores = frozenset(os.sched_getaffinity(0))
    return ProcessInfo(member, host, machine, os.getpid(), cores, boot, tuple(cgroups.cpu_quotas()))


def cores_per_rank(neighbours: list[ProcessInfo]) -> float:
    """Gives the smallest share that any of them has, of the cores or of a quota."""
    cores = len({core for peer in neighbours for core in peer.cores})
    sharers = Counter(quota for peer in neighbours for quota in peer.quotas)
    return min([cores / len(neighbours), *(quota.cores / n for quota, n in sharers.items())])


def share_blas_threads(neighbours: list[ProcessInfo]) -> None:
    """Keeps the ranks of a host from each starting a thread per core, unless the user chose."""
    default, share = len(os.sched_getaffinity(0)), max(1, int(cores_per_rank(neighbours)))
    if share >= default or any(name in os.environ for name in BLAS_VARIABLES):
        return
    import threadpoolctl

    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        if pool.num_threads == default:
            pool.set_num_threads(share)


class Lifelines:
    """Watches the peers on this host through a pidfd each, under the hub's lock.

    That needs no heartbeat, so a busy rank never looks dead.
    """

    def __init__(self) -> None:
        self._poller = select.poll()
        self._descriptors: dict[ids.Peer, int] = {}
        self._never_seen: list[ids.Peer] = []

    def watch(self, peer: ids.Peer, pid: int) -> None:
        try:
            self._descriptors[peer] = syscalls.pidfd_open(pid)
        except ProcessLookupError:
            self._never_seen.append(peer)
        else:
            self._poller.register(self._descriptors[peer], select.POLLIN)

    def ended(self) -> list[ids.Peer]:
        if not (events := self._poller.poll(0)):
            return self._never_seen
        ready = {descriptor for descriptor, _ in events}
        return [peer for peer, held in self._descriptors.items() if held in ready]

    def kill(self, peer: ids.Peer) -> bool:
        """Ends a peer, or gives False if it is on another host."""
        if peer not in self._descriptors:
            return False
        with contextlib.suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self._descriptors[peer], signal.SIGKILL)
        return True

    def forget(self, peer: ids.Peer) -> None:
        if peer in self._never_seen:
            self._never_seen.remove(peer)
        if peer in self._descriptors:
            self._poller.unregister(self._descriptors[peer])
            os.close(self._descriptors.pop(peer))
