"""Tensors, placement, scopes and collectives as ops, in every mode of the executor."""

import threading
import warnings

import numpy as np
import pytest
from executor.support import MODES, PATIENCE, assert_same, fails, held_until, raising, streamed

import paradev
from paradev import Code, FailedPreconditionError, InvalidArgumentError, Placement

pytestmark = pytest.mark.mpi


@pytest.fixture(params=MODES)
def open_device(request, transport):
    mode = MODES[request.param]
    return lambda: paradev.ParallelDevice(transport=transport, timeout=PATIENCE, **mode)


@pytest.fixture
def device(open_device):
    with open_device() as device:
        yield device


def component(rank):
    return np.arange(10, dtype=np.int32).reshape(5, 2) * (rank + 2) - rank


def test_an_op_acts_on_each_component_apart(device):
    values = [3, -2, 7, 0, 1][: device.size]
    mirrored = device.mirror(20 if device.rank == 0 else None)
    assert device.unpack(mirrored + device.pack(values)) == [20 + value for value in values]


def test_shards_are_those_of_array_split(device):
    for rows in 0, 1, 7:
        whole = np.arange(rows * 2.0).reshape(rows, 2)
        assert_same(device.shard(whole), np.array_split(whole, device.size)[device.rank])
    with pytest.raises(InvalidArgumentError, match="0-d"):
        device.shard(1.0)


def test_nests_with_uneven_components_survive_a_round_trip(device):
    values = [{"a": np.arange(r), "b": (np.float32(r), None)} for r in range(device.size)]
    np.testing.assert_equal(device.unpack(device.pack(values)), values)


def test_bad_packing_is_refused(device):
    size = device.size
    cases = {"one per rank": [1] * (size + 1), "already": [device.tensor(1)] * size}
    if size > 1:
        cases["one dtype"] = [1.0] + [1] * (size - 1)
        cases["same keys"] = [{"a": 1}] + [{"b": 1}] * (size - 1)
    for complaint, values in cases.items():
        with pytest.raises(InvalidArgumentError, match=complaint):
            device.pack(values)
    with pytest.raises(InvalidArgumentError, match="plain ndarray"):
        device.unpack(np.ones(2) if device.rank == size - 1 else device.tensor(np.ones(2)))
    with pytest.raises(InvalidArgumentError, match="cannot make a tensor"):
        device.mirror(object())
    assert device.all_reduce(1) == size


@pytest.mark.parametrize("order", [1, -1])
def test_two_devices_overlap_and_fail_apart(device, open_device, order):
    both_running = threading.Barrier(2, timeout=PATIENCE)

    def succeed(context, x):
        both_running.wait()

    def fail(context, x):
        both_running.wait()
        raise paradev.OutOfRangeError("too far")

    with open_device() as other:
        good = device.start_execute("hooked", [1, 2], hook=succeed)
        bad = other.start_execute("hooked", 0, hook=fail)

        def join_bad():
            with fails(other, paradev.OutOfRangeError, "too far"):
                bad.join()

        for join in [lambda: assert_same(good.join(), [1, 2]), join_bad][::order]:
            join()


def test_started_ops_queue_and_can_be_joined_twice_in_any_order(device):
    started = [device.start_execute("all_reduce", n + device.rank) for n in range(4)]
    for n in np.random.default_rng(device.rank).permutation(4):
        assert started[n].join() is started[n].join()
        assert started[n].done
        assert_same(started[n].join(), sum(n + rank for rank in range(device.size)))


@pytest.mark.parametrize("is_started", [True, False])
def test_a_failure_on_one_rank_frees_peers_that_wait_inside_the_op(device, is_started):
    culprit = device.size - 1

    def hook(context, x):
        raising(paradev.DataLossError("torn"), culprit)(context, x)
        return context.device.all_reduce(x)

    with fails(device, paradev.DataLossError, "torn") as caught:
        (device.start_execute if is_started else device.execute)("hooked", 1, hook=hook)
    assert caught.value.ranks == (culprit,)
    codes = [status.code for status in caught.value.statuses]
    assert codes == [Code.CANCELLED] * culprit + [Code.DATA_LOSS]
    assert "in hook" in caught.value.statuses[culprit].traceback
    assert_same(device.execute("add", 1, 2), 3)


def test_a_kernel_that_gives_up_for_a_failed_peer_does_not_hide_its_error(device):
    culprit = device.size - 1

    def hook(context, x):
        raising(paradev.DataLossError("torn"), culprit)(context, x)
        while not context.cancelled:
            pass
        return "not what the rule says"

    with fails(device, paradev.DataLossError, "torn") as caught:
        device.execute("hooked", 1, hook=hook)
    assert caught.value.ranks == (culprit,)


def test_kernels_can_use_collectives_and_pairs(device):
    def hook(context, x):
        own, size = context.device, context.device.size
        left = own.send_recv(x, dest=(context.rank + 1) % size, source=(context.rank - 1) % size)
        return own.all_reduce(own.tensor(x)).numpy() + own.all_gather(x)[:5] + left

    total = sum(map(component, range(device.size)))
    expected = total + component(0) + component((device.rank - 1) % device.size)
    x = device.tensor(component(device.rank))
    # Which executor threads exist, and in what order they started, is each rank's own affair.
    with device.split(device.rank) as alone:
        if device.rank == 0:
            alone.start_execute("negative", 1).join()
        assert_same(streamed(x, hook), expected)
    assert_same(device.start_execute("hooked", x, hook=hook).join(), expected)


def test_a_failure_that_a_kernel_handles_is_nobody_elses_business(device):
    def hook(context, x):
        if context.rank == 0:
            with pytest.raises(InvalidArgumentError):
                context.device.tensor([1, 2]) + np.ones(3)

    device.execute("hooked", 0, hook=hook)
    assert device.all_reduce(1) == device.size


def test_collectives_are_ops_on_tensors_and_nests(device):
    rank, size, root = device.rank, device.size, device.size - 1
    everyone = [component(r) for r in range(size)]
    total, joined = np.sum(everyone, 0, np.int32), np.concatenate(everyone)

    def own_rows(array):
        return np.array_split(array, size)[rank]

    cases = [
        ("all_reduce", {}, total),
        ("all_reduce", {"op": "mean", "name": "m", "timeout": PATIENCE}, total / size),
        ("all_reduce", {"op": "all"}, np.all(everyone, 0)),
        ("reduce", {"root": root}, total if rank == root else None),
        ("reduce_scatter", {}, own_rows(total)),
        ("all_gather", {}, joined),
        ("gather", {"root": root}, joined if rank == root else None),
        ("broadcast", {"root": root}, everyone[root]),
        ("scatter", {"root": root}, own_rows(everyone[root])),
        ("all_to_all", {}, np.concatenate([own_rows(theirs) for theirs in everyone])),
    ]
    x = device.tensor(component(rank)) + 0
    for name, attrs, expected in cases:
        for value in x, {"z": x, "a": (x[:, 0],)}:
            for result in (
                getattr(device, name)(value, **attrs),
                device.execute(name, value, **attrs),
                device.start_execute(name, value, **attrs).join(),
            ):
                if expected is None:
                    assert result is None
                elif value is x:
                    assert_same(result, expected)
                else:
                    assert_same(result["z"], expected)
                    assert_same(result["a"][0], expected[:, 0])


def test_collective_ops_whose_form_is_only_known_afterwards(device):
    x = device.tensor(component(device.rank))
    sent = device.start_execute("broadcast", {"w": x} if device.rank == 0 else None)
    parts = device.start_execute("all_gather", x, parts=True)
    assert device.start_execute("barrier").join() is None
    assert_same(sent.join()["w"], component(0))
    for rank, part in zip(range(device.size), parts.join(), strict=True):
        assert_same(part, component(rank))


def test_a_blocking_collective_can_write_a_tensors_sum_to_an_array(device):
    out = np.zeros((5, 2), np.int32)
    assert device.all_reduce(device.tensor(component(device.rank)) + 0, out=out) is out
    np.testing.assert_array_equal(out, sum(map(component, range(device.size))))
    with pytest.raises(InvalidArgumentError, match="no out="):
        device.start_execute("all_reduce", out, out=out)


def test_each_placement_policy(device, open_device):
    x = device.tensor([1, 2], np.int32)
    assert device.placement is Placement.SILENT
    with open_device() as other:
        foreign = other.tensor([1.0, 2.0])
        assert_same(x + foreign, [2.0, 4.0])
        device.placement = Placement.EXPLICIT
        for stranger in np.ones(2, np.int32), foreign:
            with pytest.raises(InvalidArgumentError, match="EXPLICIT"):
                x + stranger
        with pytest.raises(InvalidArgumentError, match="another device"):
            device.all_reduce(foreign)
    assert_same(x * 2 + np.int8(1) + True, np.int32([4, 6]))
    device.placement = Placement.WARN
    with pytest.warns(UserWarning, match="add: copying a plain float64 array.*test_device.py"):
        assert_same(x + np.ones(2), [2.0, 3.0])
    device.placement = Placement.SILENT_FOR_INT32
    with warnings.catch_warnings(action="error"):
        assert_same(x + np.ones(2, np.int32), np.int32([2, 3]))
    with pytest.raises(InvalidArgumentError, match="plain int64"):
        x + np.ones(2, np.int64)
    with pytest.raises(InvalidArgumentError, match="placement policy"):
        device.placement = 4


def test_a_placement_scope_concerns_one_thread(transport):
    with paradev.ParallelDevice(transport=transport) as device:
        x, results = device.tensor([1, 2]), []
        with device.placement_scope(Placement.EXPLICIT):
            thread = threading.Thread(target=lambda: results.append(x + np.arange(2)))
            thread.start()
            thread.join()
            with pytest.raises(InvalidArgumentError, match="EXPLICIT"):
                x + np.arange(2)
        assert_same(results[0], [1, 3])
        assert_same(x + np.arange(2), [1, 3])


def test_closing_waits_and_then_everything_is_refused(open_device):
    gate = threading.Event()
    with open_device() as device:
        x, part = device.tensor([1.0]), device.split(0)
        y, z = x + 1, part.tensor(1)
        pending = device.start_execute("hooked", 0, hook=held_until(gate))
        threading.Timer(0.01, gate.set).start()
    assert pending.done
    uses = [x.numpy, y.numpy, z.numpy, lambda: x + 1, lambda: pending.join().shape, part.barrier]
    uses += device.sync, device.start_step, device.end_step, device.cache_stats, device.clear_caches
    uses += lambda: device.tensor(1), lambda: device.mirror(1), lambda: device.execute("add", 1, 1)
    for use in uses:
        with pytest.raises(FailedPreconditionError, match="closed"):
            use()
    device.close()


def test_a_split_orders_ranks_by_key_and_inherits_the_policy(device):
    device.placement = Placement.EXPLICIT
    with device.split(device.rank % 2, key=-device.rank) as part:
        assert part.unpack(part.tensor(device.rank)) == list(
            range(device.rank % 2, device.size, 2)[::-1]
        )
        assert (part.member, part.placement) == (device.member, Placement.EXPLICIT)
    assert device.split(None) is None


def test_the_outermost_end_of_a_step_drains_and_frees(device):
    log, gate = [], threading.Event()

    class Scratch:
        def close(self):
            log.append("freed")

    def hook(context, x):
        assert gate.wait(PATIENCE)
        context.resource("scratch", Scratch, per_step=True)
        log.append(context.step_id)

    step = device.start_step()
    assert device.start_step() == step
    device.start_execute("hooked", 0, hook=hook)
    device.end_step()
    device.start_execute("hooked", 0, hook=hook)
    threading.Timer(0.01, gate.set).start()
    device.end_step()
    assert log == [step, step, "freed"]
    with pytest.raises(FailedPreconditionError, match="no start_step"):
        device.end_step()
    assert device.start_step() != step


def test_caches_are_counted_and_cleared_after_all_executors_finish(device):
    x, gate = device.tensor([1.0]), threading.Event()
    for _ in range(3):
        x + x, x + 1, -x
    device.send(1, device.rank)
    assert device.cache_stats() == paradev.CacheStats(3, {"add": 2, "negative": 1}, 1)
    device.recv(device.rank)
    pending = device.start_execute("hooked", 0, hook=held_until(gate))
    threading.Timer(0.01, gate.set).start()
    device.clear_caches()
    assert pending.done
    assert device.cache_stats() == paradev.CacheStats(0, {}, 0)
