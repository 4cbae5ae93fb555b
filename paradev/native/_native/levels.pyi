from collections.abc import Callable
from typing import NoReturn, final

from paradev.native._native import Carrier, Segment, Sequence

@final
class Wire:
    """MPI's calls for native code, and the frames that were given up while MPI had them."""

    def __new__(
        cls,
        functions: list[int],
        comm: int,
        byte_type: int,
        has_narrow_handles: bool,
        busy_seconds: float,
        /,
    ) -> Wire:
        """Takes the addresses of MPI's `Isend`, `Irecv`, `Test`, `Testany` and `Cancel`.

        A wait goes on in Python after `busy_seconds`.
        """
    @property
    def has_orphans(self) -> bool: ...
    def reap(self, dead: set[int], /) -> None:
        """Frees the frames that MPI is done with. A dead peer's are kept for good, untouched."""
    def note_crowding(self, is_crowded: bool, /) -> None: ...

@final
class Envelopes:
    """The receive that a mailbox keeps posted for each peer. The hub's lock guards it."""

    def __new__(
        cls, wire: Wire, peers: int, tag: int, envelope_bytes: int, broken: set[int], /
    ) -> Envelopes: ...
    def find(self) -> int:
        """Moves letters on, and gives a peer whose message has come, until `listen` or `pause`.

        Otherwise it gives -2 if MPI has failed a request, with the known culprits in `broken`, or
        -3 if it has taken in all the letters that there were, or else -1.
        """
    @property
    def has_backlog(self) -> bool:
        """Whether the last `find` stopped short in a flood of letters."""
    def content(self, peer: int, /) -> memoryview:
        """Gives the envelope that has come. It must not be read after `listen`."""
    def listen(self, peer: int, /) -> None: ...
    def pause(self, peer: int, /) -> None: ...
    def cut(self, peer: int, /) -> None:
        """Stops all traffic with a peer for good, and never touches its requests again."""
    def cancel(self) -> None:
        """Withdraws the receives."""
    def busy_peers(self) -> set[int]:
        """Gives the peers to which a letter is under way."""
    def open_trays(self, address: int, /) -> None:
        """Keeps the letters for an address until they are read. Those for others are dropped."""
    def close_trays(self, address: int, /) -> None: ...
    def limit(self, piece_bytes: int, /) -> None:
        """Sets the length of the longest message that may be sent."""

@final
class Link:
    """Sends and receives the frames of one device."""

    def __new__(
        cls,
        wire: Wire,
        sequence: Sequence,
        tags: list[int],
        own_tag: int,
        piece_bytes: int,
        monotonic: Callable[[], float],
        wait_until: Callable[[Callable[[], object], Callable[[], object]], object],
        check: Callable[[], object],
        lose: Callable[[int], NoReturn],
        /,
    ) -> Link:
        """`check` ends a wait by raising. `lose` raises for a peer whose request MPI has failed."""
    def has_waited(self) -> bool:
        """Says whether the request that a long wait is for has ended."""
    def abandon(self) -> None:
        """Leaves the sends to the wire. The receives stay posted, for whatever comes next."""
    def interrupt(self) -> None:
        """Has the check called soon. Any thread may call this."""
    def close(self, dead: set[int], /) -> None: ...

@final
class Levels(Carrier):
    """The carrier of a `TwoLevelChannel`. levels.h explains the arguments."""

    def __new__(
        cls,
        link: Link,
        segment: Segment | None,
        peers: list[int],
        ranks: list[int],
        host_starts: list[int],
        seat: int,
        lanes: int,
        stand_in: int | None,
        stands_in_for: int | None,
        partners: list[tuple[int, bool]],
        /,
    ) -> Levels: ...
