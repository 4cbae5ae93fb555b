"""The long way to add an op: its definition first, and then any number of kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from paradev.ops import registry, running
from paradev.ops.definitions import OpDef, checked_definition
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError


def define_op(
    name: str,
    *,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    types: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    shape: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
    takes_context: bool = False,
    numpy: Any = None,
) -> OpDef:
    """Defines an op on this rank. `register_kernel` gives it kernels.

    `inputs` and `outputs` give each a dtype, or the name of a type or of a "dtype" attr. `types`
    lists the dtypes that each named type may be, or has None for any. `attrs` holds `Attr`s, or
    bare types. `shape(*input_shapes, **attrs)` gives the output's shape, or a list of each one's.
    The rest is as in `register_op`.
    """
    registry.check_new_op(name, numpy, gradient)
    try:
        definition = checked_definition(name, inputs, outputs, attrs or {}, types or {}, shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the definition of {name}: {error.message}") from None

    def with_defaults(*tensors: Any, **given: Any) -> Any:
        assert gradient
        return gradient(*tensors, **definition.completed(given))

    op = Op(
        name,
        running.HostKernel(name),
        definition.output_dtypes,
        len(definition.outputs),
        definition.signature(),
        is_builtin=False,
        takes_context=takes_context,
        definition=definition,
    )
    registry.add_users(op, numpy, gradient and with_defaults)
    return definition
