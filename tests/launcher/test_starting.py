import json
import os
import sys

import jobs
import pytest
from jobs import PARADEV, Job, needs_mpich, run_script, start_program

from paradev.cli.main import main

THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")]
NO_MPI = {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}

SUM = """
    from mpi4py import MPI
    print(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1), MPI.get_vendor()[0])
"""


@pytest.mark.job
@pytest.mark.slow
def test_more_ranks_than_cores_run_without_ssh_or_any_path(tmp_path, mpi):
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    (tmp_path / "sum.py").write_text(SUM.replace("\n    ", "\n"))
    command = ["taskset", "-c", two_cores, "env", "PATH=/nowhere", *PARADEV, "run", "-n", 4]
    with Job([*command, "sum.py"], cwd=tmp_path, env=jobs.mpi_environment(tmp_path, mpi)) as job:
        result = job.finish()
    vendor = {"openmpi": "Open MPI", "mpich": "MPICH"}[mpi]
    assert (result.code, result.stderr) == (0, "")
    assert [result.lines(rank) for rank in range(4)] == [[f"{r} 4 {vendor}"] for r in range(4)]


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize("tcp", [False, True])
def test_ranks_use_only_loopback_and_tcp_only_if_asked(tmp_path, mpi, tcp):
    source = """
        import json, psutil
        from mpi4py import MPI
        MPI.COMM_WORLD.allreduce(1)
        links = [c for c in psutil.Process().net_connections() if c.raddr]
        ends = MPI.COMM_WORLD.allgather([c.laddr for c in links])
        peer_ends = ends[1 - MPI.COMM_WORLD.rank]
        print(json.dumps([[c.raddr.ip, c.raddr in peer_ends] for c in links]))
        MPI.COMM_WORLD.Barrier()
    """
    env = {"OMPI_MCA_btl": "self,tcp", "UCX_TLS": "self,tcp", "MPIR_CVAR_NOLOCAL": 1} if tcp else {}
    result = run_script(tmp_path, source, 2, env=env, mpi=mpi)
    assert result.code == 0, result
    links = json.loads(result.lines(0)[-1])
    assert {address for address, _ in links} <= {"127.0.0.1"}
    assert any(to_peer for _, to_peer in links) == tcp


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize("program", [["tools/show.py"], ["-m", "tools.show"]])
def test_a_rank_sees_what_plain_python_gives(tmp_path, program):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/show.py").write_text(
        "import atexit, multiprocessing, os, pickle, sys\n"
        "def square(x): return x * x\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv, sys.path, __file__, __package__, sorted(globals()))\n"
        "    print(os.getcwd(), os.environ['TMPDIR'], {'mpi4py', 'paradev'} & set(sys.modules))\n"
        "    for method in 'fork', 'spawn':\n"
        "        with multiprocessing.get_context(method).Pool(1) as pool:\n"
        "            print(pool.map(square, [2, 3]))\n"
        "    atexit.register(lambda: print(pickle.loads(pickle.dumps(square))(4)))\n"
    )
    words = [*program, "-n", "9", "--help", "--", ":", "--mca", "two words", "", "-m", "x"]
    results = {}
    for launcher in "python", "paradev":
        with start_program(tmp_path, words, 1, launcher, {"TMPDIR": tmp_path}) as job:
            results[launcher] = job.finish()
    assert results["python"].stdout.endswith("[4, 9]\n[4, 9]\n16\n")
    assert results["paradev"].lines(0) == results["python"].stdout.splitlines()
    assert (results["paradev"].code, results["paradev"].stderr) == (0, "")


@pytest.mark.job
@pytest.mark.slow
def test_rank_0_alone_reads_stdin(tmp_path, mpi):
    data = tmp_path / "input"
    data.write_bytes(b"x" * 1_000_000)
    with data.open() as stdin:
        source = "import sys; print(len(sys.stdin.read()))"
        result = run_script(tmp_path, source, 2, stdin=stdin, mpi=mpi)
    assert (result.lines(0), result.lines(1)) == (["1000000"], ["0"])


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "own"), [(1, None), (4, None), (4, 2)])
def test_blas_threads_fit_the_cores_unless_the_user_chose(tmp_path, ranks, own):
    source = """
        import numpy, threadpoolctl
        print(threadpoolctl.threadpool_info()[0]["num_threads"])
    """
    env = {**dict.fromkeys(THREAD_VARIABLES), "OMP_NUM_THREADS": own}
    cores = len(os.sched_getaffinity(0))
    expected = min(own or max(1, cores // ranks), cores, 64)  # OpenBLAS has limits of its own.
    assert run_script(tmp_path, source, ranks, env=env).lines(0) == [str(expected)]


@pytest.mark.job
@pytest.mark.slow
def test_a_rank_can_launch_a_job_of_its_own(tmp_path, mpi):
    source = """
        import subprocess, sys
        from mpi4py import MPI
        print("size", MPI.COMM_WORLD.allreduce(1))
        if not sys.argv[1:]:
            command = [sys.executable, "-m", "paradev", "run", "-n", "2", __file__, "inner"]
            subprocess.run(command, check=True)
    """
    result = run_script(tmp_path, source, 1, mpi=mpi)
    assert (result.code, result.stderr) == (0, "")
    assert sorted(result.lines(0)) == ["[0] size 2", "[1] size 2", "size 1"]


@pytest.mark.job
@pytest.mark.slow
def test_a_temporary_folder_may_be_too_long_for_a_socket_address(tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    result = run_script(tmp_path, SUM, 2, env={"TMPDIR": folder})
    assert result.code == 0, result
    assert not list(folder.iterdir())


@pytest.mark.job
@pytest.mark.slow
@needs_mpich
def test_another_mpis_launcher_is_refused_naming_both_sides(tmp_path, mpi):
    wrong = {"openmpi": jobs.MPICH_LAUNCHER, "mpich": jobs.OPEN_MPI_LAUNCHER}[mpi]
    result = run_script(tmp_path, "print('ran')", 2, options=["--launcher", wrong], mpi=mpi)
    assert (result.code, result.stdout) == (2, "")
    for part in "Open MPI 5", "MPICH 4", str(wrong), "libmpi", "--launcher":
        assert part in result.stderr


@pytest.mark.job
def test_a_launcher_that_fails_is_heard(tmp_path):
    launcher = tmp_path / "mpirun"
    launcher.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec {jobs.OPEN_MPI_LAUNCHER} "$1"\n'
        "echo no slots; exit 0\n"
    )
    launcher.chmod(0o755)
    result = run_script(tmp_path, "", 2, options=["--launcher", launcher], mpi="openmpi")
    assert result.code == 2
    assert result.stderr == (
        "[mpi] no slots\nparadev: MPI's launcher ended with 0 of 2 ranks started\n"
    )


@pytest.mark.job
def test_without_mpi_it_says_how_to_get_one(tmp_path):
    result = run_script(tmp_path, "print('ran')", 2, env=NO_MPI)
    assert (result.code, result.stdout) == (2, "")
    assert "/nowhere/libmpi.so" in result.stderr
    assert "paradev[openmpi]" in result.stderr


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"), [(["--version"], "paradev 0."), (["run", "--help"], "--restarts")]
)
def test_help_and_version_need_no_mpi(words, expected):
    with Job([*PARADEV, *words], env=NO_MPI) as job:
        result = job.finish()
    assert result.code == 0
    assert expected in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 0 ok.py", "ranks must be 1 or more, not 0"),
        ("-n 2", "nothing to run"),
        ("-n 2 -m", "nothing to run"),
        ("-n 2 missing.py", "'missing.py' does not exist"),
        ("-n 2 .", "'.' is not a file"),
        ("-n 2 --grace nan ok.py", "grace period must be finite"),
        ("-n 2 --restarts -1 ok.py", "restarts must be 0 or more"),
        ("-n 2 --show-ranks 0,2 ok.py", "from 0 to 1, not '2'"),
        ("-n 2 --show-ranks 1-0 ok.py", "from 0 to 1, not '1-0'"),
        ("-n 2 --launcher ./none ok.py", "'./none' does not exist"),
        ("-n 2 --launcher true ok.py", "neither Open MPI's nor MPICH's"),
    ],
)
def test_bad_arguments_name_their_cause(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", None)
    (tmp_path / "ok.py").touch()
    assert main(["run", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.job
@pytest.mark.slow
def test_a_missing_module_is_named_once(tmp_path):
    with start_program(tmp_path, ["-m", "no_such_module"], 2) as job:
        result = job.finish()
    assert result.code == 1
    assert result.stderr.count("No module named no_such_module") == 1
