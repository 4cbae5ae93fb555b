"""Stands in for the supervisor on one host of several, where rank parents cannot reach it.

A launcher of its own starts it as a job of one, whose stdin and stdout every MPI forwards. It holds
the host's vault, and so serves one launch after another.

    agent       "hello", with its hostname; then "beat" and "progress" at any time
    supervisor  "check", with the paths that must exist here; then "beat" at any time
    agent       "idle" or "refusal"
  for each launch:
    supervisor  "begin", with those paths again
    agent       "site", with what the supervisor must know of this host, or "refusal"
    supervisor  "plan"
    agent       "ready"; then "arrived" for each rank parent
    supervisor  "start"; then "signal", "tell" and "pause" at any time
    agent       "stopped" at any time; "vanished" and "ended" for each rank; then "tidy"
    supervisor  "end", which may come at any point
    agent       "idle", with whether the vault has files
  and at last:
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
from functools import partial

from paradev.launcher.helpers import descendants, leftovers, rank_socket, signals
from paradev.launcher.helpers.event_loop import EventLoop
from paradev.launcher.helpers.local_ranks import LocalRanks, RankPlan
from paradev.launcher.helpers.tunnel import BEAT_SECONDS, Message, Tunnel
from paradev.launcher.helpers.vault_holder import VaultHolder
from paradev.process import cgroups

_MARK = "PARADEV_AGENT"
_IFF_UP = 0x1
_IFF_LOOPBACK = 0x8


def main(timeout: str) -> None:
    signals.outlast_job_signals()
    with contextlib.ExitStack() as tidying:
        mark = os.urandom(6).hex()
        tidying.callback(leftovers.remove_marked, mark)
        _tidy_after_ranks(mark, tidying)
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
        _HostAgent(mark).serve(float(timeout))
    os._exit(0)  # The tunnel's thread may be blocked in a write.


def _tidy_after_ranks(mark: str, resources: contextlib.ExitStack) -> None:
    resources.enter_context(leftovers.removing_segments())
    # A rank parent that the launcher kills cannot end what its rank has started.
    resources.callback(descendants.end_marked, _MARK, mark)


class _HostAgent:
    """Owns the tunnel, the vault and the present launch, on the main thread."""

    def __init__(self, mark: str) -> None:
        self._loop, self._mark, self._vault = EventLoop(), mark, VaultHolder()
        self._tunnel = Tunnel(self._loop, 0, 1, self._on_message, lambda noise: None, is_agent=True)
        self._launch: _Launch | None = None
        self._resources = contextlib.ExitStack()
        self._told: dict[str, int] = {}
        self._tunnel.send("hello", socket.gethostname())

    def serve(self, timeout: float) -> None:
        tunnel, clock, next_beat = self._tunnel, self._loop.clock, 0.0
        with self._resources:
            while not tunnel.at_end and tunnel.silence < timeout:
                if clock.awake() >= next_beat:
                    tunnel.send("beat")
                    self._tell_progress()
                    next_beat = clock.awake() + BEAT_SECONDS
                self._loop.run_once()
                if self._launch:
                    self._launch.tell_if_tidy()

    def _on_message(self, message: Message) -> None:
        match message:
            case ["check" | "begin", paths] if missing := [
                p for p in paths if not os.path.exists(p)
            ]:
                self._tunnel.send("refusal", f"{missing[0]} does not exist there")
            case ["begin", _]:
                self._begin()
            case ["check", _] | ["end"]:
                self._launch = None
                self._resources.close()
                self._tell_progress()
                self._tunnel.send("idle", not self._vault.is_empty)
            case ["pause", on]:
                self._vault.set_pause(on)
            case ["leave"]:
                self._tunnel.hang_up()
            case _ if self._launch:
                self._launch.on_message(message)

    def _begin(self) -> None:
        loop = self._resources.enter_context(contextlib.closing(EventLoop()))
        self._loop.watch(loop, partial(loop.run_once, 0))
        self._resources.callback(self._loop.ignore, loop)
        try:
            self._launch = _Launch(self._mark, self._tunnel, self._vault, loop, self._resources)
        except leftovers.FolderError as error:
            self._tunnel.send("refusal", f"cannot make a temporary folder there: {error}")

    def _tell_progress(self) -> None:
        told, self._told = self._told, self._vault.progress()
        if news := dict(self._told.items() - told.items()):
            self._tunnel.send("progress", news)


class _Launch:
    """Joins this host's `LocalRanks` to the tunnel, as their `Watcher`, until `resources` closes.

    It sends what a rank has written before each report about that rank, so the supervisor sees them
    in the order that it would on its own host.
    """

    def __init__(
        self,
        mark: str,
        tunnel: Tunnel,
        vault: VaultHolder,
        loop: EventLoop,
        resources: contextlib.ExitStack,
    ) -> None:
        self._mark, self._tunnel, self._vault, self._resources = mark, tunnel, vault, resources
        self._folder = folder = leftovers.private_folder(resources, mark=mark)
        memory_folder = leftovers.memory_folder(resources, mark) or folder
        _tidy_after_ranks(mark, resources)
        resources.callback(tunnel.drop_pipes)
        listener = resources.enter_context(rank_socket.listen(folder, socket.SOMAXCONN))
        self._ranks = LocalRanks(folder, listener, loop, self, vault, resources)
        self._pipes: dict[int, list[str]] = {}
        name, cores = socket.gethostname(), cgroups.usable_cores()
        tunnel.send("site", name, cores, folder, memory_folder, _addresses())

    def tell_if_tidy(self) -> None:
        if self._pipes and self._ranks.is_tidy:
            for names in self._pipes.values():
                self._tunnel.pump(*names, to_the_end=True)
            self._pipes.clear()
            self._tunnel.send("tidy")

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

    def on_message(self, message: Message) -> None:
        match message:
            case ["plan", plan]:
                self._prepare(plan)
            case ["start", ranks, first_spare, progress]:
                self._vault.set_progress(progress)
                self._ranks.start({r: self._open_pipes(r, r >= first_spare) for r in ranks})
                self._resources.callback(self._kill_ranks)
            case ["signal", rank, number]:
                self._ranks.signal(rank, number)
            case ["tell", pipe, line, rank]:
                self._ranks.tell(pipe, line, rank)

    def _kill_ranks(self) -> None:
        for rank in self._pipes:
            self._ranks.signal(rank, signal.SIGKILL)

    def _prepare(self, plan: RankPlan) -> None:
        env = plan["env"]
        env[_MARK] = self._mark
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
