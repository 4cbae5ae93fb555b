"""Libraries: modules that register ops, kernels and device types as they are imported."""

from __future__ import annotations

import contextlib
import importlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from paradev.ops import device_types, journal
from paradev.ops.device_types import DeviceType
from paradev.ops.journal import Entry
from paradev.ops.kernels import KernelDef
from paradev.ops.registry import CPU
from paradev.status import FailedPreconditionError, InvalidArgumentError, NotFoundError

_LIBRARIES, _DEVICES = "paradev.libraries", "paradev.devices"
_SHIPPED_DEVICES = {"TORCH": "paradev.ops.plugins.torch_device"}


@dataclass(frozen=True)
class Library:
    """What a library registered."""

    name: str
    """The module's, or the file's path."""
    ops: tuple[str, ...]
    kernels: tuple[KernelDef, ...] = field(repr=False)
    device_types: tuple[str, ...]


_loaded: dict[str, tuple[Library, list[Entry]]] = {}
_loading: set[str] = set()
_lock = threading.RLock()  # Like the import lock, it is held while a library's own code runs.


def load_library(source: str | os.PathLike[str] | ModuleType) -> Library:
    """Loads a library on this rank, once. If it raises, nothing that it registered stays.

    `source` is a Python file, the name of a "paradev.libraries" entry point, or a module or its
    name.
    """
    with tentatively(source) as library:
        return library


@contextlib.contextmanager
def tentatively(source: object) -> Iterator[Library]:
    """If the block raises, a library that was new is unloaded again."""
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
    """An absolute path, a module's name, or `module:function`. Resolving that changes nothing."""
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
    """Loads the library that supplies it, if need be. None for the CPU."""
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
        with journal.capturing(added):
            (_run_file if os.path.isabs(name) else _import)(name)
    finally:
        _loading.remove(name)
    # A plain import may have come first.
    module = _module_of_file(name) if os.path.isabs(name) else name.partition(":")[0]
    own = [
        entry
        for entry in list(journal.entries)
        if entry in added or (entry.modules and f"{entry.modules[0]}.".startswith(f"{module}."))
    ]
    library = Library(
        name,
        tuple([entry.subject.name for entry in own if entry.kind == "op"]),
        tuple([entry.subject for entry in own if entry.kind == "kernel"]),
        tuple([entry.subject.name for entry in own if entry.kind == "device type"]),
    )
    return library, own


def _import(name: str) -> None:
    module, _, path = name.partition(":")
    try:
        found: Any = importlib.import_module(module)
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
    """The module as which the file has been imported."""
    for name in {entry.modules[0] for entry in list(journal.entries) if entry.modules}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and os.path.realpath(file) == path:
            return name
    return None


def _unimport(modules: set[str]) -> None:
    """The next import must run them again, or what they registered would be missing."""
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
