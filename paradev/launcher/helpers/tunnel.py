"""Messages and pipes between the supervisor and a host agent, over the launcher's stdin and stdout.

A message is a marked line of JSON, since launchers pass on text, and add words of their own.
They also buffer without bound. So a pipe's sender stops a window ahead of what its receiver has
passed on, and a slow reader holds back the writer as it does on one host.
"""

import base64
import contextlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from paradev.launcher.helpers.event_loop import EventLoop

BEAT = b"\t"
"""Shows that the sender lives. JSON holds none, so another process may put it inside a message."""
BEAT_SECONDS = 0.25
LATE_SECONDS = 0.5
"""After this silence an agent's own beats are withheld, and for this long at a time."""

Message = list[Any]
"""A name, and then values that came through JSON."""

_MARK = b"@paradev "
_READ_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 18
# Open MPI 5 drops a remote process's input if it finds several KiB waiting, and MPICH gives up.
_INPUT_BYTES = 4000
_INPUT_WINDOW_BYTES = 1 << 14


class _Source:
    """A pipe that this end reads, with the count of bytes that the other has yet to pass on."""

    def __init__(self, descriptor: int, pump: Callable[[], None]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor, self.pump, self.unconfirmed = descriptor, pump, 0


class _Outlet:
    """A pipe that this end writes, with what has arrived and does not fit it yet."""

    def __init__(self, pipe: int) -> None:
        self.pipe, self.waiting, self.at_end = pipe, bytearray(), False


class Tunnel:
    """One end of the connection. It owns both descriptors, and the pipes that it is given.

    It runs on the event loop's thread. A second thread does the writing, and shares only `_outbox`
    and `_receipts` with the first.
    """

    def __init__(
        self,
        loop: EventLoop,
        incoming: int,
        outgoing: int,
        on_message: Callable[[Message], None],
        on_noise: Callable[[bytes], None],
        *,
        is_agent: bool,
    ) -> None:
        self._last_heard = loop.clock.awake()
        self.at_end = False
        self._loop, self._incoming, self._is_agent = loop, incoming, is_agent
        self._window = _WINDOW_BYTES if is_agent else _INPUT_WINDOW_BYTES
        self._on_message, self._on_noise = on_message, on_noise
        self._partial = b""
        self._sources: dict[str, _Source] = {}
        self._outlets: dict[str, _Outlet] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._receipts: queue.SimpleQueue[int] = queue.SimpleQueue()
        # A launcher that stops reading must stall no timer.
        threading.Thread(target=self._write, args=(outgoing,), daemon=True).start()
        loop.watch(incoming, self._read)

    @property
    def silence(self) -> float:
        """Seconds in which this process has run, and heard nothing."""
        return self._loop.clock.awake() - self._last_heard

    @property
    def is_backed_up(self) -> bool:
        return any(outlet.waiting for outlet in self._outlets.values())

    def send(self, *message: object) -> None:
        self._outbox.put(b"%s%s\n" % (_MARK, json.dumps(message).encode()))

    def carry(self, pipes: dict[str, int]) -> None:
        """Sends what appears in these pipes. Nothing overtakes what an earlier-named one had."""
        for name, descriptor in pipes.items():
            self._sources[name] = _Source(descriptor, partial(self.pump, *pipes))
            self._loop.watch(descriptor, self._sources[name].pump)

    def pump(self, *names: str, to_the_end: bool = False) -> None:
        """Sends what these pipes hold. `to_the_end` ignores the window, as the writer has gone."""
        pieces = [(name, self._take(name, to_the_end)) for name in reversed(names)]
        for name, data in reversed(pieces):
            if data is not None:
                self.send("data", name, base64.b64encode(data).decode())

    def deliver(self, name: str, pipe: int) -> None:
        """Writes to `pipe` what the other end carries under that name."""
        os.set_blocking(pipe, False)
        self._outlets[name] = _Outlet(pipe)

    def flush(self, name: str) -> bool:
        """Writes what has arrived to its pipe, and tells whether all of it went in."""
        if (outlet := self._outlets.get(name)) is None:
            return True
        try:
            if outlet.waiting:
                count = os.write(outlet.pipe, outlet.waiting)
                del outlet.waiting[:count]
                self.send("passed", name, count)
        except BlockingIOError:
            pass
        except BrokenPipeError:
            outlet.waiting.clear()
            outlet.at_end = True
        if outlet.waiting:
            self._loop.watch(outlet.pipe, partial(self.flush, name), writing=True)
            return False
        self._loop.ignore(outlet.pipe)
        if outlet.at_end:
            os.close(self._outlets.pop(name).pipe)
        return True

    def hang_up(self) -> None:
        """Hears no more. What has arrived is still passed on."""
        self.at_end = True
        self._loop.ignore(self._incoming)

    def close(self) -> None:
        self._outbox.put(b"")
        self._receipts.put(sys.maxsize)
        self.drop_pipes()
        self._loop.ignore(self._incoming)
        os.close(self._incoming)

    def drop_pipes(self) -> None:
        sources = (source.descriptor for source in self._sources.values())
        for descriptor in *sources, *(outlet.pipe for outlet in self._outlets.values()):
            self._loop.ignore(descriptor)
            os.close(descriptor)
        self._sources.clear()
        self._outlets.clear()

    def _take(self, name: str, to_the_end: bool) -> bytes | None:
        """Reads a source: nothing at the pipe's end, and None if there is nothing to send yet."""
        if (source := self._sources.get(name)) is None:
            return None
        if source.unconfirmed >= self._window and not to_the_end:
            self._loop.ignore(source.descriptor)
            return None
        try:
            data = os.read(source.descriptor, _READ_BYTES)
        except BlockingIOError:
            return None
        source.unconfirmed += len(data)
        if not data:
            self._loop.ignore(source.descriptor)
            os.close(self._sources.pop(name).descriptor)
        return data

    def _read(self) -> None:
        if not (data := os.read(self._incoming, _READ_BYTES)):
            self.hang_up()
            return
        self._last_heard = self._loop.clock.awake()
        if (data := data.replace(BEAT, b"")) and self._is_agent:
            self.send("heard", len(data))
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            noise, mark, text = line.partition(_MARK)
            if noise.strip():
                self._on_noise(noise + b"\n")
            if mark:
                try:
                    message = json.loads(text)
                except ValueError:  # Its sender died while writing it.
                    self.hang_up()
                    return
                self._dispatch(message)

    def _dispatch(self, message: Message) -> None:
        match message:
            case ["data", name, text]:
                if outlet := self._outlets.get(name):
                    outlet.waiting += base64.b64decode(text)
                    outlet.at_end = not text
                    self.flush(name)
            case ["passed", name, count]:
                if source := self._sources.get(name):
                    source.unconfirmed -= count
                    self._loop.watch(source.descriptor, source.pump)
            case ["heard", count]:
                self._receipts.put(count)
            case _:
                self._on_message(message)

    def _write(self, outgoing: int) -> None:
        room = sys.maxsize if self._is_agent else _INPUT_BYTES
        with contextlib.suppress(OSError), open(outgoing, "wb", buffering=0) as file:
            while rest := memoryview(self._outbox.get()):
                while rest:
                    while not room or not self._receipts.empty():
                        room += self._receipts.get()
                    count = file.write(rest[:room])
                    rest, room = rest[count:], room - count
