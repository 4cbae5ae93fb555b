"""Jobs that are launched again when they fail, with a vault on each host that outlasts that."""

import os
from collections import defaultdict
from typing import NamedTuple

from paradev.process import launch, memory, syscalls, vault
from paradev.recovery.safe_points.shelf import Shelf
from simulation.world import World, current_process

_MOST_LAUNCHES = 4


class LoseHost(NamedTuple):
    """The member's host goes down with its vault. A real one also `ends_the_launch`."""

    member: int
    message: int
    ends_the_launch: bool
    after_a_death: bool = False

    def strike(self, process):
        world, host = process.world, process.world.hosts[self.member]
        world.job.lose(host)
        for other in world.processes:
            if self.ends_the_launch or world.hosts[other.member] == host:
                other.die("killed")


class KillAll(NamedTuple):
    """What one death does on an MPI without fault tolerance."""

    member: int
    message: int
    after_a_death: bool = False

    def strike(self, process):
        for other in process.world.processes:
            other.die("killed")


class Resize(NamedTuple):
    """Only this member hears of it."""

    member: int
    message: int
    after_a_death: bool = False

    def strike(self, process):
        process.vault.wants_pause = True


class Job:
    """What the supervisor and its agents hold."""

    def __init__(self):
        self.launches, self.lost_hosts, self.events = [], [], []
        self.files = defaultdict(dict)
        self.words = defaultdict(lambda: memoryview(bytearray(8)).cast("q"))

    def lose(self, host):
        self.events.append(("host lost",))
        self.lost_hosts.append(host)
        self.empty(host)

    def empty(self, host):
        for descriptor in self.files.pop(host, {}).values():
            os.close(descriptor)


class Vault:
    """Stands in for `paradev.process.vault.Vault`. Its files are real."""

    is_elastic = wants_pause = False

    def __init__(self, process):
        self._process, self._job = process, process.world.job
        self.launch = len(self._job.launches) - 1

    @property
    def _files(self):
        self._process.before_sending()
        return self._job.files[self._process.world.hosts[self._process.member]]

    def names(self):
        return list(self._files)

    def open(self, name, create=False):
        files = self._files
        if create and name not in files:
            files[name] = syscalls.memfd_create(name)
        return os.dup(files[name]) if name in files else None

    def remove(self, name):
        if (descriptor := self._files.pop(name, None)) is not None:
            os.close(descriptor)

    def progress(self, loop):
        return vault.Progress(self._job.words[loop])

    def pause(self):
        self._process.note("paused")
        raise SystemExit(0)

    def tell_start(self, *facts, **more):
        pass


class Launch(World):
    """The launch that the faults strike, with those before and after it."""

    def __init__(self, *arguments, earlier=None, job=None):
        """`earlier` has the hosts and the faults of a launch before this one."""
        super().__init__(*arguments)
        self.job, self._earlier = job or Job(), earlier

    def run(self, script):
        job = self.job
        if self._earlier:
            self._another(*self._earlier, seed=0)._run_once(script)
        self._run_once(script)
        while len(job.launches) < _MOST_LAUNCHES and not job.launches[-1].has_ended:
            # Each host that is left gets one or two ranks, and a new one may join.
            hosts = [host for host in dict.fromkeys(self.hosts) if host not in job.lost_hosts]
            hosts = [host * self.random.randint(1, 2) for host in hosts]
            hosts += self.random.choice(["", "z"] if hosts else ["z"])
            self.random.shuffle(hosts)
            self._another("".join(hosts), [], self.random.getrandbits(32))._run_once(script)
        self.held = {host: list(files) for host, files in job.files.items()}
        for host in self.held:
            job.empty(host)

    @property
    def has_ended(self):
        return any(process.noted("end") for process in self.processes)

    def _another(self, hosts, faults, seed):
        return Launch(hosts, 0, self.timeout, seed, faults, self.transport, job=self.job)

    def _run_once(self, script):
        self.job.launches.append(self)
        for process in self.processes:
            process.vault = Vault(process)
        super().run(script)


def install(monkeypatch):
    """Gives the ranks their vaults. Each call to one, and each write, counts as a message."""

    def strike_before(method):
        def struck(*arguments):
            current_process().before_sending()
            return method(*arguments)

        return struck

    monkeypatch.setattr(vault, "connect", lambda: current_process().vault)
    monkeypatch.setattr(launch, "restarts", lambda: _MOST_LAUNCHES)
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**40)
    for name in "_write", "_store_phase":
        monkeypatch.setattr(Shelf, name, strike_before(getattr(Shelf, name)))
