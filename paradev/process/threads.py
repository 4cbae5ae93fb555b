"""Remembers the threads that have used a device, since any of them may do so again."""

import threading

# By ident, as native code knows them: it lets a thread that inherits one skip Python.
_users: set[int] = set()

unattended: set[object] = set()
"""A worker's lanes whose controller, which it cannot see, is free to send other work meanwhile."""


def note_user() -> None:
    """Notes that the calling thread uses a device."""
    if threading.get_ident() not in _users and not _is_executor(threading.current_thread()):
        _users.add(threading.get_ident())


def other_users(idle: set[int]) -> list[str]:
    """Names those that still run, but for the calling thread and those with these idents."""
    idents = _users - idle - {threading.get_ident()}
    others = [thread for thread in threading.enumerate() if thread.ident in idents]
    return [thread.name for thread in others if thread.is_alive() and not _is_executor(thread)]


def _is_executor(thread: threading.Thread) -> bool:
    """Such a thread acts only for a pending op, and those are counted apart."""
    return thread.name.startswith("paradev-executor")
