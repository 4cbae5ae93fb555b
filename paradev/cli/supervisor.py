"""Watches one launch of a job: hears from keepers and ranks, and acts on the policy's decisions."""

import contextlib
import json
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from paradev.cli.fault_log import FaultLog
from paradev.cli.interrupts import Interrupts
from paradev.cli.pipes import LinePipe, unread_bytes
from paradev.cli.policy import Policy
from paradev.cli.relay import Relay
from paradev.cli.reports import Reports
from paradev.cli.spec import JobSpec, LaunchError
from paradev.cli.standalone import channel

_START_SECONDS = 120
_TIDY_SECONDS = 5
_LONGEST_WAIT_SECONDS = 3600


class Supervisor:
    def __init__(
        self,
        spec: JobSpec,
        relay: Relay,
        interrupts: Interrupts,
        faults: FaultLog,
        resources: contextlib.ExitStack,
    ) -> None:
        """Closing `resources` hangs up on the keepers, which then kill their ranks."""
        self._spec = spec
        self._relay = relay
        self._interrupts = interrupts
        self._faults = faults
        self._resources = resources
        self._selector = resources.enter_context(selectors.DefaultSelector())
        self._reports = Reports(relay)
        self._keepers: dict[int, socket.socket] = {}
        self._events: dict[int, LinePipe] = {}
        self._pidfds: dict[int, int] = {}
        self._muted: dict[int, int] = {}
        """The stdout of each spare that has not been admitted."""
        self._traceback_pieces: list[list[str]] = [[] for _ in range(spec.processes)]
        self._guardian_ended = False
        self.policy = Policy(spec.ranks, spec.grace, self._reports.notice, spec.spares)

    def gather_keepers(self, listener: socket.socket, guardian_pidfd: int) -> bool:
        """Waits for every rank's keeper. Returns False if an interrupt came first."""
        self._watch(listener, partial(self._accept, listener))
        self._watch(guardian_pidfd, partial(self._on_guardian_end, guardian_pidfd))
        deadline = time.monotonic() + _START_SECONDS
        self._watch(self._interrupts, lambda: None)
        while self._interrupts.last is None:
            if len(self._keepers) == self._spec.processes:
                self._selector.unregister(self._interrupts)
                return True
            progress = f"with {len(self._keepers)} of {self._spec.processes} ranks started"
            if self._guardian_ended:
                raise LaunchError(f"MPI's launcher ended {progress}")
            if time.monotonic() >= deadline:
                raise LaunchError(f"MPI's launcher is stuck after {_START_SECONDS} s, {progress}")
            self._handle_news(deadline)
        return False

    def run_ranks(self) -> None:
        for rank in self._keepers:
            self._start(rank)
        for rank in self._keepers:
            self._adopt(rank)
        self._watch(self._interrupts, self._on_interrupt)
        while not self.policy.finished:
            self._handle_news(min(self.policy.deadline, self._reports.deadline))
            for rank, number in self.policy.advance(time.monotonic()):
                self._signal(rank, number)
            if time.monotonic() >= self._reports.deadline:
                self._reports.flush()
        self._reports.flush()
        self._let_keepers_tidy()

    def _let_keepers_tidy(self) -> None:
        """A launcher that is shut down kills the ranks' children at once, finished or not."""
        deadline = time.monotonic() + _TIDY_SECONDS
        with selectors.DefaultSelector() as busy:
            for keeper in self._keepers.values():
                busy.register(keeper, selectors.EVENT_READ)
            while busy.get_map() and time.monotonic() < deadline:
                for key, _ in busy.select(deadline - time.monotonic()):
                    busy.unregister(key.fileobj)

    def _watch(self, source: Any, handler: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _handle_news(self, deadline: float) -> None:
        timeout = min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS)
        for key, _ in self._selector.select(timeout):
            key.data()

    def _accept(self, listener: socket.socket) -> None:
        keeper = self._resources.enter_context(listener.accept()[0])
        if hello := channel.receive(keeper):
            self._keepers[hello[0]] = keeper

    def _start(self, rank: int) -> None:
        stdin = self._spec.stdin if rank == 0 else None
        reader, writer = os.pipe()
        self._events[rank] = self._resources.enter_context(contextlib.closing(LinePipe(reader)))
        descriptors = (
            os.open(os.devnull, os.O_RDONLY) if stdin is None else os.dup(stdin),
            self._relay.open_pipe(rank, "stdout") if rank < self._spec.ranks else self._mute(rank),
            self._relay.open_pipe(rank, "stderr"),
            writer,
        )
        channel.send(self._keepers[rank], 0, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _mute(self, rank: int) -> int:
        reader, writer = os.pipe()
        self._resources.callback(os.close, reader)
        self._muted[rank] = reader
        self._watch(reader, partial(self._on_muted_output, rank))
        return writer

    def _on_muted_output(self, rank: int) -> None:
        if rank not in self._muted:
            return
        # Only what was there before a look at the events is sure to precede the admission.
        count = unread_bytes(self._muted[rank])
        self._read_events(rank)
        if rank in self._muted and not os.read(self._muted[rank], count):
            self._selector.unregister(self._muted.pop(rank))

    def _admit(self, rank: int) -> None:
        self.policy.admitted(rank)
        if rank in self._muted:
            self._selector.unregister(self._muted[rank])
            self._relay.adopt_pipe(os.dup(self._muted.pop(rank)), rank, "stdout")

    def _adopt(self, rank: int) -> None:
        if (started := channel.receive(self._keepers[rank])) is None:
            self.policy.vanished(rank, time.monotonic())
            return
        _pid, [pidfd] = started
        self._resources.callback(os.close, pidfd)
        self._pidfds[rank] = pidfd
        self._watch(pidfd, partial(self._on_death, rank))
        self._watch(self._keepers[rank], partial(self._on_status, rank))
        self._watch(self._events[rank], partial(self._on_events, rank))

    def _signal(self, rank: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfds[rank], number)
            # A stopped process acts on no signal but KILL.
            signal.pidfd_send_signal(self._pidfds[rank], signal.SIGCONT)

    def _on_interrupt(self) -> None:
        self.policy.interrupt(self._interrupts.receive())
        self._reports.flush()

    def _on_guardian_end(self, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        self._guardian_ended = True
        for rank in self._pidfds:  # Ranks are left only if the guardian itself was killed.
            self._signal(rank, signal.SIGKILL)

    def _on_death(self, rank: int) -> None:
        self._selector.unregister(self._pidfds[rank])
        self.policy.vanished(rank, time.monotonic())

    def _on_status(self, rank: int) -> None:
        self._selector.unregister(self._keepers[rank])
        self._read_events(rank)
        message = channel.receive(self._keepers[rank])
        self.policy.ended(rank, message[0] if message else None)

    def _on_events(self, rank: int) -> None:
        self._read_events(rank)
        if self._events[rank].at_end:
            self._selector.unregister(self._events[rank])

    def _read_events(self, rank: int) -> None:
        for line in self._events[rank].read_lines():
            try:
                event = json.loads(line)
            except ValueError:
                self._reports.notice("ignored an event from {} that is not JSON", [rank])
            else:
                self._apply(rank, event)

    def _apply(self, rank: int, event: object) -> None:
        match event:
            case {"event": "recovered", "lost": list(lost)}:
                self.policy.recovered(rank, [r for r in range(self._spec.processes) if r in lost])
            case {"event": "admitted"}:
                self._admit(rank)
            case {"event": "fault", "index": int(index)}:
                self._faults.fired(index)
            case {"event": "resilient", "on": bool(on)}:
                self.policy.set_resilient(rank, on)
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
