"""A job with blocks, which loses ranks and hosts and is resized, many times over."""

import contextlib
import json
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jobs
import psutil
import tiled
from hosts import launching
from hosts.network import FRONT, Network
from judging import CRASH, HANG, HELD, LEFTOVER, LOST_STEPS, WRONG_HASH, JobFailure, check_commits
from stage import Journal, send

COLUMNS = (
    *("job", "jobs", "kills", "lost hosts", "resizes", "restarts"),
    *(HANG, WRONG_HASH, LOST_STEPS, CRASH, LEFTOVER, HELD),
)
HOSTS = 7
# What one job takes, unless the whole soak asks for less.
KILLS, HOST_CHANGES = {"openmpi": 14, "mpich": 6}, 6
TIDY_SECONDS = 30
# Copies of the blocks: two safe points, and while they are dealt again those of the last deal.
HELD_COPIES, HELD_SLACK_BYTES = 4, 1 << 20


class Rank(NamedTuple):
    member: int
    host: str
    pid: int
    """On its own host."""


def held_memory(processes):
    """Gives the bytes in each file of the vaults that these processes have open, by inode."""
    found = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith("/memfd:paradev-vault"):
                        file = link.stat()
                        found[file.st_ino] = file.st_blocks * 512
    return found


class Trial:
    """One job on one host. The seed fixes its plan, its faults and the pauses before them."""

    # A kill costs Open MPI a fraction of a second, and MPICH a launch.
    settings = "auto", "mpich", "tcp", "auto", "mpi", "auto"
    holders = 1
    """How many hosts have a copy of each block."""

    def __init__(self, options, index, folder):
        self.chance = chance = random.Random(f"{options.seed} {index}")
        self.folder, self.patience = folder, 12 * options.deadline
        settings = [name for name in self.settings if name != "mpich" or jobs.HAS_MPICH]
        self.setting = options.transport or settings[index % len(settings)]
        self.mpi = "mpich" if self.setting == "mpich" else "openmpi"
        longest = chance.choice([4, 40, 300])
        self.plan = {
            "folder": str(folder),
            "transport": "mpi" if self.setting in ("mpi", "tcp") else "auto",
            "heights": [chance.randint(1, longest) for _ in range(chance.randint(1, 4))],
            "widths": [chance.randint(1, longest) for _ in range(chance.randint(2, 4))],
            "safe_every": chance.choice([1, 1, 3, 10, "auto"]),
            "checkpoint": chance.choice([None, None, str(folder / "checkpoints")]),
            "save_every": chance.choice([4, 25]),
            "pause": 0,
        }
        self.amount = min(options.block_kills or 0, KILLS[self.mpi])
        self.journal = Journal(folder)
        self.counts, self.story = Counter(jobs=1), []
        self.victims, self.inodes = set(), set()
        self.view = []
        """The tokens of the processes that were last seen to commit a step."""
        self.excused_restarts = 0

    def run(self):
        self.job, self.began = self._start(), time.monotonic()
        try:
            with self.job:
                try:
                    self._await_steps()
                    self._play()
                    self._end()
                finally:
                    self.counts["restarts"] = self._restarts()
        except AssertionError as error:  # The harness's check on leaving.
            raise JobFailure(LEFTOVER, str(error).splitlines()[0]) from None

    def _start(self):
        sizes = [(2, 0), (3, 0), (4, 0)] if self.mpi == "mpich" else [(8, 0), (7, 1), (6, 2)]
        ranks, spares = self.chance.choice(sizes)
        return jobs.start_program(
            self.folder,
            [tiled.__file__, json.dumps(self.plan)],
            ranks,
            env={"OMPI_MCA_btl": "self,tcp" if self.setting == "tcp" else None},
            options=["--spares", spares, "--restarts", 100],
            mpi=self.mpi,
        )

    def _play(self):
        """Under Open MPI the ranks die one or two at a time, and the last ones all at once."""
        chance = self.chance
        while self.counts["kills"] < self.amount:
            known, count = set(self._ranks()), chance.choice([1, 1, 2])
            if (len(self.view) <= 2 and self.mpi == "openmpi") or chance.random() < 0.1:
                count = len(self.view)
            if self._kill(chance.sample(self.view, count)) and chance.random() < 0.25:
                self._kill_while_resuming(known)
            self._await_steps()

    def _kill(self, tokens):
        """Kills them so close together that a second dies in the recovery from the first.

        Says whether that takes a restart.
        """
        processes = [self._process(token) for token in tokens]
        time.sleep(self.chance.uniform(0, 0.08))
        for token, process in zip(tokens, processes, strict=True):
            self._tell(f"KILL to {self._ranks()[token]}")
            self.counts["kills"] += len(send(filter(None, [process]), signal.SIGKILL))
            self.victims.add(token)
            time.sleep(10 ** self.chance.uniform(-4, -1.3))
        needs_restart = self.mpi == "mpich" or self.victims.issuperset(self.view)
        self.excused_restarts += needs_restart
        return needs_restart

    def _kill_while_resuming(self, known):
        """Kills a rank of the next launch, soon after it has come to its loop."""
        self._await("a new launch", lambda: self._ranks().keys() - known)
        token = next(token for token in self._ranks() if token not in known)
        self.view = [token]
        self._kill([token])

    def _end(self):
        """Lets it finish, perhaps with one more kill, or else kills the supervisor."""
        ending = self.chance.choice([None] * 6 + ["rank"] * 3 + ["supervisor"])
        if ending == "supervisor":
            self._tell("KILL to the supervisor")
            self.job.process.kill()
        else:
            (self.folder / "stop").touch()
        if ending == "rank":
            self.view = [self.chance.choice(self.view)]
            self._kill(self.view)
        self._await("the end", lambda: self.job.process.poll() is not None)
        finished, code = self.journal.all("finished"), self.job.process.returncode
        if ending != "supervisor" and (code or not finished):
            raise JobFailure(CRASH, f"the job ended with code {code}, and finished {finished}")
        check_commits(self.plan, self.journal.all("committed"), finished)
        self._await_tidy(HELD, lambda: self.inodes & held_memory(psutil.process_iter()).keys())

    def _await_steps(self, is_placed=lambda: True):
        """Until ranks that have not been struck commit a step. Then it looks for harm."""
        before, seen = self.view, len(self.journal.all("committed"))

        def has_gone_on():
            # One that was under way may be noted yet.
            if len(commits := self.journal.all("committed")) < seen + 2:
                return False
            self.view = commits[-1][-1]
            return self.victims.isdisjoint(self.view) and is_placed()

        self._await("more steps", has_gone_on)
        self._tell(f"step {self.journal.all('committed')[-1][0]} on {len(self.view)} ranks")
        missing = set(before) - self.victims - set(self.view)
        if missing and set(before) & set(self.view):
            raise JobFailure(CRASH, f"lost, but not struck: {[self._ranks()[t] for t in missing]}")
        if self._restarts() > self.excused_restarts:
            raise JobFailure(CRASH, "the job was restarted for no fault that needs it")
        if crash := re.search(".*died of SIG(SEGV|BUS).*", "".join(self.job.stderr)):
            raise JobFailure(CRASH, crash[0])
        self._check_held_memory()

    def _check_held_memory(self):
        held = held_memory(self._processes())
        self.inodes |= held.keys()
        grid_bytes = 4 * sum(self.plan["heights"]) * sum(self.plan["widths"])
        if not held:
            raise JobFailure(HELD, "none can be found, so the soak would see no leak")
        if sum(held.values()) > HELD_COPIES * self.holders * grid_bytes + HELD_SLACK_BYTES:
            raise JobFailure(HELD, f"{sorted(held.values())} bytes for a grid of {grid_bytes}")

    def _await(self, what, condition):
        deadline = time.monotonic() + self.patience
        while True:
            code = self.job.process.poll()
            if condition():
                return
            if code is not None:
                raise JobFailure(CRASH, f"the job ended with code {code}, in place of {what}")
            if time.monotonic() > deadline:
                for token in self._ranks():
                    if send(filter(None, [self._process(token)]), signal.SIGUSR1):
                        time.sleep(0.3)  # They write to one file.
                self.story.append((self.folder / "stacks").read_text())
                raise JobFailure(HANG, f"waited {self.patience:g} s for {what}")
            time.sleep(0.01)

    def _await_tidy(self, kind, find_remains):
        deadline = time.monotonic() + TIDY_SECONDS
        while remains := find_remains():
            if time.monotonic() > deadline:
                raise JobFailure(kind, f"these remain: {remains}")
            time.sleep(0.1)

    def _ranks(self):
        """Every process that has come to its loop, by its token."""
        return {token: Rank(*rest) for token, *rest in self.journal.all("opened")}

    def _restarts(self):
        return len(re.findall(r"; restart \d+ of", "".join(self.job.stderr)))

    def _processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(self.job.pid)
            return [supervisor, *supervisor.children(recursive=True)]
        return []

    def _process(self, token):
        return next((p for p in self._processes() if p.pid == self._ranks()[token].pid), None)

    def _tell(self, text):
        self.story.append(f"  {time.monotonic() - self.began:5.2f} s: {text}\n")


class ElasticTrial(Trial):
    """A job under --elastic, whose hosts die, and come and go in its hostfile."""

    settings, holders = ("auto", "mpich", "auto"), 2

    def __init__(self, options, index, folder):
        super().__init__(options, index, folder)
        self.setting = f"hosts, {self.mpi}"
        self.plan |= {"transport": "auto", "pause": 0.02}  # A hostfile takes 2 s to count.
        self.host_timeout, self.amount = options.deadline, min(options.host_changes, HOST_CHANGES)
        self.slots = {}
        """Of the living hosts in the hostfile."""
        self.dead = set()

    def run(self):
        with Network(HOSTS) as self.network:
            super().run()

    def _start(self):
        self._write_hostfile(self._with_new_hosts({}, 2))
        options = ["--elastic", "--hostfile", "hosts", "--restarts", 100]
        options += ["--host-timeout", self.host_timeout, "--grace", 1]
        program = [tiled.__file__, json.dumps(self.plan)]
        return launching.start(self.network, self.folder, *options, *program, mpi=self.mpi)

    def _play(self):
        chance = self.chance
        while self.counts["lost hosts"] + self.counts["resizes"] < self.amount:
            known, can_lose = set(self._ranks()), self._can_lose_a_host()
            kind = chance.choice(["kill", *["resize"] * 4, *["loss"] * 5 * can_lose])
            if kind == "kill":
                self._kill([chance.choice(self.view)])
                self._await_steps()
                continue
            if kind == "loss":
                self._lose(chance.choice(sorted(self._hosts_in_use())))
            else:
                self._resize()
            if kind == "resize" and can_lose and len(self.slots) > 1 and chance.random() < 0.3:
                self._lose_while_resizing()
                self._await_steps(self._is_placed)
            elif chance.random() < 0.2:
                self._kill_while_resuming(known)
                self._await_steps()
            else:
                self._await_steps(self._is_placed)
            unused = set(self.network.hosts) - self.dead - self.slots.keys()
            self._await_tidy(HELD, lambda hosts=unused: held_memory(self._on(hosts)))

    def _can_lose_a_host(self):
        """With all ranks on one host, that may have the only copies."""
        return len(self._hosts_in_use()) > 1 and HOSTS - len(self.dead) > 3

    def _lose(self, host):
        time.sleep(self.chance.uniform(0, 0.08))
        is_silent = self.chance.random() < 0.15
        self._tell(f"{host} goes down" + " silently" * is_silent)
        self.network.kill(host, silently=is_silent)
        self.victims |= {token for token, rank in self._ranks().items() if rank.host == host}
        self.dead.add(host)
        self.slots.pop(host, None)
        self.counts["lost hosts"] += 1
        self.excused_restarts += 1

    def _lose_while_resizing(self):
        def count_resizes():
            return "".join(self.job.stderr).count("paradev: resizing to")

        before = count_resizes()
        self._await("the resize", lambda: count_resizes() > before)
        time.sleep(2 * self.chance.random() ** 2)
        self._lose(self.chance.choice(sorted({*self.slots, *self._hosts_in_use()})))

    def _is_placed(self):
        return self._hosts_in_use() == Counter(self.slots)

    def _resize(self):
        """Adds a host, drops one, swaps one or replaces all."""
        slots, chance = self.slots, self.chance
        others = dict(chance.sample(sorted(slots.items()), len(slots) - 1))
        choices = [self._with_new_hosts({}, 2), self._with_new_hosts(others, 1)]
        choices += [others] if len(slots) > 2 else [self._with_new_hosts(slots, 1)] * 2
        self._write_hostfile(chance.choice([c for c in choices if c and c != slots]))
        self._tell(f"the hostfile has {self.slots}")
        self.counts["resizes"] += 1

    def _with_new_hosts(self, slots, count):
        free = sorted({*self.network.hosts} - self.dead - self.slots.keys())
        new = self.chance.sample(free, min(count, len(free)))
        return slots | {host: self.chance.choice([1, 1, 2]) for host in new}

    def _write_hostfile(self, slots):
        self.slots = slots
        lines = [f"{host} slots={count}\n" for host, count in slots.items()]
        (self.folder / "hosts").write_text("".join(lines))

    def _end(self):
        super()._end()
        living = sorted({*self.network.hosts} - self.dead)
        self._await_tidy(LEFTOVER, lambda: self._on(living))
        self._await_tidy(
            LEFTOVER, lambda: [f for m in (FRONT, *living) for f in self.network.files(m)]
        )

    def _hosts_in_use(self):
        return Counter(self._ranks()[token].host for token in self.view)

    def _on(self, hosts):
        return [process for host in hosts for process in self.network.processes(host)]

    def _processes(self):
        return [*super()._processes(), *self._on({*self.network.hosts} - self.dead)]

    def _process(self, token):
        _, host, pid = self._ranks()[token]
        for process in self._on({host} - self.dead):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if re.search(rf"^NSpid:.*\t{pid}$", status, re.MULTILINE):
                    return process
        return None


def run_job(options, index, folder):
    """Gives what to add to each row of the table, and the report of a failure."""
    make = ElasticTrial if options.unit == "host_changes" else Trial
    trial, report = make(options, index, folder), ""
    try:
        trial.run()
    except JobFailure as failure:
        kind, seen = failure.args
        trial.counts[kind] += 1
        report = f"({kind}): {seen}\n{trial.setting}, {trial.plan}\n"
        report += "".join([*trial.story, *trial.job.stderr])
    return {trial.setting: trial.counts}, report
