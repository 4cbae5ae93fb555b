from collections.abc import Callable, Mapping, Sequence
from typing import Any

def scan(
    shadow: tuple[object, Sequence[object], Mapping[int, object]],
    admit: Callable[[Any, bool], object] | None,
    is_record: Callable[[object], bool],
    attributes: Callable[[object], dict[str, Any]],
    handle: type,
    records: bool,
    /,
) -> tuple[list[Any], list[Any]]:
    """Makes the nest's new arrays read-only, and if it `records` brings the shadow up to date.

    `admit` gets each new value that is not plainly fixed, a list or a dict, and whether it lies
    within a record. It gives what shall stand in its place. Without it, the scan only looks. The
    results are all the values that can change and are no containers, and the new arrays and
    instances of `handle`. After an error, a shadow that it recorded is useless.
    """

def count_punctuation(header: bytes, /) -> int:
    """The commas and opening brackets of JSON, and of the JSON in its strings."""
