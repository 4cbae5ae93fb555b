"""The tutorial's files and commands, taken from its text, print what it shows."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from jobs import MPI, PARADEV, Job

pytestmark = [pytest.mark.job, pytest.mark.skipif(MPI != "openmpi", reason="it uses Open MPI 5")]

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
PROGRAMS = {"python": [sys.executable], "paradev": PARADEV}
HASH = re.compile(r"(?<=hash )[0-9a-f]{8}")
# The hash depends on the processor, and which ranks share one traceback depends on timing.
SHARED_LABEL = re.compile(r"^\[\d+[-,][-,\d]+\]")


def commands(part):
    """Each command in a numbered part of the page, with its lines of output and its exit code."""
    [text] = re.findall(rf"^## {part}\. (.*?)(?=^## )", PAGE, re.DOTALL | re.MULTILINE)
    session = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    found = re.findall(
        r"^\$ (.*)\n((?:[^$].*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", session, re.MULTILINE
    )
    assert found
    return [(command, output.splitlines(), int(code or 0)) for command, output, code in found]


def pattern_of(line):
    """Three dots stand for whatever the page leaves out."""
    line = SHARED_LABEL.sub("[...]", HASH.sub("...", line))
    return re.escape(line).replace(re.escape("..."), ".*")


def follow(part, folder):
    """Runs a part's commands one at a time, and yields what each prints."""
    for source, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(source)
    for command, shown, code in commands(part):
        program, *words = shlex.split(command)
        with Job([*PROGRAMS[program], *words], cwd=folder) as job:
            result = job.finish()
        assert result.code == code, result
        lines = (result.stdout + result.stderr).splitlines()
        for line in shown:
            pattern = pattern_of(line)
            assert any(re.fullmatch(pattern, each) for each in lines), f"no {line!r} in\n{result}"
        if "..." not in shown:
            assert len(lines) == len(shown), result
        yield result.stdout


@pytest.mark.parametrize("part", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3)), 4])
def test_a_part_prints_what_it_shows(tmp_path, part):
    list(follow(part, tmp_path))


@pytest.mark.slow
def test_every_run_that_survives_ends_with_one_hash(tmp_path):
    last_part = follow(6, tmp_path)
    next(last_part)
    assert list(tmp_path.glob("saved/step-*")), "the killed job left nothing to resume from"
    hashes = HASH.findall("".join([*follow(5, tmp_path), *last_part]))
    assert len(hashes) == len(HASH.findall(PAGE)) == 3
    assert len(set(hashes)) == len(set(HASH.findall(PAGE))) == 1
