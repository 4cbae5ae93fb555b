"""Status codes, statuses, and the errors that carry them."""

from __future__ import annotations

import enum
import textwrap
import traceback
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

# The most characters of a message or a traceback that travel to other ranks.
_TEXT_LIMIT = 8000


class Code(enum.IntEnum):
    """Says why a call failed. The numbers are those of gRPC and TensorFlow.

    ```python
    device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard")
    ```
    """

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


@dataclass(frozen=True)
class Status:
    """Says how a call ended on one rank. `StatusError.statuses` has one for each rank."""

    code: Code = Code.OK
    message: str = ""
    traceback: str = ""

    @property
    def ok(self) -> bool:
        return self.code is Code.OK


class StatusError(Exception):
    """The base of paradev's errors. Each `Code` has a subclass.

    `ranks` are the culprits, and `statuses` holds one status per rank. Both are empty for a
    failure that concerns only the calling rank.

    ```python
    try:
        device.barrier()
    except paradev.StatusError as error:
        print(error.code.name, "because of ranks", error.ranks)
    ```
    """

    code: ClassVar[Code] = Code.UNKNOWN

    def __init__(
        self, message: str = "", ranks: Iterable[int] = (), statuses: Iterable[Status] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.ranks = tuple(ranks)
        self.statuses = tuple(statuses)

    def __init_subclass__(cls, code: Code | None = None, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if code is not None:
            cls.code = code
            cls.__module__ = "paradev"
            _ERROR_TYPES[code] = cls


_ERROR_TYPES: dict[Code, type[StatusError]] = {}


class CancelledError(StatusError, code=Code.CANCELLED):
    """The op was cancelled, here or on a peer."""


class UnknownError(StatusError, code=Code.UNKNOWN):
    """User code raised an exception on a peer."""


class InvalidArgumentError(StatusError, code=Code.INVALID_ARGUMENT):
    """A rank passed a bad argument, or ranks disagree about a call."""


class DeadlineExceededError(StatusError, code=Code.DEADLINE_EXCEEDED):
    """A wait ran past its timeout."""


class NotFoundError(StatusError, code=Code.NOT_FOUND):
    """The caller named something that does not exist."""


class AlreadyExistsError(StatusError, code=Code.ALREADY_EXISTS):
    """The caller tried to define a name twice."""


class PermissionDeniedError(StatusError, code=Code.PERMISSION_DENIED):
    """The caller may not do this."""


class ResourceExhaustedError(StatusError, code=Code.RESOURCE_EXHAUSTED):
    """A rank ran out of memory or of another resource."""


class FailedPreconditionError(StatusError, code=Code.FAILED_PRECONDITION):
    """The device or the environment is in no state for this call."""


class AbortedError(StatusError, code=Code.ABORTED):
    """A peer ended with an exception."""


class OutOfRangeError(StatusError, code=Code.OUT_OF_RANGE):
    """The caller went past the end of something."""


class UnimplementedError(StatusError, code=Code.UNIMPLEMENTED):
    """paradev has no implementation of this."""


class InternalError(StatusError, code=Code.INTERNAL):
    """A kernel or paradev itself broke a rule."""


class UnavailableError(StatusError, code=Code.UNAVAILABLE):
    """A peer died, or has left and is needed."""


class DataLossError(StatusError, code=Code.DATA_LOSS):
    """Data is damaged or gone."""


class UnauthenticatedError(StatusError, code=Code.UNAUTHENTICATED):
    """The caller has no valid credentials."""


def error_for(
    code: Code, message: str, ranks: Iterable[int] = (), statuses: Iterable[Status] = ()
) -> StatusError:
    """The error of the subclass that belongs to `code`."""
    return _ERROR_TYPES[code](message, ranks, statuses)


def status_of(error: BaseException) -> Status:
    """An exception as plain text, which can travel even if the exception cannot."""
    trace = clipped("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error, StatusError):
        return Status(error.code, clipped(error.message), trace)
    code = Code.UNKNOWN
    if isinstance(error, MemoryError):
        code = Code.RESOURCE_EXHAUSTED
    elif isinstance(error, KeyboardInterrupt):
        code = Code.CANCELLED
    return Status(code, clipped("".join(traceback.format_exception_only(error)).rstrip()), trace)


def clipped(text: str) -> str:
    """`text` without its middle, if it is too long to send to every rank."""
    excess = len(text) - _TEXT_LIMIT
    if excess <= 0:
        return text
    half = _TEXT_LIMIT // 2
    return f"{text[:half]} [... {excess} characters left out ...] {text[-half:]}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a reader wants them: 'rank 1', or 'ranks 0, 2-7'."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)


def ranks_by_value(values: Mapping[int, K]) -> dict[K, list[int]]:
    """The ranks that hold each value, both in the order of the ranks."""
    holders: dict[K, list[int]] = {}
    for rank in sorted(values):
        holders.setdefault(values[rank], []).append(rank)
    return holders


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that do not hold the most common value. The lowest rank wins a tie."""
    majority = max(ranks_by_value(values).values(), key=len, default=[])
    return sorted(values.keys() - majority)


class MergedFailure(NamedTuple):
    """What several ranks' failures in one call amount to."""

    ranks: list[int]
    """The ranks whose failures are the cause, in order."""
    lead: Status
    """The failure of the first of them, which gives the error its code."""
    message: str
    freed: Status
    """The status of a rank that only had to give the call up."""


def merge_failures(what: str, failures: Mapping[int, Status]) -> MergedFailure:
    """Words the failures of the call `what`, by rank, with a line for each different message.

    A cancellation usually follows from another failure, so it counts only if there is none.
    """
    ordered = sorted(failures)
    ranks = [rank for rank in ordered if failures[rank].code is not Code.CANCELLED] or ordered
    messages = ranks_by_value({rank: failures[rank].message for rank in ranks})
    lines = [f"{name_ranks(holders)}: {message}" for message, holders in messages.items()]
    freed = Status(Code.CANCELLED, f"freed because {name_ranks(ranks)} failed")
    return MergedFailure(ranks, failures[ranks[0]], f"{what} failed on " + "\n".join(lines), freed)


def quoted_traceback(rank: int, trace: str) -> str:
    """Another rank's traceback as lines to append to a message, or nothing if it is empty."""
    return trace and f"\nOn rank {rank}:\n{textwrap.indent(trace, '  | ')}"
