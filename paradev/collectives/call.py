"""One collective on one rank: what was passed, and its way to the channel."""

from __future__ import annotations

import math
import numbers
import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

from paradev.collectives.description import Description
from paradev.native import _native
from paradev.process import clock
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError
from paradev.transport.channel import Streams
from paradev.values.arrays import Array
from paradev.values.nests import describe_leaves

if TYPE_CHECKING:
    from paradev.collectives.group import Group


class Origin(NamedTuple):
    """Where a call came from, if it runs elsewhere and later."""

    thread: str | None
    site: str


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise InvalidArgumentError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) > 0:
        raise InvalidArgumentError(f"timeout must be above 0 (math.inf for none), not {timeout}")
    return float(timeout)


def checked_rank(rank: object, size: int, role: str) -> int:
    if type(rank) is int and 0 <= rank < size:
        return rank
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral):
        raise InvalidArgumentError(f"{role} must be a rank, not {rank!r}")
    if not 0 <= int(rank) < size:
        raise InvalidArgumentError(f"{role} must be a rank from 0 to {size - 1}, not {rank}")
    return int(rank)


class Watch:
    """The clock of one wait. It starts when the wait stops being brief, so it is never early."""

    def __init__(self, label: str, timeout: float, number: int = 0) -> None:
        self.label, self.timeout, self.number = label, timeout, number
        self.start = clock.now()
        self.warn_after = min(60.0, timeout / 2)

    @property
    def waited(self) -> float:
        return clock.now() - self.start

    def is_warning_due(self) -> bool:
        if self.waited < self.warn_after:
            return False
        self.warn_after = math.inf
        return True


class Call:
    has_free_rows = False
    """Whether ranks may differ in the length of axis 0."""
    is_final = False
    """Whether peers may be able to complete the call without any more from this rank."""
    subject: Any = None
    """What was passed, where ranks must agree on its dtypes and shapes."""
    site: str | None = None

    def __init__(self, group: Group, kind: str, name: str | None, timeout: float | None) -> None:
        self.group, self.kind, self.name, self.timeout = group, kind, name, timeout
        self.facts: dict[str, object] = {}
        """What ranks must agree on, besides the kind, name, op and arrays."""
        self.op: str | None = None

    def check_options(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise InvalidArgumentError(f"name must be a string, not {self.name!r}")
        if self.timeout is not None:
            checked_timeout(self.timeout)

    def share(self, value: Any, *signature: str | Array | None) -> list[Any]:
        """Every rank's value, if their signatures match."""
        return list(map(pickle.loads, self.share_bytes(pickle.dumps(value, 5), *signature)))

    def share_bytes(self, data: bytes, *signature: str | Array | None) -> list[bytes]:
        return self.group.channel.share(self._begin(signature), data)

    def meet(self, *signature: str | Array | None) -> None:
        self.group.channel.share(self._begin(signature), b"")

    def reduce(self, op: str, inputs: Streams, outputs: Streams, *signature: Any) -> None:
        self.group.channel.reduce(self._begin(signature), op, inputs, outputs)

    def move(self, sends: Streams, receives: Streams) -> None:
        self.group.channel.move(0, sends, receives)

    def require(self, is_agreed: bool) -> None:
        """For a check that comes out the same on every rank."""
        if not is_agreed:
            raise _native.MismatchError

    def describe(self) -> Description:
        facts = {"collective": self.kind, "name": self.name, "op": self.op, **self.facts}
        if self.group.step is not None:
            facts["step"] = self.group.step
        shown = {key: str(value)[:200] for key, value in facts.items() if value is not None}
        leaves = None if self.subject is None else describe_leaves(self.subject)
        return Description(shown, leaves, self.site or call_site(), self.has_free_rows)

    def _begin(self, signature: tuple[str | Array | None, ...]) -> int:
        self.group.sequence.arrive(self.subject)
        # Only now, so that a late rank has still checked its arguments and can show them.
        self.group.failures.check_call()
        self.is_final = True
        if self.facts:
            signature += (repr(sorted(self.facts.items())),)
        # An express call makes the same fingerprint natively.
        return _native.fingerprint(
            self.group.sequence.salt, self.kind, self.name, self.op, *signature
        )
