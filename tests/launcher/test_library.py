"""The launcher as the commands, `spawn` and the pytest plugin call it."""

import os
import tempfile
import time

import pytest
from jobs import HANG_SECONDS, mpi_environment, run_script

from paradev.launcher.background import BackgroundJob
from paradev.launcher.launch import launch
from paradev.launcher.output import Transcript
from paradev.launcher.spec import JobSpec, LaunchError

pytestmark = pytest.mark.job


@pytest.fixture
def env(tmp_path):
    return {**os.environ, **mpi_environment(tmp_path)}


def test_a_transcript_keeps_what_the_console_would_show(tmp_path, env):
    script, output = tmp_path / "script.py", Transcript()
    script.write_text("print('hello')\nraise SystemExit(3)")
    assert launch(JobSpec([str(script)], 1, env=env), output).code == 3
    assert output.text("stdout") == "[0] hello\n"
    assert output.text() == "[0] hello\nparadev: rank 0 exited with code 3\n"


def test_a_folder_that_cannot_be_made_is_a_launch_error(tmp_path, env, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(LaunchError, match=r"cannot make the job's temporary folder: .*No such"):
        launch(JobSpec(["-m", "this"], 1, env=env), Transcript())


def test_a_background_job_that_cannot_start_says_why(env):
    job = BackgroundJob(["missing.py"], 1, env)
    deadline = time.monotonic() + HANG_SECONDS
    while not job.has_ended and time.monotonic() < deadline:
        time.sleep(0.01)
    job.end()
    assert list(job.last_errors) == ["paradev: the script 'missing.py' does not exist\n"]


def test_the_supervisor_loads_neither_numpy_nor_the_runtime(tmp_path):
    (tmp_path / "failing.py").write_text("raise ValueError")
    source = """
        import sys
        import paradev.launcher.background
        from paradev.cli.main import main
        print(main(["run", "-n", "1", "failing.py"]), *sys.modules)
    """
    result = run_script(tmp_path, source, 1, "python")
    code, *modules = result.stdout.split()
    assert code == "1", result
    assert not {"numpy", "mpi4py"} & set(modules)
    packages = {name.split(".")[1] for name in modules if name.startswith("paradev.")}
    assert packages <= {"cli", "launcher", "diagnostics", "process", "status", "transport"}
    assert "paradev.transport.hub" not in modules
