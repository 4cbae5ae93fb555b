"""Watches one launch of a job: hears from its processes, and acts on the policy's decisions."""

import contextlib
import json
import math
import os
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from paradev.diagnostics.collector import Collector
from paradev.launcher.agents import Agents
from paradev.launcher.debugging import Debuggers
from paradev.launcher.faults import FaultLog
from paradev.launcher.helpers import descendants, signals
from paradev.launcher.helpers.event_loop import EventLoop
from paradev.launcher.helpers.local_ranks import LocalRanks
from paradev.launcher.helpers.vault_holder import VaultHolder
from paradev.launcher.interrupts import Interrupts
from paradev.launcher.output import LinePipe, Relay, Reports, unread_bytes
from paradev.launcher.policy import START_SECONDS, Policy
from paradev.launcher.remote_ranks import RemoteRanks
from paradev.launcher.roster import Roster, describe, placement
from paradev.launcher.spec import JobSpec, LaunchError, Turn
from paradev.process import syscalls
from paradev.process.clock import Deadline

_TIDY_SECONDS = 5
_LOOK_SECONDS = 0.5


class JobContext(NamedTuple):
    """Holds what all attempts of a job share."""

    relay: Relay
    interrupts: Interrupts
    faults: FaultLog
    trace: Collector
    vault: VaultHolder
    """That of a job on this host alone. Otherwise the agents hold one each."""
    agents: Agents
    roster: Roster


class Supervisor:
    """Tells the `Policy` what happens in one attempt, and carries out its decisions.

    It hears of a rank in two ways. The rank writes events, as lines of JSON, to a pipe of its own.
    Its parent reports that it arrived, stopped, vanished or ended, through `LocalRanks`, or through
    its host's agent and `RemoteRanks`. `launcher/__init__.py` draws the process tree.

    All of it runs in the event loop, on the thread that called `launch`, with no lock. Other
    threads and signal handlers reach it only through `Interrupts`. It holds to these rules:

    - No rank starts before every rank's parent has arrived.
    - A rank's events are read before its status is applied, so a failure has its traceback.
    - It never waits for a rank or a reader. Output goes by the `Relay`'s thread, and what a rank's
      pipe cannot take is dropped.
    - Its deadlines do not count time in which it was suspended, and the policy's deadlines do not
      count time at a breakpoint.

    What it opens belongs to `resources`, which the attempt closes.
    """

    def __init__(
        self, spec: JobSpec, turn: Turn, job: JobContext, resources: contextlib.ExitStack
    ) -> None:
        self._spec, self._turn, self._resources = spec, turn, resources
        self._relay, self._interrupts, self._faults = job.relay, job.interrupts, job.faults
        self._trace, self._vault = job.trace, job.vault
        self._agents, self._roster = job.agents, job.roster
        self.loop = EventLoop()
        self.loop.watch(job.agents.loop, lambda: None)  # It runs after each turn of this one.
        self._clock = self.loop.clock
        self._reports = Reports(job.relay)
        self.policy = Policy(spec.ranks, spec.grace, self._reports.notice, spec.spares)
        self._debuggers = Debuggers(spec.stdin, bool(spec.hosts), job.relay, self._tell_debugger)
        input_is_free = self._debuggers.input_is_free
        self.remote = RemoteRanks(job.agents, spec.ranks, input_is_free)
        self._ranks: LocalRanks | RemoteRanks = self.remote
        self._arrived: set[int] = set()
        self._events: dict[int, LinePipe] = {}
        self._muted: dict[int, int] = {}
        """The stdout of each spare that has not been admitted."""
        self._traceback_pieces: list[list[str]] = [[] for _ in range(spec.processes)]
        self._line_pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._launcher_ended = False
        self._launcher_pids: list[int] = []
        self._next_look = 0.0
        self._launcher_was_told = False
        self._has_had_a_loop = False
        self._resize: str | None = None
        """Describes what the ranks have been asked to pause for."""

    def listen_here(self, folder: str, listener: socket.socket) -> None:
        """Takes the ranks to be on this host, where their parents connect to `listener`."""
        self._ranks = LocalRanks(folder, listener, self.loop, self, self._vault, self._resources)

    def wait_for_start(self, is_done: Callable[[bool], bool]) -> bool:
        """Runs the loop until `is_done`, which is told when time is up, and must then raise.

        Returns False if an interrupt came first.
        """
        deadline = Deadline(START_SECONDS, self._clock.awake)
        self.loop.watch(self._interrupts, self._interrupts.receive)
        while self._interrupts.last is None:
            if is_done(deadline.has_passed):
                return self._interrupts.last is None
            self._run_loop_once()
        self.loop.ignore(self._interrupts)
        return False

    def gather_rank_parents(self, parent_pid: int) -> bool:
        """Waits for every rank's parent. Returns False if an interrupt came first."""
        spec, spares_are_due = self._spec, math.inf

        def are_all_here(is_late: bool) -> bool:
            nonlocal spares_are_due
            self.remote.require_all()
            if not (missing := sorted(set(range(spec.processes)) - self._arrived)):
                return True
            if missing[0] >= spec.ranks:
                spares_are_due = min(spares_are_due, self._clock.awake() + spec.host_timeout)
                if is_late or self._launcher_ended or self._clock.awake() >= spares_are_due:
                    self.policy.never_arrived(missing)
                    self._reports.flush()
                    return True
            progress = f"with {len(self._arrived)} of {spec.processes} ranks started"
            if self._launcher_ended:
                raise LaunchError(f"MPI's launcher ended {progress}")
            if is_late:
                raise LaunchError(f"MPI's launcher is stuck after {START_SECONDS:g} s, {progress}")
            return False

        pidfd = syscalls.pidfd_open(parent_pid)
        self._resources.callback(os.close, pidfd)
        self.loop.watch(pidfd, partial(self._on_launcher_end, pidfd))
        are_here = self.wait_for_start(are_all_here)
        self._launcher_pids = list(descendants.children_of(parent_pid))
        return are_here

    def run_ranks(self) -> None:
        """Starts the ranks, and returns once each has ended or been given up."""
        policy, clock = self.policy, self._clock
        self._ranks.start({rank: self._open_streams(rank) for rank in self._arrived})
        self.loop.watch(self._interrupts, self._on_interrupt)
        if self._spec.elastic:
            self._roster.note_launch()
        while not policy.finished:
            self._run_loop_once(policy.deadline - clock.now())
            self._check_launcher_signals()
            if self._spec.elastic and not policy.is_ending and self._roster.look():
                self._follow_roster()
            if policy.has_passed_on_in_vain and self._interrupts.last is None:
                self._interrupts.send(signal.SIGTERM)
            self._debuggers.read_input()
            is_held = self._debuggers.are_active and policy.interrupted_by is None
            clock.hold(self._debuggers, 1 if is_held else 0)
            for rank, number in policy.advance(clock.now()):
                self._ranks.signal(rank, number)
            for notice in policy.take_notices():
                self._ranks.tell("notices", notice)
            if time.monotonic() >= self._reports.deadline:
                self._reports.flush()
        self._reports.flush()
        if self._resize and not policy.is_ending:
            self._relay.notice("the script ended before the job could be resized")
        self._wait_until_tidy()
        self._reports.flush()

    # What `LocalRanks` and `RemoteRanks` report, as to a `HostWatcher`.

    def arrived(self, rank: int) -> None:
        self._arrived.add(rank)

    def stopped(self, rank: int, is_stopped: bool) -> None:
        self.policy.set_frozen(rank, is_stopped)

    def vanished(self, rank: int) -> None:
        self.policy.vanished(rank, self._clock.now())
        self.read_events(rank)
        self._debuggers.leave(rank)

    def ended(self, rank: int, status: int | None, out_of_memory: str | None) -> None:
        self.read_events(rank)
        self.policy.ended(rank, status, out_of_memory)
        self._trace.ended(rank, status)
        self._debuggers.leave(rank)

    def lost_host(self, host: str, ranks: list[int], why: str) -> None:
        if self._events:  # Before the start it is a launch error.
            self._relay.notice(f"lost the host {host}: {why}")
            will_relaunch = self._turn.restarts < self._spec.restarts or self.policy.has_paused
            self.policy.out_of_reach(ranks, host, will_relaunch)
            for rank in ranks:
                self._trace.ended(rank, None)
                self._debuggers.leave(rank)

    def read_events(self, rank: int) -> None:
        for line in self._events[rank].read_lines():
            self._parse(rank, line)
        if self._events[rank].at_end:
            self.loop.ignore(self._events[rank])

    def _wait_until_tidy(self) -> None:
        """Lets the ranks' children end. A launcher that is shut down would kill them at once."""
        self.loop.watch(self._interrupts, self._interrupts.receive)
        deadline = Deadline(_TIDY_SECONDS, self._clock.awake)
        while not self._ranks.is_tidy and not deadline.has_passed:
            self._run_loop_once()
        # Output from other hosts may be waiting for a slow reader.
        while self.remote.is_backed_up:
            if self._interrupts.last and deadline.has_passed:
                break
            self._run_loop_once()

    def _run_loop_once(self, seconds: float = math.inf) -> None:
        self.loop.run_once(seconds)
        self._agents.run_once(0)

    def _follow_roster(self) -> None:
        """Asks the ranks to pause while the job is not on the hosts that it should be on."""
        lineup, running = self._roster.lineup(), self.remote.placement
        resize = describe(lineup) if lineup and placement(lineup) != running else None
        if resize != self._resize:
            self._resize = resize
            self.remote.ask_for_pause(resize is not None)
            delay = "" if self._has_had_a_loop else "; the script is in no loop of steps yet"
            plan = f"resizing to {resize} at the end of a step{delay}"
            self._relay.notice(plan if resize else "the resize is called off")
        self._roster.release(running)

    def _check_launcher_signals(self) -> None:
        """Takes a request to stop that was sent to the launcher, which blocks it, as our TERM."""
        if self._interrupts.last is None and self._clock.awake() >= self._next_look:
            self._next_look = self._clock.awake() + _LOOK_SECONDS
            if self._launcher_was_told:  # At the last look, so ours has had time to come.
                self._interrupts.send(signal.SIGTERM)
            self._launcher_was_told = any(map(signals.was_told_to_stop, self._launcher_pids))

    def _tell_debugger(self, line: str, rank: int) -> None:
        self._ranks.tell("debugger", line, rank)

    def _open_streams(self, rank: int) -> list[int]:
        stdin = self._spec.stdin if rank == 0 else None
        reader, writer = os.pipe()
        self._events[rank] = self._resources.enter_context(contextlib.closing(LinePipe(reader)))
        self.loop.watch(self._events[rank], partial(self.read_events, rank))
        return [
            os.open(os.devnull, os.O_RDONLY) if stdin is None else os.dup(stdin),
            self._relay.open_pipe(rank, "stdout") if rank < self._spec.ranks else self._mute(rank),
            self._relay.open_pipe(rank, "stderr"),
            writer,
        ]

    def _mute(self, rank: int) -> int:
        reader, writer = os.pipe()
        self._resources.callback(os.close, reader)
        self._muted[rank] = reader
        self.loop.watch(reader, partial(self._on_muted_output, rank))
        return writer

    def _on_muted_output(self, rank: int) -> None:
        if rank not in self._muted:
            return
        # Only what was there before a look at the events is sure to precede the admission.
        count = unread_bytes(self._muted[rank])
        self.read_events(rank)
        if rank in self._muted and not os.read(self._muted[rank], count):
            self.loop.ignore(self._muted.pop(rank))

    def _admit(self, rank: int) -> None:
        self.policy.admitted(rank)
        if rank in self._muted:
            self.loop.ignore(self._muted[rank])
            self._relay.adopt_pipe(os.dup(self._muted.pop(rank)), rank, "stdout")

    def _on_interrupt(self) -> None:
        if 0 in self._events:  # A controller may have got over the last one.
            self.read_events(0)
        number, asks_to_stop = self._interrupts.receive()
        if asks_to_stop:
            self.policy.interrupt(number)
        else:
            self.policy.pass_on(number)
        self._reports.flush()

    def _on_launcher_end(self, pidfd: int) -> None:
        self.loop.ignore(pidfd)
        self._launcher_ended = True
        for rank in self._events:  # Ranks are left only if the launcher parent itself was killed.
            self._ranks.signal(rank, signal.SIGKILL)

    def _parse(self, rank: int, line: bytes | str) -> None:
        try:
            event = json.loads(line)
        except ValueError:
            self._reports.notice("ignored an event from {} that is not JSON", [rank])
        else:
            self._apply(rank, event)

    def _apply(self, rank: int, event: object) -> None:
        match event:
            case {"event": "piece", "of": str(key), "text": str(piece), "last": bool(is_last)}:
                self._line_pieces[rank, key].append(piece)
                if is_last:
                    self._parse(rank, "".join(self._line_pieces.pop((rank, key))))
            case {"event": "recovered", "lost": list(lost)}:
                self.policy.recovered(rank, [r for r in range(self._spec.processes) if r in lost])
            case {"event": "trace", "shipment": str(shipment)}:
                self._trace.hear(shipment)
            case {
                "event": "loop",
                "source": source,
                "step": int(step),
                "reached": int(reached),
                "min_ranks": int(min_ranks),
                "has_safe_points": bool(has_safe_points),
            }:
                self._has_had_a_loop, self._roster.min_ranks = True, min_ranks
                if self._turn.launch and (source or reached):
                    self._relay.notice(_describe_start(source, step, reached, has_safe_points))
            case {"event": "paused"}:
                self.policy.paused(rank)
            case {"event": "admitted"}:
                self._admit(rank)
            case {"event": "fault", "index": int(index)}:
                self._faults.fired(index)
            case {"event": "resilient", "on": bool(on)}:
                self.policy.set_resilient(rank, on)
            case {"event": "resumed"}:
                self.policy.resumed()
            case {"event": "starting", "on": bool(on)}:
                self.policy.set_starting(rank, on)
            case {"event": "finalizing", "on": bool(on)}:
                self.policy.set_finalizing(rank, on)
            case {"event": "opening", "seconds": int() | float() | None as seconds}:
                self.policy.opening(rank, math.inf if seconds is None else seconds)
            case {"event": "opened"}:
                self.policy.opened(rank)
            case {"event": "finished"}:
                self.policy.script_finished(rank)
            case {"event": "silent", "members": list(members)}:
                for member in set(members) & self._arrived:
                    # On another host it may be at work, behind a cut link.
                    if not self.remote.hosts or self.remote.share_a_host(rank, member):
                        self.policy.set_frozen(member, True)
            case {"event": "aborted", "code": int(code)}:
                self.policy.aborted(rank, code)
            case {"event": "unhandled", "number": int(number)}:
                self.policy.unhandled(rank, number)
            case {"event": "debugging", "on": bool(on)}:
                (self._debuggers.enter if on else self._debuggers.leave)(rank)
            case {"event": "shown", "text": str(text)}:
                self._debuggers.show(rank, text)
            case {"event": "input"}:
                self._debuggers.ask(rank)
            case {"event": "traceback", "text": str(piece)}:
                self._traceback_pieces[rank].append(piece)
            case {"event": "failed", "code": int(code), "error": str(error)}:
                text = "".join(self._traceback_pieces[rank])
                self.policy.failed(rank, code, text, error)
                if text:
                    self._reports.traceback(text, rank)


def _describe_start(source: object, step: int, reached: int, has_safe_points: bool) -> str:
    start = f"resumed from a {source} at" if source else "started again from"
    replays = max(reached - step, 0)
    count = {0: "no step is", 1: "1 step is"}.get(replays, f"{replays} steps are")
    advice = '. With State(..., safe_every="auto"), a restart resumes from memory'
    needs_advice = replays and not has_safe_points
    return f"{start} step {step}; {count} replayed{advice if needs_advice else ''}"
