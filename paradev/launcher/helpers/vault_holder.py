"""Holds one host's vault for as long as the job lasts. `process/vault.py` is the ranks' end.

Its files have no path, and only ranks get a way to ask for them. So other users cannot open them,
and the kernel frees them when the holder and the ranks have gone, however they went.
"""

import contextlib
import errno
import json
import os
import resource
import socket
import struct
from collections.abc import Mapping
from functools import partial

from paradev.launcher.helpers import rank_socket
from paradev.launcher.helpers.event_loop import EventLoop
from paradev.process import syscalls

_WORD = struct.Struct("q")
_WORDS_AT_A_TIME = 512  # A rank must map the board anew whenever it has grown.
_LONGEST_REQUEST_BYTES = 1 << 16


class VaultHolder:
    """Owns the files, and a board of words that ranks read and write at no cost to a step.

    The first word asks for a pause. Each of the others counts the steps of one loop.
    """

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._board = _new_file("paradev-board")
        self._words: dict[str | None, int] = {}
        self.set_pause(False)

    def close(self) -> None:
        for descriptor in self._board, *self._files.values():
            os.close(descriptor)

    @property
    def is_empty(self) -> bool:
        return not self._files

    def serve(self, loop: EventLoop, resources: contextlib.ExitStack) -> socket.socket:
        """Gives the socket on which the ranks of one launch ask, until `resources` is closed."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        loop.watch(resources.enter_context(ours), partial(self._on_request, ours))
        self.set_pause(False)
        return resources.enter_context(theirs)

    def set_pause(self, on: bool) -> None:
        self._write(None, on)

    def progress(self) -> dict[str, int]:
        """Says how many steps each loop has committed."""
        words = _WORD.iter_unpack(os.pread(self._board, _WORD.size * len(self._words), 0))
        pairs = zip(self._words, words, strict=True)
        return {loop: steps for loop, (steps,) in pairs if loop is not None and steps}

    def set_progress(self, progress: Mapping[str, int]) -> None:
        for loop, steps in progress.items():
            self._write(loop, steps)

    def _write(self, loop: str | None, value: int) -> None:
        index = self._words.get(loop, len(self._words))
        if index == len(self._words) and index % _WORDS_AT_A_TIME == 0:
            os.ftruncate(self._board, (index + _WORDS_AT_A_TIME) * _WORD.size)
        os.pwrite(self._board, _WORD.pack(value), index * _WORD.size)
        self._words[loop] = index

    def _on_request(self, connection: socket.socket) -> None:
        request, descriptors = rank_socket.receive(connection, _LONGEST_REQUEST_BYTES) or ([], [])
        if not descriptors:  # We have no room for one. The rank sees its socket close.
            return
        with socket.socket(fileno=descriptors[0]) as asker, contextlib.ExitStack() as loans:
            for descriptor in descriptors[1:]:
                loans.callback(os.close, descriptor)
            try:
                answer, given = self._answer(request, descriptors[1:], loans)
            except OSError as error:
                rank_socket.send(asker, error.errno, None)
            else:
                rank_socket.send(asker, 0, answer, descriptors=given)

    def _answer(
        self, request: list[object], descriptors: list[int], loans: contextlib.ExitStack
    ) -> tuple[int | None, list[int]]:
        match request:
            case ["names"]:  # They may be too many for a message.
                loans.callback(os.close, listing := _new_file("paradev-names"))
                os.pwrite(listing, json.dumps(list(self._files)).encode(), 0)
                return None, [listing]
            case ["open", str(name), create]:
                if create and name not in self._files:
                    self._hold(name, _new_file("paradev-vault"))
                return None, [self._files[name]] if name in self._files else []
            case ["keep", str(name)]:
                if not descriptors:
                    raise OSError(errno.EMFILE, "no room for the descriptor")
                self._remove(name)
                self._hold(name, os.dup(descriptors[0]))
            case ["remove", str(name)]:
                self._remove(name)
            case ["word", str() | None as loop]:
                if loop not in self._words:
                    self._write(loop, 0)
                return self._words[loop], [self._board]
        return None, []

    def _hold(self, name: str, descriptor: int) -> None:
        """Raises the limit on open files in step, so that the next launch has its own."""
        self._files[name] = descriptor
        os.fchmod(descriptor, 0o600)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 1, hard), hard))

    def _remove(self, name: str) -> None:
        if name in self._files:
            os.close(self._files.pop(name))


def _new_file(name: str) -> int:
    os.fchmod(descriptor := syscalls.memfd_create(name), 0o600)
    return descriptor
