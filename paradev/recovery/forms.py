"""The shapes and dtypes that a State begins with, against which a resume is checked.

A field may grow as a run goes on. So a resume is amiss only where this run begins neither as the
saved one began, nor as it ended.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from paradev.checkpoints.codec import ForParallelTensor, ForTorchTensor, StandIn
from paradev.recovery import foreign
from paradev.recovery.notices import KeyPath, name_path
from paradev.values import containers
from paradev.values.leaves import Handle, Kind, kind_of

Forms = dict[KeyPath, str]

_MOST_PER_FIELD = 1000


def forms_of(fields: dict[str, Any]) -> Forms:
    """Of the first values in each field, by path."""
    return {
        path: form
        for name, value in fields.items()
        for path, form in islice(_walk(value, (name,)), _MOST_PER_FIELD)
    }


def misfits(own: Forms, saved_start: Forms | None, saved: dict[str, Any]) -> list[str]:
    """At most one for each field. A file of an early release does not say how its run began."""
    found: dict[str, str] = {}
    for path, form in own.items():
        if path[0] in found or path[0] not in saved or form == "None":
            continue
        value = functools.reduce(containers.item_of, path, saved)
        present = "nothing" if value is None else _form(value)
        if saved_start is None:  # Lists, and arrays that begin empty, are there to grow.
            is_amiss = "[" in form and "[" in present and "[0" not in form
        else:
            is_amiss = saved_start.get(path) != form
        if is_amiss and present != form:
            found[path[0]] = f"{name_path(path)} is {form} here and {present} there"
    return list(found.values())


def _walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    yield path, _form(value)
    if containers.is_container(value):
        for key, item in containers.entries(value):
            yield from _walk(item, (*path, key))


def _form(value: Any) -> str:
    if isinstance(value, ForParallelTensor | ForTorchTensor):
        value = value.content
    if isinstance(value, np.ndarray | Handle) or kind_of(value) is Kind.TORCH:
        array: Any = value
        return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    if containers.is_container(value):
        return f"a {'dict' if isinstance(value, dict) else 'sequence'} of {len(value)}"
    if isinstance(value, StandIn) or foreign.is_live(value):
        return "an object"
    if isinstance(value, np.generic) and value.dtype.name not in ("float64", "int64", "bool"):
        return "a scalar" if isinstance(value, str | bytes) else f"a {value.dtype.name} scalar"
    return "None" if value is None else "a scalar" if containers.is_atom(value) else "a generator"
