"""Values, executors and lanes that outlive, or are outlived by, what uses them."""

import enum
import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paradev
from paradev import Executor

pytestmark = pytest.mark.job


def wait_until(ready):
    give_up = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < give_up
        time.sleep(0.002)


def test_a_tensor_is_copied_before_its_device_closes(device):
    x = device.pack([1, 10, 100])
    for _ in range(5):
        with device.split(0) as part:
            doubled = part.tensor(x) * 2
            part.sync()
            for _ in range(20):
                device.mirror(np.ones(1000)).sum()
            total = x + doubled
        assert device.unpack(total) == [3, 30, 300]


def test_an_executor_outlives_a_device(device):
    executor = Executor()
    with device.split(0) as part, part.executor_scope(executor):
        part.mirror(1) + 1
    with device.executor_scope(executor):
        assert (device.mirror(1) + 1).item() == 2
    executor.sync()
    executor.shutdown()
    wait_until(lambda: not executor.in_flight)


def test_a_cancellation_holds_for_the_first_op_of_an_executor(device):
    x, token = device.mirror(1), paradev.CancellationToken()
    token.cancel()
    with device.executor_scope(Executor()), pytest.raises(paradev.CancelledError):
        device.execute("negative", x, cancellation=token)


def test_without_streaming_a_copy_fails_alone(device):
    with device.executor_scope(Executor(streaming=False)):
        words = device.mirror(np.array(["a"]))
        with pytest.raises(paradev.InvalidArgumentError, match="cannot make a tensor"):
            device.tensor(words, float)
        assert (device.mirror(1) + 1).item() == 2


def test_neither_errors_nor_unjoined_ops_keep_tensors(device):
    def fail():
        held = device.mirror(1)
        try:
            bad.numpy()
        except paradev.InvalidArgumentError:
            return weakref.ref(held)

    unjoined = weakref.ref(device.start_execute("negative", device.mirror(1)))
    bad = device.mirror(1).reshape(2)
    held = fail()
    gc.collect()
    assert (held(), unjoined()) == (None, None)


def test_every_unjoined_failure_is_told_once(device):
    x = device.mirror(1)
    for length in 5, 7:
        device.start_execute("reshape", x, shape=(length,))
    with pytest.raises(paradev.InvalidArgumentError, match=r"(?s)\(5,\).*unseen.*\(7,\)"):
        device.sync()
    device.sync()


def test_classes_that_only_the_controller_has_stop_no_thread(device):
    color, key = enum.IntEnum("Color", "RED").RED, enum.StrEnum("Key", "LOSS").LOSS
    assert device.split(color, key=color).size == 3
    assert device.unpack(device.run(lambda own: {key: own.rank})[key]) == [0, 1, 2]
    with pytest.raises(paradev.InvalidArgumentError, match="must be integers"):
        device.split(0, key=[threading.Lock()] * 3)


def test_a_failed_run_spares_the_collectives_of_other_threads(device):
    x, executor = device.pack([1, 10, 100]), Executor(streaming=False)

    def fail():
        for _ in range(10):
            with device.executor_scope(executor), pytest.raises(paradev.UnknownError):
                device.run(lambda own: 1 / 0)

    with ThreadPoolExecutor() as pool, device.executor_scope(executor):
        failing = pool.submit(fail)
        while not failing.done():
            assert device.all_reduce(x).item() == 111
        failing.result()


def test_threads_share_a_stream(device):
    executor = Executor(in_flight_limit=8)

    def count(step):
        with device.executor_scope(executor):
            total = device.mirror(0)
            for _ in range(30):
                total = total + device.all_reduce(device.pack([step, 0, 1]))
            return total.item()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(count, [1, 10, 100])) == [60, 330, 3030]


@pytest.mark.parametrize("streaming", [True, False], ids=["streaming", "not streaming"])
@pytest.mark.slow
def test_ctrl_c_is_neither_lost_nor_harmful_wherever_it_strikes(device, streaming):
    """Python looks for signals as a function begins and when a C function has returned."""
    x, package = device.pack([1, 10, 100]), os.path.dirname(paradev.controller.__file__)
    device.sync()
    struck, kept = set(), []

    def strike(frame, event, argument):
        caller = frame.f_back.f_code.co_filename
        is_near = package in frame.f_code.co_filename or package in caller
        place = frame.f_code, frame.f_lasti
        if event in ("call", "c_return") and is_near and place not in struck:
            sys.setprofile(None)
            struck.add(place)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with device.executor_scope(Executor(streaming=streaming)), ThreadPoolExecutor() as pool:
            for work in lambda: device.all_reduce(x + 1), lambda: device.run(bool):
                while True:
                    try:
                        sys.setprofile(strike)
                        work()
                    except KeyboardInterrupt as interrupt:
                        kept.append(interrupt)  # as a notebook does
                    else:
                        break
                    finally:
                        sys.setprofile(None)
                    assert device.all_reduce(x).item() == 111
                assert len(kept) == len(struck) > 20
            assert pool.submit(lambda: device.all_reduce(x).item()).result(60) == 111
    finally:
        signal.signal(signal.SIGINT, previous)


def test_tapes_and_functions_work_and_a_dropped_function_is_forgotten(device):
    def count_ops(own):
        from paradev.controller.worker.server import Worker

        [worker] = [each for each in gc.get_objects() if type(each) is Worker]
        return len(worker.store.ops.definitions)

    values = np.arange(6.0)
    x = device.shard(values)
    square = paradev.function(lambda x: device.all_reduce((x * x).sum()))
    assert square(x).item() == 55
    sent = device.run(count_ops).item()
    assert square(x + 1).item() == 91
    assert device.run(count_ops).item() == sent
    with paradev.GradientTape() as tape:
        tape.watch(x)
        total = np.sin(x).sum()
    assert_allclose(np.concatenate(device.unpack(tape.gradient(total, x))), np.cos(values))
    del square
    wait_until(lambda: (gc.collect(), device.run(count_ops).item() < sent)[1])
