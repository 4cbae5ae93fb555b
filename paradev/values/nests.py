"""Nests of dicts, lists and tuples, taken apart in an order that is the same on every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.status import InvalidArgumentError, StatusError
from paradev.values.arrays import dtype_name
from paradev.values.leaves import Handle, Kind, as_array, is_object_array, kind_of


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
            raise InvalidArgumentError("the nest is too deep, or contains itself") from None
        self._order = sorted(range(len(paths)), key=lambda index: _sort_key(paths[index]))
        self.paths = [paths[index] for index in self._order]
        self.leaves = [leaves[index] for index in self._order]

    @property
    def keys(self) -> list[str | None]:
        """The paths for a fingerprint. Those of a flat dict are its keys, as in native code."""
        if self._spec is None:
            return [None]
        return [_key(path) for path in self.paths]

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """Gives a nest of the same form with these leaves, in the order of `leaves`."""
        if self._spec is None:
            return leaves[0]
        placed: list[Any] = [None] * len(leaves)
        for index, leaf in zip(self._order, leaves, strict=True):
            placed[index] = leaf
        return self._spec.unflatten(placed)

    def map(self, function: Callable[[Any], Any]) -> Any:
        return self.rebuild([function(leaf) for leaf in self.leaves])

    def name(self, index: int) -> str:
        return "the value" + (f" at {show_path(self.paths[index])}" if self.paths[index] else "")


def show_path(path: tuple[Any, ...]) -> str:
    return "".join(f"[{_plain(step)!r}]" for step in path)


def describe_leaves(value: Any) -> dict[str, Leaf]:
    try:
        nest = Nest(value)
    except StatusError:
        return {"": Leaf(type(value).__name__, ())}
    return {show_path(p): _describe(leaf) for p, leaf in zip(nest.paths, nest.leaves, strict=True)}


def _describe(leaf: Any) -> Leaf:
    if (kind := kind_of(leaf)) is Kind.OBJECT:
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
