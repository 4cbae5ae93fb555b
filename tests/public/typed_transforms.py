"""What a user's type checker knows. test_types.py gives this file to mypy, and nothing runs it."""

from typing import assert_type

import paradev
from paradev import Graph, ParallelTensor

Weights = dict[str, ParallelTensor]


def loss(weights: Weights, x: ParallelTensor, *, scale: float = 1.0) -> ParallelTensor:
    return x


def loss_and_note(weights: Weights) -> tuple[ParallelTensor, str]:
    return weights["w"], ""


class Model:
    @paradev.function
    def predict(self, x: ParallelTensor) -> list[ParallelTensor]:
        return [x]


def derivatives(weights: Weights, x: ParallelTensor) -> None:
    assert_type(paradev.grad(loss)(weights, x, scale=2.0), Weights)
    assert_type(paradev.value_and_grad(loss)(weights, x), tuple[ParallelTensor, Weights])
    assert_type(paradev.grad(loss_and_note, has_aux=True)(weights), tuple[Weights, str])
    assert_type(paradev.jvp(loss, (weights, x), (weights, x))[1], ParallelTensor)
    assert_type(paradev.stop_gradient(weights), Weights)
    assert_type(paradev.custom_gradient(print)(loss)(weights, x), ParallelTensor)
    assert_type(paradev.GradientTape().gradient(x, weights), Weights)
    paradev.grad(loss)(weights)  # type: ignore[call-arg]
    paradev.grad(loss, 1)(weights, "x")  # type: ignore[arg-type]


def functions(device: paradev.ParallelDevice, weights: Weights, x: ParallelTensor) -> None:
    assert_type(paradev.function(loss)(weights, x, scale=2.0), ParallelTensor)
    assert_type(paradev.function(device=device)(loss).graph(weights, x), Graph)
    assert_type(paradev.function(paradev.grad(loss))(weights, x), Weights)
    assert_type(Model().predict(x), list[ParallelTensor])
    assert_type(Graph(device).run("x"), ParallelTensor)
    paradev.function(loss)(weights, x, rate=2.0)  # type: ignore[call-arg]
    Model().predict()  # type: ignore[call-arg]
