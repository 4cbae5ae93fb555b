"""Starts the processes of one launch of a job, and leaves nothing behind."""

import contextlib
import json
import socket
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from paradev.launcher import plan
from paradev.launcher.discovery import Product
from paradev.launcher.helpers import command_for, leftovers, rank_socket, signals
from paradev.launcher.helpers.event_loop import TICK_SECONDS
from paradev.launcher.hosts import place
from paradev.launcher.plan import Site
from paradev.launcher.remote_ranks import RemoteHost
from paradev.launcher.spec import JobResult, JobSpec, LaunchError
from paradev.launcher.supervisor import JobContext, Supervisor
from paradev.process import cgroups
from paradev.process.clock import Deadline

_LAUNCHER_EXIT_SECONDS = 1.0
_PARENT_EXIT_SECONDS = 30.0

_LauncherParent = subprocess.Popen[bytes]


class Attempt:
    """Owns the launcher parents and the folders of one launch, and has a `Supervisor` watch it.

    Whatever it makes goes on `_resources` at once, and is undone in reverse order however `run`
    ends. It is used once, on the thread that called `launch`.
    """

    def __init__(self, spec: JobSpec, launcher: Product, number: int, job: JobContext) -> None:
        self._spec, self._launcher, self._number, self._job = spec, launcher, number, job
        self._plan_ranks = partial(plan.plan_ranks, spec, launcher, number, job.faults.for_ranks())
        self._resources = contextlib.ExitStack()
        self._resources.callback(job.trace.end_attempt)
        self._supervisor = Supervisor(spec, job, self._resources)
        self._loop, self.remote = self._supervisor.loop, self._supervisor.remote
        self._parent_pids: set[int] = set()
        self._agent_folders: list[str] = []

    @property
    def spares_lost_at_start(self) -> int:
        """How many spares alone kept the ranks from starting. The job can do without them."""
        return len(self._supervisor.policy.spares_in_the_way())

    def run(self) -> JobResult:
        with contextlib.closing(self._loop), self._resources, contextlib.closing(self.remote):
            self._resources.enter_context(signals.keeping_awake(self._parent_pids))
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
        return JobResult(code, outcomes, self._number, interrupt is not None, unfired)

    def _supervise(self, parent: _LauncherParent, folder: str) -> int | None:
        """Gives the job's exit code, or None if an interrupt came before its start."""
        policy, launcher_code = self._supervisor.policy, 0
        if started := self._supervisor.gather_rank_parents(parent.pid):
            if self.spares_lost_at_start:
                return 1
            for launchers_folder in folder, *self._agent_folders:
                with contextlib.suppress(FileNotFoundError):  # Its launcher has ended already.
                    Path(launchers_folder, rank_socket.STARTED_FILE).touch()
            self._supervisor.run_ranks()
            # It may have ended the ranks itself, and have a reason and a code to give.
            if any(outcome.status is None for outcome in policy.outcomes()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher_code = parent.wait(_LAUNCHER_EXIT_SECONDS)
        self._job.relay.drop_launcher_output()  # It may complain of being shut down.
        if not started:
            return None
        return policy.exit_code(0 if self.remote.lost else max(launcher_code, 0))

    def _start_here(self, folder: str) -> _LauncherParent:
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

    def _start_hosts(self, folder: str) -> _LauncherParent | None:
        """Starts the agents, and then the launcher. Gives None if an interrupt came first."""
        relay, hosts = self._job.relay, self.remote.hosts
        for name in place(self._spec.processes, self._spec.hosts):
            start = partial(self._start_agent, name)
            hosts.append(
                RemoteHost(name, start, self._plan_ranks, self._loop, relay, self._supervisor)
            )
        if not self._supervisor.wait_for_start(self.remote.are_ready):
            return None
        sites = {host.name: host.site for host in hosts if host.site}
        found = {name: site.addresses for name, site in sites.items()}
        self._spec = plan.avoid_shared_addresses(self._spec, self._launcher, found, relay.notice)
        return self._start_launcher(list(sites.values()), folder, folder)

    def _start_launcher(self, sites: list[Site], folder: str, memory: str) -> _LauncherParent:
        command, env = plan.plan_launcher(self._spec, self._launcher, folder)
        places = (word for site in sites for word in (site.hostname, site.folder))
        command += command_for("rank_parent", *places)
        return self._start(command_for("launcher_parent", folder, memory, *command), env)

    def _start_agent(self, host: str, stdin: int, feed: int, stdout: int) -> _LauncherParent:
        folder, timeout = leftovers.private_folder(self._resources), str(self._spec.host_timeout)
        self._agent_folders.append(folder)
        command, env = plan.plan_agent(self._spec, self._launcher, host, folder)
        command += command_for("host_agent", timeout)
        arguments = folder, str(stdin), str(feed), timeout, *command
        parent = command_for("launcher_parent:agent_launcher_parent", *arguments)
        return self._start(parent, env, stdout, [stdin, feed])

    def _start(
        self,
        command: list[str],
        env: dict[str, str],
        stdout: int | None = None,
        descriptors: Sequence[int] = (),
    ) -> _LauncherParent:
        pipe = self._job.relay.open_pipe(None, "stderr")
        with open(pipe, "wb") as output, signals.blocked_for_children():
            parent = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output if stdout is None else stdout,
                stderr=output,
                pass_fds=descriptors,
                # Out of the terminal's reach, since mpirun answers Ctrl-C by killing every rank.
                start_new_session=True,
            )
        self._parent_pids.add(parent.pid)
        self._resources.callback(self._dismiss, parent)
        return parent

    def _dismiss(self, parent: _LauncherParent) -> None:
        """Waits while it ends what remains, unless that is stuck in the kernel."""
        assert parent.stdin
        parent.stdin.close()
        deadline = Deadline(_PARENT_EXIT_SECONDS, self._loop.clock.awake)
        while parent.returncode is None and not deadline.has_passed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                parent.wait(TICK_SECONDS / 8)
        self._parent_pids.remove(parent.pid)
        if parent.returncode is None:
            parent.kill()
            self._job.relay.notice("some of the job's processes do not end, even when killed")
