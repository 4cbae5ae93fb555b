"""Differentiation as a transformation of functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import numpy as np

from paradev.autodiff.accumulator import ForwardAccumulator
from paradev.autodiff.differentiator import (
    all_released,
    is_complex,
    is_followed,
    open_nest,
    released,
)
from paradev.autodiff.stand_ins import as_tensor, can_vary, leaves_of
from paradev.autodiff.tape import GradientTape
from paradev.core.tensor import ParallelTensor
from paradev.ops import registry
from paradev.ops.attributes import snapshot
from paradev.ops.derivatives import Applied, Changes, Derivative
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
Aux = TypeVar("Aux")
Argnums = int | Sequence[int]


@overload
def value_and_grad(
    function: Callable[Concatenate[T, P], R],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[False] = False,
) -> Callable[Concatenate[T, P], tuple[R, T]]: ...
@overload
def value_and_grad(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[T, P], tuple[R, Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
) -> Callable[Concatenate[T, P], tuple[tuple[R, Aux], T]]: ...
@overload
def value_and_grad(
    function: Callable[P, R], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[P, tuple[R, Any]]: ...
def value_and_grad(
    function: Callable[..., object], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., object]:
    """Makes a function that gives `(value, gradient)`: the result of `function`, and its `grad`.

    With `has_aux` it gives `((value, aux), gradient)`.

    ```python
    value, gradient = paradev.value_and_grad(lambda x: np.sum(x * x))(device.tensor([1.0, 2.0]))
    assert (value.item(), gradient.tolist()) == (5, [2, 4])
    ```
    """
    _check_callable(function)
    positions: list[Any] = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not all(isinstance(position, int) for position in positions):
        raise InvalidArgumentError(f"argnums must be an integer or a tuple of them: {argnums!r}")

    @functools.wraps(function, updated=())
    def differentiated(*args: object, **kwargs: object) -> object:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise InvalidArgumentError(
                f"argnums is {argnums}, but {len(args)} arguments were passed by position"
            )
        chosen = [position % len(args) for position in positions]
        nests, arguments = {at: Nest(args[at]) for at in chosen}, list(args)
        for at, nest in nests.items():
            nest.leaves = _variables(nest, f"argument {at}")
            arguments[at] = nest.rebuild(nest.leaves)
        sources = [x for nest in nests.values() for x in nest.leaves]
        with GradientTape() as tape:
            tape._watch_all(sources)
            result: Any = function(*arguments, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidArgumentError("with has_aux, the function must return a pair: value, aux")
        if result is None and not tape._has_collectives():  # `reduce` gives most ranks None.
            raise InvalidArgumentError("the function to differentiate returned None")
        found = tape._gradients(result[0] if has_aux else result, sources)

        def gradient(x: ParallelTensor | None) -> object:
            g = found.get(id(x))
            return released(np.zeros_like(x) if g is None and x is not None else g)

        each = [nests[at].map(gradient) for at in chosen]
        return all_released(result), each[0] if isinstance(argnums, int) else tuple(each)

    return differentiated


@overload
def grad(
    function: Callable[Concatenate[T, P], R],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[False] = False,
) -> Callable[Concatenate[T, P], T]: ...
@overload
def grad(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[T, P], tuple[R, Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
) -> Callable[Concatenate[T, P], tuple[T, Aux]]: ...
@overload
def grad(
    function: Callable[P, object], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[P, Any]: ...
def grad(
    function: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., object]:
    """Makes a function that gives the gradient of `function` by one of its arguments.

    The gradient is that of a sum: over the result's elements, and over the ranks. The argument is
    a tensor, a plain array, a float or a nest of those, and its gradient has the same form and
    dtypes, with zeros for what the result does not depend on.

    `argnums` is the argument's position, and a tuple of positions gives a tuple of gradients. With
    `has_aux`, `function` returns `(value, aux)`, and the call gives `(gradient, aux)`. If
    `function` uses a collective, all ranks must make the call.

    ```python
    def loss(weights, x):
        return np.sum(weights["w"] * x + weights["b"])


    weights = device.tensor({"w": [1.0, 1.0], "b": 0.0})
    gradient = paradev.grad(loss)(weights, device.tensor([3.0, 4.0]))
    assert (gradient["w"].tolist(), gradient["b"].item()) == ([3, 4], 2)
    ```
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: object, **kwargs: object) -> object:
        result, gradient = both(*args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return differentiated


def jvp(
    function: Callable[..., R], primals: Sequence[object], tangents: Sequence[object]
) -> tuple[R, R]:
    """Gives `function(*primals)`, and its derivative along `tangents`, in forward mode.

    ```python
    value, slope = paradev.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))
    assert (value, slope) == (6, 3)
    ```
    """
    _check_callable(function)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InvalidArgumentError(
            "jvp takes tuples with a primal and a tangent for each argument: jvp(f, (x,), (v,))"
        )
    nest = Nest(tuple(primals))
    arguments = nest.rebuild(_variables(nest, "the primals"))
    with ForwardAccumulator(arguments, tuple(tangents)) as accumulator:
        result = function(*arguments)
    return all_released(result), all_released(accumulator.jvp(result))


def stop_gradient(value: T) -> T:
    """Gives the same tensor, or nest of them, as a constant that no derivative follows.

    ```python
    assert paradev.grad(lambda x: x * paradev.stop_gradient(x))(3.0) == 3
    ```
    """
    stopped: T = open_nest(value, "the argument of stop_gradient").map(_stopped)
    return stopped


def _stopped(x: object) -> object:
    return x._context.apply_named("stop_gradient", (x,), {}) if can_vary(x) else x


def custom_gradient(gradient: Callable[..., object]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Has `gradient(g, y, *args, **kwargs)` stand for the derivative of the decorated function.

    `y` is the function's result, one tensor, and `g` its gradient. The rule gives the gradient of
    the positional argument, or a tuple with one for each. None stands for zeros. Keywords go
    to the function and the rule as they are, and are not differentiated. A rule that is written in
    ops serves forward mode and higher orders too.

    The function may read values and call any library, though it cannot then be traced or run from
    a controller. For that, or for several outputs, give the same rule to `register_op`.

    ```python
    @paradev.custom_gradient(lambda g, y, x: g * np.exp(x - y))
    def softplus(x):
        return np.logaddexp(0, np.asarray(x))


    assert paradev.grad(softplus)(0.0) == 0.5
    ```
    """
    _check_callable(gradient)

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        _check_callable(function)
        name = getattr(function, "__name__", "the function")

        @functools.wraps(function)
        def customised(*args: object, **kwargs: object) -> Any:
            for key, value in kwargs.items():
                if any(map(is_followed, leaves_of(value))):
                    raise InvalidArgumentError(
                        f"{key}= is being differentiated, but the custom gradient of {name} covers "
                        "only positional arguments. Pass it by position."
                    )
            nest = Nest(args)
            tensors = [x for x in nest.leaves if isinstance(x, ParallelTensor)]
            if not tensors:
                return function(*args, **kwargs)
            y = function(*nest.map(_stopped), **kwargs)
            if not isinstance(y, ParallelTensor | np.ndarray | np.generic | float):
                raise InvalidArgumentError(
                    f"{name} has a custom gradient, so it must return one tensor and not a "
                    f"{type(y).__name__}. For several, use register_op(outputs=, gradient=)."
                )
            derivative = _custom(name, gradient, nest, kwargs)
            op = dataclasses.replace(registry.find("custom_gradient"), derivative=derivative)
            return tensors[0]._context.apply(op, (y, *tensors), {})

        return customised

    return decorate


def _custom(
    name: str, gradient: Callable[..., object], nest: Nest, kwargs: dict[str, object]
) -> Derivative:
    places = [index for index, x in enumerate(nest.leaves) if isinstance(x, ParallelTensor)]
    # The caller may change an array before the rule runs. An object may be the rule's own notes.
    nest.leaves = [None if isinstance(x, ParallelTensor) else x for x in nest.leaves]
    nest.leaves, kwargs = snapshot((nest.leaves, kwargs), lambda x: x)

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        leaves, tensors = list(nest.leaves), applied.inputs[1:]
        for index, x in zip(places, tensors, strict=True):
            leaves[index] = x
        args = nest.rebuild(leaves)
        found = gradient(cotangents[0], applied.outputs[0], *args, **kwargs)
        given = Nest((found,) if len(args) == 1 else found)
        by_path = dict(zip(given.paths, given.leaves, strict=True))
        # The function may have closed over watched tensors, whose derivatives are found as usual.
        gradients = [cotangents[0]]
        for index, x, is_needed in zip(places, tensors, needed[1:], strict=True):
            path = nest.paths[index]
            if path not in by_path and all(
                by_path.get(path[:n], x) is not None for n in range(len(path))
            ):
                raise InvalidArgumentError(
                    f"the gradient of {name} must give a value, or None, for argument {path[0]}, "
                    "with the same keys and nesting"
                )
            g = by_path.get(path) if is_needed else None
            gradients.append(None if g is None else applied.call("sum_like", g, x))
        return gradients

    return Derivative(reverse)


def _variables(nest: Nest, what: str) -> list[object]:
    """Makes new tensors, so that other uses of the same one, as in a closure, stay constants."""
    found: list[object] = []
    for index, leaf in enumerate(nest.leaves):
        x = np.copy(leaf) if isinstance(leaf, ParallelTensor) else as_tensor(leaf)
        if x is not None and (not can_vary(x) or is_complex(x)):
            raise InvalidArgumentError(
                f"cannot differentiate by {nest.name(index)} in {what}: its dtype is {x.dtype}, "
                "not real floating point. Write 3.0 for 3, or cast it with astype."
            )
        found.append(x)
    return found


def _check_callable(function: object) -> None:
    if not callable(function):
        raise InvalidArgumentError(f"expected a function, not {function!r:.80}")
