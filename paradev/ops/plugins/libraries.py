"""Libraries: modules that register ops, kernels and device types as they are imported.

A library loads whole or not at all, on one rank or on all of them. Ranks compare what they have
registered as text, in which a digest of its bytecode stands for each function.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from paradev.collectives.call import Call
from paradev.ops import device_types
from paradev.ops.definitions import Attr
from paradev.ops.device_types import DeviceType
from paradev.ops.kernels import KernelDef
from paradev.ops.plugins.registration import Entry, capturing, journal
from paradev.ops.registry import CPU, Op
from paradev.status import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    minority,
    name_ranks,
    ranks_by_value,
)

Source = str | os.PathLike[str] | ModuleType
Contents = dict[str, str]
"""A description of each op, kernel and device type, by what it is."""
Blocking = Callable[[str, Callable[[Call], Any]], Any]
"""Runs a function as a collective of that name."""

_MOST_SHOWN = 10
_LIBRARIES, _DEVICES = "paradev.libraries", "paradev.devices"
_SHIPPED_DEVICES = {"TORCH": "paradev.ops.plugins.torch_device"}


@dataclass(frozen=True)
class Library:
    """What a library registered: the names of its ops and device types, and its kernels."""

    name: str
    """The module's name, or the file's path."""
    ops: tuple[str, ...]
    kernels: tuple[KernelDef, ...] = field(repr=False)
    device_types: tuple[str, ...]


_loaded: dict[str, tuple[Library, list[Entry]]] = {}
"""Each library by its resolved name, with what it registered. `_lock` guards it and `_loading`."""
_loading: set[str] = set()
_lock = threading.RLock()  # Like the import lock, it is held while a library's own code runs.


def load_library(source: Source) -> Library:
    """Loads a library of ops, kernels or device types on this rank, which needs no device.

    `source` is one of these:

    - a Python file, such as `"my_ops.py"` or a `Path`
    - the name of an entry point of the group `paradev.libraries`
    - a module, or its name
    - a function to call, such as `"my_package.ops:register"`, also as an entry point's value

    A library loads once. Loading it again, or after a plain `import`, gives the same listing. If it
    raises, what it registered is removed, and it can be loaded again once it is mended. Another
    library that it loaded with `load_library` stays. `ParallelDevice.load_library` loads on every
    rank or on none.

    ```python
    library = paradev.load_library(path_of_my_ops)
    print(library.ops, library.kernels, library.device_types)
    ```
    """
    with tentatively(source) as library:
        return library


@contextlib.contextmanager
def tentatively(source: object) -> Iterator[Library]:
    """Loads a library for a block. If that raises, a library that was new is unloaded again."""
    name, before = resolved(source), set(sys.modules)
    added: list[Entry] = []
    is_new = False
    try:
        with _lock:
            if name not in _loaded:
                is_new, _loaded[name] = True, _load(name, added)
            library, _ = _loaded[name]
        yield library
    except BaseException:
        with _lock:
            for other, (_, own) in list(_loaded.items()):
                if (is_new and other == name) or not set(own).isdisjoint(added):
                    del _loaded[other]
            for entry in reversed(added):
                entry.undo()
            _unimport({module for entry in added for module in entry.modules} - before)
        raise


def resolved(source: object) -> str:
    """Gives an absolute path, a module's name or `module:function`, which resolves to itself."""
    if isinstance(source, ModuleType):
        return source.__name__
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and (source.endswith((".py", ".so")) or os.sep in source)
    ):
        return str(Path(os.path.expanduser(source)).resolve())
    if isinstance(source, str):
        name = _entry_points(_LIBRARIES).get(source, source)
        if all(part.isidentifier() for part in name.replace(":", ".", 1).split(".")):
            return name
        if source:
            raise _not_found(source)
    raise InvalidArgumentError(f"a library is a path, a name or a module, not {source!r:.80}")


def knows_device_type(name: str) -> bool:
    return name == CPU or name in device_types.registered or name in _device_libraries()


def device_type(name: str) -> DeviceType | None:
    """Finds a device type, and loads its library if need be. Gives None for the CPU."""
    if name != CPU and name not in device_types.registered:
        known = _device_libraries()
        if name not in known:
            names = ", ".join(sorted({CPU, *device_types.registered, *known}))
            raise NotFoundError(
                f"there is no device type {name}, only {names}. Install its plugin, or load it "
                "with paradev.load_library before opening the device."
            )
        with tentatively(known[name]):
            if name not in device_types.registered:
                raise FailedPreconditionError(f"{known[name]} registers no device type {name}")
    return device_types.registered.get(name)


def _device_libraries() -> dict[str, str]:
    return _SHIPPED_DEVICES | {name.upper(): to for name, to in _entry_points(_DEVICES).items()}


def _entry_points(group: str) -> dict[str, str]:
    from importlib import metadata

    return {
        point.name: point.module + (f":{point.attr}" if point.attr else "")
        for point in metadata.entry_points(group=group)
    }


def _load(name: str, added: list[Entry]) -> tuple[Library, list[Entry]]:
    if name in _loading:
        raise FailedPreconditionError(f"the library {name} loads itself")
    _loading.add(name)
    try:
        with capturing(added):
            (_run_file if os.path.isabs(name) else _import)(name)
    finally:
        _loading.remove(name)
    # A plain import may have come first.
    module = _module_of_file(name) if os.path.isabs(name) else name.partition(":")[0]
    own = [
        entry
        for entry in list(journal)
        if entry in added or (entry.modules and f"{entry.modules[0]}.".startswith(f"{module}."))
    ]
    subjects = [entry.subject for entry in own]
    library = Library(
        name,
        tuple(each.name for each in subjects if isinstance(each, Op)),
        tuple(each for each in subjects if isinstance(each, KernelDef)),
        tuple(each.name for each in subjects if isinstance(each, DeviceType)),
    )
    return library, own


def _import(name: str) -> None:
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise _not_found(name) from None
        raise
    if path:
        try:
            register: Callable[[], object] = operator.attrgetter(path)(found)
        except AttributeError:
            raise NotFoundError(f"the library {module} has no function {path}") from None
        register()


def _run_file(path: str) -> None:
    if not os.path.isfile(path):
        raise NotFoundError(f"there is no file {path}")
    if not path.endswith(".py"):
        raise InvalidArgumentError(f"a library's file is Python source that ends in .py: {path}")
    if _module_of_file(path):
        return
    name = f"paradev_library_{Path(path).stem.replace('.', '_')}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    try:
        # No cached bytecode, which could outlive an edit made within the same second.
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules.pop(name, None)  # Its functions then travel to workers by value.


def _module_of_file(path: str) -> str | None:
    """Gives the module as which the file has been imported."""
    for name in {entry.modules[0] for entry in list(journal) if entry.modules}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and os.path.realpath(file) == path:
            return name
    return None


def _unimport(modules: set[str]) -> None:
    """Makes the next import run these modules again, or what they registered would be missing."""
    for name in modules:
        module, (parent, _, child) = sys.modules.pop(name, None), name.rpartition(".")
        if module and getattr(sys.modules.get(parent), child, None) is module:
            delattr(sys.modules[parent], child)


def _not_found(name: str) -> NotFoundError:
    installed = ", ".join(sorted(_entry_points(_LIBRARIES))) or "none"
    return NotFoundError(
        f"there is no library {name!r}: no module has that name, and no {_LIBRARIES} entry point "
        f"(installed: {installed}). A file's name ends in .py."
    )


def load_on_all_ranks(blocking: Blocking, source: object) -> Library:
    """Loads a library as a collective. If any rank fails or differs, all unload it and raise."""
    with contextlib.ExitStack() as stack:

        def load(call: Call) -> tuple[Library, list[Contents]]:
            found = stack.enter_context(tentatively(source))
            return found, call.share(_contents(_loaded[found.name][1]))

        library, contents = blocking("load_library", load)
        _require_equal(contents, f"load_library: {library.name} differs between ranks")
        assert isinstance(library, Library)
        return library


def check_registries(blocking: Blocking) -> None:
    """Raises on every rank if the ranks' users have not registered the same things."""
    contents = blocking("check_registries", lambda call: call.share(_contents(journal)))
    _require_equal(contents, "the ranks' registries differ")


def _contents(entries: Iterable[Entry]) -> Contents:
    found = {}
    for each in [entry.subject for entry in entries]:
        if isinstance(each, Op):
            found[f"op {each.name}"] = _described(each)
        elif isinstance(each, KernelDef):
            found[f"kernel {each}"] = _code_of(each.function)
        else:
            found[f"device type {each.name}"] = f"{each.version} with {', '.join(each.hooks)}"
    return found


def _require_equal(contents: list[Contents], headline: str) -> None:
    lines: list[str] = []
    culprits: set[int] = set()
    for subject in sorted({subject for each in contents for subject in each}):
        texts = {rank: each.get(subject, "missing") for rank, each in enumerate(contents)}
        if len(holders := ranks_by_value(texts)) > 1:
            culprits.update(minority(texts))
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


def _described(op: Op) -> str:
    definition = op.described()

    def listed(arguments: Mapping[str, object]) -> list[str]:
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


def _code_of(function: Callable[..., object]) -> str:
    """Gives a digest of the function, but not of what it calls or of what it closes over."""
    import hashlib  # It loads OpenSSL.

    code = getattr(inspect.unwrap(function), "__code__", function)
    return f"code {hashlib.sha256(_portable(code).encode()).hexdigest()[:8]}"


def _portable(value: object) -> str:
    """Gives the same text in every process, which an address or the order of a set would not."""
    if isinstance(value, CodeType):
        return _portable((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_portable, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_portable, value)))}}}"
    if isinstance(value, str | bytes) or " at 0x" not in repr(value):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
