"""Runs this folder's tests in a job, from a test under plain pytest."""

import re
from pathlib import Path

from jobs import start_program

FOLDER = Path(__file__).parent

_PYTEST = ["-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Every rank would import these for nothing.
_PYTEST += ["-p", "no:hypothesispytest", "-p", "no:anyio", "-p", "no:xdist"]


def assert_all_pass(tmp_path, ranks, *arguments, env=None, wrapper=()):
    """Every rank must pass some tests and fail none. `wrapper` comes between python and `-m`."""
    # Keeps what the ranks leave in their `tmp_path` out of the job's own temporary folder.
    env = {"PYTEST_DEBUG_TEMPROOT": tmp_path, **(env or {})}
    with start_program(tmp_path, [*wrapper, *_PYTEST, *arguments], ranks, env=env) as job:
        result = job.finish(timeout=900)
    assert result.code == 0, result
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == ranks, result
