"""The data path of a device: three transfers, from which every collective is made."""

from __future__ import annotations

from typing import Any, Protocol

from paradev.values.arrays import Array, bytes_of

Streams = list[list[Array]]


class Channel(Protocol):
    """Every rank takes part in every transfer, and all arrays are C-contiguous.

    If the fingerprints differ, some rank gets `MismatchError`, and none writes anything or returns.
    A transfer that waits calls the device's check, which ends the wait by raising.
    """

    def express_all_reduce(self, x: Any, op: Any, out: Any, name: Any, timeout: Any, /) -> Any:
        """A whole call, or NotImplemented. On failure the thread is left holding the sequence."""

    def express_rows(self, kind: str, x: Any, name: Any, timeout: Any, /) -> Any:
        """The same for all_gather and all_to_all."""

    def share(self, fingerprint: int, data: bytes) -> list[bytes]:
        """Every rank's data."""

    def reduce(self, fingerprint: int, op: str, inputs: Streams, outputs: Streams) -> None:
        """Folds the ranks' arrays in the order of their placement.

        One list of inputs is reduced for all, and one list per rank is reduced on that rank. An
        empty list of outputs means that this rank keeps none.
        """

    def move(self, fingerprint: int, sends: Streams, receives: Streams) -> None:
        """Sends each rank its list, and fills `receives[r]` from rank r. Follows a `share`.

        Ranks agree on whether they pass one list for all or one per rank. They pass one for all
        only if all receive it.
        """

    def abandon(self) -> None:
        """Ends this rank's part in the current call, wherever it stands."""

    def interrupt(self) -> None:
        """From any thread: has a running transfer call the check soon."""

    def suspects(self) -> list[int]:
        """The ranks that may be holding up the current call."""

    def has_entered(self, rank: int) -> bool:
        """Whether a rank is known to have reached the current call."""


def copy_own(inputs: list[Array], outputs: list[Array]) -> None:
    for source, target in zip(inputs, outputs, strict=False):
        bytes_of(target)[:] = bytes_of(source)


class SoloChannel:
    """For a device of one."""

    def express_all_reduce(self, *arguments: object) -> Any:
        return NotImplemented

    express_rows = express_all_reduce

    def share(self, fingerprint: int, data: bytes) -> list[bytes]:
        return [data]

    def reduce(self, fingerprint: int, op: str, inputs: Streams, outputs: Streams) -> None:
        copy_own(inputs[0], outputs[0])

    def move(self, fingerprint: int, sends: Streams, receives: Streams) -> None:
        copy_own(sends[0], receives[0])

    def abandon(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def suspects(self) -> list[int]:
        return []

    def has_entered(self, rank: int) -> bool:
        return True
