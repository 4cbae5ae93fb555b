from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, final

from numpy.typing import NDArray

from paradev.native._native import Envelopes, Lock, Segment, Sequence, Span

__all__ = ["Post"]

@final
class Post:
    """Carries a device's letters through rings, and makes express pair calls. See native/post.h.

    Python calls its methods under the hub's lock, except for `nap`, `open` and the express ones.
    """

    stamp: int
    """Goes on each letter: the epoch, and in the lower 32 bits the turn."""
    floor: int
    """An express call leaves a letter with an earlier stamp to Python."""
    calls: int
    """How often `count` has been called, also by express calls."""
    peers: list[int]
    members: list[int]
    """Like `peers`, by rank."""
    @property
    def posted(self) -> dict[str | None, dict[int | None, dict[Any, int]]]:
        """The pending receives with their serials, by name and peer. See native/postings.c."""
    def __new__(
        cls,
        sequence: Sequence,
        lock: Lock,
        own: int,
        peer_count: int,
        nobody: int,
        filed: Mapping[tuple[int, str | None], object],
        balance: Counter[str | None],
        correspondents: set[int],
        finish_send: Callable[[object, Any, str | None, Span | None, BaseException | None], object],
        finish_receive: Callable[[object, object, str | None, object, Span], object],
        /,
    ) -> Post:
        """`nobody` is `PROC_NULL`, or else 0. `filed` has a key for each queue of Python's."""
    def __getitem__(self, fields: tuple[object, ...], /) -> Any:
        """Makes an express call of `[is_any, x, dest, source, out, name, timeout]`, or declines.

        It is a subscript because CPython runs signal handlers at the end of every native call. One
        that raised there would lose the message that has just been received.
        """
    def is_plain_receive(self, source: object, name: object, timeout: object, /) -> bool:
        """Whether this thread may skip Python's checks, and these arguments would pass them."""
    def attempt(self, source: int | None, out: object, name: str | None, serial: int, /) -> Any:
        """Makes a pending receive, from any source for None, and waits only briefly.

        Without a message it gives its `Span`, or `DECLINED` if it has not looked.
        """
    def enqueue(self, name: str | None, peer: int | None, receive: object, serial: int, /) -> None:
        """Adds a pending receive. It takes the hub's lock itself, as `dequeue` does."""
    def dequeue(self, name: str | None, peer: int | None, receive: object, /) -> None: ...
    def rival(self, peer: int | None, name: str | None, serial: int, /) -> Any:
        """The first pending receive before this serial that may be due a letter from `peer`."""
    def attach(self, segment: Segment, seated: list[int], /) -> None:
        """Takes the rings of a segment, given the peer in each of its seats."""
    def reach(
        self,
        envelopes: Envelopes,
        addresses: dict[int, int],
        own_address: int,
        is_crowded: bool,
        wake: Callable[[], None],
        /,
    ) -> None:
        """Has letters go over MPI to those of these peers that have no ring."""
    def close(self) -> None: ...
    def send(self, peer: int, name: str | None, body: NDArray[Any], wrapping: int, /) -> bool:
        """Sends a letter, or gives False if it has to be mailed."""
    def sent_to(self, peer: int, /) -> int:
        """The serial of the next letter to a peer."""
    def arrived_from(self, peer: int, /) -> int: ...
    def note_mailed(self, peer: int, /) -> None:
        """Uses up the next serial."""
    def admit(self, peer: int, serial: int, /) -> bool:
        """Takes note of a mailed letter, if all before it have been handed over."""
    def gather(self, peer: int = ..., name: str | None = ..., out: object = ..., /) -> None:
        """Empties the rings, or stops at the named letter, which may have `out` as its body."""
    def hand_over(
        self, file: Callable[[int, tuple[int, int], str | None, int, NDArray[Any] | int], None], /
    ) -> None:
        """Calls `file(peer, stamp, name, wrapping, body)` for each letter that has been gathered.

        A body for which there was no memory is given as its length.
        """
    def is_in_use(self, peers: list[int], /) -> bool:
        """Whether another thread is taking in the letters of one of these."""
    def has_ring(self, peers: list[int], /) -> bool:
        """Whether one of these has a ring."""
    def nap(self, seconds: float, /) -> None:
        """Sleeps, until a letter comes at the latest. It needs a segment."""
    def count(self, peer: int, name: str | None, change: int, /) -> None:
        """Adds to the balance, and the peer to the correspondents."""
    def open(self, body: NDArray[Any], /) -> Any:
        """Gives the value of a labelled letter."""
