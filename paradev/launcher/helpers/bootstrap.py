"""Runs a script, or `-m module`, as Python would, and tells the supervisor how it ended.

This file runs in the rank's own process. It imports no neighbour, whose name could shadow one of
the user's modules. `python -m paradev.guard` borrows its way of running a script.
"""

import atexit
import builtins
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
import types
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from typing import Any

_RANK_PID = os.getpid()
_SUPERVISOR = int(os.environ.get("PARADEV_SUPERVISOR_FD", -1))
_RUNTIME = "paradev.transport.lifetime"
# Escaped, a piece stays below PIPE_BUF, so events from other threads cannot land inside it.
_PIECE_LENGTH = 300
_HERE = os.path.dirname(__file__)

_Execute = Callable[[types.ModuleType], None]

_finalised: list[object] = []


def main() -> None:
    # Registered before any handler of the script's, so that it runs after them all.
    atexit.register(_finalize_mpi)
    _take_over_aborts()
    sys.meta_path.insert(0, _ImportWatcher())
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, _take_for_term)
    # UCX, which most MPIs load, would take HUP as a request to log more, over any handler.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        program = sys.argv[1:]
        if program[0] == "--guard":
            importlib.import_module("paradev.guard.hooks").install()
            atexit.register(release_script)
            del program[0]
        run_as_main(program)
    except BaseException as exception:
        if os.getpid() != _RANK_PID:  # A fork of the script speaks for no rank.
            raise
        exception.__traceback__ = without_our_frames(exception.__traceback__)
        code = _exit_code(exception)
        if code:
            atexit.unregister(_finalize_mpi)
            _report_failure(exception, code)
        tell_runtime(exception)
        sys.exit(code)
    if os.getpid() == _RANK_PID:
        tell_runtime(None)


def _take_for_term(number: int, frame: object) -> None:
    """Gives TERM to a script that can save on that, in place of a signal that would kill it."""
    _send(event="unhandled", number=number)
    is_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if is_blocked or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        number = signal.SIGTERM
    else:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


class _ImportWatcher:
    """Steps in when the script loads MPI or the debugger."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if (load := {"mpi4py.MPI": _load_mpi, "pdb": _load_pdb}.get(name)) is None:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, *where)):
                loader: Any = spec.loader
                loader.exec_module = functools.partial(load, loader.exec_module)
                return spec
        return None


def _take_over_aborts() -> None:
    """Makes libraries that are loaded later find the MPI_Abort of `native/abort.c`."""
    path = os.path.join(_HERE, os.pardir, os.pardir, "native", f"_native{EXTENSION_SUFFIXES[0]}")
    ctypes.CDLL(path, os.RTLD_GLOBAL)


def _load_pdb(execute: _Execute, pdb: types.ModuleType) -> None:
    execute(pdb)
    prompt = types.ModuleType("prompt")
    SourceFileLoader("prompt", os.path.join(_HERE, "prompt.py")).exec_module(prompt)
    prompt.take_over(pdb.Pdb, _send, _send_text)


def _load_mpi(execute: _Execute, mpi: types.ModuleType) -> None:
    """Shows the supervisor the start of MPI, which waits for ever for a rank that has left."""
    _start_mpi(execute, mpi)
    if not mpi.Is_initialized():
        for name in "Init", "Init_thread":
            setattr(mpi, name, functools.partial(_start_mpi, getattr(mpi, name)))


def _start_mpi(start: Callable[..., object], *arguments: object, **options: object) -> object:
    _send(event="starting", on=True)
    try:
        return start(*arguments, **options)
    finally:
        _send(event="starting", on=False)


def run_as_main(arguments: list[str]) -> None:
    # runpy's public functions would put this file back as __main__ before exit handlers ran.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    # This file was started as a script too, so it has those of them that this Python gives one.
    optional: dict[str, object] = {"__annotations__": {}, "__cached__": None}
    vars(module).update({name: optional[name] for name in optional.keys() & globals().keys()})
    vars(module).update(__builtins__=builtins)
    sys.orig_argv[1:] = arguments
    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        _search_first(os.getcwd())
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
    else:
        path = os.path.join(os.getcwd(), arguments[0])
        sys.argv[:] = arguments
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec"), vars(module))


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def without_our_frames(frames: types.TracebackType | None) -> types.TracebackType | None:
    while frames and any(frames.tb_frame.f_globals is ours for ours in (globals(), vars(runpy))):
        frames = frames.tb_next
    return frames


def _exit_code(exception: BaseException) -> int:
    if isinstance(exception, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(exception, SystemExit) and isinstance(exception.code, int | None):
        # The kernel keeps eight bits, which would turn sys.exit(256) into a success.
        return (exception.code % 256 or 1) if exception.code else 0
    return 1


def _report_failure(exception: BaseException, code: int) -> None:
    text = ""
    if isinstance(exception, SystemExit):
        if not isinstance(exception.code, int):
            text = f"{exception.code}\n"
    elif sys.excepthook is sys.__excepthook__:
        text = "".join(traceback.format_exception(exception))
    else:
        sys.excepthook(type(exception), exception, exception.__traceback__)
    _send_text("traceback", text)
    _send(event="failed", code=code, error=type(exception).__name__)


def tell_runtime(exception: BaseException | None) -> None:
    if runtime := sys.modules.get(_RUNTIME):
        runtime.note_ending(exception)


def release_script() -> None:
    """Finalises the script's objects while MPI runs, as Python would: a `__del__` may yet send.

    It frees none of them, since MPI may still be reading the buffer of a send.
    """
    if os.getpid() != _RANK_PID or "mpi4py.MPI" not in sys.modules:
        return
    cycle: list[object] = [sys.modules["__main__"]]  # so that only the collector can end them
    cycle.append(cycle)
    if runtime := sys.modules.get(_RUNTIME):
        cycle += runtime.forget_script()
    # Python too collects first, which puts each object before what it holds. Otherwise a file
    # that was opened since the last collection would be closed before its buffer is flushed.
    flags, count = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    gc.collect()
    sys.modules["__main__"] = types.ModuleType("__main__")
    del cycle
    gc.collect()
    gc.set_debug(flags)
    _finalised.extend(gc.garbage[count:])
    del gc.garbage[count:]


def _finalize_mpi() -> None:
    mpi, runtime = sys.modules.get("mpi4py.MPI"), sys.modules.get(_RUNTIME)
    if os.getpid() != _RANK_PID or mpi is None or (runtime and runtime.owns_exit()):
        return
    release_script()
    if mpi.Is_initialized() and not mpi.Is_finalized():
        _send(event="finalizing", on=True)
        mpi.Finalize()
        _send(event="finalizing", on=False)


def _send_text(event: str, text: str) -> None:
    for start in range(0, len(text), _PIECE_LENGTH):
        _send(event=event, text=text[start : start + _PIECE_LENGTH])


def _send(**event: object) -> None:
    if os.getpid() == _RANK_PID:
        os.write(_SUPERVISOR, json.dumps(event).encode() + b"\n")


if __name__ == "__main__":
    main()
