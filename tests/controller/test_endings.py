"""Deaths, signals and bad starts, each in a job of its own."""

import signal

import pytest
from jobs import run_script, start_script

WAYS = ["spawn", "control"]
PRELUDE = """
import os, signal, sys, time
import numpy as np
import paradev, pytest

pytestmark = pytest.mark.job

def drive(main, **options):
    if sys.argv[1] == "control":
        return paradev.control(main, **options)
    with paradev.spawn(3, **options) as device:
        return main(device)

def nap(own):
    print("asleep", flush=True)
    while True:
        time.sleep(0.01 if own.rank == 0 else 1000)
"""


def start(tmp_path, way, source, **options):
    ranks, launcher = (3, "paradev") if way == "control" else (1, "python")
    env = {"PYTHONUNBUFFERED": "1"}
    return start_script(tmp_path, PRELUDE + source, ranks, launcher, env, [way], **options)


@pytest.mark.parametrize("way", ["spawn", pytest.param("control", marks=pytest.mark.slow)])
def test_dead_workers_give_unavailable_and_shrink_carries_on(tmp_path, way):
    source = """
def train(own):
    state = paradev.State({"total": 0})
    for step in own.steps(state, count=3):
        with step:
            if (own.member, step.number) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            state.total += own.all_reduce(1)
    return state.total

def main(device):
    x = device.pack([1, 10, 100])
    os.kill(device.unpack(device.run(lambda own: os.getpid()))[1], signal.SIGKILL)
    total = device.all_reduce(x)
    with pytest.raises(paradev.UnavailableError, match="Flight record.*\\n  rank 1"):
        total.numpy()
    for wait in total.numpy, device.sync, lambda: device.run(lambda own: 1):
        with pytest.raises(paradev.UnavailableError, match="rank 1.* died") as caught:
            wait()
        assert caught.value.ranks == (1,)
    with device.executor_scope(paradev.Executor(in_flight_limit=4)):
        with pytest.raises(paradev.UnavailableError):
            while True:
                device.all_reduce(device.mirror(1))
    with pytest.raises(paradev.UnavailableError):
        while True:  # until the stream is full
            device.mirror(1)
    assert [state.ok for state in device.peer_states()] == [True, False, True]
    assert (device.shrink(), device.size) == ([1], 2)
    assert (device.unpack(x), device.all_reduce(x).item()) == ([1, 100], 101)
    with pytest.raises(paradev.UnavailableError):
        total.numpy()
    print("total", device.run(train).item(), "on", device.size)

drive(main, in_flight_limit=64)
"""
    with start(tmp_path, way, source) as job:
        result = job.finish(120)
    assert result.code == 0, result
    assert "total 4 on 1" in result.stdout


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_ctrl_c_cancels_the_work_and_leaves_the_device_usable(tmp_path, way):
    source = """
def main(device):
    x = device.pack([1, 10, 100])
    with pytest.raises(KeyboardInterrupt):
        device.run(nap)
    print("after the run", device.all_reduce(x).item())
    for attempt in range(5):
        with pytest.raises(KeyboardInterrupt):
            print("streaming", attempt)
            while True:
                y = device.all_reduce(x + 1)
                if attempt % 2:
                    y.numpy()
        assert device.all_reduce(x).item() == 111
    print("after the streams")

drive(main)
"""
    with start(tmp_path, way, source) as job:
        job.wait_for("asleep", 3, timeout=120)
        job.press_ctrl_c()
        job.wait_for("after the run 111")
        for attempt in range(5):
            job.wait_for(f"streaming {attempt}", timeout=120)
            job.press_ctrl_c()
        result = job.finish(120)
    assert (result.code, "after the streams" in result.stdout) == (0, True), result


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_workers_end_when_their_controller_dies(tmp_path, way):
    source = """
def main(device):
    print("controller", os.getpid())
    device.run(nap)

drive(main)
"""
    with start(tmp_path, way, source) as job:  # It checks that no process or file remains.
        [line] = job.wait_for("controller", timeout=120)
        job.wait_for("asleep", 3)
        job.signal(signal.SIGKILL, int(line.split()[-1]))
        assert job.finish().code in (-9, 137)


@pytest.mark.slow
def test_a_frozen_worker_is_named_and_then_evicted(tmp_path):
    source = """
def main(device):
    x = device.pack([1, 10, 100])
    os.kill(device.unpack(device.run(lambda own: os.getpid()))[2], signal.SIGSTOP)
    with pytest.raises(paradev.DeadlineExceededError) as caught:
        with device.executor_scope(paradev.Executor()), device.run_options("timeout_in_ms: 300"):
            device.all_reduce(x)
            device.mirror(np.ones(4_000_000))  # more than the link holds
    assert 2 in caught.value.ranks
    print(device.shrink(), device.all_reduce(x).item())

drive(main, timeout=8)
"""
    with start(tmp_path, "spawn", source) as job:
        result = job.finish(120)
    assert (result.code, result.stdout) == (0, "[2] 11\n"), result


@pytest.mark.slow
def test_an_exception_in_main_fails_the_job_with_one_traceback(tmp_path):
    source = """
        import paradev

        def main(device):
            device.start_execute("all_reduce", device.mirror(1))
            raise KeyError("in the controller")

        assert paradev.control(lambda device: device.size) in (2, None)
        paradev.control(main)
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.stderr.count("Traceback")) == (1, 1), result


@pytest.mark.slow
def test_plain_python_can_control_itself_and_bad_starts_say_why(tmp_path):
    source = """
        import os
        import paradev, pytest

        assert paradev.control(lambda device: device.unpack(device.mirror(2) + 1)) == [3]
        with pytest.raises(paradev.InvalidArgumentError, match="1 or more"):
            paradev.spawn(0)
        with pytest.raises(paradev.InvalidArgumentError, match="not comm"):
            paradev.spawn(1, comm=None)
        with pytest.raises(paradev.InvalidArgumentError, match="carrier pigeon"):
            paradev.spawn(1, transport="carrier pigeon")

        cluster = '''cluster { job { name: "ps" tasks { key: 0 value: "" } }
            job { name: "worker" tasks { key: 0 value: "" } } }
            default_session_config { experimental {
                disable_eager_executor_streaming_enqueue: true } }'''
        device = paradev.spawn(2, config=cluster)  # It is left open.
        x = device.pack([5, 7])
        with pytest.raises(paradev.InvalidArgumentError, match="cannot reshape"):
            x.reshape(2)
        worker = device.job("worker")
        assert worker.names == ["/job:worker/replica:0/task:0/device:CPU:0"]
        assert worker.tensor(x).item() == 7
        if not (child := os.fork()):
            with pytest.raises(paradev.FailedPreconditionError, match="forked"):
                x + 1
            raise SystemExit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert device.all_reduce(x).item() == 12
        with device.executor_scope(executor := paradev.Executor()):
            x.reshape(77)  # Nobody asks.
    """
    result = run_script(tmp_path, source, 1, "python", timeout=120)
    assert (result.code, result.stderr.count("queued it at")) == (1, 1), result
    assert "(77,)" in result.stderr


@pytest.mark.slow
def test_a_rank_spawns_from_a_thread_and_workers_with_broken_threads_die(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "mine.py").write_text("def size(own): return own.size")
    source = """
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        import paradev, pytest

        sys.path.insert(0, "lib")
        import mine

        with ThreadPoolExecutor() as pool:
            device = pool.submit(paradev.spawn, 2).result()
        assert device.run(mine.size).item() == 2

        def break_new_lanes(own):
            sys.modules["paradev.controller.worker.runner"].Runner.serve = None

        device.run(break_new_lanes)
        for call in device.barrier, device.shrink:
            with pytest.raises(paradev.UnavailableError, match="No rank is left"):
                with device.executor_scope(paradev.Executor()):
                    device.mirror(1)
                    while any(state.ok for state in device.peer_states()):
                        time.sleep(0.01)
                    call()
        device.close()
    """
    env = {"PARADEV_CONFIG": 'cluster { job { name: "ps" tasks { key: 0 value: "" } } }'}
    result = run_script(tmp_path, source, 1, env=env)
    assert result.code == 0, result


@pytest.mark.slow
def test_control_refuses_spares(tmp_path):
    result = run_script(
        tmp_path, "import paradev; paradev.control(print)", 1, options=["--spares", 1]
    )
    assert result.code, result
    assert "without --spares" in result.stderr
