"""Nonblocking and persistent collectives, which stay MPI's.

A nonblocking call sends its note by an `Iallgather` just before, and waits for nothing. Its request
does not complete until the notes have been judged. A persistent call is checked when it is made.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from paradev.collectives.failures.proof import Scope, Wait
from paradev.collectives.ledger import label
from paradev.guard import checks, claims, waits
from paradev.guard.checks import NOTE, UNREAD, Claim
from paradev.guard.communicators import Guarded
from paradev.guard.company import Meeting
from paradev.guard.patches import guards, raw
from paradev.native import _native
from paradev.process.clock import Deadline
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError

_PATIENCE_SECONDS = 2.0
_Iallgather = raw(MPI.Comm, "Iallgather")


class Persistent:
    """A collective in a series whose calls every member counts. `waits` follows its request."""

    def __init__(self, guarded: Guarded, kind: str, scope: Scope) -> None:
        self.guarded, self.kind, self._scope = guarded, kind, scope
        self._number = 0

    @property
    def label(self) -> str:
        return label(self.kind, self._number, None)

    def start(self) -> None:
        self._number += 1
        self.guarded.count(self._scope, self._number)

    def is_checked(self) -> bool:
        return True

    def check(self) -> None:
        self.guarded.check_series(self._scope, self._number, self.label)

    def wait(self) -> Wait:
        members, place = self.guarded.members, (self._number, 0)
        return Wait(self._scope, members, 0, self.label, call_site(), place)


class Nonblocking(Persistent):
    """Its state changes under the hub's lock, since any thread may test a request.

    If the notes do not match, the ranks meet to show each other their claims. So do those of an
    intercommunicator at once, since an `Iallgather` would give them only the other side's notes.
    """

    def __init__(self, guarded: Guarded, comm: MPI.Comm, kind: str, claim: Claim) -> None:
        super().__init__(guarded, kind, guarded.nonblocking_scope)
        claim.facts = {"collective": kind, **claim.facts}
        self._claim: Claim | None = claim
        self._site, self._note = call_site(), claim.note(guarded)
        self._notes = bytearray(NOTE.size * len(guarded.members))
        self._request: MPI.Request | None = None
        self._meeting: Meeting | None = None
        self._error: InvalidArgumentError | None = None
        self._number = guarded.express.issued = guarded.express.issued + 1
        self._key = _native.fingerprint(guarded.key, self._number)
        guarded.count(self._scope, self._number)
        if guarded.is_inter:
            self._tell()
        else:
            guarded.company.standby[self._key] = self._tell
            self._request = _Iallgather(comm, self._note, self._notes)

    def is_checked(self) -> bool:
        if self._claim:
            with self.guarded.hub.lock:
                self._advance()
        if self._error:
            raise InvalidArgumentError(self._error.message, self._error.ranks)
        return not self._claim

    def check(self) -> None:
        super().check()
        if self._meeting:
            self.guarded.check_peers(self._meeting.missing(), self.label)

    def _advance(self) -> None:
        try:
            if self._request and self._request.Test():
                starts = range(0, len(self._notes), NOTE.size)
                if checks.judge(self._notes[at : at + NOTE.size] for at in starts) is None:
                    self._tell()
                else:
                    self.guarded.company.standby.pop(self._key, None)
                    self._claim = None
        except MPI.Exception:  # A member has died, which `check` will say.
            self._request = None
        if self._meeting and not self._meeting.is_over:
            self.guarded.hub.poll()

    def _tell(self) -> None:
        company = self.guarded.company
        company.standby.pop(self._key, None)
        if self._claim and not self._meeting:
            own = self._note, checks.account_of(self.kind, self._claim, self._site, self._number)
            self._meeting = company.join(self._key, self.guarded.members, own, self._hear_all)

    def _hear_all(self, told: dict[int, Any]) -> None:
        notes, accounts = zip(*told.values(), strict=True)
        if checks.judge(notes) is None:
            self._error = checks.mismatch_error(self.guarded, self.label, list(accounts))
        self._claim = None


def issue(
    guarded: Guarded,
    comm: MPI.Comm,
    kind: str,
    claim: Claim | None,
    start: Callable[[], MPI.Request],
) -> MPI.Request:
    """Begins a nonblocking collective. Without a claim, mpi4py first gets its chance to refuse."""
    guarded.note_use()
    request = None if claim else start()
    _reap(guarded)
    pending = Nonblocking(guarded, comm, kind, claim or Claim(flags=UNREAD))
    guarded.unchecked.append(pending)
    request = start() if request is None else request
    try:
        waits.follow(request, pending)
    except MPI.Exception:  # It has met a peer's call that does not fit, which the check will name.
        clock = guarded.hub.clock
        clock.wait_until(pending.is_checked, deadline=Deadline(_PATIENCE_SECONDS, clock.now))
        raise
    return request


def _reap(guarded: Guarded) -> None:
    """Lets go of the checks that are over, also of requests that no guarded wait will see."""
    while guarded.unchecked:
        with contextlib.suppress(InvalidArgumentError):
            if not guarded.unchecked[0].is_checked():
                return
        guarded.unchecked.popleft()


def _guard(name: str) -> None:
    cls, nonblocking, persistent = claims.class_of(name), f"I{name.lower()}", f"{name}_init"
    start, make = raw(cls, nonblocking), raw(cls, persistent)
    argument_count = len(inspect.signature(claims.READERS[name]).parameters) - 2

    @guards(cls, nonblocking)
    def begin(guarded: Guarded, comm: MPI.Comm, *args: Any, **kwargs: Any) -> MPI.Request:
        claim = claims.read(name, guarded, comm, args, kwargs)
        return issue(guarded, comm, nonblocking, claim, lambda: start(comm, *args, **kwargs))

    @guards(cls, persistent)
    def init(guarded: Guarded, comm: MPI.Comm, *args: Any, **kwargs: Any) -> MPI.Prequest:
        without_info = {key: value for key, value in kwargs.items() if key != "info"}
        claim = claims.read(name, guarded, comm, args[:argument_count], without_info)
        request: MPI.Prequest | None = None if claim else make(comm, *args, **kwargs)
        checks.check(guarded, persistent, claim or Claim(flags=UNREAD))
        scope = guarded.key, guarded.group.sequence.number
        guarded.count(scope, 0)
        request = make(comm, *args, **kwargs) if request is None else request
        waits.follow(request, Persistent(guarded, persistent, scope))
        return request


for _name in claims.READERS:
    _guard(_name)
