"""A small training job for these tests, whose result plain numpy can work out."""

import json
import textwrap

import numpy as np
import pytest
from jobs import start_script

# pytest-mpi would skip a case whose id is "mpi".
both_transports = pytest.mark.parametrize(
    "transport", ["auto", pytest.param("mpi", marks=pytest.mark.slow)], ids=["memory", "messages"]
)

_SCRIPT = """
import json, os, signal, sys, time
import numpy as np
import paradev

def die_if(condition):
    if condition:
        signal.raise_signal(signal.SIGKILL)

options = json.loads(sys.argv[1])
with paradev.ParallelDevice(**options["device"]) as device:
    state = paradev.State(
        {"w": np.arange(5.0) + device.member, "rng": np.random.default_rng(7)},
        per_rank={"draws": [], "own_rng": np.random.default_rng(device.member)},
        **options["state"],
    )
    exec(options["before"])
    numbers, sizes = [], []
    for step in device.steps(state, **options["steps"]):
        with step:
            state.draws.append(int(state.own_rng.integers(1000)))
            noise = state.rng.random()
            exec(options["inside"])
            total = step.sum(lambda shard: np.sin(state.w + shard), range(4))
            state.w = state.w + noise * total
        if step.committed:
            numbers.append(step.number)
            sizes.append(device.size)
            exec(options["after"])
    found = {"w": state.w.tolist(), "draws": state.draws, "numbers": numbers, "sizes": sizes}
    print("report", json.dumps(found))
"""


def expected_weights(count):
    w, rng = np.arange(5.0), np.random.default_rng(7)
    for _ in range(count):
        a, b, c, d = (np.sin(w + shard) for shard in range(4))
        w = w + rng.random() * ((a + b) + (c + d))
    return w.tolist()


def expected_draws(member, count):
    rng = np.random.default_rng(member)
    return [int(rng.integers(1000)) for _ in range(count)]


def start(tmp_path, ranks, *flags, count=8, device=(), state=(), steps=(), job=(), **code):
    """`flags` go to the launcher. `code` runs `before` the loop, `inside` a step or `after` one."""
    options = {"device": dict(device), "state": dict(state), "steps": dict(steps, count=count)}
    options |= {at: textwrap.dedent(code.pop(at, "")) for at in ("before", "inside", "after")}
    assert not code
    arguments = [json.dumps(options)]
    return start_script(tmp_path, _SCRIPT, ranks, args=arguments, options=flags, **dict(job))


def train(*arguments, **options):
    with start(*arguments, **options) as job:
        result = job.finish()
    assert "never fired" not in result.stderr, result
    return result


def reports(result, members, count=8):
    """Checks that just these members finished, with the right weights."""
    assert result.code == 0, result
    found = {
        member: json.loads(line.removeprefix("report "))
        for member in range(8)
        for line in result.lines(member)
        if line.startswith("report ")
    }
    assert list(found) == members, result
    for report in found.values():
        assert report["w"] == expected_weights(count), result
    return found
