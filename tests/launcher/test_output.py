import os
import signal

import pytest
from jobs import PARADEV, Job, mpi_environment, run_script, start_script

from paradev.launcher.launch import launch
from paradev.launcher.output import LinePipe
from paradev.launcher.spec import JobSpec


@pytest.mark.job
def test_lines_stay_whole_and_one_traceback_stands_for_all(tmp_path, mpi):
    source = """
        import sys
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        for number in range(500):
            print(number, "from", rank, "x" * 300)
        print("warned by", rank, file=sys.stderr)
        print("unfinished", end="")
        MPI.COMM_WORLD.Barrier()
        raise ValueError("the same {everywhere} " + "é" * 5000)
    """
    result = run_script(tmp_path, source, 3, mpi=mpi)
    assert result.code == 1
    assert len(result.stdout.splitlines()) == 3 * 501
    for rank in range(3):
        expected = [f"{number} from {rank} {'x' * 300}" for number in range(500)]
        assert result.lines(rank) == [*expected, "unfinished"]
    errors = result.stderr.splitlines()
    assert sorted(errors[:3]) == [f"[{rank}] warned by {rank}" for rank in range(3)]
    assert errors[3] == "[0-2] Traceback (most recent call last):"
    assert errors[-1] == "[0-2] ValueError: the same {everywhere} " + "é" * 5000
    [frame] = [line for line in errors if "File" in line]
    assert "script.py" in frame


@pytest.mark.job
@pytest.mark.slow
def test_the_filter_hides_output_but_no_failure(tmp_path):
    source = """
        from mpi4py import MPI
        print("hello")
        if MPI.COMM_WORLD.rank in (1, 2):
            raise KeyError(MPI.COMM_WORLD.rank)
    """
    result = run_script(tmp_path, source, 4, options=["--show-ranks", "0,2-3"])
    assert sorted(result.stdout.splitlines()) == ["[0] hello", "[2] hello", "[3] hello"]
    assert "[1] KeyError: 1\n" in result.stderr
    assert "[2] KeyError: 2\n" in result.stderr


@pytest.mark.job
@pytest.mark.slow
def test_a_late_copy_of_a_traceback_takes_one_line(tmp_path):
    source = """
        import sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            sys.stdin.read()
        raise ValueError("same")
    """
    reader, writer = os.pipe()
    with start_script(tmp_path, source, 2, stdin=reader) as job:
        os.close(reader)
        job.wait_for("[1] ValueError: same")
        os.close(writer)
        result = job.finish()
    assert result.stderr.count("Traceback") == 1
    assert "rank 0 failed just as rank 1 did" in result.stderr


@pytest.mark.job
@pytest.mark.slow
def test_bytes_and_long_lines_survive_a_kill(tmp_path):
    source = r"""
        import os, sys
        sys.stdout.buffer.write(b"\xff\x00\xfe\r\n")
        print("y" * 3_000_000, end="")
        os.kill(os.getpid(), 9)
    """
    result = run_script(tmp_path, source, 1, env={"PYTHONUNBUFFERED": None})
    expected = b"[0] \xff\x00\xfe\r\n[0] " + b"y" * 3_000_000 + b"\n"
    assert result.stdout.encode(errors="surrogateescape") == expected


def test_a_carriage_return_ends_a_line_unless_a_newline_follows():
    reader, writer = os.pipe()
    pipe = LinePipe(reader)
    os.write(writer, b"10%\r20%\r")
    assert pipe.read_lines() == [b"10%\r"]
    os.write(writer, b"\ndone")
    assert pipe.read_lines() == [b"20%\r\n"]
    os.close(writer)
    assert pipe.read_lines() == [b"done\n"]
    pipe.close()


def start_in_shell(tmp_path, source, shell):
    (tmp_path / "script.py").write_text(source)
    command = ["bash", "-o", "pipefail", "-c", shell, "bash", *PARADEV, "run", "-n", 1, "script.py"]
    return Job(command, cwd=tmp_path, env=mpi_environment(tmp_path))


@pytest.mark.job
@pytest.mark.slow
def test_a_closed_pipe_does_no_harm(tmp_path):
    source = "import sys\nfor n in range(100_000): print(n)\nprint('done', file=sys.stderr)"
    with start_in_shell(tmp_path, source, '"$@" | head -1') as job:
        result = job.finish()
    assert (result.code, result.stdout, result.stderr) == (0, "[0] 0\n", "[0] done\n")


@pytest.mark.job
@pytest.mark.slow
def test_a_reader_that_never_reads_cannot_block_a_signal(tmp_path):
    for name in "stalled", "full":
        os.mkfifo(tmp_path / name)
    source = "print('x' * 1_000_000)\nopen('full', 'w').close()\nwhile True: print('x')"
    with start_in_shell(tmp_path, source, 'exec "$@" 1<>stalled') as job:
        with Job(["cat", tmp_path / "full"]) as waiter:
            waiter.finish()
        job.signal(signal.SIGTERM)
        assert job.finish().code == 128 + signal.SIGTERM


@pytest.mark.job
def test_python_can_launch_a_job_into_its_own_sink(tmp_path):
    class Record:
        def __init__(self):
            self.calls = []

        def lines(self, *arguments):
            self.calls.append(arguments)

        traceback = notice = lines

    script = tmp_path / "script.py"
    script.write_text("from mpi4py import MPI\nprint(1 // MPI.COMM_WORLD.rank)")
    sink, descriptors = Record(), os.listdir("/proc/self/fd")
    env = {**os.environ, **mpi_environment(tmp_path)}
    result = launch(JobSpec([str(script)], ranks=2, env=env), sink)
    assert (result.code, [rank.failed for rank in result.ranks]) == (1, [True, False])
    assert "ZeroDivisionError" in result.ranks[0].traceback
    assert (1, "stdout", [b"1\n"]) in sink.calls
    assert ([0], result.ranks[0].traceback) in sink.calls
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
