"""Restoring numpy's generators in place.

A generator is three objects, each of which others may share: itself, a bit generator that draws,
and a seed sequence that spawns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def capture(generator: np.random.Generator) -> Callable[[], None]:
    """Gives what returns it to its present state, in place."""
    bits: Any = generator.bit_generator
    state, spawned = bits.state, getattr(bits.seed_seq, "n_children_spawned", None)

    def undo() -> None:
        bits.state = state
        if type(seeds := bits.seed_seq) is np.random.SeedSequence:
            _set(seeds, seeds.state | {"n_children_spawned": spawned})

    return undo


def assemble(
    generator: np.random.Generator, share: Callable[[str, object], Any]
) -> np.random.Generator:
    """Gives `generator`, made of whatever `share` gives for each of its parts by name."""
    own: Any = generator.bit_generator
    bits = share("<bits>", own)
    if bits is not own:
        return np.random.Generator(bits)
    if (
        bits.seed_seq is not None
        and (seeds := share("<seeds>", bits.seed_seq)) is not bits.seed_seq
    ):
        bits.__setstate__((bits.state, seeds))
    return generator


def overwrite(old: Any, new: object, adopt: Callable[[object, object], Any]) -> object:
    """Gives the like of `new`, which is `old` if that can be. `adopt` does so for its parts."""
    target: Any = new if old is None else old
    if isinstance(new, np.random.Generator):
        bits = adopt(old and old.bit_generator, new.bit_generator)
        return target if bits is target.bit_generator else np.random.Generator(bits)
    if isinstance(new, np.random.BitGenerator):
        target.__setstate__((new.state, adopt(old and old.seed_seq, new.seed_seq)))
    elif isinstance(new, np.random.SeedSequence):
        _set(target, new.state)
    return target


def is_part(value: object) -> bool:
    """Says whether it is one of the three, without importing `numpy.random`."""
    return type(value).__module__.startswith("numpy.random.")


def _set(seeds: Any, state: Mapping[str, object]) -> None:
    seeds.__init__(**state)  # Its attributes are read-only.
