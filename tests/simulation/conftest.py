import pytest

from simulation import sweep, world


@pytest.fixture
def simulated(monkeypatch):
    world.install(monkeypatch)


def pytest_terminal_summary(terminalreporter):
    for what, count in sweep.runs.items():
        terminalreporter.write_line(f"simulated {count} {what}")
