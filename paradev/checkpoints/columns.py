"""Long runs of like values, such as a history of losses, as a few arrays.

A node for each value would cost microseconds and tens of bytes of the header.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paradev.values.containers import is_namedtuple

LEAST_LENGTH = 1024

_DTYPES: dict[type, type] = {float: np.float64, int: np.int64, bool: np.bool_}
_CELLS = (float, int, bool, str, type(None), np.number, np.bool_)


def as_array(values: Sequence[Any]) -> NDArray[Any] | None:
    """If they are numbers of one type, and an array holds them exactly."""
    kind = type(values[0])
    is_numpy = issubclass(kind, np.generic) and values[0].dtype.kind in "biufc"
    if (is_numpy or kind in _DTYPES) and set(map(type, values)) == {kind}:
        with suppress(OverflowError):
            return np.array(values, _DTYPES.get(kind, kind))
    return None


def are_cells(values: Sequence[Any]) -> bool:
    """Whether none is a container or an array, whose names in the file follow their paths."""
    return all(issubclass(kind, _CELLS) for kind in set(map(type, values)))


def transposed(rows: Sequence[Any], *, any_order: bool) -> Any:
    """Rows of one form as a single row of that form, whose cells are the columns; or None."""
    first = rows[0]
    kind = type(first)
    if not (kind in (dict, list, tuple) or is_namedtuple(first)) or not first:
        return None
    # A namedtuple is known by its name and fields, since ranks may have other classes for it.
    kinds = {(each.__name__, getattr(each, "_fields", each)) for each in set(map(type, rows))}
    if len(kinds) > 1 or set(map(len, rows)) != {len(first)}:
        return None
    if kind is dict:
        form = frozenset if any_order else tuple
        if any(type(key) is not str for key in first) or len(set(map(form, rows))) > 1:
            return None
    keys = first if kind is dict else range(len(first))
    columns = [list(map(itemgetter(key), rows)) for key in keys]
    if not all(map(are_cells, columns)):
        return None
    if kind is dict:
        return dict(zip(first, columns, strict=True))
    return columns if kind is list else tuple.__new__(kind, columns)


def rows_of(columns: Any) -> list[Any]:
    kind = type(columns)
    if kind is dict:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    rows = zip(*columns, strict=True)
    return list(map(list, rows)) if kind is list else [tuple.__new__(kind, row) for row in rows]
