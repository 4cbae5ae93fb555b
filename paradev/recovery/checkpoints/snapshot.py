"""What a checkpoint holds, and its form on the way to a file."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from paradev.recovery.checkpoints.nests import Encoder, KeyPath
from paradev.status import InvalidArgumentError


@dataclass(frozen=True)
class Snapshot:
    """A job's state at one step. `per_rank` is keyed by member id."""

    step: int
    seed: int
    fields: dict[str, Any]
    per_rank: dict[int, dict[str, Any]]


@dataclass(frozen=True)
class EncodedSnapshot:
    """A snapshot that shares only its arrays with the original, whose other parts may change."""

    step: int
    tree: str
    arrays: dict[str, NDArray[Any]]


def encode_snapshot(snapshot: Snapshot) -> EncodedSnapshot:
    if type(snapshot.step) is not int or snapshot.step < 0:
        raise InvalidArgumentError(
            f"a checkpoint's step must be an int of 0 or more, not {snapshot.step!r}"
        )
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

    encoder = Encoder(set_aside)
    tree = {
        part: encoder.encode(getattr(snapshot, part), (part,))
        for part in ("seed", "fields", "per_rank")
    }
    return EncodedSnapshot(snapshot.step, json.dumps(tree, separators=(",", ":")), arrays)
