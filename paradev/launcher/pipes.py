"""Reads whole lines from a pipe without blocking."""

import fcntl
import os
import sys
import termios


def unread_bytes(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


class LinePipe:
    """Owns a pipe's reading end. A carriage return ends a line too, so progress bars move."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._partial = bytearray()
        self.at_end = False

    def fileno(self) -> int:
        return self._descriptor

    def read_lines(self) -> list[bytes]:
        """Every whole line written so far, and after the writer has gone, the rest."""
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
