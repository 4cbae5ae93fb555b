"""A job whose ranks are killed inside its loop, until one or two are left."""

import contextlib
import json
import random
import signal
import time
from collections import Counter
from pathlib import Path

import jobs
import psutil
import workload
from hosts import launching
from hosts.network import Network
from judging import CRASH, HANG, LEFTOVER, WRONG_HASH, JobFailure, check_hashes

COLUMNS = ("transport", "jobs", "kills", HANG, WRONG_HASH, CRASH, LEFTOVER)
# Of every three jobs one is over TCP. "mpi" is over Open MPI's own shared memory.
TRANSPORTS = ("tcp", "auto", "mpi", "tcp", "auto", "auto")
START_SECONDS, RECOVERY_SECONDS = 180, 60
MIB = 1 << 20


class Trial:
    """One job. The seed fixes its plan, its victims and the pauses between its kills."""

    def __init__(self, seed, index, transport, folder):
        self.chance = chance = random.Random(f"{seed} {index}")
        self.folder, self.transport = folder, transport
        self.ranks, self.spares = chance.choice([(8, 0), (8, 0), (7, 0), (6, 0), (7, 1), (6, 2)])
        self.kills = self.ranks + self.spares - chance.choice([1, 1, 2])
        sizes = [4, 100, 4 << 10, 70 << 10, MIB, 3 * MIB]
        is_tcp = transport in ("tcp", "hosts")
        self.plan = {
            "transport": "auto" if transport in ("auto", "hosts") else "mpi",
            "all_reduce_bytes": 4 * MIB if is_tcp else chance.choice([*sizes, 6 * MIB]),
            "sum_bytes": chance.choice(sizes[:4] if is_tcp else sizes),
            "save_every": chance.choice([2, 5, 100]),
            "checkpoint": chance.choice([None, None, str(folder / "checkpoints")]),
            "stop_file": str(folder / "stop"),
        }
        self.victims, self.pids = [], {}

    def _start(self):
        return jobs.start_program(
            self.folder,
            [workload.__file__, json.dumps(self.plan)],
            self.ranks,
            env={"OMPI_MCA_btl": "self,tcp" if self.transport == "tcp" else None},
            options=["--spares", self.spares],
            mpi="openmpi",
        )

    def run(self):
        self.job = self._start()
        try:
            with self.job:
                self._await_steps(START_SECONDS)
                while len(self.victims) < self.kills:
                    self._strike()
                    self._await_steps(RECOVERY_SECONDS)
                Path(self.plan["stop_file"]).touch()
                self._await(lambda: self.job.process.poll() is not None, RECOVERY_SECONDS)
                self._check(self.job.finish())
        except AssertionError as error:  # The harness's check on leaving.
            raise JobFailure(LEFTOVER, str(error).splitlines()[0]) from None

    def _strike(self):
        """Kills one member, or two so close together that the second dies during recovery."""
        chance, stepping = self.chance, self._stepping()
        room = min(len(stepping) - 1, self.kills - len(self.victims))
        members = chance.sample(sorted(stepping), min(room, chance.choice([1, 1, 2])))
        pauses = chance.uniform(0, 0.12), 10 ** chance.uniform(-4, -1.2)
        for member, pause in zip(members, pauses, strict=False):
            time.sleep(pause)
            try:
                assert stepping[member] > 1
                process = psutil.Process(stepping[member])
                if process.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(process.pid)
                process.kill()
            except psutil.NoSuchProcess:
                raise JobFailure(CRASH, f"member {member} died by itself") from None
            self.victims.append(member)

    def _events(self, word):
        parts = (line.partition(f"] {word} ") for line in list(self.job.stdout))
        return [json.loads(rest) for _, found, rest in parts if found]

    def _stepping(self):
        """The pids of the members that have committed a step. None leaves before the stop file."""
        return {m: pid for m, pid, _ in self._events("stepping") if m not in self.victims}

    def _await_steps(self, seconds):
        """Until all that should be members have committed a step together."""
        size = min(self.ranks, self.ranks + self.spares - len(self.victims))

        def has_recovered():
            if self.job.process.poll() is not None:
                raise JobFailure(CRASH, f"the job ended with code {self.job.process.returncode}")
            views = Counter(tuple(members) for _, _, members in self._events("stepping"))
            whole = [v for v, n in views.items() if n == len(v) and not {*v} & {*self.victims}]
            if whole and len(whole[-1]) < size and not self.spares:
                raise JobFailure(CRASH, f"only the members {whole[-1]} are left")
            return any(len(view) == size for view in whole)

        self._await(has_recovered, seconds)

    def _await(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                alive = {process.pid for process in self.job.processes()}
                if gone := [m for m, pid in self._stepping().items() if pid not in alive]:
                    raise JobFailure(CRASH, f"the members {gone} ended, and the rest wait")
                for pid in self._stepping().values():
                    self.job.signal(signal.SIGUSR1, pid)
                with contextlib.suppress(AssertionError):
                    self.job.wait_for("in <module>", len(self._stepping()), timeout=2)
                raise JobFailure(HANG, f"no progress in {seconds} s")
            time.sleep(0.005)

    def _check(self, result):
        finished = {member: tuple(outcome) for member, *outcome in self._events("finished")}
        if result.code or finished.keys() != self._stepping().keys():
            raise JobFailure(CRASH, f"code {result.code}, and only {sorted(finished)} finished")
        check_hashes(self.plan, finished)


class TrialAcrossHosts(Trial):
    def run(self):
        with Network(3) as self.network:
            super().run()

    def _start(self):
        slots = [1, 1, 1]
        for _ in range(self.ranks + self.spares - len(slots)):
            slots[self.chance.randrange(len(slots))] += 1
        options = ["--hosts", self.network.slots(slots), "--spares", self.spares]
        program = [workload.__file__, json.dumps(self.plan)]
        return launching.start(self.network, self.folder, *options, *program)

    def _stepping(self):
        """A rank knows only its pid on its own host."""
        stepping = super()._stepping()
        if stepping.keys() - self.pids.keys():
            for process in self.job.processes():
                with contextlib.suppress(psutil.Error, KeyError):
                    self.pids.setdefault(int(process.environ()["PARADEV_MEMBER"]), process.pid)
        if gone := stepping.keys() - self.pids.keys():
            raise JobFailure(CRASH, f"the members {gone} died by themselves")
        return {member: self.pids[member] for member in stepping}


def run_job(options, index, folder):
    """Gives what to add to each row of the table, and the report of a failure."""
    transport = options.transport or TRANSPORTS[index % len(TRANSPORTS)]
    make = TrialAcrossHosts if transport == "hosts" else Trial
    trial, counts, report = make(options.seed, index, transport, folder), Counter(jobs=1), ""
    try:
        trial.run()
    except JobFailure as failure:
        kind, seen = failure.args
        counts[kind] += 1
        report = (
            f"({kind}): {seen}, after killing {trial.victims}\n"
            f"{trial.ranks} ranks, {trial.spares} spares, {transport}, {trial.plan}\n"
            + "".join(trial.job.stderr)
        )
    return {transport: counts + Counter(kills=len(trial.victims))}, report
