"""Recovering by hand, with `shrink` and `agree`."""

import textwrap

import pytest
from jobs import MPI, run_script
from recovery.training import both_transports

pytestmark = [
    pytest.mark.job,
    pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill"),
]

PRELUDE = """
import signal, sys, time
import paradev

def die_if(condition):
    if condition:
        signal.raise_signal(signal.SIGKILL)

device = paradev.ParallelDevice(transport=sys.argv[1])
"""


def run(tmp_path, source, ranks, transport, *faults):
    result = run_script(
        tmp_path,
        PRELUDE + textwrap.dedent(source),
        ranks,
        args=[transport],
        options=[f"--fault={fault}" for fault in faults],
    )
    assert result.code == 0, result
    assert "never fired" not in result.stderr, result
    return result


@both_transports
def test_survivors_of_rank_0_carry_on_and_so_do_their_parts(tmp_path, transport):
    source = """
        part = device.split(device.rank // 2)
        die_if(device.member == 0)
        try:
            device.barrier()
        except paradev.UnavailableError as error:
            print(error.ranks, device.agree(True), device.agree(device.member != 2))
        if device.member > 1:
            print(part.all_gather(device.member))
        print(device.shrink(), device.rank, device.all_gather(device.member))
        if device.member == 1:
            print(part.shrink(), part.all_gather(device.member))
    """
    result = run(tmp_path, source, 4, transport)
    assert result.lines(1) == ["(0,) True False", "[0] 0 [1 2 3]", "[0] [1]"], result
    for rank in 2, 3:
        assert result.lines(rank) == ["(0,) True False", "[2 3]", f"[0] {rank - 1} [1 2 3]"], result


@pytest.mark.slow
@both_transports
def test_survivors_agree_when_another_dies_during_recovery(tmp_path, transport):
    source = """
        die_if(device.member == 3)
        print(device.shrink())
        die_if(device.member == 2)
        lost = device.shrink()
        print(lost)
        lost += device.shrink()  # Rank 0 had voted, so the first may not have dropped it.
        print(sorted(lost), device.all_gather(device.member))
    """
    result = run(tmp_path, source, 5, transport, "kill:rank=0,recovery=2")
    assert result.lines(1) == result.lines(4), result
    assert result.lines(1)[::2] == ["[3]", "[0, 2] [1 4]"], result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "stall"),
    [("auto", "time.sleep(3600)"), ("mpi", "signal.raise_signal(signal.SIGSTOP)")],
    ids=["hung", "frozen"],
)
def test_a_stuck_rank_is_evicted(tmp_path, transport, stall):
    source = f"""
        device.barrier()
        if device.member == 0:
            {stall}
        try:
            device.barrier(timeout=2)
        except paradev.DeadlineExceededError as error:
            print(error.ranks, device.shrink(), device.all_gather(device.member))
    """
    result = run(tmp_path, source, 3, transport)
    assert result.lines(1) == result.lines(2) == ["(0,) [0] [1 2]"], result
