"""Stands in for the supervisor on one host of several, where rank parents cannot reach it.

A launcher of its own starts it as a job of one, whose stdin and stdout every MPI forwards.

    agent       "hello", with what the supervisor must know of this host
    supervisor  "plan"
    agent       "ready" or "refusal"; then "arrived" for each rank parent
    supervisor  "start"; then "signal" and "tell" at any time
    agent       "stopped" at any time; "vanished" and "ended" for each rank; then "tidy"
    supervisor  "leave"

It kills its ranks when it has heard nothing for the timeout. So once that has passed, the
supervisor may start the job again, without a word from a host that is cut off.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import struct
import sys

from paradev.launcher.helpers import descendants, leftovers, rank_socket, signals
from paradev.launcher.helpers.event_loop import EventLoop
from paradev.launcher.helpers.local_ranks import LocalRanks, RankPlan
from paradev.launcher.helpers.tunnel import BEATS_PER_TIMEOUT, Message, Tunnel
from paradev.launcher.helpers.vault_holder import VaultHolder
from paradev.process import cgroups

_MARK = "PARADEV_JOB_FOLDER"
_IFF_UP = 0x1
_IFF_LOOPBACK = 0x8


def main(timeout: str) -> None:
    signals.outlast_job_signals()
    with contextlib.ExitStack() as tidying:
        try:
            folder = leftovers.private_folder(tidying)
            memory_folder = leftovers.memory_folder(tidying) or folder
        except leftovers.FolderError as error:
            sys.exit(f"cannot make a temporary folder on {socket.gethostname()}: {error}")
        tidying.enter_context(leftovers.removing_segments())
        # A rank parent that the launcher kills cannot end what its rank has started.
        tidying.callback(descendants.end_marked, _MARK, folder)
        # A launcher that loses touch kills its child's process group, and would leave no time to
        # tidy. Both halves tidy, so either may be killed.
        if child := os.fork():
            with signals.keeping_awake([child, os.getppid()]):
                descendants.reap_until(child)
            signals.wake(os.getppid())
            return
        os.setsid()
        descendants.signal_when_orphaned(signal.SIGCONT)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        tidying.callback(signals.wake, os.getppid())
        _HostAgent(folder, memory_folder, tidying).serve(float(timeout))
    os._exit(0)  # The tunnel's thread may be blocked in a write.


class _HostAgent:
    """Joins this host's `LocalRanks` to the tunnel. It is their `Watcher`, on the main thread.

    It sends what a rank has written before each report about that rank, so the supervisor sees them
    in the order that it would on its own host.
    """

    def __init__(self, folder: str, memory_folder: str, resources: contextlib.ExitStack) -> None:
        self._loop, self._folder = EventLoop(), folder
        self._tunnel = Tunnel(self._loop, 0, 1, self._on_message, lambda noise: None, is_agent=True)
        listener = resources.enter_context(rank_socket.listen(self._folder, socket.SOMAXCONN))
        self._ranks = LocalRanks(folder, listener, self._loop, self, VaultHolder(), resources)
        self._pipes: dict[int, list[str]] = {}
        name, cores = socket.gethostname(), cgroups.usable_cores()
        self._tunnel.send("hello", name, cores, folder, memory_folder, _addresses())

    def serve(self, timeout: float) -> None:
        tunnel, clock, next_beat = self._tunnel, self._loop.clock, 0.0
        while not tunnel.at_end and tunnel.silence < timeout:
            if clock.awake() >= next_beat:
                tunnel.send("beat")
                next_beat = clock.awake() + timeout / BEATS_PER_TIMEOUT
            self._loop.run_once()
            if self._pipes and self._ranks.is_tidy:
                for names in self._pipes.values():
                    tunnel.pump(*names, to_the_end=True)
                self._pipes.clear()
                tunnel.send("tidy")
        for rank in self._pipes:
            self._ranks.signal(rank, signal.SIGKILL)

    def arrived(self, rank: int) -> None:
        self._tunnel.send("arrived", rank)

    def stopped(self, rank: int, is_stopped: bool) -> None:
        self._tunnel.pump(*self._pipes[rank])
        self._tunnel.send("stopped", rank, is_stopped)

    def vanished(self, rank: int) -> None:
        self._tunnel.pump(*self._pipes.get(rank, ()))
        self._tunnel.send("vanished", rank)

    def ended(self, rank: int, status: int | None, out_of_memory: str | None) -> None:
        self._tunnel.pump(*self._pipes[rank], to_the_end=True)
        self._tunnel.send("ended", rank, status, out_of_memory)

    def _on_message(self, message: Message) -> None:
        match message:
            case ["plan", plan]:
                self._prepare(plan)
            case ["start", ranks, first_spare]:
                self._ranks.start({r: self._open_pipes(r, r >= first_spare) for r in ranks})
            case ["signal", rank, number]:
                self._ranks.signal(rank, number)
            case ["tell", pipe, line, rank]:
                self._ranks.tell(pipe, line, rank)
            case ["leave"]:
                self._tunnel.hang_up()

    def _prepare(self, plan: RankPlan) -> None:
        if missing := [path for path in plan["needs"] if not os.path.exists(path)]:
            self._tunnel.send("refusal", f"{missing[0]} does not exist there")
            return
        env = plan["env"]
        env[_MARK] = self._folder
        if not os.path.isdir(env["TMPDIR"] or ""):
            env["TMPDIR"] = None
        with open(os.path.join(self._folder, rank_socket.PLAN_FILE), "w") as file:
            json.dump(plan, file)
        self._tunnel.send("ready")

    def _open_pipes(self, rank: int, is_spare: bool) -> list[int]:
        stdin, feed = os.pipe()
        self._tunnel.deliver(f"stdin {rank}", feed)
        pipes = {f"{name} {rank}": os.pipe() for name in ("stdout", "stderr", "events")}
        stdout, stderr, events = pipes
        # A traceback follows earlier output, but a spare's output must follow its admission.
        self._pipes[rank] = [stderr, events, stdout] if is_spare else [stdout, stderr, events]
        self._tunnel.carry({name: pipes[name][0] for name in self._pipes[rank]})
        return [stdin, *(writer for _, writer in pipes.values())]


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`."""


_Entry._fields_ = [
    ("next", ctypes.POINTER(_Entry)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.c_void_p),
    ("mask", ctypes.c_void_p),
]


def _addresses() -> list[tuple[str, str]]:
    """Lists the IPv4 interfaces that are up, but loopback, as ("eth0", "10.0.0.2/255.255.255.0").

    The standard library gives only their names.
    """
    libc, first = ctypes.CDLL(None), ctypes.POINTER(_Entry)()
    if libc.getifaddrs(ctypes.byref(first)):  # A sandbox may forbid it, and MPI then says so.
        return []
    found, link = [], first
    while link:
        entry = link.contents
        is_up = entry.flags & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP
        if is_up and entry.address and (address := _ipv4(entry.address)):
            found.append((entry.name.decode(errors="replace"), f"{address}/{_ipv4(entry.mask)}"))
        link = entry.next
    libc.freeifaddrs(first)
    return found


def _ipv4(pointer: int) -> str | None:
    family, address = struct.unpack("H2x4s", ctypes.string_at(pointer, 8))
    return socket.inet_ntoa(address) if family == socket.AF_INET else None
