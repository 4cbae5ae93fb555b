"""What the suite needs in order to run under pytest-xdist, a file at a time, and coverage."""

import sys
from collections import Counter

import pytest

# A long file that started last would leave the other workers idle.
_LONGEST_FIRST = (
    "tests/collectives/",
    "tests/executor/",
    "tests/native/",
    "tests/recovery/",
    "tests/pytorch/",
    "tests/controller/",
    "tests/autodiff/",
    "tests/graph/",
    "tests/diagnostics/",
    "tests/hosts/",
    "tests/testing/",
    "tests/simulation/",
    "tests/docs/",
    "tests/soak/",
)

_simulated = Counter()


@pytest.fixture
def unmeasured(monkeypatch):
    """Keeps coverage out of the test's jobs, since it takes memory and cannot stand interrupts."""
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)


def pytest_collection_modifyitems(items):
    def place(item):
        matches = (n for n, path in enumerate(_LONGEST_FIRST) if item.nodeid.startswith(path))
        return next(matches, len(_LONGEST_FIRST))

    items.sort(key=place)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput") and (sweep := sys.modules.get("simulation.sweep")):
        session.config.workeroutput["simulated"] = dict(sweep.runs)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _simulated.update(getattr(node, "workeroutput", {}).get("simulated", {}))


def pytest_terminal_summary(terminalreporter):
    """Without workers, simulation/conftest.py prints these lines."""
    for what, count in _simulated.items():
        terminalreporter.write_line(f"simulated {count} {what}")
