"""The flags and environment with which each MPI runs a job on this host."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paradev.cli.discovery import OPEN_MPI, Product
from paradev.cli.spec import JobSpec
from paradev.transport.peers import BLAS_VARIABLES

# Inside a rank, these tie a process to the enclosing job.
_JOB_PREFIXES = ("OMPI_", "OPAL_", "PMI_", "PMIX_", "PRTE_", "HYDRA_", "MPI_LOCAL")
_USER_SETTINGS = "PARADEV_USER_MPI_VARIABLES"


@dataclass(frozen=True)
class LauncherPlan:
    command: list[str]
    """All but the program that each rank runs."""
    env: dict[str, str]


@dataclass(frozen=True)
class KeeperPlan:
    """Keepers read this from a file, so that no launcher parses the user's arguments."""

    command: list[str]
    env: dict[str, str | None]
    """Changes to what the launcher provides. None removes a variable."""
    rank_variable: str
    fault_tolerant: bool


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without what the launcher of an enclosing job put there."""
    if not any(name in env for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK")):
        return dict(env)
    kept = env.get(_USER_SETTINGS, "").split()
    return {k: v for k, v in env.items() if k in kept or not k.startswith(_JOB_PREFIXES)}


def plan_launcher(
    spec: JobSpec, launcher: Product, folder: str, memory_folder: str
) -> LauncherPlan:
    if launcher.vendor == OPEN_MPI:
        flags = ["--host", f"localhost:{spec.processes}", "--oversubscribe", "--bind-to", "none"]
        if is_fault_tolerant(launcher):
            flags += ["--with-ft", "ulfm"]
        defaults = _open_mpi_defaults(launcher, spec.env, memory_folder)
    else:
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        defaults = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
        if "tcp" in spec.env.get("UCX_TLS", ""):
            defaults["UCX_NET_DEVICES"] = "lo"
    return LauncherPlan(
        command=[launcher.path, *flags, "-n", str(spec.processes)],
        env={**defaults, **spec.env, "TMPDIR": folder},
    )


def plan_keepers(spec: JobSpec, launcher: Product, attempt: int, faults: str | None) -> KeeperPlan:
    bootstrap = Path(__file__).with_name("standalone") / "bootstrap.py"
    return KeeperPlan(
        command=[sys.executable, "-u", str(bootstrap), *spec.program],
        env={
            **_thread_shares(spec),
            "TMPDIR": spec.env.get("TMPDIR"),
            "MPI4PY_RC_FINALIZE": "0",
            "PARADEV_ATTEMPT": str(attempt),
            "PARADEV_RESTARTS": str(spec.restarts),
            "PARADEV_SPARES": str(spec.spares),
            "PARADEV_FAULTS": faults,
            "PARADEV_GRACE": str(spec.grace),
            _USER_SETTINGS: " ".join(name for name in spec.env if name.startswith(_JOB_PREFIXES)),
        },
        rank_variable="OMPI_COMM_WORLD_RANK" if launcher.vendor == OPEN_MPI else "PMI_RANK",
        fault_tolerant=is_fault_tolerant(launcher),
    )


def is_fault_tolerant(launcher: Product) -> bool:
    return launcher.vendor == OPEN_MPI and launcher.version >= (5,)


def _open_mpi_defaults(
    launcher: Product, env: Mapping[str, str], memory_folder: str
) -> dict[str, str]:
    shared_memory = "sm" if launcher.version >= (5,) else "vader"
    parameters = {
        "pml": "ob1",
        "btl": f"self,{shared_memory}",
        "mpi_yield_when_idle": "1",
        # A killed rank leaves its segments behind.
        f"btl_{shared_memory}_backing_directory": memory_folder,
        "osc_sm_backing_directory": memory_folder,
        "osc_rdma_backing_directory": memory_folder,
    }
    if "OMPI_MCA_btl_tcp_if_exclude" not in env:  # Open MPI refuses to have both.
        parameters["btl_tcp_if_include"] = "lo"
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        **{f"OMPI_MCA_{name}": value for name, value in parameters.items()},
    }


def _thread_shares(spec: JobSpec) -> dict[str, str]:
    # The variables override one another, so adding any could undo the user's choice.
    if any(spec.env.get(name) for name in BLAS_VARIABLES):
        return {}
    share = max(1, len(os.sched_getaffinity(0)) // spec.ranks)
    return dict.fromkeys(BLAS_VARIABLES, str(share))
