"""Reductions whose op is a function, and the first rank of an exclusive scan."""

import collections
import functools
import operator
import random
import threading

import numpy as np
import pytest
from ranks.samples import assert_same, rows_of, sample

import paradev

pytestmark = pytest.mark.mpi


def pair(a, b):
    """It shows the order of the fold, and its brackets."""
    return [a, b]


VALUES = [
    lambda rank: rank,
    lambda rank: None,
    lambda rank: "x" * (rank * 50_000),
    lambda rank: collections.Counter(str(rank)),
    lambda rank: (np.float32(0.1), np.float16("nan"), np.uint64(2**63 + rank), np.True_),
    lambda rank: sample(rank, (rank, 2)),
    lambda rank: sample(rank, 70_000)[::2],
    lambda rank: {"rows": sample(rank, 3), "words": np.array(["a", "b"])},
    lambda rank: NotImplemented if rank else 0,
]


def test_a_function_folds_whole_values_in_rank_order(device):
    rank, size = device.rank, device.size
    for seed in range(40):
        draw, own = random.Random(seed), random.Random(f"{seed} {rank}")
        values, root = [draw.choice(VALUES)(r) for r in range(size)], draw.randrange(size)

        def check(kind, count, values=values, own=own, seed=seed, **options):
            method = getattr(type(device), kind)
            found = own.choice([method, method.__wrapped__])(device, values[rank], pair, **options)
            expected = functools.reduce(pair, values[:count]) if count else None
            assert_same(found, expected, f"seed {seed}")

        check("all_reduce", size)
        check("reduce", size if rank == root else 0, root=root)
        check("scan", rank + 1)
        check("scan", rank, exclusive=True)


def test_every_rank_gets_the_same_result_whatever_the_function_does(device):
    found = device.all_reduce(0.0, lambda a, b: a + random.SystemRandom().random() + device.rank)
    assert device.all_gather(found, parts=True) == [found] * device.size


def test_a_function_may_change_its_arguments(device):
    own = [device.rank]
    assert device.scan(own, operator.iadd) == list(range(device.rank + 1))
    assert device.all_reduce(own, operator.iadd) == list(range(device.size))
    assert own == [device.rank]
    tensors = device.scan([device.tensor(device.rank)], operator.iadd)
    assert [tensor.item() for tensor in tensors] == list(range(device.rank + 1))


def test_a_functions_result_is_scattered_and_written(device):
    arrays = [sample(rank, (5, 2)) for rank in range(device.size)]
    x, total = arrays[device.rank].copy(), functools.reduce(np.hypot, arrays)
    assert_same(device.reduce_scatter(x, np.hypot), rows_of(total, device))
    out = np.empty_like(rows_of(total, device)) if device.rank % 2 else None
    assert_same(device.reduce_scatter(x, np.hypot, out=out), rows_of(total, device))
    out = np.zeros_like(x)
    device.reduce(x, np.hypot, out=out)
    assert_same(out, np.zeros_like(x) if device.rank else total)
    assert device.all_reduce(x, np.hypot, in_place=True) is x
    assert_same(x, total)


def test_a_function_of_tensors_gives_tensors(device):
    x, rank = device.tensor(device.rank + 1.0), device.rank
    totals = np.cumprod(np.arange(1.0, device.size + 1))
    assert device.all_reduce(x, operator.mul).numpy() == totals[-1]
    assert device.scan(x, operator.mul).numpy() == totals[rank]
    found = device.reduce(x, operator.mul), device.scan(x, operator.mul, exclusive=True)
    assert found[rank == 0] is None
    assert found[rank > 0].numpy() == totals[rank - 1]


def test_a_function_of_tensors_is_checked_and_its_exception_frees_the_others(device):
    if device.size == 1:
        pytest.skip("needs a peer")
    x, is_first = device.tensor(np.ones(device.size)), device.rank == 0
    for call in (
        lambda: device.all_reduce(x, np.maximum if is_first else np.minimum),
        lambda: device.scan(x, np.add, exclusive=is_first, name="named"),
        lambda: (device.scan if is_first else device.reduce_scatter)(x, np.add),
    ):
        with pytest.raises(paradev.InvalidArgumentError, match=r"(?s)disagree.* by function"):
            call()
    with pytest.raises((ZeroDivisionError, paradev.UnknownError), match="by zero"):
        device.all_reduce(x, lambda a, b: 1 / 0 if is_first else a)
    assert device.all_reduce(1) == device.size


class StubbornError(Exception):
    def __init__(self, first, second):
        super().__init__(f"cannot be made again from {first}")


class WordyError(Exception):
    def __init__(self, key):
        super().__init__(f"bad key {key}")
        self.key = key


@pytest.mark.parametrize("kind", ["all_reduce", "reduce", "reduce_scatter", "scan"])
def test_a_functions_exception_is_raised_on_every_rank(device, kind):
    if device.size == 1:
        pytest.skip("one value needs no function")

    def refuse_the_last(error, a, b):
        if b[0] == device.size - 1:
            raise error
        return b

    def run(function):
        return getattr(device, kind)(np.array([device.rank]), function)

    for attempt in range(10):
        with pytest.raises(KeyError, match=f"key {attempt}"):
            run(functools.partial(refuse_the_last, KeyError(f"key {attempt}")))
    with pytest.raises(StubbornError, match="cannot be made again from 1"):
        run(functools.partial(refuse_the_last, StubbornError(1, 2)))
    with pytest.raises(WordyError) as caught:
        run(functools.partial(refuse_the_last, WordyError(7)))
    assert (str(caught.value), caught.value.key) == ("bad key 7", 7)
    with pytest.raises((KeyError, paradev.UnknownError), match="locked"):
        run(functools.partial(refuse_the_last, KeyError("locked", threading.Lock())))
    with pytest.raises(TypeError, match="does not take these values"):
        run(lambda a, b: NotImplemented)
    assert device.all_reduce(1) == device.size


def test_what_cannot_be_pickled_fails_the_call_on_every_rank(device):
    value = threading.Lock() if device.rank == device.size - 1 else None
    with pytest.raises(paradev.InvalidArgumentError, match="cannot be pickled"):
        device.all_reduce(value, pair)
    if device.size > 1:
        with pytest.raises(paradev.InvalidArgumentError, match="cannot be pickled"):
            device.all_reduce(1, lambda a, b: threading.Lock())
    assert device.all_reduce(1, operator.add) == device.size


def test_an_abort_frees_the_ranks_that_wait_for_a_function(device):
    if device.size == 1:
        pytest.skip("one value needs no function")

    def abort(a, b):
        device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard")

    with pytest.raises(paradev.DataLossError, match="bad shard"):  # noqa: PT012 (it may be either)
        device.all_reduce(1, abort)
        device.barrier()
    device.reset_collectives()
    assert device.all_reduce(device.rank, max) == device.size - 1


@pytest.mark.parametrize(
    ("op", "x", "identity"),
    [
        ("sum", 2.5, 0.0),
        ("sum", True, 0),
        ("prod", 3, 1),
        ("any", 3, False),
        ("all", 0, True),
        ("bitwise_and", 6, -1),
        ("bitwise_and", np.uint8(6), np.uint8(255)),
        ("bitwise_or", True, False),
        ("min", 1.0, None),
        ("mean", {"a": 1}, None),
    ],
)
def test_an_exclusive_scan_gives_the_first_rank_the_identity(device, op, x, identity):
    for method in device.scan, functools.partial(type(device).scan.__wrapped__, device):
        found = method(x, op, exclusive=True)
        assert_same(device.broadcast(found), identity)
