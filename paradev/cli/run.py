"""`paradev run`: turns its arguments into a `JobSpec`, and launches that."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence

from paradev.cli.report import trace_environment
from paradev.launcher import hosts, launcher_flags, slurm
from paradev.launcher.launch import launch_in_foreground
from paradev.launcher.output import Console
from paradev.launcher.spec import DEFAULT_GRACE, DEFAULT_HOST_TIMEOUT, Host, JobSpec, LaunchError
from paradev.status import StatusError

SUMMARY = "run a script on several ranks, of this host or of many"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] (script.py | -m module) [args ...]"
    parser.epilog = (
        "Any other flag before the script goes to MPI's launcher, as in --mca NAME VALUE or "
        "-x VARIABLE. Write the value of an uncommon one as --flag=VALUE."
    )
    parser.add_argument(
        "-n",
        dest="ranks",
        type=int,
        metavar="N",
        help="the number of ranks (default: the hosts' slots or Slurm's tasks, less the spares)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", metavar="HOSTS", help="hosts and their slots, such as a:2,b:2")
    where.add_argument(
        "--hostfile", metavar="FILE", help="a file with a line such as `a slots=2` for each host"
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="grow and shrink the job as the hostfile changes; -n is then the most ranks",
    )
    parser.add_argument(
        "--host-timeout",
        type=float,
        default=DEFAULT_HOST_TIMEOUT,
        metavar="SECONDS",
        help="the silence after which a host counts as lost (default: %(default)g)",
    )
    parser.add_argument(
        "--guard",
        action="store_true",
        help="turn the hangs and mismatches of an unedited mpi4py or torch program into errors",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a ConfigProto or ServerDef for every rank's device"
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help="how long ranks get to finish after a failure or a signal (default: %(default)g)",
    )
    parser.add_argument(
        "--restarts", type=int, default=0, metavar="N", help="relaunch a failed job up to N times"
    )
    parser.add_argument(
        "--spares", type=int, default=0, metavar="K", help="keep K more ranks to replace lost ones"
    )
    parser.add_argument(
        "--fault",
        dest="faults",
        action="append",
        default=[],
        metavar="SPEC",
        help="inject a fault, such as kill:rank=2,step=40 or kill:rank=random,step=0-99",
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="write a timeline for Perfetto and `paradev report`"
    )
    parser.add_argument(
        "--show-ranks",
        metavar="RANKS",
        help="show only these ranks' output, such as 0 or 0,2-3; failures are always shown",
    )
    parser.add_argument(
        "--launcher",
        metavar="PATH",
        help="MPI's mpirun or mpiexec (default: the one that matches mpi4py's library)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(execute=execute)
    _accept_launcher_flags(parser)


def _accept_launcher_flags(parser: argparse.ArgumentParser) -> None:
    """Sets the launcher's flags aside first, or argparse would take a value for the script."""
    parse_own = parser.parse_known_args

    def parse(words: Sequence[str], namespace: argparse.Namespace | None) -> object:
        own = {flag: action.nargs != 0 for flag, action in parser._option_string_actions.items()}
        try:
            words, flags = launcher_flags.set_aside(words, own)
        except LaunchError as error:
            parser.error(str(error))
        parser.set_defaults(launcher_flags=flags)
        return parse_own(words, namespace)

    parser.parse_known_args = parse  # type: ignore[assignment, method-assign]


def execute(options: argparse.Namespace) -> int:
    where = _hosts(options)
    slurm.widen_to_step(os.environ)
    spec = JobSpec(
        program=_program(options),
        ranks=_ranks(options, where),
        hosts=where,
        elastic=options.hostfile if options.elastic else None,
        most_ranks=options.ranks,
        host_timeout=options.host_timeout,
        launcher_flags=options.launcher_flags,
        env=_environment(options) | trace_environment(options.trace),
        guard=options.guard,
        grace=options.grace,
        restarts=options.restarts,
        spares=options.spares,
        faults=options.faults,
        launcher=options.launcher,
        stdin=sys.stdin.fileno() if sys.stdin else None,
    )
    shown = None
    if options.show_ranks is not None:
        shown = _parse_ranks(options.show_ranks, spec.processes)
    return launch_in_foreground(spec, Console(shown))


def _hosts(options: argparse.Namespace) -> list[Host]:
    if options.hostfile is not None:
        return hosts.read_hostfile(options.hostfile, again=options.elastic)
    if options.elastic:
        raise LaunchError("--elastic follows a hostfile: name one with --hostfile FILE")
    return _allocated(options) if options.hosts is None else hosts.parse_hosts(options.hosts)


def _allocated(options: argparse.Namespace) -> list[Host]:
    nodes = slurm.allocated_hosts(os.environ)
    if not hosts.are_all_here(nodes) and not shutil.which("srun"):
        problem = (
            "srun is not on PATH, so the other nodes of this Slurm allocation are out of reach"
        )
        if options.ranks is None:
            raise LaunchError(f"{problem}. Put it there, or give -n to run on this host alone")
        print(f"paradev: {problem}; running on this host alone", file=sys.stderr)
        return []
    if not nodes or options.ranks is None:
        return nodes
    # Many a script asks Slurm for one task with many cores, and then for as many ranks.
    return hosts.with_slots_for(options.ranks + options.spares, nodes, oversubscribe=True)


def _ranks(options: argparse.Namespace, where: list[Host]) -> int:
    if options.ranks is not None:
        return int(options.ranks)
    if not where:
        raise LaunchError("give the number of ranks with -n, or hosts with --hosts or --hostfile")
    return max(1, hosts.total_slots(where) - int(options.spares))


def _environment(options: argparse.Namespace) -> dict[str, str]:
    if options.config is None:
        return dict(os.environ)
    from paradev.config.files import for_environment  # Only this flag needs protobuf.

    try:
        return {**os.environ, "PARADEV_CONFIG": for_environment(options.config)}
    except StatusError as error:
        raise LaunchError(error.message) from None


def _program(options: argparse.Namespace) -> list[str]:
    script: list[str] = options.script
    if options.module is not None:
        # argparse ends an option's arguments at "--", and gives the rest to the positional.
        return ["-m", *options.module, *script]
    return script[1:] if script[:1] == ["--"] else script


def _parse_ranks(text: str, size: int) -> set[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        if not found or not int(found[1]) <= int(found[2] or found[1]) < size:
            raise LaunchError(
                f"--show-ranks takes ranks and rising ranges from 0 to {size - 1}, not {part!r}"
            )
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranks
