"""Times gradients against HIPS autograd and hand-written numpy, taking turns in one run."""

import argparse
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import autograd
import autograd.numpy
import autograd.scipy.special
import numpy as np
import threadpoolctl

import paradev

BATCH_SIZE, PIXELS, HIDDEN, CLASSES = 100, 64, 64, 10  # as in mpirun_examples/train_digits.py
TURN_SECONDS = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--chain", type=int, default=100_000, help="how many ops the chain has")
    return parser.parse_args()


def digits_loss(numpy: Any, logsumexp: Any) -> Callable[..., Any]:
    def loss(weights: Any, images: Any, labels: Any) -> Any:
        hidden = numpy.tanh(images @ weights["w1"] + weights["b1"])
        scores = hidden @ weights["w2"] + weights["b2"]
        return logsumexp(scores, axis=1).sum() - (labels * scores).sum()

    return loss


def by_hand(weights: Any, images: Any, labels: Any) -> Any:
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    scores = hidden @ weights["w2"] + weights["b2"]
    scores = scores - scores.max(axis=1, keepdims=True)
    log_chances = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    d_scores = np.exp(log_chances) - labels
    d_hidden = (d_scores @ weights["w2"].T) * (1 - hidden * hidden)
    gradients = {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_scores,
        "b2": d_scores.sum(axis=0),
    }
    return -(labels * log_chances).sum(), gradients


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def contest(rivals: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    repeats = {name: 1 + int(TURN_SECONDS / seconds(work)) for name, work in rivals.items()}
    turns = [{n: seconds(work, repeats[n]) for n, work in rivals.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in rivals}


def digits_rivals(device: paradev.ParallelDevice) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    shapes = {"w1": (PIXELS, HIDDEN), "b1": HIDDEN, "w2": (HIDDEN, CLASSES), "b2": CLASSES}
    weights = {name: rng.normal(0, 0.125, shape) for name, shape in shapes.items()}
    labels = np.eye(CLASSES)[rng.integers(CLASSES, size=BATCH_SIZE)]
    arrays = weights, rng.random((BATCH_SIZE, PIXELS)), labels
    tensors = device.mirror(arrays)
    eager = paradev.value_and_grad(digits_loss(np, paradev.logsumexp))
    traced = paradev.function(eager)
    peer = autograd.value_and_grad(digits_loss(autograd.numpy, autograd.scipy.special.logsumexp))
    rivals = {
        "eager": lambda: eager(*tensors),
        "autograd": lambda: peer(*arrays),
        "traced": lambda: traced(*tensors),
        "by hand": lambda: by_hand(*arrays),
    }
    for work in rivals.values():
        for name, expected in by_hand(*arrays)[1].items():
            np.testing.assert_allclose(work()[1][name], expected, atol=1e-10)
    return rivals


def chain(x: Any, length: int) -> Any:
    for _ in range(length // 2):
        x = np.sin(x) + 0.01
    return x


def kept_fraction(x: Any, length: int) -> float:
    """Of a tape's memory, once it has been used and while it still exists."""
    gc.disable()
    tracemalloc.start()
    with paradev.GradientTape() as tape:
        y = chain(tape.watch(x), length)
    tape.gradient(y, x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.enable()
    return kept / peak


def main() -> None:
    arguments = parse_arguments()
    length, tenth = arguments.chain, arguments.chain // 10
    with paradev.ParallelDevice() as device, threadpoolctl.threadpool_limits(1):
        times = contest(digits_rivals(device), arguments.rounds)
        x, slope = device.tensor(1.0), paradev.grad(chain)
        chains = contest({"long": lambda: slope(x, length), "short": lambda: slope(x, tenth)}, 3)
        kept = kept_fraction(x, length)

    def row(work: str, ours: float, peer: str, theirs: float, target: str) -> None:
        figures = f"{ours * 1e6:,.1f} µs | {peer}, {theirs * 1e6:,.1f} µs | {ours / theirs:.2f}"
        print(f"| {work} | {figures} | {target} |")

    print("| Work | paradev | Against | Ratio | Target |\n|---|---|---|---|---|")
    digits = "an eager gradient of the digits network"
    row(digits, times["eager"], "HIPS autograd", times["autograd"], "1 at most")
    row("the same, traced", times["traced"], "numpy by hand", times["by hand"], "1.2 at most")
    long, short = chains["long"] / length, chains["short"] / tenth
    row(f"a chain of {length:,} ops, for each op", long, f"one of {tenth:,}", short, "about 1")
    print(f"| its tape's memory after use | {kept:.1%} of the peak | | | freed |")


if __name__ == "__main__":
    main()
