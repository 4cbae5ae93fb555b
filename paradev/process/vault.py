"""A rank's way to its host's vault: named files in memory that outlive the ranks and the launches.

The supervisor holds them, or its agent on the host: see `launcher/helpers/vault_holder.py`. It
knows nothing of their contents. Before a launch, the files of a host that will have no rank are
copied to hosts that will, as `NAME~HOST`. So a file must say itself what it holds.
"""

import functools
import json
import mmap
import os
import socket
from collections.abc import Sequence
from typing import Any, NoReturn

from paradev.process import launch


class Progress:
    """How many steps a loop has ever committed, in this launch or an earlier one."""

    def __init__(self, word: memoryview) -> None:
        self._word = word

    @property
    def reached(self) -> int:
        return self._word[0]

    def note(self, steps: int) -> None:
        if steps > self._word[0]:
            self._word[0] = steps


class Vault:
    """The vault that this host's ranks share. Any thread may use it. Failures raise `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.launch = int(os.environ["PARADEV_LAUNCH"])
        """How many launches of the job came before this one, for restarts or resizes."""
        self.is_elastic = "PARADEV_ELASTIC" in os.environ
        self._board = memoryview(b"")
        self._pause = self._word(None)

    def names(self) -> list[str]:
        with open(self._ask("names")[1][0], "rb") as listing:
            return list(json.load(listing))

    def open(self, name: str, create: bool = False) -> int | None:
        """Gives a descriptor, which the caller must close, or None if there is no such file.

        All who open a file share its position, so read and write at explicit offsets.
        """
        return next(iter(self._ask("open", name, create)[1]), None)

    def keep(self, name: str, descriptor: int) -> None:
        """Puts a finished file there, in place of any of that name."""
        self._ask("keep", name, descriptors=[descriptor])

    def remove(self, name: str) -> None:
        """Its memory is freed once no rank has it open or mapped."""
        self._ask("remove", name)

    def progress(self, loop: str) -> Progress:
        return Progress(self._word(loop))

    @property
    def wants_pause(self) -> bool:
        """Whether the job is to be resized. Hosts hear of it at different times."""
        return bool(self._pause[0])

    def pause(self) -> NoReturn:
        """Ends the script, to be launched again. The ranks must have agreed on a safe point."""
        launch.tell_supervisor("paused")
        raise SystemExit(0)

    def tell_start(
        self, source: str | None, step: int, reached: int, *, min_ranks: int, has_safe_points: bool
    ) -> None:
        """Says where a loop starts: from a "safe point", a "checkpoint" or neither."""
        facts = {"min_ranks": min_ranks, "has_safe_points": has_safe_points}
        launch.tell_supervisor("loop", source=source, step=step, reached=reached, **facts)

    def _word(self, loop: str | None) -> memoryview:
        index, [board] = self._ask("word", loop)
        try:
            if index >= len(words := self._board):  # Each mapping keeps a descriptor open.
                words = self._board = memoryview(mmap.mmap(board, 0)).cast("q")
            return words[index : index + 1]
        finally:
            os.close(board)

    def _ask(self, *request: object, descriptors: Sequence[int] = ()) -> tuple[Any, list[int]]:
        # Each answer has a socket of its own, so no thread or interrupted call gets another's.
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                message = [json.dumps(request).encode()]
                socket.send_fds(self._connection, message, [theirs.fileno(), *descriptors])
            data, given, flags, _ = socket.recv_fds(ours, 256, 1)
        for descriptor in given:
            os.set_inheritable(descriptor, False)
        if not data:
            raise ConnectionError("the holder of this host's vault did not answer")
        if flags & socket.MSG_CTRUNC:
            raise OSError("this rank has too many open files to open one of the vault's")
        error, answer = json.loads(data)
        if error:
            raise OSError(error, f"the vault cannot hold another file: {os.strerror(error)}")
        return answer, given


class _LastingSocket(socket.socket):
    """It stays open for any exit handler, and then closes without a ResourceWarning."""

    def __del__(self) -> None:
        self.close()


@functools.cache
def connect() -> Vault | None:
    """Gives this host's vault, or None unless this is a rank of `paradev run`."""
    if not launch.is_supervised():
        return None
    return Vault(_LastingSocket(fileno=os.dup(int(os.environ["PARADEV_VAULT_FD"]))))
