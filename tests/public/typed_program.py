"""What a user's type checker must know. It is checked by test_types.py, and never run."""

from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import paradev

Vector = NDArray[np.float64]


def loss(weights: Vector, scale: float) -> float:
    return float(scale * np.sum(weights**2))


def collectives(device: paradev.ParallelDevice, x: Vector) -> None:
    assert_type(device.rank, int)
    assert_type(device.all_reduce(x), Vector)
    assert_type(device.all_reduce(float(x[0]), op="max"), float)
    assert_type(device.all_reduce({"x": x}), dict[str, Vector])
    assert_type(device.all_reduce(x, "max", in_place=True), Vector)
    assert_type(device.all_reduce((0.5, device.rank), max), tuple[float, int])
    assert_type(device.scan(device.rank, exclusive=True), int)
    assert_type(device.scan(device.rank, "mean"), float)
    assert_type(device.scan(x, "min"), Vector)
    assert_type(device.scan(x, np.maximum, exclusive=True), Vector | None)
    assert_type(device.broadcast(x, out=x), Vector)
    assert_type(device.all_gather(x, parts=True, out=[x]), list[Vector])
    assert_type(device.shard(x), paradev.ParallelTensor)
    device.all_reduce(x, operation="max")  # type: ignore[call-overload]


def pending(device: paradev.ParallelDevice, x: Vector, waits: bool) -> None:
    total, anyone = device.all_reduce(x, wait=False), device.recv_any(wait=False)
    assert_type(total.join(), Vector)
    assert_type(anyone.join()[0], int)
    assert_type(device.reduce(x, wait=False).join(), Vector | None)
    assert_type(device.all_gather(x, parts=True, wait=False).join(), list[Vector])
    assert_type(device.barrier(wait=False), paradev.PendingOp[None])
    started: paradev.PendingOp = device.send(x, 0, wait=False)
    assert_type(paradev.join_any([total, anyone, started]), int)
    device.broadcast(x, wait=waits)


def gradients(weights: Vector) -> None:
    assert_type(paradev.grad(loss)(weights, 2.0), Vector)
    assert_type(paradev.value_and_grad(loss)(weights, 2.0), tuple[float, Vector])
    paradev.grad(loss)(weights, "twice")  # type: ignore[arg-type]


def steps(device: paradev.ParallelDevice, state: paradev.State, x: Vector) -> None:
    def part(rows: NDArray[np.intp]) -> Vector:
        return x[rows]

    for step in device.steps(state, count=3):
        assert_type(step, paradev.Step)
        assert_type(step.number, int)
        assert_type(step.sum(part, step.shards(len(x), batch_size=4, count=2)), Vector)
