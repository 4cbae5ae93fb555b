"""Guarded point-to-point calls in whole jobs: ranks that end, slow links, and traces."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import MPI, PARADEV, Job, mpi_environment, needs_mpich, run_script, start_script
from ranks.launching import assert_all_pass

from paradev.cli.main import main
from paradev.diagnostics.report.findings import costs, rank_times, straggler
from paradev.diagnostics.report.loading import load

pytestmark = pytest.mark.job

RANKS = Path(__file__).with_name("ranks")
GUARD = ["--guard"]
START = """
import os, sys, threading, time
import numpy as np
from mpi4py import MPI
comm, large = MPI.COMM_WORLD, np.arange(2.0**17)
"""
QUICK = """
from paradev.collectives.failures import deadlocks, proof
deadlocks._LONG_WAIT_SECONDS, proof._LONGEST_ROUND_SECONDS = 0.25, 0.25
proof._FIRST_ROUND_SECONDS = 0.03
"""

outlives_a_rank = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI outlives a rank")
each_failure = pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise ValueError('bad mesh')", "ended with ValueError: bad mesh"),
        pytest.param("os.abort()", "died", marks=outlives_a_rank),
    ],
)


def test_calls_on_two_ranks(tmp_path):
    assert_all_pass(tmp_path, 2, RANKS / "test_calls.py")


@pytest.mark.slow
def test_deadlocks_on_three_ranks(tmp_path):
    assert_all_pass(tmp_path, 3, RANKS / "test_deadlocks.py")


@needs_mpich
@pytest.mark.slow
def test_calls_and_a_deadlock_on_mpich(tmp_path):
    env = mpi_environment(tmp_path, "mpich")
    assert_all_pass(tmp_path, 2, RANKS, "-k", "test_calls or large_sends", env=env)


@pytest.mark.slow
def test_what_a_rank_left_behind_is_received_and_then_its_absence_is_an_error(tmp_path):
    source = """
if comm.rank == 0:
    comm.send("first", 1)
    request = comm.Isend(large, 1, 1)
    sys.exit()
threading.Thread(target=MPI.COMM_SELF.recv, daemon=True).start()  # It must not spoil the exit.
time.sleep(0.5)
found = np.empty_like(large)
print(comm.recv(source=0), comm.Recv(found, 0, 1) or (found == large).all())
calls = lambda: comm.recv(source=0), lambda: comm.Recv(found, 0, 2), lambda: comm.Send(large, 0)
for call in calls:
    try:
        call()
    except Exception as error:
        print(type(error).__name__, error.ranks, str(error).splitlines()[0])
"""
    result = run_script(tmp_path, START + source, 2, options=GUARD)
    first, *errors = result.lines(1)
    assert (result.code, first, len(errors)) == (0, "first True", 3), result
    for line, call in zip(errors, ["recv(", "Recv(source=0, tag=2)", "Send(dest=0"], strict=True):
        assert line.startswith(f"UnavailableError (0,) {call}"), result
        assert line.endswith("has left, but this call needs it"), result


@pytest.mark.slow
@each_failure
def test_a_failure_frees_every_wait_and_survivors_can_still_talk(tmp_path, ending, words):
    source = f"""
comm.Barrier()
if comm.rank == 2:
    comm.recv(source=0), comm.recv(source=1)
    {ending}
comm.send(None, 2)
try:
    comm.Irecv(large, 2).Wait() if comm.rank else comm.Recv(large, 1, 5)
except Exception as error:
    print(error.ranks, str(error).splitlines()[0])
if comm.rank:
    comm.recv(source=0)
    time.sleep(0.4)
    comm.send("still here", 0)
else:
    comm.send(None, 1)
    print(comm.recv(source=1))
"""
    result = run_script(tmp_path, START + source, 3, options=GUARD)
    (bystander, reply), (waiter,) = result.lines(0), result.lines(1)
    assert bystander.startswith("(2,) Recv(source=1, tag=5): rank 2"), result
    assert waiter.startswith("(2,) Wait for Irecv(source=2, tag=ANY_TAG): rank 2"), result
    assert bystander.endswith(words), result
    assert waiter.endswith(words), result
    assert reply == "still here"


@pytest.mark.slow
@each_failure
def test_a_failure_ends_every_loop_of_polls(tmp_path, ending, words):
    source = f"""
requests = [comm.Irecv(np.empty(3), 1, tag) for tag in range(5)] if comm.rank == 0 else []
polls = [
    lambda: comm.iprobe(source=1),
    lambda: comm.Iprobe(),
    lambda: comm.Improbe(1, 7),
    lambda: requests[0].Test(),
    lambda: requests[1].Get_status(),
    lambda: MPI.Request.Testall(requests[2:3]),
    lambda: MPI.Request.Testany(requests[3:4])[1],
    lambda: MPI.Request.Testsome(requests[4:]),
]
comm.Barrier()
if comm.rank == 1:
    {ending}
barrier = comm.Ibarrier()
for poll in *polls, barrier.Test:
    try:
        while not (MPI.COMM_SELF.Iprobe() or poll()):
            time.sleep(0.11)  # After that long, the poll of COMM_SELF always comes first.
    except Exception as error:
        print(error.ranks, str(error).splitlines()[0])
"""
    result = run_script(tmp_path, START + source, 2, options=GUARD)
    labels = ["iprobe(source=1, tag=ANY_TAG)", "Iprobe(source=ANY_SOURCE, tag=ANY_TAG)"]
    labels += ["Improbe(source=1, tag=7)"]
    calls = "Test", "Get_status", "Testall", "Testany", "Testsome"
    labels += [f"{call} for Irecv(source=1, tag={tag})" for tag, call in enumerate(calls)]
    for line, label in zip(result.lines(0), [*labels, "Ibarrier #1"], strict=True):
        assert line.startswith(f"(1,) {label}: rank 1"), result
        assert line.endswith(words), result


@pytest.mark.slow
def test_polling_for_a_rank_that_has_exited_only_warns(tmp_path):
    source = """
from paradev.guard import watcher
watcher._WARNING_SECONDS = 0.3
if comm.rank == 0:
    stop = comm.irecv(source=1)
    while not os.path.exists("seen"):
        assert not (comm.Iprobe() or stop.Test())
    stop.Cancel()
    stop.Wait()
"""
    with start_script(tmp_path, START + source, 2, options=GUARD) as job:
        job.wait_for("still polls for rank 1, which has ended")
        (tmp_path / "seen").touch()
        result = job.finish()
    assert (result.code, result.stderr.count("still polls")) == (0, 1), result


@pytest.mark.slow
def test_a_wait_for_a_rank_that_left_a_transfer_open_warns_until_ctrl_c(tmp_path):
    source = """
from paradev.guard import watcher
watcher._WARNING_SECONDS = 0.3
if comm.rank == 0:
    MPI.Attach_buffer(bytearray(2 * large.nbytes))
    comm.Bsend(large, 1)
    comm.recv(source=1)
else:
    comm.Recv(large, 0)
    comm.send(None, 0)
    try:
        comm.Recv(large, 0)
    except KeyboardInterrupt:
        print("interrupted")
"""
    with start_script(tmp_path, START + source, 2, options=GUARD) as job:
        job.wait_for("waits for rank 0, which ended with a transfer left open")
        job.press_ctrl_c()
        assert job.finish().lines(1) == ["interrupted"]


@pytest.mark.slow
def test_a_trace_blames_the_rank_that_messages_wait_for(tmp_path):
    source = """
left, right = (comm.rank - 1) % 3, (comm.rank + 1) % 3
found = np.empty((2, 4))
for _ in range(4):
    time.sleep(0.1 * (comm.rank == 2))
    sends = [comm.Isend(large[:4], peer, 3) for peer in (left, right)]
    MPI.Request.Waitall([comm.Irecv(found[0], left), comm.Irecv(found[1], right), *sends])
"""
    trace = tmp_path / "trace.json"
    result = run_script(tmp_path, START + source, 3, options=[*GUARD, "--trace", trace])
    assert result.code == 0, result
    assert straggler(rank_times(load(trace))).rank == 2
    (sends,) = (cost for cost in costs(load(trace)) if cost.name == "Isend tag 3")
    assert (sends.calls, sends.nbytes) == (8, 32)
    assert main(["report", str(trace), "-o", str(tmp_path / "report.html")]) == 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_can_send_unseen_makes_it_a_warning_until_ctrl_c(tmp_path):
    code = "void MPI_Isend(void); void call(void) { MPI_Isend(); }"
    library = tmp_path / "libsolver.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-z,lazy", "-xc", "-", "-o", library]
    subprocess.run(command, input=code, text=True, check=True)
    source = """
import _ctypes
_ctypes.dlopen("./libsolver.so", os.RTLD_LAZY)
try:
    comm.recv(source=1 - comm.rank)
except KeyboardInterrupt:
    print("interrupted")
"""
    with start_script(tmp_path, START + QUICK + source, 2, options=GUARD) as job:
        job.wait_for("libsolver.so can use MPI unseen")
        job.press_ctrl_c()
        result = job.finish()
    assert result.lines(0) == result.lines(1) == ["interrupted"], result


@pytest.mark.slow
@pytest.mark.hosts
@pytest.mark.skipif(os.geteuid() or not shutil.which("tc"), reason="needs root and tc")
def test_a_message_that_crawls_is_no_deadlock(tmp_path):
    """Both ranks wait in a receive from the other, while a send takes over a second."""
    source = """
MPI.Attach_buffer(bytearray(2 * large.nbytes))
for send in comm.Isend, comm.Bsend:
    if comm.rank == 0:
        request = send(large, 1)
        print(comm.recv(source=1))
        request and request.Wait()
    else:
        comm.Recv(found := np.empty_like(large), 0)
        comm.send((found == large).all(), 0)
"""
    (script := tmp_path / "script.py").write_text(START + QUICK + source)
    throttle = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf"
    throttle += ' rate 6mbit burst 16k latency 1s && exec "$@"'
    tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_sndbuf": "8192"}
    tcp |= {"OMPI_MCA_btl_tcp_flags": "send", "OMPI_MCA_btl_tcp_max_send_size": "4096"}
    command = [
        "unshare",
        "-n",
        "sh",
        "-c",
        throttle,
        "sh",
        *PARADEV,
        "run",
        *GUARD,
        "-n",
        2,
        script,
    ]
    with Job(command, env=tcp, cwd=tmp_path) as job:
        result = job.finish()
    assert (result.code, result.lines(0)) == (0, ["True", "True"]), result
    assert result.stderr.count("deadlock") == result.stderr.count("buffered send"), result
