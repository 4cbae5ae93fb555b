"""Copies of an op's attributes, for whatever uses them after the call has returned."""

from __future__ import annotations

import contextlib
import logging
import random
import types
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from typing import Any

import numpy as np

from paradev.values import parcels
from paradev.values.leaves import ADAPTED_KINDS, Handle, adapter_of, generator_reader, kind_of
from paradev.values.records import own_attributes

_UNCHANGING = (type(None), int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype)
_PLAIN = frozenset([type(None), bool, int, float, str, bytes, tuple, list, dict])
_SHARED = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(Handle, Iterator, random.Random, types.EllipsisType),
)
_SHARED_MODULES = ("numpy.random", "paradev.")

_written: set[tuple[str, type]] = set()
"""Each op whose kernel has changed an attribute, with the type of that."""


def snapshot(value: Any, of_object: Callable[[object], object] | None = None) -> Any:
    """Copies arrays and plain containers, and gives any other mutable value to `of_object`."""
    kind = type(value)
    if isinstance(value, _UNCHANGING):
        return value
    if kind is dict:
        return {key: snapshot(item, of_object) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([snapshot(item, of_object) for item in value])
    if kind is slice:
        return slice(*snapshot((value.start, value.stop, value.step), of_object))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy("K")
    if kind is set or kind is bytearray:
        return value.copy()
    if kind is memoryview:
        return np.array(value).data
    if (leaf_kind := kind_of(value)) in ADAPTED_KINDS:
        return adapter_of(leaf_kind).copy(value)
    return value if _is_shared(value) else (of_object or _copy_of)(value)


class Likeness:
    """Remembers an object as it is now. One that cannot be pickled, as a lock, is only itself."""

    def __init__(self, value: object) -> None:
        self.value: Any = value
        self._shared: list[object] = []
        self._data = _pickled(value, self._shared)

    def holds(self) -> bool:
        """Says whether the object is still as it was."""
        shared: list[object] = []
        data = _pickled(self.value, shared)
        return data == self._data and list(map(id, shared)) == list(map(id, self._shared))

    def copy(self) -> Any:
        """Makes an object that is as this one was."""
        if self._data is not None:
            with contextlib.suppress(Exception):  # Unpickling runs the object's own code.
                return parcels.loads(self._data, self._shared.__getitem__)
        return self.value


class KeptAttrs:
    """An op's attributes as they were at its call, for a kernel or a rule that runs later.

    That gets copies. If it writes to one, as to a log, the change is carried over to the original,
    and from then on the op shares attributes of that type with its caller.
    """

    def __init__(self, op_name: str, attrs: dict[str, Any]) -> None:
        self._op_name = op_name
        self.objects: dict[int, Likeness] = {}
        self.attrs = snapshot(attrs, self._note)

    @contextlib.contextmanager
    def lent(self) -> Iterator[dict[str, Any]]:
        copies = {
            key: Likeness(then.copy())
            for key, then in self.objects.items()
            if (self._op_name, type(then.value)) not in _written
        }
        try:
            yield snapshot(self.attrs, lambda x: copies[id(x)].value if id(x) in copies else x)
        finally:
            for key, copy in copies.items():
                if copy.value is not self.objects[key].value and not copy.holds():
                    self._write_back(copy, self.objects[key].value)

    def _note(self, value: object) -> object:
        self.objects[id(value)] = Likeness(value)
        return value

    def _write_back(self, copy: Likeness, original: object) -> None:
        before, after = own_attributes(copy.copy()), own_attributes(copy.value)
        for name, value in after.items():
            if name not in before or _pickled(value, []) != _pickled(before[name], []):
                object.__setattr__(original, name, value)
        if isinstance(original, MutableMapping):
            original.update(copy.value)
        elif isinstance(original, MutableSet):
            original |= copy.value
        elif isinstance(original, MutableSequence):
            original.clear()
            original.extend(copy.value)
        _written.add((self._op_name, type(original)))
        logging.getLogger("paradev").warning(
            "paradev: the op %s changes its %s attribute, so from now on it shares that with its "
            "caller, and sees later changes to it. Keep a kernel's state in context.resource.",
            *(self._op_name, type(original).__name__),
        )


def _pickled(value: object, shared: list[object]) -> bytes | None:
    """Pickles the value if it can, but for the parts that must be shared, which it lists."""

    def refer(part: object) -> int | None:
        if not _is_shared(part):
            return None
        shared.append(part)
        return len(shared) - 1

    try:
        return parcels.dumps(value, refer)
    except Exception:  # Pickling runs the object's own code.
        return None


def _copy_of(value: object) -> object:
    return Likeness(value).copy()


def _is_shared(value: object) -> bool:
    """Says whether a copy would not do for the value, as for a function or a random generator."""
    kind = type(value)
    if kind in _PLAIN:  # Pickling asks about every part, and most are these.
        return False
    if kind is object or issubclass(kind, _SHARED) or hasattr(kind, "__del__"):
        return True
    is_generator = generator_reader(value) is not None
    return is_generator or str(kind.__module__).startswith(_SHARED_MODULES)
