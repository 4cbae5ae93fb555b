"""Everything random in a loop of steps, as a function of the seed and the step's number."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

# Each use of the seed has its own branch, so that no two streams coincide.
ORDER, STEP, SHARD, TORCH_SHARD, LOADING, KEY = range(6)


def generator(seed: int, *branch: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=branch)))


def derived_seed(seed: int, *branch: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=branch).generate_state(1)[0])


def shards(
    seed: int, step: int, length: int, batch_size: int, count: int
) -> list[NDArray[np.int64]]:
    """Gives the rows of a step's batch, in up to `count` parts."""
    epoch, index = divmod(step, -(-length // batch_size))
    batch = _epoch_order(seed, epoch, length)[index * batch_size :][:batch_size]
    return np.array_split(batch, min(count, len(batch)))


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, length: int) -> NDArray[np.int64]:
    order = generator(seed, ORDER, epoch).permutation(length)
    order.flags.writeable = False
    return order
