"""Every collective against numpy, on cases that all ranks draw from the same seed."""

import random

import numpy as np
import pytest
from ranks.samples import (
    BITWISE,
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

from paradev.values.nests import Nest

pytestmark = pytest.mark.mpi


WHOLE = [dtype for dtype in NUMBERS if dtype.kind in "biu" or dtype.name == "int4"]


class Case:
    """One to three leaves on each rank. `columns[i][r]` is leaf i of rank r.

    Each rank draws for itself how its arrays lie, whether it passes `out`, and which way it takes.
    """

    def __init__(self, device, seed, dtypes, *, has_rows=False, is_uneven=False):
        draw, self._own = random.Random(seed), random.Random(f"{seed} {device.rank}")
        self.device, self.rank, self.size = device, device.rank, device.size
        self.op, self.root = draw.choice(OPS + BITWISE), draw.randrange(device.size)
        if self.op in BITWISE and dtypes is NUMBERS:
            dtypes = WHOLE
        self.form = draw.choice(["lone", "lone", "tuple", "dict"])
        self.columns = []
        for _ in range(1 if self.form == "lone" else draw.randint(1, 3)):
            dtype, axes = draw.choice(dtypes), draw.randint(has_rows, 3)
            tail = [draw.choice([0, 1, 2, 2, 3, 3, 5]) for _ in range(axes - 1)]
            rows = [draw.randrange(draw.choice([3, 10, 100, 6000])) for _ in range(device.size)]
            shapes = [(rows[r * is_uneven], *tail)[:axes] for r in range(device.size)]
            self.columns.append([sample(draw.getrandbits(32), shape, dtype) for shape in shapes])
        self._leaves = [self._laid_out(arrays[self.rank], LAYOUTS) for arrays in self.columns]
        self.x, self.note = self.nest(self._leaves), f"seed {seed}"

    def run(self, kind, x, rule, **options):
        """Makes the call, and checks that each leaf of the result is `rule(column)`."""
        self.expect(kind, x, None if rule is None else self.results(rule), **options)

    def expect(self, kind, x, expected, **options):
        out = self._own.choice([None, self._out_for(expected)])
        found = self.call(kind, x, out=out, **options)
        assert_same(found, expected, self.note)
        assert found is out or out is None or expected is None, self.note
        assert_same(self.x, self.results(lambda arrays: arrays[self.rank]), f"{self.note}, input")

    def call(self, kind, x, **options):
        method = getattr(type(self.device), kind)
        return self._own.choice([method, method, method.__wrapped__])(self.device, x, **options)

    def check(self, found, rule):
        assert_same(found, self.results(rule), self.note)

    def results(self, rule):
        return self.nest(map(rule, self.columns))

    def value_of(self, rank):
        return self.results(lambda arrays: arrays[rank])

    def writable(self):
        return self.results(lambda arrays: self._laid_out(arrays[self.rank], LAYOUTS[:-1]))

    def if_root(self, value):
        return value if self.rank == self.root else None

    def total(self, arrays):
        return reduced(arrays, self.op)

    def rows(self, array):
        return np.array_split(array, self.size)[self.rank]

    def nest(self, leaves):
        if self.form == "dict":
            return dict(zip("cab", leaves, strict=False))
        return tuple(leaves) if self.form == "tuple" else next(iter(leaves))

    def _laid_out(self, array, layouts):
        return laid_out(array, self._own.choice(["plain"] * 4 + layouts))

    def _out_for(self, expected):
        if expected is None:
            return "ignored"
        return Nest(expected).map(lambda array: self._laid_out(np.zeros_like(array), LAYOUTS[:-1]))


def joined(arrays):
    return np.concatenate([np.atleast_1d(array) for array in arrays], dtype=native(arrays[0]).dtype)


def all_reduce(device, seed):
    case = Case(device, seed, NUMBERS)
    case.run("all_reduce", case.x, case.total, op=case.op)


def all_reduce_over_its_input(device, seed):
    case = Case(device, seed, NUMBERS)
    if any(case.total(arrays).dtype != arrays[0].dtype for arrays in case.columns):
        return
    x = case.writable()
    options = {"in_place": True} if (seed + device.rank) % 3 else {"out": x}
    assert case.call("all_reduce", x, op=case.op, **options) is x
    case.check(x, case.total)


def reduce(device, seed):
    case = Case(device, seed, NUMBERS)
    case.run("reduce", case.x, case.if_root(case.total), op=case.op, root=case.root)


def reduce_scatter(device, seed):
    case = Case(device, seed, NUMBERS, has_rows=True)
    case.run("reduce_scatter", case.x, lambda arrays: case.rows(case.total(arrays)), op=case.op)


IDENTITIES = {
    "sum": 0,
    "prod": 1,
    "any": 0,
    "all": 1,
    **dict(zip(BITWISE, [-1, 0, 0], strict=True)),
}


def scan(device, seed):
    case, is_exclusive = Case(device, seed, NUMBERS), bool(seed % 2)
    count = device.rank + 1 - is_exclusive

    def prefix(arrays):
        if count:
            return reduced(arrays[:count], case.op, placement=["one host"] * count)
        like = case.total(arrays)
        return np.full(like.shape, IDENTITIES[case.op]).astype(like.dtype)

    rule = prefix if count or case.op in IDENTITIES else None
    case.run("scan", case.x, rule, op=case.op, exclusive=is_exclusive)


def all_gather(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, is_uneven=True)
    case.run("all_gather", case.x, joined)


def gather(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, is_uneven=True)
    case.run("gather", case.x, case.if_root(joined), root=case.root)


def broadcast(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS)
    x = case.x if seed % 2 else case.if_root(case.x)
    case.run("broadcast", x, lambda arrays: arrays[case.root], root=case.root)
    x = case.writable()
    assert case.call("broadcast", x, root=case.root, out=x) is x
    case.check(x, lambda arrays: arrays[case.root])


def scatter(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, has_rows=True)
    x = case.x if seed % 2 else case.if_root(case.x)
    case.run("scatter", x, lambda arrays: case.rows(arrays[case.root]), root=case.root)


def all_to_all(device, seed):
    case = Case(device, seed, NUMBERS + OTHERS, has_rows=True, is_uneven=True)
    case.run("all_to_all", case.x, lambda arrays: joined(list(map(case.rows, arrays))))


def moves_of_parts(device, seed):
    case, size = Case(device, seed, NUMBERS + OTHERS, is_uneven=True), device.size
    values, root = list(map(case.value_of, range(size))), case.root
    case.expect("all_gather", case.x, values, parts=True)
    case.expect("gather", case.x, case.if_root(values), parts=True, root=root)
    case.expect("scatter", case.if_root(values), values[device.rank], parts=True, root=root)
    turned = values[device.rank :] + values[: device.rank]  # Rank a has value a + b for rank b.
    case.expect("all_to_all", turned, turned, parts=True)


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
    all_reduce_over_its_input,
    scan,
    moves_of_parts,
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_collective_gives_what_numpy_gives(device, check):
    # Every rank makes every rank's data, so a seed's cost grows with the square of their number.
    for seed in range(20 if device.size <= 3 else 8):
        check(device, 1000 * CHECKS.index(check) + seed)
