"""An exception while a message is handled loses nothing, and the job goes on and ends."""

import pytest
from jobs import run_script

pytestmark = [pytest.mark.job, pytest.mark.usefixtures("unmeasured")]

ALARMS = """
    import contextlib, random, signal, sys, threading
    import numpy as np
    import pytest
    import paradev

    class Alarm(Exception):
        pass

    is_armed, alarms = False, 0

    def ring(number, frame):
        global is_armed, alarms
        if is_armed:
            is_armed, alarms = False, alarms + 1
            raise random.choice([Alarm, KeyboardInterrupt])

    def arm(longest):
        global is_armed
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, longest))

    signal.signal(signal.SIGALRM, ring)
"""


@pytest.mark.parametrize("launcher", ["paradev", "mpirun"])
@pytest.mark.slow
def test_an_interrupted_recv_neither_loses_nor_repeats_a_message(tmp_path, launcher):
    source = f"""{ALARMS}
    def message(number):
        return np.arange(number, number + (1, 300, 9000, 200_000 * (number < 40) + 1)[number % 4])

    with paradev.ParallelDevice(timeout=120) as device:
        if device.rank == 0:
            for number in range(1500):
                device.send(message(number), 1)
        else:
            received = []

            def receive_the_rest():  # Python 3.13 leaves the end of a loop out of its `try`.
                while len(received) < 1500:
                    received.append(device.recv(0))

            while len(received) < 1500:
                try:
                    arm(1e-4)
                    receive_the_rest()
                    is_armed = False
                except (Alarm, KeyboardInterrupt):
                    pass
            assert alarms > 50, alarms
            for number, got in enumerate(received):
                np.testing.assert_array_equal(got, message(number))
        # Another thread would hang on a lock that an interrupt had left behind.
        other = threading.Thread(target=device.send, args=["last", 1 - device.rank])
        other.start()
        other.join()
        assert device.recv(1 - device.rank) == "last"
    """
    result = run_script(tmp_path, source, 2, launcher)
    assert (result.code, result.stderr) == (0, ""), result


def test_interrupted_collectives_leave_the_channel_whole(tmp_path):
    source = f"""{ALARMS}
    for transport in "mpi", "auto":
        with paradev.ParallelDevice(timeout=20, transport=transport) as device:
            for turn in range(60):
                x = np.arange((3, 100_000)[turn % 2]) + turn
                try:
                    if device.rank == turn // 2 % 2:
                        arm(2e-3)
                    while True:
                        assert (device.all_reduce(x * (device.rank + 1)) == 3 * x).all()
                        assert (device.all_gather(x + device.rank)[len(x) :] == x + 1).all()
                        device.barrier()
                except (Alarm, KeyboardInterrupt, paradev.StatusError):
                    device.reset_collectives()
                np.testing.assert_array_equal(device.all_reduce(x - device.rank), 2 * x - 1)
    assert alarms == 60
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.stderr) == (0, ""), result


def test_a_message_that_cannot_be_taken_in_fails_only_its_receive(tmp_path):
    source = """
        import resource, sys, threading, time
        import numpy as np
        import psutil, pytest
        import paradev

        class Unreadable:
            def __reduce__(self):
                return int, ("no number",)

        class Stray:
            pass

        def refuse(peer, message, body):
            raise KeyError("no such handler")

        def at_depth(frames, call):
            return at_depth(frames - 1, call) if frames else call()

        with paradev.ParallelDevice(timeout=120) as device:
            device._group.messenger.handle(Stray, refuse)
            if device.rank == 1:
                room = psutil.Process().memory_info().vms + (30 << 20)
                resource.setrlimit(resource.RLIMIT_AS, (room, -1))
            device.barrier()
            if device.rank == 0:
                for value in np.zeros(1 << 24), "small", Unreadable(), *range(60):
                    device.send(value, 1)
                device.recv(1)
                device._group.messenger.tell(1, Stray())
            else:
                while not device._context.pairs.waiting(before_turn=False):
                    time.sleep(0.01)  # The progress thread meets it.
                with pytest.raises(paradev.ResourceExhaustedError, match="no memory for its 134,"):
                    device.recv(0)
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                assert device.recv(0) == "small"
                with pytest.raises(ValueError, match="could not be read, and was dropped"):
                    device.recv(0)
                numbers, limit = [], sys.getrecursionlimit()
                for frames in range(limit, 0, -1):
                    try:
                        numbers.append(at_depth(frames, lambda: device.recv(0)))
                    except RecursionError:
                        pass
                    if len(numbers) == 60:
                        break
                assert numbers == list(range(60))
                device.send(None, 0)
            with pytest.raises(paradev.InternalError, match="rank 1 could not.*no such handler"):
                device.recv(1 - device.rank)
            device.reset_collectives()
            assert device.all_reduce(device.rank + 2) == 5
            assert "paradev-progress" in [thread.name for thread in threading.enumerate()]
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.stderr) == (0, ""), result


CONTROLLED = """
    import os, resource
    import psutil

    def main(device):
        x = device.shard(np.arange(6.0))
        for turn in range(150):
            with contextlib.suppress(Alarm, KeyboardInterrupt):
                arm(1e-3)
                while True:
                    y = x + 1
        other = threading.Thread(target=lambda: print(device.unpack(x * 2)[1].tolist()))
        other.start()
        other.join()

        def limit(device):
            if device.rank == 1:
                room = psutil.Process().memory_info().vms + (30 << 20)
                resource.setrlimit(resource.RLIMIT_AS, (room, -1))

        device.run(limit)
        with pytest.raises(paradev.ResourceExhaustedError, match="could not be received"):
            device.tensor(np.zeros(1 << 23))
            device.sync()
        print(device.unpack(x + 1)[1].tolist())
"""


@pytest.mark.parametrize(
    ("start", "ranks", "launcher"),
    [("paradev.control(main)", 2, "paradev"), ("with paradev.spawn(2) as d: main(d)", 1, "python")],
    ids=["control", "spawn"],
)
@pytest.mark.slow
def test_a_controller_outlasts_interrupts_and_a_worker_without_memory(
    tmp_path, start, ranks, launcher
):
    result = run_script(tmp_path, f"{ALARMS}{CONTROLLED}\n    {start}", ranks, launcher)
    printed = result.stdout.replace("[0] ", "").splitlines()
    assert (result.code, printed) == (0, ["[6.0, 8.0, 10.0]", "[4.0, 5.0, 6.0]"]), result
