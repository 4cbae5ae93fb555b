"""Where a job's output goes."""

import os
import select
import sys
from collections.abc import Container, Sequence
from typing import Literal, Protocol, TextIO

from paradev.status import name_ranks

Stream = Literal["stdout", "stderr"]


class Sink(Protocol):
    """Is called from one thread at a time. A slow sink holds back the ranks that print."""

    def lines(self, rank: int | None, stream: Stream, lines: Sequence[bytes]) -> None:
        """Whole lines, with their endings. The rank is None for MPI's launcher."""

    def traceback(self, ranks: Sequence[int], text: str) -> None:
        """An uncaught exception that was the same on these ranks."""

    def dialogue(self, rank: int, text: str) -> None:
        """What a debugger says. Text that ends without a newline is a prompt."""

    def notice(self, message: str) -> None:
        """The supervisor's own words."""


class Console:
    """Writes to this process's stdout and stderr, with each line labelled."""

    def __init__(self, shown_ranks: Container[int] | None = None) -> None:
        self._shown_ranks = shown_ranks
        files: dict[Stream, TextIO | None] = {"stdout": sys.__stdout__, "stderr": sys.__stderr__}
        self._descriptors = {stream: file.fileno() for stream, file in files.items() if file}

    def lines(self, rank: int | None, stream: Stream, lines: Sequence[bytes]) -> None:
        if rank is None:
            self._write_labelled("stderr", "mpi", lines)
        elif self._shown_ranks is None or rank in self._shown_ranks:
            self._write_labelled(stream, str(rank), lines)

    def traceback(self, ranks: Sequence[int], text: str) -> None:
        label = name_ranks(ranks).partition(" ")[2].replace(" ", "")
        self._write_labelled("stderr", label, _encode(text).splitlines(keepends=True))

    def dialogue(self, rank: int, text: str) -> None:
        if not text.endswith("\n") and not os.isatty(self._descriptors.get("stdout", -1)):
            text += "\n"  # No echo of the answer will end the line.
        self._write_labelled("stdout", str(rank), _encode(text).splitlines(keepends=True))

    def notice(self, message: str) -> None:
        self._write("stderr", _encode(f"paradev: {message}\n"))

    def _write_labelled(self, stream: Stream, label: str, lines: Sequence[bytes]) -> None:
        prefix = f"[{label}] ".encode()
        self._write(stream, prefix + prefix.join(lines))

    def _write(self, stream: Stream, data: bytes) -> None:
        rest = memoryview(data)
        while rest and stream in self._descriptors:
            try:
                rest = rest[os.write(self._descriptors[stream], rest) :]
            except BlockingIOError:
                select.select([], [self._descriptors[stream]], [])
            except OSError as error:  # Losing its reader is no reason to lose a job.
                del self._descriptors[stream]
                if not isinstance(error, BrokenPipeError):
                    self.notice(f"cannot write to {stream}, so the rest is dropped: {error}")


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
