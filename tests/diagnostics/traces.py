"""Reads traces as the format's rules say, and makes them from invented records."""

import json
import struct
from collections import defaultdict

from paradev.diagnostics.recorder import LAYOUT, Category
from paradev.diagnostics.timeline import Shipment, Source


def read(path):
    """The events, with `rank` and with `start` and `end` in ns, once the file has proved valid."""
    trace = json.loads(path.read_text())
    assert trace["otherData"] == {"paradev_trace": 1}
    events, threads = [], defaultdict(list)
    for event in trace["traceEvents"]:
        assert event["ph"] in ("X", "i", "M")
        assert event["pid"] > 0
        if event["ph"] != "M":
            start, length = round(event["ts"] * 1e3), round(event.get("dur", 0) * 1e3)
            assert min(start, length) >= 0
            events.append(
                {**event, "rank": event["pid"] - 1, "start": start, "end": start + length}
            )
            threads[event["tid"]].append(events[-1])
    for thread in threads.values():  # Perfetto drops a slice that overlaps another in part.
        ends = []
        for event in sorted(thread, key=lambda event: (event["start"], -event["end"])):
            ends = [end for end in ends if end > event["start"]]
            assert not ends or event["end"] <= ends[-1], event
            ends.append(event["end"])
    return events


def pick(events, **fields):
    return [e for e in events if all(e.get(key) == value for key, value in fields.items())]


def collective(number, start, end, ranks, name="grads"):
    work = struct.pack(
        "=IQ5qBBB13s32s64s",
        *(1, 400, 100, 0, 0, 0, 0, Category.COLLECTIVE, False, 1),
        *(b"float32", b"all_reduce", name.encode()),
    )
    return LAYOUT.pack(start, 0, end, number, 7, ranks, 0, 1, work)


def between_calls(kind, step, start, end):
    """A step, a replay, a safe point or a redistribution. An `end` of 0 leaves it unfinished."""
    category = Category.STEP if kind in ("step", "replay") else Category.UPKEEP
    work = struct.pack("=IQ5qBBB13s32s64s", *[0] * 7, category, False, 0, b"", kind.encode(), b"")
    return LAYOUT.pack(start, 0, end, step, 0, 0, 0, 1, work)


def shipment(member, first, records, *, machine="a", now=10**9, **more):
    source = Source(member, machine, machine, 100 + member, now, 1_700_000_000 * 10**9)
    return Shipment(source, first, b"".join(records), [(1, "MainThread")], **more)
