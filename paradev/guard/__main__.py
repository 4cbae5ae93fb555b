"""`python -m paradev.guard script.py`: runs a program under the guard, with any launcher."""

import atexit
import os
import sys

from paradev.guard import hooks
from paradev.launcher.helpers import bootstrap

_USAGE = "usage: python -m paradev.guard (script.py | -m module) [args ...]"


def main(program: list[str]) -> None:
    if program[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if not (program[1:] if program[:1] == ["-m"] else program and os.path.isfile(program[0])):
        problem = f"\n{program[0]!r} is no script" if program else ""
        print(_USAGE + problem, file=sys.stderr)
        sys.exit(2)
    hooks.install()
    atexit.register(bootstrap.release_script)
    try:
        bootstrap.run_as_main(program)
    except BaseException as ending:
        frames = ending.__traceback__ and ending.__traceback__.tb_next
        ending.__traceback__ = bootstrap.without_our_frames(frames)
        bootstrap.tell_runtime(ending)  # Python shows a `sys.exit` to no exit handler.
        raise


if __name__ == "__main__":
    main(sys.argv[1:])
