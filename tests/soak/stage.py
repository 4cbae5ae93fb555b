"""A running job as the soak sees it: its processes by role, its journal and its leftovers."""

import contextlib
import json
import os
import re
import signal
import time
from collections import defaultdict
from pathlib import Path

import jobs
import psutil
from hosts import launching
from hosts.network import FRONT

PROGRAM = Path(__file__).with_name("journaled.py")
_LAUNCHERS = {"launcher parent": "mpirun", "agent launcher parent": "agent's mpirun"}


def send(processes, number):
    """Gives those that were still there."""
    reached = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                reached.append(process)
    return reached


class Journal:
    """Reads the file in which a job's processes note what they do, an entry on each line."""

    def __init__(self, folder):
        for name in "journal", "stacks":
            (folder / name).touch()
        self._path, self._bytes_read, self._entries = folder / "journal", 0, defaultdict(list)

    def all(self, event):
        """The details of each such entry so far."""
        with open(self._path, "rb") as journal:
            journal.seek(self._bytes_read)
            for line in journal:
                if line.endswith(b"\n"):
                    self._bytes_read += len(line)
                    name, *details = json.loads(line)
                    self._entries[name].append(details)
        return self._entries[event]


class Stage:
    def __init__(self, folder, plan, ranks, spares, network, slots, *, is_tcp, is_tidy):
        """Starts the job. `network` and `slots` are None on one host."""
        self.folder, self.network, self._journal = folder, network, Journal(folder)
        program = [PROGRAM, json.dumps(plan)]
        options = ["--spares", spares, "--grace", plan["deadline"]]
        options += ["--host-timeout", plan["deadline"]]
        if network:
            self.places = [h for h, n in zip(network.hosts, slots, strict=True) for _ in range(n)]
            options += ["--hosts", network.slots(slots)]
            self.job = launching.start(network, folder, *options, *program, tidy=is_tidy)
        else:
            env = {"OMPI_MCA_btl": "self,tcp" if is_tcp else None}
            self.job = jobs.start_program(
                folder, program, ranks, env=env, options=options, mpi="openmpi", tidy=is_tidy
            )
        self._supervisor = psutil.Process(self.job.pid)

    @property
    def has_ended(self):
        return self.job.process.poll() is not None

    def latest(self, event):
        """By member, the details of its last such entry in the journal."""
        return {member: details for member, *details in self._journal.all(event)}

    def committed_steps(self):
        return max((count for count, _ in self.latest("committed").values()), default=0)

    def members_beside(self, member):
        return {other for other, host in enumerate(self.places) if host == self.places[member]}

    def everyone(self):
        hosts = self.network.hosts if self.network else []
        return [*self._here(), *(p for host in hosts for p in self.network.processes(host))]

    def find(self, role, member=None):
        """The processes in that role. With `member`, only those that serve it."""
        if role == "supervisor":  # Before its first child it is any Python program.
            return self._here()[:1] if self._here()[1:] else []
        found = []
        for process in self.everyone():
            with contextlib.suppress(psutil.Error, KeyError):
                if _role(process) == role and self._serves(process, role, member):
                    found.append(process)
        return found

    def left_on_hosts(self, cut_host):
        """The manual lets the launcher's daemon stay on a host that is cut off."""
        left = []
        for machine in FRONT, *self.network.hosts:
            with contextlib.suppress(OSError, psutil.NoSuchProcess):  # The host may be dead.
                names = [] if machine == FRONT else map(_describe, self.network.processes(machine))
                names = [*names, *self.network.files(machine)]
                if machine == cut_host:
                    names = [name for name in names if not re.search("(?i)prte|remote_shell", name)]
                left += [f"{name} on {machine}" for name in names]
        return left

    def snapshot(self):
        """What runs, and where the ranks are."""
        lines = [f"  {_describe(process)}\n" for process in self.everyone()]
        for rank in self.find("rank"):
            send([rank], signal.SIGUSR1)
            time.sleep(0.3)  # They write to one file.
        return "".join(lines) + (self.folder / "stacks").read_text()

    def _here(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._supervisor, *self._supervisor.children(recursive=True)]
        return []

    def _serves(self, process, role, member):
        if member is None or role in ("launcher parent", "mpirun"):
            return True
        if role in ("rank", "rank parent"):
            return process.environ()["PMIX_RANK"] == str(member)
        host = self.places[member]
        is_named = any(word.partition(":")[0] == host for word in process.cmdline())
        return is_named or process in self.network.processes(host)


def _role(process):
    words = process.cmdline()
    if role := _helper_role(words):
        # A child has its parent's words until it starts its program. An agent has two halves.
        is_itself = role == "host agent" or process.parent().cmdline() != words
        return role if is_itself else None
    if str(PROGRAM) in words and any(word.endswith("bootstrap.py") for word in words):
        return "rank"
    if words and os.path.basename(words[0]) == "prted":
        return "daemon" if process.parent().cmdline() != words else None
    if process.name() in ("mpirun", "prterun", "prte"):
        return _LAUNCHERS.get(_helper_role(process.parent().cmdline()))


def _helper_role(words):
    found = re.search(r"helpers\.(\w+) import (\w+)", "".join(words[4:5]))
    if found and words[1:4] == ["-S", "-P", "-c"]:
        return (found[1] if found[2] == "main" else found[2]).replace("_", " ")


def _describe(process):
    with contextlib.suppress(psutil.Error):
        role = _role(process) or " ".join(process.cmdline())[:150]
        member = process.environ().get("PMIX_RANK", "") if role in ("rank", "rank parent") else ""
        return f"{process.pid} {process.name()} ({process.status()}): {role} {member}"
    return f"{process.pid}, which has just ended"
