"""numpy dtypes as JSON, and back."""

import re
from typing import Any

import numpy as np

from paradev.checkpoints.errors import NewerFormatError, UnstorableError

_TYPE_STRING = re.compile(r"[<>|][a-zA-Z][0-9]{0,19}(\[\w{1,24}\])?")


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise UnstorableError(f"dtype {dtype} has no fixed size")
    if dtype.subdtype is not None:
        return {"base": describe_dtype(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        return {
            "fields": [_describe_field(dtype, name) for name in dtype.names],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.type.__module__ == "ml_dtypes":
        return {"ml_dtypes": dtype.type.__name__, "byteorder": dtype.str[0]}
    if dtype.type.__module__ != "numpy":
        raise UnstorableError(f"dtype {dtype} belongs to neither numpy nor ml_dtypes")
    return dtype.str


def _describe_field(dtype: np.dtype[Any], name: str) -> list[Any]:
    assert dtype.fields is not None
    field_dtype, offset, *titles = dtype.fields[name]
    title = titles[0] if titles else None
    if not isinstance(title, str | None):
        raise UnstorableError(f"the title of its field {name!r} is not a string")
    return [name, describe_dtype(field_dtype), offset, title]


def build_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    match description:
        case str():
            if not _TYPE_STRING.fullmatch(description):  # numpy would parse a whole program.
                raise ValueError(f"{description!r:.80} is no type string")
            dtype = np.dtype(description)
        case {"base": base, "shape": shape}:
            dtype = np.dtype((build_dtype(base), tuple(shape)))
        case {"fields": fields, "itemsize": itemsize, "aligned": aligned}:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [build_dtype(field[1]) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] for field in fields],
                "itemsize": itemsize,
            }
            dtype = np.dtype(layout, align=aligned)
        case {"ml_dtypes": name, "byteorder": byteorder}:
            dtype = _ml_dtype(name, byteorder)
        case _:
            raise NewerFormatError(f"it holds the unknown dtype {description!s:.200}")
    if dtype.hasobject:
        raise ValueError("bytes from a file must never be taken for pointers")
    return dtype


def _ml_dtype(name: str, byteorder: Any) -> np.dtype[Any]:
    import ml_dtypes

    if name not in ml_dtypes.__all__:
        raise NewerFormatError(f"it holds {name}, which ml_dtypes {ml_dtypes.__version__} lacks")
    native: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return native if native.str[0] == byteorder else native.newbyteorder(byteorder)
