"""Dataclasses in collectives and sums, on every rank."""

import dataclasses
import fractions
import sys

import numpy as np
import pytest
from values.records import Layer, OtherPair, Pair, Phase, assert_sum_of_totals, totals

import paradev
from paradev import InvalidArgumentError

pytestmark = pytest.mark.mpi


def test_reductions_add_the_numbers_and_keep_the_rest(device):
    own, ranks = totals(device.rank), range(device.size)
    if device.rank == 0:  # Neither a cache nor an assigned default makes it differ.
        own.count = int(own.squared)
    assert_sum_of_totals(device.all_reduce(own), ranks)
    assert_sum_of_totals(device.all_reduce({"in": [own]}, wait=False).join()["in"][0], ranks)
    assert_sum_of_totals(device.scan(own), ranks[: device.rank + 1])
    if (found := device.reduce(own, root=0)) is not None:
        assert_sum_of_totals(found, ranks)
    mean = device.all_reduce(Pair(float(device.rank), "same"), "mean", weight=device.rank + 1)
    assert mean == Pair(pytest.approx(np.average(ranks, weights=np.add(ranks, 1))), "same")


def test_splits_cut_the_arrays_and_out_takes_a_dataclass(device):
    rank, size = device.rank, device.size
    own = Layer(w=np.arange(size) + 10 * rank)
    everyones = np.arange(size) + 10 * np.arange(size)[:, None]
    for found, expected in [
        (device.reduce_scatter(own), everyones.sum(0)[rank : rank + 1]),
        (device.scatter(own if rank == 0 else None), [rank]),
        (device.all_to_all(own), everyones[:, rank]),
    ]:
        assert dataclasses.replace(found, w=found.w.tolist()) == Layer(w=list(expected))
    assert device.all_reduce(own, in_place=True) is own
    assert own.w.tolist() == everyones.sum(0).tolist()


def test_gathers_and_broadcasts_move_them_whole(device):
    rank, ranks = device.rank, range(device.size)
    assert device.all_gather(Pair(rank, "x" * rank)) == [Pair(r, "x" * r) for r in ranks]
    found = device.all_gather({"p": Pair(rank) if rank else "none", "n": rank})
    assert found["p"] == [Pair(r) if r else "none" for r in ranks]
    found = device.broadcast(Pair(np.arange(rank + 1), f"rank {rank}"))
    assert (found.left.tolist(), found.right) == ([0], "rank 0")
    own = Pair(rank)
    own.right = own
    found = device.broadcast(own)
    assert found.right is found
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        device.all_reduce(own)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (Pair(1), OtherPair(1), r"(?s)the class of the value\n.*records.Pair.*records.OtherPair"),
        ([Pair(1)], [{"left": 1, "right": None}], r"class of the value at \[0\]"),
        (Pair(1, "a"), Pair(1, "b"), r"(?s)static field \['right'\].*'a'.*'b'"),
        (Pair(1, "a" * 999), Pair(1, "a" * 998 + "b"), r"static field \['right'\]"),
        (Pair(1, Phase.TEST), Pair(1, Phase.TRAIN), "Phase.TRAIN"),
        (Layer(w=1), Layer(w=1, width=4), r"static field \['width'\]"),
        (Layer(w=1), Layer(w=1, activation=np.sin), "sin"),
        (Layer(w=1), Layer(w=1.0), r"dtype of \['w'\]"),
    ],
)
def test_ranks_that_disagree_are_told_on_what(device, usual, odd, message):
    is_odd = device.rank == device.size - 1
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        device.all_reduce(odd if is_odd else usual)
    assert caught.value.ranks == (device.size - 1,)
    assert device.all_reduce(1) == device.size


@pytest.mark.parametrize("quantity", [fractions.Fraction(1, 2), np.ma.ones(2), 2**70])
def test_a_quantity_that_cannot_be_added_is_not_taken_for_static(device, quantity):
    with pytest.raises(InvalidArgumentError, match=r"cannot reduce the value at \['right'\]"):
        device.all_reduce(Pair(1, quantity))


def in_a_step(device, work):
    for step in device.steps(paradev.State({}), 1):
        with step:
            found = work(step)
    return found


@pytest.mark.parametrize("count", [1, 7])
def test_a_sum_of_shards_gives_the_class_also_to_a_rank_without_one(device, count):
    found = in_a_step(device, lambda step: step.sum(totals, range(count)))
    assert_sum_of_totals(found, range(count))


def test_a_sum_of_shards_takes_local_classes_and_refuses_unlike_ones(device):
    @dataclasses.dataclass
    class Local:
        n: int
        function: object = lambda: None

    assert in_a_step(device, lambda step: step.sum(Local, range(8))) == Local(28)
    for function, count, message in [
        (Local, 1, "has no shard"),
        (lambda n: Pair(n, "ab"[n // 7]), 8, r"(?s)\['right'\] is 'a'.*\['right'\] is 'b'"),
    ]:
        with device.split(0) as part, pytest.raises(paradev.StatusError, match=message):
            in_a_step(part, lambda step: step.sum(function, range(count)))  # noqa: B023


def test_derivatives_follow_tensors_through_a_dataclass(device):
    def loss(x):
        total = device.all_reduce(Pair(x * x, "name"))
        return total.left + device.broadcast(Pair(3 * x) if device.rank == 0 else None).left

    x = device.tensor(device.rank + 1.0)
    expected = device.size * (2 * (device.rank + 1) + 3 * (device.rank == 0))
    assert paradev.grad(loss)(x).item() == expected
    with pytest.raises(paradev.FailedPreconditionError, match="without parts=True"):
        paradev.grad(lambda x: device.all_gather(Pair(x))[0].left)(x)


def test_a_trace_reduces_a_dataclass_and_compares_its_static_fields(device):
    @paradev.function
    def total(x, name):
        return device.all_reduce(Layer(w=x, name=name)).w

    x = device.tensor(device.rank + 1)
    assert total(x, "same").item() == sum(range(device.size + 1))
    with pytest.raises(InvalidArgumentError, match="rank 0"):
        total(x, f"rank {device.rank}")


def test_none_of_this_has_imported_jax(device, request):
    has_jax_tests = any("jax" in item.path.name for item in request.session.items)
    assert has_jax_tests or "jax" not in sys.modules
