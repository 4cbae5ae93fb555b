"""Seeded collectives on a device of any placement, each checked against numpy."""

import functools
import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from ranks import samples
from ranks.samples import NUMBERS, OPS, assert_same, reduced, rows_of

import paradev

# Where a transfer changes its way: inline, halved, in lanes, in frames, in pieces, in windows.
_LIMITS = [0, 40, 16 << 10, 63_424, 64 << 10, 96 << 10, 256 << 10, 512 << 10]
_DTYPES = [*NUMBERS, *["f4", "f2", ml_dtypes.bfloat16] * 6]

# Simulated ranks share a process, and each needs the arrays of all.
sample = functools.lru_cache(64)(samples.sample)


def _arrays(chance, size, dtype, nbytes):
    length = max(nbytes // np.dtype(dtype).itemsize + chance.randint(-1, 1), 0)
    return [sample(chance.getrandbits(32), length, dtype) for _ in range(size)]


def check_a_reduction(device, hosts, chance, nbytes=None):
    """A nest, so that leaves of several widths share frames."""
    op, root = chance.choice([*OPS, "sum", "mean"]), chance.randrange(device.size)
    lengths = [
        nbytes or chance.choice(_LIMITS),
        *chance.choices([2, 30, 900], k=chance.randrange(4)),
    ]
    chance.shuffle(lengths)
    leaves = [_arrays(chance, device.size, chance.choice(_DTYPES), length) for length in lengths]
    x = {str(key): arrays[device.rank] for key, arrays in enumerate(leaves)}
    totals = {str(key): reduced(arrays, op, hosts) for key, arrays in enumerate(leaves)}
    assert_same(device.all_reduce(x, op), totals, op)
    assert_same(device.all_reduce(x["0"][:3], op), totals["0"][:3], op)
    assert_same(device.reduce(x, op, root), totals if device.rank == root else None, op)
    earlier = leaves[0][: device.rank + 1]
    assert_same(device.scan(x["0"], op), reduced(earlier, op, ["in rank order"] * len(earlier)), op)
    rows = {key: rows_of(total, device) for key, total in totals.items()}
    assert_same(device.reduce_scatter(x, op), rows, op)


def check_moves(device, chance, nbytes=None):
    root, nbytes = chance.randrange(device.size), nbytes or chance.choice(_LIMITS)
    arrays = [
        sample(rank, chance.randint(nbytes // 2, nbytes), "u1") for rank in range(device.size)
    ]
    x, joined = arrays[device.rank], np.concatenate(arrays)
    given = x if device.rank == root else None
    assert_same(device.all_gather((x, x[:3]))[0], joined)
    assert_same(device.gather(x, root), joined if device.rank == root else None)
    assert_same(device.broadcast(given, root), arrays[root])
    out = arrays[root] * (device.rank == root)
    assert_same(device.broadcast(out, root, out=out), arrays[root])
    assert_same(device.scatter(given, root), rows_of(arrays[root], device))
    assert_same(device.all_to_all(x), np.concatenate([rows_of(array, device) for array in arrays]))
    assert device.all_gather(x.tobytes(), parts=True) == [array.tobytes() for array in arrays]


def check_a_mismatch(device, hosts, chance):
    """One rank or one host differs, so much that it takes another way through the channel."""
    odd = chance.randrange(device.size)
    is_odd = hosts[device.rank] == hosts[odd] if chance.random() < 0.5 else device.rank == odd
    if len(set(hosts)) == 1:
        is_odd = device.rank == odd
    lengths = chance.choice(list(itertools.permutations([None, 1, 9000, 100_000], 2)))
    out = np.full(lengths[is_odd] or 0, -1.0)
    with pytest.raises(paradev.InvalidArgumentError, match="ranks disagree"):
        device.all_reduce(np.ones_like(out), out=out) if len(out) else device.barrier()
    assert (out == -1).all()


def check_all(device, hosts, seed, rounds):
    chance = random.Random(seed)
    for _ in range(rounds):
        check_a_mismatch(device, hosts, chance)
        check_a_reduction(device, hosts, chance)
        check_moves(device, chance)
