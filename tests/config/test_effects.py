"""What a config and RunOptions do to a device of one."""

import os
import threading

import numpy as np
import pytest
import threadpoolctl

import paradev
from paradev import DeadlineExceededError, InvalidArgumentError, ParallelDevice, RunOptions
from paradev.cluster.joining import Schedule


def test_an_argument_beats_the_config_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("PARADEV_CONFIG", "operation_timeout_in_ms: 7000")
    for arguments, seconds in [
        ({}, 7),
        ({"config": "operation_timeout_in_ms: 9000"}, 9),
        ({"config": ""}, 1800),
        ({"timeout": 1800.0}, 1800),
    ]:
        with ParallelDevice(**arguments) as device:
            assert device._group.timeout == seconds


def test_a_config_turns_streaming_off_and_reaches_sub_devices():
    data = bytes.fromhex("820103d00101" + "520e520c8801ffffffffffffffffff01")
    with ParallelDevice(config=data) as device:
        for each in device, device.job():
            assert not each._context.thread.queue.streaming
            assert each._context.options.min_graph_nodes == -1


def test_without_soft_placement_a_plain_array_is_refused():
    with ParallelDevice(config="allow_soft_placement: true") as device:
        assert (device.tensor([1, 2]) + np.array([3, 5])).numpy().tolist() == [4, 7]
    strict = ParallelDevice(config="allow_soft_placement: false")
    with strict, pytest.raises(InvalidArgumentError, match="EXPLICIT"):
        strict.tensor([1, 2]) + np.array([3, 5])


def test_placement_is_logged_once_per_op_and_dtypes(caplog):
    for config in "", "log_device_placement: true":
        with ParallelDevice(config=config) as device:
            x = device.tensor(np.float32(2))
            x * x * x + 1
    name = "/job:worker/replica:0/task:0/device:CPU:0"
    assert caplog.messages == [f"multiply(float32, float32): {name}", f"add(float32, int): {name}"]


def test_intra_op_threads_size_the_blas_pool(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with threadpoolctl.threadpool_limits(1):
        ParallelDevice(config="intra_op_parallelism_threads: 2").close()
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert {pool["num_threads"] for pool in pools} == {2}


def test_run_options_nest_stay_on_their_thread_and_follow_a_queued_op():
    release, seen = threading.Event(), []
    with ParallelDevice() as device:

        def look():
            options = device._context.run_scopes.current
            seen.append((options.trace_level, options.timeout))

        @paradev.register_op("config_test_look", outputs=0)
        def look_later():
            release.wait(60)
            look()

        with device.run_options(paradev.create_run_options(True)):
            with device.run_options("timeout_in_ms: 20"):
                pending = device.start_execute("config_test_look")
                with pytest.raises(DeadlineExceededError, match=r"after 0\.02 s"):
                    pending.join()
                other = threading.Thread(target=look)
                other.start()
                other.join()
            look()
        release.set()
        pending.join()
        look()
    assert seen == [(0, None), (3, None), (3, 0.02), (0, None)]


def test_bad_run_options_are_refused_and_idle_ones_named():
    with ParallelDevice() as device:
        for source, words in (b"\x08", "Unparseable RunOptions"), ("timeout_in_ms: -1", "or more"):
            with pytest.raises(InvalidArgumentError, match=words), device.run_options(source):
                pass
        warns = pytest.warns(UserWarning, match="no hardware trace")
        with warns, device.run_options(RunOptions(trace_level="HARDWARE_TRACE")):
            pass


def test_pauses_grow_from_a_millisecond_to_ten_seconds():
    pauses = [min(0.001 * 1.3**retry, 10) for retry in range(60)]
    assert list(map(Schedule.pause_before, range(60))) == pytest.approx(pauses)
    for retries in 0, 1, 36, 60:
        expected = 2 * (retries + 1) + sum(pauses[:retries])
        assert Schedule(2, retries).total == pytest.approx(expected)


@pytest.mark.parametrize("arguments", [{"retries": -1}, {"retries": 1.5}, {"timeout": 0}])
def test_a_bad_schedule_is_refused(arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        paradev.join_cluster("", **arguments)
