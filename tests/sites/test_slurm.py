"""The manual's batch scripts, and allocations of other shapes, on a real Slurm."""

import ast
import re
import shutil
import time
from pathlib import Path

import pytest
from jobs import HANG_SECONDS
from sites.cluster import NODES, Slurm

MANUAL = (Path(__file__).parents[2] / "docs" / "slurm.md").read_text()
SUPERVISED, PLAIN_SRUN = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)

FACTS = """
import os, socket, paradev
names = ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_ARRAY_TASK_ID"]
with paradev.ParallelDevice() as device:
    print("facts", (device.rank, device.size, socket.gethostname(), *map(os.environ.get, names)))
"""


@pytest.fixture
def slurm(request):
    """Each test has its own, since some break it."""
    mpi, _, spare = getattr(request, "param", "openmpi5").partition("+")
    with Slurm(mpi, vendor=None, nodes=[*NODES, *spare.split()]) as slurm:
        shutil.copy(Path(__file__).with_name("counting.py"), slurm.folder / "train.py")
        (slurm.folder / "facts.py").write_text(FACTS)
        yield slurm


class Batch:
    def __init__(self, slurm, script, *options, env=None):
        self._slurm = slurm
        (slurm.folder / "job.sh").write_text(script)
        self.number = slurm.submit(*options, "job.sh", env=env)

    @property
    def output(self):
        files = self._slurm.folder.glob(f"slurm-{self.number}[._]*")
        return "".join(file.read_text() for file in files)

    def wait_for(self, text, count):
        deadline = time.monotonic() + HANG_SECONDS
        while self.output.count(text) < count:
            is_queued = self._slurm.ask("squeue", "--noheader", "--jobs", self.number)
            assert is_queued, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.5)

    def finish(self):
        """Its state and exit code."""
        self._slurm.wait_until("", "squeue", "--jobs", self.number)
        record = self._slurm.ask("scontrol", "show", "job", self.number)
        return re.search(r"JobState=(\w+).*? ExitCode=(\d+)", record, re.DOTALL).groups()

    def beginnings(self):
        """(step, host, size) for each rank of each attempt."""
        found = re.findall(r"began at (\d+) on (\w+) of (\d+)", self.output)
        return sorted((int(step), host, int(size)) for step, host, size in found)

    def last_step(self, ranks):
        """The ranks must agree on it, have the right total, and have saved."""
        endings = re.findall(r"ended at (\d+) with (\d+)", self.output)[-ranks:]
        assert len(endings) == ranks, self.output
        step = int(endings[0][0])
        assert set(endings) == {(str(step), str(sum(range(5)) * sum(range(step))))}, self.output
        saved = [int(file.name.split("-")[1]) for file in (self._slurm.folder / "saved").iterdir()]
        assert max(saved) == step, self.output
        return step


def on_both_nodes(step, first="host0", second="host1"):
    return [(step, host, 4) for host in (first, first, second, second)]


def facts(output):
    return sorted(map(ast.literal_eval, re.findall(r"facts (\(.*\))", output)))


def test_the_batch_script_saves_however_slurm_stops_it(slurm):
    step = 0
    for stop, state in [
        (["scancel"], "CANCELLED"),
        (["scancel", "--signal=TERM"], "FAILED"),  # The steps alone, and not the script.
        (["scontrol", "update", "TimeLimit=2", "job"], "FAILED"),  # At the limit it is TIMEOUT.
    ]:
        job = Batch(slurm, SUPERVISED)
        job.wait_for("under way", 4)
        slurm.ask(*stop, job.number)
        assert job.finish() == (state, "143"), job.output
        assert job.beginnings() == on_both_nodes(step), job.output
        assert "restart" not in job.output
        step = job.last_step(4)
        slurm.assert_tidy()


def test_the_batch_script_restarts_after_a_node_fails(slurm):
    job = Batch(slurm, SUPERVISED, env={"SAVE_EVERY": 2})
    job.wait_for("under way", 4)
    slurm.power_off("host1")
    job.wait_for("under way", 6)
    (slurm.folder / "finish").touch()
    assert job.finish() == ("COMPLETED", "0"), job.output
    assert "paradev: lost the host host1" in job.output
    *first, (step, *place), again = job.beginnings()
    assert (first, place, again) == (on_both_nodes(0), ["host0", 2], (step, "host0", 2))
    assert job.last_step(2) > step > 0
    slurm.assert_tidy(["host0"])


@pytest.mark.parametrize("slurm", ["openmpi5+host2"], indirect=True)
def test_the_batch_script_is_queued_again_when_its_own_node_fails(slurm):
    job = Batch(slurm, SUPERVISED, env={"SAVE_EVERY": 2})
    job.wait_for("under way", 4)
    slurm.power_off("host0")
    job.wait_for("under way", 8)
    (slurm.folder / "finish").touch()
    assert job.finish() == ("COMPLETED", "0"), job.output
    step = job.beginnings()[-1][0]
    assert job.beginnings() == on_both_nodes(0) + on_both_nodes(step, "host1", "host2")
    assert job.last_step(4) > step > 0
    slurm.assert_tidy(["host1", "host2"])


@pytest.mark.parametrize("slurm", ["debian"], indirect=True)
def test_the_script_without_the_supervisor_saves_at_sigterm(slurm):
    job = Batch(slurm, PLAIN_SRUN)
    job.wait_for("under way", 4)
    slurm.ask("scancel", "--signal=TERM", job.number)
    job.finish()
    assert job.beginnings() == on_both_nodes(0), job.output
    # The first rank to exit may have srun kill the others before they print.
    assert job.last_step(1) > 0


@pytest.mark.parametrize("slurm", ["openmpi5", "debian", "mpich", "intel"], indirect=True)
def test_ranks_get_their_own_nodes_share_and_save_at_scancel(slurm):
    other = slurm.submit("--nodelist=host0", "--gres=gpu:1", "--wrap", "sleep infinity")
    script = "#!/bin/sh\nparadev run facts.py && exec paradev run train.py\n"
    shape = ["--nodes=2", "--ntasks=3", "--cpus-per-task=3", "--gpus=3", "--array=7"]
    job = Batch(slurm, script, *shape)
    job.wait_for("under way", 3)
    slurm.ask("scancel", job.number, other)
    assert job.finish() == ("CANCELLED", "143"), job.output
    found = facts(job.output)
    assert [(rank, size, *rest) for rank, size, _, _, *rest in found] == [
        (rank, 3, "3", "7") for rank in range(3)
    ]
    assert {fact[2:4] for fact in found} == {("host0", "1"), ("host1", "0,1")}
    assert job.last_step(3) > 0
    slurm.assert_tidy()


def test_commands_at_the_prompt_of_an_interactive_step(slurm):
    commands = [
        "python facts.py",
        "paradev run --spares 1 facts.py",
        "paradev run --hosts host1:1 facts.py",
    ]
    typed = "".join(f"{command} </dev/null >{i}.out 2>&1\n" for i, command in enumerate(commands))
    step = ["srun", "--nodes=2", "--ntasks=3", "--mpi=pmix", "--pty", "bash", "--norc"]
    with slurm.start_at_a_terminal(*step, typed=f"{typed}exit\n") as job:
        assert job.finish().code == 0
    outputs = [(slurm.folder / f"{i}.out").read_text() for i in range(len(commands))]
    assert [[fact[:3] for fact in facts(output)] for output in outputs] == [
        [(0, 1, "host0")],
        [(0, 2, "host0"), (1, 2, "host0")],
        [(0, 1, "host1")],
    ], outputs
    slurm.assert_tidy()
