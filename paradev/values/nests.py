"""Nests of dicts, lists and tuples, taken apart in an order that is the same on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.status import InvalidArgumentError, StatusError
from paradev.values import records
from paradev.values.arrays import dtype_name
from paradev.values.leaves import Handle, Kind, as_array, is_object_array, kind_of

STATIC_TOPICS = ("class of the value", "static ")
"""How the names of a nest's `statics` begin."""

_TOO_DEEP = "the nest is too deep, or contains itself"


class Leaf(NamedTuple):
    """A leaf's dtype and shape, for an error that shows how ranks differ."""

    dtype: str
    shape: tuple[int, ...]
    is_object: bool = False
    """Then `dtype` is the name of its type, in which ranks are free to differ."""

    def __str__(self) -> str:
        return self.dtype if self.is_object else f"{self.dtype}{list(self.shape)}"


class Nest:
    """A value taken apart into `leaves` and their `paths`, which can be put together again.

    Leaves are sorted by path, so that dicts match by key whatever their order. None is a leaf, and
    so is whatever `is_leaf` accepts. Use this for every walk over a user's values.
    """

    def __init__(self, value: Any, is_leaf: Callable[[Any], bool] | None = None) -> None:
        self.paths: list[tuple[Any, ...]] = [()]
        self.leaves: list[Any] = [value]
        self._spec: Any = None
        if type(value) is np.ndarray or isinstance(value, Handle | int | float | np.generic):
            return
        import optree

        try:
            paths, leaves, self._spec = optree.tree_flatten_with_path(
                value, is_leaf, none_is_leaf=True
            )
        except RecursionError:
            raise InvalidArgumentError(_TOO_DEEP) from None
        self._order = sorted(range(len(paths)), key=lambda index: _sort_key(paths[index]))
        self.paths = [paths[index] for index in self._order]
        self.leaves = [leaves[index] for index in self._order]

    @property
    def keys(self) -> list[str | None]:
        """The paths for a fingerprint. Those of a flat dict are its keys, as in native code."""
        return [_key(path) for path in self.paths]

    @property
    def statics(self) -> dict[str, str]:
        """What ranks must agree on beyond the leaves, in words."""
        return {}

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """Gives a nest of the same form with these leaves, in the order of `leaves`."""
        if self._spec is None:
            return leaves[0]
        placed: list[Any] = [None] * len(leaves)
        for index, leaf in zip(self._order, leaves, strict=True):
            placed[index] = leaf
        return self._spec.unflatten(placed)

    def bare(self, leaves: Sequence[Any]) -> Any:
        """Is `rebuild` with dicts in place of records, for where their classes cannot go."""
        return self.rebuild(leaves)

    def map(self, function: Callable[[Any], Any]) -> Any:
        return self.rebuild([function(leaf) for leaf in self.leaves])

    def name(self, index: int) -> str:
        return "the value" + (f" at {show_path(self.paths[index])}" if self.paths[index] else "")


class _Static(NamedTuple):
    value: object


class _Record(NamedTuple):
    shell: records.Shell
    fields: OpenNest


class OpenNest(Nest):
    """A nest that goes into records too. What is static in those is none of its leaves."""

    _parts: list[tuple[tuple[Any, ...], _Static | _Record | None]] | None = None
    """What stands at each path of the nest around the records, if that is not just leaves."""

    def __init__(
        self, value: Any, is_leaf: Callable[[Any], bool] | None = None, is_inside: bool = False
    ) -> None:
        super().__init__(value, is_leaf)
        if not (is_inside or any(map(records.is_record, self.leaves))):
            return
        outer = zip(self.paths, self.leaves, strict=True)
        self.paths, self.leaves, self._parts = [], [], []
        for path, leaf in outer:
            part: _Static | _Record | None = None
            is_whole = is_leaf is not None and is_leaf(leaf)
            if not is_whole and records.is_record(leaf):
                try:
                    shell, fields = records.Shell.of(leaf)
                    part = _Record(shell, OpenNest(fields, is_leaf, is_inside=True))
                except RecursionError:
                    raise InvalidArgumentError(_TOO_DEEP) from None
                self.paths += [path + rest for rest in part.fields.paths]
                self.leaves += part.fields.leaves
            elif not is_whole and is_inside and records.is_static(leaf):
                part = _Static(leaf)
            else:
                self.paths.append(path)
                self.leaves.append(leaf)
            self._parts.append((path, part))

    @property
    def has_records(self) -> bool:
        return self._parts is not None

    @property
    def statics(self) -> dict[str, str]:
        return dict(self._statics(())) if self._parts else {}

    def _statics(self, prefix: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
        for path, part in self._parts or ():
            where = show_path(prefix + path)
            if isinstance(part, _Static):
                yield f"static field {where}", records.spelled(part.value)
            elif part:
                cls, value = part.shell.cls, f"the value{where and f' at {where}'}"
                yield f"class of {value}", f"{cls.__module__}.{cls.__qualname__}"
                for name, static in part.shell.statics.items():
                    what = f"field {where}[{name!r}]" if name else f"data of {value}"
                    yield f"static {what}", records.spelled(static)
                yield from part.fields._statics(prefix + path)

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        return self._built(iter(leaves), False) if self._parts else super().rebuild(leaves)

    def bare(self, leaves: Sequence[Any]) -> Any:
        return self._built(iter(leaves), True) if self._parts else super().rebuild(leaves)

    def _built(self, leaves: Iterator[Any], is_bare: bool) -> Any:
        outer = []
        for _, part in self._parts or ():
            if part is None:
                outer.append(next(leaves))
            elif isinstance(part, _Static):
                outer.append(() if is_bare else part.value)
            else:
                fields = part.fields._built(leaves, is_bare)
                outer.append(fields if is_bare else part.shell.filled(fields))
        return super().rebuild(outer)

    def __getstate__(self) -> dict[str, object]:
        """Its pickle is of the form alone."""
        return {**vars(self), "leaves": []}


def show_path(path: tuple[Any, ...]) -> str:
    return "".join(f"[{_plain(step)!r}]" for step in path)


def describe_leaves(value: Any, is_gather: bool = False) -> dict[str, Leaf]:
    try:
        nest = Nest(value) if is_gather else OpenNest(value)
    except StatusError:
        return {"": Leaf(type(value).__name__, ())}
    pairs = zip(nest.paths, nest.leaves, strict=True)
    return {show_path(path): _describe(leaf, is_gather) for path, leaf in pairs}


def _describe(leaf: Any, is_gather: bool) -> Leaf:
    if (kind := kind_of(leaf)) is Kind.OBJECT or (is_gather and kind is Kind.JAX):
        if is_object_array(leaf):
            return Leaf(str(leaf.dtype), leaf.shape)
        return Leaf(type(leaf).__name__, (), is_object=True)
    try:
        array = as_array(leaf, kind)
    except Exception:  # A tensor whose op failed raises that op's error.
        return Leaf(f"unreadable {type(leaf).__name__}", ())
    return Leaf(dtype_name(array.dtype), array.shape)


def _plain(step: Any) -> Any:
    """Makes equal keys read the same, as `np.str_("a")` and `"a"` do not."""
    return step.item() if isinstance(step, np.generic) else step


def _sort_key(path: tuple[Any, ...]) -> list[str]:
    return [step if isinstance(step, str) else "\0" + repr(_plain(step)) for step in path]


def _key(path: tuple[Any, ...]) -> str | None:
    if len(path) == 1 and isinstance(path[0], str):
        return path[0]
    return "\0" + show_path(path) if path else None
