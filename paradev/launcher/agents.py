"""The supervisor's end of the host agents, which hold their hosts' vaults from launch to launch.

`helpers/host_agent.py` is the other end, and `remote_ranks.py` runs one launch through them.

An agent kills its ranks once it has had no heartbeat for the host timeout. Its heartbeats are
withheld as soon as its own are late. So when a silent host is given up, most of that time has run
already, even if the host could still hear us, and a restart need not wait for it again.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path

from paradev.launcher import plan
from paradev.launcher.discovery import Product
from paradev.launcher.helpers import command_for, leftovers, rank_socket
from paradev.launcher.helpers.event_loop import TICK_SECONDS, EventLoop
from paradev.launcher.helpers.tunnel import LATE_SECONDS, Message, Tunnel
from paradev.launcher.output import LinePipe, Relay
from paradev.launcher.parents import LauncherParent
from paradev.launcher.policy import START_SECONDS
from paradev.launcher.spec import JobSpec, LaunchError
from paradev.process.clock import Deadline

LEAVE_SECONDS = 3.0
"""An agent gets this long to end a launch or itself, as one that does so leaves nothing."""
# For a signal to take effect, and for clocks that differ in their rate.
_FENCE_MARGIN_SECONDS = 1.0


class Agent:
    """Starts one host's agent, and owns its launcher and the tunnel to it."""

    def __init__(self, name: str, spec: JobSpec, launcher: Product, agents: "Agents") -> None:
        self.name, self._agents, self._timeout = name, agents, spec.host_timeout
        self._needs = plan.needed_paths(spec)
        self.hostname: str | None = None
        self.has_answered = self.is_idle = self.has_files = False
        self.has_ranks = self.has_run_ranks = False
        self.is_retry = False
        """Its launcher has complained before, and is not heard unless the host answers."""
        self.lost_because: str | None = None
        self.listener: Callable[[Message], None] | None = None
        """Hears what concerns the present launch, and "lost"."""
        self._withheld_since = self._withheld_until = -math.inf
        self._leaving: Deadline | None = None
        with contextlib.ExitStack() as self._resources:
            self._start(spec, launcher)
            self._resources = self._resources.pop_all()

    @property
    def is_busy(self) -> bool:
        """Whether it has begun a launch, and not yet said that it has ended it."""
        return self.has_answered and not self.is_idle

    def begin(self, listener: Callable[[Message], None]) -> None:
        self.listener, self.is_idle = listener, False
        self.tunnel.send("begin", self._needs)

    def check(self) -> None:
        """Gives the host up if its tunnel has ended or fallen silent."""
        if self.tunnel.at_end:
            self.lose("its connection ended" if self.hostname else "the launcher gave up")
        elif not self.hostname:
            if self.tunnel.silence >= START_SECONDS:
                self.lose("it did not answer")
        elif self.tunnel.silence >= self._timeout:
            self.lose(f"it has been silent for {self._timeout:g} s")
        elif self.tunnel.silence >= LATE_SECONDS:
            self._withhold_beats()
        elif self._withheld_until > -math.inf:
            # A host that is late again and again would otherwise never hear from us.
            self._withheld_until = -math.inf
            self.tunnel.send("beat")

    def lose(self, why: str) -> None:
        self._pass_on_errors()
        self.lost_because = why
        self.tunnel.hang_up()
        self._parent.dismiss()
        now = time.monotonic()
        last_beat = self._withheld_since if now < self._withheld_until else now
        fence = last_beat + self._timeout + _FENCE_MARGIN_SECONDS if self.has_ranks else -math.inf
        self._agents.note_loss(self, fence)
        if self.listener:
            self.listener(["lost", why])

    def leave(self) -> None:
        self.tunnel.send("leave")
        self._leaving = Deadline(LEAVE_SECONDS if self.hostname else 0, self._agents.awake)

    def dismiss_if_due(self) -> bool:
        """Ends its launcher once it has left, or has had its time to. Says whether it has."""
        if is_due := self.tunnel.at_end or bool(self._leaving and self._leaving.has_passed):
            self._parent.dismiss()
        return is_due

    @property
    def has_gone(self) -> bool:
        return self._parent.process.poll() is not None

    def close(self) -> None:
        self._resources.close()

    def _start(self, spec: JobSpec, launcher: Product) -> None:
        resources, loop, relay = self._resources, self._agents.loop, self._agents.relay
        self._folder = leftovers.private_folder(resources)
        command, env = plan.plan_agent(spec, launcher, self.name, self._folder)
        (stdin, outgoing), (incoming, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._errors = resources.enter_context(contextlib.closing(LinePipe(errors)))
        loop.watch(self._errors, self._pass_on_errors)
        resources.callback(loop.ignore, self._errors)
        self.tunnel = Tunnel(
            loop, incoming, outgoing, self._on_message, relay.launcher_said, is_agent=False
        )
        resources.callback(self.tunnel.close)
        arguments = self._folder, str(stdin), str(outgoing), *command
        command = command_for("launcher_parent:agent_launcher_parent", *arguments)
        command += command_for("host_agent", str(self._timeout))
        try:
            pipes = (stdout, stderr), (stdin, outgoing)
            self._parent = LauncherParent(command, env, relay.notice, *pipes)
        finally:
            os.close(stdin)
        resources.callback(self._parent.close)

    def _withhold_beats(self) -> None:
        """Each request lapses, or a supervisor that is suspended would cost the host its ranks."""
        now = time.monotonic()
        if self._parent.withhold_beats():
            if now >= self._withheld_until:
                self._withheld_since = now
            self._withheld_until = now + LATE_SECONDS

    def _pass_on_errors(self) -> None:
        is_quiet = self.is_retry and not self.hostname
        for line in self._errors.read_lines():
            if not (is_quiet or self._leaving or self.lost_because):  # Or it complains of its end.
                self._agents.relay.launcher_said(line)
        if self._errors.at_end:
            self._agents.loop.ignore(self._errors)

    def _on_message(self, message: Message) -> None:
        if self._leaving or self.lost_because:
            return
        match message:
            case ["hello", hostname]:
                self.hostname = hostname
                # The launcher now has a connection of its own, and a failing ssh means nothing.
                with contextlib.suppress(FileNotFoundError):  # It has ended already.
                    Path(self._folder, rank_socket.STARTED_FILE).touch()
                self.tunnel.send("check", self._needs)
            case ["refusal", why]:
                self.lose(why)
            case ["idle", has_files]:
                self.has_answered = self.is_idle = True
                self.has_files, self.has_ranks = has_files, False
                self._agents.lost.pop(self.name, None)
            case ["progress", loops]:
                progress = self._agents.progress
                progress |= {name: max(n, progress.get(name, 0)) for name, n in loops.items()}
            case _ if self.listener:
                self.listener(message)


class Agents:
    """Owns the agents of a job. They run on the supervisor's thread, whenever it runs `loop`."""

    def __init__(self, launcher: Product, relay: Relay) -> None:
        self._launcher, self.relay = launcher, relay
        self.loop = EventLoop()
        self.awake = self.loop.clock.awake
        self.present: dict[str, Agent] = {}
        self.lost: dict[str, str] = {}
        """Why each host was given up, until a new agent answers there."""
        self.fence = -math.inf
        """The time after which no rank runs on a lost host."""
        self.progress: dict[str, int] = {}
        """The most steps that any host has seen each loop commit."""
        self._departing: list[Agent] = []

    def start(self, name: str, spec: JobSpec) -> Agent:
        """Gives the host's agent, and starts one if it has none."""
        if name not in self.present:
            try:
                self.present[name] = Agent(name, spec, self._launcher, self)
            except leftovers.FolderError as error:
                raise LaunchError(f"cannot make the job's temporary folder: {error}") from error
        return self.present[name]

    def retire(self, name: str) -> None:
        """Ends the host's agent, and its vault with it."""
        self._departing.append(agent := self.present.pop(name))
        agent.leave()

    def note_loss(self, agent: Agent, fence: float) -> None:
        assert agent.lost_because
        self.lost[agent.name], self.fence = agent.lost_because, max(self.fence, fence)
        self._departing.append(self.present.pop(agent.name))
        if agent.has_answered and not agent.listener:
            self.relay.notice(f"lost the host {agent.name}: {agent.lost_because}")

    def require(self, names: Collection[str]) -> None:
        """Names all of these hosts that were given up, or two hosts that are one."""
        if lost := [name for name in names if name in self.lost and name not in self.present]:
            causes = (f"cannot start on {name}: {self.lost[name]}" for name in lost)
            raise LaunchError("\n  and ".join(causes))
        named: dict[str, str] = {}
        for name in filter(self.present.__contains__, names):
            hostname = self.present[name].hostname
            if hostname and (other := named.setdefault(hostname, name)) != name:
                raise LaunchError(
                    f"{other} and {name} both have the hostname {hostname}. Name each "
                    "host once, and give each a hostname of its own"
                )

    def run_once(self, seconds: float = TICK_SECONDS) -> None:
        self.loop.run_once(seconds)
        for agent in list(self.present.values()):
            agent.check()
        for agent in self._departing[:]:
            # A launch may still be passing on a lost host's output.
            if agent.dismiss_if_due() and agent.has_gone and not agent.listener:
                self._departing.remove(agent)
                agent.close()

    def close(self) -> None:
        with contextlib.closing(self.loop), contextlib.ExitStack() as closing:
            for name in list(self.present):
                self.retire(name)
            for agent in self._departing:
                closing.callback(agent.close)
            while [agent for agent in self._departing if not agent.dismiss_if_due()]:
                self.loop.run_once()
