"""Records as lines of a trace. docs/diagnosis.md describes the events."""

from __future__ import annotations

import functools
import json
from typing import NamedTuple

from paradev.diagnostics import records
from paradev.diagnostics.records import Category

_CATEGORIES = {
    Category.COLLECTIVE: "collective",
    Category.EXECUTED: "op",
    Category.COMPUTE: "op",
    Category.SEND: "pair",
    Category.RECEIVE: "pair",
    Category.STEP: "step",
}
_NUMBERS = {Category.SEND: "to", Category.RECEIVE: "from", Category.STEP: "step"}

WAITING = '{"ph":"X","cat":"waiting","name":"waiting",'
TRANSFER = '{"ph":"X","cat":"transfer","name":"transfer",'


class Form(NamedTuple):
    """What all repeats of an op have in common, ready to be written."""

    category: Category
    is_joint: bool
    """Whether all ranks of a device have a record of it."""
    failed: bool
    is_opening: bool
    head: str
    args: str
    """Left open for the record's number."""
    compute_args: str
    """Complete, for a compute op alone."""


@functools.lru_cache(4096)
def form_of(raw: bytes) -> Form:
    category, kind, name, data, nbytes, failed = records.work_of(raw)
    head = {"ph": "X", "cat": _CATEGORIES[category], "name": f"{kind} {name}".rstrip()}
    args = {"data": data, "bytes": nbytes, "failed": failed}
    shown = {key: value for key, value in args.items() if value}
    return Form(
        category,
        category in (Category.COLLECTIVE, Category.EXECUTED),
        failed,
        kind == "ParallelDevice",
        _compact(head)[:-1] + ",",
        _compact({**shown, _NUMBERS.get(category, "number"): 0})[:-2],
        _compact({**shown, "number": 0}) if category is Category.COMPUTE else "",
    )


def piece(head: str, place: str, start: int, end: int, args: str = "{}") -> str:
    return f'{head}{place},"ts":{start / 1e3:.3f},"dur":{(end - start) / 1e3:.3f},"args":{args}}}'


def mark(category: str, title: str, text: str, place: str, start: int, end: int | None) -> str:
    phase = {"ph": "i", "s": "t"} if end is None else {"ph": "X", "dur": (end - start) / 1e3}
    event = {**phase, "cat": category, "name": title, "ts": start / 1e3, "args": {"text": text}}
    return f"{_compact(event)[:-1]},{place}}}"


def metadata(kind: str, place: str, **args: object) -> str:
    return f"{_compact({'ph': 'M', 'name': kind, 'args': args})[:-1]},{place}}}"


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
