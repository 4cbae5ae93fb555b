"""Works out a Slurm allocation's hosts, their cores, and the way to reach them."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from paradev.launcher import helpers, hosts
from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.spec import Host, JobSpec, LaunchError
from paradev.process import launch

_SHELL = str(Path(helpers.__file__).with_name("slurm-shell"))
# A step inherits these requests, which are wrong for one task that stands for a whole node.
_DEVICE_REQUESTS = {
    *("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_TRES_PER_TASK"),
}
_QUERY_SECONDS = 120
_MOST_NODES = 100_000
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_NAMES = rf"\w(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])*"
_COUNTS = r"([1-9]\d{0,5})(?:\(x(\d{1,5})\))?"


class Node(NamedTuple):
    name: str
    tasks: int
    cores: int


def allocated_hosts(env: Mapping[str, str]) -> list[Host]:
    """Gives the allocation's hosts, but none to a task or a rank, which has its share."""
    return [] if launch.is_launched() else [Host(n.name, n.tasks) for n in _nodes(env)]


def within_allocation(spec: JobSpec, launcher: Product) -> JobSpec:
    """Keeps the launcher from using Slurm itself. `launcher/helpers/slurm_steps.py` says why."""
    if "SLURM_JOB_ID" not in spec.env:
        return spec
    nodes = {node.name: node for node in _nodes(spec.env)}
    cores: dict[str | None, int] = {}
    if not launch.is_launched():
        cores = {name: node.cores for name, node in nodes.items()}
        if socket.gethostname() in cores:
            cores[None] = cores[socket.gethostname()]
    # A hostfile from `srun hostname` may have full names where Slurm has short ones.
    short = {name.partition(".")[0]: name for name in nodes}
    names = {h.name: short.get(h.name.partition(".")[0], h.name) for h in spec.hosts}
    names |= {name: name for name in nodes} | _this_node(spec.env)
    places = [Host(names[name], slots) for name, slots in spec.hosts]
    others = [host.name for host in places if not hosts.are_all_here([host])]
    env = {**spec.env, **_ignoring_slurm(launcher)}
    if others and nodes.keys() >= set(others):
        env |= _through_steps(launcher, len(others), spec.env)
    return dataclasses.replace(spec, hosts=places, cores=cores, env=env)


def widen_to_step(env: Mapping[str, str]) -> None:
    """Frees the ranks from the one task's cores to which an interactive step's shell is bound."""
    if launch.is_interactive_step() and env.get("SLURM_CPU_BIND_TYPE") == "mask_cpu:":
        with contextlib.suppress(ValueError, OSError):  # Slurm cuts a long list short.
            masks = [int(mask, 16) for mask in env.get("SLURM_CPU_BIND_LIST", "").split(",")]
            os.sched_setaffinity(0, {i for m in masks for i in range(m.bit_length()) if m >> i & 1})


def _ignoring_slurm(launcher: Product) -> dict[str, str]:
    if launcher.vendor == OPEN_MPI:
        prefix = "PRTE_MCA_" if launcher.version >= (5,) else "OMPI_MCA_"
        return {f"{prefix}ras": "^slurm", f"{prefix}plm": "^slurm"}
    return {
        "HYDRA_RMK": "user",
        "HYDRA_BOOTSTRAP": "ssh",
        "HYDRA_LAUNCHER_EXTRA_ARGS": "",  # Slurm puts flags for srun in both of these.
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "",
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "off",
    }


def _through_steps(launcher: Product, count: int, env: Mapping[str, str]) -> dict[str, str]:
    facts = str(os.getpid()), env.get("TMPDIR", ""), json.dumps(_devices(env))
    call = helpers.command_for("slurm_steps", "call", *facts)
    variables = {"PARADEV_SLURM_SHELL": shlex.join(call)}
    if launcher.vendor == OPEN_MPI:
        prefix = "PRTE_MCA_plm_ssh_" if launcher.version >= (5,) else "OMPI_MCA_plm_rsh_"
        # Unlike ssh, a step lasts as long as its daemon, so it must not take another's turn.
        settings = {"agent": _SHELL, "no_tree_spawn": "1", "num_concurrent": str(count)}
        return variables | {prefix + name: value for name, value in settings.items()}
    return variables | {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": _SHELL,
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": _SHELL,
        "I_MPI_HYDRA_BRANCH_COUNT": "0",
    }


def _devices(env: Mapping[str, str]) -> dict[str, str]:
    """Asks what the job has on each node, in the words of `srun --gres`."""
    if not env.keys() & _DEVICE_REQUESTS:
        return {}
    job = env["SLURM_JOB_ID"]
    query = ["scontrol", "--details", "show", "job", job]
    try:
        answer = subprocess.check_output(query, env=env, errors="replace", timeout=_QUERY_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise LaunchError(f"cannot learn which GPUs the Slurm job {job} has: {error}") from None
    # The number of an array's last job also stands for the whole array.
    record = answer.partition(f"JobId={job} ")[2].partition("\nJobId=")[0]
    return {
        name: re.sub(r"\(.*?\)", "", devices) or "none"
        for nodes, devices in re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)", record, re.MULTILINE)
        for name in _names("Nodes", {"Nodes": nodes})
    }


def _nodes(env: Mapping[str, str]) -> list[Node]:
    if not env.keys() >= {"SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE"}:
        return []
    names = _names("SLURM_JOB_NODELIST", env)
    cpus = {}
    if "SLURM_JOB_CPUS_PER_NODE" in env:
        cpus = _per_node("SLURM_JOB_CPUS_PER_NODE", names, env)
    # srun puts its step's counts in place of the job's, but for the shell that salloc may start.
    if env.get("SLURM_STEP_TASKS_PER_NODE") == env["SLURM_TASKS_PER_NODE"]:
        names = _names("SLURM_STEP_NODELIST", env)
    tasks = _per_node("SLURM_TASKS_PER_NODE", names, env)
    if (each := env.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        cpus = {name: count * int(each) for name, count in tasks.items()}
    here = _this_node(env)
    return [Node(here.get(n, n), count, cpus.get(n, count)) for n, count in tasks.items()]


def _this_node(env: Mapping[str, str]) -> dict[str, str]:
    """Maps Slurm's name for this host to the one by which a launcher knows it."""
    return {env["SLURMD_NODENAME"]: socket.gethostname()} if "SLURMD_NODENAME" in env else {}


def _names(variable: str, env: Mapping[str, str]) -> list[str]:
    """`a[08-10],b` gives a08, a09, a10 and b. A container seldom has scontrol to ask."""
    text = env.get(variable, "")
    if not re.fullmatch(rf"{_NAMES}(?:,{_NAMES})*", text, re.ASCII):
        raise _misread(variable, env, "is no list of nodes")
    every = itertools.chain.from_iterable(map(_expand, re.findall(_NAMES, text)))
    if len(names := list(itertools.islice(every, _MOST_NODES + 1))) > _MOST_NODES:
        raise _misread(variable, env, f"names more than {_MOST_NODES} nodes")
    return names


def _expand(pattern: str) -> Iterator[str]:
    if not (found := re.fullmatch(r"(.*?)\[(.*?)\](.*)", pattern)):
        yield pattern
        return
    for first, _, last in (part.partition("-") for part in found[2].split(",")):
        for number in range(int(first), int(last or first) + 1):
            for rest in _expand(found[3]):
                yield f"{found[1]}{number:0{len(first)}}{rest}"


def _per_node(variable: str, names: list[str], env: Mapping[str, str]) -> dict[str, int]:
    """`2(x3),1` gives 2 to each of three nodes, and 1 to the fourth."""
    text = env[variable]
    runs = [(int(count), int(times or 1)) for count, times in re.findall(_COUNTS, text)]
    if not re.fullmatch(rf"{_COUNTS}(?:,{_COUNTS})*", text, re.ASCII):
        raise _misread(variable, env, "is no list of counts")
    if sum(times for _, times in runs) != len(names):
        raise _misread(variable, env, f"does not fit the {len(names)} nodes of the allocation")
    return dict(zip(names, (count for count, times in runs for _ in range(times)), strict=True))


def _misread(variable: str, env: Mapping[str, str], problem: str) -> LaunchError:
    return LaunchError(
        f"{variable}={env.get(variable, '')!r:.80} {problem}. Leave it as Slurm set it, or unset "
        "SLURM_JOB_ID to run without Slurm"
    )
