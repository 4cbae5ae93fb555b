"""The guarded processes that share a hub: how they meet, and their part in the proof of deadlock.

Members of a new communicator each work out its key, and tell each other their addresses under that
key. That takes no collective, so `Idup` need not wait, and `Create_group` needs no parent.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from paradev.collectives import opening
from paradev.collectives.call import Watch
from paradev.collectives.failures.deadlocks import Charge, Detector
from paradev.collectives.failures.proof import Scope, Standing, Wait
from paradev.config.settings import DEFAULT_TIMEOUT
from paradev.process.frames import call_site
from paradev.process.ids import Peer
from paradev.status import DeadlineExceededError, name_ranks
from paradev.transport.hub import Hub

_MEETINGS = "meetings"
_ADVICE = "Every process of a new communicator must make the call, with the same tag."


class _Hello(NamedTuple):
    key: int
    content: object


class Meeting:
    """Collects a value from each of some peers, and then calls `then` under the hub's lock."""

    def __init__(self) -> None:
        self.heard: dict[Peer, Any] = {}
        self.peers: Sequence[Peer] = ()
        """Empty until this process has come."""
        self.then: Callable[[dict[Peer, Any]], None] | None = None
        self.is_over = False

    def missing(self) -> list[Peer]:
        return [peer for peer in self.peers if peer not in self.heard]


class Company:
    """The hub's lock guards its state."""

    def __init__(self, hub: Hub, comm: MPI.Intracomm) -> None:
        self.hub, self._everyone = hub, comm.Get_group()
        # The lobby keeps a message that comes before its handler.
        self._messenger = opening.lobby_of(hub, DEFAULT_TIMEOUT).group.messenger
        self._meetings: dict[int, Meeting] = {}
        self.standby: dict[int, Callable[[], None]] = {}
        """Has this process join a meeting as soon as a peer does."""
        self._sent: Counter[Peer] = Counter()
        self._arrived: Counter[Peer] = Counter()
        self.begun: dict[Scope, int] = {}
        """How many calls this process has begun in each series that has no `Group` to count."""
        self._charges: dict[Scope, Charge] = {}
        self._detector = Detector.for_party(self, hub)
        self._messenger.handle(_Hello, self._hear)

    def peers_of(self, group: MPI.Group) -> list[Peer]:
        """Gives the peer of each process in a group, or `MPI.UNDEFINED` for a stranger."""
        return group.Translate_ranks(None, self._everyone)

    def name(self, peers: Collection[Peer]) -> str:
        """Names peers by their ranks in the whole job."""
        return name_ranks(self.members(peers))

    def members(self, peers: Collection[Peer]) -> list[int]:
        return [self.hub.peers[peer].member for peer in peers]

    def disband(self) -> None:
        self._everyone.free()

    def join(
        self,
        key: int,
        peers: Sequence[Peer],
        content: object = None,
        then: Callable[[dict[Peer, Any]], None] | None = None,
    ) -> Meeting:
        """Comes to a meeting, without waiting for the others."""
        with self.hub.lock:
            meeting = self._meetings.setdefault(key, Meeting())
            meeting.peers, meeting.then = peers, then
            self._sent.update(peers)
            for peer in peers:
                self._messenger.tell(peer, _Hello(key, content))
        return meeting

    def wait_for(
        self, meeting: Meeting, watch: Watch, check_peers: Callable[[list[Peer], str], None]
    ) -> None:
        """Waits until all have come. `check_peers` raises if one of the missing is gone."""

        def check() -> None:
            with self.hub.lock:
                missing = meeting.missing()
                arrived = {peer: self._arrived[peer] for peer in missing[:1]}
            if missing:
                self.check_verdict(_MEETINGS)
                check_peers(missing, watch.label)
                if watch.has_passed:
                    message = f"{watch.label} waited {watch.seconds:g} s for {self.name(missing)}"
                    raise DeadlineExceededError(message, self.members(missing))
                wait = Wait(_MEETINGS, meeting.peers, 0, watch.label, call_site(), None, arrived)
                self._detector.attend(watch, lambda: wait._replace(advice=_ADVICE))

        self._messenger.wait_until(lambda: meeting.is_over, check)

    def check_verdict(self, scope: Scope) -> None:
        if charge := self._charges.get(scope):
            raise DeadlineExceededError(charge.status.message, self.members(charge.culprits))

    def _hear(self, peer: Peer, hello: _Hello, body: object) -> None:
        self._arrived[peer] += 1
        meeting = self._meetings.setdefault(hello.key, Meeting())
        meeting.heard[peer] = hello.content
        if len(meeting.heard) == len(meeting.peers):
            del self._meetings[hello.key]
            then, meeting.then = meeting.then, None
            if then:
                then({peer: meeting.heard[peer] for peer in meeting.peers})
            meeting.is_over = True
        elif join := self.standby.pop(hello.key, None):
            join()

    # As a `Party`

    def standings(self) -> dict[Scope, Standing]:
        found = {scope: Standing((count, 0), {}) for scope, count in self.begun.copy().items()}
        return found | {_MEETINGS: Standing((0, 0), dict(self._sent))}

    def doubt(self) -> str:
        return ""

    def joiners(self) -> Collection[int]:
        return ()

    def convict(self, charges: Mapping[Scope, Charge]) -> bool:
        fresh = (charges.keys() & {_MEETINGS, *self.begun}) - self._charges.keys()
        self._charges |= {scope: charges[scope] for scope in fresh}
        return bool(fresh)
