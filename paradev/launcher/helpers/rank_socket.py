"""The socket between a rank parent and the supervisor, or the host agent in its place.

A message is a list, with some descriptors.

    rank parent  "hello", with its rank
    supervisor   "start", once all have said so, with the rank's streams, pipes and vault
    rank parent  "started", with a pidfd; then "stopped" at any time
    supervisor   "pass on", with a signal, at any time
    rank parent  "ended", with the rank's exit code or minus its signal
    rank parent  "tidy", once the rank's own child processes have gone

Output goes from the rank straight to the supervisor, so a killed parent takes none with it.
"""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Sequence

PLAN_FILE = "plan.json"
STARTED_FILE = "started"
"""It appears in a launcher's folder once its daemons have all reported."""
PIPES_TO_A_RANK = ("notices", "debugger")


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


def peer_pid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def send(connection: socket.socket, *message: object, descriptors: Sequence[int] = ()) -> None:
    """Sends a message. A peer that has gone is ignored here, and noticed by `receive`."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(connection, [json.dumps(message).encode()], descriptors)


def receive(connection: socket.socket, most: int = 256) -> tuple[list[object], list[int]] | None:
    """Gives the next message, or None if the peer has gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(connection, most, 8)
    except ConnectionError:
        return None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return (json.loads(data), descriptors) if data else None


@contextlib.contextmanager
def _address(folder: str) -> Iterator[str]:
    # A socket's path may have 107 bytes, and TMPDIR alone can be longer.
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
