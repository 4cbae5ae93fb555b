"""Launches the programs in ranks/, on each MPI with the settings that suit it best.

A setting in the caller's environment overrides ours, so that others can be tried.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "benchmarks" / "ranks"
_SITES = Path(os.environ.get("SITES", f"/var/tmp/paradev-sites-{os.getuid()}"))
MPIS = {
    "Open MPI": Path(sys.prefix),
    "Open MPI sm": Path(sys.prefix),
    "MPICH": _SITES / "mpich",
    "Intel MPI": _SITES / "intel",
}
"""Where each is installed. `make sites` installs the last two.

"Open MPI sm" is Open MPI with its collectives for shared memory, which are off by default. They win
on some calls and lose on others, so both take part.
"""
RIVALS = dict(zip(["openmpi", "openmpi-sm", "mpich", "intel"], MPIS, strict=True))
"""Their names on a command line."""

Results = dict[str, dict[str, float]]
Settings = tuple[list[str], dict[str, str]]
"""The flags of a launcher, and variables."""


class JobFailed(SystemExit):
    def __init__(self, job: subprocess.CompletedProcess[str]) -> None:
        super().__init__(f"{' '.join(job.args)} failed:\n{job.stdout[-1000:]}{job.stderr[-6000:]}")
        self.results = _results(job.stdout)
        """What it reported before it failed."""


def installed(mpis: list[str]) -> list[str]:
    """Leaves out the MPIs that are missing, and says so."""
    missing = [mpi for mpi in mpis if not (MPIS[mpi] / "bin" / "mpiexec").exists()]
    for mpi in missing:
        print(f"\n{mpi} is left out, since it is not in {MPIS[mpi]}. `make sites` installs it.")
    return [mpi for mpi in mpis if mpi not in missing]


def _is_crowded(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def suited(mpis: list[str], ranks: int) -> list[str]:
    """Open MPI's collectives for shared memory spin, and so need a core for each rank."""
    return [mpi for mpi in mpis if mpi != "Open MPI sm" or not _is_crowded(ranks)]


def _open_mpi(is_crowded: bool, binds: bool, hosts: list[str]) -> Settings:
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "core" if binds else "none"]
    return flags + (["--host", ",".join(hosts)] if hosts else []), {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm,tcp" if hosts else "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": str(int(is_crowded)),
    }


def _open_mpi_sm(is_crowded: bool, binds: bool, hosts: list[str]) -> Settings:
    flags, settings = _open_mpi(is_crowded, binds, hosts)
    return flags, settings | {"OMPI_MCA_coll_sm_priority": "100"}


def _hydra(hosts: list[str]) -> list[str]:
    if not hosts:
        return ["-launcher", "fork", "-hosts", "127.0.0.1"]
    return ["-hosts", ",".join(dict.fromkeys(hosts)), "-ppn", str(hosts.count(hosts[0]))]


def _mpich(is_crowded: bool, binds: bool, hosts: list[str]) -> Settings:
    return _hydra(hosts) + (["-bind-to", "core"] if binds else []), {
        "MPI4PY_LIBMPI": str(MPIS["MPICH"] / "lib" / "libmpi.so"),
        "UCX_TLS": "self,sm",
        # Over UCX's TCP, MPICH 5.0.2 hangs in a receive from ANY_SOURCE.
        "MPIR_CVAR_CH4_NETMOD": "ofi" if hosts else "ucx",
        "FI_PROVIDER": "tcp",
        "MPIR_CVAR_CH4_CMA_ENABLE": "1",
        # With these it yields its core whenever a poll finds nothing.
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": str(int(is_crowded)),
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
    }


def _intel(is_crowded: bool, binds: bool, hosts: list[str]) -> Settings:
    prefix = MPIS["Intel MPI"]
    yielding = {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return _hydra(hosts), {
        "MPI4PY_LIBMPI": str(prefix / "lib" / "libmpi.so"),
        "I_MPI_ROOT": str(prefix),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "FI_PROVIDER_PATH": str(prefix / "lib"),
        "FI_PROVIDER": "tcp",
        "I_MPI_FABRICS": "shm:ofi" if hosts else "shm",
        "I_MPI_PIN": "on" if binds else "off",
        **(yielding if is_crowded else {}),
    }


_TUNABLE = "OMPI_MCA_", "MPIR_CVAR_", "I_MPI_", "UCX_"
_SETTINGS = dict(zip(MPIS, [_open_mpi, _open_mpi_sm, _mpich, _intel], strict=True))


def _run(command: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
        start_new_session=True,
    )


def _results(output: str) -> list[Any]:
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]


def launch(
    mpi: str, ranks: int, program: str, *arguments: object, binds: bool = True, network: Any = None
) -> list[Any]:
    """Gives what a program prints after "RESULT". With a `network`, its hosts share the ranks."""
    is_crowded = _is_crowded(ranks)
    hosts = sorted(network.hosts * (ranks // len(network.hosts))) if network else []
    # Each host would bind its first rank to the same core.
    flags, settings = _SETTINGS[mpi](is_crowded, binds and not is_crowded and not hosts, hosts)
    env = settings | {
        name: os.environ[name] for name in settings.keys() & os.environ if name.startswith(_TUNABLE)
    }
    env |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}:{PROGRAMS.parent}"}
    command = [*(network.on() if network else []), str(MPIS[mpi] / "bin" / "mpiexec"), *flags]
    command += ["-n", str(ranks), "env", *(f"{name}={value}" for name, value in env.items())]
    command += [sys.executable, str(PROGRAMS / program), *map(str, arguments)]
    # All three launchers then end a job that hangs, and what it has printed is kept.
    env["MPIEXEC_TIMEOUT"] = os.environ.get("MPIEXEC_TIMEOUT", "600")
    job = _run(command, env | (network.env if network else {}))
    if job.returncode:
        raise JobFailed(job)
    return _results(job.stdout)


def measure(mpi: str, ranks: int, program: str, *arguments: object, binds: bool = True) -> Results:
    return dict(launch(mpi, ranks, program, *arguments, binds=binds))


@contextlib.contextmanager
def several_hosts(count: int) -> Iterator[Any]:
    """Gives a network of namespaces, or else says why it cannot and gives None."""
    sys.path.append(str(ROOT / "tests" / "hosts"))
    from network import Network, why_unavailable

    if reason := why_unavailable():
        print(f"\nSeveral hosts are left out: {reason}.")
    with contextlib.nullcontext() if reason else Network(count) as network:
        yield network


@contextlib.contextmanager
def supervised(
    options: list[str], program: str, *arguments: object, network: Any = None
) -> Iterator[Iterator[str]]:
    """Runs a program under `paradev run`, and gives the lines of its output as they come."""
    command = [*(network.on() if network else []), sys.executable, "-m", "paradev", "run", *options]
    command += [str(PROGRAMS / program), *map(str, arguments)]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        ["timeout", "900", *command],
        env=env | (network.env if network else {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        yield job.stdout


def measure_supervised(
    options: list[str], program: str, *arguments: object, network: Any = None
) -> Results:
    """Measures under `paradev run`, which holds the memory of safe points."""
    with supervised(options, program, *arguments, network=network) as output:
        lines = list(output)
    if not (results := _results("".join(line.removeprefix("[0] ") for line in lines))):
        sys.exit(f"{program} gave no result:\n{''.join(lines)[-6000:]}")
    return dict(results)


def times_after(mark: str, lines: list[str]) -> list[float]:
    if not (times := [float(line.split()[-1]) for line in lines if mark in line.split()]):
        sys.exit(f"a job did not print {mark}:\n{''.join(lines)[-6000:]}")
    return times


def seconds_to_notice(options: list[str], program: str, *arguments: object) -> float:
    """Under `paradev run`, from the time printed after FAILED to the last after NOTICED."""
    with supervised(options, program, *arguments) as output:
        lines = list(output)
    return max(times_after("NOTICED", lines)) - times_after("FAILED", lines)[0]
