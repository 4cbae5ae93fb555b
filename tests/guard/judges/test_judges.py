"""What others wrote for mpi4py does under `--guard` what it does without. See judges.mk."""

import json
from pathlib import Path

import mpi4py
import numpy as np
import pytest
from diagnostics.traces import read
from jobs import start_program

HERE = Path(__file__).parent
FETCHED = HERE.parents[2] / "build" / "judges"
SUITE = FETCHED / f"mpi4py-{mpi4py.__version__}" / "test"
# Collectives, point-to-point, requests, communicators and topologies, and what else reaches them.
MODULES = "cco_*", "p2p_*", "request", "grequest", "comm", "comm_*"
MODULES += "attributes", "errhandler", "exceptions", "msgspec", "msgzero", "objmodel", "op"
MODULES += "pickle", "subclass", "threads", "util_pkl5"

pytestmark = [
    pytest.mark.job,
    pytest.mark.slow,
    pytest.mark.skipif(not FETCHED.exists(), reason="`make judges` has not fetched them"),
]


def run(folder, program, ranks, *options):
    env = {"PYTHONPATH": FETCHED / "libraries", "MPLCONFIGDIR": FETCHED / "matplotlib"}
    with start_program(folder, program, ranks, env=env, options=options) as job:
        result = job.finish(timeout=900)
    assert result.code == 0, f"{result.stdout[-2000:]}\n{result.stderr[-6000:]}"
    return result


def run_suite(folder, names, ranks, *options):
    run(folder, [HERE / "suite.py", SUITE, *names], ranks, *options)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_the_suite_of_mpi4py_passes_as_it_does_without_the_guard(tmp_path):
    files = [sorted(SUITE.glob(f"test_{pattern}.py")) for pattern in MODULES]
    assert all(files), f"{SUITE} lacks some of {MODULES}"
    guarded = run_suite(tmp_path, [file.stem for some in files for file in some], 2, "--guard")
    others = set()
    for rank in guarded:
        assert rank["caught"] == [True, True, True]
        assert list(rank["outcomes"].values()).count("passed") > 1000
        others |= {test for test, outcome in rank["outcomes"].items() if outcome != "passed"}

    # The suite skips what an MPI lacks. Only those tests need a second run.
    for rank, plain in zip(guarded, run_suite(tmp_path, sorted(others), 2), strict=True):
        assert plain["caught"] == [False, False]
        assert {test: rank["outcomes"][test] for test in others} == plain["outcomes"]


@pytest.mark.parametrize(
    ("program", "calls", "tolerance"),
    [
        # Sums may be added in another order.
        ("inversion.py", {"Allreduce", "Allgather", "Allgatherv", "allgather", "Recv"}, 1e-10),
        ("sampling.py", {"Mprobe"}, 0),
    ],
    ids=["pylops-mpi", "emcee"],
)
def test_a_real_program_gives_the_same_results(tmp_path, program, calls, tolerance):
    plain = run(tmp_path, [HERE / program], 3)
    guarded = run(tmp_path, [HERE / program], 3, "--guard", "--trace", "trace.json")
    events = read(tmp_path / "trace.json")
    assert plain.lines(0)
    for rank in range(3):
        assert {event["name"].split()[0] for event in events if event["rank"] == rank} >= calls
        for line, expected in zip(guarded.lines(rank), plain.lines(rank), strict=True):
            for found, numbers in zip(json.loads(line), json.loads(expected), strict=True):
                np.testing.assert_allclose(found, numbers, rtol=0, atol=tolerance)
