"""Decides whether a long wait for MPI's messages or requests goes on, or a loop of polls."""

from __future__ import annotations

import functools
import inspect
import linecache
import logging
import os
import re
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

from mpi4py import MPI

from paradev.collectives.call import Watch
from paradev.collectives.failures.proof import Wait
from paradev.collectives.ledger import Manner
from paradev.guard.accounts import SCOPE, Accounts, by_hub, other_thread
from paradev.guard.operations import Collective, Communicator, Operation, Role
from paradev.process.clock import Deadline
from paradev.process.frames import is_ours
from paradev.process.ids import Peer
from paradev.status import StatusError, name_ranks

# What a peer sent before it ended gets this long to be received.
_GRACE_SECONDS = 0.2
# MPI may know of a death this long before the hub does.
_NEWS_SECONDS = 1.0
# A wait this long asks for the accounts that its testimony will need.
_LASTING_SECONDS = 0.2
_WARNING_SECONDS = 5.0

_NAMING_A_PEER = (Role.SENDS, Role.RECEIVES, Role.PROBES)
_SURE_LOSSES = (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING)
_POSSIBLE_LOSSES = (*_SURE_LOSSES, MPI.ERR_IN_STATUS, MPI.ERR_OTHER, MPI.ERR_INTERN)
_MPI4PY = os.path.dirname(MPI.__file__) + os.sep
_METHOD = re.compile(
    r"\.([sr]?send|recv|sendrecv(?:_replace)?|i?m?probe|(?:wait|test)(?:all|any|some)?)\(",
    re.IGNORECASE,
)
_SEND_ADVICE = "A send may wait until it is received. Use Sendrecv, or post an Irecv first."
_RECEIVE_ADVICE = "Send before you receive, and match each message's communicator and tag."
_ORDER_ADVICE = "Every rank must begin a collective before any rank's wait for it ends."

Needs = dict[Peer, list[Operation]]
"""The peers of which any one could end a wait, each with the operations by which it could."""


class Watcher:
    """One wait of one thread. Native code calls it every few hundredths of a second.

    `Waitall` is watched as a series of waits for one request each, which finds every deadlock in
    the end. Any other call ends with the first of its operations. A *poll*, which is a test or a
    probe that returns at once, gets a watcher for a single `glance`.
    """

    def __init__(self, call: str, fields: list[tuple[Any, ...]]) -> None:
        null = MPI.REQUEST_NULL.handle
        ops = [op for op in map(Operation._make, fields) if op.handle != null or op.role]
        self._call = call
        self._ops = deque(sorted(ops, key=lambda op: (op.role == Role.UNKNOWN, op.role)))
        self._collectives: list[Collective] = [op.owner for op in ops if op.role == Role.FOLLOWED]
        self._watches: dict[Accounts, Watch] = {}
        self._asked: set[Peer] = set()
        self._grace: Deadline | None = None
        self._has_warned = False

    def check(self) -> None:
        """Raises if the wait is to end. Signal handlers get their turn too."""
        if self._ops and self._ops[0].role == Role.POLLED:
            self._ops[0].owner()
            return
        for collective in self._collectives:
            collective.is_checked()
            collective.check()
        ops = self._awaited()
        for accounts, communicators in _concerned(ops).items():
            self._check_among(accounts, communicators, ops)

    def glance(self) -> bool:
        """Raises if a poll has found nothing after a failure. Says whether any rank has ended."""
        if not any(each.world.group.ledger.departures for each in _concerned(list(self._ops))):
            return False
        for collective in self._collectives:
            collective.check()
        ops = self._awaited()
        for accounts, communicators in _concerned(ops).items():
            self._glance_among(accounts, _members(communicators), ops)
        return True

    def explain(self, code: int) -> None:
        """Raises our own error in place of MPI's, if that comes from a peer's death."""
        if (kind := MPI.Get_error_class(code)) not in _POSSIBLE_LOSSES:
            return
        ops = list(self._ops)
        for accounts, communicators in _concerned(ops).items():
            hub, members = accounts.world.hub, _members(communicators)
            news = Deadline(_NEWS_SECONDS if kind in _SURE_LOSSES else 0, hub.clock.awake)
            accounts.world.group.messenger.wait_until(
                functools.partial(_has_news, hub.dead, members, news)
            )
            if dead := hub.dead & members:
                raise _departure_error(accounts, dead, self._label(ops))

    def _awaited(self) -> list[Operation]:
        """Gives the operations of which the first to complete would take the wait further."""
        ops = self._ops
        if not self._call.endswith("all"):  # An idle persistent request ends no wait for several.
            return [op for op in ops if len(ops) == 1 or not _is_past(op)]
        while len(ops) > 1 and (_is_past(ops[0]) or _is_checked(ops[0])):
            ops.popleft()
        return [ops[0]] if ops and not _is_past(ops[0]) else []

    def _check_among(
        self, accounts: Accounts, communicators: Collection[Communicator], ops: list[Operation]
    ) -> None:
        world, members = accounts.world, _members(communicators)
        hub, failures = world.hub, world.group.failures
        if not (watch := self._watches.get(accounts)):
            seconds = min(communicator.group.timeout for communicator in communicators)
            watch = self._watches[accounts] = Watch("", seconds, hub.clock)
        hub.poll()
        if accounts.verdict and accounts.verdict[0] is watch:
            raise world.explained(failures.deadlock_error(accounts.verdict[1]))

        needs = _needs(accounts, ops)
        staying = self._check_departures(accounts, members, needs, ops)
        if watch.has_passed:
            watch.label = self._label(ops)
            suspects = sorted(set(staying or members) - {hub.own}) or [hub.own]
            raise world.explained(failures.overdue_error(watch, suspects))
        if staying:
            describe = functools.partial(self._describe, accounts, staying, ops)
            accounts.detector.attend(watch, describe)
        elif len(ops) == 1 and ops[0].role == Role.FOLLOWED:
            accounts.detector.attend(watch, functools.partial(self._describe_collective, ops))
        if watch.waited > _LASTING_SECONDS:
            accounts.subscribe(staying.keys() - self._asked)
            self._asked.update(staying)
        if watch.waited > _WARNING_SECONDS and staying:
            self._warn_if_deserted(accounts, staying, ops)

    def _check_departures(
        self, accounts: Accounts, members: set[Peer], needs: Needs, ops: list[Operation]
    ) -> Needs:
        """Raises for a member's failure, or if all that are needed are gone. Gives the others."""
        gone, failed = _departures(accounts)
        staying = {
            peer: ways
            for peer, ways in needs.items()
            if peer not in failed and (peer not in gone or accounts.may_outlast(peer, ways))
        }
        if not (culprits := _culprits(accounts, failed & members, set(needs), set(staying), ops)):
            self._grace = None
        elif not self._grace:
            self._grace = Deadline(_GRACE_SECONDS, accounts.world.hub.clock.awake)
        elif self._grace.has_passed:
            causes = culprits | (failed - accounts.reported)
            raise _departure_error(accounts, causes, self._label(ops))
        return staying

    def _glance_among(self, accounts: Accounts, members: set[Peer], ops: list[Operation]) -> None:
        """A rank that left in good order fails no poll, which may be for an optional message."""
        hub, needed = accounts.world.hub, set(_needs(accounts, ops))
        gone, failed = _departures(accounts)
        now = hub.clock.awake()
        missed = {peer: now - accounts.missed_since.setdefault(peer, now) for peer in gone}
        culprits = _culprits(accounts, failed & members, needed, needed - failed, ops)
        if any(missed[peer] > _GRACE_SECONDS for peer in culprits):
            causes = culprits | (failed - accounts.reported)
            raise _departure_error(accounts, causes, self._label(ops))
        sources = needed - {hub.own}
        is_deserted = sources and all(missed.get(peer, 0) > _WARNING_SECONDS for peer in sources)
        if is_deserted and not accounts.has_warned_of_polls:
            accounts.has_warned_of_polls = True
            self._warn(accounts, ops, sources, "still polls for %s, which has ended")

    def _warn_if_deserted(self, accounts: Accounts, staying: Needs, ops: list[Operation]) -> None:
        departures = accounts.world.group.ledger.departures
        if not self._has_warned and all(peer in departures for peer in staying):
            self._has_warned = True
            self._warn(
                accounts, ops, staying, "waits for %s, which ended with a transfer left open"
            )

    def _warn(
        self, accounts: Accounts, ops: list[Operation], peers: Collection[Peer], words: str
    ) -> None:
        ranks = name_ranks(accounts.world.hub.peers[peer].member for peer in peers)
        logging.getLogger("paradev").warning(
            "paradev: %s at %s %s", self._label(ops), _call_site()[0], words % ranks
        )

    def _describe(self, accounts: Accounts, needs: Needs, ops: list[Operation]) -> Wait:
        hub, first = accounts.world.hub, ops[0]
        ranks = sorted(_members(_concerned(ops).get(accounts, ())))
        arrived = {peer: accounts.holding(peer, ways) for peer, ways in needs.items()}
        advice = _SEND_ADVICE if first.role == Role.SENDS else _RECEIVE_ADVICE
        if first.role != Role.SENDS and (stray := first.stray_message()):
            own, sender = hub.peers[hub.own].member, hub.peers[stray[0]].member
            advice += f"\nRank {own} has an unread message from rank {sender} with tag {stray[1]}."
        return Wait(SCOPE, ranks, 0, self._label(ops), _call_site()[0], None, arrived, advice)

    def _describe_collective(self, ops: list[Operation]) -> Wait:
        wait: Wait = ops[0].owner.wait()
        return wait._replace(label=self._label(ops), site=_call_site()[0], advice=_ORDER_ADVICE)

    def _label(self, ops: list[Operation]) -> str:
        """Names the call as the user has, since MPI is only told that a `recv` is a probe."""
        written = _METHOD.findall(_call_site()[1])
        call = written[0] if len(written) == 1 else self._call
        first = ops[0] if ops else None
        if not first or first.role in (Role.UNKNOWN, Role.SWAPS):
            return call
        if first.role == Role.FOLLOWED:
            what = first.owner.label
        elif call.lower().startswith(("wait", "test", "get_status")):
            what = f"{'Isend' if first.role == Role.SENDS else 'Irecv'}({first.arguments})"
        else:
            return f"{call}({first.arguments})"
        return f"{call} for {what}" + f" or {len(ops) - 1} more" * (len(ops) > 1)


def _is_past(op: Operation) -> bool:
    return op.role not in (Role.UNKNOWN, Role.FOLLOWED) and op.is_done()


def _is_checked(op: Operation) -> bool:
    return op.role == Role.FOLLOWED and op.owner.is_checked()


def _has_news(dead: set[Peer], members: set[Peer], deadline: Deadline) -> bool:
    return bool(dead & members) or deadline.has_passed


def _concerned(ops: list[Operation]) -> dict[Accounts, set[Communicator]]:
    """A request that we know nothing of may need any rank."""
    found = defaultdict(set)
    for op in ops:
        communicator = op.owner.guarded if op.role == Role.FOLLOWED else op.communicator
        if not communicator:
            for accounts in list(by_hub.values()):
                found[accounts].add(accounts.world)
        elif known := by_hub.get(communicator.hub):
            found[known].add(communicator)
    return found


def _members(communicators: Collection[Communicator]) -> set[Peer]:
    return {peer for communicator in communicators for peer in communicator.members}


def _needs(accounts: Accounts, ops: list[Operation]) -> Needs:
    """Is empty unless we know all the ways in which the wait could end."""
    needs = defaultdict(list)
    for op in ops:
        communicator = op.communicator if op.role in _NAMING_A_PEER else None
        if not communicator or communicator.world is not accounts.world:
            return {}
        for peer in op.peers:
            needs[peer].append(op)
    return needs


def _departures(accounts: Accounts) -> tuple[set[Peer], set[Peer]]:
    """Gives the peers that have ended, and those of them that have failed."""
    with accounts.world.hub.lock:
        gone = accounts.world.group.ledger.departures
        return set(gone), {peer for peer, how in gone.items() if how.manner is not Manner.LEFT}


def _culprits(
    accounts: Accounts,
    failed: set[Peer],
    needed: set[Peer],
    staying: set[Peer],
    ops: list[Operation],
) -> set[Peer]:
    """A program that has caught a failure may go on without the rank, as far as we can see that."""
    is_all_known = all(op.role != Role.UNKNOWN for op in ops)
    culprits = failed - accounts.reported if is_all_known else set(failed)
    is_alone = staying == {accounts.world.hub.own} and len(needed) > 1 and not other_thread()
    if is_alone or not staying:
        culprits |= needed - staying
    if any(op.role == Role.MATCHED for op in ops):
        culprits |= failed.intersection(peer for op in ops for peer in op.peers)
    return culprits


def _departure_error(accounts: Accounts, gone: set[Peer], label: str) -> StatusError:
    group = accounts.world.group
    accounts.reported |= gone
    error = group.failures.departure_error(group.ledger.causes_among(sorted(gone)), label)
    return accounts.world.explained(error)


def _call_site() -> tuple[str, str]:
    """Gives the line and the text of the innermost call that is neither ours nor mpi4py's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if not (is_ours(path) or path.startswith(_MPI4PY)):
            at = inspect.getframeinfo(frame, context=0).positions
            start, end = (
                (at.col_offset, at.end_col_offset) if at and at.end_lineno == number else (0, None)
            )
            return f"{os.path.basename(path)}:{number}", linecache.getline(path, number)[start:end]
    return "", ""
