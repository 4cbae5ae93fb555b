"""Copies of an op's attributes, for whatever uses them after the call has returned."""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import random
import types
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from typing import Any

import numpy as np

from paradev.values.leaves import Handle, Kind, kind_of

_UNCHANGING = (type(None), int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype)
# A copy of one of these would not do for the original.
_SHARED = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(Handle, Iterator, random.Random, types.EllipsisType),
)
_SHARED_MODULES = ("numpy.random", "paradev.")

_written: set[tuple[str, type]] = set()
"""Each op whose kernel has changed an attribute, with the type of that."""


def snapshot(value: Any, of_object: Callable[[Any], Any] | None = None) -> Any:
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
    if kind_of(value) is Kind.TORCH:
        return value.clone()
    return value if _is_shared(value) else (of_object or _copy_of)(value)


class Likeness:
    """An object as it is now. One that cannot be pickled, such as a lock, is only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._shared: list[Any] = []
        self._data = _pickled(value, self._shared)

    def holds(self) -> bool:
        shared: list[Any] = []
        data = _pickled(self.value, shared)
        return data == self._data and list(map(id, shared)) == list(map(id, self._shared))

    def copy(self) -> Any:
        if self._data is not None:
            with contextlib.suppress(Exception):  # Unpickling runs the object's own code.
                return _Unpickler(self._data, self._shared).load()
        return self.value


class KeptAttrs:
    """A kernel or a rule that runs later gets copies, unless it writes to them, as to a log."""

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

    def _note(self, value: Any) -> Any:
        self.objects[id(value)] = Likeness(value)
        return value

    def _write_back(self, copy: Likeness, original: Any) -> None:
        before, after = _fields(copy.copy()), _fields(copy.value)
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


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(stream, 5)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        if not _is_shared(value):
            return None
        self._shared.append(value)
        return len(self._shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, index: Any) -> Any:
        return self._shared[index]


def _pickled(value: Any, shared: list[Any]) -> bytes | None:
    stream = io.BytesIO()
    try:
        _Pickler(stream, shared).dump(value)
    except Exception:  # Pickling runs the object's own code.
        return None
    return stream.getvalue()


def _copy_of(value: Any) -> Any:
    return Likeness(value).copy()


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if kind is object or issubclass(kind, _SHARED) or hasattr(kind, "__del__"):
        return True
    is_generator = (kind.__module__, kind.__name__) == ("torch._C", "Generator")
    return is_generator or str(kind.__module__).startswith(_SHARED_MODULES)


def _fields(value: Any) -> dict[str, Any]:
    """Those in its dict and in its slots."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else [state]
    return {name: field for part in parts for name, field in (part or {}).items()}
