"""Real kills and restarts of jobs with safe points. The simulation tries every moment."""

import json
import re

import pytest
from jobs import MPI, needs_mpich, run_script

pytestmark = pytest.mark.job

in_place = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI 5 survives a death")

HEAD = """
    import json, os, signal
    import numpy as np
    import paradev

    def die_if(condition):
        if condition:
            os.kill(os.getpid(), signal.SIGKILL)

    def make(key):
        return np.arange(key + 1) + 1

    def advance(step, state):
        for key in state.u:
            state.u[key] = np.append(state.u[key] * 3 % 1009, state.x)
        state.x = int(step.sum(lambda key: state.u[key].sum(), state.u)) % 1013

    def tell(**facts):
        if device.rank == 0:
            print(json.dumps(facts), flush=True)

    attempt = int(os.environ["PARADEV_ATTEMPT"])
    device = paradev.ParallelDevice()
"""

SOLVE = """
    fields = {{"u": paradev.Blocks(5, make), "x": 1}}
    state = paradev.State(fields, per_rank={{"seen": []}}, {options})
    steps = []
    for step in device.steps(state, 10):
        with step:
            advance(step, state)
            state.seen.append(step.number)
        if step.committed:
            steps.append(-step.number if step.is_replay else step.number)
    tell(x=state.x, steps=steps, seen=device.all_gather(state.seen, parts=True))
"""


def expected(steps, x=1):
    blocks = [list(range(1, key + 2)) for key in range(5)]
    for _ in range(steps):
        blocks = [[item * 3 % 1009 for item in block] + [x] for block in blocks]
        x = sum(map(sum, blocks)) % 1013
    return x


def run(tmp_path, script, ranks, *options, faults=(), code=0, **more):
    options = [*options, *(f"--fault=kill:{fault}" for fault in faults)]
    result = run_script(tmp_path, HEAD + script, ranks, options=options, **more)
    assert result.code == code, result
    return [json.loads(line.partition(" ")[2]) for line in result.stdout.splitlines()], result


@in_place
def test_survivors_and_a_spare_go_back_together_whenever_a_rank_dies(tmp_path):
    faults = "rank=0,step=5", "rank=2,redistribution=1,midway", "rank=3,safe_point=4,midway"
    script = SOLVE.format(options="safe_every=3")
    [told], result = run(tmp_path, script, 4, "--spares=1", faults=faults)
    assert told["x"] == expected(10), result
    assert told["steps"] == [0, 1, 2, 3, 4, -3, -4, 5, -3, -4, -5, 6, 7, 8, 9], result
    assert told["seen"] == [list(range(10)), list(range(3, 10))], result
    assert "goes back to the safe point of step 3, and replays 2 steps" in result.stderr


@in_place
def test_without_safe_points_lost_blocks_come_from_the_checkpoint_or_are_named(tmp_path):
    script = SOLVE.format(options="safe_every=0, checkpoint='run', save_every=4")
    _, result = run(tmp_path, script, 2, faults=["rank=1,step=2"], code=1)
    assert re.search(r"DataLossError: .* state.u is gone: 3, 4\. No checkpoint", result.stderr)

    [told], result = run(tmp_path, script, 2, faults=["rank=1,step=9"])
    assert (told["x"], told["seen"]) == (expected(10), [list(range(10))]), result
    assert "goes back to the checkpoint of step" in result.stderr


@in_place
def test_a_checkpoint_is_preferred_to_the_older_safe_point_of_a_resize(tmp_path):
    script = """
    held = paradev.process.vault.connect()
    held.is_elastic, held._pause[0] = True, not held.launch
    """
    script += SOLVE.format(options="safe_every=0, checkpoint='run', save_every=4")
    [told], result = run(tmp_path, script, 2, faults=["rank=1,step=9"])
    assert told["x"] == expected(10), result
    assert "goes back to the checkpoint of step" in result.stderr


@in_place
@pytest.mark.parametrize("safe_every", [0, 9])
def test_a_value_that_the_checkpoint_lacked_is_never_of_a_later_step(tmp_path, safe_every):
    script = f"""
    for count, new in (1, {{}}), (5, {{"new": []}}):
        fields, own = {{"u": paradev.Blocks(5, make), "x": 1}}, {{"old": 0}} | new
        state = paradev.State(fields, per_rank=own, checkpoint="run", safe_every={safe_every})
        for step in device.steps(state, count):
            with step:
                if new:
                    state.new.append(step.number)
    tell(new=state.new)
    """
    told, result = run(tmp_path, script, 2, faults=["rank=1,step=3"], code=int(not safe_every))
    if safe_every:
        assert told == [{"new": [1, 2, 3, 4]}], result
    else:
        assert re.search(r"DataLossError: .* step 1, which has no state.new", result.stderr), result


@needs_mpich
def test_mpich_resumes_from_memory_with_every_members_own_values(tmp_path):
    faults = "rank=1,step=5", "rank=0,step=8"
    script = SOLVE.format(options="safe_every=3")
    [told], result = run(tmp_path, script, 3, "--restarts=2", faults=faults, mpi="mpich")
    assert told == {"x": expected(10), "steps": [-6, -7, 8, 9], "seen": [list(range(10))] * 3}
    assert re.search(r"safe point.* 3\b.* 2 steps", result.stderr), result


def test_each_loop_of_a_sweep_resumes_from_its_own_safe_point(tmp_path):
    script = """
    def loop(state, count, dies_at=None):
        steps = []
        for step in device.steps(state, count):
            with step:
                die_if(attempt == 0 and step.number == dies_at)
                advance(step, state)
                if count is None and step.number == 4:
                    step.stop()
            steps.append(step.number)
        tell(attempt=attempt, x=state.x, steps=steps)

    def new(x, **options):
        return paradev.State({"u": paradev.Blocks(5, make), "x": x}, **options)

    loop(new(1, safe_every=2), None)
    loop(new(2, safe_every=0), 2)
    state = new(3, safe_every=4, checkpoint="run", save_every=3)
    loop(state, 2)
    loop(state, 9, dies_at=7)
    """
    told, result = run(tmp_path, script, 1, "--restarts=1")
    assert [(each["x"], each["steps"]) for each in told if each["attempt"]] == [
        (expected(5, 1), []),
        (expected(2, 2), [0, 1]),
        (expected(2, 3), []),
        (expected(9, 3), told[-1]["steps"]),
    ], result
    assert told[-1]["steps"] in ([6, 7, 8], [4, 5, 6, 7, 8]), result  # The save may be cut short.
    assert "safe_every" in result.stderr, result


@in_place
def test_a_replay_ends_where_the_loop_was_stopped_and_sends_its_messages_anew(tmp_path):
    script = """
    state = paradev.State({"u": paradev.Blocks(5, make), "x": 1, "got": []}, safe_every=100)
    for step in device.steps(state):
        with step:
            advance(step, state)
            if step.number:
                state.got.append(device.recv(device.rank))
            device.send(step.number, device.rank)
            if step.number == 3 and not step.is_replay:
                step.stop()
    tell(x=state.x, got=state.got, last=device.recv(device.rank))

    die_if(device.rank == 1)
    device.agree(True)
    device.shrink()
    tell(sum=sum(int(block.sum()) for block in state.u.gather().values()) % 1013)
    """
    told, result = run(tmp_path, script, 3, faults=["rank=0,safe_point=2"])
    assert told == [{"x": expected(4), "got": [0, 1, 2], "last": 3}, {"sum": expected(4)}], result


@in_place
@pytest.mark.slow
def test_a_model_its_optimiser_and_a_stream_go_back_and_resume(tmp_path):
    pytest.importorskip("torch")
    script = """
    import torch
    from paradev.torch import StepStream

    def train(faults, grows=False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        fields = {"model": model, "optimizer": torch.optim.Adam(model[0].parameters(), 0.1)}
        fields |= {"stream": StepStream(range(99)), "u": paradev.Blocks(5, make), "x": 1}
        state = paradev.State(fields, safe_every=3)
        for step in device.steps(state, 9):
            with step:
                die_if((attempt, device.member, step.number) in faults)
                advance(step, state)
                rows = torch.tensor(state.stream.take(step, 6)).float().reshape(3, 2) ** 2
                (model(rows) ** 3).sum().backward()
                state.optimizer.step()
                if step.number == 4:
                    model.eval()
                if step.number == 4 and grows:
                    state.optimizer.add_param_group({"params": model[1].parameters()})
        return [tensor.tolist() for tensor in model.state_dict().values()]

    clean, struck = train([]), train([(0, 1, 5), (0, 0, 7)])
    tell(clean=[clean, train([], grows=True)], struck=[struck, train([(1, 1, 5)], grows=True)])
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    [told], result = run(tmp_path, script, 2, "--restarts=1", env=env)
    assert told["struck"] == told["clean"], result
    assert result.stderr.count("goes back to the safe point of step 3") == 2, result
    assert re.search(r"safe point.* 6\b", result.stderr), result
