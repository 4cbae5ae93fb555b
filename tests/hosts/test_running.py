"""What holds for ranks on this host holds for those on others."""

import hashlib
import json
import os
import re
import shlex
import signal
import time

import pytest
from hosts.launching import assert_tidy, start, write
from jobs import PARADEV, Job, needs_mpich
from ranks.launching import COLLECTIVES, TESTS

from paradev.transport.peers import BLAS_VARIABLES

pytestmark = [pytest.mark.job, pytest.mark.hosts, pytest.mark.slow]

TOUR = """
    import glob, hashlib, json, os, socket, sys, threading
    from mpi4py import MPI
    from paradev.process.launch import tell_supervisor

    rank = MPI.COMM_WORLD.rank
    print(json.dumps({
        "host": socket.gethostname(),
        "size": MPI.COMM_WORLD.allreduce(1),
        "cwd": os.getcwd(),
        "arguments": sys.argv[1:],
        "input": hashlib.sha256(sys.stdin.buffer.read()).hexdigest(),
        "env": [os.getenv(name) for name in ("ODD", "ADDED", "OMP_NUM_THREADS", "HOSTNAME")],
        "has_config": "PARADEV_CONFIG" in os.environ,
        "setting": os.getenv("OMPI_MCA_mpi_yield_when_idle"),
        "plans": len(glob.glob(os.environ["TMPDIR"] + "/**/plan.json", recursive=True)),
    }))
    sys.stdout.buffer.write(b"\\t\\xff@paradev " + str(rank).encode() * 700_000 + b"\\n")
    print("no newline", end="", file=sys.stderr)
    MPI.COMM_WORLD.Barrier()
    if rank == 3:
        def tell(letter):
            tell_supervisor("traceback", text=(letter + '"\\u20ac') * 50_000 + "\\n")
        threads = [threading.Thread(target=tell, args=letter) for letter in "abc"]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        sys.exit(7)
    os._exit(0)
"""


@pytest.mark.parametrize("mpi", ["openmpi", pytest.param("mpich", marks=needs_mpich)])
def test_remote_ranks_get_and_give_what_local_ones_do(network, tmp_path, mpi):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfhost0 slots=2 # big\r\nhost1:1\r\nhost2\r\n")
    (tmp_path / "config.textproto").write_text("operation_timeout_in_ms: 90000")
    (tmp_path / "input").write_bytes(data := os.urandom(200_000))
    odd = "two\nlines, 'quotes' and $HOME"
    env = {"ODD": odd, "HOSTNAME": "front", **dict.fromkeys(BLAS_VARIABLES)}
    setting = ["--mca", "mpi_yield_when_idle", "true"] if mpi == "openmpi" else []
    words = ["--hostfile", "hosts", "-x", "ADDED=a=b", *setting, "--config", "config.textproto"]
    words += [write(tmp_path, TOUR), "--mca", "a b", ""]
    with (
        (tmp_path / "input").open() as stdin,
        start(network, tmp_path, *words, env=env, mpi=mpi, stdin=stdin) as job,
    ):
        result = job.finish()
    assert result.code == 7, result.stderr[-3000:]
    cores = len(os.sched_getaffinity(0))
    for rank, (host, ranks) in enumerate([("host0", 2), ("host0", 2), ("host1", 1), ("host2", 1)]):
        facts, long_line = result.lines(rank)
        facts = json.loads(facts)
        assert facts["env"].pop() != "front" or mpi == "mpich"  # Its launcher copies everything.
        assert facts == {
            "host": host,
            "size": 4,
            "cwd": str(tmp_path),
            "arguments": ["--mca", "a b", ""],
            "input": hashlib.sha256(b"" if rank else data).hexdigest(),
            "env": [odd, "a=b", str(max(1, cores // ranks))],
            "has_config": True,
            "setting": "true" if setting else None,
            "plans": 1,  # Its own host agent's, and none of another host.
        }
        assert long_line == "\t\udcff@paradev " + str(rank) * 700_000
        assert f"[{rank}] no newline\n" in result.stderr
    for letter in "abc":
        assert "[3] " + f'{letter}"\u20ac' * 50_000 + "\n" in result.stderr
    assert_tidy(network, "front", *network.hosts)


def test_the_conformance_suite_passes_on_uneven_hosts(network, tmp_path):
    names = "mismatch", "pairs", "properties", "split"
    files = [COLLECTIVES / f"test_{name}.py" for name in names]
    files.append(TESTS / "recovery" / "ranks" / "test_steps.py")
    words = ["--hosts", network.slots([2, 1, 1]), "-m", "pytest", "--with-mpi", "-q", "--tb=short"]
    for plugin in "cacheprovider", "hypothesispytest", "anyio", "xdist":
        words += ["-p", f"no:{plugin}"]
    words += [*files, "-k", "auto and not torch and not express"]
    with start(network, tmp_path, *words, env={"PYTEST_DEBUG_TEMPROOT": tmp_path}) as job:
        result = job.finish(timeout=900)
    assert result.code == 0, result
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == 4, result


def test_ranks_outlast_a_stopped_supervisor_but_not_a_killed_one(network, tmp_path):
    script = write(
        tmp_path,
        """
        import subprocess, time
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        try:
            print("ready")
            time.sleep(1000)
        except KeyboardInterrupt:
            print("interrupted")
            time.sleep(1000)
        """,
    )
    options = ["--hosts", "host0,host1", "--host-timeout", 5, "--grace", 1000]
    with start(network, tmp_path, *options, script) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGSTOP)
        time.sleep(6)  # Past the host timeout.
        job.signal(signal.SIGCONT)
        job.press_ctrl_c()
        job.wait_for("interrupted", 2)
        job.signal(signal.SIGKILL)
        assert "lost" not in job.finish().stderr
    assert_tidy(network, "front", *network.hosts)


def test_a_slow_reader_holds_back_a_remote_rank_and_loses_nothing(network, tmp_path):
    script = write(
        tmp_path,
        """
        import os, select
        os.set_blocking(1, False)
        count = 0
        while count < 20_000 and select.select([], [1], [], 1)[1]:
            os.write(1, b"%0999d\\n" % count)
            count += 1
        with open("count.partial", "w") as file:
            file.write(str(count))
        os.rename("count.partial", "count")
        """,
    )
    run = shlex.join([*PARADEV, "run", "--hosts", "host0", script])
    pipeline = f"{run} | (until [ -e count ]; do sleep 0.05; done; cat)"
    with Job([*network.on(), "sh", "-c", pipeline], env=network.env, cwd=tmp_path) as job:
        result = job.finish()
    count = int((tmp_path / "count").read_text())
    assert count < 2000
    assert [int(line) for line in result.lines(0)] == list(range(count))


def test_hosts_that_cannot_run_the_job_are_named_before_anything_runs(network, tmp_path):
    network.kill("host1")
    setup = 'cd "$TMPDIR"; mkdir mine; cd mine; echo "print(1)" >script.py; exec "$@"'
    command = [*network.on(), "sh", "-c", setup, "sh", *PARADEV, "run", "--hosts", "host0,host1"]
    with Job([*command, "script.py"], env=network.env, cwd=tmp_path) as job:
        result = job.finish()
    assert (result.code, result.stdout) == (2, ""), result
    assert f"cannot start on host0: {network.tmpdir}/mine does not exist there" in result.stderr
    assert "cannot start on host1: the launcher gave up" in result.stderr
    assert_tidy(network, "host0")


def test_two_names_for_one_host_are_refused(network, tmp_path):
    script = write(tmp_path, "print('ran')")
    with start(network, tmp_path, "--hosts", "localhost,host0,front", script) as job:
        result = job.finish()
    assert (result.code, result.stdout) == (2, ""), result
    assert "localhost and front both have the hostname front" in result.stderr
