"""The socket between the supervisor and a keeper. A message is one integer and some descriptors.

1. The keeper sends its rank.
2. Once all have, the supervisor sends 0, with the rank's stdin, stdout, stderr and event pipe.
3. The keeper sends the rank's pid, with a pidfd.
4. The keeper sends the rank's exit code, or minus its signal.
5. The keeper sends 0 once the rank's own child processes have gone.

Output goes from the rank straight to the supervisor, so a killed keeper takes none with it.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

PLAN_FILE = "plan.json"


def listen(folder: str, backlog: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with _address(folder) as address:
        listener.bind(address)
    listener.listen(backlog)
    return listener


def connect(folder: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with _address(folder) as address:
        connection.connect(address)
    return connection


def send(connection: socket.socket, value: int, *descriptors: int) -> None:
    """A vanished peer is ignored here, and noticed by `receive`."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(connection, [b"%d" % value], descriptors)


def receive(connection: socket.socket) -> tuple[int, list[int]] | None:
    """The next message, or None if the peer has gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(connection, 32, 4)
    except ConnectionError:
        return None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return (int(data), descriptors) if data else None


@contextlib.contextmanager
def _address(folder: str) -> Iterator[str]:
    # A socket's path may have 107 bytes, and TMPDIR alone can be longer.
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
