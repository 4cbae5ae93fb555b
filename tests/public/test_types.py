"""A user's type checker knows what the public calls take and give."""

from pathlib import Path

import pytest
from mypy import api

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_mypy_knows_the_results_and_refuses_wrong_arguments(monkeypatch):
    monkeypatch.chdir(ROOT)  # mypy does not follow an editable install.
    programs = map(str, Path(__file__).parent.glob("typed_*.py"))
    # Under --strict an ignore that silences nothing is an error too.
    report, _, code = api.run(["--strict", *programs])  # with the cache of `make lint`
    assert code == 0, report
