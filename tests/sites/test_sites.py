"""What a new user tries first works at every site."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
MIRRORING, RECOVERY = sorted(BLOCKS, key=lambda block: "device.steps" in block)
CLEAN_RUN, RUN_WITH_KILLS = re.findall(r"^    paradev run -n (.*)", README, re.MULTILINE)

# The README's loop with a checkpoint, which waits for SIGTERM if it comes to step 60.
SAVING = """
import signal, time

def wait_for_sigterm():
    seen = []
    handler = signal.signal(signal.SIGTERM, lambda *args: seen.append(handler(*args)))
    print("waiting for SIGTERM")
    while not seen:
        time.sleep(0.01)

def watched(steps):
    for count, step in enumerate(steps):
        if count == 0:
            print("first step", step.number)
        if step.number == 60:
            wait_for_sigterm()
        yield step
""" + re.sub(
    r"device\.steps\(.*\)",
    r"watched(\g<0>)",
    RECOVERY.replace("np.zeros(3)})", "np.zeros(3)}, checkpoint='saved', save_every=25)"),
)


@pytest.fixture(autouse=True)
def _leaves_nothing_on_other_hosts(site):
    yield
    site.assert_tidy()


@pytest.fixture(scope="session")
def weights(site):
    """The last line of the README's loop, in one process without a launcher."""
    [line] = succeed(site.start("python", write(site, "recovery.py", RECOVERY))).stdout.splitlines()
    assert line.startswith("[ 1.  -2.   0.5] ")
    return line


def write(site, name, source):
    (site.folder / name).write_text(source)
    return name


def succeed(job):
    with job:
        result = job.finish()
        assert result.code == 0, result
    return result


def test_the_wheel_is_what_runs(site):
    code = "import os, paradev; print(paradev.__file__, os.geteuid())"
    path, user = succeed(site.start("python", "-c", code)).stdout.split()
    assert "/python/lib/python3." in path
    assert user != "0" or not site.drops_root


@pytest.mark.parametrize("launcher", ["paradev", "mpirun"])
def test_the_readmes_first_example(site, launcher):
    check = f"    np.save(f'{launcher}{{device.rank}}.npy', np.concatenate(device.unpack(y)))\n"
    script = write(site, "mirroring.py", MIRRORING + check)
    if launcher == "paradev":
        result = succeed(site.start_ranks(2, script))
        assert result.stderr == ""
    else:
        result = succeed(site.start_with_mpirun(2, "python", script))
    assert result.stdout.count("0.15") == 2, result
    for rank in range(2):
        found = np.load(site.folder / f"{launcher}{rank}.npy")
        np.testing.assert_allclose(found, np.tanh(np.arange(8.0).reshape(4, 2)), rtol=1e-15)


def test_the_readmes_commands_print_the_same_hash(site):
    shutil.copytree(ROOT / "mpirun_examples", site.folder / "mpirun_examples")
    clean, killed = (shlex.split(command) for command in (CLEAN_RUN, RUN_WITH_KILLS))
    if site.survives_kills:
        clean = succeed(site.start_ranks(*clean))
    else:
        killed = [2, "--restarts", 1, "--fault", "kill:rank=1,step=290", killed[-1]]
        killed += ["--checkpoint", "digits"]
        clean = succeed(site.start("python", clean[-1]))
    [expected] = re.findall(r"weights: \w+", clean.stdout)
    result = succeed(site.start_ranks(*killed))
    assert re.findall(r"weights: \w+", result.stdout) == [expected], result
    assert result.stdout.count("step 0: loss") == 1, result
    assert result.stderr.count("injecting kill") == killed.count("--fault") > 0, result
    assert result.stderr.count("; restart ") == killed.count("--restarts"), result


def test_doctor_finds_only_what_is_so(site):
    with site.start("paradev", "doctor") as job:
        result = job.finish()
    assert re.search(rf"^ok +MPI library +{re.escape(site.vendor)}", result.stdout, re.M), result
    assert re.search(r"^ok +two ranks .* shared memory", result.stdout, re.M), result
    # A container's small /dev/shm is the machine's own problem.
    problems = set(re.findall(r"^PROBLEM +(\w+)", result.stdout, re.M)) - {"shared"}
    assert problems == (set() if site.survives_kills else {"killed"}), result


def test_spawn_drives_ranks_from_plain_python(site):
    source = """
import numpy as np, paradev
with paradev.spawn(2) as device:
    x = device.shard(np.arange(6.0))
    print(device.size, device.all_reduce((x * x).sum()).item())
"""
    result = succeed(site.start("python", write(site, "spawning.py", source)))
    assert result.stdout == "2 55.0\n", result


def test_the_guard_finds_a_mismatch_and_a_deadlock_in_an_mpi4py_script(site):
    source = """import numpy as np
from mpi4py import MPI
comm, total = MPI.COMM_WORLD, np.zeros(3)
comm.Allreduce(np.arange(3.0) + comm.rank, total)
print(total, comm.sendrecv(comm.rank, 1 - comm.rank))
try:
    comm.Bcast(total[comm.rank :])
except Exception as error:
    print(type(error).__name__)
comm.Recv(total, 1 - comm.rank)
"""
    with site.start_ranks(2, "--guard", write(site, "old.py", source)) as job:
        result = job.finish()
    assert result.code == 1, result
    for rank in range(2):
        assert result.lines(rank) == [f"[1. 3. 5.] {1 - rank}", "InvalidArgumentError"], result
        assert re.search(
            rf"rank {rank} +Recv.* waits for rank {1 - rank} +old.py:10", result.stderr
        )


def test_sigterm_saves_and_the_next_run_resumes(site, weights):
    script = write(site, "saving.py", SAVING)
    with site.start_ranks(2, script) as job:
        job.wait_for("waiting for SIGTERM", 2)
        site.terminate(job)
        result = job.finish()
    assert result.code == 143, result
    resumed = succeed(site.start_ranks(2, script))
    assert resumed.lines(0) == resumed.lines(1) == ["first step 61", weights], resumed


def test_a_restart_resumes_from_memory_after_every_rank_has_died(site):
    shutil.copy(ROOT / "mpirun_examples" / "heat.py", site.folder)
    program = ["heat.py", "--steps", 60, "--size", 16]
    alone = succeed(site.start("python", *program)).stdout.splitlines()
    kills = ["--fault", "kill:rank=0,step=40", "--fault", "kill:rank=1,step=40"]
    result = succeed(site.start_ranks(2, "--restarts", 2, *kills, *program))
    assert result.lines(0)[1:] == alone[1:], result
    assert "paradev: resumed from a safe point at step " in result.stderr, result
