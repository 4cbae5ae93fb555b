"""The names in a piece of code, sorted by what its bytecode does with them."""

from __future__ import annotations

import dis
import functools
import re
import types
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_ADDERS = ("append", "appendleft", "extend")
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "globals", "eval", "asdict", "astuple"}
_REFLECTION |= {"__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
# What follows `getattr` in `getattr(self.a, "b", None)`, which names its attribute after all.
_LITERAL_ARGUMENTS = re.compile(
    r"LOAD_(FAST\w*|DEREF|GLOBAL) (LOAD_ATTR )*LOAD_CONST (LOAD_(CONST|SMALL_INT) )?(PRE)?CALL\b"
)


class Mentions(NamedTuple):
    attributes: frozenset[str]
    """With the strings that could be given to `getattr`."""
    globals: frozenset[str]
    assigned: frozenset[str]
    """Attributes that it sets."""
    only_written: frozenset[str]
    """Those that it only sets or updates, as in `calls += 1` or `self.log.append(x)`."""
    read: frozenset[str]
    imports: tuple[str, ...]
    """With their leading dots."""
    reflects: bool
    """Whether it can reach attributes that it does not name."""


@functools.lru_cache(4096)
def mentions_in(code: types.CodeType) -> Mentions:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    attributes = [step for step in steps if step.opname in _ATTRIBUTE_LOADS]
    globals_ = [step for step in steps if step.opname in _GLOBAL_LOADS]
    loads = [*attributes, *globals_, *(step for step in steps if step.opname == "LOAD_DEREF")]
    # Every link of `self.counts["a"] += 1` begins at the column at which the whole target does.
    targets = {_start(step) for step in steps if step.opname in _STORES}
    targets |= {_start(step) for step in attributes if step.argval in _ADDERS}
    stores = [step for step in steps if step.opname in _STORES and step.argval]
    kept_lines = {_start(step)[0] for step in steps if step.opname.startswith("STORE_FAST")}
    written = {
        (line, step.argval)
        for step in (*loads, *stores)
        for line, column in [_start(step)]
        if column is not None and (line, column) in targets and line not in kept_lines
    }
    strings = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    read = strings | {s.argval for s in loads if (_start(s)[0], s.argval) not in written}
    return Mentions(
        frozenset(strings | {step.argval for step in attributes}),
        frozenset(step.argval for step in globals_),
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(name for _, name in written) - read,
        frozenset(read),
        tuple(
            "." * steps[index - 2].argval + step.argval
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
        any(_reflects(steps, index) for index in range(len(steps))),
    )


def _reflects(steps: list[dis.Instruction], index: int) -> bool:
    step = steps[index]
    if step.opname not in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) or step.argval not in _REFLECTION:
        return False
    following = " ".join(later.opname for later in steps[index + 1 : index + 10])
    return not (step.argval in ("getattr", "hasattr") and _LITERAL_ARGUMENTS.match(following))


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    place = step.positions or dis.Positions()
    return place.lineno, place.col_offset
