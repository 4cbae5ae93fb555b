"""Decides on which hosts a job runs next. Under `--elastic` it follows the hostfile.

A changed file goes through three stages, and a fault at any of them leaves the job as it was.

    candidate  it has rested and was understood, and agents are starting on its new hosts
    wanted     they have all answered, so the ranks are asked to pause
    in use     ranks have started on it
"""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Collection

from paradev.launcher import hosts, launcher_flags
from paradev.launcher.agents import Agents
from paradev.launcher.spec import Host, JobSpec, LaunchError

REST_SECONDS = 2.0
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 10.0


class Hostfile:
    """Tells when a file has changed and then come to rest."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen, self._stamp = self._look()
        self.changed_at = self._due = -math.inf

    def read(self) -> list[Host]:
        if isinstance(self._seen, LaunchError):
            raise self._seen
        return hosts.parse_hostfile(self._seen, self.path)

    def has_news(self, now: float) -> bool:
        """Saving the same text again is news too, but does not disturb the file's rest."""
        seen, stamp = self._look()
        if repr(seen) != repr(self._seen):
            self.changed_at, self._due = now, now + REST_SECONDS
        elif stamp != self._stamp:
            self.remind(now + REST_SECONDS)
        self._seen, self._stamp = seen, stamp
        if is_due := now >= self._due:
            self._due = math.inf
        return is_due

    def remind(self, when: float) -> None:
        if self._due == math.inf:
            self._due = when

    def _look(self) -> tuple[str | LaunchError, int | None]:
        try:
            text = hosts.hostfile_text(self.path, again=True)
            return text, os.stat(os.path.expanduser(self.path)).st_mtime_ns
        except (LaunchError, OSError) as error:
            return LaunchError(str(error)), None


class Roster:
    """Holds what the job should run on, and starts and retires the agents for that."""

    def __init__(
        self, first: JobSpec, prepare: Callable[[list[Host]], JobSpec], agents: Agents
    ) -> None:
        """`prepare` gives the job as it would run on other hosts, or raises `LaunchError`."""
        self._prepare, self._agents = prepare, agents
        self._file = Hostfile(first.elastic) if first.elastic else None
        self._wanted = self._in_use = self._former = first
        self._candidate: JobSpec | None = None
        self._returning: set[str] = set()
        self._reported: set[str] = set()
        self._progress_at_launch: dict[str, int] = {}
        self._next_look, self._considered = 0.0, -math.inf
        self.min_ranks = 1
        """What the script's present loop needs."""

    @property
    def is_undecided(self) -> bool:
        """Whether a change of the file is under way."""
        is_resting = self._file and self._file.changed_at != self._considered
        return bool(is_resting or self._candidate or self._returning)

    def lineup(self) -> JobSpec | None:
        """Gives the next launch, or None if every host has been lost."""
        return _without(self._agents.lost, self._wanted)

    def drop_spares(self, count: int) -> None:
        self._wanted = self._in_use = dataclasses.replace(self._wanted, spares=count)

    def note_launch(self) -> None:
        """Notes that ranks have started on the lineup."""
        if self._wanted is not self._in_use:
            self._former, self._in_use = self._in_use, self._wanted
        self._progress_at_launch = dict(self._agents.progress)

    def go_back(self, why: object) -> bool:
        """Gives up a change that is not in use yet. Says whether there was one."""
        if self._wanted is self._in_use:
            return False
        self._wanted = self._in_use
        self._refuse(why)
        return True

    def look(self) -> bool:
        """Follows the file, a few times a second. Says whether it did so now."""
        if not self._file or (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + _LOOK_SECONDS
        try:
            if self._file.has_news(now):
                self._consider(self._file)
        except LaunchError as error:
            self._refuse(error)
        try:
            self._hear_from_hosts()
        except LaunchError as error:
            self._refuse(error)
            self._file.remind(now + _RETRY_SECONDS)  # A new host may still be booting.
        if not (lineup := self.lineup()):
            if self._wanted is self._in_use and self._former_hosts_remain():
                self._in_use = self._former
            self.go_back(f"every host in {self._file.path} has been lost")
        elif lineup.ranks < min(self.min_ranks, self._in_use.ranks):
            self.go_back(f"the script needs {self.min_ranks} ranks, and would get {lineup.ranks}")
        return True

    def release(self, running: Collection[str]) -> None:
        """Retires the agents that the job has no more use for.

        One that holds files stays until a new step has committed. Only then is it sure that their
        contents have two copies on the hosts that run.
        """
        agents = self._agents
        needed = {*running, *self._returning, *placement(self.lineup()), *self._newcomers()}
        for name, agent in list(agents.present.items()):
            if name in needed or (agent.has_files and agents.progress == self._progress_at_launch):
                continue
            if agent.has_run_ranks:
                agents.relay.notice(f"left the host {name}")
            agents.retire(name)

    def _consider(self, file: Hostfile) -> None:
        if self._considered != file.changed_at:
            self._considered = file.changed_at
            self._reported.clear()
        self._candidate = candidate = self._prepare(file.read())
        self._returning |= placement(candidate).keys() & self._lost_but_listed()
        for name in *self._newcomers(), *self._returning & placement(candidate).keys():
            self._agents.start(name, candidate).is_retry = bool(self._reported)

    def _hear_from_hosts(self) -> None:
        agents = self._agents
        for name in self._returning - agents.present.keys():
            self._report(f"{name} is still listed, but stays left out: {agents.lost[name]}")
        self._returning &= agents.present.keys() & agents.lost.keys()
        if self._candidate:
            names = self._newcomers()
            asked = (agents.present[name] for name in names if name in agents.present)
            if all(agent.has_answered for agent in asked):
                running = [name for name in placement(self._in_use) if name in agents.present]
                agents.require([*running, *names])
                if self._candidate.hosts != self._wanted.hosts:
                    self._wanted = self._candidate
                self._candidate = None

    def _former_hosts_remain(self) -> bool:
        """Says whether hosts of the last resize have yet to be left, and so hold the data."""
        return not self._agents.present.keys().isdisjoint(placement(self._former))

    def _lost_but_listed(self) -> set[str]:
        return {host.name for host in self._wanted.hosts} & self._agents.lost.keys()

    def _newcomers(self) -> list[str]:
        """Names the hosts that must answer. One that was lost while listed holds up no other."""
        lineup = self._candidate and _without(self._lost_but_listed(), self._candidate)
        return list(placement(lineup))

    def _refuse(self, why: object) -> None:
        self._candidate = None
        self._report(f"the job keeps its hosts: {why}")

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._agents.relay.notice(message)


def fit(asked: JobSpec, listed: Collection[Host]) -> JobSpec:
    """Gives an elastic job a rank for each slot, up to its limit."""
    if not asked.elastic:
        return asked
    slots, most = hosts.total_slots(listed), asked.most_ranks
    may_spread = launcher_flags.has(asked.launcher_flags, "oversubscribe")
    if most and (may_spread or not any(host.slots for host in listed)):
        slots = most + asked.spares
    ranks = min(most, slots) if most else max(1, slots - asked.spares)
    spares = min(asked.spares, slots - ranks)
    return dataclasses.replace(asked, hosts=list(listed), ranks=ranks, spares=spares)


def placement(spec: JobSpec | None) -> dict[str, int]:
    return hosts.place(spec.processes, spec.hosts) if spec else {}


def describe(spec: JobSpec) -> str:
    places = ",".join(f"{host}:{count}" for host, count in placement(spec).items())
    return f"-n {spec.ranks}{f' --spares {spec.spares}' if spec.spares else ''} --hosts {places}"


def _without(lost: Collection[str], spec: JobSpec) -> JobSpec | None:
    """Leaves out lost hosts. Where the slots do not suffice, spares are the first to go."""
    left = [host for host in spec.hosts if host.name not in lost]
    if len(left) == len(spec.hosts):
        return spec
    ranks = min(spec.ranks, hosts.total_slots(left))
    spares = min(spec.spares, hosts.total_slots(left) - ranks)
    return dataclasses.replace(spec, hosts=left, ranks=ranks, spares=spares) if left else None
