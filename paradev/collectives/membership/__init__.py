"""Who is in a device, and the agreements by which that changes.

An agreement gives every surviving rank the same votes. It first tries two rounds on the data path.
If those fail it goes on by messages, with the Paxos of `consensus.py`, and the ranks whose votes it
holds become the next view.
"""

from __future__ import annotations

import enum
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from paradev.collectives import probes
from paradev.collectives.call import Call, Calls
from paradev.collectives.group import Group
from paradev.collectives.ledger import Abort, Deadlock, Manner, is_deadline
from paradev.collectives.membership.consensus import Consensus, Decision, Message, Promise
from paradev.collectives.messenger import Messenger
from paradev.process import launch
from paradev.process.clock import Deadline
from paradev.process.ids import Member, Peer
from paradev.status import (
    AbortedError,
    Code,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
    StatusError,
    UnavailableError,
    name_ranks,
)

# What a rank that has already missed a deadline still gets, to cast its vote.
_LAST_CHANCE_SECONDS = 1.0
# For so long after an agreement, or for the device's timeout if that is shorter, no rank suspects
# another. So ranks that die within it have evicted nobody, however many they are.
_TRUCE_SECONDS = 30.0


class Purpose(enum.IntEnum):
    """What an agreement is for.

    Ranks that met a failure at different calls may vote for different purposes. Such an agreement
    serves the lowest of them, and the other ranks vote again.
    """

    AGREE = enum.auto()
    SHRINK = enum.auto()
    MAP = enum.auto()
    COMMIT = enum.auto()


class Vote(NamedTuple):
    """What a rank casts. The highest number and epoch say where the next view begins."""

    purpose: int
    content: Any
    number: int
    epoch: int


class _Envelope(NamedTuple):
    """Carries a message of the agreement with this serial.

    A decision holds every rank's vote, and goes from all to all. So it is pickled once for all its
    receivers, who unpickle only the first that they get.
    """

    serial: int
    is_promise: bool
    pickled: bytes


def _sealed(serial: int, message: Message) -> _Envelope:
    return _Envelope(serial, isinstance(message, Promise), pickle.dumps(message, 5))


class Membership:
    """Has a device's ranks vote, and installs the view that follows from their votes.

    It runs on the user's thread. `blocking(kind, body)` runs a collective behind the ops that are
    queued, and `drain()` waits for those.
    """

    def __init__(
        self,
        group: Group,
        blocking: Callable[[str, Callable[[Call], None]], None],
        drain: Callable[[], None],
    ) -> None:
        self._group, self._blocking, self._drain = group, blocking, drain
        self._clock = group.hub.clock
        self._agreements = _Agreements(group.messenger, group.calls, group.close)

    @property
    def serial(self) -> int:
        """The number of the next agreement."""
        return self._group.ledger.agreements

    def agree(self, flag: object) -> bool:
        """Whether every surviving rank has passed a true flag."""
        try:
            flag = bool(flag)
        except (TypeError, ValueError) as error:
            refusal = InvalidArgumentError(f"agree takes True or False: {error}")
            self._blocking("agree", lambda call: _raise(refusal))

        def on_trouble(error: StatusError) -> object:
            if not self._group.ledger.stoppage(self._group.sequence.number):
                raise error  # It concerns this call alone, and every rank has it.
            return flag

        decision = self.decide(Purpose.AGREE, flag, on_trouble)
        return all(v.purpose == Purpose.AGREE and v.content for v in decision.votes.values())

    def shrink(self, *, tells_supervisor: bool = True) -> list[Member]:
        """Goes on with the ranks that do the same, and gives the members that are lost."""
        group = self._group
        if group.step is not None:
            raise FailedPreconditionError("a step shrinks the device itself: do not call shrink()")
        self._drain()
        self.interrupt(Code.FAILED_PRECONDITION, "called shrink(), which every rank must do")
        decision = self.decide_in_trouble(Purpose.SHRINK, None)
        lost = self.adopt(decision)
        if tells_supervisor:
            self.excuse([p for p in lost if manner_of_loss(decision, p) is not Manner.LEFT])
        return [group.hub.peers[peer].member for peer in lost]

    def interrupt(self, code: Code, what: str) -> None:
        """Frees peers from the data path, so that they come to vote."""
        group = self._group
        group.check_open()
        group.gate.check_unbarred()
        with group.hub.lock:
            if not group.ledger.has_told_death():  # Or every rank would tell every other again.
                status = Status(code, f"rank {group.rank} {what}")
                group.failures.abort(status, [group.rank], is_weak=True)

    def decide(
        self, purpose: Purpose, content: object, on_trouble: Callable[[StatusError], object]
    ) -> Decision:
        """Gives the ranks' votes, which are the same on every rank that returns.

        If the data path fails, `on_trouble` gives the content to vote with instead, or raises.
        """
        seen: list[Decision] = []
        began = self._clock.monotonic()

        def on_data_path(call: Call) -> None:
            own, peers = self._vote(purpose, content), call.view.peers
            data = pickle.dumps(tuple(own), 5)
            # Votes are nearly always alike, and this is on the path of every step.
            votes = [own if v == data else Vote(*pickle.loads(v)) for v in call.share_bytes(data)]
            seen.append(Decision(dict(zip(peers, votes, strict=True)), {}, True))
            call.meet()

        try:
            self._blocking(purpose.name.lower(), on_data_path)
        except StatusError as error:
            content = on_trouble(error)
        else:
            return self._agreements.record(seen[0], began)
        return self._decide_by_messages(purpose, content, seen[0] if seen else None, began)

    def decide_in_trouble(self, purpose: Purpose, content: object) -> Decision:
        """Decides by messages alone. Something must have freed the peers from the data path."""
        return self._decide_by_messages(purpose, content, None, self._clock.monotonic())

    def _decide_by_messages(
        self, purpose: Purpose, content: object, accepted: Decision | None, began: float
    ) -> Decision:
        group = self._group
        while True:
            decision = self._agreements.settle(self._vote(purpose, content), accepted, began)
            accepted, began = None, self._clock.monotonic()
            if group.hub.own not in decision.votes:
                group.close("this rank was evicted from the device")
                raise AbortedError(
                    f"rank {group.rank} was silent past the deadline, and the others have gone on "
                    "without it",
                    [group.rank],
                )
            served = min(cast.purpose for cast in decision.votes.values())
            if served == purpose:
                return decision
            if served == Purpose.SHRINK:  # Its callers go back to the data path, in a new epoch.
                self.adopt(decision)
                self.interrupt(Code.ABORTED, "gave up the step")

    def adopt(self, decision: Decision, newcomers: tuple[Peer, ...] = ()) -> list[Peer]:
        """Begins an epoch with the voters, and gives the peers that are lost."""
        group, votes = self._group, decision.votes
        lost = [peer for peer in group.peers if peer not in votes]
        epoch = max(vote.epoch for vote in votes.values()) + 1
        group.install_view(epoch, [*votes, *newcomers], max(vote.number for vote in votes.values()))
        for peer in lost:
            if peer not in decision.gone:
                group.hub.write_off(peer)
        return lost

    def restart(self, serial: int) -> None:
        """Renumbers a spare's agreements, so that those with itself are not the members'."""
        self._agreements.restart(serial)

    def excuse(self, peers: list[Peer]) -> None:
        """Tells the supervisor that the failure of these peers is not the job's."""
        if peers:
            members = [self._group.hub.peers[peer].member for peer in peers]
            launch.tell_supervisor("recovered", lost=members)

    def excuse_deaths(self, decision: Decision, lost: list[Peer]) -> None:
        """Excuses those of the lost peers that died or were evicted."""
        self.excuse([peer for peer in lost if manner_of_loss(decision, peer) is Manner.DIED])

    def _vote(self, purpose: Purpose, content: object) -> Vote:
        return Vote(int(purpose), content, self._group.sequence.number, self._group.ledger.epoch)


class _Agreements:
    """The I/O around `Consensus`: it numbers agreements, carries their messages and evicts.

    The messenger's lock guards the serial, the last decision and the mail.
    """

    def __init__(self, messenger: Messenger, calls: Calls, close: Callable[[str], None]) -> None:
        self._messenger, self._calls, self._close = messenger, calls, close
        self._clock, self._ledger = messenger.hub.clock, messenger.ledger
        self._last: Decision | None = None
        # An agreement waits for every vote, so it ends on no rank before it has begun on all.
        # Its beginning bounds the peers' truce, so it is on a clock that never stands still.
        self._last_began, self._last_ended = messenger.made_at, self._clock.now()
        self._mail: defaultdict[int, list[tuple[Peer, _Envelope]]] = defaultdict(list)
        messenger.handle(_Envelope, self._on_envelope)

    def settle(self, vote: Vote, accepted: Decision | None, began: float) -> Decision:
        """Runs the next agreement by messages. `accepted` is what the data path gave, if any."""
        messenger, serial = self._messenger, self._ledger.agreements
        messenger.check_open()

        last_sent: tuple[Message, _Envelope] | None = None

        def send(peer: Peer, message: Message) -> None:
            nonlocal last_sent
            if not last_sent or last_sent[0] is not message:
                last_sent = message, _sealed(serial, message)
            messenger.tell(peer, last_sent[1])

        consensus = Consensus(list(messenger.view.peers), messenger.hub.own, vote, accepted, send)
        dead: set[Peer] = set()
        progress, silence = -1, Deadline(None, self._clock.now)
        can_suspect = not messenger.hub.neighbours.keys() >= set(messenger.view.peers)

        def note_deaths() -> None:
            """A rank that leaves in good order has first passed on what it decided."""
            departures = messenger.ledger.departures
            news = {p for p in departures if departures[p].manner is Manner.DIED} - dead
            dead.update(news)
            if can_suspect and news.intersection(messenger.view.peers):
                consensus.dead_may_have_decided |= (
                    self._clock.monotonic() > self._last_began + self._truce
                )

        def is_decided() -> bool:
            # Mail first: peers may have decided and then left, and their decision stands.
            for peer, envelope in self._mail.pop(serial, ()):
                if not consensus.decision:
                    consensus.receive(peer, pickle.loads(envelope.pickled))
            # A decision by messages is passed on at once, so that peer's was the data path's.
            if accepted and self._is_concluded_elsewhere(serial):
                consensus.receive(messenger.hub.own, accepted)
            note_deaths()
            consensus.exclude(messenger.ledger.departures, set())
            return consensus.decision is not None

        def check() -> None:
            nonlocal progress, silence
            messenger.check_open()
            if progress != consensus.progress:
                progress, silence = consensus.progress, Deadline(None, self._clock.now)
            self._evict(consensus, silence.waited)

        with messenger.lock:
            messenger.hub.poll()
            is_decided()  # casts the vote
        probes.reach(probes.Point.RECOVERY, self._calls)
        messenger.wait_until(is_decided, check)
        assert consensus.decision
        return self.record(consensus.decision, began)

    def _is_concluded_elsewhere(self, serial: int) -> bool:
        """Whether a rank has begun a later agreement, or has left after this one."""
        ahead = {peer for at, mail in self._mail.items() if at > serial for peer, _ in mail}
        ahead.update(p for p, gone in self._ledger.departures.items() if gone.agreements > serial)
        return not ahead.isdisjoint(self._messenger.view.peers)

    def _evict(self, consensus: Consensus, silence: float) -> None:
        """Gives up on the peers that have held the agreement up for `silence` seconds, if due."""
        messenger = self._messenger
        # The coordinator is first to lose patience, or it would be blamed for whom it waits for.
        is_first = consensus.is_coordinator or bool(consensus.absent())
        silent = consensus.awaited() if silence > messenger.timeout * (1 if is_first else 2) else []
        stoppage = messenger.ledger.stoppage(self._calls.sequence.number + 1)
        if isinstance(stoppage, Abort) and is_deadline(stoppage) and silence > _LAST_CHANCE_SECONDS:
            late = () if isinstance(stoppage.status, Deadlock) else stoppage.culprits
            silent += [peer for peer in consensus.absent() if peer in late]
        # Killing a peer turns its silence into proof. One on another host can only be suspected.
        remote = {peer for peer in silent if not messenger.hub.kill(peer)}
        is_truce = self._clock.now() < self._last_ended + self._truce
        consensus.exclude({}, set() if is_truce else remote)
        if not consensus.has_majority:
            self._stop(consensus.suspects())

    def _stop(self, suspects: list[Peer]) -> NoReturn:
        messenger = self._messenger
        missing = suspects or [
            peer for peer in messenger.view.peers if peer in messenger.ledger.departures
        ]
        ranks = [messenger.view.peers.index(peer) for peer in missing]
        hosts = ", ".join(dict.fromkeys(messenger.hub.peers[peer].host for peer in missing))
        for peer in suspects:
            messenger.hub.write_off(peer)
        self._close("this rank is cut off from most of the device")
        raise UnavailableError(
            f"{name_ranks(ranks)} on {hosts} {'did not answer' if suspects else 'died'}, and the "
            f"rest are no majority, so rank {messenger.view.rank} cannot learn what was agreed",
            ranks,
        )

    @property
    def _truce(self) -> float:
        return min(self._messenger.timeout, _TRUCE_SECONDS)

    def record(self, decision: Decision, began: float) -> Decision:
        """Ends an agreement, and keeps its decision for the peers that still need it."""
        with self._messenger.lock:
            serial = self._ledger.agreements
            self._last, self._ledger.agreements = decision, serial + 1
            self._last_began, self._last_ended = began, self._clock.now()
            for peer, envelope in self._mail.pop(serial, ()):
                self._on_envelope(peer, envelope, None)
        return decision

    def restart(self, serial: int) -> None:
        with self._messenger.lock:
            self._last, self._last_ended = None, self._clock.now()
            self._ledger.agreements = serial

    def _on_envelope(self, peer: Peer, envelope: _Envelope, body: object) -> None:
        if envelope.serial >= self._ledger.agreements:
            self._mail[envelope.serial].append((peer, envelope))
        elif envelope.serial == self._ledger.agreements - 1 and self._last and envelope.is_promise:
            self._messenger.tell(peer, _sealed(envelope.serial, self._last))


def manner_of_loss(decision: Decision, peer: Peer) -> Manner:
    """Says how a peer was lost. One that was evicted counts as dead."""
    return decision.gone[peer].manner if peer in decision.gone else Manner.DIED


def _raise(error: Exception) -> None:
    raise error
