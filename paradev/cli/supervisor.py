"""Watches one launch of a job: hears from keepers and ranks, and acts on the policy's decisions."""

import contextlib
import json
import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from paradev.cli.deputies import Deputies
from paradev.cli.fault_log import FaultLog
from paradev.cli.interrupts import Interrupts
from paradev.cli.pipes import LinePipe, unread_bytes
from paradev.cli.policy import Policy
from paradev.cli.relay import Relay
from paradev.cli.reports import Reports
from paradev.cli.spec import JobSpec, LaunchError
from paradev.diagnostics.collector import Collector
from paradev.standalone.crew import Crew
from paradev.standalone.news import News

_START_SECONDS = 120
_TIDY_SECONDS = 5


class Supervisor:
    keepers: Crew | Deputies
    """They report to this object, so they are made after it."""

    def __init__(
        self,
        spec: JobSpec,
        relay: Relay,
        interrupts: Interrupts,
        faults: FaultLog,
        trace: Collector,
        news: News,
        resources: contextlib.ExitStack,
    ) -> None:
        self._spec = spec
        self._relay = relay
        self._interrupts = interrupts
        self._faults = faults
        self._trace = trace
        self._news = news
        self._resources = resources
        self._reports = Reports(relay)
        self._arrived: set[int] = set()
        self._events: dict[int, LinePipe] = {}
        self._muted: dict[int, int] = {}
        """The stdout of each spare that has not been admitted."""
        self._traceback_pieces: list[list[str]] = [[] for _ in range(spec.processes)]
        self._line_pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._guardian_ended = False
        self.policy = Policy(spec.ranks, spec.grace, self._reports.notice, spec.spares)

    def wait_for_start(self, is_done: Callable[[bool], bool]) -> bool:
        """`is_done` is told when time is up, and must then raise. False after an interrupt."""
        deadline = time.monotonic() + _START_SECONDS
        self._news.watch(self._interrupts, lambda: None)
        while self._interrupts.last is None:
            if is_done(time.monotonic() >= deadline):
                return True
            self._handle_news(deadline)
        self._news.ignore(self._interrupts)
        return False

    def gather_keepers(self, guardian_pidfd: int) -> bool:
        """Waits for every rank's keeper. Returns False if an interrupt came first."""

        def are_all_here(is_late: bool) -> bool:
            if isinstance(self.keepers, Deputies):
                self.keepers.require_all()
            if len(self._arrived) == self._spec.processes:
                return True
            progress = f"with {len(self._arrived)} of {self._spec.processes} ranks started"
            if self._guardian_ended:
                raise LaunchError(f"MPI's launcher ended {progress}")
            if is_late:
                raise LaunchError(f"MPI's launcher is stuck after {_START_SECONDS} s, {progress}")
            return False

        self._news.watch(guardian_pidfd, partial(self._on_guardian_end, guardian_pidfd))
        return self.wait_for_start(are_all_here)

    def run_ranks(self) -> None:
        self.keepers.start({rank: self._open_streams(rank) for rank in self._arrived})
        self._news.watch(self._interrupts, self._on_interrupt)
        while not self.policy.finished:
            self._handle_news(min(self.policy.deadline, self._reports.deadline))
            for rank, number in self.policy.advance(time.monotonic()):
                self.keepers.signal(rank, number)
            if time.monotonic() >= self._reports.deadline:
                self._reports.flush()
        self._reports.flush()
        self._let_keepers_tidy()
        self._reports.flush()

    def arrived(self, rank: int) -> None:
        self._arrived.add(rank)

    def vanished(self, rank: int) -> None:
        self.policy.vanished(rank, time.monotonic())

    def ended(self, rank: int, status: int | None) -> None:
        self.read_events(rank)
        self.policy.ended(rank, status)
        self._trace.ended(rank, status)

    def lost_host(self, host: str, ranks: list[int], why: str) -> None:
        if self._events:  # Before the start it is a launch error.
            self._relay.notice(f"lost the host {host}: {why}")
            self.policy.out_of_reach(ranks, host)
            for rank in ranks:
                self._trace.ended(rank, None)

    def _let_keepers_tidy(self) -> None:
        """A launcher that is shut down kills the ranks' children at once, finished or not."""
        self._news.watch(self._interrupts, self._on_late_interrupt)
        deadline = time.monotonic() + _TIDY_SECONDS
        while not self.keepers.is_tidy and time.monotonic() < deadline:
            self._handle_news(deadline)
        # Output from other hosts may be waiting for a slow reader.
        while isinstance(self.keepers, Deputies) and self.keepers.is_backed_up:
            if self._interrupts.last and time.monotonic() >= deadline:
                break
            self._handle_news(deadline if self._interrupts.last else math.inf)

    def _on_late_interrupt(self) -> None:
        self._interrupts.receive()

    def _handle_news(self, deadline: float) -> None:
        if isinstance(self.keepers, Deputies):
            self._news.handle(min(deadline, self.keepers.deadline))
            self.keepers.check()
        else:
            self._news.handle(deadline)

    def _open_streams(self, rank: int) -> list[int]:
        stdin = self._spec.stdin if rank == 0 else None
        reader, writer = os.pipe()
        self._events[rank] = self._resources.enter_context(contextlib.closing(LinePipe(reader)))
        self._news.watch(self._events[rank], partial(self.read_events, rank))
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
        self._news.watch(reader, partial(self._on_muted_output, rank))
        return writer

    def _on_muted_output(self, rank: int) -> None:
        if rank not in self._muted:
            return
        # Only what was there before a look at the events is sure to precede the admission.
        count = unread_bytes(self._muted[rank])
        self.read_events(rank)
        if rank in self._muted and not os.read(self._muted[rank], count):
            self._news.ignore(self._muted.pop(rank))

    def _admit(self, rank: int) -> None:
        self.policy.admitted(rank)
        if rank in self._muted:
            self._news.ignore(self._muted[rank])
            self._relay.adopt_pipe(os.dup(self._muted.pop(rank)), rank, "stdout")

    def _on_interrupt(self) -> None:
        if 0 in self._events:  # A controller may have got over the last one.
            self.read_events(0)
        self.policy.interrupt(self._interrupts.receive())
        self._reports.flush()

    def _on_guardian_end(self, pidfd: int) -> None:
        self._news.ignore(pidfd)
        self._guardian_ended = True
        for rank in self._events:  # Ranks are left only if the guardian itself was killed.
            self.keepers.signal(rank, signal.SIGKILL)

    def read_events(self, rank: int) -> None:
        for line in self._events[rank].read_lines():
            self._parse(rank, line)
        if self._events[rank].at_end:
            self._news.ignore(self._events[rank])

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
            case {"event": "traceback", "text": str(piece)}:
                self._traceback_pieces[rank].append(piece)
            case {"event": "failed", "code": int(code)}:
                text = "".join(self._traceback_pieces[rank])
                self.policy.failed(rank, code, text)
                if text:
                    self._reports.traceback(text, rank)
