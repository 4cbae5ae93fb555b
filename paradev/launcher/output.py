"""Takes a job's output from the ranks' pipes to a sink.

a rank's pipe ─ LinePipe ─┬─ Relay ─ Sink, such as Console
  supervisor ─ Reports ───┘
"""

import fcntl
import math
import os
import queue
import select
import selectors
import sys
import termios
import threading
import time
from collections.abc import Callable, Container, Sequence
from typing import Literal, Protocol, TextIO, TypeVarTuple

from paradev.diagnostics.flight import without_record
from paradev.status import name_ranks

Stream = Literal["stdout", "stderr"]
_Arguments = TypeVarTuple("_Arguments")
_GATHER_SECONDS = 0.5


class Sink(Protocol):
    """Receives a job's output, on the relay's thread. A slow one holds back the ranks."""

    def lines(self, rank: int | None, stream: Stream, lines: Sequence[bytes]) -> None:
        """Takes whole lines, with their endings. The rank is None for MPI's launcher."""

    def traceback(self, ranks: Sequence[int], text: str) -> None:
        """Takes an uncaught exception that was the same on these ranks."""

    def dialogue(self, rank: int, text: str) -> None:
        """Takes what a debugger says. Text that ends without a newline is a prompt."""

    def notice(self, message: str) -> None:
        """Takes the supervisor's own words."""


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


class Transcript(Console):
    """Keeps what a console would have shown."""

    def __init__(self) -> None:
        super().__init__()
        self._descriptors = {}
        self._parts: list[tuple[Stream, bytes]] = []

    def text(self, only: Stream | None = None) -> str:
        """Gives one stream, or both in the order in which they were written."""
        parts = (data for stream, data in self._parts if only in (None, stream))
        return b"".join(parts).decode(errors="replace")

    def _write(self, stream: Stream, data: bytes) -> None:
        self._parts.append((stream, data))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def unread_bytes(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


class LinePipe:
    """Owns a pipe's reading end, and reads whole lines from it without blocking.

    A carriage return ends a line too, so that progress bars move.
    """

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._partial = bytearray()
        self.at_end = False

    def fileno(self) -> int:
        return self._descriptor

    def read_lines(self) -> list[bytes]:
        """Gives every whole line written so far, and after the writer has gone, the rest."""
        try:
            data = os.read(self._descriptor, fcntl.fcntl(self._descriptor, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return []
        if not data:
            self.at_end = True
            return self.take_rest()
        # A final \r may be half of \r\n.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not end:
            self._partial += data
            return []
        whole, self._partial = bytes(self._partial) + data[:end], bytearray(data[end:])
        return whole.splitlines(keepends=True)

    def take_rest(self) -> list[bytes]:
        rest, self._partial = bytes(self._partial), bytearray()
        return (rest + b"\n").splitlines(keepends=True) if rest else []

    def close(self) -> None:
        os.close(self._descriptor)


class _LauncherNoise:
    """Drops Open MPI's needless warnings, however their lines are divided among reads."""

    # It and its ssh both set the latter's process group, and it complains when it comes second.
    _LINES = b"Warning: setpgid(", b"help-mpi-ft.txt / module:untested:failundef"
    # With the fault tolerance that we ask for, it warns of every topology, window and file.
    _PARAGRAPH = b"is not tested for post-failure"
    _RULE = b"-" * 70

    def __init__(self) -> None:
        self._is_in_paragraph = False

    def lets_through(self, line: bytes) -> bool:
        """Rules go too, since the one before a paragraph cannot wait to see what follows it."""
        is_rule = line.startswith(self._RULE)
        self._is_in_paragraph = not is_rule and (self._is_in_paragraph or self._PARAGRAPH in line)
        return not (is_rule or self._is_in_paragraph or any(text in line for text in self._LINES))


class Relay:
    """Carries output to a sink on its own thread, so that a stalled reader stalls no timer.

    That thread owns the pipes and the sink. The public methods only post tasks to it, which run in
    order. A notice or a traceback comes after all that the ranks had written before it.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink, self._noise = sink, _LauncherNoise()
        self._sink_error: Exception | None = None
        self._sources: dict[LinePipe, tuple[int | None, Stream]] = {}
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="paradev-output", daemon=True)
        self._thread.start()

    def open_pipe(self, rank: int | None, stream: Stream) -> int:
        """Makes a pipe to the sink, and gives its writing end, which the caller must close."""
        reader, writer = os.pipe()
        self.adopt_pipe(reader, rank, stream)
        return writer

    def adopt_pipe(self, reader: int, rank: int | None, stream: Stream) -> None:
        self._post(self._add, LinePipe(reader), rank, stream)

    def notice(self, message: str) -> None:
        self._post(self._after_earlier_output, lambda: self._sink.notice(message))

    def traceback(self, ranks: list[int], text: str) -> None:
        self._post(self._after_earlier_output, lambda: self._sink.traceback(ranks, text))

    def dialogue(self, rank: int, text: str) -> None:
        self._post(self._after_earlier_output, lambda: self._sink.dialogue(rank, text))

    def launcher_said(self, line: bytes) -> None:
        self._post(lambda: self._deliver(None, "stderr", [line]))

    def drop_launcher_output(self) -> None:
        """Stops listening to the launchers. What they have written so far is still delivered."""
        self._post(self._drop_launcher)

    def close(self) -> None:
        os.close(self._wake_writer)

    def wait(self, timeout: float) -> bool:
        """Tells, after `close`, whether all has been delivered. Raises what the sink raised."""
        self._thread.join(timeout)
        if self._sink_error:
            raise self._sink_error
        return not self._thread.is_alive()

    def _post(self, task: Callable[[*_Arguments], None], *arguments: *_Arguments) -> None:
        self._tasks.put(lambda: task(*arguments))
        os.write(self._wake_writer, b".")

    def _run(self) -> None:
        while True:
            ready = [key.fileobj for key, _ in self._selector.select()]
            for pipe in ready:
                if isinstance(pipe, LinePipe):
                    self._read(pipe)
            if self._wake_reader in ready:
                if not os.read(self._wake_reader, 1):
                    break
                self._tasks.get()()
        self._read_all()
        for pipe in list(self._sources):
            self._remove(pipe)
        self._selector.close()
        os.close(self._wake_reader)

    def _add(self, pipe: LinePipe, rank: int | None, stream: Stream) -> None:
        self._sources[pipe] = rank, stream
        self._selector.register(pipe, selectors.EVENT_READ)

    def _remove(self, pipe: LinePipe) -> None:
        self._deliver(*self._sources[pipe], pipe.take_rest())
        self._selector.unregister(pipe)
        del self._sources[pipe]
        pipe.close()

    def _drop_launcher(self) -> None:
        self._read_all()
        for pipe, (rank, _) in list(self._sources.items()):
            if rank is None:
                self._remove(pipe)

    def _after_earlier_output(self, call: Callable[[], None]) -> None:
        self._read_all()
        self._call_sink(call)

    def _read_all(self) -> None:
        for pipe in list(self._sources):
            self._read(pipe)

    def _read(self, pipe: LinePipe) -> None:
        self._deliver(*self._sources[pipe], pipe.read_lines())
        if pipe.at_end:
            self._remove(pipe)

    def _deliver(self, rank: int | None, stream: Stream, lines: list[bytes]) -> None:
        if rank is None:
            lines = list(filter(self._noise.lets_through, lines))
        if lines:
            self._call_sink(lambda: self._sink.lines(rank, stream, lines))

    def _call_sink(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:  # Draining must go on, or ranks would block on full pipes.
            self._sink_error = self._sink_error or error


class Reports:
    """Holds each message about a rank briefly, and merges it with the same one about others."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._held: dict[tuple[str, bool], list[int]] = {}
        self._printed: dict[str, list[int]] = {}
        self._first_told: dict[str, str] = {}
        self.deadline = math.inf

    def notice(self, message: str, ranks: list[int]) -> None:
        """Holds a message in which `{}` stands for the ranks."""
        self._hold(message, ranks, is_traceback=False)

    def traceback(self, text: str, rank: int) -> None:
        text = self._first_told.setdefault(without_record(text), text)
        if text in self._printed:
            self.notice(f"{{}} failed just as {name_ranks(self._printed[text])} did", [rank])
        else:
            self._hold(text, [rank], is_traceback=True)

    def flush(self) -> None:
        for (text, is_traceback), ranks in self._held.items():
            ranks.sort()
            if is_traceback:
                self._printed[text] = ranks
                self._relay.traceback(ranks, text)
            else:
                self._relay.notice(text.format(name_ranks(ranks)))
        self._held.clear()
        self.deadline = math.inf

    def _hold(self, text: str, ranks: list[int], *, is_traceback: bool) -> None:
        if ranks:
            self._held.setdefault((text, is_traceback), []).extend(ranks)
            self.deadline = min(self.deadline, time.monotonic() + _GATHER_SECONDS)
