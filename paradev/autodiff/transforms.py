"""Differentiation as a transformation of functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.autodiff.accumulator import ForwardAccumulator
from paradev.autodiff.differentiator import (
    all_released,
    is_complex,
    is_followed,
    open_nest,
    released,
)
from paradev.autodiff.flattening import can_vary, leaves_of
from paradev.autodiff.stand_ins import as_tensor
from paradev.autodiff.tape import GradientTape
from paradev.core.tensor import ParallelTensor
from paradev.ops import registry
from paradev.ops.attributes import snapshot
from paradev.ops.derivatives import Applied, Changes, Derivative
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest

Function = Callable[..., Any]


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Function:
    """A function that gives the result of `function`, and its gradient by an argument.

    The gradient is that of the sum over the result's elements and over the ranks, and has the form
    of the argument. Several `argnums` give a tuple. With `has_aux`, `function` returns a pair, of
    which only the first is differentiated.
    """
    _check_callable(function)
    positions: list[Any] = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not all(isinstance(position, int) for position in positions):
        raise InvalidArgumentError(f"argnums must be an integer or a tuple of them: {argnums!r}")

    @_named_after(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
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
            result = function(*arguments, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidArgumentError("with has_aux, the function must return a pair: value, aux")
        if result is None and not tape._has_collectives():  # `reduce` gives most ranks None.
            raise InvalidArgumentError("the function to differentiate returned None")
        found = tape._gradients(result[0] if has_aux else result, sources)

        def gradient(x: Any) -> Any:
            g = found.get(id(x))
            return released(np.zeros_like(x) if g is None and x is not None else g)

        each = [nests[at].map(gradient) for at in chosen]
        return all_released(result), each[0] if isinstance(argnums, int) else tuple(each)

    return differentiated


def grad(
    function: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Function:
    """`value_and_grad` without the value. With `has_aux` it gives the gradient and then the aux."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @_named_after(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, gradient = both(*args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return differentiated


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative along `tangents`."""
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


def stop_gradient(value: Any) -> Any:
    """The same tensor, or nest of them, as a constant."""
    return open_nest(value, "the argument of stop_gradient").map(_stopped)


def _stopped(x: Any) -> Any:
    return x._context.apply_named("stop_gradient", (x,), {}) if can_vary(x) else x


def custom_gradient(gradient: Function) -> Callable[[Function], Function]:
    """Has `gradient(g, y, *args, **kwargs)` stand for the derivative of the decorated function.

    `y` is the function's result, one tensor, and `g` its gradient. The rule gives the gradient of
    the positional argument, or a tuple with one for each. None stands for zeros.
    """
    _check_callable(gradient)

    def decorate(function: Function) -> Function:
        _check_callable(function)
        name = getattr(function, "__name__", "the function")

        @functools.wraps(function)
        def customised(*args: Any, **kwargs: Any) -> Any:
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


def _custom(name: str, gradient: Function, nest: Nest, kwargs: dict[str, Any]) -> Derivative:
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


def _variables(nest: Nest, what: str) -> list[Any]:
    """New tensors, so that other uses of the same one, as in a closure, are not differentiated."""
    found = []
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


def _named_after(function: Function) -> Callable[[Function], Function]:
    return functools.wraps(function, updated=())
