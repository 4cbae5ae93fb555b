"""`spawn`: a plain Python process or a notebook starts a job of workers, and is its controller."""

from __future__ import annotations

import contextlib
import numbers
import os
import pickle
import socket
import sys
import uuid
from collections.abc import Callable
from functools import partial

from paradev.controller import sockets
from paradev.controller.client.backend import open_device
from paradev.controller.client.session import Session
from paradev.controller.pickling import pickled
from paradev.controller.protocol import Failure, Greeting
from paradev.controller.sockets import SocketConnection
from paradev.launcher.background import BackgroundJob
from paradev.parallel_device import ParallelDevice
from paradev.process import clock, launch
from paradev.process.shielding import shield
from paradev.status import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    error_for,
    name_ranks,
)
from paradev.transport import lifetime

_MODULE = "paradev.controller.spawned"
_STARTING_SECONDS = 300.0
_OPTIONS = (
    "streaming",
    "is_async",
    "in_flight_limit",
    "timeout",
    "transport",
    "config",
    "device_type",
)


def spawn(n: int, **options: object) -> ParallelDevice:
    """Starts `n` ranks on this host, and gives a device that drives them until it is closed.

    The options are those of `ParallelDevice`, but for `comm`. The caller is a plain Python process
    or a notebook, and needs no launcher. What the ranks print appears in its output, and they end
    when it does.

    ```python
    with paradev.spawn(2) as workers:
        x = workers.shard(np.arange(6.0))
        assert workers.all_reduce((x * x).sum()).item() == 55
    ```
    """
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 1:
        raise InvalidArgumentError(f"spawn takes a number of ranks, 1 or more, not {n!r}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InvalidArgumentError(f"spawn takes {', '.join(_OPTIONS)}, not {unknown[0]}")
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == _MODULE:
        raise FailedPreconditionError(
            "a worker cannot spawn. If it imported a module that does, move that call under "
            '`if __name__ == "__main__":`.'
        )
    path = [os.path.abspath(folder) for folder in sys.path]
    request = pickle.dumps((path, pickled(options, "an option")))
    with contextlib.ExitStack() as stack:
        address = f"paradev-{uuid.uuid4().hex}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")  # It has no file to leave behind.
            listener.listen(int(n))
            job = _start_workers(int(n), address, path)
            stack.callback(job.end)
            check = partial(_check_start, job, clock.Deadline(_STARTING_SECONDS, clock.awake))
            connection = SocketConnection(_accept(listener, int(n), check, stack))
        stack.callback(connection.close)
        session, members = Session(connection), list(range(n))
        connection.receiver = session.receive
        stack.callback(session.stop, members)
        greeting = _greet(session, members, request, check)
        with shield:
            ending = stack.pop_all()
            device = open_device(session, members, greeting, ending.close)
            lifetime.enrol(resident := _Resident(device))
            ending.callback(lifetime.dismiss, resident)
    return device


class _Resident:
    """Closes a device that is still open when the script ends, as a `with` block would."""

    def __init__(self, device: ParallelDevice) -> None:
        self._device = device

    def end(self, ending: BaseException | None) -> None:
        self._device._backend.end(ending)

    def disown(self) -> None:
        """The session sees to that."""


def _start_workers(ranks: int, address: str, path: list[str]) -> BackgroundJob:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}  # It may be how we were found.
    if launch.is_launched():  # These describe the job that this process is a rank of.
        env = {name: env[name] for name in env.keys() - {"PARADEV_CONFIG", "PARADEV_TRACE"}}
    return BackgroundJob(["-m", _MODULE, address], ranks, env)


def _check_start(job: BackgroundJob, deadline: clock.Deadline) -> None:
    if job.has_ended:
        job.end()
        errors = "".join(job.last_errors).rstrip()
        raise FailedPreconditionError(f"the workers could not start\n{errors}")
    if deadline.has_passed:
        raise DeadlineExceededError(f"the workers did not start in {_STARTING_SECONDS:g} s")


def _accept(
    listener: socket.socket, count: int, check: Callable[[], None], stack: contextlib.ExitStack
) -> dict[int, socket.socket]:
    socks: dict[int, socket.socket] = {}
    listener.settimeout(0.02)
    while len(socks) < count:
        check()
        with contextlib.suppress(TimeoutError):
            sock = stack.enter_context(listener.accept()[0])
            if sockets.is_own_user(sock):
                sock.settimeout(_STARTING_SECONDS)
                if member := sock.recv(4, socket.MSG_WAITALL):
                    socks[int.from_bytes(member)] = sock
    return socks


def _greet(
    session: Session, members: list[int], request: bytes, check: Callable[[], None]
) -> Greeting:
    def lost() -> set[int]:
        return session.dead.copy().difference(session.greetings)

    with shield:
        for member in members:
            session.connection.send(member, request)
        session.wait(lambda: len(session.greetings) == len(members) or lost(), check)
    if failures := {m: g for m, g in session.greetings.copy().items() if isinstance(g, Failure)}:
        lead = failures[min(failures)].status
        raise error_for(lead.code, lead.message)
    if ranks := lost():
        raise UnavailableError(f"{name_ranks(ranks)} died while starting", ranks)
    greeting = session.greetings[0]
    assert isinstance(greeting, Greeting)
    return greeting
