"""Calls that are pending when a rank dies, when a spare joins, and when the script ends."""

import json

import pytest
from jobs import run_script

pytestmark = pytest.mark.job


@pytest.mark.parametrize(
    "transport", ["auto", pytest.param("mpi", marks=pytest.mark.slow)], ids="over {}".format
)
def test_a_rollback_cancels_the_steps_calls_and_the_retry_has_the_right_bits(tmp_path, transport):
    source = """
        import json, signal, sys
        import numpy as np
        import paradev

        def fate(pending):
            try:
                return pending.join(0)
            except paradev.StatusError as error:
                return error.code.name

        with paradev.ParallelDevice(transport=sys.argv[1]) as device:
            state, fates = paradev.State({"total": np.zeros(3)}), []
            older = device.recv(device.rank, name="older", wait=False)
            for step in device.steps(state, count=3):
                with step:
                    if step.number == 1:
                        device.send(["kept"], device.rank, name="older")
                        older.join().append("changed")
                        if device.member == 2:
                            device.recv(0), device.recv(1)
                            signal.raise_signal(signal.SIGKILL)
                    x = np.arange(3.0) * step.number
                    pendings = [device.all_reduce(x, "max", wait=False) for _ in range(3)]
                    pendings.append(device.recv(device.rank, wait=False))
                    if step.number == 1 and device.size == 3:
                        device.send("issued", 2)
                    state.total = state.total + pendings[0].join()
                    device.send(step.number, device.rank)
                if not step.committed:
                    fates += map(fate, pendings)
            print(json.dumps([state.total.tolist(), fates, older.join(), fate(pendings[-1])]))
    """
    result = run_script(tmp_path, source, 3, args=[transport])
    assert result.code == 0, result
    fates = ["UNAVAILABLE", *["CANCELLED"] * 3]
    for rank in 0, 1:
        assert json.loads(*result.lines(rank)) == [[0, 3, 6], fates, ["kept", "changed"], 2]


def test_a_spare_gets_the_results_of_calls_that_were_pending_before_the_loop(tmp_path):
    source = """
        import os
        import numpy as np
        import paradev

        with paradev.ParallelDevice() as device:
            limit = device.all_reduce([0.5, 0.1][device.rank], "min", wait=False)
            token = device.broadcast(os.urandom(4).hex(), wait=False)
            for step in device.steps(paradev.State({}), count=3):
                with step:
                    found = limit.join(), token.join()
                    assert device.all_gather(found, parts=True, wait=False).join() == [found] * 2
            print(found[0])
    """
    result = run_script(tmp_path, source, 2, options=["--spares=1", "--fault=kill:rank=0,step=1"])
    assert result.code == 0, result
    assert result.lines(1) == result.lines(2) == ["0.1"], result
    assert "runs the script alone" not in result.stderr


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("device.all_reduce(np.ones(1 + device.rank), wait=False)", "ranks disagree"),
        pytest.param("device.rank or device.barrier(wait=False)", "rank 1", marks=pytest.mark.slow),
        pytest.param(
            "device.barrier(wait=False), device.rank or device.barrier(wait=False), 1 / 0",
            "ZeroDivisionError",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_end_of_the_script_runs_what_is_pending_and_loses_no_error(tmp_path, ending, words):
    source = f"""
        import numpy as np
        import paradev

        device = paradev.ParallelDevice()
        device.recv_any(wait=False)
        total = device.all_reduce(np.arange(3), wait=device.rank == 1)
        if device.rank:
            print(total, flush=True)
        {ending}
    """
    result = run_script(tmp_path, source, 2)
    assert result.code, result
    assert words in result.stderr, result
    assert "1 / 0" in ending or result.lines(1) == ["[0 2 4]"], result
