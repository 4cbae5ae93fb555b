"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test on real ranks.

The marked test is replaced by a job in which every rank runs pytest on that one test. So fixtures
and parameters are made afresh on each rank, and nothing has to be sent there.
"""

import contextlib
import functools
import json
import math
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import pytest

from paradev.launcher.faults import Fault, resolve
from paradev.launcher.spec import LaunchError
from paradev.parallel_device import ParallelDevice
from paradev.process.launch import is_launched
from paradev.testing.rank_session import ASSIGNMENT_FILE, ERROR, RankSession, without_runner_frames
from paradev.testing.trial import TrialResult, check_limits, run_trial

T = TypeVar("T")

_SHARED_FOLDER = "shared"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--paradev-trial", type=Path, help="set by paradev, in a marked test's ranks")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if folder := config.option.paradev_trial:
        config.pluginmanager.register(RankSession(config, folder))
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(n, faults=(), timeout=60): run the test on n real ranks (paradev)"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    mark = item.get_closest_marker("ranks")
    if mark and isinstance(item, pytest.Function) and not item.config.option.paradev_trial:
        item.fixturenames = []  # They belong on the ranks.
        item.runtest = functools.partial(_run_test, item, mark)  # type: ignore[method-assign]


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Iterator[ParallelDevice]:
    """A fresh device of all the test's ranks."""
    device = ParallelDevice()
    yield device
    # pytest throws nothing into a fixture, and waiting peers should hear why this rank leaves.
    error = request.node.stash.get(ERROR, None)
    if error is not None:
        error.__traceback__ = without_runner_frames(error.__traceback__)
    device.__exit__(None if error is None else type(error), error, None)


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """An empty folder, the same on all the test's ranks."""
    if folder := request.config.option.paradev_trial:
        return Path(folder, _SHARED_FOLDER)
    factory: pytest.TempPathFactory = request.getfixturevalue("tmp_path_factory")
    return _once_for_all(lambda: factory.mktemp(_SHARED_FOLDER))


def _once_for_all(work: Callable[[], T]) -> T:
    """Under `mpirun pytest`, rank 0 does the work and the other processes wait for its result."""
    if not is_launched():
        return work()
    with ParallelDevice(timeout=math.inf) as world:
        result: T = world.broadcast(work() if world.rank == 0 else None)
        return result


def _run_test(item: pytest.Item, mark: pytest.Mark) -> None:
    outcome, text, output = _once_for_all(lambda: _try_test(item, mark))
    print(output, end="")
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    elif outcome == "skipped":
        raise pytest.skip.Exception(text, _use_item_location=True)
    elif outcome == "xfailed":
        pytest.xfail(text)


def _read_mark(
    n: int, faults: Sequence[Fault | str] = (), timeout: float = 60
) -> tuple[int, Sequence[Fault | str], float]:
    check_limits(n, timeout)
    resolve(faults, n)
    return int(n), faults, timeout


def _try_test(item: pytest.Item, mark: pytest.Mark) -> tuple[str, str, str]:
    try:
        limits = _read_mark(*mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("_read_mark() ")
        return "failed", f"@pytest.mark.ranks(n, faults=(), timeout=60): {cause}", ""
    invocation = item.config.invocation_params
    with tempfile.TemporaryDirectory(prefix="paradev-") as name, contextlib.chdir(invocation.dir):
        folder = Path(name)
        (folder / _SHARED_FOLDER).mkdir()
        (folder / ASSIGNMENT_FILE).write_text(json.dumps([str(item.path), item.nodeid]))
        options = [f"--paradev-trial={folder}", "-s", "-o", f"cache_dir={folder / 'cache'}"]
        try:
            findings = run_trial(["-m", "pytest", *options, *invocation.args], folder, *limits)
        except LaunchError as error:
            return "failed", f"the ranks could not start: {error}", ""
    return *_merge(findings), findings.output


def _merge(findings: TrialResult) -> tuple[str, str]:
    """A rank that skips or xfails decides for the peers that fail only because it has left."""
    verdicts = findings.verdicts
    leavers = {rank for rank, v in verdicts.items() if v.outcome in ("skipped", "xfailed")}
    failures = [verdict for verdict in verdicts.values() if verdict.outcome == "failed"]
    if leavers and all(leavers.intersection(verdict.blames) for verdict in failures):
        first = verdicts[min(leavers)]
        return first.outcome, first.text
    problems = filter(None, [findings.describe_failures(), findings.describe_unfired()])
    text = "\n\n".join(problems)
    return "failed" if text else "passed", text
