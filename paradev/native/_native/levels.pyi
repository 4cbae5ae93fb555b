from typing import final

from paradev.native._native import Carrier, Segment, Sequence

FRAME_HEADER_BYTES: int
"""Where the payload of a link's frame begins."""

@final
class Reducer(Carrier):
    """The carrier of a `TwoLevelChannel`. It takes a `Link`, and a `Route` at the end."""

    def __new__(
        cls,
        sequence: Sequence,
        segment: Segment | None,
        link: object,
        channel: object,
        rank: int,
        ranks: int,
        neighbours: list[int],
        local_rank: int,
        lanes: int,
        stand_in: int | None,
        stands_in_for: int | None,
        partners: list[tuple[int, bool]],
        /,
    ) -> Reducer: ...
