"""The ranks of one host, as the supervisor or the host agent there sees them."""

import contextlib
import os
import re
import signal
import socket
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypedDict

from paradev.launcher.helpers import rank_socket, signals
from paradev.launcher.helpers.event_loop import EventLoop
from paradev.launcher.helpers.vault_holder import VaultHolder
from paradev.process import cgroups

# A script's handler of these must run once, even if the rank was signalled along with us.
_THROUGH_THE_RANK_PARENT = (signal.SIGINT, *signals.USER_SIGNALS)
_COUNTERS = ("memory.events", "memory.oom_control")  # Version 2's, then version 1's.


class RankPlan(TypedDict):
    """Says how to start a rank. It travels in a file, so that no launcher parses the arguments."""

    command: list[str]
    env: dict[str, str | None]
    """Changes to what the launcher provides. None removes a variable."""
    cwd: str | None
    rank_variable: str
    fault_tolerant: bool
    folders: list[str]
    """What a rank parent removes if it is left alone."""


class Watcher(Protocol):
    """Hears what happens to each rank, on the event loop's thread."""

    def arrived(self, rank: int) -> None:
        """Its rank parent is ready to start it."""

    def stopped(self, rank: int, is_stopped: bool) -> None:
        """A signal has stopped or continued its process."""

    def vanished(self, rank: int) -> None:
        """Its process has gone."""

    def ended(self, rank: int, status: int | None, out_of_memory: str | None) -> None:
        """All that it wrote is in its pipes. `out_of_memory` says where that ran out, if it did."""


class _Rank:
    """Holds the ways to reach one rank: its parent's socket, its pidfd and its pipes."""

    def __init__(self, parent: socket.socket, parent_pid: int) -> None:
        self.parent, self.memory_kills = parent, _MemoryKills(parent_pid)
        self.pidfd: int | None = None
        self.early_signals: list[int] = []
        self.pipes: dict[str, int] = {}
        self.has_ended = False


class LocalRanks:
    """Starts, signals and watches this host's ranks, through their parents' sockets.

    It runs on the event loop's thread. Its descriptors belong to `resources`, whose closing hangs
    up on the rank parents, which then kill their ranks.
    """

    def __init__(
        self,
        folder: str,
        listener: socket.socket,
        loop: EventLoop,
        watcher: Watcher,
        vault: VaultHolder,
        resources: contextlib.ExitStack,
    ) -> None:
        self._folder, self._has_started = folder, False
        self._loop, self._watcher, self._resources = loop, watcher, resources
        self._vault = vault.serve(loop, resources)
        self._ranks: dict[int, _Rank] = {}
        self._untidy: set[int] = set()
        self._parent_pids: set[int] = set()
        resources.enter_context(signals.keeping_awake(self._parent_pids, self._stopped_early))
        loop.watch(listener, partial(self._accept, listener))

    @property
    def is_tidy(self) -> bool:
        """Whether all ranks that were started have gone, and their child processes too."""
        return not self._untidy

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        """Starts the ranks, and takes over each one's stdin, stdout, stderr and event pipe."""
        self._has_started = True
        for rank, given in streams.items():
            state, descriptors = self._ranks[rank], list(given)
            for name in rank_socket.PIPES_TO_A_RANK:
                reader, state.pipes[name] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                self._resources.callback(os.close, state.pipes[name])
                descriptors.append(reader)
            rank_socket.send(
                state.parent, "start", descriptors=[*descriptors, self._vault.fileno()]
            )
            for descriptor in descriptors:
                os.close(descriptor)
            self._untidy.add(rank)
            self._loop.watch(state.parent, partial(self._on_message, rank))

    def signal(self, rank: int, number: int) -> None:
        state = self._ranks[rank]
        if state.pidfd is None:
            state.early_signals.append(number)
            return
        if number in _THROUGH_THE_RANK_PARENT:
            rank_socket.send(state.parent, "pass on", number)
        else:
            signals.send(state.pidfd, number)
        signals.send(state.pidfd, signal.SIGCONT)  # A stopped process acts on no signal but KILL.

    def tell(self, pipe: str, line: str, rank: int | None = None) -> None:
        """Writes to one rank, or to all. A rank that does not read holds up nobody."""
        for state in self._ranks.values() if rank is None else [self._ranks[rank]]:
            if pipe in state.pipes and not state.has_ended:
                with contextlib.suppress(BlockingIOError, BrokenPipeError):
                    os.write(state.pipes[pipe], f"{line}\n".encode())

    def _stopped_early(self) -> Iterable[int]:
        """Finds parents that were stopped before they connected, by the job's folder."""
        return () if self._has_started else signals.stopped_with_argument(self._folder)

    def _accept(self, listener: socket.socket) -> None:
        parent = self._resources.enter_context(listener.accept()[0])
        self._parent_pids.add(pid := rank_socket.peer_pid(parent))
        self._resources.callback(signals.wake, pid)
        self._loop.watch(parent, partial(self._on_hello, _Rank(parent, pid)))

    def _on_hello(self, state: _Rank) -> None:
        self._loop.ignore(state.parent)
        match rank_socket.receive(state.parent):
            case ["hello", int(rank)], _:
                self._ranks[rank] = state
                self._watcher.arrived(rank)

    def _on_message(self, rank: int) -> None:
        state = self._ranks[rank]
        match rank_socket.receive(state.parent):
            case ["started"], [pidfd]:
                state.pidfd = pidfd
                self._resources.callback(os.close, pidfd)
                self._loop.watch(pidfd, partial(self._on_death, rank, pidfd))
                for number in state.early_signals:
                    self.signal(rank, number)
            case ["stopped", bool(is_stopped)], _:
                self._watcher.stopped(rank, is_stopped)
            case ["ended", int(status)], _:
                was_killed = status == -signal.SIGKILL
                out_of_memory = state.memory_kills.since_then() if was_killed else None
                state.has_ended = True
                self._watcher.ended(rank, status, out_of_memory)
            case _:  # It has tidied up, or died.
                self._loop.ignore(state.parent)
                self._untidy.remove(rank)
                if not state.has_ended:
                    self._watcher.ended(rank, None, None)

    def _on_death(self, rank: int, pidfd: int) -> None:
        self._loop.ignore(pidfd)
        self._watcher.vanished(rank)


class _MemoryKills:
    """Reads the kernel's counts of the processes that it has killed for lack of memory."""

    def __init__(self, pid: int) -> None:
        """Counts for the children of that process."""
        groups = cgroups.folders("memory", pid)[:1]
        self._counters = {group / name: "its cgroup" for group in groups for name in _COUNTERS}
        self._counters[Path("/proc/vmstat")] = "its host"
        self._before = self._count()[0]

    def since_then(self) -> str | None:
        """Says where memory has run out since this object was made, if it has."""
        count, where = self._count()
        return where if count > self._before else None

    def _count(self) -> tuple[int, str]:
        """Reads the nearest count that it can. The host's includes other people's jobs."""
        for path, where in self._counters.items():
            with contextlib.suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                    return int(found[1]), where
        return 0, ""
