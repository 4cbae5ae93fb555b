"""What a State with blocks costs in time and memory. The first argument names the function."""

import contextlib
import gc
import os
import shutil
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from peaks import watch_memory
from turns import WORLD, by_turns

import paradev
from paradev.cli.bench_ranks import report
from paradev.diagnostics import tracing
from paradev.recovery.safe_points import protocol

MIB = 2**20


def new_state(mib: float, count: int = 64, **options: object) -> paradev.State:
    length = int(mib * MIB) // 8 // count
    blocks = paradev.Blocks(count, lambda key: np.arange(key, key + length, dtype=float))
    return paradev.State({"u": blocks}, **{"save_every": 10**9, **options})


def change_all(state: paradev.State) -> None:
    for key in state.u:
        state.u[key] = state.u[key] + 1


def safe_points(mib: str, least_seconds: str) -> None:
    """Times at least three whole intervals, each from one safe point's end to the next one's."""
    record, is_due, taken = tracing.safe_point, protocol.is_due, []

    @contextlib.contextmanager
    def timed(number: int) -> Iterator[None]:
        start = time.perf_counter()
        with record(number):
            yield
        taken.append((number, start, time.perf_counter()))

    tracing.safe_point = timed
    # The first two get their memory from the system, and the waits after them would take minutes.
    protocol.is_due = lambda *times: len(taken) < 3 or is_due(*times)
    state = new_state(float(mib), 16)
    for step in device.steps(state):
        with step:
            change_all(state)
            warm = taken[2:]
            if len(warm) > 3 and warm[-1][2] - warm[0][2] > float(least_seconds):
                step.stop()
    numbers, starts, ends = np.array(warm).T
    figures = {"first": taken[0][2] - taken[0][1], "cost": (ends - starts)[1:].mean()}
    report("", figures | {"interval": np.diff(ends).mean(), "steps": np.diff(numbers).mean()})


def struck(mib: str, victim: str) -> None:
    """Prints when its first step commits, and then the first after a loss.

    The member `victim` dies in step 3. With "host" the ranks wait there for the caller to strike,
    and with "none" the job ends.
    """
    state, size = new_state(float(mib)), device.size
    is_relaunched = os.environ["PARADEV_ATTEMPT"] != "0"
    for step in device.steps(state):
        with step:
            change_all(state)
            if is_over := is_relaunched or device.size < size or victim == "none":
                step.stop()
            elif step.number == 3 and victim == "host":
                print("WAITING", flush=True)
                time.sleep(120)
            elif step.number == 3 and victim == str(device.member):
                time.sleep(0.05)
                print("FAILED", time.monotonic(), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
        if step.committed and is_over:
            print("NOTICED", time.monotonic(), flush=True)


def memory(share: str, variant: str, folder: str) -> None:
    options = {
        "safe": {"safe_every": 1},  # so that every held copy is soon in use
        "unprotected": {"safe_every": 0},
        "saving": {"safe_every": 1, "checkpoint": folder, "save_every": 2},
    }[variant]
    peak, most = watch_memory(), 0.0
    state = new_state(float(share) * device.size, 16 * device.size, **options)
    for step in device.steps(state, 5):
        with step:
            change_all(state)
            most = max(most, peak())
    report("", {"shares": max(WORLD.allgather(max(most, peak()))) / float(share) / MIB})


def checkpoints(mib: str, rounds: str, folder: str) -> None:
    times: dict[str, list[float]] = {"save": [], "write": [], "resume": [], "read": []}
    shares = {"save": 0.0, "resume": 0.0}
    root = Path(folder, "round")

    def start() -> float:
        WORLD.Barrier()
        return time.perf_counter()

    def stop(name: str, began: float, peak: Callable[[], float] | None = None) -> None:
        times[name].append(max(WORLD.allgather(time.perf_counter() - began)))
        if peak:
            share = max(WORLD.allgather(peak())) * device.size / float(mib) / MIB
            shares[name] = max(shares[name], share)

    def save_both_ways() -> list[Path]:
        peak, state = watch_memory(), new_state(float(mib), checkpoint=root, safe_every=0)
        for step in device.steps(state, 1):
            with step:
                began = start()
        stop("save", began, peak)
        files, began = [root / f"plain-{key}" for key in state.u], start()
        for path, block in zip(files, state.u.values(), strict=True):
            with path.open("wb") as file:
                file.write(block)
                file.flush()
                os.fsync(file.fileno())
        stop("write", began)
        return files

    def resume() -> None:
        peak, began = watch_memory(), start()
        state = new_state(float(mib), checkpoint=root, safe_every=0)
        assert not list(device.steps(state, 1))
        stop("resume", began, peak)

    def read(files: list[Path]) -> None:
        began = start()
        blocks = [np.fromfile(path) for path in files]
        stop("read", began)
        del blocks

    for _ in range(int(rounds)):
        files = save_both_ways()
        gc.collect()
        resume()
        gc.collect()
        read(files)
        if device.rank == 0:
            shutil.rmtree(root)
            os.sync()  # so that neither side pays for deleting these files
    for ours, peer in ("save", "write"), ("resume", "read"):
        medians = {
            "paradev": statistics.median(times[ours]),
            "peer": statistics.median(times[peer]),
        }
        report(ours, medians | {"shares": shares[ours]})


def bookkeeping(count: str, seconds: str) -> None:
    """Steps on tiles of 4 cells, so that little but their number counts."""
    tiles = paradev.Tiles((int(count),), lambda key: np.arange(4.0))
    state = paradev.State({"u": tiles}, safe_every=0, save_every=10**9)
    steps = device.steps(state)

    def change_one(step: paradev.Step) -> None:
        key = next(iter(state.u))
        state.u[key] = state.u[key] + 1

    def pass_on(step: paradev.Step) -> None:
        step.exchange(state.u, {((i,), ((i + 1) % int(count),)): u for (i,), u in state.u.items()})

    def stepping(work: Callable[[paradev.Step], object]) -> Callable[[int], None]:
        def loop(repeats: int) -> None:
            for _ in range(repeats):
                with next(steps) as step:
                    work(step)

        return loop

    works = {
        "changes no block": lambda step: None,
        "changes one block on each rank": change_one,
        "changes every block": lambda step: change_all(state),
        "calls `step.sum`": lambda step: step.sum(lambda key: state.u[key], state.u),
        "calls `step.padded`": lambda step: step.padded(state.u, 1),
        "calls `step.exchange`": pass_on,
    }
    loops = {name: stepping(work) for name, work in works.items()}
    for loop in loops.values():
        loop(2)
    report("", by_turns(loops, float(seconds)))
    stepping(paradev.Step.stop)(1)
    next(steps, None)


with paradev.ParallelDevice(timeout=120) as device:
    globals()[sys.argv[1]](*sys.argv[2:])
