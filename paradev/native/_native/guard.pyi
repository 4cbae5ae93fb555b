from collections.abc import Callable
from typing import Any

def guard_mpi4py(
    path: str,
    make_watcher: Callable[[str, list[tuple[Any, ...]]], object],
    own_error: type[Exception],
    has_narrow_handles: bool,
    any_source_any_tag_and_no_rank: tuple[int, int, int],
    source_offset: int,
    packed_type: int,
    stand_in: int,
    selfish_seconds: float,
    /,
) -> bool:
    """Puts our layer between mpi4py's extension and MPI, for good. False if that cannot be done.

    A watcher has `check()`, `glance()` for a test or probe that has found nothing, and
    `explain(code)` for an error of MPI's. Each may raise.
    """

def cover_communicator(handle: int, serial: int, members: bytes, /) -> None:
    """Guards a communicator's calls, or for serial 0 stops. `members` must never be freed."""

def own_request(handle: int, role: int, owner: object, name: str | None, /) -> None:
    """Keeps `owner` until the request is freed. It must keep `name` alive."""

def known_requests() -> list[tuple[Any, ...]]:
    """Gives the fields of an `Operation` for each, without its owner."""

def known_loose_ends() -> list[tuple[Any, ...]]:
    """The same for buffered sends and freed requests, whose handles mean nothing."""

def is_request_done(handle: int, /) -> bool:
    """Asks MPI past the guard. One that has failed is done."""

def unseen_library() -> str | None:
    """Names another library that can send or receive through MPI."""

def stop_other_waits() -> None:
    """Keeps daemon threads in their waits for good, since a test would abort once MPI has ended."""
