"""Gives pdb, and the debuggers that are built on it, the terminal of `paradev run`.

The bootstrap loads this file into a rank's process. `launcher/debugging.py` is the other end.

    rank        "debugging", on
    supervisor  whether the rank must read its own stdin, once it is the rank's turn
    rank        "shown", with text; "input", after a prompt
    supervisor  a line of input, which is empty at the end
    rank        "debugging", off
"""

import contextlib
import functools
import io
import json
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_RUNTIME = "paradev.transport.lifetime"
_ANSWERS = int(os.environ["PARADEV_DEBUGGER_FD"])
_RANK_PID = os.getpid()


def take_over(
    debugger_class: Any, send: Callable[..., None], send_text: Callable[[str, str], None]
) -> None:
    interact, terminal = debugger_class.interaction, _Terminal(send, send_text)

    @functools.wraps(interact)
    def interaction(debugger: Any, *arguments: object) -> object:
        with contextlib.ExitStack() as stack:
            if os.getpid() == _RANK_PID:
                if runtime := sys.modules.get(_RUNTIME):
                    stack.enter_context(runtime.deadlines_held())
                if debugger.stdin is sys.__stdin__:  # A remote debugger has streams of its own.
                    stack.enter_context(terminal.lent_to(debugger))
            return interact(debugger, *arguments)

    debugger_class.interaction = interaction


class _Terminal(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, send: Callable[..., None], send_text: Callable[[str, str], None]) -> None:
        self._send, self._send_text = send, send_text
        self._turn = threading.Lock()
        self._has_own_input = False

    @contextlib.contextmanager
    def lent_to(self, debugger: Any) -> Iterator[None]:
        with self._turn, contextlib.ExitStack() as stack:
            with contextlib.suppress(BlockingIOError):  # Ctrl-C may have left an answer unread.
                os.read(_ANSWERS, 1 << 16)
            self._send(event="debugging", on=True)
            stack.callback(self._send, event="debugging", on=False)
            self._has_own_input = _answer()
            changes: list[tuple[object, str, object]] = [
                (owner, name, self) for owner in (sys, debugger) for name in ("stdin", "stdout")
            ]
            changes.append((debugger, "pyrepl_input", None))  # Python 3.15's editor needs a tty.
            for owner, name, value in changes:
                stack.callback(setattr, owner, name, getattr(owner, name, None))
                setattr(owner, name, value)
            yield

    def write(self, text: str) -> int:
        self._send_text("shown", text)
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._send(event="input")
        line: str = sys.__stdin__.readline() if self._has_own_input and sys.__stdin__ else _answer()
        return line


def _answer() -> Any:
    line = b""
    poller = select.poll()
    poller.register(_ANSWERS, select.POLLIN)
    while not line.endswith(b"\n"):
        poller.poll()
        line += os.read(_ANSWERS, 1) or b'""\n'
    return json.loads(line)
