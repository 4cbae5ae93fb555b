"""What a trace says: where each rank's time went, who was waited for, and what cost most."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paradev.diagnostics.report.loading import END, LABEL, NO_NUMBER, NUMBER, START, Table, Trace

# A straggler costs the average peer this share of its time, and this many times the runner-up.
_COSTLY_SHARE, _LEAD = 0.05, 2.0
_MOST_COSTS = 12
_OVERHEADS = ("upkeep", "safe point"), ("upkeep", "redistribution"), ("step", "replay")


class RankTime(NamedTuple):
    rank: int
    lives: list[tuple[float, float]]
    """From its first op to its last, in each attempt, but for a spare's sleep."""
    compute: float
    waiting: float
    transfer: float
    caused: float
    """How long the others waited for it, in all."""

    @property
    def total(self) -> float:
        return self.compute + self.waiting + self.transfer


@dataclass
class Cost:
    name: str
    data: str = ""
    calls: int = 0
    """On the rank that made most."""
    nbytes: float = 0.0
    """The mean over the calls that had data."""
    time: float = 0.0
    """Like `waiting`, the mean over the ranks that made it."""
    waiting: float = 0.0


class Overhead(NamedTuple):
    """What safe points, redistributions or replayed steps came to, over all launches."""

    name: str
    times: int
    """How many were completed. One that several ranks took part in counts once."""
    median: float
    total: float
    """Summed over the ranks."""
    last: int
    """The step of the last that was completed, or -1."""


class Incident(NamedTuple):
    time: float
    category: str
    title: str
    text: str
    duration: float
    ranks: list[int]


def rank_times(trace: Trace) -> list[RankTime]:
    waits, found = trace.table("waiting"), []
    blamed, places = np.unique(waits[:, NUMBER], return_inverse=True)
    caused = dict(zip(blamed.tolist(), np.bincount(places, _lengths(waits)).tolist(), strict=True))
    restarts = defaultdict(list)
    for mark in trace.marks:
        if mark.category == "restart":
            restarts[mark.rank].append(mark.time)
    for rank in sorted({rank for rank, _, _ in trace.lanes}):
        lives = _awake(_lives(trace.table(rank=rank), restarts[rank]), trace.naps.get(rank, []))
        own_waits = trace.table("waiting", rank)
        waiting = _covered(own_waits)
        busy = _covered(np.concatenate([own_waits, trace.table("transfer", rank)]))
        compute = max(sum(end - start for start, end in lives) - busy, 0.0)
        found.append(RankTime(rank, lives, compute, waiting, busy - waiting, caused.get(rank, 0)))
    return found


def straggler(times: list[RankTime]) -> RankTime | None:
    if len(times) < 2:
        return None
    worst, *others = sorted(times, key=lambda found: -found.caused)
    is_costly = worst.caused > _COSTLY_SHARE * sum(other.total for other in others)
    return worst if is_costly and worst.caused > _LEAD * others[0].caused else None


def costs(trace: Trace) -> list[Cost]:
    """Gives the collectives and pairs that took longest, by name."""
    row_names = _row_names({label.name for label in trace.labels})
    found: dict[str, Cost] = {}
    calls: defaultdict[str, Counter[int]] = defaultdict(Counter)
    with_data: Counter[str] = Counter()
    for rank in {rank for rank, _, _ in trace.lanes}:
        ops, waits = trace.table("op", rank), trace.table("waiting", rank)
        # Only this rank's labels, since there may be as many labels as calls.
        labels, places = np.unique(np.append(ops[:, LABEL], waits[:, LABEL]), return_inverse=True)
        of_ops, of_waits, count = places[: len(ops)], places[len(ops) :], len(labels)
        made = np.bincount(of_ops, minlength=count)
        time = np.bincount(of_ops, _lengths(ops), count)
        waiting = np.bincount(of_waits, _lengths(waits), count)
        for index in np.flatnonzero(made):
            label = trace.labels[int(labels[index])]
            name = row_names[label.name]
            if label.category in ("collective", "pair"):
                cost = found.setdefault(name, Cost(name))
                cost.data = cost.data or label.data
                cost.nbytes += label.nbytes * int(made[index])
                with_data[name] += int(made[index]) * bool(label.nbytes)
                cost.time += time[index]
                cost.waiting += waiting[index]
                calls[name][rank] += int(made[index])
    for name, cost in found.items():
        cost.calls, cost.nbytes = max(calls[name].values()), cost.nbytes / (with_data[name] or 1)
        cost.time, cost.waiting = cost.time / len(calls[name]), cost.waiting / len(calls[name])
    return sorted(found.values(), key=lambda cost: -cost.time)[:_MOST_COSTS]


def overheads(trace: Trace) -> list[Overhead]:
    found = []
    is_whole = np.array([not label.is_incomplete for label in trace.labels])
    ranks = {rank for rank, _, _ in trace.lanes}
    for lane, name in _OVERHEADS:
        labels = [index for index, label in enumerate(trace.labels) if label.name == name]
        tables = [trace.table(lane, rank) for rank in ranks]
        tables = [table[np.isin(table[:, LABEL], labels)] for table in tables]
        if not len(every := np.concatenate(tables)):
            continue
        wholes = [table[is_whole[table[:, LABEL].astype(int)]] for table in tables]
        times: Counter[float] = Counter()
        for table in wholes:
            times |= Counter(table[:, NUMBER].tolist())
        _, last = max(np.concatenate(wholes)[:, [END, NUMBER]].tolist(), default=(0, NO_NUMBER))
        lengths = _lengths(every)
        median, total = float(np.median(lengths)), float(lengths.sum())
        found.append(Overhead(name, times.total(), median, total, int(last)))
    return found


def incidents(trace: Trace) -> list[Incident]:
    """Gives the marks in order. What several ranks marked alike is told once."""
    found: list[Incident] = []
    latest: dict[tuple[str, str], tuple[Incident, set[int]]] = {}
    for time, rank, category, title, text, duration in trace.marks:
        same, ranks = latest.get((title, text), (None, set()))
        if same and rank not in ranks:
            same.ranks.append(rank)
            ranks.add(rank)
        else:
            if category == "restart":  # A launch may have other ranks than the last.
                latest.clear()
            elif category == "recovery":  # What fails after it is another incident.
                latest = {k: v for k, v in latest.items() if v[0].category != "failure"}
            found.append(Incident(time + duration, category, title, text, duration, [rank]))
            latest[title, text] = found[-1], {rank}
    return sorted(found)


def _row_names(names: set[str]) -> dict[str, str]:
    """Names that count, like "gradients of batch 7", share a row if they would flood the table."""
    stems = {name: re.sub(r"(?<!\d)\d+$", "*", name) for name in names}
    sizes = Counter(stems.values())
    return {name: stem if sizes[stem] > _MOST_COSTS else name for name, stem in stems.items()}


def _lengths(table: Table) -> Table:
    return table[:, END] - table[:, START]


def _covered(table: Table) -> float:
    """Gives the time inside any of these, since a rank's threads may wait at once."""
    table = table[np.argsort(table[:, START], kind="stable")]
    reached = np.maximum.accumulate(table[:, END])
    starts = np.maximum(table[:, START], np.concatenate([table[:1, START], reached[:-1]]))
    return float((reached - starts).sum())


def _lives(table: Table, restarts: list[float]) -> list[tuple[float, float]]:
    table = table[np.argsort(table[:, END])]
    parts = np.split(table, np.searchsorted(table[:, END], restarts, side="right"))
    return [(float(p[:, START].min()), float(p[:, END].max())) for p in parts if len(p)]


def _awake(
    lives: list[tuple[float, float]], naps: list[tuple[float, float]]
) -> list[tuple[float, float]]:
    found, later = [], sorted(naps, reverse=True)
    for start, end in lives:
        while later and later[-1][0] < end:
            asleep, awake = later.pop()
            found += [(start, asleep)] if start < asleep else []
            start = max(start, awake)
        found += [(start, end)] if start <= end else []
    return found
