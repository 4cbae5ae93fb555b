"""The ranks of one launch on several hosts, which the supervisor reaches through `agents.py`."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from paradev.launcher.agents import LEAVE_SECONDS, Agent, Agents
from paradev.launcher.helpers.event_loop import TICK_SECONDS
from paradev.launcher.helpers.local_ranks import RankPlan, Watcher
from paradev.launcher.helpers.tunnel import Message
from paradev.launcher.plan import Site
from paradev.process.clock import Deadline

_CHUNK_BYTES = 1 << 14


class HostWatcher(Watcher, Protocol):
    """Is also told of lost hosts, and asked to make room in a rank's event pipe."""

    def read_events(self, rank: int) -> None: ...

    def lost_host(self, host: str, ranks: list[int], why: str) -> None:
        """The host is given up. `ranks` are those whose status has not arrived."""


class RemoteHost:
    """Begins the launch on one host, and hands its agent's reports to the watcher."""

    def __init__(
        self, agent: Agent, plan: Callable[[Site], RankPlan], watcher: HostWatcher
    ) -> None:
        self.agent, self.name, self.tunnel = agent, agent.name, agent.tunnel
        self._plan, self._watcher = plan, watcher
        self.site: Site | None = None
        self.is_ready = self.is_tidy = False
        self.ranks: list[int] = []
        self._ended: set[int] = set()

    def begin_when_idle(self) -> None:
        if self.agent.is_idle and not self.agent.listener:
            self.agent.begin(self._on_message)

    def _on_message(self, message: Message) -> None:
        match message:
            case ["site", *facts]:
                self.site = Site(self.name, *facts)
                self.tunnel.send("plan", self._plan(self.site))
            case ["ready"]:
                self.is_ready = True
            case ["lost", why]:
                self.is_tidy = True
                missing = [rank for rank in self.ranks if rank not in self._ended]
                self._watcher.lost_host(self.name, missing, why)
            case ["arrived", rank]:
                self.ranks.append(rank)
                self._watcher.arrived(rank)
            case ["stopped", rank, is_stopped]:
                self._watcher.stopped(rank, is_stopped)
            case ["vanished", rank]:
                self._watcher.vanished(rank)
            case ["ended", rank, status, out_of_memory]:
                while not self.tunnel.flush(f"events {rank}"):
                    self._watcher.read_events(rank)
                self._ended.add(rank)
                self._watcher.ended(rank, status, out_of_memory)
            case ["tidy"]:
                self.is_tidy, self.agent.has_ranks = True, False


class RemoteRanks:
    """Does through the host agents what `LocalRanks` does on one host.

    It runs on the event loop's thread, but for one thread per rank that copies its input. In a job
    on this host alone it has no hosts.
    """

    def __init__(self, agents: Agents, first_spare: int, input_is_free: threading.Event) -> None:
        self._agents, self._first_spare, self._input_is_free = agents, first_spare, input_is_free
        self.hosts: list[RemoteHost] = []

    @property
    def has_lost_a_host(self) -> bool:
        return len(self._present()) < len(self.hosts)

    @property
    def placement(self) -> dict[str, int]:
        """How many processes were started on each host that has not been lost since."""
        return {host.name: len(host.ranks) for host in self._present()}

    def are_ready(self, is_late: bool) -> bool:
        """Waits for an answer from every host, so that all that fail are named at once."""
        unready = [host for host in self._present() if not host.is_ready]
        for host in unready:
            if is_late:
                host.agent.lose("it did not answer")
            else:
                host.begin_when_idle()
        if unready and not is_late:
            return False
        self.require_all()
        return True

    def require_all(self) -> None:
        self._agents.require([host.name for host in self.hosts])

    @property
    def is_tidy(self) -> bool:
        return all(host.is_tidy or not host.ranks for host in self.hosts)

    @property
    def is_backed_up(self) -> bool:
        return any(host.tunnel.is_backed_up for host in self.hosts)

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        for host in self.hosts:
            host.agent.has_ranks = host.agent.has_run_ranks = True
            host.tunnel.send("start", host.ranks, self._first_spare, self._agents.progress)
            for rank in host.ranks:
                stdin, *outputs = streams[rank]
                host.tunnel.carry({f"stdin {rank}": _through_a_pipe(stdin, self._input_is_free)})
                for name, pipe in zip(("stdout", "stderr", "events"), outputs, strict=True):
                    host.tunnel.deliver(f"{name} {rank}", pipe)

    def signal(self, rank: int, number: int) -> None:
        for host in self._present():
            if rank in host.ranks:
                host.tunnel.send("signal", rank, number)

    def tell(self, pipe: str, line: str, rank: int | None = None) -> None:
        for host in self._present():
            if rank is None or rank in host.ranks:
                host.tunnel.send("tell", pipe, line, rank)

    def share_a_host(self, rank: int, other: int) -> bool:
        return any(rank in host.ranks and other in host.ranks for host in self.hosts)

    def ask_for_pause(self, on: bool) -> None:
        for host in self._present():
            host.tunnel.send("pause", on)

    def close(self) -> None:
        """Ends the launch on each host, and hears what the ranks had still to say."""
        agents = [host.agent for host in self.hosts if host.agent.listener]
        for agent in agents:
            agent.tunnel.send("end")
        deadline = Deadline(LEAVE_SECONDS, self._agents.awake)
        try:
            while not deadline.has_passed and not all(a.is_idle or a.lost_because for a in agents):
                self._agents.run_once()
        finally:
            for agent in agents:
                agent.listener = None
                agent.tunnel.drop_pipes()

    def _present(self) -> list[RemoteHost]:
        return [host for host in self.hosts if not host.agent.lost_because]


def _through_a_pipe(source: int, is_free: threading.Event) -> int:
    """Copies input to a pipe: a file cannot be waited for, nor a terminal made nonblocking."""
    reader, writer = os.pipe()

    def copy() -> None:
        # In a shell's background, reading the terminal then fails, and does not stop the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(writer, 0)  # Once the reader has gone, input is the next attempt's.
        with (
            contextlib.suppress(OSError),
            open(source, "rb", 0) as file,
            open(writer, "wb") as pipe,
        ):
            while writer not in dict(poller.poll()):
                if not is_free.is_set():  # A debugger on another rank has the terminal.
                    is_free.wait(TICK_SECONDS)
                    continue
                if not (data := file.read(_CHUNK_BYTES)):
                    break
                pipe.write(data)
                pipe.flush()

    threading.Thread(target=copy, name="paradev-input", daemon=True).start()
    return reader
