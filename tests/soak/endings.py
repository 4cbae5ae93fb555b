"""A job that meets a few faults which it must survive, and then one of any kind."""

import contextlib
import random
import re
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from expectations import END, FAULTS, LAUNCHER_LOST, LOOP, NEED_HOSTS, PHASES, START
from hosts.network import Network, why_unavailable
from judging import (
    FALSE_ALARM,
    FALSE_CODE,
    HANG,
    LEFTOVER,
    LOST_SAVE,
    WRONG_HASH,
    JobFailure,
    check_hashes,
    check_second_run,
)
from stage import Stage, send

COLUMNS = (
    "fault",
    "jobs",
    "faults",
    *PHASES,
    HANG,
    FALSE_CODE,
    WRONG_HASH,
    LOST_SAVE,
    FALSE_ALARM,
    LEFTOVER,
)
RANKS = 3
# In deadlines, what a busy machine may add to any wait, and to one that includes a launch.
SLACK, LAUNCH_SLACK = 2, 4
BRIEF_SECONDS = 0.8
ROOM_BYTES = 16 << 20


def last_faults(options):
    has_hosts = options.transport in (None, "hosts") and not why_unavailable()
    possible = [fault for fault in FAULTS if has_hosts or fault.target not in NEED_HOSTS]
    return [fault for fault in possible if re.search(options.only or "", str(fault))]


def _draw(chance, faults):
    """No kind is rare for having few targets. Jobs on several hosts cost the most."""
    kinds = Counter(fault.kind for fault in faults)
    weights = [(1 if f.target in NEED_HOSTS else 2) / kinds[f.kind] ** 0.6 for f in faults]
    return chance.choices(faults, weights)[0]


class Trial:
    """The seed fixes the job, its faults, their victims and the pauses before them."""

    def __init__(self, options, index, folder):
        self.chance = chance = random.Random(f"{options.seed} {index}")
        self.folder, self.deadline = folder, options.deadline
        last = _draw(chance, last_faults(options))
        transports = ["auto", "auto", "auto", "mpi", "tcp", "hosts"]
        self.transport = options.transport or chance.choice(transports)
        if last.target in NEED_HOSTS:
            self.transport = "hosts"
        elif self.transport == "hosts" and why_unavailable():
            self.transport = "tcp"
        self.spares = int("spare" in last.target or chance.random() < 0.4)
        self.slots = None
        if self.transport == "hosts":
            layouts = {"host": [1, 1, 1 + self.spares], "spare's host": [2, 1, 1]}
            self.slots = layouts.get(last.target, [2, 1 + self.spares, 0])
        self.faults = [*([] if options.only else self._draw_survivable(last)), last]
        self.plan = {
            "transport": "mpi" if self.transport in ("mpi", "tcp") else "auto",
            "all_reduce_bytes": chance.choice([4, 4 << 10, 300 << 10]),
            "sum_bytes": chance.choice([4, 4 << 10]),
            "message_bytes": chance.choice([0, 20 << 10, 300 << 10]),
            "save_every": chance.choice([3, 1000]),
            "checkpoint": str(folder / "checkpoints"),
            "stop_file": str(folder / "stop"),
            "deadline": self.deadline,
            "reaction": last.kind.partition(", ")[2],
        }
        self.hits, self.story = [], []
        self.excused = set()
        """The members without which the job may succeed."""
        self.cut_host = None

    def _draw_survivable(self, last):
        """Those that cost a member come once at most, and only where no quorum is needed."""

        def fits(fault):
            is_here = self.slots if fault.target in NEED_HOSTS else True
            is_in_order = PHASES.index(fault.phase) <= min(1, PHASES.index(last.phase))
            has_victim = self.spares or "spare" not in fault.target
            return fault.codes == {0} and is_here and is_in_order and has_victim

        fitting = [f for f in FAULTS if fits(f) and not f.kind.startswith(("exception", "no mem"))]
        harmless = [fault for fault in fitting if not fault.expectation.loses]
        faults = [_draw(self.chance, harmless) for _ in range(self.chance.choice([0, 1, 1, 2]))]
        if not self.slots and "spare" not in last.target and self.chance.random() < 0.3:
            losses = [f for f in fitting if f.expectation.loses and f.phase == LOOP]
            faults += [_draw(self.chance, losses)] if losses else []
        return sorted(faults, key=lambda fault: PHASES.index(fault.phase))

    def run(self):
        last = self.faults[-1]
        # Nobody is then left to remove the files.
        is_tidy = (last.kind, last.target) != ("KILL", "every process")
        with Network(3) if self.slots else contextlib.nullcontext() as network:
            setting = self.folder, self.plan, RANKS, self.spares, network, self.slots
            self.stage = stage = Stage(*setting, is_tcp=self.transport == "tcp", is_tidy=is_tidy)
            self.began = time.monotonic()
            try:
                with stage.job:
                    self._play()
                    self._judge()
                    if network and is_tidy:
                        self._await_tidy_hosts()
            except AssertionError as error:  # The harness's check on leaving.
                raise JobFailure(LEFTOVER, str(error).splitlines()[0]) from None

    def _play(self):
        stage, stop_file = self.stage, Path(self.plan["stop_file"])
        for fault in self.faults:
            is_last, hits = fault is self.faults[-1], len(self.hits)
            self._strike(fault, random.Random(self.chance.random()))
            if len(self.hits) > hits and self.hits[-1].phase == LOOP and not is_last:
                self._await_steps()
        if not stop_file.exists() and 0 in self._true_codes():
            self._await_steps()
            if self.chance.random() < 0.2:  # No timer that a fault has started may end the job.
                self._pause(1.5 * self.deadline)
            stop_file.touch()
        self._await("the end", lambda: False)
        self._tell(f"ended with code {stage.job.process.returncode}")

    def _strike(self, fault, chance):
        """Does nothing if the job or the target has ended first."""
        stage = self.stage
        if fault.phase != START:
            self._await_steps()
        member = self._choose_member(fault, chance)
        role = {"spare": "rank", "every rank": "rank"}.get(fault.target, fault.target)
        if fault.target in ("every process", "host", "spare's host"):
            role = "supervisor"
        self._await_moment(fault, role, member, chance)
        if fault.target == "every process":
            victims = stage.everyone()
        else:
            victims = stage.find(role, None if fault.target == "every rank" else member)
        chance.shuffle(victims)
        if not fault.target.startswith("every"):
            del victims[1:]
        if fault.phase == START and len(stage.latest("committed")) >= RANKS:
            fault = fault._replace(phase=LOOP)
        self._tell(f"{fault}, for member {member}: {[victim.pid for victim in victims]}")
        if victims and not stage.has_ended and self._inflict(fault, victims, member, chance):
            self.hits.append(fault)
            if fault.expectation.loses or self._may_crash(fault):
                self.excused |= self._members_struck(fault, member)

    def _choose_member(self, fault, chance):
        if "spare" in fault.target:
            return RANKS
        views = self.stage.latest("committed").values()
        _, members = max(views, default=(0, range(RANKS)))
        return chance.choice(members)

    def _members_struck(self, fault, member):
        if fault.target == "every rank":
            return set(range(RANKS + self.spares))
        return self.stage.members_beside(member) if fault.target in NEED_HOSTS else {member}

    def _await_moment(self, fault, role, member, chance):
        """A random pause after one of the landmarks of the fault's phase."""
        stage, longest = self.stage, 0.2
        if fault.phase == START:
            self._await(f"a {role}", lambda: stage.find(role, member), 0.03)
            landmark = chance.choice([None, None, "opening", "opening", "opened"])
            if fault.kind.startswith("exception"):  # The script must have set its handler.
                self._await("the script", lambda: member in stage.latest("opening"))
            elif landmark is None:
                longest = 2
        elif fault.phase == END:
            Path(self.plan["stop_file"]).touch()
            landmark = chance.choice([None, "trained", "finished"])
        else:
            landmark = None
        if landmark:
            self._await(f"a rank that has {landmark}", lambda: stage.latest(landmark), 0.005)
        self._pause(longest * chance.random() ** 3)

    def _inflict(self, fault, victims, member, chance):
        """Says whether it hit. A fault that passes is over on return."""
        stage, network = self.stage, self.stage.network
        host = stage.places[member] if network else None
        match fault.kind.partition(",")[0]:
            case "KILL" if fault.target == "host":
                network.kill(host, silently=chance.random() < 0.5)
            case "TERM" | "INT" | "HUP" | "KILL" as name:
                return send(victims, signal.Signals[f"SIG{name}"])
            case "KILL and TERM":
                send(victims, signal.SIGKILL)
                time.sleep(10 ** chance.uniform(-4, -1))
                send(chance.choice([stage.everyone(), stage.find("supervisor")]), signal.SIGTERM)
            case "freeze":
                return send(victims, signal.SIGSTOP)
            case "brief freeze" | "suspension" as kind:
                stopped = send(victims, signal.SIGSTOP)
                while fault.target == "every process" and (
                    newborn := send({*stage.everyone()} - {*stopped}, signal.SIGSTOP)
                ):
                    stopped += newborn
                is_brief = kind == "brief freeze"
                time.sleep(chance.uniform(0, BRIEF_SECONDS) if is_brief else 1.5 * self.deadline)
                chance.shuffle(stopped)
                return send(stopped, signal.SIGCONT)
            case "brief cut":
                network.cut(host)
                time.sleep(chance.uniform(0, BRIEF_SECONDS))
                network.heal()
            case "cut":
                network.cut(host)
                self.cut_host = host
            case "partition":
                network.partition([host], {*network.hosts} - {host})
            case "exception":
                send(victims, signal.SIGALRM)
                return self._await("the exception", lambda: stage.latest("raised"))
            case "no memory":
                [rank] = victims
                rank.rlimit(psutil.RLIMIT_AS, (rank.memory_info().vms + ROOM_BYTES, -1))
                (self.folder / f"flood-{member}").touch()
                return self._await("the message", lambda: stage.latest("raised"))
        return True

    def _await_steps(self):
        """Until all that must go on have committed steps which began after this call."""
        stage = self.stage
        goal = stage.committed_steps() + 3

        def have_gone_on():
            views = {m: view for m, (n, view) in stage.latest("committed").items() if n >= goal}
            needed = {*range(RANKS)} - self.excused
            return views and needed.union(*views.values()) <= views.keys()

        self._await("more steps", have_gone_on)

    def _await(self, what, condition, interval=0.02):
        """False if the job ends first."""
        waits = max((fault.expectation.waits for fault in self.hits), default=0)
        waits += SLACK if self.stage.latest("committed") else SLACK + LAUNCH_SLACK
        give_up = time.monotonic() + waits * self.deadline
        while not self.stage.has_ended and not condition():
            if time.monotonic() > give_up:
                self.story.append(self.stage.snapshot())
                raise JobFailure(HANG, f"waited {waits * self.deadline:g} s for {what}")
            time.sleep(interval)
        return bool(condition())

    def _pause(self, seconds):
        until = time.monotonic() + seconds
        while not self.stage.has_ended and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def _true_codes(self):
        if not self.hits:
            return {0}
        last = self.hits[-1]
        return last.codes | ({0} if self._may_crash(last) else set())

    def _may_crash(self, fault):
        """Over TCP, Open MPI allocates for each piece that arrives, and crashes if it cannot."""
        return fault.kind.startswith("no memory") and self.transport in ("tcp", "hosts")

    def _codes_of_mpis_own_aborts(self):
        """Open MPI may abort a rank whose launcher has gone, and the job then has that code."""
        if not self.hits or self.hits[-1].expectation is not LAUNCHER_LOST:
            return set()
        found = re.findall(r"called MPI_Abort with code (-?\d+)", "".join(self.stage.job.stderr))
        return {int(code) % 256 for code in found} - {0}

    def _judge(self):
        stage, code = self.stage, self.stage.job.process.returncode
        code = 128 - code if code < 0 else code  # As a shell gives it.
        if code not in self._true_codes() | self._codes_of_mpis_own_aborts():
            raise JobFailure(FALSE_CODE, f"code {code}, and not {sorted(self._true_codes())}")
        finished = stage.latest("finished")
        if finished:
            check_hashes(self.plan, {m: (count, hash) for m, (_, count, hash) in finished.items()})
        if code == 0:
            ended = finished.keys() | stage.latest("left").keys()
            size = min((size for size, *_ in finished.values()), default=None)
            if size is None or len(ended) < size:
                raise JobFailure(FALSE_CODE, f"code 0, but only {sorted(ended)} of {size} finished")
            if missing := {*range(RANKS)} - self.excused - ended:
                raise JobFailure(FALSE_ALARM, f"the members {missing} were lost, but not struck")
            is_unharmed = not self.excused and not self.plan["reaction"]
            if is_unharmed and (repeated := stage.latest("repeated")):
                raise JobFailure(FALSE_ALARM, f"the members repeated the steps {repeated}")
        saves = self.hits and self.hits[-1].phase == LOOP and self.hits[-1].expectation.saves
        check_second_run(self.plan, stage.committed_steps(), must_be_saved=saves or code == 0)

    def _await_tidy_hosts(self):
        """A host that hears nothing tidies up after the host timeout."""
        give_up = time.monotonic() + (1 + SLACK) * self.deadline
        while left := self.stage.left_on_hosts(self.cut_host):
            if time.monotonic() > give_up:
                raise JobFailure(LEFTOVER, str(left))
            time.sleep(0.1)

    def _tell(self, text):
        self.story.append(f"  {time.monotonic() - self.began:5.2f} s: {text}\n")


def run_job(options, index, folder):
    """Gives what to add to each row of the table, and the report of a failure."""
    trial, rows, report = Trial(options, index, folder), defaultdict(Counter), ""
    try:
        trial.run()
    except JobFailure as failure:
        kind, seen = failure.args
        rows[(trial.hits or trial.faults)[-1].kind][kind] += 1
        report = (
            f"({kind}): {seen}, after {' and '.join(map(str, trial.hits)) or 'no fault'}\n"
            f"{trial.transport}, {trial.spares} spares, slots {trial.slots}, {trial.plan}\n"
            + "".join([*trial.story, *trial.stage.job.stderr])
        )
    rows[(trial.hits or trial.faults)[-1].kind]["jobs"] += 1
    for fault in trial.hits:
        rows[fault.kind].update(["faults", fault.phase])
    return rows, report
