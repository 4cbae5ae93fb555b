"""Starts the processes of one launch of a job, and leaves nothing behind."""

import contextlib
import json
import socket
import subprocess
from functools import partial
from pathlib import Path

from paradev.launcher import plan
from paradev.launcher.discovery import Product
from paradev.launcher.helpers import command_for, leftovers, rank_socket
from paradev.launcher.hosts import place
from paradev.launcher.parents import LauncherParent
from paradev.launcher.plan import Site
from paradev.launcher.remote_ranks import RemoteHost
from paradev.launcher.spec import JobResult, JobSpec, LaunchError, Turn
from paradev.launcher.supervisor import JobContext, Supervisor
from paradev.process import cgroups

_LAUNCHER_EXIT_SECONDS = 1.0


class Attempt:
    """Owns the launcher parent and the folders of one launch, and has a `Supervisor` watch it.

    Whatever it makes goes on `_resources` at once, and is undone in reverse order however `run`
    ends. It is used once, on the thread that called `launch`.
    """

    def __init__(self, spec: JobSpec, launcher: Product, turn: Turn, job: JobContext) -> None:
        self._spec, self._launcher, self._turn, self._job = spec, launcher, turn, job
        self._plan_ranks = partial(plan.plan_ranks, spec, launcher, turn, job.faults.for_ranks())
        self._resources = contextlib.ExitStack()
        self._resources.callback(job.trace.end_attempt)
        self._supervisor = Supervisor(spec, turn, job, self._resources)
        self._loop, self._remote = self._supervisor.loop, self._supervisor.remote

    @property
    def has_paused(self) -> bool:
        """Whether the ranks stopped at a safe point, for a resize."""
        return self._supervisor.policy.has_paused

    @property
    def spares_lost_at_start(self) -> int:
        """How many spares alone kept the ranks from starting. The job can do without them."""
        return len(self._supervisor.policy.spares_in_the_way())

    def run(self) -> JobResult:
        with contextlib.closing(self._loop), self._resources, contextlib.closing(self._remote):
            try:
                folder = leftovers.private_folder(self._resources)
                parent = self._start_hosts(folder) if self._spec.hosts else self._start_here(folder)
            except leftovers.FolderError as error:
                raise LaunchError(f"cannot make the job's temporary folder: {error}") from error
            code = None if parent is None else self._supervise(parent, folder)
        interrupt, outcomes = self._job.interrupts.last, self._supervisor.policy.outcomes()
        if code is None:
            code = 128 + (interrupt or 0)
        unfired = self._job.faults.unfired
        return JobResult(code, outcomes, self._turn.restarts, interrupt is not None, unfired)

    def _supervise(self, parent: LauncherParent, folder: str) -> int | None:
        """Gives the job's exit code, or None if an interrupt came before its start."""
        policy, launcher_code = self._supervisor.policy, 0
        if started := self._supervisor.gather_rank_parents(parent.process.pid):
            if self.spares_lost_at_start:
                return 1
            with contextlib.suppress(FileNotFoundError):  # The launcher has ended already.
                Path(folder, rank_socket.STARTED_FILE).touch()
            self._supervisor.run_ranks()
            # It may have ended the ranks itself, and have a reason and a code to give.
            is_unexplained = any(outcome.status is None for outcome in policy.outcomes())
            if is_unexplained and not self._remote.has_lost_a_host:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher_code = parent.process.wait(_LAUNCHER_EXIT_SECONDS)
        self._job.relay.drop_launcher_output()  # It may complain of being shut down.
        if not started:
            return None
        return policy.exit_code(max(launcher_code, 0))

    def _start_here(self, folder: str) -> LauncherParent:
        resources = self._resources
        resources.enter_context(leftovers.removing_segments())  # The launcher parent may be killed.
        memory_folder = leftovers.memory_folder(resources) or folder
        site = Site(None, socket.gethostname(), cgroups.usable_cores(), folder, memory_folder)
        Path(folder, rank_socket.PLAN_FILE).write_text(json.dumps(self._plan_ranks(site)))
        listener = resources.enter_context(rank_socket.listen(folder, self._spec.processes))
        parent = self._start_launcher([site], folder, memory_folder)
        resources.callback(listener.close)  # Before the wait, to free parents not yet accepted.
        self._supervisor.listen_here(folder, listener)
        return parent

    def _start_hosts(self, folder: str) -> LauncherParent | None:
        """Readies the agents, and starts the launcher. Gives None if an interrupt came first."""
        relay, hosts = self._job.relay, self._remote.hosts
        for name in place(self._spec.processes, self._spec.hosts):
            agent = self._job.agents.start(name, self._spec)
            hosts.append(RemoteHost(agent, self._plan_ranks, self._supervisor))
        if not self._supervisor.wait_for_start(self._remote.are_ready):
            return None
        sites = {host.name: host.site for host in hosts if host.site}
        found = {name: site.addresses for name, site in sites.items()}
        self._spec = plan.avoid_shared_addresses(self._spec, self._launcher, found, relay.notice)
        return self._start_launcher(list(sites.values()), folder, folder)

    def _start_launcher(self, sites: list[Site], folder: str, memory: str) -> LauncherParent:
        command, env = plan.plan_launcher(self._spec, self._launcher, folder)
        places = (word for site in sites for word in (site.hostname, site.folder))
        command += command_for("rank_parent", *places)
        command = command_for("launcher_parent", folder, memory, *command)
        output = self._job.relay.open_pipe(None, "stderr")
        parent = LauncherParent(command, env, self._job.relay.notice, (output, output))
        return self._resources.enter_context(contextlib.closing(parent))
