"""Runs the tests of a `ranks` folder in a job, from a test under plain pytest."""

import re
from pathlib import Path

import pytest
from jobs import start_program

TESTS = Path(__file__).parents[1]
COLLECTIVES = TESTS / "collectives" / "ranks"
# For `-k`: the tests whose `transport` fixture has that value.
OVER_MEMORY, OVER_MESSAGES = "([auto or -auto)", "([mpi or -mpi)"

every_count_and_transport = pytest.mark.parametrize(
    ("ranks", "transport"), [(2, "auto"), (2, "mpi"), (3, "auto"), (3, "mpi")]
)

_PYTEST = ["-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Every rank would import these for nothing.
_PYTEST += ["-p", "no:hypothesispytest", "-p", "no:anyio", "-p", "no:xdist"]


def over(transport):
    """Options that leave out the tests of the other transport."""
    return ["-k", f"not {OVER_MESSAGES if transport == 'auto' else OVER_MEMORY}"]


def assert_all_pass(tmp_path, ranks, *arguments, env=None, wrapper=()):
    """Every rank must pass some tests and fail none. `wrapper` comes between python and `-m`."""
    # Keeps what the ranks leave in their `tmp_path` out of the job's own temporary folder.
    env = {"PYTEST_DEBUG_TEMPROOT": tmp_path, **(env or {})}
    env.setdefault("TORCHINDUCTOR_CACHE_DIR", tmp_path / "inductor")  # An optimiser makes it.
    with start_program(tmp_path, [*wrapper, *_PYTEST, *arguments], ranks, env=env) as job:
        result = job.finish(timeout=900)
    assert result.code == 0, result
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == ranks, result
