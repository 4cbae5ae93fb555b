"""The arguments of `paradev run`."""

import argparse
import re
import sys

from paradev.cli.interrupts import Interrupts
from paradev.cli.launch import launch
from paradev.cli.output import Console
from paradev.cli.spec import DEFAULT_GRACE, JobSpec, LaunchError

SUMMARY = "run a script on several ranks of this host"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] (script.py | -m module) [args ...]"
    parser.add_argument(
        "-n", dest="ranks", type=int, required=True, metavar="N", help="the number of ranks"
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


def execute(options: argparse.Namespace) -> int:
    spec = JobSpec(
        program=_program(options),
        ranks=options.ranks,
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
    with Interrupts() as interrupts, interrupts.catching_signals():
        try:
            return launch(spec, Console(shown), interrupts).code
        except LaunchError:
            if interrupts.last:  # Ctrl-C also reaches the probes, which then seem broken.
                return 128 + interrupts.last
            raise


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
