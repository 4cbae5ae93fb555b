"""The supervisor's end of a job on several hosts. See `helpers/host_agent.py` for the other."""

import contextlib
import dataclasses
import math
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from paradev.launcher.helpers.event_loop import TICK_SECONDS, EventLoop
from paradev.launcher.helpers.local_ranks import Watcher
from paradev.launcher.helpers.tunnel import Tunnel
from paradev.launcher.output import Relay
from paradev.launcher.plan import RankPlan, Site
from paradev.launcher.spec import LaunchError

_CHUNK_BYTES = 1 << 14
_LEAVE_SECONDS = 3.0
# For a signal to take effect, and for clocks that differ in their rate.
_FENCE_MARGIN_SECONDS = 1.0


class HostWatcher(Watcher, Protocol):
    def read_events(self, rank: int) -> None: ...

    def lost_host(self, host: str, ranks: list[int], why: str) -> None:
        """`ranks` are those whose status has not arrived."""


class RemoteHost:
    def __init__(
        self,
        host: str,
        start: Callable[[int, int, int], subprocess.Popen[bytes]],
        plan: Callable[[Site], RankPlan],
        loop: EventLoop,
        relay: Relay,
        watcher: HostWatcher,
    ) -> None:
        """`start` gets both ends of the launcher's stdin, and its stdout, and gives its parent."""
        self.host, self._plan, self._watcher = host, plan, watcher
        self.site: Site | None = None
        self.addresses: list[list[str]] = []
        self.is_ready = self.is_tidy = False
        self.lost_because: str | None = None
        self.ranks: list[int] = []
        self._ended: set[int] = set()
        (stdin, outgoing), (incoming, stdout) = os.pipe(), os.pipe()
        self.parent = start(stdin, outgoing, stdout)
        os.close(stdin)
        os.close(stdout)
        self.tunnel = Tunnel(
            loop, incoming, outgoing, self._hear, relay.launcher_said, is_agent=False
        )

    def lose(self, why: str) -> None:
        self.lost_because, self.is_tidy = why, True
        self.tunnel.hang_up()
        self.dismiss()
        self._watcher.lost_host(self.host, [r for r in self.ranks if r not in self._ended], why)

    def dismiss(self) -> None:
        """Ends its launcher, and with it the heartbeats that keep its ranks alive."""
        assert self.parent.stdin
        self.parent.stdin.close()

    def _hear(self, message: list[Any]) -> None:
        match message:
            case ["addresses", found]:
                self.addresses = found
            case ["hello", *facts]:
                self.site = Site(self.host, *facts)
                self.tunnel.send("plan", dataclasses.asdict(self._plan(self.site)))
            case ["ready"]:
                self.is_ready = True
            case ["refusal", why]:
                self.lose(why)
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
                self.is_tidy = True


class RemoteRanks:
    """To the supervisor, what a `LocalRanks` is on one host."""

    def __init__(
        self, loop: EventLoop, timeout: float, first_spare: int, input_is_free: threading.Event
    ) -> None:
        self._input_is_free = input_is_free
        self.all: list[RemoteHost] = []
        self.fence = -math.inf
        """The time after which no rank runs on a lost host."""
        self._loop, self._timeout, self._first_spare = loop, timeout, first_spare
        self.has_started = False

    @property
    def lost(self) -> dict[str, str]:
        """Why, by host."""
        return {agent.host: agent.lost_because for agent in self.all if agent.lost_because}

    def are_ready(self, is_late: bool) -> bool:
        """Waits for an answer from every host, so that all that fail are named at once."""
        for agent in self._present():
            if not agent.is_ready:
                if not is_late:
                    return False
                agent.lose("it did not answer")
        self.require_all()
        named: dict[str, str | None] = {}
        for site in (agent.site for agent in self.all if agent.site):
            if (other := named.setdefault(site.hostname, site.host)) != site.host:
                raise LaunchError(
                    f"{other} and {site.host} both have the hostname {site.hostname}. Name each "
                    "host once, and give each a hostname of its own"
                )
        return True

    def require_all(self) -> None:
        if self.lost:
            raise LaunchError(
                "\n  and ".join(f"cannot start on {host}: {why}" for host, why in self.lost.items())
            )

    @property
    def is_tidy(self) -> bool:
        return all(agent.is_tidy or not agent.ranks for agent in self.all)

    @property
    def is_backed_up(self) -> bool:
        return any(agent.tunnel.is_backed_up for agent in self.all)

    def check(self) -> None:
        for agent in self._present():
            if agent.tunnel.at_end:
                agent.lose("its connection ended" if agent.site else "the launcher gave up")
            elif agent.site and agent.tunnel.silence >= self._timeout:
                agent.lose(f"it has been silent for {self._timeout:g} s")
            else:
                continue
            if self.has_started:
                self.fence = time.monotonic() + self._timeout + _FENCE_MARGIN_SECONDS

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        self.has_started = True
        for agent in self.all:
            agent.tunnel.send("start", agent.ranks, self._first_spare)
            for rank in agent.ranks:
                stdin, *outputs = streams[rank]
                agent.tunnel.carry({f"stdin {rank}": _through_a_pipe(stdin, self._input_is_free)})
                for name, pipe in zip(("stdout", "stderr", "events"), outputs, strict=True):
                    agent.tunnel.deliver(f"{name} {rank}", pipe)

    def signal(self, rank: int, number: int) -> None:
        for agent in self._present():
            if rank in agent.ranks:
                agent.tunnel.send("signal", rank, number)

    def tell(self, pipe: str, line: str, rank: int | None = None) -> None:
        for agent in self._present():
            if rank is None or rank in agent.ranks:
                agent.tunnel.send("tell", pipe, line, rank)

    def share_a_host(self, rank: int, other: int) -> bool:
        return any(rank in agent.ranks and other in agent.ranks for agent in self.all)

    def close(self) -> None:
        """A launcher that ends by itself leaves nothing on its host, so each gets a moment."""
        for agent in self.all:
            agent.tunnel.send("leave")
        clock = self._loop.clock
        deadline = clock.awake() + _LEAVE_SECONDS
        while clock.awake() < deadline and any(d.site and not d.tunnel.at_end for d in self.all):
            self._loop.run_once()
        for agent in self.all:
            agent.dismiss()
            agent.tunnel.close()

    def _present(self) -> list[RemoteHost]:
        return [agent for agent in self.all if not agent.lost_because]


def _through_a_pipe(source: int, is_free: threading.Event) -> int:
    """A file cannot be waited for, and a terminal must not be made nonblocking."""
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
