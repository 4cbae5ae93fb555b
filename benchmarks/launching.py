"""Launches the programs in ranks/, on each MPI with the settings that suit it best."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).with_name("ranks")
_DEBIAN_MPICH = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "libmpich.so.12")
MPIS = ["Open MPI", "MPICH"] if _DEBIAN_MPICH.exists() else ["Open MPI"]

Results = dict[str, dict[str, float]]


def _output(command: list[str], env: dict[str, str], *, check: bool) -> str:
    job = subprocess.run(
        command,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=900,
        start_new_session=True,
    )
    if check and job.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return job.stdout


def measure(mpi: str, ranks: int, program: str, *arguments: object, binds: bool = True) -> Results:
    is_crowded = ranks > len(os.sched_getaffinity(0))
    binds = binds and not is_crowded
    with tempfile.TemporaryDirectory() as folder:
        env = {"OMP_NUM_THREADS": "1"}
        if mpi == "MPICH":
            # mpi4py's wheel asks for the library by its upstream name, which Debian changes.
            link = Path(folder, "libmpi.so.12")
            link.symlink_to(_DEBIAN_MPICH)
            env |= {"MPI4PY_LIBMPI": str(link), "LD_LIBRARY_PATH": folder, "UCX_TLS": "self,sm"}
            command = ["mpiexec.mpich", "-launcher", "fork", "-hosts", "127.0.0.1"]
            command += ["-bind-to", "core"] if binds else []
        else:
            env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
            command = [str(Path(sys.executable).with_name("mpirun")), "--oversubscribe"]
            command += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
            command += ["--mca", "mpi_yield_when_idle", str(int(is_crowded))]
            command += ["--bind-to", "core" if binds else "none"]
        command += ["-n", str(ranks), sys.executable, str(PROGRAMS / program), *map(str, arguments)]
        lines = _output(command, env, check=True).splitlines()
    return dict(json.loads(line[7:]) for line in lines if line.startswith("RESULT "))


def seconds_to_notice(options: list[str], program: str, *arguments: object) -> float:
    """Under `paradev run`, from the time printed after FAILED to the last after NOTICED."""
    command = [sys.executable, "-m", "paradev", "run", *options, str(PROGRAMS / program)]
    words = [
        line.split()
        for line in _output([*command, *map(str, arguments)], {}, check=False).splitlines()
    ]
    failed, noticed = ([float(w[-1]) for w in words if mark in w] for mark in ("FAILED", "NOTICED"))
    return max(noticed) - failed[0]
