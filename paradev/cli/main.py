"""The `paradev` command."""

import argparse
import sys
from collections.abc import Sequence

from paradev.cli import bench, doctor, report, run
from paradev.launcher.spec import LaunchError


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Too slow to import for every launch.

        print("paradev", version("paradev"))
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="paradev", description="Mirror a computation across MPI ranks.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"run": run, "report": report, "doctor": doctor, "bench": bench}.items():
        summary = module.SUMMARY
        module.configure(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    options = parser.parse_args(arguments)
    try:
        code: int = options.execute(options)
    except LaunchError as error:
        print(f"paradev: {error}", file=sys.stderr)
        return 2
    return code
