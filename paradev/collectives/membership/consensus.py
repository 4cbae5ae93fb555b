"""One agreement among ranks that may die or fall silent. A state machine with no I/O.

It is Paxos with a rotating coordinator. A *ballot* is one coordinator's numbered attempt. A rank's
`Promise` carries its vote and goes to everybody, so that all can see who is silent. The coordinator
collects a promise from every rank that is neither gone nor suspected, proposes, and decides when
all of those have accepted. Both times they must be a quorum. Gone takes proof; suspicion only takes
silence.

While any rank is merely suspected, a quorum is a majority of all peers: the dead may have sided
with it before they died. Otherwise it is all that are left. If those are fewer than half, the dead
could have decided among themselves, so it takes the knowledge that they did not.

When nothing has failed, two rounds on the data path come first and usually settle it: the first
gives every rank the same decision, and the second shows that all have it. A rank that got through
the first round alone starts here with that decision already accepted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paradev.process.ids import Peer


class Decision(NamedTuple):
    """The outcome of an agreement, which is the same on every rank that learns it."""

    votes: dict[Peer, Any]
    """By peer, in rank order. Whoever has no vote here is out."""
    gone: dict[Peer, Any]
    """The coordinator's evidence about those that are out and were not merely silent."""
    is_smooth: bool = False
    """Whether it was made on the data path, with everyone present."""


class Promise(NamedTuple):
    ballot: int
    vote: object
    accepted_ballot: int
    accepted: Decision | None


class Proposal(NamedTuple):
    ballot: int
    decision: Decision


class Acceptance(NamedTuple):
    ballot: int


Message = Promise | Proposal | Acceptance | Decision


class Consensus:
    """One rank's part in one agreement. Its caller keeps it to one thread at a time."""

    def __init__(
        self,
        peers: list[Peer],
        own: Peer,
        vote: object,
        accepted: Decision | None,
        send: Callable[[Peer, Message], None],
    ) -> None:
        """`send` is never asked to reach this rank itself."""
        self.decision: Decision | None = None
        self.progress = 0
        """Rises whenever the agreement gets further."""
        self.dead_may_have_decided = False
        """Set it before excluding a rank that may have lived long enough to suspect this one."""
        self._peers, self._own, self._vote, self._send = peers, own, vote, send
        self._ballot, self._accepted_ballot, self._accepted = -1, -1, accepted
        self._gone: dict[Peer, Any] = {}
        self._suspects: set[Peer] = set()
        self._promises: dict[Peer, Promise] = {}
        self._proposal: Decision | None = None
        self._acceptors: set[Peer] = set()

    @property
    def is_coordinator(self) -> bool:
        return self._coordinator(self._ballot) == self._own

    @property
    def has_majority(self) -> bool:
        """False once too many are out of reach for this rank ever to learn the outcome."""
        if self.suspects():
            return 2 * len(self._active()) > len(self._peers)
        return 2 * len(self._active()) >= len(self._peers) or not self.dead_may_have_decided

    def suspects(self) -> list[Peer]:
        return [peer for peer in self._peers if peer in self._suspects and peer not in self._gone]

    def absent(self) -> list[Peer]:
        """Those that have not voted at all."""
        return [peer for peer in self._active() if peer not in self._promises]

    def awaited(self) -> list[Peer]:
        """Those whose silence holds up the agreement."""
        if not self.is_coordinator:
            return self.absent() or [self._coordinator(self._ballot)]
        answered = self._acceptors if self._proposal else self._voters()
        return [peer for peer in self._active() if peer not in answered]

    def exclude(self, gone: dict[Peer, Any], suspects: set[Peer]) -> None:
        """Goes on without these peers. The first call also casts this rank's vote."""
        before = len(self._active())
        self._gone.update({peer: why for peer, why in gone.items() if peer in self._peers})
        self._suspects |= suspects - {self._own}
        self.progress += before - len(self._active())
        ballot = max(self._ballot, 0)
        if self._coordinator(ballot) in suspects.union(gone):
            while self._coordinator(ballot) not in self._active():
                ballot += 1
        self._join(ballot)
        self._coordinate()

    def receive(self, peer: Peer, message: Message) -> None:
        if self.decision:
            return
        if isinstance(message, Decision):
            self._decide(message)
        elif isinstance(message, Promise):
            self._promises[peer] = message
            self._join(max(self._ballot, message.ballot))
        elif message.ballot != self._ballot:
            return
        elif isinstance(message, Proposal):
            self._accepted_ballot, self._accepted = message.ballot, message.decision
            self._send(peer, Acceptance(message.ballot))
        else:
            self._acceptors.add(peer)
        self.progress += 1
        self._coordinate()

    def _active(self) -> list[Peer]:
        return [p for p in self._peers if p not in self._gone and p not in self._suspects]

    def _coordinator(self, ballot: int) -> Peer:
        return self._peers[ballot % len(self._peers)]

    def _voters(self) -> list[Peer]:
        return [peer for peer, promise in self._promises.items() if promise.ballot == self._ballot]

    def _join(self, ballot: int) -> None:
        """Moves to the first ballot from this one on whose coordinator is not gone.

        A suspect gets its turn too, or ranks that suspect each other would outbid each other for
        ever. Only fresh silence ends that turn.
        """
        while self._coordinator(ballot) in self._gone:
            ballot += 1
        if ballot > self._ballot and not self.decision:
            self.progress += 1
            self._ballot, self._proposal, self._acceptors = ballot, None, set()
            promise = Promise(ballot, self._vote, self._accepted_ballot, self._accepted)
            self._promises[self._own] = promise
            self._tell(self._peers, promise)

    def _coordinate(self) -> None:
        if self.decision or not self.is_coordinator or not self.has_majority:
            return
        if not self._proposal and not self.awaited():
            self._proposal = self._choose()
            self._accepted_ballot, self._accepted = self._ballot, self._proposal
            self._acceptors = {self._own}
            self._tell(self._active(), Proposal(self._ballot, self._proposal))
        if self._proposal and not self.awaited():
            self._decide(self._proposal)

    def _choose(self) -> Decision:
        """A decision that anyone has accepted may have taken effect somewhere, so it stands."""
        promises = {peer: self._promises[peer] for peer in self._active()}
        earlier = [promise for promise in promises.values() if promise.accepted]
        latest = max(earlier, key=lambda promise: promise.accepted_ballot, default=None)
        if latest and latest.accepted:
            return latest.accepted
        return Decision({peer: p.vote for peer, p in promises.items()}, dict(self._gone))

    def _decide(self, decision: Decision) -> None:
        # Everyone passes it on, since the sender may have died half-way through its peers.
        self._tell(self._peers, decision)
        self.decision = decision

    def _tell(self, peers: list[Peer], message: Message) -> None:
        for peer in peers:
            if peer != self._own and peer not in self._gone:
                self._send(peer, message)
