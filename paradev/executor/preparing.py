# SHIM
from typing import Any


def compute_task(context: Any, *arguments: Any) -> Any:
    return context._prepare(*arguments)
