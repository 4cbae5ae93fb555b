"""Finds what a function reads besides its arguments, and guards it against change.

A trace freezes such values, so each call checks that they are still the same.

A `CodeObserver` says which code runs. From that code's globals and closures and from the arguments,
the search follows every attribute that any of it names, and every item. So it may guard a value
that was not read, which costs a needless trace, but it needs to know nothing of where code lives.

One search runs along with the trace, always a step ahead of the code, to find what the code changes
itself. A second, at the end, gives the guards.
"""

from __future__ import annotations

import array
import contextlib
import contextvars
import functools
import gc
import importlib.util
import io
import mmap
import operator
import os
import pickle
import random
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from paradev.core.tensor import ParallelTensor
from paradev.graph.ir import identity
from paradev.graph.tracing.observer import CodeObserver, Origin, names_in, origin_of
from paradev.status import FailedPreconditionError
from paradev.values.leaves import Kind, as_array, generator_reader, kind_of

_ATOMS = (int, float, complex, str, bytes, range, np.number, np.bool_, type(None))
_MISSING = object()
_BYTES_PER_CHECK = 512  # A hash of that many costs about as much as looking at one variable.
_CONTAINERS = (dict, list, set, deque)
_INERT = (*_ATOMS, ParallelTensor, np.dtype, np.ufunc, types.CodeType, io.IOBase)
# These are native, and lead to the values that they were made of.
_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, functools.partial),
    *(property, staticmethod, classmethod, slice, type(functools.cache(len))),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Guard(NamedTuple):
    """A guard holds for as long as `read` gives `value`."""

    name: str
    """The variable or attribute through which the code gets there."""
    read: Callable[[], object]
    value: object
    cost: int = 1

    def holds(self) -> bool:
        return _is_same(_attempt(self.read), self.value)


class Guards:
    """This checks many guards at once, and quickly while each reads the very same object."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        self._reads = [guard.read for guard in self._guards]
        self._values = [guard.value for guard in self._guards]

    @property
    def cost(self) -> int:
        """What checking them costs, in looks at one variable."""
        return sum(guard.cost for guard in self._guards)

    def costliest(self) -> Guard:
        return max(self._guards, key=lambda guard: guard.cost)

    def hold(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
        except Exception:  # It has been deleted, or has changed size under another thread.
            pass
        return self.first_broken() is None

    def first_broken(self) -> Guard | None:
        return next((guard for guard in self._guards if not guard.holds()), None)


class Captures:
    """This finds the captures of one trace, starting from the function and its arguments."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._roots = list(roots)
        self._codes: list[tuple[types.CodeType, dict[str, Any] | None]] = []
        self._before = _Search(self._roots)
        self._observer = CodeObserver()

    def observing(self) -> contextlib.AbstractContextManager[None]:
        return self._observer.observing(self._on_code)

    def after_trace(self, name: str) -> tuple[list[Guard], str]:
        """Gives the guards of the trace, and names anything that it read that none can check."""
        if not all(guard.holds() for guard in self._before.generators):
            raise _frozen_draws(name)
        after = _Search(self._roots)
        for code, namespace in self._codes:
            after.add_code(code, namespace)
        after.finish()
        changed = [guard for guard in after.relevant(self._before) if not guard.holds()]
        return changed[:1] + after.relevant(after), self._observer.unknowable or after.unknowable

    def _on_code(self, code: types.CodeType, namespace: dict[str, Any] | None) -> None:
        self._codes.append((code, namespace))
        self._before.add_code(code, namespace)


def guards_of_copies(functions: Iterable[object]) -> list[Guard]:
    """Guards the variables that functions take along to workers that cannot import them."""
    search = _Search(list(functions))
    search.add_copied_code()
    return search.relevant(search)


class _Holder:
    """A holder is an object, class or module, with the names for which it has been searched."""

    def __init__(self, value: Any) -> None:
        self.value, self.searched = value, set[str]()
        kind = type(value)
        is_module = isinstance(value, types.ModuleType)
        self.origin = origin_of(vars(value)) if is_module else _origin_of_class(value)
        self.is_namespace = is_module or isinstance(value, type)
        has_dict = kind.__dictoffset__ and (self.is_namespace or self.origin is not Origin.PARADEV)
        own = _attempt(lambda: object.__getattribute__(value, "__dict__")) if has_dict else {}
        self.own: Any = vars(value) if self.is_namespace else own if isinstance(own, dict) else {}
        self.is_native = not self.is_namespace and not (has_dict or hasattr(kind, "__getattr__"))


class _Search:
    """A search walks from its roots to all that the code so far could reach, and guards it."""

    def __init__(self, roots: list[object]) -> None:
        self.generators: list[Guard] = []
        self.unknowable = ""
        self._guards: list[Guard] = []
        self._pending: deque[tuple[str, object]] = deque(("an argument", root) for root in roots)
        self._seen: dict[object, object] = {}
        self._holders: list[_Holder] = []
        self._names, self._assigned = set[str](), set[str]()
        self._read, self._only_written = set[str](), set[str]()
        self._reflects = False
        self._imports: list[tuple[str, str | None]] = []
        self._ran: dict[int, types.CodeType] = {}
        self._functions: defaultdict[int, list[types.FunctionType]] = defaultdict(list)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any] | None) -> None:
        found = names_in(code)
        self._read |= found.read
        self._only_written |= found.only_written
        reflected, count = self._reflects, len(self._names) + len(self._assigned)
        self._names |= found.attributes
        self._assigned |= found.assigned
        if "environ" in found.globals:  # as in os.getenv, whose globals are not searched
            self._pending.append(("environ", os.environ))
        if namespace is not None:
            self._reflects |= found.reflects
            self._imports += [(name, namespace.get("__package__")) for name in found.imports]
            names = found.globals
            if not names.isdisjoint(("globals", "eval")):
                names |= found.attributes.intersection(namespace)
                self._pending.append(("globals()", namespace))
            for name in names:
                if self._is_new((id(namespace), name), namespace):
                    self._bind(name, functools.partial(namespace.get, name, _MISSING))
            if "random" in found.attributes | found.globals:
                self._add_generator(np.random.get_state)
            self._ran[id(code)] = code
            for function in self._functions.get(id(code), ()):
                self._visit_closure(function)
        if reflected != self._reflects or count != len(self._names) + len(self._assigned):
            for holder in self._holders:
                self._visit_attributes(holder)
        self._run()

    def add_copied_code(self) -> None:
        self._run()
        while copied := [
            function
            for key, (function, *_) in self._functions.items()
            if key not in self._ran
            and (function.__module__ == "__main__" or "<" in function.__qualname__)
        ]:
            for function in copied:
                for code in _with_inner(function.__code__):
                    self.add_code(code, function.__globals__)

    def finish(self) -> None:
        """Adds what can be found only once the code has run."""
        for name, package in self._imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
                self._pending += [(n, sys.modules.get(n)) for n in (name, name.partition(".")[0])]
        self._run()
        # A closure that nothing here leads to, such as a registered rule, has only shown its code.
        inner = {id(constant) for code in self._ran.values() for constant in code.co_consts}
        known = inner | self._functions.keys()
        if strays := [c for key, c in self._ran.items() if c.co_freevars and key not in known]:
            found = gc.get_referrers(*strays)
            self._pending += [("", f) for f in found if isinstance(f, types.FunctionType)]
            self._run()
        for holder in self._holders:
            if holder.origin is Origin.USER and self._reflects:
                self._guards.append(Guard("", functools.partial(len, holder.own), len(holder.own)))
            elif holder.origin is Origin.USER:
                read = functools.partial(holder.own.keys().isdisjoint, self._absent_from(holder))
                self._guards.append(Guard("", read, True))

    def relevant(self, search: _Search) -> list[Guard]:
        """Gives a search's guards, but for counters and logs, which are written and never read."""
        idle = self._only_written - self._read
        return [
            guard
            for guard in search._guards
            if guard.name not in idle
            or not (guard.name in self._assigned or _is_passive(guard.value))
        ]

    def _absent_from(self, holder: _Holder) -> frozenset[str]:
        return frozenset((self._names & self._read).difference(holder.own))

    def _is_new(self, key: object, kept: object) -> bool:
        """Marks the key as seen. `kept` keeps the ids in it from being used again."""
        is_new = key not in self._seen
        self._seen[key] = kept
        return is_new

    def _run(self) -> None:
        while self._pending:
            name, value = self._pending.popleft()
            if not issubclass(type(value), _INERT) and value is not _MISSING:
                self._visit(name, value)

    def _bind(self, name: str, read: Callable[[], object]) -> None:
        self._guards.append(Guard(name, read, value := _attempt(read)))
        self._pending.append((name, value))

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if self._is_new((id(value), name), value):
            self._visit_contents(name, value)
        if kind in (*_CONTAINERS, tuple, np.ndarray) or not self._is_new(id(value), value):
            return
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType):
                self._pending.append((name, value.__self__))
        elif state := _state_reader(value):
            self._add_generator(state)
        elif kind in _WRAPPERS:
            parts = gc.get_referents(value)
            self._pending += [(name, x) for x in parts if not isinstance(x, type)]
        elif kind is weakref.ref or kind is contextvars.ContextVar:
            self._bind(name, value if kind is weakref.ref else value.get)
        elif kind is operator.attrgetter or kind is operator.methodcaller:
            self._reflects = True
            for holder in self._holders:
                self._visit_attributes(holder)
        else:
            self._visit_object(name, value)

    def _visit_contents(self, name: str, value: Any) -> None:
        kind = type(value)
        is_array = issubclass(kind, np.ndarray)
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)) or (
            is_array and value.dtype.hasobject
        ):
            items = _items_of(value)
            if not issubclass(kind, tuple | frozenset):
                self._guards.append(_guard_items(name, value, items))
            self._pending += [(name, x) for x in items if not issubclass(type(x), _INERT)]
        elif (
            is_array
            or issubclass(kind, bytearray | array.array | memoryview)
            or kind_of(value) is Kind.TORCH
        ):
            self._guards.append(_guard_memory(name, value))
        elif hasattr(kind, "__next__") and _origin_of_class(value) is not Origin.USER:
            self.unknowable = f"the iterator {name}"

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(("__wrapped__", vars(function).get("__wrapped__")))
        if origin_of(function.__globals__) is not Origin.USER:
            # It may be a wrapper, such as that of paradev.grad.
            for cell in function.__closure__ or ():
                if callable(held := _attempt(lambda cell=cell: cell.cell_contents)):  # type: ignore[misc]
                    self._pending.append((function.__name__, held))
            return
        self._functions[id(function.__code__)].append(function)
        if id(function.__code__) in self._ran:
            self._visit_closure(function)

    def _visit_closure(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(id(cell), cell):
                self._bind(name, functools.partial(getattr, cell, "cell_contents"))
        for part in "__defaults__", "__kwdefaults__":
            self._pending.append((f"a default of {code.co_name}", getattr(function, part)))
        if vars(function):
            self._holders.append(holder := _Holder(function))
            self._visit_attributes(holder)

    def _visit_object(self, name: str, value: Any) -> None:
        holder = _Holder(value)
        if isinstance(value, type):
            if holder.origin is not Origin.USER:
                return
            self._pending += [(name, base) for base in value.__bases__]
            # Operators reach these without naming them.
            self._pending += [(n, x) for n, x in holder.own.items() if _is_special(n, x)]
        elif not holder.is_namespace:
            self._pending.append((name, type(value)))
            if holder.origin is Origin.PARADEV and callable(value):
                self._pending.append((name, getattr(value, "__wrapped__", None)))
        else:  # A module may have a generator of its own, as torch does.
            self._add_generator(generator_reader(value))
        self._holders.append(holder)
        self._visit_attributes(holder)

    def _visit_attributes(self, holder: _Holder) -> None:
        value, own, kind = holder.value, holder.own, type(holder.value)
        is_users = holder.origin is Origin.USER
        names = self._names | self._assigned if is_users else self._names
        if self._reflects and (is_users or not holder.is_namespace):
            everything = dir(value) if holder.origin is Origin.PARADEV else [*own, *_slots_of(kind)]
            names = names | {n for n in everything if _is_data(n, own.get(n), holder)}
        names = names - holder.searched
        holder.searched |= names
        for name in names:
            if holder.is_namespace and not is_users:
                if isinstance(found := own.get(name), (*_ATOMS, *_CONTAINERS)) and name in own:
                    self._bind(name, functools.partial(own.get, name, _MISSING))
                else:
                    self._pending.append((name, found))
            elif name in own or (is_users and name in self._assigned and not holder.is_native):
                self._bind(name, functools.partial(own.get, name, _MISSING))
            if not holder.is_namespace and name not in own and not name.startswith("__"):
                is_slot = isinstance(getattr(kind, name, None), _SLOTS)
                is_public = holder.origin is Origin.PARADEV and not name.startswith("_")
                if is_public or (
                    holder.origin is not Origin.PARADEV and (is_slot or holder.is_native)
                ):
                    self._visit_computed(name, value)

    def _visit_computed(self, name: str, holder: object) -> None:
        """Guards an attribute that lies in no dict, unless it is made anew at each read."""
        with contextlib.suppress(TypeError):
            holder = weakref.proxy(holder)  # A trace does not keep its `self` alive.
        read = functools.partial(getattr, holder, name, _MISSING)
        found = _attempt(read)
        if found is not _MISSING and _is_same(_attempt(read), found):
            self._bind(name, read)

    def _add_generator(self, state: Callable[[], object] | None) -> None:
        if state and self._is_new(state, state):
            self.generators.append(Guard("", lambda: pickle.dumps(state()), pickle.dumps(state())))


def _frozen_draws(name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name} draws from a random generator, so every call would get the numbers that the trace "
        "got. Draw outside and pass the array, or use paradev.normal_like(x, seed) or uniform_like "
        "with a seed that is a tensor argument."
    )


def _origin_of_class(value: object) -> Origin:
    kind = value if isinstance(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    return origin_of(vars(module)) if module else Origin.USER


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _is_passive(value: object) -> bool:
    return value is _MISSING or issubclass(type(value), (*_INERT, *_CONTAINERS, np.ndarray))


def _is_special(name: str, value: object) -> bool:
    return name.startswith("__") and type(value) is types.FunctionType


def _is_data(name: object, value: object, holder: _Holder) -> bool:
    """Following every module and class that a module has would lead through the whole process."""
    is_far = holder.is_namespace and issubclass(type(value), types.ModuleType | type)
    return isinstance(name, str) and not name.startswith("__") and not is_far


def _slots_of(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        yield from (n for n, x in vars(base).items() if type(x) is types.MemberDescriptorType)


def _state_reader(value: Any) -> Callable[[], object] | None:
    kind = type(value)
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return value.getstate  # type: ignore[no-any-return]
    if str(kind.__module__).startswith("numpy.random"):
        if issubclass(kind, np.random.Generator):
            return lambda: (value.bit_generator.state, value.bit_generator.seed_seq)
        return getattr(value, "get_state", None)
    return None if issubclass(kind, types.ModuleType) else generator_reader(value)


# Reading and comparing values


def _attempt(read: Callable[[], object]) -> object:
    try:
        return read()
    except Exception:
        return _MISSING


def _is_same(found: object, value: object) -> bool:
    return found is value or (
        isinstance(value, _ATOMS)
        and type(found) is type(value)
        and identity(found) == identity(value)
    )


def _items_of(container: Iterable[object]) -> list[object]:
    """Gives a container's items, and of a dict the keys too."""
    if isinstance(container, dict):
        return [*container, *dict.values(container)]
    return list(container.flat if isinstance(container, np.ndarray) else container)


def _guard_items(name: str, container: Iterable[object], items: list[object]) -> Guard:
    return Guard(name, functools.partial(_has_items, container, items), True, len(items))


def _guard_memory(name: str, value: object) -> Guard:
    """Guards the bytes of an array, a torch tensor or a buffer."""
    if _is_read_only(value):
        return Guard(name, functools.partial(_is_read_only, value), True)
    read = functools.partial(_has_digest, value, _digest(value))
    return Guard(name, read, True, as_array(value, kind_of(value)).nbytes // _BYTES_PER_CHECK)


def _is_read_only(value: object) -> bool:
    """Says whether the array is read-only, and all that it is a view of."""
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        if value.base is None or isinstance(value.base, bytes | mmap.mmap):
            return True
        value = value.base
    return False


def _has_items(container: Iterable[object], items: list[object]) -> bool:
    found = _items_of(container)
    return len(found) == len(items) and (
        all(map(operator.is_, found, items)) or all(map(_is_same, found, items))
    )


def _has_digest(value: object, digest: object) -> bool:
    return _digest(value) == digest


def _digest(value: object) -> object:
    plain = value if type(value) is np.ndarray else as_array(value, kind_of(value))
    return plain.shape, plain.dtype, xxhash.xxh3_128_digest(plain.ravel("K").view(np.uint8).data)
