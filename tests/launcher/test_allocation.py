"""How the variables of a Slurm allocation are read. tests/sites runs a real Slurm."""

import os
import socket
import subprocess
import sys

import pytest

from paradev.cli import run
from paradev.cli.main import main
from paradev.launcher import slurm
from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.spec import Host, JobSpec, LaunchError

LAUNCHER = Product(OPEN_MPI, (5, 0), "mpirun")


def allocation(nodes, tasks, **more):
    variables = {"JOB_ID": "9", "JOB_NODELIST": nodes, "TASKS_PER_NODE": tasks, **more}
    return {f"SLURM_{name}": value for name, value in variables.items()}


@pytest.fixture
def spec_of(monkeypatch, tmp_path):
    """What `paradev run` would launch, with these variables and options."""

    def spec_of(env, *options, has_srun=True):
        specs = []

        def launch(spec, *_):
            specs.append(spec)
            return 0

        if has_srun:
            (tmp_path / "srun").touch(0o755)
        for name, value in {**env, "PATH": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(run, "launch_in_foreground", launch)
        monkeypatch.setattr(sys, "stdin", None)
        main(["run", *options, "-m", "train"])
        return specs[0] if specs else None

    return spec_of


@pytest.mark.parametrize(
    ("nodes", "tasks", "expected"),
    [
        ("n1", "4", "n1:4"),
        ("n[08-10],gpu-3.x", "2(x3),1", "n08:2 n09:2 n10:2 gpu-3.x:1"),
        ("a[9-10,007],b[1-2]c[3,5]", "1,3(x5),2", "a9:1 a10:3 a007:3 b1c3:3 b1c5:3 b2c3:3 b2c5:2"),
    ],
)
def test_compressed_lists_are_expanded(nodes, tasks, expected):
    found = slurm.allocated_hosts(allocation(nodes, tasks))
    assert " ".join(f"{name}:{slots}" for name, slots in found) == expected


@pytest.mark.parametrize(
    ("nodes", "tasks", "problem"),
    [
        ("n[1-", "1", "is no list of nodes"),
        ("-oProxy", "1", "is no list of nodes"),
        ("n[0-999999999999]", "1", "names more than 100000 nodes"),
        ("n[1-2]", "2(x3)", "does not fit the 2 nodes"),
        ("n1", "0", "is no list of counts"),
    ],
)
def test_variables_that_slurm_cannot_have_set_are_named(nodes, tasks, problem):
    with pytest.raises(LaunchError, match=f"SLURM_.* {problem}"):
        slurm.allocated_hosts(allocation(nodes, tasks))


@pytest.mark.parametrize(
    ("options", "ranks", "places"),
    [
        ([], 3, [("a", 2), ("b", 1)]),
        (["--spares", "1"], 2, [("a", 2), ("b", 1)]),
        (["-n", "2"], 2, [("a", 2), ("b", 1)]),
        (["-n", "6", "--spares", "1"], 6, [("a", 4), ("b", 3)]),
        (["--hosts", "b:5"], 5, [("b", 5)]),
    ],
)
def test_options_still_decide_in_an_allocation(spec_of, options, ranks, places):
    spec = spec_of(allocation("a,b", "2,1"), *options)
    assert (spec.ranks, spec.hosts) == (ranks, places)


def test_a_task_of_srun_keeps_to_its_own_node(spec_of):
    assert spec_of(allocation("a,b", "2,1", STEP_NUM_TASKS="3"), "-n", "2").hosts == []


def test_without_srun_a_job_stays_here_and_says_so(spec_of, capsys):
    assert spec_of(allocation("a,b", "2,1"), "-n", "2", has_srun=False).hosts == []
    assert "srun is not on PATH" in capsys.readouterr().err
    assert spec_of(allocation("a,b", "2,1"), has_srun=False) is None
    assert "give -n" in capsys.readouterr().err


def test_an_interactive_step_gives_its_own_nodes():
    step = {"STEP_NODELIST": "n[2-3]", "STEP_TASKS_PER_NODE": "1(x2)", "STEP_NUM_TASKS": "2"}
    env = allocation("n[1-3]", "1(x2)", JOB_CPUS_PER_NODE="8(x2),4", **step)
    spec = slurm.within_allocation(JobSpec(["-m", "train"], 2, env=env), LAUNCHER)
    assert spec.cores == {"n2": 8, "n3": 4}


def test_this_node_goes_by_its_hostname_and_has_its_tasks_cores():
    env = allocation("a,b", "2,1", CPUS_PER_TASK="3", JOB_CPUS_PER_NODE="64(x2)")
    env["SLURMD_NODENAME"] = "a"
    spec = JobSpec(["-m", "train"], 3, env=env, hosts=[Host("a", 2), Host("b.example", 1)])
    spec = slurm.within_allocation(spec, LAUNCHER)
    assert spec.hosts == [(socket.gethostname(), 2), ("b", 1)]
    assert spec.cores == {None: 6, socket.gethostname(): 6, "b": 3}


@pytest.mark.parametrize(("host", "by_srun"), [("b", True), ("elsewhere", False)])
def test_only_the_allocations_nodes_are_reached_by_srun(host, by_srun):
    spec = JobSpec(["-m", "train"], 1, env=allocation("a,b", "2,1"), hosts=[Host(host, 1)])
    assert ("PRTE_MCA_plm_ssh_agent" in slurm.within_allocation(spec, LAUNCHER).env) == by_srun


@pytest.mark.parametrize(
    ("own_group", "more", "expected"),
    [
        (True, {}, "None False"),
        (False, {}, "('srun', 4) True"),
        (True, {"OMPI_COMM_WORLD_SIZE": "2"}, """("Open MPI's mpirun", 2) True"""),
    ],
)
def test_a_command_at_the_prompt_of_a_step_is_no_task(own_group, more, expected):
    env = allocation("a", "4", STEP_NUM_TASKS="4", PTY_PORT="1", TASK_PID=str(os.getpid()))
    code = (
        f"import runpy; module = runpy.run_path({slurm.launch.__file__!r}); "
        "print(module['launched_size'](), module['is_launched']())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        env={**env, "PMIX_RANK": "0", **more},
        process_group=0 if own_group else None,
        text=True,
    )
    assert output.strip() == expected


def test_an_interactive_shells_binding_is_widened_to_its_step(monkeypatch):
    chosen = []
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: chosen.append(cores))
    slurm.widen_to_step({"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0x03,0x30"})
    assert chosen == [{0, 1, 4, 5}]
