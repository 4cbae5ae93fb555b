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
        """Takes the addresses of `MPI_Isend`, `MPI_Irecv`, `MPI_Test` and `MPI_Cancel`.

        A wait goes on in Python after `busy_seconds`.
        """
    @property
    def has_orphans(self) -> bool: ...
    def reap(self, dead: set[int], /) -> None:
        """Frees the frames that MPI is done with. A dead peer's are kept for good, untouched."""
    def note_crowding(self, is_crowded: bool, /) -> None: ...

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
