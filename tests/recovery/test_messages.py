"""Pair messages that are under way between steps pair up as in a clean run, or recv raises."""

import json
import re

import pytest
from jobs import run_script

pytestmark = pytest.mark.job

# Members 0 and 1 swap a message in each step, each on a channel with another habit. Every value
# is received one step after it was sent.
SCRIPT = """
    import json, sys
    import numpy as np
    import paradev

    with paradev.ParallelDevice() as device:
        state = paradev.State({}, per_rank={"seen": []}, checkpoint=sys.argv[2] or None)
        part = device.split(device.rank < 2)
        other = 1 - device.rank if device.rank < 2 else None

        def take(channel, name):
            value = channel.recv(other, name=name)
            if value is not None:
                state.seen.append([name, value.tolist()])
                value += 100  # must not show in a retry

        for step in device.steps(state, count=int(sys.argv[1])):
            number = np.array([step.number, device.rank])
            device.send(number, other, name="head")
            with step:
                device.send(number, other, name="block")
                part.send(number, other, name="part")
                take(device, "head")
                if step.number:
                    take(device, "block"), take(part, "part"), take(device, "tail")
            device.send(number, other, name="tail")
        print(json.dumps(state.seen))
"""


def expected(sender, count):
    seen = [["head", [0, sender]]]
    for number in range(1, count):
        seen.append(["head", [number, sender]])
        seen += [[name, [number - 1, sender]] for name in ("block", "part", "tail")]
    return seen


@pytest.mark.slow
def test_messages_outlast_the_loss_of_ranks_that_they_do_not_concern(tmp_path):
    faults = "--fault=kill:rank=3,step=1", "--fault=kill:rank=2,step=3"
    result = run_script(tmp_path, SCRIPT, 4, args=["6", ""], options=faults)
    assert result.code == 0, result
    for rank in 0, 1:
        assert json.loads(*result.lines(rank)) == expected(1 - rank, 6)
    assert result.stderr.count("is under way between two steps") == 1, result


@pytest.mark.slow
def test_a_resume_refuses_to_mispair_what_was_under_way_at_the_save(tmp_path):
    def launch(count):
        return run_script(tmp_path, SCRIPT, 2, args=[str(count), "run"])

    assert launch(2).code == 0
    finished = launch(2)
    assert (finished.code, json.loads(*finished.lines(0))) == (0, expected(1, 2)), finished
    resumed = launch(4)
    assert resumed.code, resumed
    assert re.search(r"DataLossError: recv .* when the checkpoint was saved", resumed.stderr), (
        resumed
    )


@pytest.mark.slow
@pytest.mark.parametrize("sends", ["in the block", "after the block"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_the_first_message_to_be_misaddressed_is_an_error(tmp_path, sends, victim):
    source = f"""
        import paradev

        with paradev.ParallelDevice(timeout=30) as device:
            def send(where):
                if device.rank == 0 and where == {sends!r}:
                    device.send(step.number, 1)

            for step in device.steps(paradev.State({{}}), count=4):
                with step:
                    send("in the block")
                    if device.rank == 1 and step.number:
                        assert device.recv(0) == step.number - 1
                send("after the block")
    """
    result = run_script(tmp_path, source, 3, options=[f"--fault=kill:rank={victim},step=1"])
    assert result.code, result
    assert "DataLossError: recv from rank 0: a message of this name was" in result.stderr, result


def test_a_report_that_is_received_after_its_block_stops_no_recovery(tmp_path):
    source = """
        import paradev

        with paradev.ParallelDevice() as device:
            for step in device.steps(paradev.State({}), count=5):
                with step:
                    device.send(step.number, 0)
                if step.committed and device.rank == 0:
                    print(*(device.recv(rank) for rank in range(device.size)))
    """
    result = run_script(tmp_path, source, 3, options=["--fault=kill:rank=0,step=2"])
    assert result.code == 0, result
    assert result.lines(1) == ["2 2", "3 3", "4 4"]
    assert "under way" not in result.stderr
