"""What is particular to a controller. Files are the gates at which kernels wait for the test."""

import gc
import os
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paradev
from paradev import Code, Executor

pytestmark = pytest.mark.job


def wait_until(ready):
    give_up = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < give_up
        time.sleep(0.002)


def gated(x, *, gate):
    Path(f"{gate}.{os.getpid()}").touch()
    wait_until(Path(gate).exists)
    return x + 1


def arrivals(gate):
    return len(list(gate.parent.glob(f"{gate.name}.*")))


def picky(x):
    if x == 1:
        raise ZeroDivisionError("bad component")
    return x


paradev.register_op("gated", dtype=lambda dtype, gate: dtype)(gated)
paradev.register_op("picky", dtype=lambda dtype: dtype, numpy=np.real_if_close)(picky)


def test_a_streamed_failure_surfaces_late_with_both_sides_of_the_story(device):
    x = device.pack([0, 1, 2])
    before = x + 1
    bad, line = np.real_if_close(x), sys._getframe().f_lineno
    behind = device.all_reduce(x)
    with device.executor_scope(Executor(streaming=False)):
        assert device.unpack(device.mirror(2) * 2) == [4, 4, 4]
    for surface in (
        bad.numpy,
        lambda: behind.shape,
        lambda: device.execute("negative", x),
        device.sync,
    ):
        with pytest.raises(paradev.UnknownError, match="picky failed on rank 1") as caught:
            surface()
    assert 'raise ZeroDivisionError("bad component")' in str(caught.value)
    assert f"queued it at test_streams.py:{line}." in str(caught.value)
    assert [status.code for status in caught.value.statuses] == [Code.OK, Code.UNKNOWN, Code.OK]
    assert device.all_reduce(before).item() == 6
    for use in bad.numpy, lambda: behind + 1:
        with pytest.raises(paradev.UnknownError, match="bad component"):
            use()
    device.sync()


def test_without_streaming_an_op_fails_alone_at_its_call(device):
    x = device.pack([0, 1, 2])
    with device.executor_scope(Executor(streaming=False)):
        with pytest.raises(paradev.UnknownError, match="bad component"):
            np.real_if_close(x)
        assert device.all_reduce(x).item() == 3


@pytest.mark.parametrize("start", [np.real_if_close, None], ids=["streamed", "started"])
def test_close_raises_what_nobody_collected(workers, start):
    device = workers.split(0)
    x = device.pack([0, 1, 2])
    start(x) if start else device.start_execute("picky", x)
    with pytest.raises(paradev.UnknownError, match="bad component"):
        device.close()


def test_streamed_ops_run_without_anybody_asking(device, tmp_path):
    executor = Executor(is_async=True)
    with device.executor_scope(executor):
        device.execute("gated", device.mirror(0), gate=tmp_path / "gate")
    wait_until(lambda: arrivals(tmp_path / "gate") == 3)
    (tmp_path / "gate").touch()
    wait_until(lambda: not executor.in_flight)


def test_the_in_flight_limit_pushes_back(device, tmp_path):
    gate, executor = tmp_path / "gate", Executor(is_async=True, in_flight_limit=4)
    x, counts = device.mirror(0), []

    def enqueue():
        with device.executor_scope(executor):
            total = device.execute("gated", x, gate=gate)
            for _ in range(50):
                total = total + 1
                counts.append((executor.in_flight, gate.exists()))
            return total.item()

    with ThreadPoolExecutor() as pool:
        total = pool.submit(enqueue)
        wait_until(lambda: len(counts) == 3 and arrivals(gate) == 3)
        with device._context.session.lock:  # Frees that are due must take no op's room.
            for lane in device._context.workers.lanes:
                lane.free(-1)
                lane.tend()
        assert executor.in_flight == 4
        gate.touch()
        assert total.result() == 51
    assert max(count for count, _ in counts) == 4
    assert sum(not is_open for _, is_open in counts) == 3


@pytest.mark.parametrize("way", ["execute", "run"])
def test_two_threads_overlap_on_a_rank(device, tmp_path, way):
    x, executor, gate = device.pack([0, 1, 2]), Executor(streaming=False), tmp_path / "gate"

    def call(gate):
        with device.executor_scope(executor):
            if way == "run":
                return device.unpack(device.run(lambda own, x: gated(x, gate=gate), x))
            return device.unpack(device.execute("gated", x, gate=gate))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, gate)
        wait_until(lambda: arrivals(gate) == 3)
        assert pool.submit(call, tmp_path).result() == [1, 2, 3]
        gate.touch()
        assert first.result() == [1, 2, 3]


def test_collectives_from_many_threads_never_cross(device):
    executor = Executor(streaming=False)

    def reduce(seed):
        with device.executor_scope(executor):
            for value in range(seed, seed + 10):
                assert device.all_reduce(device.pack([value, 1, 0])).item() == value + 1

    with ThreadPoolExecutor() as pool:
        list(pool.map(reduce, [0, 100, 200]))


def test_a_second_thread_cannot_slip_collectives_into_a_run(device, tmp_path):
    executor, gate = Executor(streaming=False), tmp_path / "gate"

    def run(function):
        with device.executor_scope(executor):
            return device.run(function).item()

    assert run(lambda own: own.all_reduce(np.ones(1))) == 3  # This opens the express path.
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, lambda own: own.all_reduce(gated(0, gate=gate)))
        wait_until(lambda: arrivals(gate) == 3)
        for slip in (
            lambda own: own.all_reduce(np.full(1, 100.0)),
            lambda own: own.all_gather(np.ones(1)),
            lambda own: own.all_reduce(100),
            lambda own: own.execute("all_reduce", own.tensor(100)),
        ):
            with pytest.raises(paradev.FailedPreconditionError, match="its own device"):
                run(slip)
        gate.touch()
        assert first.result() == 3


@pytest.mark.slow
def test_a_running_op_can_be_cancelled_or_time_out(device, tmp_path):
    x, token = device.mirror(0), paradev.CancellationToken()
    with device.executor_scope(Executor(streaming=False)):
        canceller = threading.Thread(
            target=lambda: (wait_until(lambda: arrivals(tmp_path / "a") == 3), token.cancel())
        )
        canceller.start()
        with pytest.raises(paradev.CancelledError):
            device.execute("gated", x, gate=tmp_path / "a", cancellation=token)
        canceller.join()
        with (
            pytest.raises(paradev.DeadlineExceededError, match="gated, at test_streams"),
            device.run_options("timeout_in_ms: 10"),
        ):
            device.execute("gated", x, gate=tmp_path / "b")
        assert device.all_reduce(x + 1).item() == 3


def test_a_run_that_fails_frees_its_peers_wherever_they_wait(device):
    def work(own):
        own.barrier()
        if own.rank == 1:
            raise SystemExit("no data")
        own.recv(1) if own.rank else own.all_reduce(1)

    with pytest.raises(paradev.UnknownError, match="run failed on rank 1: SystemExit: no data"):
        device.run(work)
    assert device.run(lambda own: own.all_reduce(own.rank)).item() == 3


def test_an_abort_inside_a_run_lasts(device):
    def work(own):
        if own.rank == 2:
            own.abort_collectives(Code.DATA_LOSS, "bad shard")
        own.barrier()

    for call in lambda: device.run(work), device.barrier:
        with pytest.raises(paradev.DataLossError, match="bad shard") as caught:
            call()
        assert caught.value.ranks == (2,)
        assert "Flight record" in caught.value.__notes__[0]
    device.reset_collectives()
    device.barrier()


def test_a_reset_reopens_a_stream_that_an_abort_failed(device):
    x = device.pack([1, 2, 3])
    device.abort_collectives(Code.ABORTED, "stop")
    with pytest.raises(paradev.AbortedError, match="stop"):
        device.all_reduce(x).numpy()
    device.reset_collectives()
    assert device.all_reduce(x).item() == 6


def test_what_cannot_be_sent_fails_only_its_call(device):
    x, lock = device.pack([1, 2, 3]), threading.Lock()
    x.reshape(1)  # so that the next one takes the fast path
    for call in (
        lambda: device.run(lambda own: lock),
        lambda: device.execute("gated", x, gate=lock),
        lambda: x.reshape(lock),
    ):
        with pytest.raises(paradev.InvalidArgumentError, match="cannot be sent"):
            call()
    with pytest.raises(paradev.InvalidArgumentError, match="cannot be sent"):
        device.unpack(device.run(lambda own: threading.Lock()))
    assert device.all_reduce(x).item() == 6


def test_values_are_freed_when_their_handles_go(device, tmp_path):
    def watch(own, x):
        weakref.finalize(x.base, (tmp_path / f"freed.{own.rank}").touch)

    x = device.pack([np.ones(3)] * 3) + 1
    device.run(watch, x)
    device.sync()
    assert not arrivals(tmp_path / "freed")
    del x
    gc.collect()
    wait_until(lambda: arrivals(tmp_path / "freed") == 3)


def test_a_controller_has_no_component_of_its_own(device):
    with pytest.raises(paradev.FailedPreconditionError, match=r"device\.run"):
        device.rank  # noqa: B018
    with pytest.raises(paradev.InvalidArgumentError, match="take tensors"):
        device.all_reduce(np.ones(2))
    uneven = device.shard(np.arange(4.0)) * 2
    assert uneven.ndim == 1
    for read in uneven.numpy, lambda: uneven.shape, device.pack([0.0, -0.0, 0.0]).item:
        with pytest.raises(paradev.InvalidArgumentError, match=r"differ.*unpack"):
            read()
    assert_array_equal(device.gather(uneven, root=2).numpy(), 2 * np.arange(4.0))
    with pytest.raises(paradev.InvalidArgumentError, match="on the root"):
        device.execute("negative", device.gather(uneven))


def test_overlapping_sub_devices_work_side_by_side(device):
    x = device.pack([1, 10, 100])
    parts = device.split([5, None, 5], key=[1, 0, 0])
    assert list(parts) == [5]
    pair = parts[5]
    small, large = pair.all_reduce(pair.tensor(x)), device.all_reduce(x)
    assert (small.item(), large.item(), pair.unpack(pair.tensor(x))) == (101, 111, [100, 1])
    with pytest.raises(paradev.InvalidArgumentError, match="no component on some"):
        x + small
    with pytest.raises(paradev.InvalidArgumentError, match="list of 3"):
        device.split([0, 1])


def test_pairs_take_a_peer_for_each_rank(device):
    x = device.pack([1, 10, 100])
    assert device.unpack(device.send_recv(x, dest=[1, 2, 0], source=[2, 0, 1])) == [100, 1, 10]
    device.send(x, [None, 0, None], name="a")
    assert device.unpack(device.recv([1, None, None], name="a")) == [10, None, None]
    with pytest.raises(paradev.InvalidArgumentError, match="is a list"):
        device.send(x, 1)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_give_numpys_answers_across_executors_and_failures(device, seed):
    rng, parts = random.Random(seed), np.arange(12).reshape(3, 4)
    executors = [Executor(), Executor(streaming=False), Executor(in_flight_limit=2)]
    values = [(device.pack(list(parts)), parts)]
    for _ in range(150):
        (a, left), (b, right) = rng.choice(values), rng.choice(values)
        with device.executor_scope(rng.choice(executors)):
            match rng.randrange(8):
                case 0:
                    values.append((device.all_reduce(a), np.tile(left.sum(0), (3, 1))))
                case 1:
                    values.append((device.start_execute("add", a, b).join(), left + right))
                case 2:
                    with pytest.raises(paradev.InvalidArgumentError, match="cannot reshape"):  # noqa: PT012
                        device.all_reduce(a.reshape(3))
                        device.sync()
                case _:
                    values.append((a * 3 - b + np.arange(4), left * 3 - right + np.arange(4)))
        if len(values) > 5:
            values.pop(rng.randrange(5))
    for tensor, expected in values:
        assert_array_equal(device.unpack(tensor), expected)
