"""The supervisor's side of a trace: it hears the ranks' shipments, and writes the timeline."""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping

from paradev.diagnostics import recorder
from paradev.diagnostics.timeline import Shipment, Source, Timeline
from paradev.diagnostics.trace_file import TraceWriter, trace_path
from paradev.transport.peers import this_process


class Collector:
    """Owns the trace of a job through all its attempts, on the supervisor's thread."""

    def __init__(self, env: Mapping[str, str], notice: Callable[[str], None]) -> None:
        self._path, is_asked_for = trace_path(env)
        self._notice = notice
        self._timeline: Timeline | None = None
        self._nearby: dict[int, tuple[Source, recorder.Rings | None]] = {}
        self._machine = this_process(0).machine
        if is_asked_for:
            self._open()

    def hear(self, text: str) -> None:
        shipment = Shipment.from_text(text)
        source = shipment.source
        if source.machine == self._machine and source.member not in self._nearby:
            self._nearby[source.member] = source, recorder.attach(source.pid)
        (self._timeline or self._open()).add(shipment)

    def ended(self, rank: int, status: int | None) -> None:
        """Notes a rank's end. `status` is an exit code, minus a signal, or None if unknown."""
        if not self._timeline:
            return
        source, theirs = self._nearby.get(rank, (None, None))
        if source and theirs:
            self._timeline.add(Shipment.of_remains(source, theirs))
        if status is None:
            self._timeline.note_death(rank, "lost")
        elif status < 0:
            self._timeline.note_death(
                rank, f"died of signal {-status} ({signal.strsignal(-status)})"
            )
        elif status:
            self._timeline.note_death(rank, f"exited with code {status}")

    def end_attempt(self) -> None:
        self._nearby.clear()
        if self._timeline:
            self._timeline.end_attempt()

    def resized(self, text: str) -> None:
        """Notes, between two attempts, that the next one is a resize, and to what."""
        if self._timeline:
            self._timeline.note_resize(text)

    def close(self) -> None:
        if self._timeline and not self._writer.problem:
            self._notice(f"the trace is in {self._path}; see it with `paradev report` or Perfetto")

    def _open(self) -> Timeline:
        self._writer = TraceWriter(self._path)
        self._timeline = Timeline(self._writer)
        return self._timeline
