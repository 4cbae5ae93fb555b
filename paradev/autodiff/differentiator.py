"""What the tape and the accumulator share: finding the ops that concern them, on all ranks alike.

When every rank runs the script, a rank cannot tell from its own inputs whether a collective's
outputs depend on something watched, nor from its own loss whether they matter. So the ranks vote.
A trace cannot hold a vote, and takes the answer to be yes.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from paradev.autodiff.escapes import Escapes, KernelWatch
from paradev.autodiff.flattening import flattened, leaves_of, with_stand_ins
from paradev.autodiff.packing_rules import DERIVATIVES
from paradev.core import interpreters
from paradev.core.dispatch import Dispatcher, Follower, Use, active, known_dtype
from paradev.core.tensor import StandIn
from paradev.executor import calls, packing
from paradev.executor.context import Context
from paradev.ops.attributes import KeptAttrs, snapshot
from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor
from paradev.status import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from paradev.values.nests import Nest


class Differentiator(Follower):
    _followed: dict[int, Any]
    """By the `id` of each tensor that may depend on a watched one."""
    _is_entered = False
    _escapes: Escapes | None = None

    def __enter__(self) -> Self:
        if self._is_entered:
            raise FailedPreconditionError(
                f"this {type(self).__name__} is already in use. Make one for each block and thread."
            )
        self._is_entered = True
        self._escapes = Escapes(lambda x: id(x) in self._followed)
        interpreters.onlookers.append(self._escapes)
        interpreters.push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._escapes
        interpreters.remove(self)
        interpreters.onlookers.remove(self._escapes)
        self._escapes.stop()
        self._is_entered = False

    def _check_escapes(self, values: Sequence[Any]) -> None:
        if self._escapes and self._escapes.has_any:
            self._escapes.check(leaves_of(tuple(values)))

    @abc.abstractmethod
    def _follow(
        self, name: str, derivative: Derivative | None, applied: Applied, is_certain: bool
    ) -> None:
        """Takes note of an op. Unless `is_certain`, it may not concern any rank."""

    def check_read(self, tensor: Any, how: str) -> None:
        if id(tensor) in self._followed:
            raise lost_by(how)

    def interpret(self, use: Use) -> Any:
        op, followed = use.op, self._followed
        derivative = op.derivative
        if derivative is CONSTANT:
            return use.proceed()
        self._check_escapes(use.inputs)
        for name, value in use.attrs.items():
            if id(value) in followed:
                self.check_read(value, f"passing it as {name}= to {op.name}")
        if use.inputs and (op.is_collective or op in DERIVATIVES):
            return self._interpret_nest(use)
        if op is calls.RUN:
            return _Guard(self).around(use)
        if op.is_users:
            use = interpreters.under(KernelWatch(op, lambda x: id(x) in followed), use)
        result = use.proceed()
        if not followed.keys().isdisjoint(map(id, use.inputs)) or (
            derivative and derivative.communicates and ranks_may_differ(use.context)
        ):
            outputs = (result,) if op.output_count == 1 else result or ()
            applied = Applied(use.context, use.inputs, outputs, use.attrs)
            if use.attrs and derivative:
                derivative = _with_attrs_kept(op.name, derivative, applied)
            self._follow(op.name, derivative, applied, False)
        return result

    def _interpret_nest(self, use: Use) -> Any:
        op, context, value = use.op, use.context, use.inputs[0]
        given = [x for x in leaves_of(value) if id(x) in self._followed]
        if given and use.attrs.get("out") is not None:
            self.check_read(given[0], f"writing the result of {op.name} to out=")
        result = use.proceed()
        is_certain = False
        if op in (packing.MIRROR, packing.UNPACK) and not active.tracer:
            is_certain = on_any_rank(context, bool(given))
        if not (given or is_certain or (op.is_collective and ranks_may_differ(context))):
            return result
        if op is packing.UNPACK:
            result = with_stand_ins(result)
        if applied := flattened(use, result):
            if use.attrs.get("weight") is not None:
                applied.attrs = {**use.attrs, "weight": snapshot(use.attrs["weight"])}
            self._follow(op.name, DERIVATIVES.get(op, op.derivative), applied, is_certain)
        return result


class _Guard(Follower):
    """Keeps followed tensors out of `device.run`, be they its arguments or in its closure."""

    def __init__(self, differentiator: Differentiator) -> None:
        self._differentiator = differentiator

    def around(self, use: Use) -> Any:
        return self.interpret(interpreters.under(self, use))

    def interpret(self, use: Use) -> Any:
        if use.op.derivative is not CONSTANT:
            for x in leaves_of(tuple(use.inputs)):
                self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: Any, how: str) -> None:
        self._differentiator.check_read(tensor, "using it in device.run")


def _with_attrs_kept(name: str, derivative: Derivative, applied: Applied) -> Derivative:
    """The caller may change an attribute before the reverse rule runs."""
    kept = KeptAttrs(name, applied.attrs)
    applied.attrs = kept.attrs
    if not kept.objects:
        return derivative

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        with kept.lent() as attrs:
            return derivative.reverse(dataclasses.replace(applied, attrs=attrs), cotangents, needed)

    return dataclasses.replace(derivative, reverse=reverse)


def open_nest(value: Any, what: str) -> Nest:
    """Refuses an object that could hide a tensor."""
    nest = Nest(value)
    for x in nest.leaves:
        if not (x is None or hasattr(x, "__array__") or np.isscalar(x)):
            raise InvalidArgumentError(
                f"{what} holds a {type(x).__name__}, in which tensors cannot be found. Keep them "
                "in dicts, lists, tuples or named tuples."
            )
    return nest


def is_complex(x: Any) -> bool:
    return getattr(known_dtype(x), "kind", None) == "c"


def is_followed(tensor: Any) -> bool:
    return any(isinstance(i, Differentiator) and id(tensor) in i._followed for i in active.stack)


def released(x: Any) -> Any:
    """A stand-in becomes an array again, unless an outer transformation still follows it."""
    return np.array(x)[()] if isinstance(x, StandIn) and not is_followed(x) else x


def all_released(value: Any) -> Any:
    nest = Nest(value)
    return nest.map(released) if any(isinstance(x, StandIn) for x in nest.leaves) else value


def ranks_may_differ(context: Dispatcher) -> bool:
    return isinstance(context, Context) and context.group.size > 1


def on_any_rank(context: Dispatcher, flag: bool) -> bool:
    if not ranks_may_differ(context):
        return flag
    return bool(active.tracer or context.device.all_reduce(float(flag), name="differentiation"))


def checked(name: str, derivative: Derivative | None, applied: Applied) -> Derivative:
    if derivative is None:
        raise UnimplementedError(
            f"the op {name} has no derivative. Give it one with register_op(..., gradient=rule), "
            "or pass its inputs through paradev.stop_gradient to treat them as constants."
        )
    for y in applied.outputs:
        if is_complex(y):
            raise UnimplementedError(
                f"{name} gave complex numbers, which cannot be differentiated. Carry the real and "
                "imaginary parts as two tensors."
            )
    return derivative


def conformed(change: Any, x: Tensor) -> Tensor:
    """Checks the shape of a tangent or cotangent of `x`, and gives it that dtype."""
    return x._context.apply_named("conform", (change, x), {})


def cast_like(change: Tensor, x: Tensor) -> Tensor:
    have, want = known_dtype(change), known_dtype(x)
    return conformed(change, x) if have is None or want is None or have != want else change


def paired(tensors: Any, changes: Any, what: str) -> list[tuple[Any, Any]]:
    """Each leaf, with the user's tangent or cotangent for it."""
    nest = Nest(tensors)
    given: Nest = packing.Values(changes)
    if nest.keys != given.keys:
        given = Nest(changes)
    if nest.keys != given.keys:
        raise InvalidArgumentError(f"the {what} must have the keys and nesting of their tensors")
    return list(zip(nest.leaves, given.leaves, strict=True))


def lost_by(how: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"this tensor is being differentiated, and {how} would lose its derivative. Keep to ops on "
        "tensors, such as np.stack in place of np.array. To use its value as a constant, pass it "
        "through paradev.stop_gradient first."
    )
