"""Runs the real runtime for several ranks in one process, on a virtual clock.

Each rank is a thread that runs only while it holds the baton, and passes it on when it sleeps.
Every choice comes from one seeded generator, so a seed and its faults replay a run exactly.
"""

import contextlib
import math
import os
import random
import threading
import traceback
from typing import NamedTuple

import paradev
from paradev.collectives import opening
from paradev.collectives.group import ThreadNames
from paradev.collectives.line import Line
from paradev.process import clock, threads
from paradev.transport import hub, lifetime, shared_memory
from simulation.network import Network, Wire

_LONGEST_RUN = 120.0
# A sleeper with nothing to receive oversleeps this much, which makes long waits cheap.
_IDLE_SECONDS = 0.08
_TICK_SECONDS = 0.2
_REAL_SECONDS = 900


# Passing the baton is much cheaper within a core.
_ONE_CORE = {random.choice(list(os.sched_getaffinity(0)))}
_local = threading.local()


def current_process():
    return _local.process


class Kill(NamedTuple):
    """A fault strikes in place of a member's nth message since it opened the device.

    A call's first wait in shared memory counts as a message.
    """

    member: int
    message: int
    after_a_death: bool = False
    """Counts only the messages since the first death."""

    def strike(self, process):
        process.die("killed")


class Freeze(NamedTuple):
    member: int
    message: int
    seconds: float
    after_a_death: bool = False

    def strike(self, process):
        process.frozen_until = process.world.now + self.seconds
        process.pause(self.seconds, self.seconds)


class Partition(NamedTuple):
    member: int
    message: int
    side: tuple[int, ...]
    seconds: float
    after_a_death: bool = False

    def strike(self, process):
        process.world.network.partition(self.side, self.seconds)


class Lag(NamedTuple):
    """Holds back what a member sends to one peer."""

    member: int
    message: int
    peer: int
    seconds: float
    after_a_death: bool = False

    def strike(self, process):
        process.world.network.lag(self.member, self.peer, self.seconds)


class _Killed(BaseException):
    """Unwinds the thread of a dead rank, which can no longer be seen to do anything."""


class Clock(clock.Clock):
    """A rank's clock, on the world's time. A rank that sleeps passes the baton."""

    def __init__(self, process):
        self._process = process
        super().__init__()

    def monotonic(self):
        return self._process.world.now

    def sleep(self, seconds):
        self._process.sleep(seconds, _IDLE_SECONDS)
        self._process.make_progress()

    def give_way(self):
        self._process.sleep(1e-6, 1.1e-3)

    def wait_until(self, ready, check=None, *, nap=None, **limits):
        """A nap in native code would keep the baton."""
        return super().wait_until(ready, check, **limits)


class Process:
    def __init__(self, world, member):
        self.world, self.member = world, member
        self.fate = None
        """One of "finished", "raised", "killed", "evicted" and "hung"."""
        self.error = self.hub = self.clock = None
        self.answers_pings, self.frozen_until = False, 0.0
        self.notes = []
        self.other_threads = []
        """The names of those that it pretends have used a device."""
        self.traffic = []
        """The peer and the length of each message that it has sent."""
        self.sent = self._sent_since_death = 0
        self.wake_at = world.delay()
        self.baton = threading.Lock()
        self.baton.acquire()
        self._earliest = 0.0
        self._is_open = False
        self._alarm = math.inf, None

    def note(self, *facts):
        if not self.fate:
            self.notes.append(facts)

    def noted(self, kind):
        return [facts[1:] for facts in self.notes if facts[0] == kind]

    def later(self, seconds, action):
        """As if on another thread of this rank."""
        self._alarm = self.world.now + seconds, action

    def await_the_others(self):
        """Faults begin once every rank has its device: there is no recovery before that."""
        self.world.opened += 1
        size = len(self.world.hosts)
        everyone = math.ceil(self.world.opened / size) * size
        while self.world.opened < everyone:
            self.work(1e-3)
        self._is_open = True

    def hold_faults(self):
        """Lets no fault strike until every rank has opened one more device."""
        self._is_open = False

    def die(self, fate):
        if not self.fate:
            self.fate, self.wake_at = fate, self.world.now
            self.world.network.bury(self.member, loses_messages=fate in ("killed", "evicted"))

    def before_sending(self):
        self._check_alive()
        if not self._is_open:
            return
        world = self.world
        has_death = any(process.fate == "killed" for process in world.processes)
        counts = {False: self.sent, True: self._sent_since_death if has_death else None}
        self.sent += 1
        self._sent_since_death += has_death
        for fault in world.faults:
            if fault.member == self.member and fault.message == counts[fault.after_a_death]:
                fault.strike(self)
        if world.random.random() < 0.05:
            self.pause(*[world.delay()] * 2)
        self._check_alive()

    def pause(self, least, most):
        """Lets the others run. After `least` seconds, anything that arrives ends it."""
        self._check_alive()
        self._earliest = self.world.now + least
        self.wake_at = self.world.now + most
        self.expect(self.world.network.next_event(self.member, self.world.now))
        self.world.pass_baton(self)
        self._check_alive()

    def expect(self, when):
        self.wake_at = min(self.wake_at, max(when, self._earliest))

    def sleep(self, least, most):
        self.pause(least, max(least, min(most, self._alarm[0] - self.world.now)))
        if self._alarm[0] <= self.world.now:
            action, self._alarm = self._alarm[1], (math.inf, None)
            action()

    def work(self, seconds):
        """The script is busy, and only the progress thread is there for the peers."""
        end = self.world.now + seconds
        while self.world.now < end:
            self.sleep(0, min(end - self.world.now + 1e-9, _TICK_SECONDS))
            self.make_progress()

    def make_progress(self):
        """Stands in for the progress thread."""
        self.clock.now()
        self.hub.poll()
        self.hub.do_chores()

    def main(self, script):
        _local.process = self
        os.sched_setaffinity(0, _ONE_CORE)
        self.baton.acquire()
        self.clock = Clock(self)
        with contextlib.suppress(_Killed):
            try:
                self._run(script)
            except _Killed:
                raise
            except BaseException as error:
                self.error = None if self.fate or not lifetime.is_failure(error) else error
            self._leave()
        self.world.running.remove(self)
        self.world.pass_baton(None)

    def _run(self, script):
        self.hub = hub.Hub(Wire(self), self.clock)
        self.hub.connect(self.world.timeout)
        with paradev.ParallelDevice(
            self.hub, transport=self.world.transport, timeout=self.world.timeout
        ) as device:
            script(device, self)

    def _leave(self):
        self._is_open = False
        if not (self.hub and self.hub.lobby):
            self.die("raised")
            return
        self.hub.lobby.end(self.error)
        self.hub.say_farewell(failed=bool(self.error))
        give_up = self.world.now + 1
        while not self.hub.is_deserted and self.world.now < give_up:
            self.sleep(0, 0.5)
            self.hub.poll()
        self.die("raised" if self.error else "finished")

    def _check_alive(self):
        if self.world.now > _LONGEST_RUN:
            self.die("hung")
        if self.fate:
            raise _Killed


class World:
    process_type = Process

    def __init__(self, hosts, spares, timeout, seed, faults, transport="mpi"):
        """`hosts` has a letter for each member. The last members are the spares."""
        self.hosts, self.spares, self.timeout, self.faults = hosts, spares, timeout, faults
        self.transport = transport
        self.now, self.random = 0.0, random.Random(seed)
        self._slow_share = self.random.choice([0, 0.05, 0.3])
        self.network = Network(self)
        self.processes = [self.process_type(self, member) for member in range(len(hosts))]
        self.running = list(self.processes)
        self.opened = 0
        self._is_over = threading.Event()

    def delay(self):
        is_slow = self.random.random() < self._slow_share
        return self.random.uniform(1e-6, 1e-2 if is_slow else 2e-4)

    def run(self, script):
        ranks = [
            threading.Thread(target=process.main, args=(script,), daemon=True)
            for process in self.processes
        ]
        for thread in ranks:
            thread.start()
        self.pass_baton(None)
        if not self._is_over.wait(_REAL_SECONDS):
            raise TimeoutError("a rank blocks or spins without looking at the clock")
        for thread in ranks:
            thread.join()

    def next_to_run(self):
        return min(self.running, key=lambda process: process.wake_at)

    def pass_baton(self, holder):
        if not self.running:
            self._is_over.set()
            return
        chosen = self.next_to_run()
        self.now = max(self.now, chosen.wake_at)
        if chosen is not holder:
            chosen.baton.release()
            if holder:
                holder.baton.acquire()


def install(monkeypatch):
    """Patches what lies outside the wire and the clock, which each hub gets as arguments."""

    def on_ranks(module, name, fake):
        real = getattr(module, name)

        def either(*arguments, **options):
            process = getattr(_local, "process", None)
            return fake(process, *arguments) if process else real(*arguments, **options)

        monkeypatch.setattr(module, name, either)

    def open_group(process, *arguments, real=opening.open_group):
        opened = real(*arguments)
        process.await_the_others()
        return opened

    def attach_segment(
        process, pid, descriptor, seats, crowded, sequence, check, real=shared_memory.attach_segment
    ):
        """The segment is real. A rank that waits on it passes the baton from the check."""
        struck = set()

        def pass_baton():
            if sequence.number not in struck:
                struck.add(sequence.number)
                process.before_sending()
            nap = check()
            most = nap if nap < clock.nap_after(math.inf) else 2 * _IDLE_SECONDS
            process.sleep(0, most * process.world.random.uniform(0.05, 1))
            return 0.0

        return real(pid, descriptor, seats, True, sequence, pass_baton)

    def declare_dead(process, own_hub, peer, real=hub.Hub.declare_dead):
        own_hub.wire.library.raise_held()
        real(own_hub, peer)

    on_ranks(hub.Hub, "declare_dead", declare_dead)
    on_ranks(traceback.StackSummary, "format", lambda process, stack: [])  # only for speed
    on_ranks(lifetime, "enrol", lambda process, resident: None)
    on_ranks(opening, "open_group", open_group)
    on_ranks(shared_memory, "attach_segment", attach_segment)
    on_ranks(Line, "rouse", lambda process, line: None)  # A rank has one thread, which joins.
    on_ranks(threads, "other_users", lambda process, idle: process.other_threads)
    on_ranks(ThreadNames, "current", lambda process, names: "main")
