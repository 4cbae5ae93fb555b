"""A piece of one rank's trace, on its way to the process that writes the timeline."""

from __future__ import annotations

import base64
import json
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from paradev.diagnostics import records
from paradev.diagnostics.rings import Rings
from paradev.transport.peers import ProcessInfo


class Source(NamedTuple):
    member: int
    host: str
    machine: str
    """Processes of one machine share a monotonic clock."""
    pid: int
    now: int
    wall_time: int
    """The time of day at `now`, as a first guess at how the machines' clocks relate."""


class Mark(NamedTuple):
    """A failure or a recovery."""

    category: str
    title: str
    text: str
    start: int
    end: int = 0


class Shipment(NamedTuple):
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


def source_of(peer: ProcessInfo) -> Source:
    """Of a process on this machine."""
    return Source(
        peer.member, peer.host, peer.machine, peer.pid, time.monotonic_ns(), time.time_ns()
    )


def remains(source: Source, rings: Rings, index: int) -> Shipment:
    """What a process that has ended left from `index` on, and then the ops that it was inside."""
    first, data = rings.trace_from(index)
    recent = records.unpack(rings.recent()) if rings.is_tracing else []
    data += b"".join(records.LAYOUT.pack(*r) for r in reversed(recent) if r.start and not r.end)
    return Shipment(
        source._replace(now=time.monotonic_ns(), wall_time=time.time_ns()),
        first,
        data,
        is_last=True,
    )
