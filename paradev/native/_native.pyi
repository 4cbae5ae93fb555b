from collections.abc import Callable
from mmap import mmap
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[np.generic]

REGION_BYTES: int
"""The bytes of a segment that belong to one rank."""

FRAME_HEADER_BYTES: int
"""Where the payload of a link's frame begins."""

class MismatchError(Exception):
    """Ranks posted different fingerprints. Every rank that sees it raises this."""

@final
class Sequence:
    """A device's place in its series of calls."""

    number: int
    """Of the running call, or else of the last."""
    holder: int
    """The thread that is inside a call, or 0. Setting it to 0 ends the call."""
    device: int
    """With `ranks`, lets a trace match a call's records from all ranks."""
    ranks: int
    express_thread: int
    """The one thread whose calls may skip Python, or 0."""
    salt: int
    """Enters every fingerprint."""
    @property
    def kind(self) -> str | None: ...
    @property
    def name(self) -> str | None: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def previous_kind(self) -> str | None: ...
    @property
    def previous_name(self) -> str | None: ...
    def take(self, kind: str, name: str | None, timeout: float | None, /) -> bool:
        """Starts the next call on this thread, unless one is running."""
    def begin_kernel(self, inputs: object, /) -> None:
        """Records that the call is an op. The methods below serve only the recorder, too."""
    def begin_inner(self, kind: str, name: object, /) -> None: ...
    def end_inner(self) -> None: ...
    def arrive(self, value: object, /) -> None:
        """This rank is ready for its peers, with this input."""
    def fail(self) -> None: ...

@final
class Span:
    """A record that begins now. See native/recorder.h."""

    def __new__(
        cls, category: int, kind: str, name: object, number: int, value: object, /
    ) -> Span: ...
    def arrive(self) -> None: ...
    def describe(self, value: object, /) -> None: ...
    def end(self, failed: bool, /) -> None: ...
    def __enter__(self) -> Span: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Shield:
    """See `paradev.process.shielding`."""

    @property
    def is_up(self) -> bool:
        """Whether the calling thread is in a block."""
    def admit(self) -> None:
        """Runs the handlers that wait."""
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Lock:
    """Reentrant, and its block is shielded. No signal ends a wait for it."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Pulse:
    """A thread that restarts persistent receives as they complete, and needs no GIL.

    It takes the addresses of `MPI_Start`, of `MPI_Test` and of the requests, which are active.
    """

    def __new__(cls, start: int, test: int, requests: list[int], /) -> Pulse: ...
    def stop(self) -> None: ...

def exit_after(seconds: float, code: int, words: str, /) -> None:
    """Prints the words and ends the process then, whoever holds the GIL, unless called again."""

def exit_after_python(seconds: float, code: int, words: str, /) -> None:
    """The same, from when the interpreter has shut down, and before mpi4py finalises MPI."""

def cancel_exit() -> None: ...
def record_into(rings: mmap | None, /) -> None: ...
def set_tracing(is_on: bool, /) -> None: ...
def signal_thread(pid: int, thread: int, number: int, /) -> None: ...

@final
class Segment:
    """See `Channel` for the transfers.

    `check` is called while they wait. It raises, or gives the seconds until its next call.
    """

    def __new__(
        cls,
        descriptor: int,
        seats: int,
        crowded: bool,
        sequence: Sequence,
        check: Callable[[], float],
        /,
    ) -> Segment: ...
    def seat(self, seats: list[int], rank: int, /) -> None:
        """Gives each rank its region. Comes before any transfer."""
    def express_all_reduce(
        self, x: object, op: object, out: object, name: object, timeout: object, /
    ) -> Any:
        """A whole call, or NotImplemented. On failure the thread is left holding the sequence."""
    def express_rows(self, kind: str, x: object, name: object, timeout: object, /) -> Any:
        """The same for all_gather and all_to_all."""
    def share(self, fingerprint: int, data: bytes, /) -> list[bytes]: ...
    def reduce(
        self,
        fingerprint: int,
        op: str,
        inputs: list[list[_Array]],
        outputs: list[list[_Array]],
        /,
    ) -> None: ...
    def move(
        self,
        fingerprint: int,
        sends: list[list[_Array]],
        receives: list[list[_Array]],
        /,
    ) -> None: ...
    def withdraw(self) -> None: ...
    def interrupt(self) -> None: ...
    def lags(self, rank: int, /) -> bool: ...
    def has_entered(self, rank: int, /) -> bool: ...

@final
class Reducer:
    """The reductions of a `TwoLevelChannel`. It takes a `Link`, and a `Route` at the end."""

    def __new__(
        cls,
        sequence: Sequence,
        segment: Segment | None,
        link: object,
        ranks: int,
        neighbours: list[int],
        local_rank: int,
        lanes: int,
        stand_in: int | None,
        stands_in_for: int | None,
        partners: list[tuple[int, bool]],
        /,
    ) -> Reducer: ...
    def express_all_reduce(
        self, x: object, op: object, out: object, name: object, timeout: object, /
    ) -> Any: ...
    def reduce(
        self,
        fingerprint: int,
        op: str,
        inputs: list[list[_Array]],
        outputs: list[list[_Array | None]],
        /,
    ) -> None: ...

def fingerprint(salt: int, /, *facts: str | _Array | None) -> int:
    """A hash that is the same in every process. An array gives its shape and kernel type."""

def has_kernel(dtype: np.dtype[np.generic], op: str, /) -> bool: ...
def overlap(inputs: list[_Array], outputs: list[_Array], /) -> bool:
    """Whether an output shares memory with an input or with another output."""
