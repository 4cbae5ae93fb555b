"""A timeline on disk, in the JSON trace event format that Perfetto reads.

The file has one event on each line, and is whole after every write, so that it can be opened while
the job runs, or after its writer was killed. docs/reference/formats.md describes the events.
"""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paradev.diagnostics.recorder import Category, work_of

VERSION = 1
VARIABLE = "PARADEV_TRACE"

_HEAD = '{"otherData":{"paradev_trace":%d},"displayTimeUnit":"ms","traceEvents":[\n'
_FOOT = b"\n]}\n"
_BATCH_BYTES = 1 << 18
_LONGEST_HEAD = 4096
_LONGEST_LINE = 1 << 20

_CATEGORIES = {
    Category.COLLECTIVE: "collective",
    Category.EXECUTED: "op",
    Category.COMPUTE: "op",
    Category.SEND: "pair",
    Category.RECEIVE: "pair",
    Category.STEP: "step",
    Category.UPKEEP: "upkeep",
    Category.ITEM: "item",
}
_NUMBERS = {
    Category.SEND: "to",
    Category.RECEIVE: "from",
    Category.STEP: "step",
    Category.UPKEEP: "step",
}

WAITING = '{"ph":"X","cat":"waiting","name":"waiting",'
TRANSFER = '{"ph":"X","cat":"transfer","name":"transfer",'

Event = dict[str, Any]
"""One line of a trace, as JSON gives it and before anything is checked."""


class TraceError(Exception):
    """The file is no trace that this version can read."""


def trace_path(env: Mapping[str, str]) -> tuple[Path, bool]:
    """Says where a trace goes, and whether the environment asks for one of the whole job."""
    path = os.path.expanduser(env.get(VARIABLE) or "paradev-trace.json")
    return Path(path).absolute(), bool(env.get(VARIABLE))


def looks_like_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"traceEvents"' in file.read(_LONGEST_HEAD)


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
    category, kind, name, data, nbytes, failed = work_of(raw)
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


class TraceWriter:
    """Appends lines to a new trace. After a failure it warns once, and writes no more."""

    def __init__(self, path: Path) -> None:
        self.path, self.problem = path, ""
        self._length, self._separator = 0, ""
        self._write(_HEAD % VERSION)

    def append(self, events: list[str]) -> None:
        if events:
            self._write(self._separator + ",\n".join(events))
            self._separator = ",\n"

    def _write(self, text: str) -> None:
        if self.problem:
            return
        try:
            with self.path.open("r+b" if self._length else "wb") as file:
                file.seek(self._length)
                self._length += file.write(text.encode() + _FOOT) - len(_FOOT)
        except OSError as error:  # Losing its trace is no reason to lose a job.
            self.problem = f"cannot write the trace to {self.path}: {error.strerror}"
            logging.getLogger("paradev").warning("paradev: %s", self.problem)


class TraceReader:
    """Reads a trace in batches of bounded size, even one that was cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_cut_short = False
        """Known once the events have been read."""

    def batches(self) -> Iterator[list[Event]]:
        try:
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                self._check_head(file.readline(_LONGEST_HEAD))
                self.is_cut_short = True
                while text := file.read(_BATCH_BYTES):
                    rest = file.readline(_LONGEST_LINE)
                    if len(rest) == _LONGEST_LINE:
                        raise TraceError(f"{self._path} is damaged: it has a line of over 1 MiB")
                    yield self._parse(text + rest)
        except OSError as error:
            raise TraceError(f"cannot read {self._path}: {error.strerror}") from None

    def _check_head(self, line: str) -> None:
        try:
            version = json.loads(line + "]}")["otherData"]["paradev_trace"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise TraceError(
                f"{self._path} is not a trace as paradev writes it. Make one with "
                "`paradev run --trace FILE`."
            ) from None
        if version != VERSION:
            raise TraceError(
                f"{self._path} is a trace of version {version!r:.20}, and this paradev reads "
                f"version {VERSION}. Upgrade paradev to read it."
            )

    def _parse(self, text: str) -> list[Event]:
        whole, _, last = text.rstrip().rpartition("\n")
        if last.strip() == "]}":
            self.is_cut_short, text = False, whole
        elif "\n" not in text[len(text.rstrip()) :]:
            text = whole
        try:
            events: list[Event] = json.loads(f"[{text.rstrip().removesuffix(',')}]")
        except (ValueError, RecursionError):
            raise TraceError(f"{self._path} is damaged: some of its lines are not JSON") from None
        return events
