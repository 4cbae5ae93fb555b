from collections import deque
from collections.abc import Callable
from mmap import mmap
from types import CodeType
from typing import Any, Self, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from paradev.native._native.guard import *  # noqa: F403
from paradev.native._native.levels import *  # noqa: F403
from paradev.native._native.post import *  # noqa: F403

_Array: TypeAlias = NDArray[np.generic]
_Streams: TypeAlias = list[list[_Array]]

REGION_BYTES: int
"""The bytes of a segment that belong to one rank."""

DECLINED: object
"""The result of a call that native code leaves to Python."""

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
    pairs_thread: int
    """The same for sends and receives."""
    salt: int
    """Enters every fingerprint."""
    @property
    def turn(self) -> int:
        """How many collectives the kernel of the running op has begun."""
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
    def set_number(self, number: int, /) -> None: ...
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

def avoid_files() -> None:
    """Has this thread's polls of MPI leave requests for files alone. See native/files.c."""

def cancel_exit() -> None: ...
def record_into(rings: mmap | None, /) -> None: ...
def set_tracing(is_on: bool, /) -> None: ...
def signal_thread(pid: int, thread: int, number: int, /) -> None: ...

class Carrier:
    """The transfers of a `Channel`, which says what they promise. By itself it has one rank."""

    def __new__(cls, sequence: Sequence, /) -> Self: ...
    def share(self, fingerprint: int, data: bytes, /) -> list[bytes]:
        """Gives every rank's data."""
    def reduce(self, fingerprint: int, op: str, inputs: _Streams, outputs: _Streams, /) -> None:
        """Folds the ranks' arrays in the order that their `Topology` gives.

        One list of inputs is reduced for all, and one list per rank is reduced on that rank. An
        empty list of outputs means that this rank keeps none. An output may be its own input.
        """
    def scan(
        self, fingerprint: int, op: str, inputs: _Streams, outputs: _Streams, exclusive: bool, /
    ) -> None:
        """Folds one list over the ranks up to this one, in rank order. No ranks give zeros."""
    def move(self, sends: _Streams, receives: _Streams, /) -> None:
        """Sends each rank its list, and fills `receives[r]` from rank r. Follows a `share`.

        Ranks agree on whether they pass one list for all or one per rank. They pass one for all
        only if all receive it.
        """
    def offer(
        self, fingerprint: int, pattern: int, x: object, root: int, parts: bool, out: object, /
    ) -> Any:
        """Gives a move's result, or `DECLINED` on every rank. See native/offers.h."""

@final
class Segment(Carrier):
    """`check` is called while a transfer waits. It raises, or gives the seconds until the next."""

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
    def withdraw(self) -> None: ...
    def interrupt(self) -> None: ...
    def lags(self, rank: int, /) -> bool: ...
    def has_entered(self, rank: int, /) -> bool: ...

@final
class Express:
    """Makes a whole collective, or gives `DECLINED`. See native/express.h.

    A call that it cannot end, it leaves to `finish(error or None, record, *fields)`. The thread
    then still holds the sequence, unless the error came before the call had its number.
    """

    def __new__(cls, finish: Callable[..., object], /) -> Express: ...
    def use(self, carrier: Carrier, /) -> None: ...
    def __call__(self, record: tuple[str, int], /, *fields: object) -> Any: ...

class Ticket:
    """See native/line.c. A `join` that is not plain and prompt goes on in `self._join`."""

    line: Any
    kind: str
    fields: tuple[Any, ...]
    """The record and the fields, if the express path has issued it."""
    work: Callable[[], object] | None
    place: CodeType | str
    """The issuing code, in which it is at `offset`, or else the site."""
    offset: int
    salt: int
    result: Any
    error: BaseException | None
    is_cancelled: bool
    is_over: bool
    def __new__(cls, line: Line, kind: str, site: str, /) -> Self: ...
    def join(self, timeout: float | None = None) -> Any: ...

class Line:
    """See native/line.c. It calls `rouse`, `run_in_python` and `_note_failure` of its subclass."""

    tickets: deque[Any]
    running: Any
    """The first ticket, once the thread `runner` has taken it."""
    runner: int
    """0 while none is running."""
    is_asleep: bool
    """Whether `add` has to rouse the background thread."""
    ticket_type: type[Ticket]
    """What an express call gives with `wait=False`."""
    def __init__(self, express: Express, sequence: Sequence, tickets: deque[Any], /) -> None: ...
    def add(self, ticket: Ticket, /) -> None: ...
    def advance(self) -> bool:
        """Makes the first call on this thread, unless there is none or it must wait."""
    def pop_waiting(self) -> Any:
        """Takes the last ticket out of the line, unless it is running."""

@final
class ExpressMethod:
    """See native/express_method.c."""

    def __new__(
        cls,
        function: Callable[..., object],
        attribute: str,
        defaults: tuple[object, ...],
        keywords: tuple[str | None, ...],
        positional: bytes,
        /,
    ) -> ExpressMethod: ...

@final
class Dispatch:
    """See native/dispatch.c. It calls `function(guarded[comm.handle], comm, ...)`, or `raw`."""

    def __new__(
        cls,
        raw: Callable[..., object],
        function: Callable[..., object],
        guarded: dict[int, Any],
        marker: type,
        has_narrow_handles: bool,
        /,
    ) -> Dispatch: ...

def make_keyval(create: int, when_freed: Callable[[int], None], /) -> int:
    """Calls `MPI_Comm_create_keyval` at this address."""

@final
class Courier:
    """Makes a guarded communicator's calls, or gives `DECLINED`. See native/courier.c.

    A call that it cannot end, it leaves to `finish(error, notes, input, rest, *fields)`.
    """

    issued: int
    """How many nonblocking collectives this process has begun. It enters every note."""
    def __new__(cls, finish: Callable[..., object], /) -> Courier: ...
    def use(self, carrier: Carrier | None, /) -> None: ...
    def share(self, kind: str, note: bytes, parcel: bytes, rest: Callable[..., object], /) -> Any:
        """Gives a tuple of every rank's parcel, if the notes match and enclose them all."""
    def __call__(self, method: tuple[object, ...], /, *fields: object) -> Any: ...

# Python sets these four for native code to call.
name_of_fold: Callable[[object], str | None]
"""Names a reduction's function, or declines it."""
finish_fold: Callable[..., object]
"""Does what follows the first round of a reduction by a function."""
dumps: Callable[[object], bytes | None]
"""Pickles a value, or gives None for one that is to be left to Python."""
loads: Callable[[bytes], object]

def empty(shape: tuple[int, ...] | int, dtype: DTypeLike, /) -> NDArray[Any]:
    """Like `np.empty`, in the memory of a large result that has been freed, if one fits."""

def call_recycling(function: Callable[..., object], /, *args: object) -> object:
    """Calls a function, and all arrays that it makes get their memory as `empty`'s do."""

def terms_like(value: object, places: object, models: list[_Array], /) -> list[_Array] | None:
    """Lists a nest's leaves as arrays, or gives None unless it is plainly like `places`.

    Each integer there is a leaf's index, and the model at that index has its dtype and shape.
    """

def push_terms(
    stack: _Streams,
    terms: list[_Array],
    are_ours: bool,
    first: int,
    start: int,
    stop: int,
    count: int,
    /,
) -> None:
    """Adds the sum of the shards from `start` to `stop` to the subtrees that begin at `first`.

    Unless they `are_ours`, terms are only overwritten if nothing but their list holds them.
    """

def free_idle_results() -> int:
    """Frees the memory that no result has used for a second, and gives the bytes still kept."""

def fingerprint(salt: int, /, *facts: str | int | _Array | None) -> int:
    """A hash that is the same in every process. An array gives its shape and kernel type."""

def has_kernel(dtype: np.dtype[np.generic], op: str, /) -> bool: ...
def overlap(inputs: list[_Array], outputs: list[_Array], /) -> bool:
    """Whether an output shares memory with another output or with an input."""
