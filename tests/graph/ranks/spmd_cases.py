"""Traced functions while every rank runs the script."""

import numpy as np
import pytest
from graph.support import assert_close, bits, data, random_function, traces

import paradev
from paradev import InvalidArgumentError, grad
from paradev.collectives.call import Call

pytestmark = pytest.mark.mpi

SETTINGS = [{}, {"transport": "mpi"}, {"is_async": True}, {"streaming": False}]
COLLECTIVES = {
    "all_reduce": lambda d, x: d.all_reduce({"a": x.sum(0), "b": [x[0], None]}, "max")["a"],
    "weighted": lambda d, x: d.all_reduce(x.mean(0), "mean", weight=len(x)),
    "weighted by a tensor": lambda d, x: d.all_reduce(x[0], "mean", weight=(x > -9).sum()),
    "reduce": lambda d, x: d.reduce(x[0], root=1),
    "reduce_scatter": lambda d, x: d.reduce_scatter(x.T @ x),
    "scan": lambda d, x: d.scan(x[0], exclusive=True),
    "scan with no identity": lambda d, x: d.scan(x[0], "max", exclusive=True),
    "by a function": lambda d, x: d.all_reduce(x[0], lambda a, b: a * b - a),
    "scan by a function": lambda d, x: d.scan(x[0], lambda a, b: a * b - a, exclusive=True),
    "all_gather": lambda d, x: d.all_gather(x),
    "gather": lambda d, x: d.gather(x, 1),
    "broadcast": lambda d, x: d.broadcast(x[0], 1),
    "scatter": lambda d, x: d.scatter(x.T @ x, 1),
    "all_to_all": lambda d, x: d.all_to_all(x),
    "gathered parts": lambda d, x: d.all_gather(x, parts=True)[-1],
    "swapped parts": lambda d, x: d.all_to_all([x * r for r in range(d.size)], parts=True)[0],
    "mirror": lambda d, x: d.mirror(x[0]),
    "shard": lambda d, x: d.shard(x.T) + d.shard(np.ones((4, 1))),
    "pack": lambda d, x: x * d.pack(list(range(1, d.size + 1))),
}


@pytest.fixture(params=SETTINGS, ids=str)
def any_device(request):
    with paradev.ParallelDevice(timeout=60, **request.param) as device:
        yield device


@pytest.fixture
def reductions(monkeypatch):
    """One item for each reduction that reaches the channel."""
    calls, reduce = [], Call.reduce
    monkeypatch.setattr(Call, "reduce", lambda *arguments: calls.append(reduce(*arguments)))
    return calls


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_collectives_and_their_derivatives_match_the_eager_ones(device, kind):
    def loss(x):
        y = COLLECTIVES[kind](device, np.sin(x))
        return x.sum() if y is None else (y**3).sum() * (device.rank + 1)

    def derivatives(function):
        second = grad(lambda x: (grad(function)(x) ** 2).sum())
        return lambda x: (grad(function)(x), second(x), paradev.jvp(function, (x,), (x * x,))[1])

    x = device.shard(data(2 * device.size + 1, 4))
    assert bits(paradev.function(loss)(x)) == bits(loss(x))
    expected = derivatives(loss)(x)
    assert_close(derivatives(paradev.function(loss))(x), expected, 1e-10)
    assert_close(paradev.function(derivatives(loss))(x), expected, 1e-10)


def test_uneven_lengths_are_right_though_ranks_retrace_at_other_calls(any_device):
    device = any_device

    @paradev.function
    def means(x):
        rows = device.all_gather(x)
        counted = device.all_reduce(x.sum(0)) / device.all_reduce(len(x))
        return counted, rows.sum(0) / rows.shape[0], rows.reshape(rows.shape[0] * 2)

    for count in range(device.size, 3 * device.size):
        whole = data(count, 2, seed=count, dtype=np.float32)
        expected = whole.mean(0), whole.mean(0), whole.ravel()
        assert_close(means(device.shard(whole)), expected, 1e-6)
    assert traces(device, means) == (2 if device.rank == device.size - 1 else 3)


def test_a_gathered_length_that_python_needs_is_checked(device):
    function = paradev.function(lambda x: x * len(device.all_gather(x)))
    assert function(device.shard(np.ones(device.size))).item() == device.size
    with pytest.raises(InvalidArgumentError, match=r"took this number to be.*x / x.shape\[0\]"):
        function(device.shard(np.ones(device.size + 1)))


def test_collectives_on_plain_values_happen_in_every_call(device, reductions):
    device.all_reduce(np.ones(2))  # The next such call would be an express one.

    @paradev.function
    def function():
        device.barrier()
        return device.all_reduce(np.ones(2) * device.rank)

    reductions.clear()
    for _ in range(3):
        assert function().numpy().tolist() == [sum(range(device.size))] * 2
    assert len(reductions) == 3


@pytest.mark.parametrize("stage", ["run", "trace"])
def test_a_failure_on_one_rank_frees_its_peers(any_device, stage):
    device = any_device

    @paradev.function
    def function(x, index, is_broken):
        if is_broken:
            raise InvalidArgumentError("index 9 is refused")
        return device.all_reduce(device.all_reduce(x)[index])

    x, is_culprit = device.tensor([1, 2]), device.rank == 1
    assert function(x, np.int64(0), False).item() == device.size**2
    with pytest.raises(InvalidArgumentError, match="index 9") as caught:
        (function(x, np.int64(9 * is_culprit), is_culprit and stage == "trace"), device.sync())
    assert caught.value.ranks == (1,)
    assert stage == "trace" or "node 'getitem', traced at spmd_cases.py" in str(caught.value)
    assert function(x, np.int64(1), False).item() == 2 * device.size**2
    assert device.all_reduce(1) == device.size


def test_independent_all_reduces_take_one_call(device, reductions):
    def body(x):
        return [device.all_reduce((x * n).astype(dtype)) / 2 for n, dtype in enumerate("dfei" * 3)]

    x = device.tensor(data(5, seed=device.rank))
    expected = bits(body(x))
    reductions.clear()
    assert bits(paradev.function(body)(x)) == expected
    assert len(reductions) == 1


def test_ranks_whose_graphs_differ_agree_on_their_collectives(device, reductions):
    def body(x, is_chained):
        first = device.all_reduce(x)
        second = device.all_reduce(first if is_chained else -x)
        return 2 * (first if device.rank else second)

    x, function = device.tensor(data(3, seed=device.rank)), paradev.function(body)
    for is_chained, count in (False, 1), (device.rank == 1, 2), (False, 1):
        expected = bits(body(x, is_chained))
        reductions.clear()
        assert bits(function(x, is_chained)) == expected
        assert len(reductions) == count


def test_ranks_that_disagree_are_told(device):
    function = paradev.function(lambda x: [device.all_reduce(x.sum()), device.all_reduce(x)])
    with pytest.raises(InvalidArgumentError, match="disagree on the shape"):
        function(device.tensor(np.ones(1 + device.rank)))
    assert function(device.tensor([1]))[0].item() == device.size


@np.errstate(all="ignore")
def test_random_graphs_keep_their_bits(device):
    x, y = device.tensor((data(5, 5, seed=device.rank), data(5, 5, seed=9 - device.rank)))
    for seed in range(12):
        python = random_function(seed, device.all_reduce)
        assert bits(paradev.function(python)(device, x, y)) == bits(python(device, x, y)), seed


def test_scans_bitwise_ops_and_functions_are_exported(device):
    def calls(x):
        return (
            device.scan(x, exclusive=True),
            device.scan(x, "mean"),
            device.all_reduce(x, "bitwise_xor"),
            device.all_reduce(x, lambda a, b: 10 * a + b),
        )

    x = device.tensor(np.array([1, device.rank + 1]))
    exported = paradev.function(calls).graph(x).export()
    found = [y.numpy().tolist() for y in paradev.Graph.load(device, exported)(x)]
    rank, ones, counts = device.rank, [1] * device.size, range(1, device.size + 1)
    assert found == [
        [rank, sum(range(rank + 1))],
        [1, 1 + rank / 2],
        [np.bitwise_xor.reduce(column) for column in (ones, counts)],
        [int("".join(map(str, column))) for column in (ones, counts)],
    ]


def test_a_graph_loads_on_other_ranks_unless_it_is_one_ranks_own(device):
    x = device.tensor(data(4, seed=device.rank))
    common = paradev.function(lambda x: device.all_reduce(x * x)).graph(x).export()
    own = paradev.function(device.shard).graph(x).export()
    common, own = device.broadcast((common, own))
    assert bits(paradev.Graph.load(device, common)(x)) == bits(device.all_reduce(x * x))
    if device.rank:
        with pytest.raises(paradev.FailedPreconditionError, match="only rank 0 of"):
            paradev.Graph.load(device, own)
