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
from paradev.launcher.deputies import Deputies, Deputy
from paradev.launcher.discovery import Product
from paradev.launcher.fault_log import FaultLog
from paradev.launcher.helpers import channel, segments, signals
from paradev.launcher.helpers.crew import Crew
from paradev.launcher.helpers.news import TICK_SECONDS, News
from paradev.launcher.hosts import place
from paradev.launcher.interfaces import avoid_shared_addresses
from paradev.launcher.interrupts import Interrupts
from paradev.launcher.plan import Site, plan_deputy, plan_keepers, plan_launcher
from paradev.launcher.relay import Relay
from paradev.launcher.shielding import shielded
from paradev.launcher.spec import JobResult, JobSpec, LaunchError
from paradev.launcher.supervisor import Supervisor
from paradev.process import cgroups

_LAUNCHER_EXIT_SECONDS = 1.0
_GUARDIAN_EXIT_SECONDS = 30.0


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
        self._plan_keepers = partial(plan_keepers, spec, launcher, number, faults.for_ranks())
        self._stack, self._news = contextlib.ExitStack(), News()
        self._supervisor = Supervisor(
            spec, relay, interrupts, faults, trace, self._news, self._stack
        )
        self._stack.callback(trace.end_attempt)
        input_is_free = self._supervisor.debuggers.input_is_free
        self.deputies = Deputies(self._news, spec.host_timeout, spec.ranks, input_is_free)
        self._guardian_pids: set[int] = set()
        self._deputy_folders: list[str] = []

    @property
    def spares_lost_at_start(self) -> int:
        """If any, they alone kept the ranks from starting, and the job can do without them."""
        return len(self._supervisor.policy.spares_in_the_way())

    def run(self) -> JobResult:
        supervisor, interrupts = self._supervisor, self._interrupts
        with contextlib.closing(self._news), self._stack, contextlib.closing(self.deputies):
            self._stack.enter_context(signals.keeping_awake(self._guardian_pids))
            folder = self._private_folder(None)
            guardian = self._start_hosts(folder) if self._spec.hosts else self._start_here(folder)
            code = None if guardian is None else self._supervise(guardian, folder)
        if code is None:
            code = 128 + (interrupts.last or 0)
        outcomes, interrupted = supervisor.policy.outcomes(), interrupts.last is not None
        return JobResult(code, outcomes, self._number, interrupted, self._faults.unfired)

    def _supervise(self, guardian: subprocess.Popen[bytes], folder: str) -> int | None:
        """The job's exit code, or None if an interrupt came before its start."""
        policy, launcher_code = self._supervisor.policy, 0
        if started := self._supervisor.gather_keepers(guardian.pid):
            if self.spares_lost_at_start:
                return 1
            for launchers_folder in folder, *self._deputy_folders:
                with contextlib.suppress(FileNotFoundError):  # Its launcher has ended already.
                    Path(launchers_folder, channel.STARTED_FILE).touch()
            self._supervisor.run_ranks()
            # It may have ended the ranks itself, and have a reason and a code to give.
            if any(outcome.status is None for outcome in policy.outcomes()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher_code = guardian.wait(_LAUNCHER_EXIT_SECONDS)
        self._relay.drop_launcher_output()  # It may complain of being shut down.
        if not started:
            return None
        return policy.exit_code(0 if self.deputies.lost else max(launcher_code, 0))

    def _start_here(self, folder: str) -> subprocess.Popen[bytes]:
        self._stack.enter_context(segments.removing_leftovers())  # The guardian may be killed.
        has_shared_memory = os.access(segments.SHARED_MEMORY, os.W_OK)
        memory_folder = (
            self._private_folder(segments.SHARED_MEMORY) if has_shared_memory else folder
        )
        site = Site(None, socket.gethostname(), cgroups.usable_cores(), folder, memory_folder)
        plan = dataclasses.asdict(self._plan_keepers(site)) | {"folders": [folder, memory_folder]}
        Path(folder, channel.PLAN_FILE).write_text(json.dumps(plan))
        listener = self._stack.enter_context(channel.listen(folder, self._spec.processes))
        guardian = self._start_launcher([site], folder, memory_folder)
        self._stack.callback(listener.close)  # Before the wait, to free keepers not yet accepted.
        self._supervisor.keepers = Crew(listener, self._news, self._supervisor, self._stack)
        return guardian

    def _start_hosts(self, folder: str) -> subprocess.Popen[bytes] | None:
        """None if an interrupt came first."""
        deputies = self._supervisor.keepers = self.deputies
        for host in place(self._spec.processes, self._spec.hosts):
            start = partial(self._start_deputy, host)
            deputies.all.append(
                Deputy(host, start, self._plan_keepers, self._news, self._relay, self._supervisor)
            )
        if not self._supervisor.wait_for_start(deputies.are_ready):
            return None
        found = {deputy.host: deputy.addresses for deputy in deputies.all}
        self._spec = avoid_shared_addresses(self._spec, self._launcher, found, self._relay.notice)
        sites = [deputy.site for deputy in deputies.all if deputy.site]
        return self._start_launcher(sites, folder, folder)

    def _start_launcher(
        self, sites: Sequence[Site], folder: str, memory_folder: str
    ) -> subprocess.Popen[bytes]:
        plan = plan_launcher(self._spec, self._launcher, folder)
        if self._spec.hosts:
            plan = shielded(plan, self._launcher, folder)
        places = (word for site in sites for word in (site.hostname, site.folder))
        command = [*plan.command, *helpers.command_for("keeper", *places)]
        return self._start(
            helpers.command_for("guardian", folder, memory_folder, *command), plan.env
        )

    def _start_deputy(
        self, host: str, stdin: int, feed: int, stdout: int
    ) -> subprocess.Popen[bytes]:
        folder, timeout = self._private_folder(None), str(self._spec.host_timeout)
        self._deputy_folders.append(folder)
        plan = shielded(
            plan_deputy(self._spec, self._launcher, host, folder), self._launcher, folder
        )
        command = [*plan.command, *helpers.command_for("deputy", timeout)]
        courier = helpers.command_for("courier", folder, str(stdin), str(feed), timeout, *command)
        return self._start(courier, plan.env, stdout, [stdin, feed])

    def _start(
        self,
        command: list[str],
        env: dict[str, str],
        stdout: int | None = None,
        descriptors: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        pipe = self._relay.open_pipe(None, "stderr")
        with open(pipe, "wb") as output, signals.blocked_for_children():
            guardian = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output if stdout is None else stdout,
                stderr=output,
                pass_fds=descriptors,
                # Out of the terminal's reach, since mpirun answers Ctrl-C by killing every rank.
                start_new_session=True,
            )
        self._guardian_pids.add(guardian.pid)
        self._stack.callback(self._dismiss, guardian)
        return guardian

    def _dismiss(self, guardian: subprocess.Popen[bytes]) -> None:
        """Waits while it ends what remains, unless that is stuck in the kernel."""
        assert guardian.stdin
        guardian.stdin.close()
        clock = self._news.clock
        deadline = clock.awake() + _GUARDIAN_EXIT_SECONDS
        while guardian.returncode is None and clock.awake() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                guardian.wait(TICK_SECONDS / 8)
        self._guardian_pids.remove(guardian.pid)
        if guardian.returncode is None:
            guardian.kill()
            self._relay.notice("some of the job's processes do not end, even when killed")

    def _private_folder(self, parent: str | None) -> str:
        try:
            folder = tempfile.mkdtemp(prefix="paradev-", dir=parent)
        except OSError as error:
            raise LaunchError(f"cannot make the job's temporary folder: {error}") from error
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder
