"""Loads a library on all ranks or on none, and finds how the ranks' registries differ."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from paradev.collectives.call import Call
from paradev.ops import device_types, journal, registry
from paradev.ops.definitions import Attr
from paradev.ops.kernels import KernelDef
from paradev.ops.plugins import libraries
from paradev.ops.plugins.libraries import Library
from paradev.status import FailedPreconditionError, name_ranks

Contents = dict[str, str]
"""A description of each op, kernel and device type, by what it is."""
Blocking = Callable[[str, Callable[[Call], Any]], Any]

_MOST_SHOWN = 10


def load_library(blocking: Blocking, source: object) -> Library:
    with contextlib.ExitStack() as stack:

        def load(call: Call) -> tuple[Library, list[Contents]]:
            found = stack.enter_context(libraries.tentatively(source))
            return found, call.share(_contents(found.ops, found.kernels, found.device_types))

        library, contents = blocking("load_library", load)
        _require_equal(contents, f"load_library: {library.name} differs between ranks")
        assert isinstance(library, Library)
        return library


def check_registries(blocking: Blocking) -> None:
    def share(call: Call) -> list[Contents]:
        entries = list(journal.entries)
        ops = [entry.subject.name for entry in entries if entry.kind == "op"]
        added = [entry.subject for entry in entries if entry.kind == "kernel"]
        return call.share(_contents(ops, added, device_types.registered))

    _require_equal(blocking("check_registries", share), "the ranks' registries differ")


def _contents(ops: Iterable[str], kernels: Iterable[KernelDef], types: Iterable[str]) -> Contents:
    found = {f"op {name}": _described(registry.find(name)) for name in ops}
    found |= {f"kernel {kernel}": _code_of(kernel.function) for kernel in kernels}
    for plugin in map(device_types.registered.__getitem__, types):
        found[f"device type {plugin.name}"] = f"{plugin.version} with {', '.join(plugin.hooks)}"
    return found


def _require_equal(contents: list[Contents], headline: str) -> None:
    lines: list[str] = []
    culprits: set[int] = set()
    for subject in sorted({subject for each in contents for subject in each}):
        holders: dict[str, list[int]] = {}
        for rank, each in enumerate(contents):
            holders.setdefault(each.get(subject, "missing"), []).append(rank)
        if len(holders) > 1:
            most = max(holders.values(), key=len)
            culprits |= set(range(len(contents))).difference(most)
            rows = [f"\n    {name_ranks(ranks)}: {text}" for text, ranks in holders.items()]
            lines.append(f"\n  {subject}{''.join(rows)}")
    if lines:
        rest = len(lines) - _MOST_SHOWN
        raise FailedPreconditionError(
            headline
            + "".join(lines[:_MOST_SHOWN])
            + (f"\n  and {rest} more" if rest > 0 else "")
            + "\nInstall and load the same version of each library on every rank.",
            sorted(culprits),
        )


def _described(op: registry.Op) -> str:
    definition = op.described()

    def listed(arguments: Any) -> list[str]:
        return [name if kind is None else f"{name}: {kind}" for name, kind in arguments.items()]

    taken = listed(definition.inputs) + [_attr(*item) for item in definition.attrs.items()]
    parts = [f"({', '.join(taken)}) -> ({', '.join(listed(definition.outputs))})"]
    for name, each in definition.types.items():
        parts.append(f"{name}: {'|'.join(map(str, each or ['any']))}")
    if op.derivative:
        parts.append("with a gradient")
    if definition.shape:
        parts.append(f"shape rule of {_code_of(definition.shape)}")
    return ", ".join(parts if op.definition else [*parts, _code_of(op.kernel)])


def _attr(name: str, attr: Attr) -> str:
    allowed = " in " + "|".join(map(_portable, attr.allowed)) if attr.allowed else ""
    default = "" if attr.is_required else f" = {_portable(attr.default)}"
    return f"{name}: {attr.type}{allowed}{default}"


def _code_of(function: Any) -> str:
    """What the function calls, and the values that it closes over, are not looked at."""
    code = getattr(inspect.unwrap(function), "__code__", function)
    return f"code {hashlib.sha256(_portable(code).encode()).hexdigest()[:8]}"


def _portable(value: Any) -> str:
    """The same in every process, as an address or the order of a set is not."""
    if isinstance(value, CodeType):
        return _portable((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_portable, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_portable, value)))}}}"
    if isinstance(value, str | bytes) or " at 0x" not in repr(value):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
