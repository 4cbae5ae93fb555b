"""A trace file as columns of numbers. Times are in microseconds."""

from __future__ import annotations

import functools
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paradev.diagnostics.trace_file import Event, TraceError, TraceReader

Table = NDArray[np.float64]
"""A row for each event, with these columns."""
START, END, LABEL, NUMBER = range(4)
NO_NUMBER = -1

_MARKS = ("failure", "recovery", "restart", "gap")
_LANES = dict.fromkeys(("collective", "pair", "op", "item"), "op")
_LANES |= {category: category for category in ("step", "upkeep", "waiting", "transfer")}


class Label(NamedTuple):
    category: str
    name: str
    data: str
    nbytes: int
    is_incomplete: bool


class RankMark(NamedTuple):
    """A failure or a recovery, as one rank marked it."""

    time: float
    rank: int
    category: str
    title: str
    text: str
    duration: float


@dataclass
class Trace:
    hosts: dict[int, list[str]] = field(default_factory=dict)
    """Where each rank ran, in one launch after another."""
    threads: dict[tuple[int, int], str] = field(default_factory=dict)
    labels: list[Label] = field(default_factory=list)
    lanes: dict[tuple[int, int, str], Table] = field(default_factory=dict)
    """By rank, thread and lane, in order of start. A wait or a transfer has the label of its op,
    and the number of a wait is the rank that it was for."""
    marks: list[RankMark] = field(default_factory=list)
    naps: dict[int, list[tuple[float, float]]] = field(default_factory=dict)
    """When each spare slept."""
    is_cut_short: bool = False

    @functools.cached_property
    def _by_rank(self) -> dict[int, list[tuple[int, int, str]]]:
        found = defaultdict(list)
        for key in self.lanes:
            found[key[0]].append(key)
        return found

    def table(self, lane: str | None = None, rank: int | None = None) -> Table:
        keys = self.lanes if rank is None else self._by_rank[rank]
        found = [self.lanes[key] for key in keys if lane in (None, key[2])]
        return np.concatenate([np.empty((0, 4)), *found])


def load(path: Path) -> Trace:
    """Reads a whole trace, or raises `TraceError`."""
    reader, loader = TraceReader(path), _Loader()
    for batch in reader.batches():
        try:
            loader.add(batch)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise TraceError(f"{path} is damaged: it has events that are not paradev's") from None
    trace = loader.finish()
    if not trace.lanes:
        why = "is cut off before its first op" if reader.is_cut_short else "holds no op"
        raise TraceError(
            f"{path} {why}. A rank is traced from when it opens a device. An mpi4py program needs "
            "--guard."
        )
    times = [trace.table(), np.array([(mark.time, mark.duration) for mark in trace.marks])]
    times += map(np.array, trace.naps.values())
    if not all((np.abs(found) < 2**63).all() for found in times):
        raise TraceError(f"{path} is damaged: some of its times are out of range")
    trace.is_cut_short = reader.is_cut_short
    return trace


class _Loader:
    def __init__(self) -> None:
        self._trace = Trace()
        self._rows: defaultdict[tuple[int, int, str], array[float]] = defaultdict(
            lambda: array("d")
        )
        self._labels: dict[tuple[object, ...], int] = {}
        self._parent = 0

    def add(self, events: list[Event]) -> None:
        for event in events:
            category, args, rank = event.get("cat", ""), event["args"], int(event["pid"]) - 1
            if lane := _LANES.get(category):
                if lane in ("waiting", "transfer"):  # These follow their op.
                    number = args.get("for", NO_NUMBER)
                else:
                    self._parent, number = self._label(event), _number(category, args)
                start = event["ts"]
                row = start, start + event["dur"], self._parent, number
                self._rows[rank, int(event["tid"]), lane].extend(row)
            elif category in _MARKS:
                words = category, str(event["name"]), str(args["text"])
                mark = RankMark(float(event["ts"]), rank, *words, float(event.get("dur", 0)))
                self._trace.marks.append(mark)
            elif category == "spare":
                start = float(event["ts"])
                self._trace.naps.setdefault(rank, []).append((start, start + float(event["dur"])))
            elif event["name"] == "process_name":
                self._trace.hosts.setdefault(rank, []).append(args["name"].partition(" on ")[2])
            elif event["name"] == "thread_name":
                self._trace.threads[rank, int(event["tid"])] = str(args["name"])

    def finish(self) -> Trace:
        if self._labels:
            for key, rows in self._rows.items():
                table = np.frombuffer(rows).reshape(-1, 4)
                self._trace.lanes[key] = table[np.lexsort((-table[:, END], table[:, START]))]
        self._trace.marks.sort()
        return self._trace

    def _label(self, event: Event) -> int:
        args = event["args"]
        is_incomplete = "failed" in args or "unfinished" in args
        key = event["cat"], event["name"], args.get("data", ""), args.get("bytes", 0), is_incomplete
        if key not in self._labels:
            self._labels[key] = len(self._labels)
            label = Label(key[0], str(key[1]), str(key[2]), math.floor(key[3]), is_incomplete)
            self._trace.labels.append(label)
        return self._labels[key]


def _number(category: str, args: Event) -> float:
    if category == "pair":
        number: float = args["to"] if "to" in args else args["from"]
    else:
        number = args["step"] if category in ("step", "upkeep") else args.get("number", NO_NUMBER)
    return number
