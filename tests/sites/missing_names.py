"""A script that prints each name of the standard library that the given sources use in vain.

A Python that was built for old systems lacks some, and a newer one drops others.
"""

import ast
import pkgutil
import sys
from pathlib import Path


def dotted_names(tree):
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    yield from modules.values()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), attribute, ast.Load()) if name in modules:
                yield f"{modules[name]}.{attribute}"


for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*.py")):
    for name in sorted(set(dotted_names(ast.parse(path.read_bytes())))):
        # Python sets sys.last_value and its kin only after an uncaught exception.
        if name.partition(".")[0] in sys.stdlib_module_names and not name.startswith("sys.last_"):
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                print(f"{path.name}: {name}")
