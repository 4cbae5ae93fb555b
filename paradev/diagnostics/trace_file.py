"""A timeline on disk, in the JSON trace event format that Perfetto reads.

The file has one event on each line, and is whole after every write, so that it can be opened while
the job runs, or after its writer was killed.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

VERSION = 1
VARIABLE = "PARADEV_TRACE"

_HEAD = '{"otherData":{"paradev_trace":%d},"displayTimeUnit":"ms","traceEvents":[\n'
_FOOT = b"\n]}\n"
_BATCH_BYTES = 1 << 18
_LONGEST_HEAD = 4096
_LONGEST_LINE = 1 << 20


class TraceError(Exception):
    """The file is no trace that this version can read."""


def trace_path(env: Mapping[str, str]) -> tuple[Path, bool]:
    """Where a trace goes, and whether the environment asks for one of the whole job."""
    path = os.path.expanduser(env.get(VARIABLE) or "paradev-trace.json")
    return Path(path).absolute(), bool(env.get(VARIABLE))


def looks_like_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"traceEvents"' in file.read(_LONGEST_HEAD)


class TraceWriter:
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
    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_cut_short = False
        """Known once the events have been read."""

    def batches(self) -> Iterator[list[Any]]:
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

    def _parse(self, text: str) -> list[Any]:
        whole, _, last = text.rstrip().rpartition("\n")
        if last.strip() == "]}":
            self.is_cut_short, text = False, whole
        elif "\n" not in text[len(text.rstrip()) :]:
            text = whole
        try:
            events: list[Any] = json.loads(f"[{text.rstrip().removesuffix(',')}]")
        except (ValueError, RecursionError):
            raise TraceError(f"{self._path} is damaged: some of its lines are not JSON") from None
        return events
