"""The processes that `spawn` starts: a supervisor that ends with the controller, and its ranks."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import sys
import threading

from paradev.controller import protocol, sockets
from paradev.controller.links import CONTROLLER
from paradev.controller.sockets import SocketLink
from paradev.controller.worker.server import Worker, greeting
from paradev.parallel_device import ParallelDevice
from paradev.process import syscalls

# Workers leave by themselves when their controller has gone, unless they are stuck.
_ORPHAN_SECONDS = 3.0


def supervise(controller: int, ranks: str, address: str) -> int:
    from paradev.cli.main import main

    lifeline = syscalls.pidfd_open(controller)

    def end_with_controller() -> None:
        select.select([lifeline], [], [])
        threading.Event().wait(_ORPHAN_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)  # Ranks end with their supervisor.

    threading.Thread(target=end_with_controller, daemon=True).start()
    return main(["run", "-n", ranks, "-m", "paradev.controller.spawned", address])


def serve(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{address}")
        if not sockets.is_own_user(connection):
            sys.exit("paradev: the controller's socket belongs to another user")
        connection.sendall(int(os.environ["PARADEV_MEMBER"]).to_bytes(4))
        link = SocketLink({CONTROLLER: connection})
        received: list[bytes | None] = []
        link.receiver = lambda sender, data, arrays: received.append(data)
        while not received:
            link.nap(1)
            link.poll()
        if received[0] is None:
            return
        sys.path[:], options = pickle.loads(received[0])
        try:
            device = ParallelDevice(**pickle.loads(options))
        except Exception as error:
            link.send(CONTROLLER, pickle.dumps((protocol.HELLO, protocol.failure_of(error))))
            return
        with device:
            worker = Worker(device, link, may_spin=True)
            link.receiver = worker.receive
            link.send(CONTROLLER, pickle.dumps((protocol.HELLO, greeting(device))))
            worker.serve()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        sys.exit(supervise(int(sys.argv[1]), *sys.argv[2:]))
