"""Calls of numpy's functions, ufuncs and methods that have no op, to be run on each component.

Only running such a call tells how many results it has, and of what kinds. So outside a trace it
waits for its inputs, and in a trace it is first tried on made-up values.
"""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.ops.attributes import snapshot
from paradev.ops.kernels import NUMPY_REFUSALS, refusal
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError, UnimplementedError
from paradev.values.arrays import Array
from paradev.values.leaves import Handle, Kind, as_array, kind_of
from paradev.values.nests import Nest

Function = Callable[..., object]

_IMMUTABLE = "a tensor is immutable, and a call on tensors writes to none of its arguments"
_FACTS = (type(None), int, str, np.dtype, type)


class NumpyOp(Op):
    """The op of one such call. It has no derivative, and no file can name it."""

    __slots__ = ()


class Result(NamedTuple):
    """What a call gave, or what is to stand for that."""

    nest: Nest
    places: list[int]
    """Which of the leaves are numbers, and so become tensors."""

    @staticmethod
    def of(value: object) -> Result:
        nest, places = Nest(value), []
        for index, leaf in enumerate(nest.leaves):
            if (kind := kind_of(leaf)) is not Kind.OBJECT and not isinstance(leaf, int):
                nest.leaves[index] = as_array(leaf, kind)
                places.append(index)
        return Result(nest, places)

    @property
    def arrays(self) -> list[Any]:
        return [self.nest.leaves[index] for index in self.places]

    @property
    def others(self) -> list[object]:
        places = set(self.places)
        return [leaf for index, leaf in enumerate(self.nest.leaves) if index not in places]

    @property
    def hides_values(self) -> bool:
        """Whether it has what no derivative can follow, such as a masked or a structured array."""
        has_fields = any(array.dtype.names for array in self.arrays)
        return has_fields or not all(isinstance(leaf, _FACTS) for leaf in self.others)

    def with_arrays(self, arrays: Sequence[object]) -> Result:
        nest = copy.copy(self.nest)
        nest.leaves = list(nest.leaves)
        for index, array in zip(self.places, arrays, strict=True):
            nest.leaves[index] = array
        return Result(nest, self.places)

    def value(self) -> Any:
        return self.nest.rebuild(self.nest.leaves)


class NumpyCall:
    """A function with all its arguments but the tensors, whose components it is then called on."""

    def __init__(self, function: Function, arguments: Nest, places: list[int]) -> None:
        self.name, self.function = name_of(function), function
        self.arguments, self._places = arguments, places

    @staticmethod
    def parse(
        function: Function, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[NumpyCall, list[Any]]:
        """Checks a call, and gives it and its tensors."""
        _check_writes(function, args, kwargs)
        nest = Nest((tuple(args), dict(kwargs)))
        places = [index for index, leaf in enumerate(nest.leaves) if isinstance(leaf, Handle)]
        if not places and hasattr(function, "_implementation"):  # Without it, `like=` sent it here.
            raise InvalidArgumentError(
                f"{name_of(function)}: pass the tensors in a list or a tuple"
            )
        tensors = [nest.leaves[index] for index in places]
        nest.leaves = [None if isinstance(leaf, Handle) else _kept(leaf) for leaf in nest.leaves]
        return NumpyCall(function, nest, places), tensors

    def __call__(self, *values: Array | complex) -> Result:
        leaves = list(self.arguments.leaves)
        for index, value in zip(self._places, values, strict=True):
            leaves[index] = value
        args, kwargs = self.arguments.rebuild(list(map(_unwritable, leaves)))
        try:
            return Result.of(self.function(*args, **kwargs))
        except NUMPY_REFUSALS as error:
            if "read-only" in str(error):
                raise write_error(self.name) from None
            raise refusal(self.op(), values, error) from None

    @property
    def is_elementwise(self) -> bool:
        """Whether it is of a ufunc on tensors and scalars alone, and so takes any one shape."""
        if not isinstance(self.function, np.ufunc) or self.function.signature:
            return False
        is_flat = all(len(path) == 2 for path in self.arguments.paths)
        return is_flat and not any(map(np.ndim, self.arguments.leaves))

    def op(self, kernel: Function | None = None) -> NumpyOp:
        """Gives an op without outputs, by which interpreters and errors know the call."""
        return NumpyOp(self.name, kernel or self, None, 0, is_builtin=False)


def name_of(function: Function) -> str:
    owner = getattr(function, "__self__", None) or getattr(function, "__objclass__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        module = getattr(function, "__module__", None) or ""
        prefix = module if module.startswith("numpy") and "._" not in module else ""
    else:
        prefix = name_of(owner)
    return f"{prefix}.{function.__name__}".lstrip(".")


def write_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name}: {_IMMUTABLE}. Use a call that gives a new array, such as np.where or np.sort."
    )


def _check_writes(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Other writes meet a read-only array. These may not heed that."""
    if function.__name__ == "at":
        raise UnimplementedError(
            f"{name_of(function)}: {_IMMUTABLE}. To add, use paradev.scatter_add(x, index, values)."
        )
    given = dict(zip(_positional_names(function), args, strict=False), **kwargs)
    if given.get("out") is not None:
        raise InvalidArgumentError(
            f"{name_of(function)}: an op on tensors makes a new tensor, so it takes no out=. "
            "Write `a = a + t` in place of `a += t`."
        )


@functools.lru_cache(maxsize=1024)
def _positional_names(function: Function) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Older numpy gives none for its native functions.
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _kept(argument: object) -> object:
    """Copies an array, since a result may be a view of it, and a trace may run later."""
    return snapshot(argument, lambda other: other)


def _unwritable(argument: object) -> object:
    if isinstance(argument, np.ndarray):
        argument = argument.view()
        argument.flags.writeable = False
    return argument
