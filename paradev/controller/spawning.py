"""`spawn`: a plain Python process or a notebook starts a job of workers, and is its controller."""

from __future__ import annotations

import contextlib
import numbers
import os
import pickle
import socket
import subprocess
import sys
import threading
import uuid
from collections import deque
from typing import IO, Any

from paradev.controller import sockets
from paradev.controller.client.device import ControllerDevice
from paradev.controller.client.session import Session
from paradev.controller.pickling import pickled
from paradev.controller.protocol import Failure
from paradev.controller.sockets import SocketLink
from paradev.diagnostics.flight import Onlooker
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
_STOPPING_SECONDS = 5.0
_OPTIONS = (
    "streaming",
    "is_async",
    "in_flight_limit",
    "timeout",
    "transport",
    "config",
    "device_type",
)


def spawn(n: int, **options: Any) -> ParallelDevice:
    """Starts `n` ranks on this host, and gives a device that drives them until it is closed.

    The options are those of `ParallelDevice`, but for `comm`.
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
            job = _Job(int(n), address, path)
            stack.callback(job.end)
            link = SocketLink(_accept(listener, int(n), job, stack))
        stack.callback(link.close)
        session, members = Session(link), list(range(n))
        link.receiver = session.receive
        stack.callback(session.stop, members)
        greeting = _greet(session, members, request, job)
        session.onlooker = Onlooker(greeting.pids)
        with shield:
            ending = stack.pop_all()
            number = next(session.device_numbers)
            device = ControllerDevice(session, number, members, greeting, ending.close)
            lifetime.enrol(resident := _Resident(device))
            ending.callback(lifetime.dismiss, resident)
    return device


class _Resident:
    """Closes a device that is still open when the script ends, as a `with` block would."""

    def __init__(self, device: ControllerDevice) -> None:
        self._device = device

    def end(self, ending: BaseException | None) -> None:
        self._device._end(ending)

    def disown(self) -> None:
        """The session sees to that."""


class _Job:
    """The supervisor of the workers, whose output becomes this process's."""

    def __init__(self, ranks: int, address: str, path: list[str]) -> None:
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}  # It may be how we were found.
        if launch.is_launched():  # These describe the job that this process is a rank of.
            env = {name: env[name] for name in env.keys() - {"PARADEV_CONFIG", "PARADEV_TRACE"}}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, str(os.getpid()), str(ranks), address],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the controller alone.
        )
        self._complaints: deque[str] = deque(maxlen=40)
        self._threads = [
            threading.Thread(target=self._forward, args=(pipe, name), daemon=True)
            for pipe, name in ((self._process.stdout, "stdout"), (self._process.stderr, "stderr"))
        ]
        for thread in self._threads:
            thread.start()
        self._deadline = clock.awake() + _STARTING_SECONDS

    def check_starting(self) -> None:
        if self._process.poll() is not None:
            self.end()
            raise FailedPreconditionError(
                "the workers could not start\n" + "".join(self._complaints).rstrip()
            )
        if clock.awake() > self._deadline:
            raise DeadlineExceededError(f"the workers did not start in {_STARTING_SECONDS:g} s")

    def end(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOPPING_SECONDS)
        finally:
            self._process.kill()  # Ranks end with their supervisor.
            self._process.wait()
            for thread in self._threads:
                thread.join(_STOPPING_SECONDS)

    def _forward(self, pipe: IO[str], name: str) -> None:
        with pipe:
            for line in pipe:
                if name == "stderr":
                    self._complaints.append(line)
                with contextlib.suppress(OSError, ValueError):
                    print(line, end="", file=getattr(sys, name), flush=True)


def _accept(
    listener: socket.socket, count: int, job: _Job, stack: contextlib.ExitStack
) -> dict[int, socket.socket]:
    connections: dict[int, socket.socket] = {}
    listener.settimeout(0.02)
    while len(connections) < count:
        job.check_starting()
        with contextlib.suppress(TimeoutError):
            connection = stack.enter_context(listener.accept()[0])
            if sockets.is_own_user(connection):
                connection.settimeout(_STARTING_SECONDS)
                if member := connection.recv(4, socket.MSG_WAITALL):
                    connections[int.from_bytes(member)] = connection
    return connections


def _greet(session: Session, members: list[int], request: bytes, job: _Job) -> Any:
    def lost() -> set[int]:
        return session.dead.copy().difference(session.greetings)

    with shield:
        for member in members:
            session.link.send(member, request)
        session.wait(lambda: len(session.greetings) == len(members) or lost(), job.check_starting)
    if failures := {m: g for m, g in session.greetings.copy().items() if isinstance(g, Failure)}:
        lead = failures[min(failures)].status
        raise error_for(lead.code, lead.message)
    if ranks := lost():
        raise UnavailableError(f"{name_ranks(ranks)} died while starting", ranks)
    return session.greetings[0]
