"""Launches a job again after a failure or for a resize, with its ranks at its held memory."""

import dataclasses
import math
import time
from collections.abc import Iterable

from paradev.diagnostics.collector import Collector
from paradev.launcher import hosts, launcher_flags, roster
from paradev.launcher.attempt import Attempt
from paradev.launcher.discovery import Product
from paradev.launcher.faults import FaultLog
from paradev.launcher.spec import Host, JobResult, JobSpec, LaunchError, Turn
from paradev.launcher.supervisor import JobContext

# These describe the user's ranks, which those of a handover are not.
_SCRIPTS_VARIABLES = ("PARADEV_CONFIG", "PARADEV_TRACE")


class Launches:
    """Runs one attempt after another, until the job is over."""

    def __init__(self, spec: JobSpec, launcher: Product, job: JobContext) -> None:
        self._spec, self._launcher, self._job = spec, launcher, job
        self._notice, self._agents, self._roster = job.relay.notice, job.agents, job.roster
        self._turn = Turn(launch=0, restarts=0)

    def run(self) -> JobResult:
        interrupts = self._job.interrupts
        attempt = Attempt(self._spec, self._launcher, self._turn, self._job)
        result = attempt.run()
        while not interrupts.last and self._is_worth_another(attempt, result):
            if not (relaunch := self._relaunch(is_resize=attempt.has_paused)):
                if interrupts.last:
                    result = dataclasses.replace(result, code=128 + interrupts.last)
                break
            attempt, result = relaunch
        if attempt.has_paused:  # The script's exit was no success, but a step towards a resize.
            code = 128 + interrupts.last if interrupts.last else 1
            result = dataclasses.replace(result, code=code)
        return dataclasses.replace(result, interrupted=interrupts.last is not None)

    def _is_worth_another(self, attempt: Attempt, result: JobResult) -> bool:
        spec, restarts = self._spec, self._turn.restarts + 1
        if attempt.has_paused or not result.code:
            return attempt.has_paused
        if lost_spares := attempt.spares_lost_at_start:  # No device was open, so no restart counts.
            self._roster.drop_spares(spares := spec.spares - lost_spares)
            self._notice(f"a spare was lost at the start; relaunching with --spares {spares}")
        elif restarts > spec.restarts:
            return False
        elif spec.elastic or self._roster.lineup():
            self._turn = self._turn._replace(restarts=restarts)
            self._notice(
                f"the job failed with code {result.code}; restart {restarts} of {spec.restarts}"
            )
        return True

    def _relaunch(self, is_resize: bool) -> tuple[Attempt, JobResult] | None:
        """Gives None if an interrupt came first, or no host is left."""
        before = roster.placement(self._spec)
        while spec := self._wait_for_hosts():
            self._spec, has_moved = spec, roster.placement(spec) != before
            try:
                if self._hand_over(spec):
                    if is_resize and has_moved:
                        self._notice(f"resized to {roster.describe(spec)}")
                        self._job.trace.resized(roster.describe(spec))
                    elif is_resize or has_moved:
                        self._notice(f"restarting with {roster.describe(spec)}")
                    attempt = Attempt(spec, self._launcher, self._next_turn(), self._job)
                    return attempt, attempt.run()
            except LaunchError as error:
                if self._has_lost_one_of(roster.placement(spec)):
                    self._notice(str(error))  # One more host has gone, which costs no restart.
                elif not self._roster.go_back(error):
                    raise
        return None

    def _wait_for_hosts(self) -> JobSpec | None:
        """Waits until no old rank can be running, and for the hostfile if it alone may help."""
        interrupts, agents = self._job.interrupts, self._agents
        self._hear_from_every_host()
        if not self._roster.lineup() and not self._spec.elastic:
            agents.fence = -math.inf
        if (wait := agents.fence - time.monotonic()) > 0:
            self._notice(f"waiting {wait:.0f} s, until no rank can be running on a lost host")
        while not interrupts.last:
            self._roster.look()
            spec, wait = self._roster.lineup(), agents.fence - time.monotonic()
            if wait <= 0 and (spec or not self._roster.is_undecided):
                if not spec:
                    self._notice("no host is left to restart the job on")
                return spec
            agents.run_once(wait if wait > 0 else math.inf)
            interrupts.drain()
        return None

    def _hand_over(self, spec: JobSpec) -> bool:
        """Copies the vaults of hosts that will have no rank, or only spares, to the others.

        Gives False if the hosts must be chosen anew.
        """
        agents, takers = self._agents, hosts.place(spec.ranks, spec.hosts)
        givers = [a for a in agents.present.values() if a.has_files and a.name not in takers]
        if not givers:
            return True
        names = [*takers, *(agent.name for agent in givers)]
        handover = dataclasses.replace(
            spec,
            program=["-m", f"{__package__}.handover", *(str(a.hostname) for a in givers)],
            ranks=len(names),
            hosts=[Host(name, 1) for name in names],
            spares=0,
            grace=0,
            stdin=None,
            elastic=None,
            env={k: v for k, v in spec.env.items() if k not in _SCRIPTS_VARIABLES},
            launcher_flags=launcher_flags.for_reaching_hosts(spec.launcher_flags),
        )
        job = self._job._replace(
            faults=FaultLog([], lambda _: None), trace=Collector({}, self._notice)
        )
        problem = f"could not copy the memory held on {', '.join(a.name for a in givers)}"
        try:
            if not Attempt(handover, self._launcher, self._next_turn(), job).run().code:
                return not self._job.interrupts.last
        except LaunchError as error:
            problem += f": {error}"
        has_lost_a_host = self._has_lost_one_of(names)
        if self._job.interrupts.last or (not has_lost_a_host and self._roster.go_back(problem)):
            return False
        self._notice(problem)
        return not has_lost_a_host  # The ranks may find enough elsewhere, and will say if not.

    def _has_lost_one_of(self, names: Iterable[str]) -> bool:
        self._hear_from_every_host()
        return not self._agents.lost.keys().isdisjoint(names)

    def _hear_from_every_host(self) -> None:
        """A launch may fail for a silent host well before that host is given up."""
        agents, interrupts = self._agents, self._job.interrupts
        while not interrupts.last and any(a.is_busy for a in agents.present.values()):
            agents.run_once()

    def _next_turn(self) -> Turn:
        self._turn = self._turn._replace(launch=self._turn.launch + 1)
        return self._turn
