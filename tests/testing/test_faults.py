import re

import pytest
from jobs import needs_mpich, run_script

from paradev.cli.main import main
from paradev.launcher.faults import resolve
from paradev.testing import Fault

BARRIERS = """
    import paradev
    with paradev.ParallelDevice() as device:
        for number in range(1, 4):
            device.barrier()
            print(number)
"""


def run(tmp_path, source, ranks, *faults, options=(), **more):
    flags = [word for fault in faults for word in ("--fault", fault)]
    return run_script(tmp_path, source, ranks, options=[*flags, *options], **more)


@pytest.mark.job
@pytest.mark.slow
def test_each_death_strikes_its_member_once_across_restarts(tmp_path):
    faults = "kill:rank=1,collective=1", "crash:rank=0,collective=2", "exit:rank=1,collective=3"
    result = run(tmp_path, BARRIERS, 2, *faults, options=["--restarts", 3])
    assert result.code == 0, result
    assert re.findall(r"paradev: (rank . (?:died|exited) .*)", result.stderr) == [
        "rank 1 died of SIGKILL",
        "rank 0 died of SIGSEGV",
        "rank 1 exited with code 1",
    ]
    assert re.findall("injecting (.*)", result.stderr) == list(faults)
    assert result.lines(0)[-3:] == ["1", "2", "3"]


@pytest.mark.job
@pytest.mark.slow
def test_a_pause_is_harmless_and_a_fault_that_never_fires_is_reported(tmp_path):
    source = """
        import signal, time, paradev
        signal.signal(signal.SIGCONT, lambda *_: print("woken"))
        with paradev.ParallelDevice() as device:
            for _ in range(2):
                start = time.monotonic()
                total = device.all_reduce(device.rank + 1)
                print(total, time.monotonic() - start >= 0.2)
    """
    pauses = "delay:rank=1,collective=1,seconds=0.2", "freeze:rank=1,transfer=2,seconds=0.2"
    result = run(tmp_path, source, 2, *pauses, "kill:rank=0,collective=3")
    assert (result.code, result.lines(1)) == (0, ["3 True", "woken", "3 True"])
    assert re.findall("the fault (.*) never fired", result.stderr) == ["kill:rank=0,collective=3"]


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["memory", "messages"])
def test_a_fault_inside_a_transfer_comes_after_entry_and_before_the_end(tmp_path, transport):
    source = f"""
        import traceback, numpy as np, paradev
        with paradev.ParallelDevice(transport={transport!r}, timeout=20) as device:
            try:
                device.all_reduce(np.arange(4e6))
            except Exception as error:
                print(type(error).__name__, "injected fault" in str(error))
                frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
                print("reduce" in frames)
            print(device.all_reduce(device.rank + 1))
    """
    result = run(tmp_path, source, 2, "raise:rank=1,transfer=1")
    assert result.lines(1) == ["RuntimeError True", "True", "3"], result
    assert result.lines(0)[::2] == ["UnknownError True", "3"], result


@pytest.mark.job
def test_a_fault_strikes_before_a_pair_call_or_in_its_middle(tmp_path):
    source = """
        import paradev
        with paradev.ParallelDevice() as device:
            for number in range(5):
                try:
                    print(device.recv(0) if device.rank else device.send(number, 1) or "sent")
                except RuntimeError as error:
                    print(str(error).removeprefix("injected fault raise:"))
    """
    places = "rank=0,pair=2", "rank=0,pair=4,midway", "rank=1,pair=3,midway"
    result = run(tmp_path, source, 2, *(f"raise:{place}" for place in places))
    assert result.lines(0) == ["sent", places[0], "sent", places[1], "sent"], result
    # The first send that was struck never left. The struck receive left its message for the next.
    assert result.lines(1) == ["0", "2", places[2], "3", "4"], result


def test_a_fault_in_the_middle_is_written_as_it_is_read():
    fault = Fault("kill", rank=1, safe_point=2, midway=True)
    assert str(fault) == "kill:rank=1,safe_point=2,midway"
    assert repr(fault) == "Fault('kill', rank=1, safe_point=2, midway=True)"
    assert resolve([str(fault)], 2) == ([fault], False)


@pytest.mark.job
def test_a_drawn_fault_says_how_to_replay_it(tmp_path):
    result = run(tmp_path, BARRIERS, 2, "kill:rank=random,collective=1-3")
    [(spec, rank)] = re.findall(r"replay with --fault (kill:rank=(.),collective=.)", result.stderr)
    assert f"injecting {spec}" in result.stderr
    assert f"rank {rank} died of SIGKILL" in result.stderr


def test_a_seed_fixes_the_draw_and_no_member_is_drawn_to_die_twice():
    def draw(seed):
        return tuple(resolve([f"random:rank=random,step=5-9,seed={seed}"] * 3, 4)[0])

    draws = [draw(seed) for seed in range(40)]
    assert draws == [draw(seed) for seed in range(40)]
    assert all(len({fault.rank for fault in faults}) == 3 for faults in draws)
    assert {faults[0].step for faults in draws} == {5, 6, 7, 8, 9}
    assert {faults[0].kind for faults in draws} == {"kill", "crash", "exit"}
    assert resolve(map(str, draws[0]), 4) == (list(draws[0]), False)


@pytest.mark.job
def test_faults_import_nothing_before_the_script_does(tmp_path):
    source = "import sys; print({'numpy', 'paradev'} & sys.modules.keys())"
    assert run(tmp_path, source, 1, "kill:rank=0,step=0").lines(0) == ["set()"]


@pytest.mark.job
@pytest.mark.slow
@needs_mpich
def test_a_kill_that_cannot_be_survived_says_what_would_work(tmp_path):
    result = run(tmp_path, BARRIERS, 2, "kill:rank=1,collective=2", mpi="mpich")
    assert result.code == 137
    assert "paradev run -n 2 --restarts 3 --fault kill:rank=1,collective=2 " in result.stderr


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("kill", "write it like kill:rank=2,step=40"),
        ("melt:rank=0,step=1", "the kind must be one of kill, crash"),
        ("kill:step=1", "rank= is missing"),
        ("kill:rank=0", "give exactly one of step="),
        ("kill:rank=0,step=1,collective=1", "give exactly one of step="),
        ("kill:rank=0,rank=1,step=1", "rank= is given twice"),
        ("kill:rank=0,stop=1", "'stop' is not one of rank, step"),
        ("kill:rank=2,step=1", "the job's ranks are 0 to 1"),
        ("kill:rank=0,step=-1", "step must be a whole number"),
        ("kill:rank=0,step=9-3", "a rising range, not '9-3'"),
        ("kill:rank=0,collective=0-999", "collective must be a whole number, 1 or more"),
        ("kill:rank=0,step=1,seconds=1", "seconds= goes with delay or freeze"),
        ("kill:rank=0,step=1,seed=1", "seed= needs something to draw"),
        ("kill:rank=0,safe_point=0", "safe_point must be a whole number, 1 or more"),
        ("kill:rank=0,collective=1,midway", "Inside a collective, use transfer="),
        ("kill:rank=0,pair=1,midway=1", "midway takes no value"),
        ("delay:rank=0,step=1", "a delay needs seconds="),
        ("delay:rank=0,step=1,seconds=nan", "seconds must be finite and above 0"),
        ("delay:rank=0,step=1,seconds=long", "seconds must be a number"),
    ],
)
def test_a_bad_fault_is_refused_before_the_launch(capsys, monkeypatch, spec, cause):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["run", "-n", "2", "--fault", spec, "-m", "this"]) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"paradev: bad fault '{spec}': ")
    assert cause in message


def test_a_fault_object_is_checked_like_its_spec():
    assert resolve([Fault("kill", rank=1, step=0)], 2) == resolve(["kill:rank=1,step=0"], 2)
    with pytest.raises(ValueError, match="step must be a whole number"):
        Fault("kill", rank=1, step=0.5)
    with pytest.raises(ValueError, match="ranks are 0 to 1"):
        resolve([Fault("kill", rank=2, step=0)], 2)
