"""Joins the ranks' shipments into one timeline, as they come and in bounded memory.

A rank *waits* in a collective from its own arrival until the last rank's, and the rest is
*transfer*. So a record is held back until every rank's record of the same call has come.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from typing import Any

from paradev.diagnostics import clocks, events, records
from paradev.diagnostics.clocks import Clock
from paradev.diagnostics.events import Form
from paradev.diagnostics.records import Category, Record
from paradev.diagnostics.shipments import Mark, Shipment, Source
from paradev.diagnostics.trace_file import TraceWriter

_HELD_RECORDS, _HELD_SECONDS = 100_000, 10.0
_LEAD_NANOSECONDS = 10**9  # Some rank may have begun before the first that is heard from.
_MARKS = -1  # in place of a thread


class _Meeting:
    """One collective, on all its ranks."""

    def __init__(self, ranks: int) -> None:
        self.missing = ranks
        self.windows: dict[Clock, tuple[int, int]] = {}
        self.latecomers: dict[Clock, int] = {}

    def add(self, clock: Clock, member: int, arrival: int, end: int) -> None:
        self.missing -= 1
        last, first = self.windows.get(clock, (0, end))
        if arrival > last:
            self.latecomers[clock] = member
        self.windows[clock] = max(last, arrival), min(first, end)

    def last_arrival(self) -> tuple[int, int]:
        """Its time on the common scale, and its member."""
        return max((c.convert(w[0]), self.latecomers[c]) for c, w in self.windows.items())


class _Stream:
    """What one process has shipped."""

    def __init__(self, member: int, clock: Clock) -> None:
        self.member, self.clock = member, clock
        self.received = self.latest = 0
        self.has_ended = False
        self.held: deque[tuple[Record, Form, _Meeting | None, float]] = deque()
        self.marks: list[Mark] = []
        self.thread_names = {_MARKS: "failures and recoveries"}
        self.places: dict[int, str] = {}


class Timeline:
    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._clocks: dict[str, Clock] = {}
        self._streams: dict[int, _Stream] = {}
        self._meetings: dict[tuple[int, int, int], _Meeting] = {}
        self._places: dict[tuple[int, str, int], str] = {}
        self._lines: list[str] = []
        self._origin = 0
        self._is_restart = False

    def add(self, shipment: Shipment) -> None:
        stream = self._stream_of(shipment.source)
        found = list(records.LAYOUT.iter_unpack(shipment.data))
        # Several may tell of a death, each when it noticed, and only the first was prompt.
        moments = [max(r[:3]) for r in found] if stream.has_ended else [shipment.source.now]
        stream.latest = max([stream.latest, *moments])
        stream.thread_names.update(shipment.threads)
        stream.marks += shipment.marks
        stream.has_ended |= shipment.is_last
        if (lost := shipment.first - stream.received) > 0:
            text = f"{lost} ops came faster than they could be written, and are left out"
            stream.marks.append(Mark("gap", "gap", text, found[0][0] if found else stream.latest))
        stream.received = max(stream.received, shipment.first + len(found))
        self._hold(stream, found[max(-lost, 0) :])
        self._write(is_final=all(stream.has_ended for stream in self._streams.values()))

    def note_death(self, member: int, title: str) -> None:
        """At the last moment that is known of it."""
        if stream := self._streams.get(member):
            stream.marks.append(Mark("failure", title, "", stream.latest))
            stream.has_ended = True

    def give_up_on(self, member: int) -> None:
        if stream := self._streams.get(member):
            stream.has_ended = True

    def end_attempt(self) -> None:
        """Writes all that is held. What comes later is from new processes."""
        self._write(is_final=True)
        self._is_restart |= bool(self._streams)
        self._streams.clear()
        self._meetings.clear()

    def _stream_of(self, source: Source) -> _Stream:
        if source.member in self._streams:
            return self._streams[source.member]
        if not self._clocks:
            self._origin = source.wall_time - _LEAD_NANOSECONDS
        if source.machine not in self._clocks:
            offset = source.wall_time - self._origin - source.now
            self._clocks[source.machine] = Clock(offset, is_aligned=not self._clocks)
        stream = self._streams[source.member] = _Stream(source.member, self._clocks[source.machine])
        # Perfetto takes pid 0 for the kernel's idle task.
        place, name = f'"pid":{source.member + 1}', f"rank {source.member} on {source.host}"
        self._lines.append(events.metadata("process_name", place, name=name))
        if self._is_restart:
            stream.marks.append(Mark("restart", "restarted", "", source.now))
        return stream

    def _hold(self, stream: _Stream, found: list[tuple[Any, ...]]) -> None:
        due, offset = time.monotonic() + _HELD_SECONDS, stream.clock.offset
        is_settled = stream.clock is next(iter(self._clocks.values()))
        for fields in found:
            start, _, end, _, _, _, _, thread, work = fields
            form, meeting = events.form_of(work), None
            # Most records are compute ops, which on the reference clock have nothing to wait for.
            if is_settled and form.compute_args and end:
                place = stream.places.get(thread) or self._place(stream, thread)
                times = max(start + offset, 0), max(end + offset, 0)
                self._lines.append(events.piece(form.head, place, *times, form.compute_args))
                continue
            record = Record._make(fields)
            if form.is_joint and not form.failed and record.end:
                meeting = self._meet(stream, record, form)
            stream.held.append((record, form, meeting, due))
        if (excess := len(self._meetings) - _HELD_RECORDS) > 0:
            for key in list(itertools.islice(self._meetings, excess)):
                del self._meetings[key]

    def _meet(self, stream: _Stream, record: Record, form: Form) -> _Meeting:
        key = record.device, record.number, record.turn
        if not (meeting := self._meetings.get(key)):
            meeting = self._meetings[key] = _Meeting(record.ranks)
        meeting.add(stream.clock, stream.member, record.arrival or record.start, record.end)
        if meeting.missing <= 0:
            del self._meetings[key]
            # An op's exchange of statuses can be skipped, so only a collective proves anything.
            if len(meeting.windows) > 1 and form.category is Category.COLLECTIVE:
                clocks.align(meeting.windows, next(iter(self._clocks.values())))
        return meeting

    def _write(self, is_final: bool) -> None:
        now, room = time.monotonic(), _HELD_RECORDS // max(len(self._streams), 1)
        for stream in self._streams.values():
            held, is_aligned = stream.held, stream.clock.is_aligned
            while held:
                record, form, meeting, due = held[0]
                is_ready = is_aligned and not (meeting and meeting.missing > 0)
                if not (is_ready or is_final or now > due or len(held) > room):
                    break
                held.popleft()
                self._write_record(stream, record, form, meeting)
            # Writing a time fixes all earlier ones, so marks must not be the first to go unaligned.
            if is_aligned or is_final or stream.places:
                self._write_marks(stream)
        self._writer.append(self._lines)
        self._lines = []

    def _write_record(
        self, stream: _Stream, record: Record, form: Form, meeting: _Meeting | None
    ) -> None:
        convert, write, category = stream.clock.convert, self._lines.append, form.category
        place = stream.places.get(record.thread) or self._place(stream, record.thread)
        start, end = convert(record.start), convert(record.end or stream.latest)
        args = f"{form.args}{record.number}" + ("}" if record.end else ',"unfinished":true}')
        write(events.piece(form.head, place, start, end, args))
        if category is Category.COMPUTE or category is Category.STEP:
            return
        arrival = convert(record.arrival) if record.arrival else start
        if category is Category.SEND:
            arrival, together, late = start, start, None
        elif category is Category.RECEIVE:
            together = arrival if record.arrival else end
            arrival, late = start, record.number if record.arrival else None
        elif meeting and meeting.missing <= 0:
            together, late = meeting.last_arrival()
            together = min(max(together, arrival), end)
        elif meeting or (category is Category.EXECUTED and not record.arrival):
            return  # Some rank's record never came, or the kernel never ended.
        else:
            together, late = end, None
        if together > arrival:
            # Being slow to start up does not make a rank a straggler.
            blame = "{}" if late is None or form.is_opening else f'{{"for":{late}}}'
            write(events.piece(events.WAITING, place, arrival, together, blame))
        if end > together:
            write(events.piece(events.TRANSFER, place, together, end))

    def _write_marks(self, stream: _Stream) -> None:
        for category, title, text, start, end in stream.marks:
            place = stream.places.get(_MARKS) or self._place(stream, _MARKS)
            times = stream.clock.convert(start), stream.clock.convert(end) if end else None
            self._lines.append(events.mark(category, title, text, place, *times))
        stream.marks = []

    def _place(self, stream: _Stream, thread: int) -> str:
        """A thread keeps its track through restarts."""
        name = stream.thread_names.get(thread, "thread")
        namesakes = sum(stream.thread_names.get(other, "thread") == name for other in stream.places)
        key = stream.member, name, namesakes
        if key not in self._places:
            tid = 1_000_000 + len(self._places)
            self._places[key] = f'"pid":{stream.member + 1},"tid":{tid}'
            self._lines.append(events.metadata("thread_name", self._places[key], name=name))
        stream.places[thread] = self._places[key]
        return self._places[key]
