import re
from pathlib import Path

import pytest
from diagnostics.traces import pick, read
from hosts.network import Network, needs_hosts
from jobs import PARADEV, Job, run_script

from paradev.cli.main import main


@pytest.mark.job
@pytest.mark.slow
def test_a_trace_has_a_killed_ranks_last_events_and_goes_on_after_a_restart(tmp_path):
    source = """
        import os, signal, numpy as np, paradev

        @paradev.register_op("nesting")
        def nesting(x):
            return device.all_reduce(x, name="inner")

        with paradev.ParallelDevice() as device:
            x = device.tensor(np.ones((2, 3), np.float32))
            for _ in range(3):
                np.tanh(x)
            device.start_execute("nesting", x).join()
            if os.environ["PARADEV_ATTEMPT"] == "0":
                for step in device.steps(paradev.State({}), count=1):
                    with step:
                        device.send_recv(x, dest=0, source=0, name="last words")
                        signal.raise_signal(signal.SIGKILL)
    """
    result = run_script(tmp_path, source, 1, options=["--trace", "t.json", "--restarts", "1"])
    assert result.code == 0, result
    assert f"the trace is in {tmp_path / 't.json'}" in result.stderr
    events = read(tmp_path / "t.json")
    assert [e["args"]["data"] for e in pick(events, name="tanh")] == ["float32[2, 3]"] * 6
    outer, inner = pick(events, name="nesting")[0], pick(events, name="all_reduce inner")[0]
    assert outer["start"] < inner["start"] < inner["end"] < outer["end"]
    assert outer["tid"] == inner["tid"] != pick(events, name="tanh")[0]["tid"]
    [step], [last] = pick(events, cat="step"), pick(events, name="recv last words")
    [death], [restart] = pick(events, cat="failure"), pick(events, cat="restart")
    assert death["name"] == "died of signal 9 (Killed)"
    assert step["args"] == {"step": 0, "unfinished": True}
    assert last["end"] < death["start"] < restart["start"] < pick(events, name="tanh")[3]["start"]


@pytest.mark.parametrize("launcher", ["paradev", "mpirun"])
@pytest.mark.job
def test_the_documented_run_options_trace_their_block_alone(tmp_path, launcher):
    page = Path(__file__).parents[2].joinpath("docs/diagnosis.md").read_text()
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    result = run_script(tmp_path, source, 2, launcher)
    assert result.code == 0, result
    events = read(tmp_path / "paradev-trace.json")
    for rank in 0, 1:
        calls = pick(events, rank=rank, name="all_reduce grads")
        assert [call["args"]["number"] for call in calls] == list(range(91, 101))
        assert len(pick(events, rank=rank, name="matmul")) == 10
        assert len(pick(events, rank=rank, cat="transfer")) == 10
    assert len(pick(events, cat="waiting")) == 10, "in each call, one rank waits for the other"


@needs_hosts
@pytest.mark.hosts
@pytest.mark.job
@pytest.mark.slow
def test_other_hosts_have_aligned_clocks_and_neighbours_speak_for_the_dead(tmp_path):
    (tmp_path / "job.py").write_text("""
import signal, socket, time, numpy as np, paradev

if socket.gethostname() == "host1":
    time.time_ns = lambda right=time.time_ns: right() + 3600 * 10**9
with paradev.ParallelDevice() as device:
    for _ in range(20):
        device.all_reduce(np.ones(5), name="grads")
    if device.rank == 2:
        device.recv(0), device.recv(1)
        device.send(np.ones(7), 2, name="last words")
        signal.raise_signal(signal.SIGKILL)
    device.send(0, 2)
    try:
        device.barrier()
    except paradev.UnavailableError as error:
        print(*error.__notes__)
        device.shrink()
""")
    with Network(2) as network:
        options = ["--hosts", network.slots([1, 2]), "--trace", "t.json"]
        command = [*network.on(), *PARADEV, "run", *options, "job.py"]
        with Job(command, env=network.env, cwd=tmp_path) as job:
            result = job.finish()
    assert result.code == 0, result
    assert '    send to rank 2 "last words" float64[7]' in result.lines(0), result
    events = read(tmp_path / "t.json")
    assert pick(events, rank=2, name="send last words")
    calls = [pick(events, rank=rank, name="all_reduce grads") for rank in range(3)]
    assert list(map(len, calls)) == [20] * 3
    for call in zip(*calls, strict=True):
        assert abs(call[0]["end"] - call[1]["end"]) < 60e9, "their clocks are an hour apart"


@pytest.mark.parametrize(
    ("file", "problem"),
    [("no/t.json", "cannot write"), (".", "cannot write"), ("job.py", "not a trace")],
)
def test_an_unfit_file_is_refused_before_the_job_starts(
    tmp_path, monkeypatch, capsys, file, problem
):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text("print(1)")
    assert main(["run", "-n", "1", "--trace", file, "job.py"]) == 2
    assert problem in capsys.readouterr().err
    assert Path("job.py").read_text() == "print(1)"


@pytest.mark.job
def test_pending_calls_any_source_scans_and_maps_are_all_traced(tmp_path):
    source = """
        import os, numpy as np, paradev
        from paradev.diagnostics import flight

        def where(item):
            return flight.history_of(os.getpid()).lines[-1]

        with paradev.ParallelDevice() as device:
            x, other = np.arange(4.0), 1 - device.rank
            device.scan(x, name="prefix", wait=False).join()
            pending = device.recv_any(name="any", wait=False)
            device.send(x, other, name="any")
            pending.join()
            for _ in range(3):  # Only the first passes through Python.
                device.send_recv(x, dest=other, source=other)
            print(*device.map(where, range(3)), sep="\\n")
    """
    result = run_script(tmp_path, source, 2, options=["--trace", "t.json"])
    assert result.lines(0) == [f"map item {n} <- not completed" for n in range(3)], result
    events = read(tmp_path / "t.json")  # It refuses events that overlap in part.
    assert [e["args"]["from"] for e in pick(events, name="recv_any any", rank=0)] == [1]
    assert {e["rank"] for e in pick(events, name="scan prefix")} == {0, 1}
    assert sorted(e["args"]["number"] for e in pick(events, cat="item")) == [0, 1, 2]
