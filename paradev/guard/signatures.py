"""What the guard needs to know of an MPI datatype.

Two type signatures match if they have as many bytes, and the same *pattern*. That is a hash of the
basic types which repeating them does not change, so four `INT` match one `contiguous(4)`.
"""

from __future__ import annotations

import functools
import operator
import re
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from paradev.values.arrays import DType

UNTYPED, UNSIZED = 1, 2
"""Which part of a signature matches anything."""

_PRIME, _BASE = 2**61 - 1, 0x1F3D5B79A2C4E687
_PAIRS = {
    MPI.SHORT_INT.handle: MPI.SHORT,
    MPI.INT_INT.handle: MPI.INT,
    MPI.LONG_INT.handle: MPI.LONG,
    MPI.FLOAT_INT.handle: MPI.FLOAT,
    MPI.DOUBLE_INT.handle: MPI.DOUBLE,
    MPI.LONG_DOUBLE_INT.handle: MPI.LONG_DOUBLE,
}
_KEYVAL = MPI.Datatype.Create_keyval()


class Signature(NamedTuple):
    """Describes one item of a datatype."""

    name: str
    size: int
    extent: int
    pattern: int
    wildcards: int
    is_dense: bool
    """Whether its bytes lie in order and without gaps."""
    dtype: DType | None = None
    """For a number that numpy has too."""


_predefined: dict[int, Signature] = {}


def signature_of(datatype: MPI.Datatype) -> Signature:
    if known := _predefined.get(datatype.handle):
        return known
    if not datatype:
        raise ValueError("the datatype is null")
    if datatype.is_predefined:
        return _predefined.setdefault(datatype.handle, _of_predefined(datatype))
    # An attribute goes with its datatype, whose handle MPI will use again.
    if not (known := datatype.Get_attr(_KEYVAL)):  # type: ignore[assignment]
        datatype.Set_attr(_KEYVAL, known := _of_derived(datatype))
    return known


def _of_predefined(datatype: MPI.Datatype) -> Signature:
    name, size, extent = datatype.name.removeprefix("MPI_"), datatype.size, datatype.extent
    if datatype == MPI.PACKED:
        return Signature(name, size, extent, 0, UNTYPED | UNSIZED, False)
    if first := _PAIRS.get(datatype.handle):
        pattern = _joined([(1, signature_of(first)), (1, signature_of(MPI.INT))])
        return Signature(name, size, extent, pattern, 0, size == extent)
    # C has several names for one number, and programs mix them. They send anything as bytes.
    typestr = datatype.typestr
    if datatype == MPI.BYTE or not re.fullmatch(r"[biufc]\d+", typestr):
        return Signature(name, size, extent, 0, UNTYPED, size == extent)
    dtype = np.dtype(typestr) if re.fullmatch(r"b1|[iu][1248]|f[48]|c8|c16", typestr) else None
    return Signature(name or typestr, size, extent, ord(typestr[0]) << 8 | size, 0, True, dtype)


def _of_derived(datatype: MPI.Datatype) -> Signature:
    size, extent, combiner = datatype.size, datatype.extent, datatype.combiner
    inner = datatype.Get_contents()[3]
    parts = [signature_of(part) for part in inner]
    _free(inner)
    if combiner != MPI.COMBINER_STRUCT:
        [base] = parts
        is_dense = base.is_dense and combiner in (MPI.COMBINER_DUP, MPI.COMBINER_CONTIGUOUS)
        name = f"{{{size // (base.size or 1)} {base.name}}}"
        return Signature(name, size, extent, base.pattern, base.wildcards, is_dense)
    details = datatype.decode()[2]
    _free(details["datatypes"])
    fields = list(zip(details["blocklengths"], parts, strict=True))
    wildcards = functools.reduce(operator.or_, (part.wildcards for part in parts), 0)
    name = "{" + ", ".join(f"{count} {field.name}" for count, field in fields[:4])
    name += ", ...}" if fields[4:] else "}"
    return Signature(name, size, extent, _joined(fields), wildcards, False)


def _free(datatypes: list[MPI.Datatype]) -> None:
    for datatype in datatypes:
        if not datatype.is_predefined:
            datatype.Free()


def _joined(fields: list[tuple[int, Signature]]) -> int:
    """Gives the pattern of several fields in a row.

    Take each byte's basic type as a coefficient of a power series, and repeat them for ever. The
    pattern is that series at x = `_BASE`, times 1 - x.
    """
    total, power = 0, 1
    for count, field in fields:
        after = power * pow(_BASE, count * field.size, _PRIME) % _PRIME
        total, power = total + field.pattern * (power - after), after
    return 0 if power == 1 else total * pow(1 - power, -1, _PRIME) % _PRIME
