"""Puts the findings and the events into the page. All words reach it as JSON, and stay text."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import zlib
from collections import Counter
from importlib import resources
from string import Template

import numpy as np

from paradev.diagnostics.report import findings
from paradev.diagnostics.report.loading import END, LABEL, NUMBER, START, Table, Trace
from paradev.status import name_ranks

_DEEPEST_OPS, _MOST_INCIDENTS = 3, 200


def render(trace: Trace, title: str) -> str:
    tracks, columns = _pack(trace)
    times, incidents = findings.rank_times(trace), findings.incidents(trace)
    straggler, steps = findings.straggler(times), trace.table("step")
    ends = [time for found in times for life in found.lives for time in life]
    ends += [incident.time for incident in incidents]
    summary = {
        "title": title,
        "isCutShort": trace.is_cut_short,
        "start": min(ends),
        "end": max(ends),
        "events": len(trace.table()),
        "steps": len(np.unique(steps[:, NUMBER])),
        "stepTime": float(np.median(steps[:, END] - steps[:, START])) if len(steps) else 0,
        "ranks": [{**found._asdict(), "hosts": _hosts(trace, found.rank)} for found in times],
        "straggler": straggler.rank if straggler else None,
        "costs": [dataclasses.asdict(cost) for cost in findings.costs(trace)],
        "overheads": [found._asdict() for found in findings.overheads(trace)],
        "relaunches": Counter(found.title for found in incidents if found.category == "restart"),
        "incidents": [
            {**incident._asdict(), "who": name_ranks(incident.ranks)}
            for incident in incidents[:_MOST_INCIDENTS]
        ],
        "moreIncidents": len(incidents[_MOST_INCIDENTS:]),
        "labels": trace.labels,
        "tracks": tracks,
    }
    script = "\n".join(map(_asset, ["words.js", "timeline.js", "page.js"]))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        summary=json.dumps(summary).replace("<", "\\u003c"),
        columns=base64.b64encode(zlib.compress(columns, 1)).decode(),
    )


def _hosts(trace: Trace, rank: int) -> list[str]:
    return list(dict.fromkeys(trace.hosts.get(rank, [""])))


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _pack(trace: Trace) -> tuple[list[dict[str, object]], bytes]:
    """Gives each thread's lanes, and their columns one after another, as timeline.js reads them."""
    lanes: dict[tuple[int, int], list[object]] = {}
    columns = []

    def order(key: tuple[int, int, str]) -> tuple[int, bool, int]:
        return key[0], trace.threads.get(key[:2]) != "MainThread", key[1]

    for rank, thread, lane in sorted(trace.lanes, key=order):
        of_thread = lanes.setdefault((rank, thread), [])
        for table in _layers(trace.lanes[rank, thread, lane], _DEEPEST_OPS if lane == "op" else 1):
            of_thread.append({"kind": lane, "count": len(table)})
            kinds = {START: "<f8", END: "<f8", NUMBER: "<f8", LABEL: "<u4"}
            columns += [table[:, column].astype(kind).tobytes() for column, kind in kinds.items()]
            columns.append(bytes(len(table) % 2 * 4))
    return [
        {"rank": key[0], "thread": trace.threads.get(key, "thread"), "lanes": of_thread}
        for key, of_thread in lanes.items()
    ], b"".join(columns)


def _layers(table: Table, most: int) -> list[Table]:
    """Gives the outermost events, then those inside them, and so on."""
    layers: list[Table] = []
    while len(table) and len(layers) < most:
        reached = np.concatenate([[-np.inf], np.maximum.accumulate(table[:-1, END])])
        is_inside = table[:, END] <= reached
        layers.append(table[~is_inside])
        table = table[is_inside]
    return layers
