"""Runs a test that has the mark `ranks`. The plugin loads this when it meets one.

In the user's pytest, `run_test` replaces the test by a job in which every rank runs pytest on that
one test. So fixtures and parameters are made afresh on each rank, and nothing has to be sent there.
On a rank, `RankSession` picks the test, and leaves a verdict in place of the usual reports.
"""

import contextlib
import io
import itertools
import json
import math
import tempfile
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from types import FrameType, TracebackType
from typing import TypeVar

import pytest

from paradev.launcher.spec import LaunchError
from paradev.process.launch import is_launched
from paradev.status import AbortedError, UnavailableError
from paradev.testing.trial import RankFiles, Terms, TrialResult, Verdict, run_trial

T = TypeVar("T")

SHARED_FOLDER = "shared"
_ASSIGNMENT_FILE = "assignment.json"
_FAILED_CHECKS = AssertionError, pytest.fail.Exception
ERROR = pytest.StashKey[BaseException]()

# Options of pytest and of xdist that only the user's own pytest may act on.
_OVERRIDES = {
    "xmlpath": None,
    "usepdb": False,
    "trace": False,
    "pastebin": None,
    "cacheclear": False,
    "numprocesses": 0,
    "dist": "no",
}


def once_for_all(work: Callable[[], T]) -> T:
    """Does the work. Under `mpirun pytest`, rank 0 does, and the others wait for its result."""
    if not is_launched():
        return work()
    from paradev.parallel_device import ParallelDevice  # A plain pytest only supervises.

    with ParallelDevice(timeout=math.inf) as world:
        result: T = world.broadcast(work() if world.rank == 0 else None)
        return result


def run_test(item: pytest.Item, mark: pytest.Mark) -> None:
    outcome, text, output = once_for_all(lambda: _try_test(item, mark))
    print(output, end="")
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    elif outcome == "skipped":
        raise pytest.skip.Exception(text, _use_item_location=True)
    elif outcome == "xfailed":
        pytest.xfail(text)


def _try_test(item: pytest.Item, mark: pytest.Mark) -> tuple[str, str, str]:
    try:
        terms = Terms(*mark.args, **mark.kwargs)
        terms.check()
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("Terms.__new__() ")
        usage = "@pytest.mark.ranks(n, faults=(), timeout=60)"
        return "failed", f"{usage}: {cause}\nThe mark also takes spares= and restarts=.", ""
    invocation = item.config.invocation_params
    assignment = str(item.path), item.nodeid, int(terms.n)
    with tempfile.TemporaryDirectory(prefix="paradev-") as name, contextlib.chdir(invocation.dir):
        folder = Path(name)
        (folder / SHARED_FOLDER).mkdir()
        (folder / _ASSIGNMENT_FILE).write_text(json.dumps(assignment))
        options = [f"--paradev-trial={folder}", "-s"]
        if item.config.pluginmanager.has_plugin("cacheprovider"):
            options += ["-o", f"cache_dir={folder / 'cache'}"]
        try:
            result = run_trial(["-m", "pytest", *options, *invocation.args], folder, terms)
        except LaunchError as error:
            return "failed", f"the ranks could not start: {error}", ""
    return *_merge(result), result.output


def _merge(result: TrialResult) -> tuple[str, str]:
    """Gives one outcome. A rank that skips or xfails decides for peers that fail as it has left."""
    verdicts = result.verdicts
    leavers = {rank for rank, v in verdicts.items() if v.outcome in ("skipped", "xfailed")}
    failures = [verdict for verdict in verdicts.values() if verdict.outcome == "failed"]
    if leavers and all(leavers.intersection(verdict.blames) for verdict in failures):
        first = verdicts[min(leavers)]
        return first.outcome, first.text
    problems = filter(None, [result.describe_failures(), result.describe_unfired()])
    text = "\n\n".join(problems)
    return "failed" if text else "passed", text


class RankSession:
    """The plugin that makes a rank's pytest run its one test, and write a `Verdict`."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._files, self._verdict = RankFiles.take(folder), Verdict()
        self._console = io.StringIO()
        self._has_run = False
        path, self._nodeid, ranks = json.loads((folder / _ASSIGNMENT_FILE).read_text())
        self._is_spare = self._files.rank >= ranks
        config.args = [path]
        own = folder / str(self._files.rank)
        vars(config.option).update(_OVERRIDES, basetemp=own, log_file=f"{own}.log", pyargs=False)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if reporter := config.pluginmanager.unregister(name="terminalreporter"):
            config.pluginmanager.register(type(reporter)(config, self._console), "terminalreporter")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # The user's pytest has made the selection, so no plugin may undo it here.
        chosen = [item for item in items if item.nodeid == self._nodeid][:1]
        yield
        items[:] = chosen

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._has_run = True
        # With no exception, a failure is a strict xfail that passed: the user's pytest sees to it.
        if call.excinfo and not report.passed:
            item.stash[ERROR] = call.excinfo.value
            if self._is_dismissal(call.excinfo.value):
                report.outcome, report.longrepr = "skipped", ("", 0, "this spare was not needed")
            else:
                self._record(report, call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and type(report) is not pytest.TestReport:  # A subtest's.
            self._record(report, None)

    def pytest_unconfigure(self) -> None:
        if not self._has_run:
            text = (
                f"did not find {self._nodeid}. A test's id must be the same in every process.\n"
                f"{self._console.getvalue()}"
            )
            self._verdict = Verdict(outcome="failed", text=text)
        self._verdict.is_final = True
        self._files.write(self._verdict)

    def _is_dismissal(self, error: BaseException) -> bool:
        """A spare that is not needed exits from its sleep, once the members have gone."""
        return self._is_spare and isinstance(error, SystemExit) and not error.code

    def _record(self, report: pytest.TestReport, error: BaseException | None) -> None:
        verdict = self._verdict
        if report.failed:
            verdict.has_failed_check |= error is None or isinstance(error, _FAILED_CHECKS)
            where = "" if report.when == "call" else f" in {report.when}"
            blames = list(error.ranks) if isinstance(error, AbortedError | UnavailableError) else []
            # A peer's departure would repeat that peer's own report, amid paradev's frames.
            detail = _callers(error) if error and blames else f"\n{report.longreprtext}"
            text = f"failed{where}: {_headline(error)}\n{detail}"
            if verdict.outcome == "failed":
                verdict.text += f"\nand then {text}"
            else:
                verdict.outcome, verdict.text, verdict.blames = "failed", text, blames
        elif verdict.outcome == "passed" and hasattr(report, "wasxfail"):
            verdict.outcome, verdict.text = "xfailed", report.wasxfail
        elif verdict.outcome == "passed":
            verdict.outcome, verdict.text = "skipped", str(error)
        self._files.write(verdict)


def without_runner_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and _package(frames.tb_frame) in ("_pytest", "pluggy"):
        frames = frames.tb_next
    return frames


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers(error: BaseException) -> str:
    frames = traceback.walk_tb(without_runner_frames(error.__traceback__))
    own = itertools.takewhile(lambda entry: _package(entry[0]) != "paradev", frames)
    return "".join(traceback.StackSummary.extract(own).format()).rstrip()


def _headline(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0] if error else "a subtest"
