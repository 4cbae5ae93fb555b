"""A step, a save and a resume, with a State of a usual size and with one of ten times that."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np

import paradev
from paradev.cli.bench_ranks import WORLD, contest, report

SCALES = {"usual": 1, "tenfold": 10}
PARTS: dict[str, Callable[[int], object]] = {
    "100 arrays of 80 kB": lambda n: [np.full(10_000, float(i)) for i in range(100 * n)],
    "a history of 20,000 floats": lambda n: [i / 7 for i in range(20_000 * n)],
    "a history of 2,000 dicts": lambda n: [{"step": i, "loss": i / 7} for i in range(2000 * n)],
}


def advance(state: paradev.State, step: paradev.Step) -> None:
    with step:
        state.w = state.w + 1
        state.parts.append(state.parts.pop())


def stepper(parts: object, **options: object) -> Callable[[], None]:
    """Each call makes one step. The save that follows one is waited for by the next."""
    state = paradev.State({"w": np.zeros(100), "parts": parts}, **options)
    steps = device.split(0).steps(state)
    return lambda: advance(state, next(steps))


def resume(parts: object, folder: str) -> None:
    state = paradev.State({"w": np.zeros(100), "parts": parts}, checkpoint=folder)
    for step in device.steps(state, count=1):
        advance(state, step)


with paradev.ParallelDevice() as device, tempfile.TemporaryDirectory() as own:
    folders = (f"{WORLD.bcast(own)}/{number}" for number in itertools.count())
    for name, make in PARTS.items():
        steps, saves, resumes = {}, {}, {}
        for size, scale in SCALES.items():
            steps[size] = stepper(make(scale), save_every=10**9)
            saves[size] = stepper(make(scale), save_every=1, checkpoint=next(folders))
            resumes[size] = partial(resume, make(scale), next(folders))
        report(f"a step, {name}", contest(steps))
        report(f"a step and its save, {name}", contest(saves, rounds=5))
        report(f"a new State and its resume, {name}", contest(resumes, rounds=5))
    WORLD.Barrier()
