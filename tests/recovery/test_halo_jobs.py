"""`step.padded` and `step.exchange` in whole jobs, and the examples that are built on blocks."""

import hashlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import MPI, needs_mpich, run_script, start_program
from ranks.launching import assert_all_pass
from recovery.training import both_transports

pytestmark = pytest.mark.job

EXAMPLES = Path(__file__).parents[2] / "mpirun_examples"
survives_kills = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")


@pytest.mark.parametrize("ranks", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_on_other_numbers_of_ranks(tmp_path, ranks):
    tests = Path(__file__).with_name("ranks") / "test_halos.py"
    assert_all_pass(tmp_path, ranks, tests, "-k", "whole or order or neighbours")


@survives_kills
@both_transports
def test_a_death_within_either_call_costs_no_step(tmp_path, transport):
    source = f"""
        import os, numpy as np, paradev
        from paradev.collectives.call import Call

        def move(call, *streams, real=Call.move):
            if (call.kind, device.member) in doomed and state.committed_steps == 3:
                os._exit(1)
            real(call, *streams)

        Call.move, doomed = move, [("step.padded", 0), ("step.exchange", 2)]
        whole = np.arange(12.0) ** 2
        state = paradev.State({{"u": paradev.Tiles((6,), lambda key: whole[2 * key[0] :][:2])}})
        with paradev.ParallelDevice(transport={transport!r}) as device:
            for step in device.steps(state, 6):
                with step:
                    padded = step.padded(state.u, 1, "wrap")
                    moved = {{((i,), (5 - i,)): u[:-2] - u[2:] for (i,), u in padded.items()}}
                    for key, inbox in step.exchange(state.u, moved).items():
                        [state.u[key]] = inbox.values()
            print(state.u.gather().tolist(), device.size)
    """
    whole = np.arange(12.0) ** 2
    for _ in range(6):
        whole = (np.roll(whole, 1) - np.roll(whole, -1)).reshape(6, 2)[::-1].ravel()
    result = run_script(tmp_path, source, 3)
    assert (result.code, result.lines(1)) == (0, [f"{whole.tolist()} 1"]), result


def run_example(tmp_path, program, ranks=1, options="", mpi=MPI):
    name, *arguments = program.split()
    words = [EXAMPLES / name, *arguments], ranks, "paradev" if ranks > 1 else "python"
    with start_program(tmp_path, *words, options=options.split(), mpi=mpi) as job:
        result = job.finish()
    assert result.code == 0, result
    assert "never fired" not in result.stderr, result
    return result


def hashes(result):
    return re.findall(r"hash: (\w+)", result.stdout)


@pytest.fixture(scope="module")
def hash_of_numpy():
    rng = np.random.default_rng
    u = np.block([[rng((i, j)).random((128, 128)) for j in range(4)] for i in range(4)])
    for _ in range(200):
        p = np.pad(u, 1)
        u = 0.2 * (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])
    return hashlib.sha256(u).hexdigest()[:16]


@pytest.mark.parametrize(
    ("ranks", "options", "mpi"),
    [
        pytest.param(1, "", MPI, id="alone"),
        pytest.param(
            *(4, "--fault kill:rank=0,step=40 --fault kill:rank=2,step=90", MPI),
            marks=[survives_kills, pytest.mark.slow],
            id="in place",
        ),
        pytest.param(
            *(4, "--restarts 2 --fault kill:rank=1,step=40", "mpich"),
            marks=[needs_mpich, pytest.mark.slow],
            id="by a restart",
        ),
    ],
)
def test_heat_prints_the_hash_of_numpy(tmp_path, hash_of_numpy, ranks, options, mpi):
    result = run_example(tmp_path, "heat.py", ranks, options, mpi)
    assert hashes(result) == [hash_of_numpy], result
    assert re.findall(r"step (\d+): heat", result.stdout) == ["0", "100"], result


@survives_kills
@pytest.mark.slow
def test_kmeans_finds_the_costs_of_numpy_and_one_hash(tmp_path):
    runpy.run_path(EXAMPLES / "kmeans.py")["write_sample"](tmp_path / "points", 5)
    alone = run_example(tmp_path, "kmeans.py points")
    struck = run_example(tmp_path, "kmeans.py points", 3, "--fault kill:rank=0,step=2")
    assert hashes(alone) == hashes(struck) != []

    points = np.concatenate([np.load(file) for file in sorted(tmp_path.glob("points/*"))])
    centres, costs = points[:8], re.findall(r"cost ([\d.]+)", alone.stdout)
    assert len(costs) > 2
    for cost in costs:
        distances = np.square(points[:, None] - centres).sum(axis=2)
        assert float(cost) == pytest.approx(distances.min(axis=1).sum(), abs=0.1)
        centres = [points[distances.argmin(axis=1) == n].mean(axis=0) for n in range(8)]
