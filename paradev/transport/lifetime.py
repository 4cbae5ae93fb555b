"""The hubs of this process, and how it ends.

MPI's finalisation waits for every live process and may hang after a death. So a process first
says farewell to its peers, and finalises only when all have answered and none was lost.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

from paradev.native import _native
from paradev.process import clock, launch, torchrun
from paradev.process.shielding import shield
from paradev.status import FailedPreconditionError
from paradev.transport import early_failure, leaving, mpi
from paradev.transport.hub import Hub
from paradev.transport.notices import Notices
from paradev.transport.peers import share_blas_threads
from paradev.transport.progress import ProgressThread

_FINALISE_SECONDS = 30
_STUCK = "paradev: MPI_Finalize did not return, since some rank is lost, stopped or out of reach\n"
# A hold lapses unless it is renewed, so a holder that is frozen or cut off holds up nobody.
_HOLD_SECONDS, _RENEWAL_SECONDS = 5.0, 1.0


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
_progress: ProgressThread | None = None
_ending: BaseException | None = None
_script: FrameType | None = None
_pid: int | None = None  # of the process in which the hubs were made
_holds: set[object] = set()
_renewal_due = 0.0
_is_user_finalising = False


def hub_for(comm: object, timeout: float) -> Hub:
    """The hub of a communicator or, for None, of the world. Collective the first time."""
    global _progress
    if is_forked():
        raise FailedPreconditionError("a forked child of a rank cannot open a device")
    if comm is None:
        torchrun.check_world()
    parent = None
    with _opening:
        if comm is not None:
            parent = mpi.checked_communicator(comm)
        if comm is not None or launch.is_launched() or mpi.is_running():
            world = mpi.start()
            parent = world if parent is None else parent
        _install_hooks()
        if parent is not None and not _progress:
            _progress = ProgressThread(functools.partial(_poll_hubs, Notices()))
            mpi.when_finalising(_leave_mpi)
    key = None if parent is None else parent.handle
    with _first_use.setdefault(key, threading.RLock()):
        if key not in _hubs:
            _hubs[key] = _connect(parent, key, timeout)
        return _hubs[key]


def _connect(comm: mpi.Communicator | None, key: int | None, timeout: float) -> Hub:
    hub = Hub()
    if comm is not None and _progress:
        _half_open.append(hub)
        hub.connect(comm, timeout)
        _half_open.remove(hub)
        hub.needs_polling = _progress.wake
        # This runs inside an MPI call, so it leaves the work to the progress thread.
        mpi.when_freed(comm, lambda: _retiring.append(_hubs.pop(key)))
    share_blas_threads(list(hub.neighbours.values()))
    return hub


def is_forked() -> bool:
    return _pid not in (None, os.getpid()) and _progress is not None


def enrol(resident: Resident) -> None:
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
    """Whether this module decides if MPI is finalised."""
    return _progress is not None


def is_failure(ending: BaseException | None) -> bool:
    if isinstance(ending, SystemExit):
        return ending.code not in (None, 0)
    return ending is not None and not isinstance(ending, GeneratorExit)


def where_script_ended() -> str:
    """For `sys.exit` outside a device's block, whose exception Python shows to no hook."""
    return "".join(traceback.format_stack(_script, limit=1)).rstrip() if _script else ""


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


def _poll_hubs(notices: Notices) -> bool:
    global _is_user_finalising
    if _is_user_finalising:  # This thread gets the GIL back only once that has returned.
        if not mpi.is_running():
            _is_user_finalising = False
            _native.cancel_exit()
        return True
    if clock.awake() > _renewal_due and _holds:  # The reading also keeps the clock going.
        _tell_of_holds()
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
    return any(hub.is_busy for hub in _all_hubs())


def _after_fork() -> None:
    for resident in list(_residents):
        resident.disown()
    _residents.clear()
    _hubs.clear()
    _retiring.clear()
    _first_use.clear()


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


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
            _flush()  # Once we have said farewell, a failed peer's exit may get us killed.
            for hub in hubs:
                if hub.lobby:
                    hub.lobby.end(_ending)
                hub.say_farewell(failed, can_finalise=not _half_open)
        leaving.await_farewells(hubs, failed=failed)
    except (KeyboardInterrupt, SystemExit):
        pass
    except Exception:  # from another signal's handler
        traceback.print_exc()
    with shield:
        is_safe = not _half_open and all(hub.is_safe_to_finalise for hub in hubs)
        for hub in hubs:
            if hub.silent and not launch.is_supervised() and mpi.survives_deaths():
                for peer in hub.silent:
                    hub.kill(peer)  # Such a launcher would wait for it.
            hub.close()
    return is_safe


def _open_hubs() -> list[Hub]:
    return [hub for hub in _all_hubs() if not hub.is_closed]


def _spans_the_world(hubs: list[Hub]) -> bool:
    """If not, ranks outside our communicators may be stuck, or at work for a long time yet."""
    return any(hub.wire and hub.wire.is_world for hub in hubs)


def _leave_mpi() -> None:
    """The user is finalising MPI, and nothing of ours may touch it afterwards."""
    global _is_user_finalising
    if not (hubs := _open_hubs()):
        return
    _infer_ending(sys.exception())  # as in a `finally` block
    _end_residents()
    _leave_hubs(hubs, failed=False)
    if _progress and _spans_the_world(hubs):
        _native.exit_after(_FINALISE_SECONDS, 1, _STUCK)
        _is_user_finalising = True
        _progress.wake.set()


def _infer_ending(in_flight: BaseException | None) -> None:
    if _ending is None:
        note_ending(_uncaught_exception() if in_flight is None else in_flight)


def _uncaught_exception() -> BaseException | None:
    """Python leaves it in `sys`, whoever has replaced `sys.excepthook`."""
    trace = getattr(sys, "last_traceback", None)
    # pytest and prompts put exceptions there too, which have ended nothing.
    if trace is None or trace.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value


@atexit.register
def _at_exit() -> None:
    global _ending, _script
    try:
        if not is_forked():
            _end_process()
    finally:
        # Their frames would keep the script's globals from being finalised, and its files flushed.
        _ending = _script = None


def _end_process() -> None:
    _infer_ending(None)
    found_error = _end_residents()
    failed = found_error or is_failure(_ending)
    if _progress and mpi.is_running():
        _end_mpi(failed, found_error)
    elif failed and launch.is_launched() and mpi.is_running() and not mpi.must_finalise():
        mpi.abort_instead_of_finalising()  # Peers may be waiting to open their first device.
    elif is_failure(_ending) and launch.is_launched() and not mpi.is_running():
        _flush()
        early_failure.meet_peers()
    if found_error:
        _exit_with(1)


def _end_mpi(failed: bool, found_error: bool) -> None:
    hubs, code = _open_hubs(), _exit_code(failed)
    has_world = _spans_the_world(_all_hubs())
    if not failed:
        _flush()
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
    """Lets Python shut down, but not mpi4py finalise MPI. An exit handler has no other way to
    change the exit code."""
    _flush()
    _native.exit_after_python(0, code, "")
    _native.exit_after(_FINALISE_SECONDS, code, "")  # Later handlers may wait for a lost rank.


def _exit_code(failed: bool) -> int:
    if isinstance(_ending, SystemExit) and isinstance(_ending.code, int) and _ending.code:
        return _ending.code
    return int(failed)
