"""Describes what paradev offers to programs. Run it to print `released.json` for a release."""

import contextlib
import enum
import importlib
import inspect
import io
import json
import re

MODULES = "paradev", "paradev.torch", "paradev.testing", "paradev.guard"
COMMANDS = "run", "report", "doctor", "bench"
_MADE_BY_PARADEV = {
    "Function",
    "KernelContext",
    "KernelDef",
    "Library",
    "OpDef",
    "ParallelTensor",
    "Step",
}


def describe():
    """For each public name: its parameters if it has any, or else a list of facts about it."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in COMMANDS:
        found |= {f"paradev {command} {flag}": [] for flag in _flags(command)}
    return dict(sorted(found.items()))


def parameters(function):
    """Each is its name, its kind, and its default's repr or None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def _describe(name, value):
    if not inspect.isclass(value):
        return {name: parameters(value)}
    if hasattr(value, "DESCRIPTOR"):
        return {name: [], **_fields(name, value.DESCRIPTOR)}
    if issubclass(value, enum.Enum):
        return {name: [], **{f"{name}.{item.name} = {item.value}": [] for item in value}}
    found = {name: []}
    for base in value.__mro__:
        if base is not value and issubclass(base, BaseException):
            found[f"{name} is a {base.__name__}"] = []
        if not base.__module__.startswith("paradev"):
            continue
        for member in filter(_is_public, [*vars(base), *inspect.get_annotations(base)]):
            item = inspect.getattr_static(value, member, None)
            is_method = inspect.isfunction(item) or isinstance(item, classmethod | staticmethod)
            found[f"{name}.{member}"] = parameters(getattr(value, member)) if is_method else []
    if value.__name__ in _MADE_BY_PARADEV:
        found.pop(f"{name}.__init__", None)
    return found


def _is_public(member):
    protocols = "init", "call", "enter", "exit", "iter", "len", "getitem", "array"
    return not member.startswith("_") or member in (f"__{name}__" for name in protocols)


def _fields(name, message):
    found = {}
    for field in message.fields:
        found[f"{name}.{field.name} = {field.number}"] = []
        if field.message_type:
            found |= _fields(f"{name}.{field.name}", field.message_type)
    return found


def _flags(command):
    from paradev.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
        main([command, "--help"])
    lines = re.findall(r"^  (-\S.*?)(?:  |$)", usage.getvalue(), re.MULTILINE)
    return {flag for line in lines for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line)}


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in describe().items())
    print("{", ",\n".join(rows), "}", sep="\n")
