"""The supervisor's end of a job on several hosts. See `helpers/host_agent.py` for the other."""

import contextlib
import math
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from paradev.launcher.helpers.event_loop import TICK_SECONDS, EventLoop
from paradev.launcher.helpers.local_ranks import RankPlan, Watcher
from paradev.launcher.helpers.tunnel import Message, Tunnel
from paradev.launcher.output import Relay
from paradev.launcher.plan import Site
from paradev.launcher.spec import LaunchError
from paradev.process.clock import Deadline

_CHUNK_BYTES = 1 << 14
_LEAVE_SECONDS = 3.0
# For a signal to take effect, and for clocks that differ in their rate.
_FENCE_MARGIN_SECONDS = 1.0


class HostWatcher(Watcher, Protocol):
    """Is also told of lost hosts, and asked to make room in a rank's event pipe."""

    def read_events(self, rank: int) -> None: ...

    def lost_host(self, host: str, ranks: list[int], why: str) -> None:
        """The host is given up. `ranks` are those whose status has not arrived."""


class RemoteHost:
    """Starts one host's agent, owns the tunnel to it, and hands its reports to the watcher."""

    def __init__(
        self,
        name: str,
        start: Callable[[int, int, int], subprocess.Popen[bytes]],
        plan: Callable[[Site], RankPlan],
        loop: EventLoop,
        relay: Relay,
        watcher: HostWatcher,
    ) -> None:
        """`start` gets both ends of the launcher's stdin, and its stdout, and gives its parent."""
        self.name, self._plan, self._watcher = name, plan, watcher
        self.site: Site | None = None
        self.is_ready = self.is_tidy = False
        self.lost_because: str | None = None
        self.ranks: list[int] = []
        self._ended: set[int] = set()
        (stdin, outgoing), (incoming, stdout) = os.pipe(), os.pipe()
        self._parent = start(stdin, outgoing, stdout)
        os.close(stdin)
        os.close(stdout)
        self.tunnel = Tunnel(
            loop, incoming, outgoing, self._on_message, relay.launcher_said, is_agent=False
        )

    def lose(self, why: str) -> None:
        self.lost_because, self.is_tidy = why, True
        self.tunnel.hang_up()
        self.dismiss()
        self._watcher.lost_host(self.name, [r for r in self.ranks if r not in self._ended], why)

    def dismiss(self) -> None:
        """Ends its launcher, and with it the heartbeats that keep its ranks alive."""
        assert self._parent.stdin
        self._parent.stdin.close()

    def _on_message(self, message: Message) -> None:
        match message:
            case ["hello", *facts]:
                self.site = Site(self.name, *facts)
                self.tunnel.send("plan", self._plan(self.site))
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
    """Does through the host agents what `LocalRanks` does on one host, and notices lost hosts.

    It runs on the event loop's thread, but for one thread per rank that copies its input. In a job
    on this host alone it has no hosts, and so nothing to check.
    """

    def __init__(
        self, loop: EventLoop, timeout: float, first_spare: int, input_is_free: threading.Event
    ) -> None:
        self._input_is_free = input_is_free
        self.hosts: list[RemoteHost] = []
        self.fence = -math.inf
        """The time after which no rank runs on a lost host."""
        self._loop, self._timeout, self._first_spare = loop, timeout, first_spare
        self.has_started = False

    @property
    def lost(self) -> dict[str, str]:
        """Why each lost host was given up."""
        return {host.name: host.lost_because for host in self.hosts if host.lost_because}

    def are_ready(self, is_late: bool) -> bool:
        """Waits for an answer from every host, so that all that fail are named at once."""
        for host in self._present():
            if not host.is_ready:
                if not is_late:
                    return False
                host.lose("it did not answer")
        self.require_all()
        named: dict[str, str | None] = {}
        for site in (host.site for host in self.hosts if host.site):
            if (other := named.setdefault(site.hostname, site.host)) != site.host:
                raise LaunchError(
                    f"{other} and {site.host} both have the hostname {site.hostname}. Name each "
                    "host once, and give each a hostname of its own"
                )
        return True

    def require_all(self) -> None:
        if self.lost:
            raise LaunchError(
                "\n  and ".join(f"cannot start on {name}: {why}" for name, why in self.lost.items())
            )

    @property
    def is_tidy(self) -> bool:
        return all(host.is_tidy or not host.ranks for host in self.hosts)

    @property
    def is_backed_up(self) -> bool:
        return any(host.tunnel.is_backed_up for host in self.hosts)

    def check(self) -> None:
        """Gives up the hosts whose tunnel has ended or fallen silent."""
        for host in self._present():
            if host.tunnel.at_end:
                host.lose("its connection ended" if host.site else "the launcher gave up")
            elif host.site and host.tunnel.silence >= self._timeout:
                host.lose(f"it has been silent for {self._timeout:g} s")
            else:
                continue
            if self.has_started:
                self.fence = time.monotonic() + self._timeout + _FENCE_MARGIN_SECONDS

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        self.has_started = True
        for host in self.hosts:
            host.tunnel.send("start", host.ranks, self._first_spare)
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

    def close(self) -> None:
        """Dismisses the agents. Each gets a moment, as one that ends by itself leaves nothing."""
        for host in self.hosts:
            host.tunnel.send("leave")
        deadline = Deadline(_LEAVE_SECONDS, self._loop.clock.awake)
        while not deadline.has_passed and any(h.site and not h.tunnel.at_end for h in self.hosts):
            self._loop.run_once()
        for host in self.hosts:
            host.dismiss()
            host.tunnel.close()

    def _present(self) -> list[RemoteHost]:
        return [host for host in self.hosts if not host.lost_because]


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
