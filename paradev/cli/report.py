"""`paradev report`: a trace as one HTML page."""

import argparse
import os
from pathlib import Path

from paradev.diagnostics.trace_file import VARIABLE, TraceError, looks_like_trace
from paradev.launcher.spec import LaunchError

SUMMARY = "write one HTML page that shows where a traced job spent its time"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=_path, metavar="FILE", help="from `paradev run --trace FILE`")
    parser.add_argument(
        "-o", "--output", type=_path, metavar="PAGE", help="default: FILE with the suffix .html"
    )
    parser.set_defaults(execute=execute)


def trace_environment(file: str | None) -> dict[str, str]:
    """What `paradev run --trace FILE` adds to the job's environment."""
    if file is None:
        return {}
    path = _path(file).absolute()
    try:
        is_trace = not path.exists() or not path.stat().st_size or looks_like_trace(path)
        if not is_trace:  # as when FILE is forgotten, and the script stands in its place
            raise LaunchError(f"--trace would replace {file}, which is not a trace")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LaunchError(f"--trace cannot write {file}: no such folder, or no permission")
    except OSError as error:
        raise LaunchError(f"--trace cannot write {file}: {error.strerror}") from None
    return {VARIABLE: str(path)}


def execute(options: argparse.Namespace) -> int:
    # Late, since every other command would wait for them.
    from paradev.diagnostics.report import loading, page

    try:
        trace = loading.load(options.trace)
    except TraceError as error:
        raise LaunchError(str(error)) from None
    target: Path = options.output or options.trace.with_suffix(".html")
    try:
        if target.exists() and target.samefile(options.trace):
            raise LaunchError(f"the page would replace the trace {target}. Name another with -o.")
        target.write_text(page.render(trace, options.trace.name), "utf-8")
    except OSError as error:
        raise LaunchError(f"cannot write {target}: {error.strerror}") from None
    note = ", which ends where the trace is cut short" if trace.is_cut_short else ""
    print(f"wrote {target}{note}")
    return 0


def _path(name: str) -> Path:
    """A shell leaves the `~` of `--trace=~/t.json` as it is."""
    return Path(os.path.expanduser(name))
