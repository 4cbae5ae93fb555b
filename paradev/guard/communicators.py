"""What the guard keeps for one communicator, from its making until it is freed."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from paradev.collectives import opening
from paradev.collectives.call import Call, Watch
from paradev.collectives.failures.proof import Scope
from paradev.collectives.group import Group
from paradev.collectives.ledger import Manner
from paradev.config.settings import DEFAULT_TIMEOUT
from paradev.guard import waits
from paradev.guard.company import Company, Meeting
from paradev.guard.patches import by_handle
from paradev.native import _native
from paradev.process import threads
from paradev.process.ids import Peer
from paradev.status import FailedPreconditionError, StatusError, UnavailableError, name_ranks
from paradev.transport import lifetime, mpi

T = TypeVar("T")

# A segment takes milliseconds to make and 4 MiB of each rank, so a communicator has to earn one.
_CALLS_BEFORE_SEGMENT, _MOST_SEGMENTS = 8, 32
_ADVICE_FOR_DEVICES = re.compile(r"\nTo carry on without .*rank\.|\n.* Call reset_coll.*again\.")


class Settled(Exception):
    """Carries an error out of a call whose ranks all know of it, and so have nothing to report."""


class _Parting(NamedTuple):
    """Comes before a departure, which only counts the blocking collectives."""

    begun: dict[Scope, int]


class Guarded:
    """A communicator's collectives, as the calls of a `Group` of all its processes.

    A *place* is a rank of that group. It is the communicator's own rank, but for the second half of
    an intercommunicator. `world` is the first of a company, and lasts as long as any other.
    """

    def __init__(
        self,
        company: Company,
        world: Guarded | None,
        key: int,
        local: list[Peer],
        remote: list[Peer],
        timeout: float,
    ) -> None:
        self.company, self.hub, self.key = company, company.hub, key
        self.world: Guarded = world or self
        self.rank, self.size, self.is_inter = local.index(self.hub.own), len(local), bool(remote)
        self.local, self.remote = local, remote
        self.members = local + remote if local < remote else remote + local
        self.place = self.members.index(self.hub.own)
        self.targets = remote or local
        """The peer that each rank in an argument stands for."""
        first = self.members.index(self.targets[0])
        self.target_places = range(first, first + len(self.targets))

        self.group = Group(self.hub, timeout)
        self.group.messenger.is_guarded = True
        self.express = _native.Courier(self._finish_express)
        """Makes plain collectives without Python, once the channel is final."""
        self.nonblocking_scope: Scope = key, "nonblocking"
        self.unchecked: deque[Any] = deque()
        """Its nonblocking collectives, from the first whose check may be under way."""
        self._begun: dict[Scope, int] = {}
        self._partings: dict[Peer, dict[Scope, int]] = {}
        self.family: dict[Guarded, None] = world.family if world else {}
        """Those of the company that are open."""
        self.family[self] = None
        self._births: Counter[int] = Counter()
        self._handle: int | None = None
        self._unwatched: MPI.Comm | None = None
        self._segment_due: float = _CALLS_BEFORE_SEGMENT if world else 0
        self._is_connected = self._is_freed = self._is_closing = False
        self._ending: BaseException | None = None
        self._spoiled_because: str | None = None
        self.count(self.nonblocking_scope, 0)
        self.group.messenger.handle(_Parting, self._hear_parting)
        if not world:
            waits.arrive(self)
        self._meeting = company.join(key, self.members, self.group.messenger.address, self._connect)
        if not world:
            lifetime.enrol(self)
            self.await_members("the guard's start")

    @property
    def timeout(self) -> float:
        return self.group.timeout

    def next_key(self, *origin: str | int) -> int:
        """Gives what the peers get too, when they ask about this origin for as many times."""
        stem = _native.fingerprint(self.key, *origin)
        self._births[stem] += 1
        return _native.fingerprint(stem, self._births[stem])

    def child(self, local: list[Peer], remote: list[Peer], *origin: str | int) -> Guarded:
        key = self.next_key(*origin, *min(local, remote), -1, *max(local, remote))
        return Guarded(self.company, self.world, key, local, remote, self.timeout)

    def adopt(self, comm: MPI.Comm, *origin: str | int) -> bool:
        """Guards a new communicator, unless it is null or has a process from another company."""
        if not comm:
            return False
        local, remote = self._peers_in(comm.Get_group()), []
        if comm.Is_inter():
            remote = self._peers_in(MPI.Intercomm(comm).Get_remote_group())
        if MPI.UNDEFINED in local + remote:
            return False
        self.child(local, remote, *origin).attach(comm)
        return True

    def _peers_in(self, group: MPI.Group) -> list[Peer]:
        peers = self.company.peers_of(group)
        group.free()
        return peers

    def attach(self, comm: MPI.Comm, *, is_usable: bool = True) -> None:
        """Takes on a handle. An attribute then tells of its end, whoever frees it."""
        self._handle, self._unwatched = comm.handle, None if is_usable else MPI.Comm(comm)
        by_handle[comm.handle] = self
        waits.cover(self, comm)
        if is_usable and not is_predefined(comm):
            comm.Set_attr(_KEYVAL, comm.handle)

    def detach(self, comm: MPI.Comm) -> None:
        """Comes before a `Free`. MPICH can crash in a user's attribute that it frees after ours."""
        self.forget_handle()
        if not self._unwatched:
            comm.Delete_attr(_KEYVAL)

    def _connect(self, addresses: dict[Peer, int]) -> None:
        self.group.connect(addresses, None)
        self._is_connected = True
        if self._is_closing:
            self._close(self._ending)

    def await_members(self, label: str) -> None:
        if not self._is_connected:
            self._wait_for(self._meeting, label)

    def meet(self, kind: str, peers: list[Peer], tag: int) -> None:
        """Returns when these members have come to a call that the others take no part in."""
        self._wait_for(self.company.join(self.next_key(kind, tag, *peers), peers), kind)

    def _wait_for(self, meeting: Meeting, label: str) -> None:
        watch = Watch(label, self.timeout, self.hub.clock)
        self.company.wait_for(meeting, watch, self.check_peers)

    def check_peers(self, peers: Collection[Peer], label: str) -> None:
        """Raises if any of these processes has ended."""
        world = self.world
        if not world._is_connected:
            if dead := self.hub.dead.intersection(peers):
                raise UnavailableError(f"{self.company.name(dead)} died in {label}", dead)
        elif gone := [peer for peer in peers if peer in world.group.ledger.departures]:
            culprits = world.group.ledger.causes_among(gone)
            raise world.explained(world.group.failures.departure_error(culprits, label))

    # Nonblocking and persistent collectives

    def count(self, scope: Scope, number: int) -> None:
        """Notes how many calls of a series this process has begun."""
        with self.hub.lock:
            if not self._is_closing:
                self._begun[scope] = self.company.begun[scope] = number

    def check_series(self, scope: Scope, number: int, label: str) -> None:
        """Raises if the call of this number will never complete."""
        self.company.check_verdict(scope)
        self.check_peers(self.hub.dead.intersection(self.members), label)
        if self._is_connected and not self._is_closing:
            ledger = self.group.ledger
            gone = [peer for peer in self.members if peer in ledger.departures]
            if absent := [p for p in gone if self._partings.get(p, {}).get(scope, 0) < number]:
                error = self.group.failures.departure_error(ledger.causes_among(absent), label)
                raise self.explained(error)
        else:  # The members' word does not reach a group that is closed.
            departures = self.world.group.ledger.departures.copy()
            failed = {peer for peer, how in departures.items() if how.manner is not Manner.LEFT}
            self.check_peers(failed.intersection(self.members), label)

    # Blocking collectives

    def spoil(self, reason: str) -> None:
        """Ends its collectives, since MPI would pair each rank's next one with the wrong call."""
        self._spoiled_because = reason
        self.express.use(None)

    def note_use(self) -> None:
        if self._spoiled_because:
            raise FailedPreconditionError(
                "this communicator can make no more collectives, since MPI has begun one on only "
                f"some of its ranks. {self._spoiled_because}"
            )
        threads.note_user()
        if self._unwatched:
            self.attach(self._unwatched)

    def run(self, kind: str, body: Callable[[Call], T]) -> T:
        """Runs `body(call)` as the next blocking collective."""
        self.note_use()
        self.await_members(kind)
        self.group.gate.hand_over()  # MPI lets any thread make the next collective.
        return self._settle(lambda whole: self.group.run(kind, whole), body)

    def _finish_express(
        self,
        error: BaseException | None,
        notes: list[bytes] | None,
        subject: object,
        rest: Callable[..., T],
        *fields: object,
    ) -> T:
        errors = [error] if error else []  # No frame in its traceback may keep it.
        del error

        def body(call: Call) -> T:
            call.subject = subject
            if errors:
                raise errors.pop()
            return rest(self, call, notes, *fields)

        return self._settle(self.group.resume, body)

    def _settle(self, run: Callable[[Callable[[Call], T]], T], body: Callable[[Call], T]) -> T:
        errors: list[BaseException] = []

        def whole(call: Call) -> T:
            try:
                result = body(call)
            except Settled as settled:
                errors.extend(settled.args)
                self.group.sequence.fail()
                return None  # type: ignore[return-value]
            if call.number >= self._segment_due:
                self._take_segment(call)
            return result

        try:
            result = run(whole)
        except StatusError as error:
            self.explained(error)
            raise
        if errors:
            raise errors.pop()
        return result

    def _take_segment(self, call: Call) -> None:
        self._segment_due = math.inf
        held = sum("shared" in other.group.transport for other in list(self.family))
        if all(call.share(held < _MOST_SEGMENTS)):
            opening.add_segment(call, self.group)
        if not self.is_inter:
            self.express.use(self.group.calls.channel.carrier)

    def explained(self, error: StatusError) -> StatusError:
        """Rewords an error of the group's for a program that knows no device."""
        text = _ADVICE_FOR_DEVICES.sub("", str(error))
        peers = [self.members[rank] for rank in error.ranks]
        if not any(peer in self.world.group.ledger.departures for peer in peers):
            text = text.replace("has left, but", "has freed the communicator, but")
        if (members := tuple(self.company.members(peers))) != error.ranks:
            text += (
                f"\nWhat this communicator calls {name_ranks(error.ranks)} "
                f"is {name_ranks(members)} of the job."
            )
        error.args, error.ranks = (text,), members
        error.message = _ADVICE_FOR_DEVICES.sub("", error.message)
        return error

    # The end

    def free(self) -> None:
        """Notes that MPI has let go of the handle."""
        with self.hub.lock:
            if not self._is_freed:
                self._is_freed = True
                self.forget_handle()
                if self is not self.world:
                    self._close(None)
                if self.world._is_freed and list(self.family) == [self.world]:
                    self.world._close(None)
                    lifetime.dismiss(self.world)
                    self.hub.defer(self.company.disband)

    def forget_handle(self) -> None:
        waits.uncover(self)
        if self._handle is not None and by_handle.get(self._handle) is self:
            del by_handle[self._handle]

    def end(self, ending: BaseException | None) -> None:
        """Tells the peers how the program has ended. Later calls are mpi4py's own."""
        with self.hub.lock:
            for guarded in list(self.family):
                guarded._is_freed = True
                guarded.forget_handle()
                guarded._close(ending)

    def disown(self) -> None:
        for guarded in self.family:
            guarded.forget_handle()
            guarded.group.disown()

    def _close(self, ending: BaseException | None) -> None:
        """Departs, as soon as the addresses are known."""
        self.family.pop(self, None)
        self._is_closing, self._ending = True, None if self._is_connected else ending
        if self._is_connected:
            for scope in self._begun:
                self.company.begun.pop(scope, None)
            if any(self._begun.values()):
                self.group.messenger.announce(_Parting(self._begun))
            self.express.use(None)
            if self is self.world:
                waits.leave(self.hub)
            # The wait at exit gives a silent peer this long.
            self.group.set_timeout(min(self.timeout, DEFAULT_TIMEOUT))
            self.group.depart(ending)

    def _hear_parting(self, peer: Peer, parting: _Parting, body: object) -> None:
        self._partings[peer] = parting.begun


def is_predefined(comm: MPI.Comm) -> bool:
    return comm in (MPI.COMM_WORLD, MPI.COMM_SELF)


def _when_freed(handle: int) -> None:
    """Runs inside an MPI call, so it leaves the work to the progress thread."""
    if guarded := by_handle.get(handle):
        guarded.forget_handle()
        guarded.hub.defer(guarded.free)


_KEYVAL = mpi.keyval(_when_freed)
