"""The hubs of this process, the thread that keeps them moving, and how the process ends.

MPI's finalisation waits for every live process and may hang after a death. So a process that ends
closes what is still open, says farewell to its peers and waits for theirs. It finalises only when
all have answered and none was lost, and otherwise exits without.

The state is the module's, since there is one of it in a process. The user's threads add hubs, under
`_opening` and the communicator's lock in `_first_use`, never both at once. The progress thread only
reads copies of the list, and is alone in removing a hub that has retired. The end runs on the main
thread, from `exit_hook`, or on the thread that calls `MPI_Finalize`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
import traceback
import typing
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

from paradev.native import _native
from paradev.process import clock, launch
from paradev.process.ids import Member, Peer
from paradev.process.shielding import shield
from paradev.status import FailedPreconditionError, name_ranks, status_of
from paradev.transport import exit_hook, mpi
from paradev.transport.exit_hook import flush_output, is_failure
from paradev.transport.hub import Hub
from paradev.transport.mailbox import PING_TAG
from paradev.transport.peers import share_blas_threads

_FINALISE_SECONDS = 30
_STUCK = "paradev: MPI_Finalize did not return, since some rank is lost, stopped or out of reach\n"
# A hold lapses unless it is renewed, so a holder that is frozen or cut off holds up nobody.
_HOLD_SECONDS, _RENEWAL_SECONDS = 5.0, 1.0
# A thread that waits for a peer polls for itself, so nothing urgent depends on this.
_IDLE_SECONDS = 0.05
_PING_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 5.0


class Resident(Protocol):
    """Something open that must hear when the process ends or forks."""

    def end(self, ending: BaseException | None) -> None: ...
    def disown(self) -> None: ...


# These are reentrant since on Python 3.14 Ctrl-C can leave a lock with the thread that took it.
_opening = threading.RLock()
_first_use: dict[int | None, threading.RLock] = {}
_hubs: dict[int | None, Hub] = {}  # by the handle of the user's communicator
_half_open: list[Hub] = []  # MPI may yet write to their buffers, and finalising would wait
_retiring: list[Hub] = []  # those whose communicator the user has freed
_residents: dict[Resident, None] = {}
_wake_progress: threading.Event | None = None  # set once there is a progress thread
_ending: BaseException | None = None
_script: FrameType | None = None
_last_line = ""  # of the script, once that is forgotten
_pid: int | None = None  # of the process in which the hubs were made
_holds: set[object] = set()
_renewal_due = 0.0
_is_user_finalising = False


def hub_for(comm: object, timeout: float) -> Hub:
    """Gives the hub of a communicator or, for None, of the world. The first call is collective.

    A hub stands for itself, which is how a simulation opens devices on a wire of its own.
    """
    global _wake_progress
    if isinstance(comm, Hub):
        return comm
    if is_forked():
        raise FailedPreconditionError("a forked child of a rank cannot open a device")
    if comm is None:
        launch.check_world()
    parent = None
    with _opening:
        if comm is not None:
            parent = mpi.checked_communicator(comm)
        if comm is not None or launch.is_launched() or mpi.is_running():
            world = mpi.start()
            parent = world if parent is None else parent
        _install_hooks()
        if parent is not None and not _wake_progress:
            _wake_progress = _start_progress_thread()
            mpi.when_finalising(_leave_mpi)
    key = None if parent is None else parent.handle
    with _first_use.setdefault(key, threading.RLock()):
        if key not in _hubs:
            _hubs[key] = _connect(parent, timeout)
        return _hubs[key]


def _connect(comm: mpi.Communicator | None, timeout: float) -> Hub:
    hub = Hub(None if comm is None else mpi.Wire(comm))
    if comm is not None and _wake_progress:
        _half_open.append(hub)
        hub.connect(timeout)
        _half_open.remove(hub)
        hub.needs_polling = _wake_progress
        comm.Set_attr(mpi.keyval(_retire), comm.handle)
    share_blas_threads(list(hub.neighbours.values()))
    return hub


def _retire(handle: int) -> None:
    """Runs inside an MPI call, so it leaves the work to the progress thread."""
    _retiring.append(_hubs.pop(handle))


def is_forked() -> bool:
    return _pid not in (None, os.getpid()) and _wake_progress is not None


def enrol(resident: Resident) -> None:
    """Has `resident` ended at exit, the last enrolled first, and disowned in a forked child."""
    _residents[resident] = None


def dismiss(resident: Resident) -> None:
    _residents.pop(resident, None)


@contextlib.contextmanager
def deadlines_held() -> Iterator[None]:
    """While this process is in the block, as in a debugger, no deadline of it or a peer runs."""
    _holds.add(hold := object())
    try:
        _tell_of_holds()
        yield
    finally:
        _holds.discard(hold)
        _tell_of_holds()


def _tell_of_holds() -> None:
    global _renewal_due
    _renewal_due = clock.awake() + _RENEWAL_SECONDS
    for hub in _all_hubs():
        with hub.lock:  # Or a renewal could follow the release.
            hub.hold_deadlines(_HOLD_SECONDS if _holds else 0)


def note_ending(ending: BaseException | None) -> None:
    """Records how the script ended."""
    global _ending
    _ending = ending


def owns_exit() -> bool:
    """Says whether this module decides if MPI is finalised."""
    return _wake_progress is not None


def where_script_ended() -> str:
    """Gives the script's last line, since Python shows a `sys.exit` to no hook."""
    return "".join(traceback.format_stack(_script, limit=1)).rstrip() if _script else _last_line


def forget_script() -> list[object]:
    """Hands over the frames of a script that has ended well, since they keep its objects alive."""
    global _ending, _script, _last_line
    _infer_ending(None)
    if is_failure(_ending):
        return []
    held: list[object] = [_ending, _script]
    _last_line = status_of(_ending).traceback if _ending else where_script_ended()
    _ending = _script = None
    return held


def _install_hooks() -> None:
    global _pid, _script
    if _pid is not None:
        return
    _pid = os.getpid()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            _script = frame
            break
    os.register_at_fork(after_in_child=_after_fork)


def _all_hubs() -> list[Hub]:
    return [*_hubs.values(), *_retiring]


def _start_progress_thread() -> threading.Event:
    """Keeps messages moving while the user's threads are elsewhere. The event wakes it."""
    wake, notices = threading.Event(), _Notices()

    def run() -> None:
        busy_since, has_failed = time.monotonic(), False
        while True:
            try:
                is_busy = _poll_hubs(notices)
            except Exception:  # A MemoryError may pass, and the next poll takes up the work.
                if not has_failed:
                    with contextlib.suppress(MemoryError):
                        logging.getLogger("paradev").exception(
                            "paradev could not move its messages"
                        )
                is_busy, has_failed = False, True
            if is_busy:
                time.sleep(clock.nap_after(time.monotonic() - busy_since, longest=1e-3))
            else:
                wake.wait(_IDLE_SECONDS)
                wake.clear()
                busy_since = time.monotonic()

    threading.Thread(target=run, name="paradev-progress", daemon=True).start()
    return wake


def _poll_hubs(notices: _Notices) -> bool:
    """Does one round of the progress thread, and says whether messages are still under way."""
    global _is_user_finalising
    if _is_user_finalising:  # This thread gets the GIL back only once that has returned.
        if not mpi.is_running():
            _is_user_finalising = False
            _native.cancel_exit()
        return True
    if clock.awake() > _renewal_due and _holds:  # The reading also keeps the clock going.
        _tell_of_holds()
    _native.free_idle_results()
    if _open_hubs():
        _native.avoid_files()
    notices.pass_on(_all_hubs())
    for hub in _all_hubs():
        hub.poll()
        hub.do_chores()
    for hub in _retiring[:]:
        if hub.listener_count <= 1:  # Only the group through which devices are opened is left.
            hub.say_farewell(failed=False)
        if hub.is_deserted:
            hub.close()
            _retiring.remove(hub)
    return any(hub.is_busy or hub.is_on_call for hub in _all_hubs())


class _Notices:
    """What the supervisor knows of other hosts, and MPI may not: who is dead, and who is absent."""

    def __init__(self) -> None:
        pipe = os.environ.get("PARADEV_NOTICES_FD") if launch.is_supervised() else None
        self._pipe = None if pipe is None else int(pipe)
        self._unread = b""
        self._members: dict[bytes, set[Member]] = {b"dead": set(), b"absent": set()}

    def pass_on(self, hubs: list[Hub]) -> None:
        """Gives the hubs every notice so far, since one of them may be new."""
        self._read()
        dead, absent = self._members[b"dead"], self._members[b"absent"]
        for hub in hubs if dead or absent else ():
            with hub.lock:
                hub.poll()  # A peer's last words come before the news of its end.
                for peer, process in hub.peers.items():
                    if peer == hub.own or hub.is_closed:
                        continue
                    if process.member in dead:
                        hub.declare_dead(peer)
                    elif process.member in absent:
                        hub.give_up_on(peer)

    def _read(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                *lines, self._unread = (self._unread + os.read(self._pipe, 1 << 16)).split(b"\n")
                for kind, member in map(bytes.split, lines):
                    self._members[kind].add(int(member))


def _after_fork() -> None:
    for resident in list(_residents):
        resident.disown()
    _residents.clear()
    _hubs.clear()
    _retiring.clear()
    _first_use.clear()


def _end_residents() -> bool:
    """Closes what is still open, and says whether that brought an error to light."""
    found_error = False
    for resident in reversed(list(_residents)):
        try:
            resident.end(_ending)
        except BaseException:  # After Ctrl-C too, the peers must hear of the end.
            traceback.print_exc()
            found_error = True
    return found_error


def _leave_hubs(hubs: list[Hub], failed: bool) -> bool:
    """Says farewell and waits for the peers' own. True if it is safe to finalise."""
    try:
        with shield:
            flush_output()  # Once we have said farewell, a failed peer's exit may get us killed.
            for hub in hubs:
                if hub.lobby:
                    hub.lobby.end(_ending)
                hub.say_farewell(failed, can_finalise=not _half_open)
        _await_farewells(hubs, failed)
    except (KeyboardInterrupt, SystemExit):
        pass
    except Exception:  # from another signal's handler
        traceback.print_exc()
    with shield:
        is_safe = not _half_open and all(hub.is_safe_to_finalise for hub in hubs)
        for hub in hubs:
            if hub.silent and not launch.is_supervised() and hub.survives_deaths:
                for peer in hub.silent:
                    hub.kill(peer)  # Such a launcher would wait for it.
            hub.close()
    return is_safe


def _await_farewells(hubs: list[Hub], failed: bool) -> None:
    """Waits as long as any peer works or, if this rank has failed, for the grace period."""
    vigils = [_Vigil(hub) for hub in hubs]

    def have_all_left() -> bool:
        if all(hub.is_deserted for hub in hubs):
            return True
        for vigil in vigils:
            vigil.look()
        return False

    if hubs:
        grace = clock.Deadline(launch.grace_seconds() if failed else None, hubs[0].clock.now)
        hubs[0].clock.wait_until(have_all_left, deadline=grace, longest_nap=0.02)


class _Vigil:
    """Tells the peers of a hub that still work from those that are silent.

    A peer that is awaited gets a ping now and then. A thread of its own takes each one in without
    the GIL, so only a process that is stopped or out of reach fails to answer.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._heard = [hub.clock.now()] * hub.size
        self._pings: dict[Peer, mpi.Request] = {}

    def look(self) -> None:
        hub = self._hub
        with hub.lock:
            hub.poll()
            silent = [peer for peer in hub.awaited() if self._is_silent(peer)]
            for peer in silent:
                hub.give_up_on(peer)
        if silent:
            members = [hub.peers[peer].member for peer in silent]
            launch.tell_supervisor("silent", members=members)
            logging.getLogger("paradev").warning(
                "paradev: rank %d has ended, and waits no longer for %s on %s: stopped or out of "
                "reach for %.3g s",
                hub.peers[hub.own].member,
                name_ranks(members),
                ", ".join(dict.fromkeys(hub.peers[peer].host for peer in silent)),
                hub.clock.now() - self._heard[silent[0]],
            )

    def _is_silent(self, peer: Peer) -> bool:
        hub, wire = self._hub, self._hub.wire
        if not wire:
            return False
        silence = hub.clock.now() - self._heard[peer]
        try:
            if peer not in self._pings:
                if silence > _PING_SECONDS:
                    self._pings[peer] = wire.ping(peer, PING_TAG)
                return False
            if wire.is_done(self._pings[peer]):
                del self._pings[peer]
                self._heard[peer] = hub.clock.now()
                return False
        except mpi.WireError:
            hub.declare_dead(peer)
            return False
        # After one loss, silence most likely means that a whole host has gone.
        deadline = 0 if hub.has_lost_a_peer else hub.deadlines.get(peer, 0)
        return silence > max(deadline, launch.grace_seconds(), _LEAST_PATIENCE_SECONDS)


def _open_hubs() -> list[Hub]:
    return [hub for hub in _all_hubs() if not hub.is_closed]


def _spans_the_world(hubs: list[Hub]) -> bool:
    """Says whether some hub has every process. Others may be stuck, or at work for long yet."""
    return any(hub.wire and hub.wire.is_world for hub in hubs)


def _leave_mpi() -> None:
    """Ends every hub as the user finalises MPI, which nothing may touch afterwards."""
    global _is_user_finalising
    if not (hubs := _open_hubs()):
        return
    _infer_ending(sys.exception())  # as in a `finally` block
    _end_residents()
    _leave_hubs(hubs, failed=False)
    if _wake_progress and _spans_the_world(hubs):
        _native.exit_after(_FINALISE_SECONDS, 1, _STUCK)
        _is_user_finalising = True
        _wake_progress.set()


def _infer_ending(in_flight: BaseException | None) -> None:
    if _ending is None:
        note_ending(exit_hook.uncaught_exception() if in_flight is None else in_flight)


def _at_exit() -> None:
    global _ending, _script
    try:
        if not is_forked():
            _end_process()
    finally:
        # Their frames would keep the script's globals from being finalised, and its files flushed.
        _ending = _script = None
        _release_annotations()


def _release_annotations() -> None:
    """Empties the registry and caches of `typing`, which Python never does at shutdown.

    They hold our functions and classes, whose globals lead to the ops that the script registered,
    and so would keep the script's globals from being finalised.
    """
    typing.clear_overloads()
    for clear_cache in getattr(typing, "_cleanups", ()):  # There is no public call for this.
        clear_cache()


exit_hook.take_over(_at_exit)


def _end_process() -> None:
    _infer_ending(None)
    found_error = _end_residents()
    failed = found_error or is_failure(_ending)
    if _wake_progress and mpi.is_running():
        _end_mpi(failed, found_error)
    elif failed:
        exit_hook.fail_before_opening(may_start_mpi=is_failure(_ending))
    if found_error:
        _exit_with(1)


def _end_mpi(failed: bool, found_error: bool) -> None:
    """Leaves the hubs, and then finalises, has mpi4py do so, or exits without."""
    hubs, code = _open_hubs(), _exit_code(failed)
    has_world = _spans_the_world(_all_hubs())
    if not failed:
        flush_output()
        launch.tell_supervisor("finished")
    is_safe = _leave_hubs(hubs, failed) and (has_world or not failed)
    if is_safe and (mpi.must_finalise() or found_error):
        if has_world:
            _native.exit_after(_FINALISE_SECONDS, code, _STUCK)
        mpi.finalise()
        _native.cancel_exit()
    elif is_safe:
        if has_world:  # Peers may first run exit handlers of their own.
            deadlines = [seconds for hub in hubs for seconds in hub.deadlines.values()]
            _native.exit_after_python(max([_FINALISE_SECONDS, *deadlines]), code, _STUCK)
    elif not launch.is_supervised() and any(hub.silent - hub.farewells.keys() for hub in hubs):
        _exit_with(code or 1)  # Nobody else may know that a rank has not finished.
    elif not mpi.must_finalise():
        if failed and not mpi.survives_deaths():
            mpi.abort_instead_of_finalising()
        else:
            _exit_with(code)


def _exit_with(code: int) -> None:
    """Sets the exit code, as an exit handler cannot. Python shuts down, but MPI is left as is."""
    flush_output()
    _native.exit_after_python(0, code, "")
    _native.exit_after(_FINALISE_SECONDS, code, "")  # Later handlers may wait for a lost rank.


def _exit_code(failed: bool) -> int:
    if isinstance(_ending, SystemExit) and isinstance(_ending.code, int) and _ending.code:
        return _ending.code
    return int(failed)
