"""Real ranks are killed at each point of a named save. The simulation tries every message."""

import json
import re

import pytest
from checkpoints.sharing import assert_tidy
from checkpoints.support import steps_in
from jobs import MPI, run_script

import paradev

pytestmark = pytest.mark.job

in_place = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI 5 survives a death")

SCRIPT = """
import json, os, pathlib, signal, sys
import numpy as np
import paradev
from paradev.checkpoints import folders, parts, store
from paradev.recovery import replicas

plan, victim, has_blocks, safe_every, least = json.loads(sys.argv[1])

def reach(point):
    # Point n of the plan strikes once, in the save of step 2n + 1.
    number, is_between = divmod(state.committed_steps - 1, 2)
    if is_between or plan[number : number + 1] != [point] or os.path.exists(f"struck-{number}"):
        return
    if device.rank == (device.size - 1 if victim == "last" else 0) or point in ("rename", "prune"):
        pathlib.Path(f"struck-{number}").touch()
        for pid in sorted(pids, key=os.getpid().__eq__) if victim == "all" else [os.getpid()]:
            os.kill(pid, signal.SIGKILL)

def watch(owner, name, before=None, after=None, only=lambda *_: True):
    def call(*arguments, function=getattr(owner, name), **options):
        if before and only(*arguments):
            reach(before)
        result = function(*arguments, **options)
        if after:
            reach(after)
        return result
    setattr(owner, name, call)

watch(replicas.Replicas, "save_by_name", "committed", "written")
watch(store, "write_checkpoint", after="file")
watch(parts.PartStore, "sees", only=lambda _, save: save.step, before="claim")
watch(parts, "_chunks", "part")
watch(folders.LocalFolder, "rename", "rename")
watch(folders.LocalFolder, "remove", "prune", only=lambda _, name: name.endswith("safetensors"))

def saved_step():
    loaded = paradev.load_checkpoint("run", "best")
    assert loaded["w"].tolist() == [loaded["best"], 2 * loaded["best"]]
    for key, block in loaded.get("u", {}).items():
        assert block.tolist() == [key * loaded["best"]]
    return loaded["best"]

with paradev.ParallelDevice(timeout=60) as device:
    pids = device.all_gather(os.getpid(), parts=True) if victim == "all" else []
    fields = {"w": np.zeros(2), "best": 0}
    fields |= {"u": paradev.Blocks(6, lambda key: np.zeros(1))} if has_blocks else {}
    state = paradev.State(fields, per_rank={"n": 0}, checkpoint="run", safe_every=safe_every)
    for step in device.steps(state, min_ranks=least):
        with step:
            if state.best and device.rank == 0:
                assert saved_step() >= state.best
                print("saved", saved_step(), flush=True)
            state.w, state.n = state.w + [1, 2], state.n + 1
            for key in state.u if has_blocks else ():
                state.u[key] = state.u[key] + key
            if step.number % 2 == 0:
                state.best = step.number + 1
                if device.rank == device.size - 1:
                    step.save("best")
            if step.number == 2 * len(plan) - 1:
                step.stop(final=True)
        if step.committed and device.rank == 0:
            assert saved_step() >= state.best
        reach("after")
"""


def run(tmp_path, ranks, options, plan, victim, has_blocks=False, safe_every=0, min_ranks=1):
    """Gives the members whose values the last save has."""
    terms = json.dumps([plan, victim, has_blocks, safe_every, min_ranks])
    result = run_script(tmp_path, SCRIPT, ranks, options=options, args=[terms])
    assert result.code == 0, result
    assert "AssertionError" not in result.stderr, result
    assert len(list(tmp_path.glob("struck-*"))) == len(plan), result
    seen = [int(step) for step in re.findall(r"saved (\d+)", result.stdout)]
    assert sorted(set(seen)) == list(range(1, 2 * len(plan), 2)), result
    seen = [int(line.split()[1]) for line in result.lines(0)]
    assert seen == sorted(seen), result
    folder, last = tmp_path / "run", 2 * len(plan) - 1
    assert steps_in(folder / "named-best") == [last], result
    if has_blocks:
        assert_tidy(folder / "named-best")
    best = paradev.load_checkpoint(folder, "best")
    assert best["best"] == paradev.load_checkpoint(folder)["best"] == last
    return best["n"]


@in_place
def test_the_best_state_outlives_a_rank_0_that_dies_at_any_point(tmp_path):
    plan = ["committed", "file", "prune", "after"]
    assert run(tmp_path, 3, ["--spares=2"], plan, "first").keys() == {3, 4}


@in_place
@pytest.mark.slow
def test_a_replay_makes_the_save_of_lost_blocks_and_undoes_no_later_one(tmp_path):
    plan = ["committed", "claim", "part", "written"]
    assert run(tmp_path, 3, ["--spares=2"], plan, "last", True, safe_every=99) == {0: 7, 1: 7}


@pytest.mark.slow
def test_a_save_holds_when_all_ranks_die_and_has_the_values_of_all(tmp_path):
    plan = ["after", "rename", "prune"]
    assert run(tmp_path, 2, ["--restarts=3"], plan, "all", True, safe_every=3) == {0: 5, 1: 5}


@pytest.mark.slow
def test_a_restart_makes_a_save_whole_that_lacked_a_lost_rank(tmp_path):
    own = run(tmp_path, 2, ["--restarts=1"], ["committed"], "last", min_ranks=2)
    assert own == {0: 1, 1: 1}


@in_place
@pytest.mark.slow
def test_a_retry_keeps_the_values_of_a_rank_that_died_once_they_were_sent(tmp_path):
    assert run(tmp_path, 2, [], ["written"], "last") == {0: 1, 1: 1}
