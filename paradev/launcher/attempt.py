"""One launch of a job, which leaves nothing behind."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from paradev.diagnostics.collector import Collector
from paradev.launcher import helpers
from paradev.launcher.discovery import Product
from paradev.launcher.faults import FaultLog
from paradev.launcher.helpers import rank_socket, segments, signals
from paradev.launcher.helpers.event_loop import TICK_SECONDS, EventLoop
from paradev.launcher.helpers.local_ranks import LocalRanks
from paradev.launcher.hosts import place
from paradev.launcher.interrupts import Interrupts
from paradev.launcher.output import Relay
from paradev.launcher.plan import (
    Site,
    avoid_shared_addresses,
    plan_agent,
    plan_launcher,
    plan_ranks,
    with_wrapped_daemons,
)
from paradev.launcher.remote_ranks import RemoteHost, RemoteRanks
from paradev.launcher.spec import JobResult, JobSpec, LaunchError
from paradev.launcher.supervisor import Supervisor
from paradev.process import cgroups

_LAUNCHER_EXIT_SECONDS = 1.0
_LAUNCHER_PARENT_EXIT_SECONDS = 30.0


class Attempt:
    def __init__(
        self,
        spec: JobSpec,
        launcher: Product,
        number: int,
        relay: Relay,
        interrupts: Interrupts,
        faults: FaultLog,
        trace: Collector,
    ) -> None:
        self._spec, self._launcher, self._number = spec, launcher, number
        self._relay, self._interrupts, self._faults = relay, interrupts, faults
        self._plan_ranks = partial(plan_ranks, spec, launcher, number, faults.for_ranks())
        self._stack, self._loop = contextlib.ExitStack(), EventLoop()
        self._supervisor = Supervisor(
            spec, relay, interrupts, faults, trace, self._loop, self._stack
        )
        self._stack.callback(trace.end_attempt)
        input_is_free = self._supervisor.debuggers.input_is_free
        self.remote = RemoteRanks(self._loop, spec.host_timeout, spec.ranks, input_is_free)
        self._launcher_parent_pids: set[int] = set()
        self._agent_folders: list[str] = []

    @property
    def spares_lost_at_start(self) -> int:
        """If any, they alone kept the ranks from starting, and the job can do without them."""
        return len(self._supervisor.policy.spares_in_the_way())

    def run(self) -> JobResult:
        supervisor, interrupts = self._supervisor, self._interrupts
        with contextlib.closing(self._loop), self._stack, contextlib.closing(self.remote):
            self._stack.enter_context(signals.keeping_awake(self._launcher_parent_pids))
            folder = self._private_folder(None)
            parent = self._start_hosts(folder) if self._spec.hosts else self._start_here(folder)
            code = None if parent is None else self._supervise(parent, folder)
        if code is None:
            code = 128 + (interrupts.last or 0)
        outcomes, interrupted = supervisor.policy.outcomes(), interrupts.last is not None
        return JobResult(code, outcomes, self._number, interrupted, self._faults.unfired)

    def _supervise(self, parent: subprocess.Popen[bytes], folder: str) -> int | None:
        """The job's exit code, or None if an interrupt came before its start."""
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
        self._relay.drop_launcher_output()  # It may complain of being shut down.
        if not started:
            return None
        return policy.exit_code(0 if self.remote.lost else max(launcher_code, 0))

    def _start_here(self, folder: str) -> subprocess.Popen[bytes]:
        self._stack.enter_context(
            segments.removing_leftovers()
        )  # The launcher parent may be killed.
        has_shared_memory = os.access(segments.SHARED_MEMORY, os.W_OK)
        memory_folder = (
            self._private_folder(segments.SHARED_MEMORY) if has_shared_memory else folder
        )
        site = Site(None, socket.gethostname(), cgroups.usable_cores(), folder, memory_folder)
        plan = dataclasses.asdict(self._plan_ranks(site)) | {"folders": [folder, memory_folder]}
        Path(folder, rank_socket.PLAN_FILE).write_text(json.dumps(plan))
        listener = self._stack.enter_context(rank_socket.listen(folder, self._spec.processes))
        parent = self._start_launcher([site], folder, memory_folder)
        self._stack.callback(
            listener.close
        )  # Before the wait, to free rank parents not yet accepted.
        self._supervisor.ranks = LocalRanks(listener, self._loop, self._supervisor, self._stack)
        return parent

    def _start_hosts(self, folder: str) -> subprocess.Popen[bytes] | None:
        """None if an interrupt came first."""
        remote = self._supervisor.ranks = self.remote
        for host in place(self._spec.processes, self._spec.hosts):
            start = partial(self._start_agent, host)
            remote.all.append(
                RemoteHost(host, start, self._plan_ranks, self._loop, self._relay, self._supervisor)
            )
        if not self._supervisor.wait_for_start(remote.are_ready):
            return None
        found = {agent.host: agent.addresses for agent in remote.all}
        self._spec = avoid_shared_addresses(self._spec, self._launcher, found, self._relay.notice)
        sites = [agent.site for agent in remote.all if agent.site]
        return self._start_launcher(sites, folder, folder)

    def _start_launcher(
        self, sites: Sequence[Site], folder: str, memory_folder: str
    ) -> subprocess.Popen[bytes]:
        plan = plan_launcher(self._spec, self._launcher, folder)
        if self._spec.hosts:
            plan = with_wrapped_daemons(plan, self._launcher, folder)
        places = (word for site in sites for word in (site.hostname, site.folder))
        command = [*plan.command, *helpers.command_for("rank_parent", *places)]
        return self._start(
            helpers.command_for("launcher_parent", folder, memory_folder, *command), plan.env
        )

    def _start_agent(
        self, host: str, stdin: int, feed: int, stdout: int
    ) -> subprocess.Popen[bytes]:
        folder, timeout = self._private_folder(None), str(self._spec.host_timeout)
        self._agent_folders.append(folder)
        plan = with_wrapped_daemons(
            plan_agent(self._spec, self._launcher, host, folder), self._launcher, folder
        )
        command = [*plan.command, *helpers.command_for("host_agent", timeout)]
        parent = helpers.command_for(
            "agent_launcher_parent", folder, str(stdin), str(feed), timeout, *command
        )
        return self._start(parent, plan.env, stdout, [stdin, feed])

    def _start(
        self,
        command: list[str],
        env: dict[str, str],
        stdout: int | None = None,
        descriptors: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        pipe = self._relay.open_pipe(None, "stderr")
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
        self._launcher_parent_pids.add(parent.pid)
        self._stack.callback(self._dismiss, parent)
        return parent

    def _dismiss(self, parent: subprocess.Popen[bytes]) -> None:
        """Waits while it ends what remains, unless that is stuck in the kernel."""
        assert parent.stdin
        parent.stdin.close()
        clock = self._loop.clock
        deadline = clock.awake() + _LAUNCHER_PARENT_EXIT_SECONDS
        while parent.returncode is None and clock.awake() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                parent.wait(TICK_SECONDS / 8)
        self._launcher_parent_pids.remove(parent.pid)
        if parent.returncode is None:
            parent.kill()
            self._relay.notice("some of the job's processes do not end, even when killed")

    def _private_folder(self, parent: str | None) -> str:
        try:
            folder = tempfile.mkdtemp(prefix="paradev-", dir=parent)
        except OSError as error:
            raise LaunchError(f"cannot make the job's temporary folder: {error}") from error
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder
