"""What an op is, the table of them, and how a built-in op enters it.

The table belongs to the process. It is filled on import and by users' calls. Any thread reads it,
and there is no lock.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives.catalog import Collective
from paradev.ops.definitions import InputDType, OpDef, untyped_definition
from paradev.ops.derivatives import Derivative, Tensor, linear
from paradev.status import AlreadyExistsError, InvalidArgumentError, NotFoundError
from paradev.values.arrays import DType

CPU = "CPU"

Kernel = Callable[..., Any]
"""Computes an op. It takes the inputs by position, and the attrs by keyword."""
DTypeRule = Callable[..., DTypeLike]
"""Takes an `InputDType` for each input, and the attrs. Gives a dtype, or one for each output."""
Arguments = tuple[Sequence[object], dict[str, object]]
"""An op's inputs and attrs."""
Binder = Callable[..., Arguments]
"""Takes the arguments of a numpy function, and gives those of its op."""
NumpyFunction = Callable[..., object]
F = TypeVar("F", bound=Kernel)


class Trait(enum.Flag):
    """A fact about an op that the passes over a graph, or its shapes, rely on."""

    NONE = 0
    IDENTITY = enum.auto()
    """It gives its first input unchanged, and matters only to differentiation."""
    VIEW = enum.auto()
    """Its output may share the memory of its first input."""
    PRODUCT = enum.auto()
    """It may call BLAS, whose bits depend on whether two factors share their memory."""
    INVERTS = enum.auto()
    """Its first input must be an invertible matrix, so it cannot be tried on zeros."""
    SHAPED_BY_VALUES = enum.auto()
    """The shape of its output depends on the values of its inputs."""
    TAKES_MASKS = enum.auto()
    """That shape depends on the values of any input of bools, other than the first."""
    TAKES_COUNTS = enum.auto()
    """That shape depends on the values of the second input."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Op:
    """An operation on tensors: its kernel, and all that the layers above may know about it.

    It never changes, so threads share it. Two ops are equal only if they are the same object.
    """

    name: str
    kernel: Kernel
    dtype_rule: DTypeRule | None
    """Without one, only running the op tells its outputs' dtypes."""
    output_count: int = 1
    signature: inspect.Signature | None = None
    """The inputs and attrs, against which a call is checked."""
    is_builtin: bool = True
    takes_context: bool = False
    """Whether the kernel's first argument is a `KernelContext`."""
    derivative: Derivative | None = None
    """Without one, differentiating through the op is an error."""
    is_users: bool = False
    """Whether a user registered it, in this process or in its controller."""
    definition: OpDef | None = None
    """Set by `define_op`. Such an op has only the kernels that are registered for it."""
    stands_for: Op | None = None
    """Set on a variant of an op, which runs a kernel that was registered for it."""
    device_type: str = CPU
    traits: Trait = Trait.NONE
    collective: Collective | None = None
    """For a collective, what it takes and returns."""
    is_collective: bool = field(init=False)
    """Whether it has a `collective`. A property would add a call to each op."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_collective", self.collective is not None)

    @property
    def takes_buffers(self) -> bool:
        """Whether the kernel takes values wherever they lie, as a graph's does."""
        return getattr(self.kernel, "takes_buffers", False) is True

    def described(self) -> OpDef:
        """Gives the op's definition, or else one without types, from its signature."""
        return self.definition or untyped_definition(self.name, self.signature, self.output_count)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickles a built-in op by its name, since every process has it."""
        if self.is_builtin and holds(self):
            return find, (self.name,)
        return object.__reduce_ex__(self, protocol)

    def check_arguments(self, inputs: Sequence[object], attrs: Mapping[str, object]) -> None:
        """Raises unless the op takes so many inputs, and these attrs."""
        try:
            if self.signature:
                self.signature.bind(*inputs, **attrs)
        except TypeError as error:
            raise InvalidArgumentError(f"{self.name}: {error}") from None

    def output_dtypes(
        self, dtypes: Sequence[InputDType], attrs: Mapping[str, object]
    ) -> list[DType] | None:
        """Gives the dtypes of the outputs, or None if only running the op can tell."""
        if self.dtype_rule is None:
            return None
        try:
            found = self.dtype_rule(*dtypes, **attrs)
            known = [np.dtype(d) for d in (found if isinstance(found, tuple | list) else [found])]
            if any(dtype.hasobject for dtype in known):
                raise TypeError("a tensor cannot hold Python objects")
        except (TypeError, ValueError) as error:
            names = show_dtypes(dtypes)
            raise InvalidArgumentError(f"{self.name} cannot take ({names}): {error}") from None
        if not self.is_collective and len(known) != self.output_count:
            raise InvalidArgumentError(
                f"the dtype rule of {self.name} must give {self.output_count} dtypes, not {found}"
            )
        return known


def show_dtypes(dtypes: Sequence[InputDType]) -> str:
    return ", ".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)


_ops: dict[str, Op] = {}
numpy_functions: dict[NumpyFunction, tuple[Op, Binder]] = {}
"""The op that a tensor runs in place of each numpy function."""


def add(op: Op, numpy: NumpyFunction | None = None, binder: Binder | None = None) -> Op:
    if op.name in _ops:
        raise AlreadyExistsError(f"there is already an op named {op.name!r}")
    if numpy is not None and numpy in numpy_functions:
        raise AlreadyExistsError(
            f"{numpy.__name__} is already the op {numpy_functions[numpy][0].name!r}"
        )
    _ops[op.name] = op
    if numpy is not None:
        numpy_functions[numpy] = op, binder or (lambda *inputs, **attrs: (inputs, attrs))
    return op


def remove(op: Op, numpy: NumpyFunction | None) -> None:
    del _ops[op.name]
    if numpy is not None:
        del numpy_functions[numpy]


def holds(op: Op) -> bool:
    """Says whether the op, or the one that it stands for, is in the table. A graph's is not."""
    return _ops.get(op.name) is (op.stands_for or op)


def all_ops() -> list[Op]:
    """Gives them in the order in which they were added."""
    return list(_ops.values())


def find(name: object) -> Op:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"an op is named by a string, not by {name!r}")
    if name not in _ops:
        import difflib

        close = difflib.get_close_matches(name, _ops, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "paradev.register_op adds one."
        raise NotFoundError(f"there is no op named {name!r}. {hint}")
    return _ops[name]


def same_dtype(dtype: InputDType, *others: InputDType, **attrs: object) -> InputDType:
    """The dtype rule of an op whose output is like its first input."""
    return dtype


def index_dtype(*dtypes: InputDType, **attrs: object) -> DTypeLike:
    """The dtype rule of an op that gives counts or indices."""
    return np.int64


def promoted(*dtypes: InputDType, **attrs: object) -> DType:
    """The dtype rule of numpy's promotion, in which a Python scalar gives way to an array."""
    return np.result_type(*(d() if isinstance(d, type) else d for d in dtypes))


def common_dtype(*dtypes: InputDType, **attrs: object) -> DType:
    """The dtype rule of an op that first makes an array of each Python scalar."""
    return np.result_type(*dtypes)


def builtin(
    numpy: NumpyFunction | None = None,
    *,
    dtype: DTypeRule = same_dtype,
    bind: Binder | None = None,
    derivative: Derivative | None = None,
    transpose: Callable[..., Tensor] | None = None,
    traits: Trait = Trait.NONE,
) -> Callable[[F], F]:
    """Registers the decorated kernel as a built-in op.

    The kernel's positional-only parameters are the inputs, and the others are the attrs. `numpy` is
    the function that calls the op on tensors and names it, and needs `bind` if its parameters are
    other ones. Without it the op has the kernel's name. An op that is linear in its first input
    gives only its `transpose`, as `derivatives.linear` takes it, in place of a `derivative`.
    """

    def register(kernel: F) -> F:
        name, signature = (numpy or kernel).__name__, inspect.signature(kernel)
        rules = linear(name, transpose) if transpose else derivative
        op = Op(name, kernel, dtype, signature=signature, derivative=rules, traits=traits)
        add(op, numpy, bind or _bind_by_name(signature))
        return kernel

    return register


def _bind_by_name(signature: inspect.Signature) -> Binder:
    """Makes a binder that names the attrs which the numpy function was given by position."""
    parameters = signature.parameters.values()
    count = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters)
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def bind(*arguments: object, **attrs: object) -> Arguments:
        if len(arguments) > count + len(names):
            raise TypeError(f"only {count + len(names)} arguments can be passed by position")
        return arguments[:count], dict(zip(names, arguments[count:], strict=False), **attrs)

    return bind
