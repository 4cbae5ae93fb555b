"""Threads get the right values or a clear error, and never each other's."""

import random
import threading
import time

import numpy as np
import pytest

import paradev

pytestmark = pytest.mark.mpi


def in_two_threads(work):
    """What `work(0)` and `work(1)` return or raise."""
    outcomes = [None, None]

    def run(index):
        try:
            outcomes[index] = work(index)
        except Exception as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=[i], name=name) for i, name in enumerate("ab")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


def reduce_own_values(device, index, rounds=20):
    chance = random.Random(2 * device.rank + index)
    for step in range(rounds):
        time.sleep(chance.uniform(0, 0.002))
        parts = [np.arange(4.0) * rank + 1000 * index + step for rank in range(device.size)]
        assert np.array_equal(device.all_reduce(parts[device.rank]), sum(parts))


def test_threads_with_a_device_each_get_their_own_values(device):
    devices = [device, device.split(0)]
    assert in_two_threads(lambda index: reduce_own_values(devices[index], index)) == [None, None]


def test_threads_that_share_a_device_never_get_crossed_values(device):
    for outcome in in_two_threads(lambda index: reduce_own_values(device, index)):
        assert outcome is None or isinstance(outcome, paradev.FailedPreconditionError)
        assert outcome is None or "its own device" in str(outcome)
    device.reset_collectives()
    reduce_own_values(device, 0, rounds=1)


def take_turns(first, work):
    """Runs `work` in two threads that never overlap."""
    is_done = threading.Event()

    def run(index):
        if index != first:
            is_done.wait()
        try:
            return work(index)
        finally:
            is_done.set()

    return in_two_threads(run)


def test_threads_that_take_turns_in_different_orders_are_refused(device):
    if device.size < 2:
        pytest.skip("needs a peer")
    outcomes = take_turns(min(device.rank, 1), lambda index: reduce_own_values(device, index, 1))
    assert [type(outcome) for outcome in outcomes] == [paradev.FailedPreconditionError] * 2


def test_threads_that_take_turns_in_one_order_may_share_a_device(device):
    assert take_turns(1, lambda index: reduce_own_values(device, index, 3)) == [None, None]


def test_threads_that_open_devices_in_different_orders_are_refused(device):
    if device.size < 2:
        pytest.skip("needs a peer")
    for outcome in take_turns(min(device.rank, 1), lambda _: paradev.ParallelDevice(timeout=60)):
        assert isinstance(outcome, paradev.FailedPreconditionError)
        assert "Open the devices on one thread" in outcome.message


def test_threads_that_open_devices_at_once_spoil_no_later_device(transport):
    def work(index):
        with paradev.ParallelDevice(transport=transport, timeout=60) as device:
            reduce_own_values(device, index, 3)

    for outcome in in_two_threads(work):
        assert outcome is None or "Open the devices on one thread" in str(outcome)
    work(0)


def test_closing_a_device_ends_another_threads_wait(device):
    if device.size < 2:
        pytest.skip("needs a peer")
    witness = paradev.ParallelDevice(timeout=60)
    if device.rank == 0:
        waiting, _ = in_two_threads(
            lambda index: (time.sleep(0.05), device.close()) if index else device.barrier()
        )
        assert isinstance(waiting, paradev.FailedPreconditionError)
    with witness:
        witness.barrier()
