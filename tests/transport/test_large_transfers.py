"""Large transfers on one host, whose ranks die, stall, or may not read each other's memory."""

import platform

import pytest
from jobs import MPI, run_script
from ranks.launching import COLLECTIVES, assert_all_pass

pytestmark = pytest.mark.job

needs_survival = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI outlives a death")

# The device's transport, and MPI's settings.
WAYS = {
    "memory": ("auto", {}),
    "messages": ("mpi", {}),
    "tcp": ("mpi", {"OMPI_MCA_btl": "self,tcp"}),
}

# Each turn's arrays differ everywhere from the last, so that a stale or torn read shows.
TURNS = """
    import ctypes, os, signal, sys, threading
    import numpy as np
    import paradev

    base = np.arange(3 << 19, dtype=np.int64)
    x, out = base.copy(), base.copy()

    def broadcast(device, turn):
        np.add(base, turn + device.rank, out=x)
        assert np.array_equal(device.broadcast(x, out=out), base + turn)

    def swap(device, turn):
        np.add(base, turn + device.rank, out=x)
        after, before = (device.rank + 1) % device.size, (device.rank - 1) % device.size
        device.send_recv(x, dest=after, source=before, out=out)
        assert np.array_equal(out, base + turn + before)

    def stream(device, turn):
        if device.rank == 0:
            np.add(base, turn, out=x)
            device.send(x, 1)
            x[:] = -1
        elif device.rank == 1:
            assert np.array_equal(device.recv(0, out=out), base + turn)
"""


@needs_survival
@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_death_in_the_middle_of_a_transfer_gives_an_error_and_no_wrong_array(tmp_path, way):
    source = (
        TURNS
        + """
    def doom_in_the_middle():
        "A direct read fails there, and the copy that takes its place ends this process."
        middle = (x.ctypes.data + x.nbytes // 2) & ~4095
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(middle), 4096, 0) == 0

    fatal_calls = {
        broadcast: lambda: device.broadcast(x),
        swap: lambda: device.send_recv(x, dest=1, source=device.size - 1),
        stream: lambda: device.send(x, 1),
    }
    with paradev.ParallelDevice(timeout=60, transport=sys.argv[1]) as device:
        for call, fatal_call in fatal_calls.items():
            for turn in range(3):
                call(device, turn)
            device.barrier()
            if device.rank == 0:
                doom_in_the_middle()
                fatal_call()
            try:
                call(device, 3)
                device.barrier()
            except paradev.UnavailableError as error:
                print(call.__name__, error.ranks)
            device.shrink()
    """
    )
    transport, env = WAYS[way]
    result = run_script(tmp_path, source, 4, env=env, args=[transport])
    assert result.code == 0, result
    assert result.lines(3) == ["broadcast (0,)", "swap (0,)", "stream (0,)"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_send_leaves_a_stopped_receiver_behind_and_may_reuse_its_array(tmp_path, way):
    source = (
        TURNS
        + """
    with paradev.ParallelDevice(timeout=60, transport=sys.argv[1]) as device:
        peer, rng = int(device.all_gather(os.getpid())[1]), np.random.default_rng(0)
        for turn in range(25):
            device.barrier()
            if device.rank == 0:
                stop = threading.Timer(rng.uniform(0, 0.008), os.kill, (peer, signal.SIGSTOP))
                stop.start()
            stream(device, turn)
            if device.rank == 0:
                stop.join()
                stream(device, -turn)
                os.kill(peer, signal.SIGCONT)
            else:
                stream(device, -turn)
        print("done")
    """
    )
    transport, env = WAYS[way]
    result = run_script(tmp_path, source, 2, env=env, args=[transport])
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["done"], ["done"]), result


FORBID_READS = """
import ctypes, errno, os, struct, sys

LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
rules = [
    (LOAD_NUMBER, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, {number}),
    (RETURN, 0, 0, FAIL | errno.EPERM),
    (RETURN, 0, 0, ALLOW),
]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
if os.environ["PARADEV_MEMBER"] != "0":
    libc, NO_NEW_PRIVILEGES, SECCOMP, FILTER = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    described = struct.pack("HP", len(rules), ctypes.addressof(program))
    assert libc.prctl(SECCOMP, FILTER, described) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI is told to do without such reads")
@pytest.mark.slow
def test_the_suite_passes_where_some_ranks_may_not_read_the_others(tmp_path):
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    (wrapper := tmp_path / "forbid.py").write_text(FORBID_READS.format(number=number))
    files = [COLLECTIVES / f"test_{name}.py" for name in ("moves", "pairs")]
    chosen, env = "[auto and not torch", {"OMPI_MCA_smsc": "^cma"}
    assert_all_pass(tmp_path, 3, *files, "-k", chosen, env=env, wrapper=[wrapper])


@needs_survival
@pytest.mark.parametrize(
    "transport", ["auto", pytest.param("mpi", marks=pytest.mark.slow)], ids="over {}".format
)
def test_any_source_outlasts_peers_that_leave_and_names_one_that_dies(tmp_path, transport):
    source = """
        import os, signal, sys
        import numpy as np, pytest
        import paradev

        large = np.arange(1 << 20)
        with paradev.ParallelDevice(timeout=60, transport=sys.argv[1]) as device:
            part = device.split(0 if device.rank < 3 else None)
            if part and part.rank:
                part.recv(0)
                part.send(large + part.rank, 0)
                part.close()
            elif part:
                for rank in 1, 2:
                    part.send(None, rank)
                    source, value = part.recv_any()
                    assert source == rank and np.array_equal(value, large + rank)
                with pytest.raises(paradev.UnavailableError) as caught:
                    part.recv_any()
                print("left", caught.value.ranks)

            if device.rank in (1, 2):
                device.send(device.rank, 0, name="result")
                device.send(large, 0, name="result")
            if device.rank == 0:
                while device.cache_stats().pending_exchanges < 4:
                    pass
            device.barrier()
            if device.rank == 3:
                device.recv(0)
                os.kill(os.getpid(), signal.SIGKILL)
            if device.rank == 0:
                device.send(None, 3)
                with pytest.raises(paradev.UnavailableError) as caught:
                    device.recv_any()
                print("died", caught.value.ranks, device.recv(2, name="result"))
                print(sorted(device.recv_any(name="result")[0] for _ in range(3)))
                with pytest.raises(paradev.UnavailableError):
                    device.recv_any(name="result")
            else:
                with pytest.raises(paradev.UnavailableError):
                    device.recv(0)
            device.shrink()
    """
    result = run_script(tmp_path, source, 4, args=[transport])
    assert result.lines(0) == ["left (1, 2)", "died (3,) 2", "[1, 1, 2]"], result
    assert result.code == 0, result
