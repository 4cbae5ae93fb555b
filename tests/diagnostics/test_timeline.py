import random

import pytest
from diagnostics.traces import collective, pick, read, shipment

from paradev.diagnostics import recorder, timeline
from paradev.diagnostics.recorder import LAYOUT, Category, unpack
from paradev.diagnostics.timeline import Shipment, Timeline
from paradev.diagnostics.trace_file import TraceWriter
from paradev.native import _native

SECOND = 10**9


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.json"


def test_a_rank_waits_until_the_last_arrives_and_the_rest_is_transfer(path):
    line = Timeline(TraceWriter(path))
    for member, arrival in (0, 100), (2, 700), (1, 400):
        sent = shipment(member, 0, [collective(1, SECOND + arrival, SECOND + 750, ranks=3)])
        line.add(Shipment.from_text(sent.as_text()))
    events = read(path)
    waits = {e["rank"]: (e["end"] - e["start"], e["args"]) for e in pick(events, cat="waiting")}
    assert waits == {0: (600, {"for": 2}), 1: (300, {"for": 2})}
    assert [e["end"] - e["start"] for e in pick(events, cat="transfer")] == [50] * 3


@pytest.mark.parametrize("seed", range(5))
def test_clocks_that_are_hours_apart_and_drift_are_aligned(path, seed):
    rng, line, latency = random.Random(seed), Timeline(TraceWriter(path)), 50_000
    skew, drift = rng.randrange(1, 10**4) * SECOND, rng.uniform(-1e-4, 1e-4)
    clocks = [lambda t: t, lambda t: skew + int(t * (1 + drift))]
    for member in 0, 1:  # The time of day is wrong by the whole skew.
        line.add(shipment(member, 0, [], machine=f"m{member}"))
    for batch in range(30):
        times = [(10 + batch) * SECOND + n * 10**7 for n in range(10)]
        for member, clock in enumerate(clocks):
            calls = [
                collective(t, clock(t - rng.randrange(10**6)), clock(t + latency), 2) for t in times
            ]
            calls[0] = collective(times[0], clock(times[0]), clock(times[0] + latency), 2)
            line.add(shipment(member, batch * 10, calls, machine=f"m{member}"))
    line.end_attempt()
    ends = [[e["end"] for e in pick(read(path), cat="collective", rank=rank)] for rank in (0, 1)]
    assert len(ends[0]) == 300
    assert max(abs(a - b) for a, b in zip(*ends, strict=True)) < 2 * latency


def test_overlapping_shipments_count_once_and_a_gap_is_marked(path):
    line = Timeline(TraceWriter(path))
    calls = [collective(n, SECOND + n * 10, SECOND + n * 10 + 5, ranks=1) for n in range(10)]
    for first, end in (0, 3), (1, 5), (0, 2), (8, 10):
        line.add(shipment(0, first, calls[first:end]))
    events = read(path)
    assert [e["args"]["number"] for e in pick(events, cat="collective")] == [0, 1, 2, 3, 4, 8, 9]
    assert pick(events, cat="gap")[0]["args"]["text"].startswith("3 ops")


def test_records_whose_peers_never_come_are_not_held_without_bound(path, monkeypatch):
    monkeypatch.setattr(timeline, "_HELD_RECORDS", 50)
    line = Timeline(TraceWriter(path))
    for n in range(200):
        line.add(shipment(0, n, [collective(n, SECOND + n * 10, SECOND + n * 10 + 5, ranks=2)]))
    assert len(read(path)) >= 150
    assert len(line._meetings) == 50


def test_a_full_ring_gives_its_newest_records_and_says_where_they_start():
    own, count = recorder.own(), recorder.TRACE_RECORDS + 1000
    before, was_on = own.traced, bool(own.is_tracing)
    _native.set_tracing(True)
    for number in range(count):
        _native.Span(Category.COMPUTE, "op", None, number, None).end(False)
    _native.set_tracing(was_on)
    own.shipped = own.traced
    first, data = own.trace_from(before)
    assert len(data) == (recorder.TRACE_RECORDS - 1) * LAYOUT.size
    assert [record.number for record in unpack(data)] == list(range(first - before, count))


def test_a_full_disk_costs_the_trace_and_not_the_job(path, caplog):
    path.symlink_to("/dev/full")
    Timeline(TraceWriter(path)).add(shipment(0, 0, [collective(1, SECOND, SECOND + 5, ranks=1)]))
    assert caplog.text.count("No space left") == 1


def test_a_death_that_is_heard_of_first_does_not_pin_a_clock_before_it_is_aligned(path):
    line, skew = Timeline(TraceWriter(path)), 3600 * SECOND
    line.add(shipment(0, 0, []))
    line.add(shipment(1, 0, [], machine="b"))
    line.add(shipment(1, 0, [], machine="b", now=skew + 3 * SECOND))
    line.note_death(1, "died")
    line.add(shipment(0, 0, [collective(1, 2 * SECOND, 2 * SECOND + 50, 2)]))
    start = skew + 2 * SECOND
    line.add(shipment(1, 0, [collective(1, start, start + 50, 2)], machine="b"))
    events = read(path)
    first, second = pick(events, cat="collective")
    assert abs(first["end"] - second["end"]) <= 50
    assert abs(pick(events, name="died")[0]["start"] - first["start"] - SECOND) <= 50
