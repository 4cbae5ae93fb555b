"""The Python around the express path: making methods that try it first, and ending its calls."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

from paradev.collectives.call import Call
from paradev.collectives.catalog import COLLECTIVES, Collective
from paradev.native import _native
from paradev.values import parcels
from paradev.values.leaves import Wrap

F = TypeVar("F", bound=Callable[..., object])

FIELDS = (
    *("x", "op", "root", "out", "name", "timeout"),
    *("parts", "exclusive", "in_place", "weight", "wait"),
)
"""The arguments of all collectives, in the order of `Arguments` in native/express.h."""

_native.dumps, _native.loads = parcels.pickle_without_arrays, pickle.loads


def express_collective(function: F) -> F:
    """Makes the device's method for the collective of that name try `self._express` first.

    The function runs if that is None or gives `DECLINED`. A field that is not among its parameters
    is None.
    """
    record = COLLECTIVES[function.__name__]
    _self, *parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: ... if p.default is p.empty else p.default for p in parameters}
    method = _native.ExpressMethod(
        function,
        "_express",
        ((record.name, record.pattern), *map(defaults.get, FIELDS)),
        (None, *(field if field in defaults else None for field in FIELDS)),
        bytes(1 + FIELDS.index(p.name) for p in parameters if p.kind is not p.KEYWORD_ONLY),
    )
    return cast(F, method)


def whole_call(kind: str, given: dict[str, Any], wrap: Wrap) -> Callable[[Call], object]:
    """Gives the body of a call that the express path has declined before it began."""
    record = COLLECTIVES[kind]
    return lambda call: record.kernel(call, wrap, **_arguments(record, given))


def rest_of_call(
    error: BaseException | None, kind: str, given: dict[str, Any], wrap: Wrap
) -> Callable[[Call], object]:
    """Gives the body that ends an express call: by its error, or else the general way."""
    record = COLLECTIVES[kind]
    arguments = _arguments(record, given)
    errors = [] if error is None else [error]  # No frame in its traceback may keep it.

    def body(call: Call) -> object:
        if not errors:
            return record.general(call, wrap, **arguments)
        record.note(call, given["x"], arguments)
        raise errors.pop()

    return body


def _arguments(record: Collective, given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in record.signature.parameters}
