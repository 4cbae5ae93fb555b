import re
import subprocess
import time

import pytest
from jobs import start_script

pytestmark = [pytest.mark.job, pytest.mark.slow]

SCRIPT = """
    import paradev
    from mpi4py import MPI
    MPI.COMM_WORLD.Barrier()
    with paradev.ParallelDevice() as device:
        value = 10 + device.rank
        device.barrier()
        if device.rank:
            breakpoint()
            value += 0
        print("sum", device.all_reduce(value, timeout=2))
"""


def type_into(job, line):
    job.process.stdin.write(f"{line}\n".encode())
    job.process.stdin.flush()


def test_ranks_take_turns_at_a_breakpoint_while_their_peer_waits(tmp_path):
    options = ["--show-ranks", 0]
    with start_script(tmp_path, SCRIPT, 3, stdin=subprocess.PIPE, options=options) as job:
        with job.process.stdin:
            job.wait_for("(Pdb)")
            time.sleep(3)  # Past the deadline of rank 0.
            type_into(job, "value *= 2; print('mine is', value)\ncontinue")
            type_into(job, "value *= 3; print('mine is', value)\ncontinue")
        result = job.finish()
    answers = re.findall(r"\[(\d)\] mine is (\d+)", result.stdout)
    assert answers in ([("1", "22"), ("2", "36")], [("2", "24"), ("1", "33")]), result
    total = 10 + sum(int(value) for _, value in answers)
    assert (result.code, result.lines(0)) == (0, [f"sum {total}"]), result
