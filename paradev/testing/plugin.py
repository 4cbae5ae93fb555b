"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test on real ranks.

Every pytest run loads this file, so it imports the rest of paradev only when a test uses the mark
or a fixture. `marks.py` does the work.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from paradev.parallel_device import ParallelDevice


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--paradev-trial", type=Path, help="set by paradev, in a marked test's ranks")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if folder := config.option.paradev_trial:
        from paradev.testing import marks

        config.pluginmanager.register(marks.RankSession(config, folder))
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, faults=(), timeout=60, spares=0, restarts=0): run the test on n real ranks "
        "(paradev)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    mark = item.get_closest_marker("ranks")
    if mark and isinstance(item, pytest.Function) and not item.config.option.paradev_trial:
        from paradev.testing import marks

        item.fixturenames = []  # They belong on the ranks.
        item.runtest = functools.partial(marks.run_test, item, mark)  # type: ignore[method-assign]


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Iterator[ParallelDevice]:
    """A fresh device of all the test's ranks."""
    from paradev.parallel_device import ParallelDevice
    from paradev.testing import marks

    device = ParallelDevice()
    yield device
    # pytest throws nothing into a fixture, and waiting peers should hear why this rank leaves.
    error = request.node.stash.get(marks.ERROR, None)
    if error is not None:
        error.__traceback__ = marks.without_runner_frames(error.__traceback__)
    device.__exit__(None if error is None else type(error), error, None)


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """An empty folder, the same on all the test's ranks and through its restarts."""
    from paradev.testing import marks

    if folder := request.config.option.paradev_trial:
        return Path(folder, marks.SHARED_FOLDER)
    factory: pytest.TempPathFactory = request.getfixturevalue("tmp_path_factory")
    return marks.once_for_all(lambda: factory.mktemp(marks.SHARED_FOLDER))
