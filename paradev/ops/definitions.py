"""What an op takes and gives: typed inputs, outputs and attrs, and a rule for its shapes."""

from __future__ import annotations

import builtins
import inspect
import keyword
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from types import UnionType
from typing import Any

import numpy as np

from paradev.status import InternalError, InvalidArgumentError
from paradev.values.arrays import DType

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...] | None
"""A shape in which None is a length that only the kernel can tell. So may the whole shape be."""
ShapeRule = Callable[..., Any]
"""Takes the shape of each input, and the attrs. Gives a `PartialShape`, or one for each output."""
ArgumentType = DType | str | None
"""A dtype, the name of a type or of a "dtype" attr, or None if it is undeclared."""
Axes = int | tuple[int, ...] | None
InputDType = DType | type
"""The dtype of a tensor, or `int`, `float` or `complex` for a Python scalar."""

_SCALARS: dict[str, tuple[type | UnionType, Callable[[Any], object]]] = {
    "int": (numbers.Integral, int),
    "float": (numbers.Real, float),
    "bool": (bool | np.bool_, bool),
    "str": (str, str),
}
_ATTR_TYPES = (*_SCALARS, "dtype", "function", "any", *(f"list[{name}]" for name in _SCALARS))
_RESERVED = ("cancellation",)  # `device.execute` keeps it for itself.


@dataclass(frozen=True)
class Attr:
    """An attribute of an op that `define_op` makes. Without a default it is required.

    `type` is `int`, `float`, `bool`, `str`, a `list[...]` of one of those, `"dtype"`, `"function"`
    or `"any"`. `allowed` lists the values that it, or each item of a list, may have. Kernels and
    rules get a list as a tuple.

    ```python
    attrs = {
        "widths": paradev.Attr(list[int]),
        "how": paradev.Attr(str, default="max", allowed=["max", "mean"]),
    }
    ```
    """

    type: builtins.type | str
    """It may be given as a type, and is kept as its name."""
    default: object = Parameter.empty
    allowed: Sequence[object] | None = None

    def __post_init__(self) -> None:
        name = self.type.__name__ if isinstance(self.type, type) else str(self.type)
        if name not in _ATTR_TYPES:
            raise InvalidArgumentError(
                f"an attribute's type is one of {', '.join(_ATTR_TYPES)}, not {self.type!r}"
            )
        object.__setattr__(self, "type", name)
        try:
            if self.allowed is not None:
                allowed = tuple(map(self._converted, _items(self.allowed, "allowed")))
                object.__setattr__(self, "allowed", allowed)
            if not self.is_required and self.default is not None:
                object.__setattr__(self, "default", self.checked(self.default))
        except TypeError as error:
            raise InvalidArgumentError(f"an attribute's default or allowed value {error}") from None

    @property
    def is_required(self) -> bool:
        return self.default is Parameter.empty

    def checked(self, value: object) -> object:
        """Gives the value as a kernel gets it. A TypeError says what it must be."""
        if value is None and self.default is None:
            return None
        if not str(self.type).startswith("list"):
            return self._permitted(value)
        if not isinstance(value, list | tuple | range):
            raise TypeError(f"must be of type {self.type}, not {value!r:.80}")
        return tuple(map(self._permitted, value))

    def _permitted(self, item: object) -> object:
        item = self._converted(item)
        if self.allowed is not None and item not in self.allowed:
            raise TypeError(f"must be one of {_listed(self.allowed)}, not {item!s:.80}")
        return item

    def _converted(self, item: object) -> object:
        name = str(self.type).removeprefix("list[").removesuffix("]")
        if name == "any" or (name == "function" and callable(item)):
            return item
        if name == "dtype" and (dtype := _dtype_or_none(item)) is not None:
            return dtype
        kind, convert = _SCALARS.get(name, ((), str))
        if isinstance(item, kind) and (name == "bool" or not isinstance(item, bool)):
            return convert(item)
        raise TypeError(f"must be of type {self.type}, not {item!r:.80}")


@dataclass(frozen=True)
class OpDef:
    """What an op takes and gives, as `define_op` returns it and `list_ops` lists it."""

    name: str
    inputs: Mapping[str, ArgumentType]
    """A last name that begins with * stands for any number of inputs."""
    outputs: Mapping[str, ArgumentType]
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    types: Mapping[str, tuple[DType, ...] | None] = field(default_factory=dict)
    shape: ShapeRule | None = None

    def signature(self) -> inspect.Signature:
        inputs = [
            Parameter(name[1:], Parameter.VAR_POSITIONAL)
            if name.startswith("*")
            else Parameter(name, Parameter.POSITIONAL_ONLY)
            for name in self.inputs
        ]
        attrs = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=attr.default)
            for name, attr in self.attrs.items()
        ]
        return inspect.Signature(inputs + attrs)

    def input_names(self, count: int) -> list[str]:
        """Names each input of a call that has so many."""
        names = list(self.inputs)
        return names[:count] + names[-1:] * (count - len(names))

    def completed(self, attrs: Mapping[str, object]) -> dict[str, object]:
        """Gives every attr's value, checked, with the defaults filled in."""
        found = {}
        for name, attr in self.attrs.items():
            try:
                found[name] = attr.checked(attrs[name]) if name in attrs else attr.default
            except TypeError as error:
                raise InvalidArgumentError(f"{self.name}: {name} {error}") from None
        return found

    def output_dtypes(self, /, *dtypes: InputDType, **attrs: object) -> list[DType]:
        """Serves as the op's dtype rule."""
        return _resolved(self.outputs.values(), self._bound(dtypes, attrs))

    def input_dtypes(
        self, dtypes: Sequence[InputDType], attrs: Mapping[str, object]
    ) -> list[DType]:
        """Replaces each Python scalar's type by the dtype that it takes."""
        kinds = [self.inputs[name] for name in self.input_names(len(dtypes))]
        return _resolved(kinds, self._bound(dtypes, attrs))

    def output_shapes(
        self, shapes: Sequence[Shape], attrs: Mapping[str, object]
    ) -> list[PartialShape]:
        """Applies the shape rule to a call with completed attrs, and checks what the rule gives."""
        if self.shape is None:
            return [None] * len(self.outputs)
        try:
            found = self.shape(*shapes, **attrs)
        except (TypeError, ValueError, IndexError) as error:
            shown = ", ".join(str(list(shape)) for shape in shapes)
            raise InvalidArgumentError(
                f"{self.name} cannot take the shapes {shown}: {error}"
            ) from None
        each = [found] if len(self.outputs) == 1 else () if found is None else found
        is_list = isinstance(each, list | tuple) and len(each) == len(self.outputs)
        if not (is_list and all(map(_is_shape, each))):
            raise InternalError(
                f"the shape rule of {self.name} must give a shape for each of its "
                f"{len(self.outputs)} outputs, not {found!r:.200}"
            )
        return [None if shape is None else tuple(shape) for shape in each]

    def _bound(self, dtypes: Sequence[InputDType], attrs: Mapping[str, object]) -> dict[str, DType]:
        """Gives what each named type is in this call. Tensors decide before Python scalars do."""
        bound = {
            name: value
            for name, value in self.completed(attrs).items()
            if self.attrs[name].type == "dtype" and isinstance(value, np.dtype)
        }
        pairs = zip(self.input_names(len(dtypes)), dtypes, strict=True)
        for name, given in sorted(pairs, key=lambda pair: _PRECEDENCE.get(pair[1], 0)):
            kind = self.inputs[name]
            assert kind is not None
            if isinstance(kind, str) and kind not in bound:
                bound[kind] = self._first_fit(kind, name, given)
            wanted = bound[kind] if isinstance(kind, str) else kind
            if not _fits(given, wanted):
                role = f" ({kind})" if isinstance(kind, str) else ""
                raise TypeError(f"{name.lstrip('*')} must be {wanted}{role}")
        return bound

    def _first_fit(self, kind: str, name: str, given: InputDType) -> DType:
        """Binds a type. A Python scalar takes the widest allowed, of its own kind if it can."""
        allowed = self.types.get(kind)
        own: DType = np.dtype(given)
        if allowed is None or own in allowed:
            return own
        if fitting := [dtype for dtype in allowed if _fits(given, dtype)]:
            return max(fitting, key=lambda dtype: (dtype.kind == own.kind, dtype.itemsize))
        raise TypeError(f"{name.lstrip('*')} must be one of {_listed(allowed)}")


_PRECEDENCE: dict[InputDType, int] = {complex: 1, float: 2, int: 3}


def _resolved(kinds: Iterable[ArgumentType], bound: Mapping[str, DType]) -> list[DType]:
    try:
        return [kind if isinstance(kind, np.dtype) else bound[str(kind)] for kind in kinds]
    except KeyError as error:
        raise TypeError(f"no input or attribute gives the type {error.args[0]}") from None


def checked_definition(
    name: str,
    inputs: Mapping[str, object],
    outputs: Mapping[str, object],
    attrs: Mapping[str, Attr | type | str],
    types: Mapping[str, object],
    shape: ShapeRule | None,
) -> OpDef:
    """Makes a definition of the arguments of `define_op`, whatever a user may have passed."""
    for role, given in ("inputs", inputs), ("outputs", outputs), ("attrs", attrs), ("types", types):
        if not isinstance(given, Mapping):
            raise InvalidArgumentError(f"{role} must be a dict by name, not {given!r:.80}")
    if shape is not None and not callable(shape):
        raise InvalidArgumentError(f"shape must be a function, not {shape!r:.80}")
    names = [*inputs, *outputs, *attrs, *types]
    if inputs and isinstance(last := names[len(inputs) - 1], str):
        names[len(inputs) - 1] = last.removeprefix("*")
    for found in names:
        if not (isinstance(found, str) and found.isidentifier()) or keyword.iskeyword(found):
            raise InvalidArgumentError(f"{found!r:.80} cannot be the name of an argument")
        if names.count(found) > 1 or found in _RESERVED:
            raise InvalidArgumentError(f"the name {found!r} is taken")
    declared = {key: attr if isinstance(attr, Attr) else Attr(attr) for key, attr in attrs.items()}
    allowed = {key: None if each is None else dtypes_of(each, key) for key, each in types.items()}
    named = {*types, *(key for key, attr in declared.items() if attr.type == "dtype")}

    def typed(key: str, kind: object) -> ArgumentType:
        if isinstance(kind, str) and kind in named:
            return kind
        if (dtype := _dtype_or_none(kind)) is None:
            raise InvalidArgumentError(
                f"the type of {key} is {kind!r:.80}, which is not a dtype, a key of types= or a "
                '"dtype" attribute'
            )
        return dtype

    taken = {key: typed(key, kind) for key, kind in inputs.items()}
    made = {key: typed(key, kind) for key, kind in outputs.items()}
    if unused := set(types).difference(kind for kind in taken.values() if isinstance(kind, str)):
        raise InvalidArgumentError(f"no input has the type {min(unused)}, so nothing decides it")
    return OpDef(name, taken, made, declared, allowed, shape)


def untyped_definition(name: str, signature: inspect.Signature | None, output_count: int) -> OpDef:
    """Describes an op that has only a kernel, whose parameters name its inputs and attrs."""
    parameters = list(signature.parameters.values()) if signature else []
    has_divider = any(p.kind is p.POSITIONAL_ONLY for p in parameters)
    inputs: dict[str, None] = {} if signature else {"*inputs": None}
    attrs = {}
    for p in parameters:
        is_plain = p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty and not has_divider
        if p.kind is p.POSITIONAL_ONLY or is_plain:
            inputs[p.name] = None
        elif p.kind is p.VAR_POSITIONAL:
            inputs["*" + p.name] = None
        elif p.kind is not p.VAR_KEYWORD:
            attrs[p.name] = Attr("any", p.default)
    return OpDef(name, inputs, {f"output_{n}": None for n in range(output_count)}, attrs)


def dtypes_of(values: object, role: str) -> tuple[DType, ...]:
    found = []
    for value in _items(values, role):
        if (dtype := _dtype_or_none(value)) is None:
            raise InvalidArgumentError(f"{role} must list dtypes, and {value!r:.80} is not one")
        found.append(dtype)
    return tuple(found)


def _items(values: object, role: str) -> list[object]:
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not items:
        raise InvalidArgumentError(f"{role} must be a list that is not empty, not {values!r:.80}")
    return sorted(items, key=str) if isinstance(values, set | frozenset) else items


def _dtype_or_none(value: Any) -> DType | None:
    # numpy's one-letter codes would let a misspelt type name pass for a dtype.
    if value is None or (isinstance(value, str) and len(value) < 2):
        return None
    if isinstance(value, str) and value not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  # It teaches numpy "bfloat16" and its kin.
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if dtype.hasobject else dtype


def _fits(given: InputDType, dtype: DType) -> bool:
    if not isinstance(given, type):
        return bool(given == dtype)
    kinds = {int: "iufc", float: "fc", complex: "c"}[given]
    return dtype.kind in kinds or (given is not complex and "float" in dtype.name)


def _is_shape(shape: object) -> bool:
    return shape is None or (
        isinstance(shape, list | tuple)
        and all(isinstance(n, numbers.Integral | None) for n in shape)
    )


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
