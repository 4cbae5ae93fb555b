"""What the tape and the accumulator share: finding the ops that concern them, on all ranks alike.

When every rank runs the script, a rank cannot tell from its own inputs whether a collective's
outputs depend on something watched, nor from its own loss whether they matter. So the ranks vote.
A trace cannot hold a vote, and takes the answer to be yes.
"""

from __future__ import annotations

import abc
import dataclasses
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from paradev.autodiff.packing_rules import DERIVATIVES
from paradev.autodiff.stand_ins import can_vary, leaves_of, with_stand_ins
from paradev.collectives.catalog import Collective
from paradev.collectives.gate import hold_everywhere
from paradev.core import dispatch
from paradev.core.dispatch import Dispatcher, Follower, Use, active, known_dtype
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.executor import packing
from paradev.ops.attributes import KeptAttrs, snapshot
from paradev.ops.builtin.collective import AppliedToNest, joined
from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor
from paradev.ops.kernels import Attrs
from paradev.ops.numpy_calls import NumpyOp
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from paradev.values.nests import Nest, OpenNest

T = TypeVar("T")
Entry = TypeVar("Entry")
Items = list[list[Tensor]]

_warned: set[str] = set()


class Differentiator(Follower, Generic[Entry]):
    """A differentiator is an interpreter that shows its subclass each op on a followed tensor.

    It belongs to the thread that entered it, and has no lock.
    """

    _followed: dict[int, Entry]
    """What the subclass keeps, by the `id` of each tensor that may depend on a watched one."""
    _is_entered = False
    _other_threads: _OtherThreads | None = None

    def __enter__(self) -> Self:
        if self._is_entered:
            raise FailedPreconditionError(
                f"this {type(self).__name__} is already in use. Make one for each block and thread."
            )
        self._is_entered = True
        self._other_threads = _OtherThreads(lambda x: id(x) in self._followed)
        dispatch.onlookers.append(self._other_threads)
        # An express call passes no interpreter, yet a rank that passes None may get a tensor.
        hold_everywhere("differentiation", lambda: dispatch.onlookers)
        dispatch.push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._other_threads
        dispatch.remove(self)
        dispatch.onlookers.remove(self._other_threads)
        self._other_threads.stop()
        self._is_entered = False

    def _check_other_threads(self, values: Sequence[object]) -> None:
        if self._other_threads and self._other_threads.has_any:
            self._other_threads.check(leaves_of(tuple(values)))

    @abc.abstractmethod
    def _follow(
        self, use: Use, derivative: Derivative | None, applied: Applied, is_certain: bool
    ) -> None:
        """Takes note of an op. Unless `is_certain`, it may not concern any rank."""

    def check_read(self, tensor: object, how: str) -> None:
        if id(tensor) in self._followed:
            raise lost_by(how)

    def interpret(self, use: Use) -> object:
        op, followed = use.op, self._followed
        derivative = op.derivative
        if derivative is CONSTANT:
            return use.proceed()
        self._check_other_threads(use.inputs)
        for name, value in use.attrs.items():
            if id(value) in followed:
                self.check_read(value, f"passing it as {name}= to {op.name}")
        if use.inputs and (op.is_collective or op in DERIVATIVES):
            return self._interpret_nest(use)
        if op is packing.RUN:
            check = _RunCheck(self, "device.run")
            return check.interpret(dispatch.under(check, use))
        if isinstance(op, NumpyOp):  # It may call a function of the user's.
            use = dispatch.under(_RunCheck(self, f"a function that {op.name} calls"), use)
        if op.is_users:
            use = dispatch.under(_KernelCheck(op, lambda x: id(x) in followed), use)
        result = use.proceed()
        if not followed.keys().isdisjoint(map(id, use.inputs)) or (
            derivative and derivative.communicates and ranks_may_differ(use.context)
        ):
            outputs = (result,) if op.output_count == 1 else result or ()
            applied = Applied(use.context, use.inputs, outputs, use.attrs)
            if use.attrs and derivative:
                derivative = _with_attrs_kept(op.name, derivative, applied)
            self._follow(use, derivative, applied, False)
        return result

    def _interpret_nest(self, use: Use) -> object:
        op, context, value = use.op, use.context, use.inputs[0]
        given = [x for x in leaves_of(value) if id(x) in self._followed]
        if given and use.attrs.get("out") is not None:
            self.check_read(given[0], f"writing the result of {op.name} to out=")
        if given and op.collective:
            seen = set(map(id, op.collective.nest_of(value, use.attrs).leaves))
            if not seen.issuperset(map(id, given)):
                self.check_read(given[0], "gathering it in a dataclass without parts=True")
        result = use.proceed()
        is_certain = False
        if op in (packing.MIRROR, packing.UNPACK) and not active.tracer:
            is_certain = on_any_rank(context, bool(given))
        if not (given or is_certain or (op.is_collective and ranks_may_differ(context))):
            return result
        if op is packing.UNPACK:
            result = with_stand_ins(result)
        if applied := _flattened(use, result):
            if use.attrs.get("weight") is not None:
                applied.attrs = {**use.attrs, "weight": snapshot(use.attrs["weight"])}
            self._follow(use, DERIVATIVES.get(op, op.derivative), applied, is_certain)
        return result


def _flattened(use: Use, result: object) -> AppliedToNest | None:
    """Gives the leaves that the rules of a collective or a packing op see, if any can vary."""
    op, value = use.op, use.inputs[0]
    if op is packing.UNPACK:
        inputs, outputs = _varying([value]), _varying(result)
    elif op.collective:
        inputs, outputs = _collected(op.collective, value, result, use.attrs)
    else:
        inputs, outputs = _packed(value if op is packing.PACK else [value], result)
    if not (any(inputs) or any(outputs)):
        return None
    counts = list(map(len, inputs)), list(map(len, outputs))
    is_rooted = op.collective is not None and op.collective.leaves_some_out(use.attrs)
    return AppliedToNest(
        use.context, joined(inputs), joined(outputs), use.attrs, *counts, is_rooted
    )


def _varying(items: object, leaves: Callable[[object], list[object]] = leaves_of) -> Items:
    found = items if isinstance(items, list | tuple) else ()
    return [[x for x in leaves(item) if can_vary(x)] for item in found]


def _collected(
    kind: Collective, value: object, result: object, attrs: Attrs
) -> tuple[Items, Items]:
    if attrs.get("op") in ("any", "all"):
        return [], []
    if attrs.get("op") == "mean" and result is not None:  # That of integers is a constant float.
        pairs = zip(leaves_of(value), OpenNest(result).leaves, strict=True)
        return _varying([value]), [[y for x, y in pairs if can_vary(x)]]

    def leaves(item: object) -> list[object]:
        return kind.nest_of(item, attrs).leaves if leaves_of(item) else []

    return (
        _varying(value if kind.takes_parts(attrs) else [value], leaves),
        _varying(result if kind.gives_parts(attrs) else [result], leaves),
    )


def _packed(values: Sequence[object], result: object) -> tuple[Items, Items]:
    """Gives the outputs that can vary, and the leaves of each value in the same places."""
    nest = OpenNest(result)
    outputs = {p: y for p, y in zip(nest.paths, nest.leaves, strict=True) if can_vary(y)}
    inputs = []
    for value in map(packing.Values, values):
        found = dict(zip(value.paths, value.leaves, strict=True))
        is_whole = all(found.get(path) is not None for path in outputs)
        inputs.append([found[path] for path in outputs] if is_whole else [])
    return inputs, [list(outputs.values())]


def _with_attrs_kept(name: str, derivative: Derivative, applied: Applied) -> Derivative:
    """Keeps the attrs as they are, since the caller may change one before the reverse rule runs."""
    kept = KeptAttrs(name, applied.attrs)
    applied.attrs = kept.attrs
    if not kept.objects:
        return derivative

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        with kept.lent() as attrs:
            return derivative.reverse(dataclasses.replace(applied, attrs=attrs), cotangents, needed)

    return dataclasses.replace(derivative, reverse=reverse)


def open_nest(value: object, what: str) -> Nest:
    """Takes a nest apart, and refuses an object that could hide a tensor."""
    nest = Nest(value)
    for x in nest.leaves:
        if not (x is None or hasattr(x, "__array__") or np.isscalar(x)):
            raise InvalidArgumentError(
                f"{what} holds a {type(x).__name__}, in which tensors cannot be found. Keep them "
                "in dicts, lists, tuples or named tuples."
            )
    return nest


def is_complex(x: object) -> bool:
    return getattr(known_dtype(x), "kind", None) == "c"


def is_followed(tensor: object) -> bool:
    return any(isinstance(i, Differentiator) and id(tensor) in i._followed for i in active.stack)


def released(x: object) -> object:
    """Turns a stand-in into an array again, unless an outer transformation still follows it."""
    return np.array(x)[()] if isinstance(x, StandIn) and not is_followed(x) else x


def all_released(value: T) -> T:
    nest = Nest(value)
    return nest.map(released) if any(isinstance(x, StandIn) for x in nest.leaves) else value


def ranks_may_differ(context: Dispatcher) -> bool:
    return context.rank is not None and context.size > 1


def on_any_rank(context: Dispatcher, flag: bool) -> bool:
    """Has the ranks vote, if they may differ. It is then a collective."""
    if not ranks_may_differ(context):
        return flag
    return bool(active.tracer or context.device.all_reduce(float(flag), name="differentiation"))


def checked(name: str, derivative: Derivative | None, applied: Applied) -> Derivative:
    """Gives the op's rules, or raises if this use of it cannot be differentiated."""
    if derivative is None:
        raise UnimplementedError(
            f"the op {name} has no derivative. Give it one with register_op(..., gradient=rule), "
            "or pass its inputs through paradev.stop_gradient to treat them as constants."
        )
    for y in () if derivative.is_composite else applied.outputs:
        if is_complex(y):
            raise UnimplementedError(
                f"{name} gave complex numbers, which cannot be differentiated. Carry the real and "
                "imaginary parts as two tensors."
            )
    return derivative


def no_derivative(name: str) -> UnimplementedError:
    """Makes the error for a numpy call without an op."""
    return UnimplementedError(
        f"{name} has no derivative: paradev has no op for this call, and only runs it. Pass its "
        "inputs through paradev.stop_gradient to treat them as constants, or give it a rule with "
        "paradev.custom_gradient or register_op(..., numpy=function, gradient=rule)."
    )


def conformed(change: object, x: Any) -> Tensor:
    """Checks the shape of a tangent or cotangent of `x`, and gives it that dtype."""
    found: Tensor = x._context.apply_named("conform", (change, x), {})
    return found


def cast_like(change: Tensor, x: Tensor) -> Tensor:
    have, want = known_dtype(change), known_dtype(x)
    return conformed(change, x) if have is None or want is None or have != want else change


def paired(tensors: object, changes: object, what: str) -> list[tuple[Any, object]]:
    """Pairs each leaf with the user's tangent or cotangent for it."""
    nest = Nest(tensors)
    given: Nest = packing.Values(changes)
    if nest.keys != given.keys:
        given = Nest(changes)
    if nest.keys != given.keys:
        raise InvalidArgumentError(f"the {what} must have the keys and nesting of their tensors")
    return list(zip(nest.leaves, given.leaves, strict=True))


# Derivatives that would be lost: in another thread, in a kernel, or in `device.run`


class _OtherThreads:
    """This notes what other threads compute from followed tensors, and warns if that comes back.

    Every thread calls it after each op, without a lock. It only ever adds to what it has found.
    """

    def __init__(self, is_followed: Callable[[object], bool]) -> None:
        self.has_any = False
        self._is_followed, self._thread = is_followed, threading.get_ident()
        self._found: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __call__(self, op: Op, inputs: Sequence[object], result: object) -> None:
        if threading.get_ident() == self._thread or op.derivative is CONSTANT:
            return
        if any(self._is_followed(x) or id(x) in self._found for x in inputs):
            self._found.update({id(y): y for y in leaves_of(result) if can_vary(y)})
            self.has_any = True

    def stop(self) -> None:
        """Lets go of the differentiator, since a cycle would delay freeing its tensors."""
        self._is_followed = lambda x: False

    def check(self, values: Sequence[object]) -> None:
        if any(id(x) in self._found for x in values):
            _warn_once(
                "a tensor that another thread computed counts as a constant, so the derivative "
                "lacks its part. Compute it in the thread that differentiates, or pass it through "
                "paradev.stop_gradient."
            )


class _KernelCheck(Follower):
    """This warns if a user's kernel, while it runs, uses a followed tensor from its closure."""

    def __init__(self, op: Op, is_followed: Callable[[object], bool]) -> None:
        self._op, self._is_followed = op, is_followed

    def interpret(self, use: Use) -> object:
        if use.op.derivative is not CONSTANT:
            for x in use.inputs:
                self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: object, how: str) -> None:
        if self._is_followed(tensor):
            _warn_once(
                f"the kernel of {self._op.name} uses a tensor that is being differentiated and is "
                "none of its inputs, so the derivative lacks that part. Pass it as an input."
            )


class _RunCheck(Follower):
    """This keeps followed tensors out of a function, be they its arguments or in its closure."""

    def __init__(self, differentiator: Follower, where: str) -> None:
        self._differentiator, self._where = differentiator, where

    def interpret(self, use: Use) -> object:
        if use.op.derivative is not CONSTANT:
            for x in leaves_of(tuple(use.inputs)):
                if isinstance(x, ParallelTensor):
                    self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: ParallelTensor, how: str) -> None:
        self._differentiator.check_read(tensor, f"using it in {self._where}")


def lost_by(how: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"this tensor is being differentiated, and {how} would lose its derivative. Keep to ops on "
        "tensors, such as np.stack in place of np.array. To use its value as a constant, pass it "
        "through paradev.stop_gradient first."
    )


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        logging.getLogger("paradev").warning("paradev: %s", text)
