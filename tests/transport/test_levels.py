"""Real jobs over TCP, whose ranks count as on several hosts because their hostnames differ."""

import textwrap
from pathlib import Path

import pytest
from jobs import MPI, run_script

pytestmark = [
    pytest.mark.job,
    pytest.mark.slow,
    pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill"),
]

TCP = {"OMPI_MCA_btl": "self,tcp"}

PRELUDE = f"""
import random, socket, sys
import numpy as np
from mpi4py import MPI
import paradev

sys.path.append({str(Path(__file__).parents[1])!r})
from transport import calls

def open_device(hosts, comm=None, **options):
    socket.gethostname = lambda: "host-" + hosts[MPI.COMM_WORLD.rank]
    return paradev.ParallelDevice(comm, **options)
"""


def run(tmp_path, source, ranks, args=()):
    source = PRELUDE + textwrap.dedent(source)
    result = run_script(tmp_path, source, ranks, env=TCP, args=args, timeout=300)
    assert result.code == 0, result
    return result


def test_collectives_give_numpys_answer_and_a_deadline_names_the_late_rank(tmp_path):
    source = """
        for hosts, transport in ("abab", "auto"), ("abbc", "auto"), ("abba", "mpi"):
            comm = MPI.COMM_WORLD.Dup()
            with open_device(hosts, comm, transport=transport) as device:
                calls.check_all(device, hosts, hosts, rounds=3)
                calls.check_a_reduction(device, hosts, random.Random(hosts), 1100 << 10)
                calls.check_moves(device, random.Random(hosts), 5 << 20)
                if device.rank == 2:
                    comm.Barrier()
                try:
                    device.all_reduce(1.0, timeout=0.1 if device.rank == 3 else 100)
                except paradev.DeadlineExceededError as error:
                    is_named = f"rank 2: host host-{hosts[2]}" in error.message
                    print(str(device).split("over ")[1], is_named or error)
                if device.rank != 2:
                    comm.Barrier()
                device.reset_collectives()
                calls.check_a_reduction(device, hosts, random.Random(0))
    """
    lines = run(tmp_path, source, 4).lines(1)
    assert lines == ["shared memory and mpi> True"] * 2 + ["mpi> True"]


@pytest.mark.parametrize(
    ("hosts", "victims"),
    [("abab", [0, 2]), ("aabbc", [3, 4])],
    ids=["a leader, then the rest of its host", "a follower, then a whole host"],
)
def test_ranks_killed_inside_large_transfers_are_named_and_left_behind(tmp_path, hosts, victims):
    source = """
        import os, signal, threading
        from ranks.samples import assert_same, reduced, sample

        hosts, victims = sys.argv[1], list(map(int, sys.argv[2:]))
        device = open_device(hosts)
        arrays = [sample(member, 1 << 20) for member in range(device.size)]
        x, out = arrays[device.member], np.zeros(1 << 20, "f4")
        members = list(range(device.size))

        def die_once_some_is_written():
            while not out[len(out) // 4]:
                os.sched_yield()
            signal.raise_signal(signal.SIGKILL)

        for victim in victims:
            out[:] = 0
            if device.member == victim:
                threading.Thread(target=die_once_some_is_written).start()
            try:
                while True:
                    device.all_reduce(x, out=out)
            except paradev.UnavailableError as error:
                out[:] = -1
                print([members[rank] for rank in error.ranks], device.shrink())
            members.remove(victim)
            placement = [hosts[member] for member in members]
            total = reduced([arrays[member] for member in members], "sum", placement)
            assert_same(device.all_reduce(x), total)
            calls.check_moves(device, random.Random(victim), 200_000)
            assert (out == -1).all()
            device.agree(True)
    """
    result = run(tmp_path, source, len(hosts), args=[hosts, *victims])
    assert result.lines(1) == [f"[{victim}] [{victim}]" for victim in victims], result
