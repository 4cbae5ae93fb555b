"""Jobs with blocks in which a rank is killed inside a save, and the next goes on from there."""

import json

from jobs import run_script

_SCRIPT = """
import json, os, signal, sys
import numpy as np
import paradev
from paradev.checkpoints import folders, parts

location, count, victim, point, fatal_step = json.loads(sys.argv[1])

def expected(key, steps):
    block = np.arange(40_000.0) + key
    for number in range(steps):
        block = block * 1.5 + number if number % 3 == key % 4 else block
    return block

def die_before(owner, name, is_due):
    function = getattr(owner, name)
    def call(*arguments, **options):
        if is_due(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)
    setattr(owner, name, call)

def die_inside_a_part(records, chunks=parts._chunks):
    for number, chunk in enumerate(chunks(records)):
        yield chunk
        if number and saving[-1] == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

with paradev.ParallelDevice(timeout=60) as device:
    saving, folder = [], type(folders.folder_at(location))
    die_before(parts.PartStore, "sees", lambda _, save: saving.append(save.step))
    if victim in (device.member, None):
        is_due = lambda *_: saving[-1:] == [fatal_step]
        if point == "claim":
            die_before(parts.PartStore, "sees", lambda _, save: save.step == fatal_step)
        elif point == "part":
            parts._chunks = die_inside_a_part
        elif point == "manifest":
            die_before(folder, "rename", is_due)
        elif point == "pruning":
            die_before(folder, "remove", lambda _, name: is_due() and name.endswith(".part"))
    blocks = paradev.Blocks(12, lambda key: expected(key, 0))
    state = paradev.State({"u": blocks}, checkpoint=location, save_every=2, keep=1)
    first = None
    for step in device.steps(state, count=count):
        if first is None:
            first = step.number
            assert all(np.array_equal(state.u[key], expected(key, first)) for key in state.u)
            device.rank or print("resumed", first, flush=True)
        with step:
            for key in state.u:
                if step.number % 3 == key % 4:
                    state.u[key] = state.u[key] * 1.5 + step.number
    assert all(np.array_equal(state.u[key], expected(key, count)) for key in state.u)
"""


def run_until(tmp_path, location, ranks, count, victim=None, point=None, fatal_step=None):
    """Gives the step that the job began with. With no `victim`, it is whoever reaches `point`."""
    arguments = [json.dumps([str(location), count, victim, point, fatal_step])]
    result = run_script(tmp_path, _SCRIPT, ranks, "mpirun", args=arguments, tidy=not point)
    assert bool(result.code) == bool(point), result
    assert "AssertionError" not in result.stderr, result
    assert "falling back" not in result.stderr, result
    return int(result.stdout.partition("resumed ")[2].split()[0])


def survive(tmp_path, location, ranks, count, victim, point, fatal_step):
    """Runs a job that goes on in place, and whose survivors check their blocks at its end."""
    arguments = [json.dumps([str(location), count, victim, point, fatal_step])]
    result = run_script(tmp_path, _SCRIPT, ranks, args=arguments)
    assert result.code == 0, result
    assert "blocks were lost" in result.stderr, result
