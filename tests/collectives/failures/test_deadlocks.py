"""Real ranks hear of a deadlock, and are left alone where something could still free them."""

import pytest
from jobs import run_script

pytestmark = pytest.mark.job

PREAMBLE = """
    import os, signal, sys, threading, time
    import numpy as np
    import pytest
    import paradev

    def deadlock(device, call):
        "Gives the error's rows, with the line that each names, and shows that a reset recovers."
        with pytest.raises(paradev.DeadlineExceededError, match="deadlock: ") as caught:
            call()
        device.reset_collectives()
        error, source = caught.value, open(__file__).read().splitlines()
        text = error.message[error.message.index("deadlock: "):]  # An op's error names the op.
        assert device.all_gather(text, parts=True) == [text] * device.size
        rows = [row.split("script.py:") for row in text.splitlines()[1:-1]]
        return error.ranks, [(" ".join(a.split()), source[int(b) - 1].strip()) for a, b in rows]
"""

CYCLES = """
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # It uses no device.
    device = paradev.ParallelDevice(transport=sys.argv[1])
    rank = device.rank

    def wrong_name():
        if rank == 0:
            device.send(np.ones(100_000), 1, name="x")
            device.all_reduce(np.ones(2))
        elif rank == 1:
            device.recv(0, name="y")
        else:
            device.recv(1, wait=False).join()

    assert deadlock(device, wrong_name) == ((0, 1, 2), [
        ("rank 0 all_reduce #1 waits for ranks 1, 2", "device.all_reduce(np.ones(2))"),
        ('rank 1 recv from rank 0 "y" waits for rank 0', 'device.recv(0, name="y")'),
        ("rank 2 recv from rank 1 waits for rank 1", "device.recv(1, wait=False).join()"),
    ])

    def in_the_background():
        if rank:
            device.recv_any()
        else:
            pending = device.all_reduce(np.ones(2), wait=False)
            time.sleep(0.2)
            pending.join()

    ranks, rows = deadlock(device, in_the_background)
    assert ranks == (0, 1, 2)
    assert rows[0][1] == "pending = device.all_reduce(np.ones(2), wait=False)"
    assert rows[1] == ("ranks 1, 2 recv_any waits for ranks 0-2", "device.recv_any()")

    def in_join_any():
        pendings = [device.recv(source, wait=False) for source in range(3) if source != rank]
        pendings[paradev.join_any(pendings)].join()

    ranks, rows = deadlock(device, in_join_any)
    assert ranks == (0, 1, 2)
    line = "pendings[paradev.join_any(pendings)].join()"
    assert rows[0] == ("rank 0 join_any waits for ranks 1, 2", line)

    @paradev.register_op("stuck", outputs=0)
    def kernel():
        device.barrier()
        if rank == 2:
            device.recv(0)

    _, (first, second) = deadlock(device, lambda: device.execute("stuck"))
    assert first[0].endswith("waits for rank 2")
    assert second == ("rank 2 recv from rank 0 waits for rank 0", "device.recv(0)")
"""

NO_CYCLES = """
    device = paradev.ParallelDevice()
    pair, pids = device.split(device.rank // 2), device.all_gather(os.getpid(), parts=True)

    def feed():
        pair.recv(1, name="unsent", wait=False).cancel()
        time.sleep(5)
        pair.send("food", 1)

    if device.rank == 0:
        (feeder := threading.Thread(target=feed)).start()
        assert pair.recv(1) == "food"
        feeder.join()
    elif device.rank == 1:
        pair.send(pair.recv(0), 0)
    elif device.rank == 2:
        threading.Timer(5, os.kill, [pids[3], signal.SIGCONT]).start()
        own, awake = pair.recv(0, wait=False), pair.recv(1, wait=False)
        assert (paradev.join_any([own, awake]), awake.join()) == (1, "awake")
    else:
        os.kill(os.getpid(), signal.SIGSTOP)
        pair.send("awake", 0)
    device.barrier()

    if device.rank == 0:
        paradev.register_op("feed", outputs=0)(feed)
        pending = pair.start_execute("feed")
        assert pair.recv(1) == "food"
        pending.join()
    elif device.rank == 1:
        paradev.register_op("feed", outputs=0)(lambda: None)
        pair.send(pair.recv(0), 0)
        pair.execute("feed")
    device.barrier()
"""


@pytest.mark.parametrize(
    "transport", ["auto", pytest.param("mpi", marks=pytest.mark.slow)], ids="over {}".format
)
def test_a_cycle_is_shown_on_every_rank_and_a_reset_recovers(tmp_path, transport):
    result = run_script(tmp_path, PREAMBLE + CYCLES, 3, args=[transport])
    assert (result.code, result.stderr) == (0, ""), result


def test_a_stopped_rank_is_not_accused_and_a_thread_or_a_pending_op_earns_only_a_warning(tmp_path):
    result = run_script(tmp_path, PREAMBLE + NO_CYCLES, 4)
    assert result.code == 0, result
    assert result.stderr.count("possible deadlock") == 2, result
    assert "on rank 0 an op is pending" in result.stderr
    assert '(feed)" has used a device' in result.stderr


ELSEWHERE = """
    from mpi4py import MPI

    device, apart = paradev.ParallelDevice(), paradev.ParallelDevice(MPI.COMM_WORLD.Dup())

    def feed():
        time.sleep(4)
        device.send("food", 1)

    def join_and_feed(pending):
        pending.join()
        feed()

    paradev.register_op("feed", outputs=0)(feed if device.rank == 0 else lambda: None)
    if sys.argv[1] == "op":
        wait = apart.start_execute("feed").join if device.rank == 0 else None
    elif device.rank == 0:
        feeder = threading.Thread(target=join_and_feed, args=[device.barrier(wait=False)])
        wait, _ = feeder.join, feeder.start()
    else:
        device.barrier()
    if device.rank == 0:
        assert device.recv(1) == "food"
        wait()
    else:
        device.send(device.recv(0), 0)
        if sys.argv[1] == "op":
            apart.execute("feed")
"""


@pytest.mark.parametrize("feeder", ["op", "joiner"])
@pytest.mark.slow
def test_work_on_another_communicator_or_a_thread_that_only_joined_is_a_doubt(tmp_path, feeder):
    result = run_script(tmp_path, PREAMBLE + ELSEWHERE, 2, args=[feeder])
    assert (result.code, result.stderr.count("possible deadlock")) == (0, 1), result


def test_a_lone_rank_that_receives_from_itself_ends_with_the_line(tmp_path):
    result = run_script(tmp_path, "import paradev\nparadev.ParallelDevice().recv(0)", 1, "python")
    assert result.code == 1
    assert "rank 0  recv from rank 0 waits for rank 0  script.py:2" in result.stderr


@pytest.mark.slow
def test_a_controller_hears_of_a_deadlock_among_its_ranks(tmp_path):
    source = """
        import pytest
        import paradev

        with paradev.spawn(2) as device:
            for call in lambda: device.recv([1, 0]), lambda: device.run(lambda d: d.recv(0)):
                with pytest.raises(paradev.DeadlineExceededError, match="deadlock: "):
                    call()
                    device.sync()
                device.reset_collectives()
            assert device.unpack(device.run(lambda own: own.all_reduce(1))) == [2, 2]
    """
    result = run_script(tmp_path, source, 1, "python")
    assert result.code == 0, result
