import errno
import math
import os
import re
import select

import pytest
from jobs import OPEN_MPI_LAUNCHER, PARADEV, Job, mpi_environment, needs_mpich

from paradev.cli import doctor
from paradev.cli.main import main
from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.spec import JobResult

LAUNCHER = Product(OPEN_MPI, (5, 0), "mpirun")


def run(tmp_path, *words, env=None):
    with Job([*PARADEV, *words], env=env, cwd=tmp_path) as job:
        return job.finish(180)


def verdicts(result):
    found = re.findall(r"^(ok|PROBLEM|skipped) +(.{14})", result.stdout, re.MULTILINE)
    assert result.stdout.count("Fix: ") == sum(verdict == "PROBLEM" for verdict, _ in found), result
    return {topic.strip(): verdict for verdict, topic in found}


@pytest.mark.job
def test_the_doctor_survives_a_kill_on_open_mpi(tmp_path):
    result = run(tmp_path, "doctor")
    found = verdicts(result)
    topics = "MPI library", "launcher", "two ranks", "killed rank"
    assert [found[topic] for topic in topics] == ["ok"] * 4, result
    assert result.code == ("PROBLEM" in found.values())


@pytest.mark.job
@pytest.mark.slow
@needs_mpich
def test_the_doctor_finds_a_foreign_mpirun_and_that_mpich_cannot_bear_a_kill(tmp_path):
    path = {"PATH": f"{OPEN_MPI_LAUNCHER.parent}:{os.environ['PATH']}"}
    result = run(tmp_path, "doctor", env=mpi_environment(tmp_path, "mpich") | path)
    found = verdicts(result)
    topics = "mpirun", "two ranks", "killed rank"
    assert [found[topic] for topic in topics] == ["PROBLEM", "ok", "PROBLEM"], result
    assert "--restarts" in result.stdout
    assert result.code == 1


@pytest.mark.job
def test_the_doctor_works_without_any_mpi(tmp_path):
    result = run(tmp_path, "doctor", env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    found = verdicts(result)
    assert (found["MPI library"], found["killed rank"], result.code) == ("PROBLEM", "skipped", 1)
    assert "pip install" in result.stdout
    assert "threads" in found


@pytest.mark.parametrize(
    ("threads", "cores", "quota", "is_problem"),
    [
        (None, 8, math.inf, False),
        ("4", 8, math.inf, False),
        ("8", 8, math.inf, True),
        ("many", 8, math.inf, True),
        (None, 64, 4, False),
        ("4", 64, 4, True),
        ("2", 64, 4, False),
        ("1", 1, math.inf, False),
    ],
)
def test_thread_settings(threads, cores, quota, is_problem):
    env = {"OMP_NUM_THREADS": threads} if threads else {}
    assert bool(doctor.check_threads(env, cores, quota).fix) == is_problem


def test_a_lack_of_shared_memory_is_a_problem(monkeypatch):
    def refuse(name):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr("paradev.process.syscalls.memfd_create", refuse)
    assert "memfd_create" in doctor.check_shared_memory().fix


@pytest.mark.job
@pytest.mark.slow
def test_bench_prints_both_times_and_their_ratio(tmp_path):
    result = run(tmp_path, "bench", "--bytes", "1024")
    assert result.code == 0, result
    rows = re.findall(r"^1 KiB, \S+ +(\S+) (.s) +(\S+) (.s) +(\S+)$", result.stdout, re.MULTILINE)
    assert len(rows) == 2, result
    scale = {"us": 1, "ms": 1000}
    for ours, our_unit, raw, raw_unit, ratio in rows:
        expected = float(raw) * scale[raw_unit] / (float(ours) * scale[our_unit])
        assert float(ratio) == pytest.approx(expected, rel=0.05, abs=0.01)


@pytest.mark.parametrize("words", [["-n", "1"], ["--bytes", "6"], ["--bytes", str(2**40)]])
def test_bench_refuses_what_it_cannot_time(words, capsys):
    assert main(["bench", *words]) == 2
    assert f"not {words[1]}" in capsys.readouterr().err


def test_the_doctors_trial_ends_at_its_deadline(monkeypatch):
    def launch(spec, sink, interrupts):
        select.select([interrupts], [], [], 180)
        return JobResult(128 + interrupts.last, (), 0, True, ())

    monkeypatch.setattr(doctor, "launch", launch)
    monkeypatch.setattr(doctor, "_TRIAL_SECONDS", 0.01)
    two_ranks, killed_rank = doctor._trial(LAUNCHER, {})
    assert two_ranks.text == "a job of two ranks failed\nno end after 0.01 s"
    assert killed_rank.is_skipped


def test_the_doctor_shows_why_its_trial_could_not_start():
    two_ranks, _ = doctor._trial(LAUNCHER, {"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert "paradev: mpi4py cannot load an MPI library" in two_ranks.text
