"""Joins the ranks' shipments into one timeline, as they come and in bounded memory.

A rank *waits* in a collective from its own arrival until the last rank's, and the rest is
*transfer*. So a record is held back until every rank's record of the same call has come.

The clocks of several machines are put on one scale. Times of day give a first guess. Collectives
then correct it, with no traffic of their own: no rank can leave one before every rank has arrived.
So the error is at most the duration of the quickest collective, and drift is corrected as it shows.
"""

from __future__ import annotations

import base64
import bisect
import itertools
import json
import time
import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from paradev.diagnostics import trace_file
from paradev.diagnostics.recorder import ANY_MEMBER, LAYOUT, Category, Record, Rings
from paradev.diagnostics.trace_file import Form, TraceWriter
from paradev.process.ids import Member

_HELD_RECORDS, _HELD_SECONDS = 100_000, 10.0
_LEAD_NANOSECONDS = 10**9  # Some rank may have begun before the first that is heard from.
_REMEMBERED_CHANGES = 1024
_MARKS = -1  # in place of a thread

_Fields = tuple[int, int, int, int, int, int, int, int, bytes]  # a `Record`, but quicker to make


class Source(NamedTuple):
    """Which process a shipment is from, and when it was packed."""

    member: Member
    host: str
    machine: str
    """Processes of one machine share a monotonic clock."""
    pid: int
    now: int
    wall_time: int
    """The time of day at `now`, as a first guess at how the machines' clocks relate."""

    @staticmethod
    def at_present(member: Member, host: str, machine: str, pid: int) -> Source:
        return Source(member, host, machine, pid, time.monotonic_ns(), time.time_ns())


class Mark(NamedTuple):
    """A failure or a recovery."""

    category: str
    title: str
    text: str
    start: int
    end: int = 0


class Shipment(NamedTuple):
    """A piece of one rank's trace, on its way to the process that writes the timeline."""

    source: Source
    first: int
    """The index of the first record among all of this process's. Shipments may overlap."""
    data: bytes
    threads: Sequence[tuple[int, str]] = ()
    marks: Sequence[Mark] = ()
    is_last: bool = False

    def as_text(self) -> str:
        head = json.dumps([self.source, self.first, self.threads, self.marks, self.is_last])
        return base64.b64encode(zlib.compress(head.encode() + b"\n" + self.data, 1)).decode()

    @staticmethod
    def from_text(text: str) -> Shipment:
        head, _, data = zlib.decompress(base64.b64decode(text)).partition(b"\n")
        source, first, threads, marks, is_last = json.loads(head)
        return Shipment(Source(*source), first, data, threads, [Mark(*m) for m in marks], is_last)

    @staticmethod
    def of_remains(source: Source, rings: Rings) -> Shipment:
        """Packs what a process that has ended left unshipped, then the ops that it was inside."""
        first, data = rings.trace_from(rings.shipped)
        recent = rings.recent() if rings.is_tracing else []
        data += b"".join(LAYOUT.pack(*r) for r in reversed(recent) if r.start and not r.end)
        return Shipment(Source.at_present(*source[:4]), first, data, is_last=True)


class _MachineClock:
    """Converts one machine's times to the common scale.

    A change never moves a time that has been converted, and never reorders two times.
    """

    def __init__(self, offset: int, is_aligned: bool) -> None:
        self.offset, self.is_aligned = offset, is_aligned
        self._latest = 0
        self._starts, self._pieces = [0], [(offset, 0)]

    def convert(self, time: int) -> int:
        if time > self._latest:
            self._latest = time
        if time > self._starts[-1]:
            offset, floor = self._pieces[-1]
        else:
            offset, floor = self._pieces[max(bisect.bisect_left(self._starts, time) - 1, 0)]
        time += offset
        return time if time > floor else floor

    def change(self, offset: int) -> None:
        self.offset = offset
        if self._starts[-1] == self._latest:
            self._pieces[-1] = offset, self._pieces[-1][1]
        else:
            self._pieces.append((offset, self.convert(self._latest)))
            self._starts.append(self._latest)
            del self._starts[:-_REMEMBERED_CHANGES], self._pieces[:-_REMEMBERED_CHANGES]


class _Meeting:
    """One collective, on all its ranks."""

    def __init__(self, ranks: int) -> None:
        self.missing = ranks
        self.windows: dict[_MachineClock, tuple[int, int]] = {}
        """Each machine's last arrival and first departure."""
        self.latecomers: dict[_MachineClock, int] = {}

    def add(self, clock: _MachineClock, member: Member, arrival: int, end: int) -> None:
        self.missing -= 1
        last, first = self.windows.get(clock, (0, end))
        if arrival > last:
            self.latecomers[clock] = member
        self.windows[clock] = max(last, arrival), min(first, end)

    def last_arrival(self) -> tuple[int, int]:
        """Gives the time of the last arrival on the common scale, and whose it was."""
        return max((c.convert(w[0]), self.latecomers[c]) for c, w in self.windows.items())

    def align(self, reference: _MachineClock) -> None:
        """Corrects the clocks that have some rank leave before another has arrived."""
        windows = self.windows
        anchor = reference if reference in windows else max(windows, key=lambda c: c.is_aligned)
        arrival, departure = (time + anchor.offset for time in windows[anchor])
        for clock, (own_arrival, own_departure) in windows.items():
            if clock is not anchor:
                offset = min(max(clock.offset, arrival - own_departure), departure - own_arrival)
                if offset != clock.offset:
                    clock.change(offset)
                clock.is_aligned |= anchor.is_aligned


class _Stream:
    """What one process has shipped."""

    def __init__(self, member: Member, clock: _MachineClock) -> None:
        self.member, self.clock = member, clock
        self.received = self.latest = 0
        self.has_ended = False
        self.held: deque[tuple[Record, Form, _Meeting | None, float]] = deque()
        self.marks: list[Mark] = []
        self.thread_names = {_MARKS: "failures and recoveries"}
        self.places: dict[int, str] = {}
        self.send_ends: dict[int, int] = {}
        """When each thread's last send ended."""


class Timeline:
    """Turns shipments into the lines of a trace.

    It has no lock: the supervisor uses it on its one thread, and a rank under its hub's lock.
    """

    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._clocks: dict[str, _MachineClock] = {}
        self._streams: dict[int, _Stream] = {}
        self._meetings: dict[tuple[int, int, int], _Meeting] = {}
        self._places: dict[tuple[int, str, int], str] = {}
        self._lines: list[str] = []
        self._origin = 0
        self._launches = 1
        self._relaunch: tuple[str, str] | None = None
        """The title and text of the mark with which each rank of this attempt begins."""

    def add(self, shipment: Shipment) -> None:
        stream = self._stream_of(shipment.source)
        found = list(LAYOUT.iter_unpack(shipment.data))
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

    def note_death(self, member: Member, title: str) -> None:
        """Marks a death at the last moment that is known of the process."""
        if stream := self._streams.get(member):
            stream.marks.append(Mark("failure", title, "", stream.latest))
            stream.has_ended = True

    def give_up_on(self, member: Member) -> None:
        if stream := self._streams.get(member):
            stream.has_ended = True

    def end_attempt(self) -> None:
        """Writes all that is held. What comes later is from new processes."""
        self._write(is_final=True)
        if self._streams:
            self._launches += 1
            self._relaunch = "restarted", f"launch {self._launches}"
        self._streams.clear()
        self._meetings.clear()

    def note_resize(self, text: str) -> None:
        """Says, between two attempts, that the next is no restart."""
        self._relaunch = "resized", f"launch {self._launches}, with {text}"

    def _stream_of(self, source: Source) -> _Stream:
        if source.member in self._streams:
            return self._streams[source.member]
        if not self._clocks:
            self._origin = source.wall_time - _LEAD_NANOSECONDS
        if source.machine not in self._clocks:
            offset = source.wall_time - self._origin - source.now
            self._clocks[source.machine] = _MachineClock(offset, is_aligned=not self._clocks)
        stream = self._streams[source.member] = _Stream(source.member, self._clocks[source.machine])
        # Perfetto takes pid 0 for the kernel's idle task.
        place, name = f'"pid":{source.member + 1}', f"rank {source.member} on {source.host}"
        self._lines.append(trace_file.metadata("process_name", place, name=name))
        if self._relaunch:
            stream.marks.append(Mark("restart", *self._relaunch, source.now))
        return stream

    def _hold(self, stream: _Stream, found: list[_Fields]) -> None:
        due, offset = time.monotonic() + _HELD_SECONDS, stream.clock.offset
        is_settled = stream.clock is next(iter(self._clocks.values()))
        for fields in found:
            start, _, end, _, _, _, _, thread, work = fields
            form, meeting = trace_file.form_of(work), None
            # Most records are compute ops, which on the reference clock have nothing to wait for.
            if is_settled and form.compute_args and end:
                place = stream.places.get(thread) or self._place(stream, thread)
                times = max(start + offset, 0), max(end + offset, 0)
                self._lines.append(trace_file.piece(form.head, place, *times, form.compute_args))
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
                meeting.align(next(iter(self._clocks.values())))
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
        if category is Category.SEND:
            stream.send_ends[record.thread] = end
        elif category is Category.RECEIVE:  # A `send_recv` does both at once, but a track cannot.
            start = min(max(start, stream.send_ends.get(record.thread, 0)), end)
        number = -1 if record.number == ANY_MEMBER else record.number
        args = f"{form.args}{number}" + ("}" if record.end else ',"unfinished":true}')
        write(trace_file.piece(form.head, place, start, end, args))
        if not form.is_joint and category not in (Category.SEND, Category.RECEIVE):
            return
        arrival = convert(record.arrival) if record.arrival else start
        if category is Category.SEND and not record.arrival:  # Only MPI's sends ever wait.
            arrival, together, late = start, start, None
        elif not form.is_joint:
            together = max(arrival, start) if record.arrival else end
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
            write(trace_file.piece(trace_file.WAITING, place, arrival, together, blame))
        if end > together:
            write(trace_file.piece(trace_file.TRANSFER, place, together, end))

    def _write_marks(self, stream: _Stream) -> None:
        for category, title, text, start, end in stream.marks:
            place = stream.places.get(_MARKS) or self._place(stream, _MARKS)
            times = stream.clock.convert(start), stream.clock.convert(end) if end else None
            self._lines.append(trace_file.mark(category, title, text, place, *times))
        stream.marks = []

    def _place(self, stream: _Stream, thread: int) -> str:
        """Gives a thread its track, which it keeps through restarts."""
        name = stream.thread_names.get(thread, "thread")
        namesakes = sum(stream.thread_names.get(other, "thread") == name for other in stream.places)
        key = stream.member, name, namesakes
        if key not in self._places:
            tid = 1_000_000 + len(self._places)
            self._places[key] = f'"pid":{stream.member + 1},"tid":{tid}'
            self._lines.append(trace_file.metadata("thread_name", self._places[key], name=name))
        stream.places[thread] = self._places[key]
        return self._places[key]
