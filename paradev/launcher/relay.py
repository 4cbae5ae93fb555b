"""Carries output to a sink on its own thread, so that a stalled reader stalls no timer."""

import os
import queue
import selectors
import threading
from collections.abc import Callable
from functools import partial

from paradev.launcher.output import Sink, Stream
from paradev.launcher.pipes import LinePipe

# Open MPI and its ssh both set the latter's process group, and it complains when it comes second.
_HARMLESS_WARNING = b"Warning: setpgid("


class Relay:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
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
        """Returns the writing end, which the caller must close."""
        reader, writer = os.pipe()
        self.adopt_pipe(reader, rank, stream)
        return writer

    def adopt_pipe(self, reader: int, rank: int | None, stream: Stream) -> None:
        self._post(partial(self._add, LinePipe(reader), rank, stream))

    def notice(self, message: str) -> None:
        self._post(partial(self._after_earlier_output, partial(self._sink.notice, message)))

    def traceback(self, ranks: list[int], text: str) -> None:
        self._post(partial(self._after_earlier_output, partial(self._sink.traceback, ranks, text)))

    def dialogue(self, rank: int, text: str) -> None:
        self._post(partial(self._after_earlier_output, partial(self._sink.dialogue, rank, text)))

    def launcher_said(self, line: bytes) -> None:
        self._post(partial(self._deliver, None, "stderr", [line]))

    def drop_launcher_output(self) -> None:
        """What it has written so far is still delivered."""
        self._post(self._drop_launcher)

    def close(self) -> None:
        os.close(self._wake_writer)

    def wait(self, timeout: float) -> bool:
        """After `close`, whether all has been delivered. Raises what the sink raised."""
        self._thread.join(timeout)
        if self._sink_error:
            raise self._sink_error
        return not self._thread.is_alive()

    def _post(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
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
            lines = [line for line in lines if _HARMLESS_WARNING not in line]
        if lines:
            self._call_sink(partial(self._sink.lines, rank, stream, lines))

    def _call_sink(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:  # Draining must go on, or ranks would block on full pipes.
            self._sink_error = self._sink_error or error
