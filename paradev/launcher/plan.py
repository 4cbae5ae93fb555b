"""Works out the flags and the environment with which each MPI runs a job."""

import dataclasses
import itertools
import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from ipaddress import IPv4Interface
from pathlib import Path
from typing import NamedTuple

from paradev.launcher import helpers, launcher_flags
from paradev.launcher.discovery import (
    INTEL_MPI,
    OPEN_MPI,
    OPEN_MPI_AS_ROOT,
    OPEN_MPI_LENIENCY,
    Product,
)
from paradev.launcher.helpers.local_ranks import RankPlan
from paradev.launcher.helpers.rank_socket import STARTED_FILE
from paradev.launcher.hosts import place
from paradev.launcher.launcher_flags import Flag
from paradev.launcher.spec import JobSpec, LaunchError, Turn
from paradev.transport.peers import BLAS_VARIABLES

# Launchers use these both for the user's settings and to tie a process to its job.
_JOB_PREFIXES = ("OMPI_", "OPAL_", "PMI_", "PMIX_", "PRTE_", "HYDRA_", "MPI_LOCAL")
# These are never settings. Whichever launcher, scheduler or pod set one, it is untrue of our ranks.
_PLACE_IN_A_JOB = re.compile(
    r"""OMPI_(COMM_WORLD|WORLD|UNIVERSE)_\w+ | MV2_COMM_WORLD_\w+ | MPI_LOCAL(RANKID|NRANKS)
    | PMI_(RANK|SIZE|FD|PORT|ID|JOBID|KVSNAME|HOSTNAME|SPAWNED|SUBVERSION|VERSION|LOCAL_\w+)
    | PMIX_(RANK|ID|NAMESPACE|HOSTNAME|VERSION|SECURITY_MODE|\w+_(MODULE|TMPDIR|TYPE|BASE_PATH))
    | PMIX_SERVER_URI\w* | PALS_(LOCAL_)?RANKID | ALPS_APP_PE | HYDI_\w+ | HYDRA_BSTRAP_\w+
    | I_MPI_(INFO_\w+|PIN_INFO|PIN_MAPPING|PIN_UNIT|HYDRA_UUID|PMI|PMI_LIBRARY)""",
    re.VERBOSE,
)
# What torchrun and training pods set. A name as plain as RANK may otherwise be the user's own.
_TORCH_PLACE = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)
_USER_SETTINGS = "PARADEV_USER_MPI_VARIABLES"
# These are true only of the host on which they were set.
_HOST_PREFIXES = ("SSH_", "SLURM_", "SLURMD_")
_HOST_VARIABLES = ("HOST", "HOSTNAME", "DISPLAY", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
# Python may need these to start at all.
_START_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")
_WRAPPER = [sys.executable, "-S", "-P", str(Path(helpers.__file__).with_name("daemon_wrapper.py"))]
_SSH_SETTINGS = ("plm_ssh_agent", "plm_rsh_agent", "orte_rsh_agent")
_LIBFABRIC_CHOICES = ("FI_TCP_IFACE", "FI_SOCKETS_IFACE")

Addresses = Mapping[str, Sequence[Sequence[str]]]
"""`Site.addresses`, by host."""


class Site(NamedTuple):
    """Describes a host on which rank parents run."""

    host: str | None
    """As the user named it. None for a job on this host alone."""
    hostname: str
    cores: int
    folder: str
    memory_folder: str
    addresses: Sequence[Sequence[str]] = ()
    """Its interfaces, as pairs of a name and an address with its mask."""


class LauncherPlan(NamedTuple):
    """Says how to start MPI's launcher."""

    command: list[str]
    """All but the program that each rank runs."""
    env: dict[str, str]


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """Gives `env` without what the launcher of an enclosing job put there."""
    stale = set(filter(_PLACE_IN_A_JOB.fullmatch, env))
    if env.keys() >= {"RANK", "WORLD_SIZE"}:
        stale.update(filter(_TORCH_PLACE.fullmatch, env))
    # Open MPI's launcher and ours add settings, which we cannot tell from the user's by name.
    if "OMPI_COMM_WORLD_RANK" in env or _USER_SETTINGS in env:
        added = {name for name in env if name.startswith(_JOB_PREFIXES)}
        stale |= added - {"OPAL_PREFIX", *env.get(_USER_SETTINGS, "").split()}
    return {name: value for name, value in env.items() if name not in {*stale, _USER_SETTINGS}}


def plan_launcher(spec: JobSpec, launcher: Product, folder: str) -> LauncherPlan:
    """Plans the launcher that starts the rank parents. `folder` is its temporary folder."""
    counts = place(spec.processes, spec.hosts)
    flags = list(spec.launcher_flags)
    defaults_for = _open_mpi_defaults if launcher.vendor == OPEN_MPI else _mpich_defaults
    defaults = defaults_for(spec, launcher, is_spread=len(counts) > 1)
    if not launcher.is_known:
        defaults = OPEN_MPI_LENIENCY | defaults if launcher.vendor == OPEN_MPI else defaults
        if not counts:  # The standard promises no flag but -n.
            return _plan(spec, launcher, flags, spec.processes, defaults, folder)
    if launcher.vendor == OPEN_MPI:
        if not launcher_flags.has(flags, "nooversubscribe"):
            flags.append(("--oversubscribe",))
        if is_fault_tolerant(launcher) and not launcher_flags.has(flags, "with-ft"):
            flags.append(("--with-ft", "ulfm"))
        counts = counts or {"localhost": spec.processes}
    elif not counts:
        flags.append(("-launcher", "fork"))
        counts = {"127.0.0.1": spec.processes}
    elif not launcher_flags.has(flags, "genvlist", "genvnone", "genvall"):
        # It would copy every variable, even those that describe this host.
        names = (n for n in {**defaults, **spec.env} if not _describes_this_host(spec, n))
        flags.append(("-genvlist", ",".join(filter(str.isidentifier, names))))
    return _plan_on_hosts(spec, launcher, counts, flags, defaults, folder)


def plan_agent(spec: JobSpec, launcher: Product, host: str, folder: str) -> LauncherPlan:
    """Plans the launcher that starts one host's agent."""
    flags = launcher_flags.for_reaching_hosts(spec.launcher_flags)
    if launcher.vendor != OPEN_MPI:  # It would copy every variable, this host's TMPDIR too.
        flags.append(("-genvlist", ",".join(_START_VARIABLES)))
    return _plan_on_hosts(spec, launcher, {host: 1}, flags, {}, folder)


def plan_ranks(
    spec: JobSpec, launcher: Product, turn: Turn, faults: str | None, site: Site
) -> RankPlan:
    """Plans the ranks of one host. `faults` is the value of PARADEV_FAULTS."""
    bootstrap = Path(helpers.__file__).with_name("bootstrap.py")
    return RankPlan(
        command=[sys.executable, "-u", str(bootstrap), *["--guard"] * spec.guard, *spec.program],
        env={
            **(_portable(spec) if site.host else {}),
            **_thread_shares(spec, site),
            **_segment_folders(spec, launcher, site),
            "TMPDIR": spec.env.get("TMPDIR"),
            "MPI4PY_RC_FINALIZE": "0",
            "PARADEV_ATTEMPT": str(turn.restarts),
            "PARADEV_LAUNCH": str(turn.launch),
            "PARADEV_ELASTIC": "1" if spec.elastic else None,
            "PARADEV_RESTARTS": str(spec.restarts),
            "PARADEV_SPARES": str(spec.spares),
            "PARADEV_FAULTS": faults,
            "PARADEV_GRACE": str(spec.grace),
            _USER_SETTINGS: " ".join(name for name in spec.env if name.startswith(_JOB_PREFIXES)),
        },
        cwd=os.getcwd() if site.host else None,
        rank_variable=launcher.rank_variable
        or ("OMPI_COMM_WORLD_RANK" if launcher.vendor == OPEN_MPI else "PMI_RANK"),
        fault_tolerant=is_fault_tolerant(launcher),
        folders=[site.folder, site.memory_folder],
    )


def needed_paths(spec: JobSpec) -> list[str]:
    """Lists what must exist on each host."""
    return [os.getcwd(), *(os.path.join(os.getcwd(), p) for p in spec.program[:1] if p != "-m")]


def is_fault_tolerant(launcher: Product) -> bool:
    return launcher.is_known and launcher.vendor == OPEN_MPI and launcher.version >= (5,)


def _plan_on_hosts(
    spec: JobSpec,
    launcher: Product,
    counts: Mapping[str, int],
    flags: list[Flag],
    defaults: dict[str, str],
    folder: str,
) -> LauncherPlan:
    hosts = [f"{host}:{count}" for host, count in counts.items()]
    if launcher.vendor == OPEN_MPI:
        flags = [("--host", ",".join(hosts)), *flags]
        if not launcher_flags.has(flags, "bind-to", "rankfile", "cpu-list", "cpu-set"):
            flags.append(("--bind-to", "none"))
        flags += [("-x", name) for name in _START_VARIABLES if spec.hosts and name in spec.env]
        defaults = OPEN_MPI_AS_ROOT | defaults
    else:  # Intel's -hosts would take a count for part of the name.
        Path(folder, "machines").write_text("".join(f"{host}\n" for host in hosts))
        flags = [("-machinefile", os.path.join(folder, "machines")), *flags]
    return _plan(spec, launcher, flags, sum(counts.values()), defaults, folder)


def _plan(
    spec: JobSpec,
    launcher: Product,
    flags: list[Flag],
    processes: int,
    defaults: dict[str, str],
    folder: str,
) -> LauncherPlan:
    command = [launcher.path, *itertools.chain(*flags), "-n", str(processes)]
    plan = LauncherPlan(command, {**defaults, **spec.env, "TMPDIR": folder})
    # MPICH's launcher needs no wrapper: its ssh inherits the mask, and its daemons ignore signals.
    if spec.hosts and launcher.vendor == OPEN_MPI:
        _wrap_daemons(plan, launcher, folder)
    return plan


def _mpich_defaults(spec: JobSpec, launcher: Product, is_spread: bool) -> dict[str, str]:
    defaults = {}
    if not is_spread:
        defaults = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
        if "tcp" in spec.env.get("UCX_TLS", ""):
            defaults["UCX_NET_DEVICES"] = "lo"
    if launcher.vendor == INTEL_MPI:
        if not is_spread:
            defaults["I_MPI_FABRICS"] = "shm"
        chooses_cores = launcher_flags.has(spec.launcher_flags, "bind-to", "binding", "cpu-bind")
        if not chooses_cores and not any(name.startswith("I_MPI_PIN") for name in spec.env):
            defaults["I_MPI_PIN"] = "off"
    return defaults


def _open_mpi_defaults(spec: JobSpec, launcher: Product, is_spread: bool) -> dict[str, str]:
    parameters = {
        "pml": "ob1",
        "btl": f"self,{_shared_memory_layer(launcher)}{',tcp' if is_spread else ''}",
        "mpi_yield_when_idle": "1",
    }
    # Open MPI refuses to have both.
    if not is_spread and not _is_chosen(spec, "btl_tcp_if_exclude"):
        parameters["btl_tcp_if_include"] = "lo"
    return _unless_chosen(spec, parameters.items())


def _segment_folders(spec: JobSpec, launcher: Product, site: Site) -> dict[str, str]:
    """Puts MPI's shared memory in the job's folder, since a killed rank leaves it behind."""
    if launcher.vendor == INTEL_MPI:
        name = "I_MPI_SHM_FILE_PREFIX_4K"
        return {name: spec.env.get(name, site.memory_folder)}
    if launcher.vendor != OPEN_MPI:
        return {}
    users = f"btl_{_shared_memory_layer(launcher)}", "osc_sm", "osc_rdma"
    return _unless_chosen(spec, ((f"{u}_backing_directory", site.memory_folder) for u in users))


def _shared_memory_layer(launcher: Product) -> str:
    return "sm" if launcher.version >= (5,) else "vader"


def _unless_chosen(spec: JobSpec, parameters: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {f"OMPI_MCA_{name}": value for name, value in parameters if not _is_chosen(spec, name)}


def _is_chosen(spec: JobSpec, parameter: str) -> bool:
    by_flag = launcher_flags.settings(spec.launcher_flags)
    return f"OMPI_MCA_{parameter}" in spec.env or parameter in by_flag


def _portable(spec: JobSpec) -> dict[str, str]:
    """Gives what ranks on another host get of our environment, less the launcher's settings."""
    return {
        name: value
        for name, value in spec.env.items()
        if not name.startswith(_JOB_PREFIXES) and not _describes_this_host(spec, name)
    }


def _describes_this_host(spec: JobSpec, name: str) -> bool:
    return name.startswith(_HOST_PREFIXES) or name in (*_HOST_VARIABLES, *spec.host_variables)


def _thread_shares(spec: JobSpec, site: Site) -> dict[str, str]:
    # The variables override one another, so adding any could undo the user's choice.
    if any(spec.env.get(name) for name in BLAS_VARIABLES):
        return {}
    ranks = min(
        spec.ranks, place(spec.processes, spec.hosts)[site.host] if site.host else spec.ranks
    )
    cores = spec.cores.get(site.host, site.cores)
    return dict.fromkeys(BLAS_VARIABLES, str(max(1, cores // ranks)))


def _wrap_daemons(plan: LauncherPlan, launcher: Product, folder: str) -> None:
    """Has Open MPI start ssh, and its daemons on other hosts, by `helpers/daemon_wrapper.py`."""
    command, env = plan
    variables = [f"{name}={env[name]}" for name in _START_VARIABLES if name in env]
    daemon = shlex.join(["env", *variables, *_WRAPPER, "daemon"])
    if launcher.version >= (5,):
        env.setdefault("PRTE_MCA_prte_launch_agent", f"{daemon} prted")
    else:
        env.setdefault("OMPI_MCA_orte_launch_agent", f"{daemon} orted")

    wrapper = [*_WRAPPER, "ssh", os.path.join(folder, STARTED_FILE)]
    for name in env:
        if name.partition("_MCA_")[2] in _SSH_SETTINGS:
            env[name] = _behind(wrapper, env[name])
    for index, word in enumerate(command[:-1], 1):
        if word in _SSH_SETTINGS:
            command[index] = _behind(wrapper, command[index])
    # Setting it would override the site's files, so the default is replaced on the PATH.
    if ssh := shutil.which("ssh", path=env.get("PATH", "")):
        stand_in = Path(folder, "bin", "ssh")
        stand_in.parent.mkdir()
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([*wrapper, ssh])} "$@"\n')
        stand_in.chmod(0o700)
        env["PATH"] = f"{stand_in.parent}{os.pathsep}{env['PATH']}"


def _behind(wrapper: list[str], ssh: str) -> str:
    """Wraps ssh, unless the launcher would break that up: it splits at colons, then at spaces."""
    words = " ".join(wrapper)
    return ssh if ":" in words + ssh or words.split() != wrapper else f"{words} {ssh}"


def avoid_shared_addresses(
    spec: JobSpec, launcher: Product, addresses: Addresses, notice: Callable[[str], None]
) -> JobSpec:
    """Keeps MPI off interfaces whose address is the same on several hosts, such as docker0.

    A rank that dials such an address reaches its own host, and then waits for its peer for ever.
    """
    owners: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for host, interfaces in addresses.items():
        for name, address in interfaces:
            owners[str(IPv4Interface(address).ip)][host] = name
    shared = {address: names for address, names in owners.items() if len(names) > 1}
    if not shared or _has_chosen_interfaces(spec, launcher):
        return spec
    names = sorted({name for by_host in shared.values() for name in by_host.values()})
    address, (one, other, *_) = next(iter(shared.items()))
    clash = f"{one} and {other} both have the address {address}"
    for host, interfaces in addresses.items():
        if all(name in names for name, _ in interfaces):
            how = "--mca btl_tcp_if_include " if launcher.vendor == OPEN_MPI else "-x FI_TCP_IFACE="
            raise LaunchError(
                f"{clash}, and {host} has no interface but {', '.join(names)}. Give each host an "
                f"address of its own, or name an interface with {how}NAME"
            )
    if launcher.vendor == OPEN_MPI:
        settings = {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["lo", *names])}
        notice(f"leaving out the interface {', '.join(names)}: {clash}")
    elif common := _on_every_host(addresses, names):  # libfabric takes one name, and no exclusions.
        settings = dict.fromkeys(_LIBFABRIC_CHOICES, common[0])
        notice(f"using the interface {common[0]} and not {', '.join(names)}: {clash}")
    else:
        settings = {}
        notice(f"{clash}, on {', '.join(names)}. If the job does not start, set FI_TCP_IFACE")
    return dataclasses.replace(spec, env={**spec.env, **settings})


def _on_every_host(addresses: Addresses, excluded: list[str]) -> list[str]:
    """Names the interfaces that all hosts have, first those on which they share a subnet."""
    hosts = [{pair[0]: pair[1] for pair in pairs} for pairs in addresses.values()]
    names = [name for name in hosts[0] if name not in excluded and all(name in h for h in hosts)]
    return sorted(names, key=lambda name: len({IPv4Interface(h[name]).network for h in hosts}))


def _has_chosen_interfaces(spec: JobSpec, launcher: Product) -> bool:
    if launcher.vendor != OPEN_MPI:
        return any(name in spec.env for name in (*_LIBFABRIC_CHOICES, "UCX_NET_DEVICES"))
    return _is_chosen(spec, "btl_tcp_if_include") or _is_chosen(spec, "btl_tcp_if_exclude")
