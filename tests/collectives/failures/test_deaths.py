"""A rank is killed, stopped or cut short, and the others find out."""

import re
import signal
import time

import pytest
from jobs import MPI, run_script, start_script

pytestmark = pytest.mark.job

VICTIM_AMONG_THREE = """
    import os, random, signal, sys, threading, time
    import numpy as np
    import paradev

    transport, victim, manner, length = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    with paradev.ParallelDevice(transport=transport, timeout=600) as device:
        other = device.split(0)
        x = np.arange(length, dtype=np.float32) % 1000
        own, total = x * (device.rank + 1), x * 6
        device.barrier(name="start")
        other.barrier()
        other.send("past the barriers", victim)
        if device.rank == victim:
            for peer in range(3):
                other.recv(peer)
            if manner == "inside":
                moment = random.uniform(0.05, 0.1)
                threading.Timer(moment, os.kill, [os.getpid(), signal.SIGKILL]).start()
            else:
                time.sleep(0.2)
                os._exit(1) if manner == "exit" else signal.raise_signal(signal.SIGKILL)
        try:
            while True:
                assert np.array_equal(device.all_reduce(own), total)
        except paradev.UnavailableError as error:
            print(error.ranks, error.message.splitlines()[0])
        for call in other.barrier, device.reset_collectives:
            try:
                call()
            except paradev.UnavailableError as error:
                print(error.ranks)
        print("intact", np.array_equal(own, x * (device.rank + 1)))
"""


def lose_a_rank(tmp_path, transport, victim, manner, length, env=None):
    """Checks what every loss has in common, and gives the result."""
    arguments = [transport, victim, manner, length]
    result = run_script(
        tmp_path,
        VICTIM_AMONG_THREE,
        3,
        env=env,
        args=arguments,
        options=["--grace", 600],
    )
    for rank in {0, 1, 2} - {victim}:
        assert result.lines(rank)[1:] == [f"({victim},)"] * 2 + ["intact True"], result
        pattern = (
            rf"\({victim},\) all_reduce #\d+: rank {victim} \(host .+, last known op .+\) died"
        )
        assert re.fullmatch(pattern, result.lines(rank)[0]), result
    assert re.findall("Traceback|paradev: rank \\d", result.stderr) == [f"paradev: rank {victim}"]
    return result


@pytest.mark.parametrize(("transport", "victim"), [("auto", 2), ("mpi", 0)])
def test_a_kill_between_collectives_names_rank_host_op_and_signal(tmp_path, transport, victim):
    result = lose_a_rank(tmp_path, transport, victim, "between", 4)
    assert 'last known op barrier #2 "start"' in result.lines(1)[0]
    assert f"rank {victim} died of SIGKILL" in result.stderr
    assert result.code == 128 + signal.SIGKILL


@pytest.mark.parametrize(("transport", "victim"), [("auto", 0), ("mpi", 2)])
@pytest.mark.slow
def test_a_kill_inside_64_mib_returns_no_half_reduced_array(tmp_path, transport, victim):
    lose_a_rank(tmp_path, transport, victim, "inside", 16 << 20)


def test_a_kill_inside_a_reductions_function_frees_the_others(tmp_path):
    source = """
        import signal
        import paradev

        with paradev.ParallelDevice(timeout=600) as device:
            try:
                device.all_reduce(device.rank, lambda a, b: signal.raise_signal(signal.SIGKILL))
            except paradev.UnavailableError as error:
                print(error.ranks, error.message.split(":")[0])
    """
    result = run_script(tmp_path, source, 2, options=["--grace", 600])
    assert result.lines(1) == ["(0,) all_reduce #1"], result


@pytest.mark.parametrize(
    "call",
    [
        "all_reduce(x, out=x)",
        "all_reduce(x[::-1], out=x)",
        "scan(x, 'max', out=x)",
        "reduce_scatter(x, out=x[len(x) // 2 :])",
        "all_to_all(x, out=x)",
        "all_to_all({'a': x[::-1]}, out={'a': x})",
        "all_gather({'a': x[::2]}, out={'a': x})",
    ],
)
@pytest.mark.slow
def test_a_kill_leaves_an_input_intact_that_out_overlaps(tmp_path, call):
    source = f"""
        import os, signal, threading
        import numpy as np
        import paradev

        with paradev.ParallelDevice(timeout=600) as device:
            start = np.random.default_rng(device.rank).random(4 << 20)
            x = start.copy()
            device.barrier()
            if device.rank == 0:
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
            try:
                while True:
                    x[...] = start
                    device.{call}
            except paradev.UnavailableError:
                print("intact", np.array_equal(x, start))
    """
    result = run_script(tmp_path, source, 2, options=["--grace", 600])
    assert result.lines(1) == ["intact True"], result


@pytest.mark.skipif(MPI != "openmpi", reason="the layers are Open MPI's")
@pytest.mark.parametrize("layer", ["sm", "tcp"])
@pytest.mark.slow
def test_survivors_of_a_kill_inside_mpis_own_transfers_exit(tmp_path, layer):
    lose_a_rank(tmp_path, "mpi", 1, "inside", 1 << 20, {"OMPI_MCA_btl": f"self,{layer}"})


# pytest-mpi would skip a case whose id is "mpi".
@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["memory", "messages"])
@pytest.mark.slow
def test_os_exit_is_noticed_like_a_kill(tmp_path, transport):
    assert lose_a_rank(tmp_path, transport, 1, "exit", 4).code == 1


@pytest.mark.skipif(MPI != "openmpi", reason="only ULFM reports a death before ranks have met")
@pytest.mark.slow
def test_a_kill_before_the_device_is_open_is_unavailable(tmp_path):
    source = """
        import signal, time
        from mpi4py import MPI
        import paradev

        if MPI.COMM_WORLD.rank == 1:
            for _ in range(3):
                MPI.COMM_WORLD.recv()
            time.sleep(0.2)
            signal.raise_signal(signal.SIGKILL)
        MPI.COMM_WORLD.send("MPI has started", 1)
        try:
            paradev.ParallelDevice()
        except paradev.StatusError as error:
            print(error.code.name)
    """
    result = run_script(tmp_path, source, 4, options=["--grace", 600])
    assert result.stdout.count("UNAVAILABLE") == 3, result


@pytest.mark.slow
def test_a_survivor_that_leaves_because_of_a_death_is_not_blamed_on_another_device(tmp_path):
    source = """
        import os, select, signal
        import paradev

        with paradev.ParallelDevice() as outer, paradev.ParallelDevice() as inner:
            pids = outer.all_gather(os.getpid())
            outer.barrier()
            if outer.rank == 2:
                outer.recv(0), outer.recv(1)
                signal.raise_signal(signal.SIGKILL)
            outer.send("ready", 2)
            if outer.rank == 0:
                try:
                    with outer:
                        inner.barrier()
                finally:
                    open("rank 0 has left", "w").close()
            while not os.path.exists("rank 0 has left"):
                select.select([], [], [], 0.01)
            try:
                outer.barrier()
            except paradev.StatusError as error:
                print(error.code.name, error.ranks)
    """
    result = run_script(tmp_path, source, 3)
    assert result.lines(1) == ["UNAVAILABLE (2,)"], result


@pytest.mark.slow
def test_a_pause_is_harmless_until_the_deadline_and_is_never_taken_for_death(tmp_path):
    source = """
        import os, signal
        import paradev

        for transport in "auto", "mpi":
            with paradev.ParallelDevice(transport=transport) as device:
                pids = device.all_gather(os.getpid())
                for timeout in 600, 1.5:
                    device.barrier(name="before")
                    if device.rank == 1:
                        print("stopping", os.getpid())
                        signal.raise_signal(signal.SIGSTOP)
                    try:
                        print("sum", device.all_reduce(device.rank, timeout=timeout))
                    except paradev.DeadlineExceededError as error:
                        print("late", error.ranks, 'barrier #4 "before"' in error.message)
    """
    with start_script(tmp_path, source, 3) as job:
        for pause in range(1, 5):
            pid = int(job.wait_for("stopping", pause)[0].split()[-1])
            [stopped] = [process for process in job.processes() if process.pid == pid]
            while stopped.status() != "stopped":
                time.sleep(0.001)
            if pause % 2 == 0:
                job.wait_for("late", 3 * pause // 2 - 1)
            job.signal(signal.SIGCONT, pid)
        result = job.finish()
    for rank in range(3):
        lines = [line for line in result.lines(rank) if "stopping" not in line]
        assert lines == ["sum 3", "late (1,) True"] * 2, result
    assert re.search(r"all_reduce #5 on rank \d has waited .* s for rank 1", result.stderr), result
    assert result.code == 0
