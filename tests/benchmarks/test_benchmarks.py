"""The benchmarks cover every call, compute what their rivals do, and report what they found."""

import re
import sys
from pathlib import Path

import pytest
from jobs import Job, run_script

from paradev.collectives.catalog import COLLECTIVES

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TIMINGS = """\
call,variant,sample,nbytes,ranks,rival,paradev,mpi,copy,paradev alone,mpi alone,right
barrier,fresh,plain,0,2,MPICH,1,3,,,,1
barrier,fresh,plain,0,2,Intel MPI,4,8,,,,1
all_reduce,out,plain,1048576,2,Intel MPI,10,11,9,,,1
all_reduce,fresh,plain,1048576,2,Intel MPI,10,12,2,,,1
send_recv,out,hosts,8,2,MPICH,10,7,,,,1
all_reduce,out,overlap,1048576,2,MPICH,1,9,,4,10,1
"""


def python(*words, env=None):
    with Job([sys.executable, *words], cwd=BENCHMARKS, env=env) as job:
        return job.finish()


def cells(output):
    return [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]


def test_a_call_without_a_rival_stops_the_matrix():
    source = """if True:
        from paradev.collectives.catalog import collective
        from paradev import ParallelDevice

        @collective()
        def shuffle(call, wrap, x): ...

        ParallelDevice.shuffle = shuffle
        import matrix
        matrix.main()
    """
    result = python("-c", source, "--show")
    assert result.code == 1, result
    assert "shuffle has no rival" in result.stderr


def test_the_report_puts_the_row_furthest_from_its_target_first(tmp_path):
    (tmp_path / "saved.csv").write_text(TIMINGS)
    result = python("matrix.py", "--load", tmp_path / "saved.csv")
    assert result.code == 0, result
    _, *rows, _, overlap = cells(result.stdout)
    assert [(row[0], *row[-2:]) for row in rows] == [
        ("all_reduce, fresh, 1 MiB, 2 ranks", "1.20", "1.5, missed"),
        ("all_reduce, out, 1 MiB, 2 ranks", "1.10", "1.5, met by being near one copy"),
        ("send_recv, hosts, out, 8 B, 2 ranks", "0.70", "0.6"),
        ("barrier, 2 ranks", "2.00", "1"),
    ]
    assert overlap[-2:] == ["75% (1 s left of 4 s)", "10% (9 s left of 10 s)"]


def test_the_chart_states_the_worst_row(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "saved.csv").write_text(TIMINGS)
    result = python("matrix.py", "--load", tmp_path / "saved.csv", "--chart", tmp_path / "a.svg")
    assert result.code == 0, result
    worst = "0.70 against MPICH (send_recv, hosts, out, 8 B, 2 ranks)"
    assert worst in (tmp_path / "a.svg").read_text()


@pytest.mark.job
def test_every_call_gives_its_rivals_result(tmp_path):
    tiny = "--size", "0", "64K", "--seconds", "0", "--save", tmp_path / "saved.csv"
    rivals = "--rival", "openmpi", "intel"
    result = python("matrix.py", *tiny, *rivals, env={"SITES": tmp_path})
    assert result.code == 0, result
    assert "Intel MPI is left out" in result.stdout
    _, *saved = (line.split(",") for line in (tmp_path / "saved.csv").read_text().splitlines())
    assert {row[0] for row in saved} >= {*COLLECTIVES, "send", "recv", "recv_any", "send_recv"}
    assert {row[1] for row in saved} == {"fresh", "out", "out=x", "in_place"}
    assert {row[2] for row in saved} >= {"plain", "object", "wait", "overlap", "mpi"}
    assert {row[-1] for row in saved} == {"1"}


@pytest.mark.job
def test_a_result_that_differs_on_one_rank_is_noticed(tmp_path):
    source = f"""
        import sys
        sys.path[:0] = {str(BENCHMARKS / "ranks")!r}, {str(BENCHMARKS)!r}
        import matrix, ways

        ways.COUNTERPARTS["scan"] = ways.COUNTERPARTS["all_reduce"]
        matrix.main("rows.json", "0")
    """
    rows = '[["scan", "out", "plain", 64, 2], ["all_reduce", "out", "plain", 64, 2]]'
    (tmp_path / "rows.json").write_text(rows)
    result = run_script(tmp_path, source, 2, "mpirun")
    assert re.findall(r'"right": (\w+)', result.stdout) == ["false", "true"], result


@pytest.mark.job
def test_the_whole_programs_give_the_answers_of_one_process():
    tiny = "--ranks", "4", "--grids", "16x24", "--seconds", "0"
    result = python("programs.py", *tiny, "--rival", "openmpi")
    assert result.code == 0, result
    names = [row[0].partition(",")[0] for row in cells(result.stdout)[1:]]
    assert names == ["stencil", "conjugate gradients", "FFT"]


@pytest.mark.job
@pytest.mark.slow
def test_guarded_calls_and_programs_give_the_raw_results():
    result = python("guard.py", "--largest", "1024", "--seconds", "0")
    assert result.code == 0, result
    names = {row[0].partition(",")[0] for row in cells(result.stdout)}
    assert names >= {"Allreduce", "Alltoall", "Sendrecv", "stencil", "conjugate gradients", "FFT"}


@pytest.mark.job
@pytest.mark.slow
def test_the_count_of_shared_memory_finds_the_devices_own():
    source = (
        "import launching; print(launching.launch('Open MPI', 3, 'shared_memory.py', 1)[-1][1])"
    )
    result = python("-c", source)
    assert 0 < float(re.search(r"'mapped': ([\d.]+)", result.stdout)[1]) < 64, result


@pytest.mark.job
@pytest.mark.slow
def test_the_heat_example_and_its_rivals_give_the_same_bits():
    result = python("blocks.py", "--tiny", "--only", "heat")
    assert result.code == 0, result
    rivals = [row[0].removeprefix("against mpi4py that ") for row in cells(result.stdout)[1:]]
    assert rivals == ["pads alike", "updates ghost cells in place"]
