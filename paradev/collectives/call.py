"""One collective on one rank, and the series in which a device's calls stand."""

from __future__ import annotations

import enum
import math
import numbers
import pickle
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from paradev.collectives.ledger import Description, label
from paradev.collectives.line import Line, Ticket
from paradev.collectives.messenger import Messenger, View
from paradev.native import _native
from paradev.process.clock import Clock, Deadline, process_clock
from paradev.process.frames import call_site
from paradev.process.ids import Rank
from paradev.status import CancelledError, InvalidArgumentError
from paradev.transport.channels import Channel, SoloChannel, Streams
from paradev.transport.hub import Hub
from paradev.values.nests import describe_leaves


class Interruption(BaseException):
    """Leaves a call that the ledger shows to have failed."""


class Origin(NamedTuple):
    """Where a call came from, if it runs elsewhere and later."""

    thread: str | None
    site: str


class Caller(NamedTuple):
    """What only the executor knows about the calling thread."""

    is_busy: Callable[[], object] = lambda: False
    """Whether it is in a kernel, or has queued ops that its collectives must not overtake."""
    timeout: Callable[[], float | None] = lambda: None
    """The deadline that its run options set."""
    is_cancelled: Callable[[], object] = lambda: False
    """Whether the op that it runs has been cancelled."""
    has_queued: Callable[[], bool] = lambda: False
    """Whether any thread has ops queued."""


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise InvalidArgumentError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) > 0:
        raise InvalidArgumentError(f"timeout must be above 0 (math.inf for none), not {timeout}")
    return float(timeout)


def checked_rank(rank: object, size: int, role: str) -> Rank:
    if type(rank) is int and 0 <= rank < size:
        return rank
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral):
        raise InvalidArgumentError(f"{role} must be a rank, not {rank!r}")
    if not 0 <= int(rank) < size:
        raise InvalidArgumentError(f"{role} must be a rank from 0 to {size - 1}, not {rank}")
    return int(rank)


class Watch(Deadline):
    """The deadline of a wait, with its name and the time of its one warning."""

    def __init__(self, label: str, seconds: float, clock: Clock = process_clock) -> None:
        super().__init__(seconds, clock.now)
        self.label, self._warn_after = label, min(60.0, seconds / 2)

    def is_warning_due(self) -> bool:
        if self.waited < self._warn_after:
            return False
        self._warn_after = math.inf
        return True


class Phase(enum.Enum):
    """How far a call has come. An op goes to `KERNEL` and back, and any call may skip ahead."""

    ISSUED = enum.auto()
    """It has not begun."""
    PREPARING = enum.auto()
    """It is running, and no peer can complete it yet."""
    KERNEL = enum.auto()
    """It is an op, and in its kernel. That may make inner calls, which share its number."""
    TRANSFERRING = enum.auto()
    """It has been to the channel, so peers may complete it without any more from this rank."""
    FAILING = enum.auto()
    """It is settling with the peers what to raise."""
    ENDED = enum.auto()


# An enum's attributes are slow to look up, and these are on the path of every call.
ISSUED, PREPARING, KERNEL, TRANSFERRING, FAILING, ENDED = Phase


class Call:
    """All the state of one collective on this rank.

    It belongs to the thread that runs it. A collective's kernel gets it, notes what was passed,
    and moves data with `share`, `meet`, `reduce` and `move`. A `signature` is what ranks must
    agree on for that: strings, None, and arrays for their dtypes and shapes.
    """

    phase = ISSUED
    number = 0
    """Its place in the device's series, which is the same on every rank."""
    view: View
    """The ranks that it runs among, once it runs."""
    outer: Call | None = None
    """The op in whose kernel it is made."""
    op: str | None = None
    subject: object = None
    """What was passed, where ranks must agree on its dtypes and shapes."""
    out: object = None
    """The user's arrays that take the result, in a call whose result a spare may replace."""
    has_free_rows = False
    """Whether ranks may differ in the length of axis 0."""
    failure: BaseException | None = None
    """While it runs, the error that the ranks have settled on, for it or for an inner call."""
    _watch: Watch | None = None

    def __init__(
        self,
        calls: Calls,
        kind: str,
        name: str | None = None,
        timeout: float | None = None,
        origin: Origin | None = None,
        is_op: bool = False,
    ) -> None:
        self._calls, self.kind, self.name, self.timeout = calls, kind, name, timeout
        self.origin, self.is_op = origin, is_op
        self._salt = calls.sequence.salt
        self.facts: dict[str, object] = {}
        """What ranks must agree on, besides the kind, name, op and arrays."""

    @property
    def site(self) -> str:
        """The user's line that made the call."""
        return (self.origin and self.origin.site) or call_site()

    @property
    def hub(self) -> Hub:
        return self._calls.hub

    @property
    def is_rehearsal(self) -> bool:
        return self._calls.is_rehearsal

    @property
    def watch(self) -> Watch:
        """The call's deadline, which starts when a wait stops being brief, so is never early."""
        if not self._watch:
            calls = self._calls
            try:
                timeout = calls.timeout_for(self.timeout)
            except InvalidArgumentError:  # The call is failing for that, and still has to wait.
                timeout = calls.messenger.timeout
            self._watch = Watch(label(self.kind, self.number, self.name), timeout, calls.hub.clock)
        return self._watch

    def stand_for(self, ticket: Ticket) -> None:
        """Makes it belong to the site, thread and step of its issue, whenever it runs."""
        self.origin = Origin(ticket.thread, ticket.site)
        self._salt = ticket.salt

    def check_options(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise InvalidArgumentError(f"name must be a string, not {self.name!r}")
        if self.timeout is not None:
            checked_timeout(self.timeout)

    def checked_root(self, root: object, x: object) -> Rank:
        """Notes what was passed, so that an error can show it, and then checks the root."""
        self.subject, self.facts["root"] = x, root
        self.facts["root"] = checked = checked_rank(root, self.view.size, "root")
        return checked

    def enter_kernel(self, inputs: object) -> None:
        """Notes the inputs of an op, for its error and for the flight recorder."""
        self.subject = inputs
        self._calls.sequence.begin_kernel(inputs)

    def share(self, value: object, *signature: object) -> list[Any]:
        """Gives every rank's value, if their signatures match."""
        return list(map(pickle.loads, self.share_bytes(pickle.dumps(value, 5), *signature)))

    def share_bytes(self, data: bytes, *signature: object) -> list[bytes]:
        return self._calls.channel.carrier.share(self._begin_transfer(signature), data)

    def meet(self, *signature: object) -> None:
        """Waits for every rank, and checks that their signatures match."""
        self._calls.channel.carrier.share(self._begin_transfer(signature), b"")

    def reduce(self, op: str, inputs: Streams, outputs: Streams, *signature: object) -> None:
        self._calls.channel.carrier.reduce(self._begin_transfer(signature), op, inputs, outputs)

    def scan(self, op: str, inputs: Streams, outputs: Streams, *signature: object) -> None:
        """Folds over the ranks up to this one, or before it if the call's facts say "exclusive"."""
        fingerprint, is_exclusive = self._begin_transfer(signature), "exclusive" in self.facts
        self._calls.channel.carrier.scan(fingerprint, op, inputs, outputs, is_exclusive)

    def offer(self, pattern: int, x: object, root: int, parts: bool, out: object) -> Any:
        """Gives a move's result from native code, or else `DECLINED` on every rank."""
        carrier = self._calls.channel.carrier
        result = carrier.offer(self._begin_transfer(()), pattern, x, root, parts, out)
        if result is _native.DECLINED:
            self.phase = PREPARING
        return result

    def move(self, sends: Streams, receives: Streams) -> None:
        """Swaps arrays. It checks nothing, so it follows a `share` or a `meet`."""
        self._calls.channel.carrier.move(sends, receives)

    def require(self, is_agreed: bool) -> None:
        """Fails the call as a mismatch, on a check that comes out the same on every rank."""
        if not is_agreed:
            raise _native.MismatchError

    def describe(self) -> Description:
        facts = {"collective": self.kind, "name": self.name, "op": self.op, **self.facts}
        if self._salt:
            facts["step"] = self._salt - 1
        shown = {key: str(value)[:200] for key, value in facts.items() if value is not None}
        is_gather = self.kind in ("gather", "all_gather")
        leaves = None if self.subject is None else describe_leaves(self.subject, is_gather)
        return Description(shown, leaves, self.site, self.has_free_rows)

    def _begin_transfer(self, signature: tuple[Any, ...]) -> int:
        """Gives the fingerprint, which an express call makes in the same way."""
        calls = self._calls
        calls.sequence.arrive(self.subject)
        # Only now, so that a late rank has still checked its arguments and can show them.
        calls.check_running()
        self.phase = TRANSFERRING
        for fact, value in sorted(self.facts.items()):
            signature += fact, value if isinstance(value, int) else repr(value)
        return _native.fingerprint(self._salt, self.kind, self.name, self.op, *signature)


class Calls:
    """A device's series of calls on this rank, and the channel on which they run.

    Calls run one at a time, in the order of their numbers. The native `sequence` holds the number
    and the thread of the running call, since an express call advances it without Python. Only the
    `Group` begins and ends calls, under the hub's lock. Any thread may read how far they are.
    """

    def __init__(
        self,
        messenger: Messenger,
        express: _native.Express,
        run_in_python: Callable[[Ticket], object],
    ) -> None:
        self.messenger, self.hub, self._ledger = messenger, messenger.hub, messenger.ledger
        self.sequence = _native.Sequence()
        self.channel: Channel = SoloChannel(self.sequence)
        self.caller = Caller()
        self.step: int | None = None
        """The number of the step that the calls belong to."""
        self.is_rehearsal = False
        """Whether a spare makes the calls alone, and takes the members' results where it can."""
        self.running: Call | None = None
        """The innermost call that is running. An express call is none until it fails."""
        self.line = Line(messenger, self.sequence, express, run_in_python)
        self._express: Call | None = None

    @property
    def is_inside(self) -> bool:
        """Whether the calling thread is inside a call."""
        return self.sequence.holder == get_ident()

    @property
    def is_waiting(self) -> bool:
        """Whether this rank is in a collective, and not in the kernel of an op."""
        running = self.running
        return bool(self.sequence.holder) and not (running and running.phase is KERNEL)

    @property
    def has_pending(self) -> bool:
        """Whether ops are under way beside what the user's threads wait for."""
        return bool(self.line.tickets and not self.line.is_awaited) or self.caller.has_queued()

    @property
    def finished(self) -> int:
        """The number of the last call that has ended."""
        return self.sequence.number - bool(self.sequence.holder)

    def current(self) -> Call:
        """The running call. An express one gets its `Call` here, when it first has to wait."""
        if self.running:
            return self.running
        now = self.sequence
        if not self._express or self._express.number != now.number:
            self._express = Call(self, now.kind or "", now.name, now.timeout)
            self._express.number, self._express.phase = now.number, TRANSFERRING
            self._express.view = self.messenger.view
            if ticket := self.line.running:
                self._express.stand_for(ticket)
        return self._express

    def begin(self, call: Call) -> bool:
        """Has the calling thread run a call, unless one is running."""
        if not self.sequence.take(call.kind, call.name, call.timeout):
            return False
        call.number, call.view, call.phase = self.sequence.number, self.messenger.view, PREPARING
        self.running = call
        return True

    def end(self, call: Call) -> None:
        # An error's traceback refers to the call, which must not keep it and its arrays alive.
        call.phase, call.failure = ENDED, None
        self.running = self._express = None
        self.sequence.holder = 0
        self._ledger.forget_reports_before(self.sequence.number + 1)

    def begin_epoch(self) -> None:
        """Drops what has to do with the old numbers."""
        self._express = None
        self.line.drop_all("had not begun when the device began a new epoch")

    def timeout_for(self, timeout: object) -> float:
        """The deadline of a wait by the calling thread, which has passed this `timeout=`."""
        if timeout is None:
            return self.caller.timeout() or self.messenger.timeout
        return checked_timeout(timeout)

    def check_running(self) -> None:
        """Leaves the running call if the ledger shows that it has failed."""
        ledger, number = self._ledger, self.sequence.number
        if ledger.reports(number) or (ledger.stoppages and ledger.stoppage(number)):
            raise Interruption

    def check_cancelled(self) -> None:
        self.messenger.check_open()
        ticket = self.line.own_turn
        if ticket.is_cancelled if ticket else self.caller.is_cancelled():
            raise CancelledError("the op was cancelled")

    def place_of(self, rank: Rank) -> str:
        """Says where a rank that cannot be asked was last known to be."""
        sequence = self.sequence
        last = label(sequence.kind, sequence.number, sequence.name)
        if self.is_inside and not self.channel.has_entered(rank):
            last = label(sequence.previous_kind, sequence.number - 1, sequence.previous_name)
        where = "no collective yet" if last.startswith("None ") else f"last known op {last}"
        return f"host {self.hub.peers[self.messenger.view.peers[rank]].host}, {where}"
