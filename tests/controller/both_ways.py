"""What holds however a device of three ranks is driven. Each case gets a new sub-device.

Run as a script under a launcher, it tries them with every rank running them, then under `control`.
"""

import dataclasses
import itertools
import operator
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paradev
from paradev import Code, StatusError

SIZE = 3
CASES = []


def case(function):
    CASES.append(function)
    return function


@paradev.register_op("fail_on", dtype=lambda dtype, rank: dtype, takes_context=True)
def fail_on(context, x, *, rank):
    if context.rank == rank:
        raise KeyError("no such shard")
    return context.device.all_reduce(x)


@paradev.register_op("rounded_and_exact", outputs=2)
def rounded_and_exact(x):
    return x // 2, x / 2


@paradev.register_op("until_cancelled", takes_context=True)
def until_cancelled(context, x):
    while not context.cancelled:
        time.sleep(0.001)
    return x


def rows(dtype=np.float64, length=4):
    return [(np.arange(length) * (rank + 2) - rank).astype(dtype) for rank in range(SIZE)]


def assert_parts(device, tensor, expected):
    for found, wanted in zip(device.unpack(tensor), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


@case
def mirrored_plus_packed(device):
    assert device.unpack(device.mirror(20) + device.pack([3, -2, 0])) == [23, 18, 20]


@case
def nests_of_uneven_components_survive_a_round_trip(device):
    values = [{"a": np.ones((r, 2), "f4"), "b": (np.arange(r + 9000), None)} for r in range(SIZE)]
    for found, given in zip(device.unpack(device.pack(values)), values, strict=True):
        assert_array_equal(found["a"], given["a"], strict=True)
        assert_array_equal(found["b"][0], given["b"][0], strict=True)
        assert found["b"][1] is None


@case
def any_dtype_and_layout_travels(device):
    for dtype in ">f4", ml_dtypes.bfloat16, "M8[s]", "U3", bool, np.longdouble:
        for length in 0, 7, 60_000:
            array = (np.arange(2 * length) % 251).astype(dtype)[::2]
            wanted = array.astype(array.dtype.newbyteorder("="))
            assert_parts(device, device.shard(array), np.array_split(wanted, SIZE))
        assert_array_equal(device.mirror(array[:5]).numpy(), wanted[:5], strict=True)


@case
def a_value_is_taken_as_it_was_at_the_call(device):
    for length in 4, 400_000, 600_000:
        array = np.arange(length, dtype=float)
        mirrored, added = device.mirror(array), device.mirror(0.0) + array
        array[:] = -1
        for tensor in mirrored, added:
            assert_array_equal(tensor.numpy(), np.arange(length))


@case
def bad_packing_is_refused(device):
    tensor = device.mirror(1)
    for values in [1, 2], [1, 2.0, 3], [tensor] * SIZE:
        with pytest.raises(paradev.InvalidArgumentError, match="pack"):
            device.pack(values)
    with pytest.raises(paradev.InvalidArgumentError, match="not a plain ndarray"):
        device.unpack(np.ones(2))


@case
def two_hundred_dependent_additions_give_the_exact_total(device):
    total = device.pack(rows(np.int64))
    for term in range(200):
        total = total + term
        if term % 37 == 0:
            assert (total.shape, total.ndim, len(total), total.dtype) == ((4,), 1, 4, np.int64)
    assert_parts(device, total, [part + sum(range(200)) for part in rows(np.int64)])


@case
def numpy_functions_give_numpys_answers(device):
    def compute(x):
        square = np.tanh(x).reshape(2, 2)
        return np.where(square > 0.5, square @ square.T, -1)[::-1].sum(axis=0).astype("f4")

    assert_parts(device, compute(device.pack(rows())), [compute(part) for part in rows()])


@case
def a_numpy_function_without_an_op_may_fail_or_differ_on_one_rank(device):
    parts = [np.arange(rank + 1.0) for rank in range(SIZE)]
    x = device.pack(parts)
    with pytest.raises(paradev.InvalidArgumentError, match=r"linalg.cholesky.*positive"):
        np.linalg.cholesky(-x[:1, None])
    with pytest.raises(paradev.InvalidArgumentError, match="immutable"):
        np.copyto(np.zeros(1), x[:1])
    assert_parts(device, np.median(x) + 1, [np.median(part) + 1 for part in parts])
    text, pieces = np.array2string(x), np.unstack(x)
    if device._context.is_controller:
        assert device.unpack(text) == ["[0.]", "[0. 1.]", "[0. 1. 2.]"]
        assert device.unpack(pieces) == [(0,), (0, 1), (0, 1, 2)]
        assert device.unpack(np.array_equiv(x, 0)) == [True, False, False]
    else:
        assert (text, len(pieces)) == (str(parts[device.rank]), device.rank + 1)


@case
def a_metric_without_a_derivative_may_travel_with_the_loss(device):
    def both(x):
        return device.all_reduce({"loss": (x * x).sum(), "median": np.median(x)})

    x = device.pack(rows())
    for function in both, paradev.function(both):
        gradient = paradev.grad(lambda x, f=function: f(x)["loss"])(x)
        assert_parts(device, gradient, [2 * SIZE * part for part in rows()])
        with paradev.ForwardAccumulator(x, np.ones(4)) as accumulator:
            found = function(x)
        assert accumulator.jvp(found["loss"]).item() == 2 * np.sum(rows())
        with pytest.raises(paradev.UnimplementedError, match=r"numpy\.median"):
            accumulator.jvp(found["median"])
        with pytest.raises(paradev.UnimplementedError, match=r"numpy\.median"):
            paradev.grad(lambda x, f=function: f(x)["median"])(x)


@dataclasses.dataclass(frozen=True)
class Named:
    value: object
    name: str = "rows"


@case
def dataclasses_come_back_as_themselves(device):
    parts = [part.sum() for part in rows()]
    x, total = device.pack(list(map(Named, parts))), Named(sum(parts))
    assert device.unpack(device.all_reduce({"x": x})) == [{"x": total}] * SIZE
    assert device.unpack(device.broadcast(x, root=1)) == [Named(parts[1])] * SIZE
    assert device.unpack(device.all_gather(x)) == [list(map(Named, parts))] * SIZE
    assert device.unpack(device.mirror(total)) == [total] * SIZE
    traced = paradev.function(lambda value: device.all_reduce(Named(value)).value)
    assert traced(x.value).item() == total.value
    held = device.run(lambda own: Named(own.rank))
    assert device.unpack(device.all_reduce(held, "max")) == [Named(SIZE - 1)] * SIZE
    with pytest.raises(paradev.InvalidArgumentError, match=r"same static field \['name'\]"):
        device.pack([Named(1, name) for name in "aab"])


@case
def an_op_may_have_several_outputs_of_unknown_dtype(device):
    whole, exact = device.start_execute("rounded_and_exact", device.pack(rows(np.int32))).join()
    assert (whole.dtype, exact.dtype) == (np.int32, np.float64)
    assert_parts(device, exact - whole, [part / 2 - part // 2 for part in rows(np.int32)])


@case
def collectives_give_numpys_answers(device):
    parts = rows(length=SIZE)
    x, total = device.pack(parts), sum(parts)
    assert_array_equal(device.all_reduce({"x": x})["x"].numpy(), total)
    weights = device.pack([1, 0, 3])
    assert_array_equal(device.all_reduce(x, "mean", weight=weights), (parts[0] + 3 * parts[2]) / 4)
    assert_array_equal(device.all_gather(x).numpy(), np.concatenate(parts))
    assert_array_equal(device.broadcast(x, root=1).numpy(), parts[1])
    assert_parts(device, device.reduce_scatter(x), np.array_split(total, SIZE))
    assert_parts(device, device.scatter(x, root=2), np.array_split(parts[2], SIZE))
    assert_parts(device, device.all_to_all(x), list(np.transpose(parts)))
    assert_array_equal([t.numpy() for t in device.all_gather(x, parts=True)], parts)
    swapped = device.all_to_all([x + to for to in range(SIZE)], parts=True)
    assert_parts(device, swapped[1], [parts[1] + rank for rank in range(SIZE)])
    none, found, _ = device.unpack(device.reduce(x, root=1))
    assert none is None
    assert_array_equal(found, total)
    device.barrier()


@case
def scans_and_bitwise_ops_give_numpys_answers(device):
    parts = rows(np.int16)
    x = device.pack(parts)
    for op in "bitwise_and", "bitwise_or", "bitwise_xor":
        assert_parts(device, device.all_reduce(x, op), [getattr(np, op).reduce(parts)] * SIZE)
        assert_parts(device, device.scan(x, op), getattr(np, op).accumulate(parts))
    sums, maxima = np.cumsum(parts, 0, np.int16), np.maximum.accumulate(parts)
    assert_parts(device, device.scan({"x": x})["x"] + 1, sums + 1)
    assert_parts(device, device.scan(x, exclusive=True), sums - parts)
    assert_parts(device, device.scan(x, "max", exclusive=True), [None, *maxima[:-1]])


@case
def a_function_folds_tensors_in_rank_order(device):
    def fold(a, b):
        return 2 * a - b

    parts = rows()
    x, totals = device.pack(parts), list(itertools.accumulate(parts, fold))
    assert_parts(device, device.all_reduce(x, fold), totals[-1:] * SIZE)
    assert_parts(device, device.reduce(x, fold, root=1), [None, totals[-1], None])
    assert_parts(device, device.reduce_scatter(x, fold), np.array_split(totals[-1], SIZE))
    assert_parts(device, device.scan(x, fold), totals)
    assert_parts(device, device.scan(x, fold, exclusive=True), [None, *totals[:-1]])
    score, rank = device.all_reduce((device.pack([0.5, 0.75, 0.25]), device.pack([0, 1, 2])), max)
    assert (score.item(), rank.item()) == (0.75, 1)


@case
def a_function_folds_the_objects_behind_handles(device):
    words = device.run(lambda own: "abc"[own.rank])
    assert device.unpack(device.all_reduce(words, operator.add)) == ["abc"] * SIZE
    assert device.unpack(device.scan(words, operator.add, exclusive=True)) == [None, "a", "ab"]
    with pytest.raises((TypeError, paradev.UnknownError), match="unsupported operand"):
        device.all_reduce(words, operator.sub)
    assert device.all_reduce(device.mirror(1)).item() == SIZE


@case
def an_array_takes_a_result_that_all_ranks_share(device):
    parts = rows()
    x, out, long = device.pack(parts), np.zeros(8)[::2], np.zeros(4 * SIZE)
    assert device.all_reduce(x, out=out) is out
    assert_array_equal(out, sum(parts))
    assert device.all_reduce(x, np.maximum, out=out) is out
    assert_array_equal(out, np.max(parts, 0))
    device.broadcast({"x": x}, root=1, out={"x": out})
    assert_array_equal(out, parts[1])
    assert_array_equal(device.all_gather(x, out=long), np.concatenate(parts))
    for options, message in [
        ({"out": long}, r"out must be float64\[4\]"),
        ({"out": x}, "out must be a writable array"),
        ({"in_place": True}, "the value must be a writable array"),
    ]:
        with pytest.raises(paradev.InvalidArgumentError, match=message):
            device.all_reduce(x, **options)
    assert_array_equal(long, np.concatenate(parts))


@case
def a_mismatch_shows_what_each_rank_passed(device):
    x = device.pack([np.ones(2), np.ones(5), np.ones(2)])
    with pytest.raises(paradev.InvalidArgumentError, match=r"rank 1 +float64\[5\]") as caught:
        device.execute("all_reduce", x)
    assert caught.value.ranks == (1,)
    assert device.all_reduce(x.sum()).item() == 9


@case
def a_failure_on_one_rank_frees_the_others_and_the_next_op_works(device):
    x = device.pack(rows())
    pending = device.start_execute("fail_on", x, rank=1)
    for _ in range(2):
        with pytest.raises((KeyError, paradev.UnknownError), match="no such shard") as caught:
            pending.join()
    if isinstance(caught.value, StatusError):
        assert caught.value.ranks == (1,)
        codes = [status.code for status in caught.value.statuses]
        assert codes == [Code.CANCELLED, Code.UNKNOWN, Code.CANCELLED]
        assert "in fail_on" in str(caught.value)
    assert_array_equal(device.execute("fail_on", x, rank=-1).numpy(), sum(rows()))


@case
def what_can_be_checked_fails_at_the_call(device):
    x = device.pack(rows())
    with pytest.raises(paradev.NotFoundError, match="Did you mean 'matmul'"):
        device.start_execute("matmull", x, x)
    with pytest.raises(paradev.InvalidArgumentError, match="invert cannot take"):
        np.invert(x)
    device.sync()


@case
def started_ops_join_in_any_order_on_two_devices(device):
    other = device.split(0)
    x, y = device.pack(rows()), other.pack(rows())
    bad = device.start_execute("reshape", x, shape=(3,))
    first, second = other.start_execute("all_reduce", y), other.start_execute("negative", x)
    assert_parts(other, second.join(), [-part for part in rows()])
    assert_array_equal(first.join().numpy(), sum(rows()))
    with pytest.raises(paradev.InvalidArgumentError, match="cannot reshape"):
        bad.join()


@case
def a_join_that_times_out_leaves_the_op_to_be_cancelled(device):
    x, token = device.pack(rows()), paradev.CancellationToken()
    for cancel in paradev.PendingOp.cancel, token.cancel:
        child = paradev.CancellationToken(token)
        pending = device.start_execute("until_cancelled", x, cancellation=child)
        # Under a launcher a faster rank's cancellation may come first.
        with pytest.raises((paradev.DeadlineExceededError, paradev.CancelledError)):
            pending.join(timeout=0.01)
        pending.cancel() if cancel is paradev.PendingOp.cancel else cancel()
        with pytest.raises(paradev.CancelledError):
            pending.join()
        assert_array_equal(device.all_reduce(x).numpy(), sum(rows()))


@case
def an_abort_lasts_until_the_reset_and_spares_compute_ops(device):
    x = device.pack(rows())
    thread = threading.Thread(target=device.abort_collectives, args=(Code.DATA_LOSS, "bad shard"))
    thread.start()
    thread.join()
    for _ in range(2):
        with pytest.raises(paradev.DataLossError) as caught:
            device.execute("all_reduce", x)
        assert caught.value.message == "bad shard"
    doubled = device.execute("add", x, x)
    device.reset_collectives()
    assert_array_equal(device.all_reduce(doubled).numpy(), 2 * sum(rows()))


@case
def an_async_failure_holds_the_queue_until_sync(device):
    x, executor = device.pack(rows()), paradev.Executor(is_async=True)
    with device.executor_scope(executor):
        bad = device.execute("reshape", x, shape=(3,))
        assert bad.dtype == np.float64
        for read in bad.numpy, lambda: (x + 1).shape, executor.sync, bad.numpy:
            with pytest.raises(paradev.InvalidArgumentError, match="cannot reshape"):
                read()
        assert_parts(device, x + 1, [part + 1 for part in rows()])
        executor.shutdown()
        with pytest.raises(paradev.FailedPreconditionError, match="shut down"):
            x + 1


@case
def the_placement_policy_applies(device):
    x = device.pack(rows())
    with device.placement_scope(paradev.Placement.EXPLICIT):
        assert_parts(device, x * np.float32(2), [2 * part for part in rows()])
        with pytest.raises(paradev.InvalidArgumentError, match="EXPLICIT"):
            x + np.ones(4)


@case
def run_takes_components_and_leaves_its_results_on_the_ranks(device):
    offset = device.mirror(100)

    def work(own, x, *, scale):
        assert type(x["rows"]) is np.ndarray
        total = own.all_reduce(x["rows"] * scale.sum())
        return {"total": total + offset, "rank": own.rank, "seen": {own.rank}, "none": None}

    found = device.run(work, {"rows": device.pack(rows())}, scale=np.ones(9000))
    assert found["none"] is None
    assert_array_equal((found["total"] + 1).numpy(), 9000 * sum(rows()) + 101)
    assert repr(device.unpack(found["rank"])) == "[0, 1, 2]"
    assert device.all_reduce(found["rank"]).item() == 3
    device.run(lambda own, seen: seen.add("again"), found["seen"])
    assert device.unpack(found["seen"]) == [{rank, "again"} for rank in range(SIZE)]
    with pytest.raises(paradev.InvalidArgumentError, match="holds a set"):
        found["seen"].numpy()
    assert device.unpack(device.run(lambda own: "a" * own.rank or None)) == [None, "a", "aa"]


@case
def map_gives_plain_results_or_the_functions_exception(device):
    assert device.map(lambda n: n * n, range(10)) == [n * n for n in range(10)]
    with pytest.raises(ZeroDivisionError):
        device.map(lambda n: 1 / n, range(-3, 3))


@case
def step_scopes_nest_and_caches_clear(device):
    assert device.start_step() == device.start_step() == 1
    np.exp(device.mirror(1.0))
    device.end_step()
    device.end_step()
    with pytest.raises(paradev.FailedPreconditionError, match="no start_step"):
        device.end_step()
    assert device.cache_stats().kernels_per_function == {"exp": 1}
    device.clear_caches()
    assert device.cache_stats() == paradev.CacheStats(0, {}, 0)


@case
def peers_have_names_and_health(device):
    assert device.rank_of(device.names[2]) == 2
    assert device.peer_health(1).ok
    device.barrier()  # Or rank 1 may have closed its device by the time a peer asks.
    with pytest.raises(paradev.InvalidArgumentError, match="from 0 to 2"):
        device.peer_health(SIZE)


@case
def a_closed_device_and_its_tensors_refuse(device):
    x = device.pack(rows())
    device.close()
    for use in x.numpy, lambda: x + 1, device.sync, lambda: device.mirror(1):
        with pytest.raises(paradev.FailedPreconditionError, match="closed"):
            use()


def try_case(parent, function, streaming):
    with parent.split(0) as device, device.executor_scope(paradev.Executor(streaming=streaming)):
        function(device)


def try_all(parent):
    for streaming in True, False:
        for function in CASES:
            print(function.__name__, streaming, file=sys.stderr)
            try_case(parent, function, streaming)
    print("passed", len(CASES))


if __name__ == "__main__":
    with paradev.ParallelDevice(timeout=60) as everyone:
        try_all(everyone)
    paradev.control(try_all, timeout=60)
