"""A rank's child that opens a device gets an error, where MPI would keep it waiting for ever."""

import pytest
from jobs import run_script

pytestmark = [pytest.mark.job, pytest.mark.slow]


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    source = """
        import multiprocessing, subprocess, sys
        import paradev

        with paradev.ParallelDevice() as device:
            for method in "spawn", "forkserver":
                child = multiprocessing.get_context(method).Process(target=print, args=["ran"])
                try:
                    child.start()
                    child.join()
                except (EOFError, ConnectionError):  # Newer servers import the script themselves.
                    pass
            print(subprocess.run([sys.executable, __file__]).returncode, device.all_reduce(5))
    """
    result = run_script(tmp_path, source, 1)
    assert (result.code, result.lines(0)) == (0, ["1 5"]), result
    assert result.stderr.count("tried to open a device, but only the rank itself can") == 3, result
