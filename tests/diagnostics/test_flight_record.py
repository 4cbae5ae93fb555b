import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from jobs import run_script

import paradev
from paradev.diagnostics import flight, recorder
from paradev.diagnostics.flight import History


def own_lines():
    return flight.history_of(os.getpid()).lines


@pytest.mark.job
@pytest.mark.slow
def test_a_stall_shows_every_rank_and_the_stacks_of_the_stuck(tmp_path):
    source = """
        import ctypes, os, signal, time, numpy as np, paradev, psutil

        def load_batch():
            with open("python") as pipe:
                pipe.read()

        def hold_the_gil():
            libc = ctypes.PyDLL(None)
            print("polled", libc.poll((ctypes.c_int * 2)(libc.open(b"native", 0), 1), 1, -1))

        with paradev.ParallelDevice() as device:
            if device.rank == 0:
                os.mkfifo("python"), os.mkfifo("native")
            pids = device.all_gather(np.array([os.getpid()]))
            for _ in range(1000):
                device.all_reduce(np.ones((128, 10), np.float32), name="grads")
            if device.rank == 0:
                with open("python", "w"), open("native", "w"):
                    while psutil.Process(pids[3]).status() != psutil.STATUS_STOPPED:
                        time.sleep(0.01)
                    try:
                        device.barrier(timeout=1.5)
                    except paradev.DeadlineExceededError as error:
                        print(*error.__notes__)
                os.kill(pids[3], signal.SIGCONT)
            elif device.rank == 1:
                load_batch()
            elif device.rank == 2:
                hold_the_gil()
            else:
                signal.raise_signal(signal.SIGSTOP)
    """
    result = run_script(tmp_path, source, 4)
    assert result.code == 0, result
    assert f"[0] {flight.HEADING}" in result.stderr, "the warning has the record too"
    record = "\n".join(result.lines(0))
    assert record.count('-1001 "grads" float32[128, 10]') == 4
    assert "barrier #1002 <- not completed" in record
    assert "rank 3 (stopped" in record
    assert "in load_batch" in record + result.stderr
    assert "in hold_the_gil" in record + result.stderr
    assert result.lines(2) == ["polled 1"], "a signal would have ended its system call with -1"


@pytest.mark.job
def test_the_survivors_show_what_a_killed_rank_did_last_and_it_is_printed_once(tmp_path):
    source = """
        import signal, numpy as np, paradev

        @paradev.register_op("deadly")
        def deadly(x):
            if device.rank == 1:
                signal.raise_signal(signal.SIGKILL)
            return x

        with paradev.ParallelDevice() as device:
            device.send(np.ones(device.rank + 1, np.int16), device.rank, name="halo")
            device.recv(device.rank, name="halo")
            device.execute("deadly", device.tensor(np.ones((3, 4))))
    """
    result = run_script(tmp_path, source, 3)
    assert result.stderr.count(flight.HEADING) == 1, result
    lines = [line.partition("] ")[2] for line in result.stderr.splitlines()]
    dead = lines.index("  rank 1 (dead)")
    assert lines[dead - 1] == flight.HEADING
    assert lines[dead + 2 : dead + 5] == [
        '    send to rank 1 "halo" int16[2]',
        '    recv from rank 1 "halo" int16[2]',
        "    deadly #1 float64[3, 4] <- not completed",
    ]
    assert {"  rank 0", "  rank 2"} <= set(lines)


def test_an_abort_has_the_record_as_a_note_and_keeps_its_message():
    with paradev.ParallelDevice() as device:
        for step in device.steps(paradev.State({}), count=1):
            with step:
                device.all_reduce(np.ones(3), name="loss")
        device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard")
        with pytest.raises(paradev.DataLossError) as caught:
            device.barrier()
    assert caught.value.message == "bad shard"
    [note] = pickle.loads(pickle.dumps(caught.value)).__notes__
    assert "    step 0\n" in note
    assert '"loss" float64[3]' in note


@pytest.mark.parametrize(
    ("value", "name", "shown"),
    [
        (np.ones(2, ml_dtypes.bfloat16), "é\n", '"é\\n" bfloat16[2]'),
        (np.ones((1, 2, 3, 4, 5, 6)), None, "float64[1, 2, 3, 4, 5, ...]"),
        ({"a": np.ones(2, np.int8), "b": [np.ones(3), 1.0]}, None, "int8[2] and 2 more"),
        (0.5, "x" * 63 + "é", f'"{"x" * 63}..." float'),
    ],
)
def test_names_and_shapes(value, name, shown):
    with paradev.ParallelDevice() as device:
        device.all_reduce(value, name=name)
        assert own_lines()[-1] == f"all_reduce #1 {shown}"


def test_the_ring_holds_the_newest_ops_however_many_there_were():
    count = 3 * recorder.FLIGHT_RECORDS + 5
    with paradev.ParallelDevice() as device:
        for index in range(1, count + 1):
            device.barrier(name=f"b{index}")
        assert own_lines() == tuple(f'barrier #{n} "b{n}"' for n in range(count - 5, count + 1))


def test_a_record_of_64_ranks_is_short_and_leaves_none_out():
    common = tuple(f"all_reduce #{n}" for n in range(6))
    histories = dict.fromkeys(range(64), History(common)) | {
        40: History(common[:-1], remark="dead")
    }
    lines = flight.render(histories, [40]).splitlines()
    assert (lines[1], lines[7], len(lines)) == ("  rank 40 (dead)", "  ranks 0-39, 41-63", 14)

    uneven = {rank: History((f"all_gather #1 int8[{rank}]", *common[1:])) for rank in range(64)}
    lines = flight.render(uneven, [40]).splitlines()
    assert (lines[-1], len(lines)) == ("  ranks 3-39, 41-63: all_reduce #5", 30)
