"""Real jobs resume from held memory as their hosts come and go."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import holding
from hosts.launching import assert_tidy, start, write
from jobs import needs_mpich

pytestmark = [pytest.mark.job, pytest.mark.hosts]

HEAT = Path(__file__).parents[2] / "mpirun_examples" / "heat.py"
BOTH_MPIS = ["openmpi", pytest.param("mpich", marks=needs_mpich)]
NO_MEMORY_FOR_A_HANDOVER = """
import sys
if "paradev.launcher.handover" in sys.orig_argv:
    from paradev.process import memory
    memory.available_bytes = lambda: 0
"""
LESS_PATIENCE_FOR_A_HOST = """
import sys
if "--elastic" in sys.orig_argv:
    from paradev.launcher import agents
    agents.START_SECONDS = 30
"""


def python_path_with(folder, source):
    """Gives a PYTHONPATH under which every Python first runs that source."""
    (folder / "sitecustomize.py").write_text(source)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def start_elastic(network, folder, listed, *words, **options):
    (folder / "hosts").write_text(listed)
    return start(network, folder, "--elastic", "--hostfile", "hosts", *words, **options)


def finish(job, folder):
    """Ends the loop, and checks the blocks."""
    (folder / "finish").touch()
    result = job.finish()
    assert (result.code, result.stdout.count("right True")) == (0, 4), result
    return result


def new_steps(result):
    return [int(number) for number in re.findall(r"\] step (\d+)", result.stdout)]


def holders(network, host):
    """The processes there that have a file of the vault open."""
    found = set()
    for process in network.processes(host):
        with contextlib.suppress(OSError):
            links = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
            found |= {process.pid for link in links if "paradev-vault" in link}
    return found


def test_every_host_is_replaced_at_no_restart_and_no_replay(network, tmp_path):
    with start_elastic(network, tmp_path, "host0\n", holding.__file__) as job:
        job.wait_for("under way on host0")
        assert holders(network, "host0")
        (tmp_path / "hosts").write_text("host1\nhost2\n")
        job.wait_for("left the host host0")
        assert_tidy(network, "host0")
        job.wait_for("under way on host1,host2")
        result = finish(job, tmp_path)
    assert new_steps(result) == list(range(len(new_steps(result)))), result
    assert re.search(r"resumed from a safe point at step \d+; no step is replayed", result.stderr)
    assert_tidy(network, *network.hosts)


@pytest.mark.slow
@pytest.mark.parametrize("mpi", BOTH_MPIS)
def test_a_host_is_lost_another_is_added_and_the_first_comes_back(network, tmp_path, mpi):
    options = ["--restarts", 1, "--host-timeout", 6, holding.__file__]
    env = {"PYTHONPATH": python_path_with(tmp_path, LESS_PATIENCE_FOR_A_HOST)}
    with start_elastic(network, tmp_path, "host0\nhost1\n", *options, mpi=mpi, env=env) as job:
        job.wait_for("under way on host0,host1")
        network.cut("host0")
        job.wait_for("under way on host1")
        (tmp_path / "hosts").write_text("host0\nhost1\nhost2\n")
        job.wait_for("under way on host1,host2")
        job.wait_for("host0 is still listed, but stays left out")
        network.heal()
        (tmp_path / "hosts").touch()
        job.wait_for("under way on host0,host1,host2")
        result = finish(job, tmp_path)
    assert result.stderr.count("resumed from a safe point") == 3, result
    assert result.stderr.count("; restart ") == 1, result
    assert_tidy(network, "host1", "host2")


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "left"), [("host1", "host2"), ("host0", "host1,host2")])
def test_a_host_is_lost_during_a_resize(network, tmp_path, victim, left):
    """The old host has handed its data over, and the new ranks have not yet read it."""
    source = f"""
        import os, runpy, time
        if os.environ["PARADEV_LAUNCH"] != "0":
            print("relaunched")
            while not os.path.exists("go"):
                time.sleep(0.01)
        runpy.run_path({holding.__file__!r}, run_name="__main__")
    """
    options = ["--restarts", 1, "--host-timeout", 6, write(tmp_path, source)]
    with start_elastic(network, tmp_path, "host0:2\n", *options) as job:
        job.wait_for("under way on host0")
        (tmp_path / "hosts").write_text("host1\nhost2\n")
        job.wait_for("relaunched", 2)
        network.kill(victim)
        job.wait_for(f"lost the host {victim}")
        (tmp_path / "go").touch()
        job.wait_for(f"under way on {left}")
        result = finish(job, tmp_path)
    assert new_steps(result) == list(range(len(new_steps(result)))), result
    assert "] replay" not in result.stdout, result


@pytest.mark.slow
def test_the_job_resumes_on_its_old_host_if_the_new_one_cannot_take_the_data(network, tmp_path):
    path = python_path_with(tmp_path, NO_MEMORY_FOR_A_HANDOVER)
    options = ["-x", f"PYTHONPATH={path}", holding.__file__]
    with start_elastic(network, tmp_path, "host0\n", *options) as job:
        job.wait_for("under way on host0")
        (tmp_path / "hosts").write_text("host1\n")
        job.wait_for("the job keeps its hosts: could not copy the memory held on host0")
        job.wait_for("under way on host0", 2)
        assert_tidy(network, "host1")
        result = finish(job, tmp_path)
    assert "host1 has too little memory" in result.stderr, result
    assert new_steps(result) == list(range(len(new_steps(result)))), result
    assert "] replay" not in result.stdout, result


@pytest.mark.slow
def test_a_script_without_steps_runs_on_whatever_the_file_says(network, tmp_path):
    source = """
        import os, time
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    network.kill("host2")
    with start_elastic(network, tmp_path, "host0\n", write(tmp_path, source)) as job:
        job.wait_for("waiting")
        (tmp_path / "hosts").write_text("host2\n")
        job.wait_for("the job keeps its hosts: cannot start on host2")
        (tmp_path / "hosts").write_text("host1\n")
        job.wait_for("the script is in no loop of steps yet")
        (tmp_path / "go").touch()
        result = job.finish()
    assert (result.code, result.stdout) == (0, "[0] waiting\n"), result
    assert "the script ended before the job could be resized" in result.stderr
    assert_tidy(network, "host0", "host1")


@pytest.mark.slow
@pytest.mark.parametrize("mpi", BOTH_MPIS)
def test_held_memory_outlasts_every_rank_but_not_the_supervisor(network, tmp_path, mpi):
    options = ["--hosts", "host0,host1", "--restarts", 1, holding.__file__]
    with start(network, tmp_path, *options, mpi=mpi) as job:
        job.wait_for("under way")
        everyone = [*network.processes("host0"), *network.processes("host1")]
        for rank in [p for p in everyone if holding.__file__ in p.cmdline()]:
            rank.kill()
        job.wait_for("resumed from a safe point")
        assert holders(network, "host0")
        assert holders(network, "host1")
        job.signal(signal.SIGKILL)
        job.finish()
    assert_tidy(network, *network.hosts)


@needs_mpich
@pytest.mark.slow  # Over TCP, Debian's MPICH often hangs at exit until our watchdog ends it.
def test_the_heat_example_restarts_from_memory_on_mpich(network, tmp_path):
    program = [HEAT, "--steps", "60", "--size", "16"]
    options = ["--hosts", "host0,host1", "--restarts", 2, "--fault", "kill:rank=1,step=40"]
    with start(network, tmp_path, *options, *program, mpi="mpich") as job:
        alone = subprocess.check_output([sys.executable, *program], text=True).splitlines()
        result = job.finish()
    assert (result.code, result.lines(0)[1:]) == (0, alone[1:]), result
    step, replays = re.search(r"safe point at step (\d+); (\w+) step", result.stderr).groups()
    assert int(step) + int(replays.replace("no", "0")) == 40, result
    assert_tidy(network, *network.hosts)
