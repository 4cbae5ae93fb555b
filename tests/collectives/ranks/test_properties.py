"""Every collective against numpy, on cases that all ranks draw from the same seed."""

import random

import numpy as np
import pytest
from ranks.samples import (
    LAYOUTS,
    NUMBERS,
    OPS,
    OTHERS,
    assert_same,
    laid_out,
    native,
    reduced,
    sample,
)

pytestmark = pytest.mark.mpi


class Case:
    """One to three leaves on each rank. `columns[i][r]` is leaf i of rank r."""

    def __init__(self, device, seed, dtypes, *, has_rows=False, is_uneven=False):
        draw = random.Random(seed)
        self.rank, self.size = device.rank, device.size
        self.op, self.root = draw.choice(OPS), draw.randrange(device.size)
        self.form = draw.choice(["lone", "tuple", "dict"])
        self.columns, own = [], []
        for _ in range(1 if self.form == "lone" else draw.randint(1, 3)):
            dtype, axes = draw.choice(dtypes), draw.randint(has_rows, 3)
            tail = [draw.choice([0, 1, 2, 2, 3, 3, 5]) for _ in range(axes - 1)]
            rows = [draw.randrange(draw.choice([3, 10, 100, 6000])) for _ in range(device.size)]
            shapes = [(rows[r * is_uneven], *tail)[:axes] for r in range(device.size)]
            self.columns.append([sample(draw.getrandbits(32), shape, dtype) for shape in shapes])
            layouts = draw.choices(["plain"] * 4 + LAYOUTS, k=device.size)
            own.append(laid_out(self.columns[-1][self.rank], layouts[self.rank]))
        self.x, self.note = self._nest(own), f"seed {seed}"

    def check(self, found, rule, is_for_root=False):
        is_kept = self.rank == self.root or not is_for_root
        assert_same(found, self._nest(map(rule, self.columns)) if is_kept else None, self.note)
        inputs = self._nest(arrays[self.rank] for arrays in self.columns)
        assert_same(self.x, inputs, f"{self.note}, the input")

    def total(self, arrays):
        return reduced(arrays, self.op)

    def rows(self, array):
        return np.array_split(array, self.size)[self.rank]

    def _nest(self, leaves):
        if self.form == "dict":
            return dict(zip("cab", leaves, strict=False))
        return tuple(leaves) if self.form == "tuple" else next(iter(leaves))


def joined(arrays):
    return np.concatenate([np.atleast_1d(array) for array in arrays], dtype=native(arrays[0]).dtype)


def all_reduce(device, seed):
    case = Case(device, seed, NUMBERS)
    case.check(device.all_reduce(case.x, case.op), case.total)


def reduce(device, seed):
    case = Case(device, seed, NUMBERS)
    case.check(device.reduce(case.x, case.op, case.root), case.total, is_for_root=True)


def reduce_scatter(device, seed):
    case = Case(device, seed, NUMBERS, has_rows=True)
    case.check(device.reduce_scatter(case.x, case.op), lambda arrays: case.rows(case.total(arrays)))


def all_gather(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, is_uneven=True)
    case.check(device.all_gather(case.x), joined)


def gather(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, is_uneven=True)
    case.check(device.gather(case.x, case.root), joined, is_for_root=True)


def broadcast(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS)
    found = device.broadcast(case.x if seed % 2 or device.rank == case.root else None, case.root)
    case.check(found, lambda arrays: arrays[case.root])


def scatter(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, has_rows=True)
    found = device.scatter(case.x if seed % 2 or device.rank == case.root else None, case.root)
    case.check(found, lambda arrays: case.rows(arrays[case.root]))


def all_to_all(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, has_rows=True, is_uneven=True)
    case.check(device.all_to_all(case.x), lambda arrays: joined(list(map(case.rows, arrays))))


def send_recv(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, is_uneven=True)
    dest, source = (device.rank + case.root) % device.size, (device.rank - case.root) % device.size
    case.check(device.send_recv(case.x, dest=dest, source=source), lambda arrays: arrays[source])


CHECKS = [
    all_reduce,
    reduce,
    reduce_scatter,
    all_gather,
    gather,
    broadcast,
    scatter,
    all_to_all,
    send_recv,
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_collective_gives_what_numpy_gives(device, check):
    # Every rank makes every rank's data, so a seed's cost grows with the square of their number.
    for seed in range(20 if device.size <= 3 else 8):
        check(device, 1000 * CHECKS.index(check) + seed)
