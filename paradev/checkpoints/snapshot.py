"""What a checkpoint holds, and its form on the way to a file or to another rank."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paradev.checkpoints.codec import Decoder, Encoder, KeyPath
from paradev.status import InvalidArgumentError


@dataclass(frozen=True)
class Encoded:
    """A nest as JSON. It shares only its arrays with the original, whose other parts may change."""

    tree: str
    arrays: dict[str, NDArray[Any]]

    def decode(self, template: Any = None) -> Any:
        buffers = {name: flat_bytes(array) for name, array in self.arrays.items()}
        return Decoder(buffers, template).decode(json.loads(self.tree))


@dataclass(frozen=True)
class Snapshot:
    """A job's state at one step.

    `per_rank` and `member_notes` are keyed by member id. To be saved, their values may be `Encoded`
    already, under the paths `("per_rank", member)` and `("member_notes", member)`.
    """

    step: int
    seed: int
    fields: dict[str, Any]
    per_rank: dict[int, Any]
    notes: dict[str, Any] = field(default_factory=dict)
    """What is known of the fields and the run, beyond the values. Early releases wrote none."""
    member_notes: dict[int, Any] = field(default_factory=dict)
    short_of: tuple[int, ...] = ()
    """If `per_rank` lacks members that the run has lost, all those that it began with."""


@dataclass(frozen=True)
class EncodedSnapshot:
    step: int
    tree: str
    notes: str
    short_of: tuple[int, ...]
    arrays: dict[str, NDArray[Any]]


def encode(value: Any, *path: Any) -> Encoded:
    """The names of the arrays begin with `path`."""
    arrays: dict[str, NDArray[Any]] = {}
    uses: Counter[str] = Counter()

    def set_aside(path: KeyPath, array: NDArray[Any]) -> str:
        # safetensors' names must be valid UTF-8, and distinct even for the keys 1 and "1".
        name = stem = "/".join(map(str, path)).encode(errors="backslashreplace").decode()
        while name in arrays:
            uses[stem] += 1
            name = f"{stem}#{uses[stem]}"
        arrays[name] = array
        return name

    return Encoded(
        json.dumps(Encoder(set_aside).encode(value, path), separators=(",", ":")), arrays
    )


def encode_snapshot(snapshot: Snapshot) -> EncodedSnapshot:
    if type(snapshot.step) is not int or snapshot.step < 0:
        raise InvalidArgumentError(
            f"a checkpoint's step must be an int of 0 or more, not {snapshot.step!r}"
        )
    arrays: dict[str, NDArray[Any]] = {}

    def node(value: Any, *path: Any) -> str:
        encoded = value if isinstance(value, Encoded) else encode(value, *path)
        arrays.update(encoded.arrays)
        return encoded.tree

    def by_member(part: str) -> str:
        items = getattr(snapshot, part).items()
        pairs = (f"[{node(member, part)},{node(value, part, member)}]" for member, value in items)
        return f'["dict",[{",".join(pairs)}]]'

    seed, fields = node(snapshot.seed, "seed"), node(snapshot.fields, "fields")
    tree = f'{{"seed":{seed},"fields":{fields},"per_rank":{by_member("per_rank")}}}'
    notes = (
        f'{{"notes":{node(snapshot.notes, "notes")},"member_notes":{by_member("member_notes")}}}'
    )
    return EncodedSnapshot(snapshot.step, tree, notes, snapshot.short_of, arrays)


def flat_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Gives the bytes in C order. They are a view if `array` is C-contiguous."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    return np.atleast_1d(array).view(f"V{array.itemsize}").ravel().view(np.uint8)
