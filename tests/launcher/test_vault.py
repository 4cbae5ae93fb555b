"""Memory that outlives the ranks of one host."""

import pytest
from jobs import run_script

pytestmark = pytest.mark.job


def test_files_and_progress_outlast_the_death_of_every_rank(tmp_path):
    source = """
        import os, signal
        from paradev.process import vault

        held = vault.connect()
        progress = held.progress("a loop")
        if held.launch == 0:
            os.pwrite(held.open("kept", create=True), b"bytes", 0)
            held.open("removed", create=True)
            held.remove("removed")
            progress.note(7)
            progress.note(3)
            signal.raise_signal(signal.SIGKILL)
        kept = held.open("kept", create=True)
        print(held.names(), os.pread(kept, 9, 0), oct(os.fstat(kept).st_mode), held.open("other"))
        print(progress.reached, held.progress("another").reached, held.wants_pause)
    """
    result = run_script(tmp_path, source, 1, options=["--restarts", 1])
    assert result.lines(0) == ["['kept'] b'bytes' 0o100600 None", "7 0 False"], result


def test_the_counts_of_many_loops_stay_apart_and_take_few_descriptors(tmp_path):
    source = """
        import os
        from paradev.process import vault

        held, before = vault.connect(), len(os.listdir("/proc/self/fd"))
        loops = [held.progress(f"loop {n}") for n in range(600)]
        for n, progress in enumerate(loops):
            progress.note(n)
        print(len(os.listdir("/proc/self/fd")) - before)
        print([held.progress(f"loop {n}").reached for n in range(600)] == list(range(600)))
    """
    result = run_script(tmp_path, source, 1, env={"PYTHONWARNINGS": "always::ResourceWarning"})
    assert result.lines(0) == ["1", "True"], result
    assert "unclosed" not in result.stderr, result


def test_a_restart_that_repeats_steps_points_to_safe_points(tmp_path):
    source = """
        import paradev

        with paradev.ParallelDevice() as device:
            for step in device.steps(paradev.State({"x": 0}), 3):
                with step:
                    pass
                print(step.number, step.is_replay)
    """
    options = ["--restarts", 1, "--fault", "kill:rank=0,step=2"]
    result = run_script(tmp_path, source, 1, options=options)
    assert result.lines(0) == ["0 False", "1 False", "0 True", "1 True", "2 False"], result
    assert "from step 0; 2 steps are replayed. With State(..., safe_every=" in result.stderr
