"""What a function reads besides its arguments, and a trace would freeze without a word.

The search follows the names in the function's code through closures, globals and attributes, and
into the user's other functions. It cannot be complete, and is bounded.
"""

from __future__ import annotations

import functools
import operator
import os
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paradev.status import FailedPreconditionError
from paradev.tensor import ParallelTensor

_MOST_PLACES = 2000
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (_PACKAGE + os.sep, os.path.dirname(os.__file__), os.path.dirname(np.__path__[0]))

Binding = tuple[Callable[[], Any], Any]
"""A way to read a variable, an attribute or an item, and what it held."""


class Surroundings:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._bindings: list[Binding] = []
        self._generators: list[Callable[[], Any]] = []
        self._names: dict[str, None] = {}
        self._pending, seen = deque(roots), set[Any]()
        objects: list[Any] = []
        while self._pending and len(seen) < _MOST_PLACES:
            value = self._pending.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                objects.append(value)
                self._visit(value)
            if not self._pending:  # Code that was found later may name more of their attributes.
                for holder in objects:
                    self._visit_attributes(holder, seen)
        self._states = [pickle.dumps(read()) for read in self._generators]

    def after_trace(self, name: str) -> list[Binding]:
        """The bindings that the trace rests on. One that it changed itself is not among them."""
        if self._states != [pickle.dumps(read()) for read in self._generators]:
            raise frozen_draws(name)
        return [binding for binding in self._bindings if still_hold([binding])]

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending += [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, dict | list | tuple):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in keys[:_MOST_PLACES]:
                read = functools.partial(operator.getitem, value, key)
                self._bind(read, counts_numbers=isinstance(value, dict))
        elif state := _state_reader(value):
            self._generators.append(state)
        elif not isinstance(value, type):
            self._pending.append(_own(value).get("__wrapped__"))
            self._pending += [type(value).__call__] if callable(value) else []

    def _visit_function(self, function: types.FunctionType) -> None:
        is_library = function.__code__.co_filename.startswith(_LIBRARIES)
        for cell in function.__closure__ or ():
            read = functools.partial(getattr, cell, "cell_contents")
            if not is_library:
                self._bind(read)
            elif callable(held := _read(read)):  # a wrapper, such as that of paradev.grad
                self._pending.append(held)
        if is_library:
            return
        names = _names_in(function.__code__)
        self._names.update(dict.fromkeys(names))
        for name in names:
            if name in function.__globals__:
                self._bind(functools.partial(function.__globals__.__getitem__, name))
        if "random" in names:
            self._generators += [np.random.get_state, random.getstate]

    def _visit_attributes(self, holder: Any, seen: set[Any]) -> None:
        if isinstance(holder, types.ModuleType | types.FunctionType):
            return
        own = _own(holder)
        for name in self._names if own else ():
            method = getattr(type(holder), name, None)
            if (name in own or method is not None) and (id(holder), name) not in seen:
                seen.add((id(holder), name))
                self._pending.append(method.fget if isinstance(method, property) else method)
                self._bind(functools.partial(own.get, name))

    def _bind(self, read: Callable[[], Any], counts_numbers: bool = True) -> None:
        value = _read(read)
        is_number = isinstance(value, int | float | np.generic)
        if isinstance(value, ParallelTensor | np.ndarray) or (is_number and counts_numbers):
            self._bindings.append((read, value))
        elif not (is_number or value is None or isinstance(value, str | types.ModuleType)):
            if isinstance(value, dict | list | tuple) and _holds_values(value):
                self._bindings.append((read, value))
            if not type(value).__module__.startswith("paradev") or callable(value):
                self._pending.append(value)


def still_hold(bindings: list[Binding]) -> bool:
    for read, value in bindings:
        found = _read(read)
        if found is not value and (type(value) not in (int, float) or repr(found) != repr(value)):
            return False
    return True


def frozen_draws(name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name} draws from a random generator, so every call would get the numbers that the trace "
        "got. Draw outside and pass the array, or use paradev.normal_like(x, seed) or uniform_like "
        "with a seed that is a tensor argument."
    )


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (LookupError, ValueError):  # It has been deleted, or was never set.
        return None


def _own(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return found if isinstance(found, dict) else {}


def _holds_values(nest: Any, depth: int = 4) -> bool:
    if isinstance(nest, dict | list | tuple):
        items = nest.values() if isinstance(nest, dict) else nest
        return depth > 0 and any(_holds_values(item, depth - 1) for item in items)
    return isinstance(nest, ParallelTensor | np.ndarray | float)


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return list(dict.fromkeys([*code.co_names, *(n for each in inner for n in _names_in(each))]))


def _state_reader(value: Any) -> Callable[[], Any] | None:
    if type(value) is random.Random:
        return value.getstate
    if type(value).__module__.startswith("numpy.random"):
        if isinstance(value, np.random.Generator):
            return lambda: value.bit_generator.state
        return getattr(value, "get_state", None)
    return None
