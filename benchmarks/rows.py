"""The rows of the matrix, and the target of each.

They follow from the records of the collectives, the pair methods and their signatures, so a new
call or a new `out=` is measured without an edit here.
"""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paradev import ParallelDevice
from paradev.collectives.catalog import COLLECTIVES
from paradev.methods.pairs import PairMethods

KIB, MIB = 2**10, 2**20
SIZES = 8, KIB, 8 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB
RANKS = 2, 4

PAIRS = [name for name in vars(PairMethods) if not name.startswith("_")]
CALLS = [*COLLECTIVES, *PAIRS]
REDUCTIONS = [name for name, record in COLLECTIVES.items() if record.reduced_dtype]
ROOTED = [name for name, record in COLLECTIVES.items() if record.from_root or record.to_root]
MOVES = [name for name in COLLECTIVES if name not in (*REDUCTIONS, "barrier")]

DTYPES = "float64", "float16", "int64", "uint8", "complex128"
OPS = {"max": "float32", "prod": "float32", "mean": "float32", "any": "bool", "bitwise_or": "int32"}
"""The sampled ops, each with its dtype."""
OBJECTS = "int", "object"
OVER_MPI = "mpi", "hosts"


class Row(NamedTuple):
    call: str
    variant: str
    """Where the result goes: "fresh", "out", "out=x" or "in_place"."""
    sample: str
    """How it differs from a "plain" row, which moves or adds contiguous float32 on one host."""
    nbytes: int
    """Of the whole array, before it is split or after it is joined. 0 if there is no array."""
    ranks: int

    @property
    def dtype(self) -> str:
        return self.sample if self.sample in DTYPES else OPS.get(self.sample, "float32")

    @property
    def size(self) -> int:
        """The number of ranks that take part in one call."""
        return self.ranks // 2 if self.sample == "sub-device" else self.ranks

    @property
    def is_in_place(self) -> bool:
        return self.variant in ("out=x", "in_place")

    @property
    def folds_objects(self) -> bool:
        """Whether its op is a function, the builtin `max`."""
        return self.sample == "object" and self.call in REDUCTIONS

    @property
    def has_yardstick(self) -> bool:
        """Whether it may meet its target by taking about as long as one copy."""
        is_blocking_in_host = self.sample not in (*OVER_MPI, "wait", "overlap")
        return self.call == "all_reduce" and self.nbytes >= 64 * KIB and is_blocking_in_host


def takes(call: str, option: str) -> bool:
    method = getattr(ParallelDevice, "recv" if call == "send" else call)
    return option in inspect.signature(method).parameters


def variants(call: str) -> list[str]:
    keeps_shape = COLLECTIVES[call].keeps_shape if call in COLLECTIVES else call == "send_recv"
    has = {
        "fresh": True,
        "out": takes(call, "out"),
        "out=x": takes(call, "out") and keeps_shape,
        "in_place": takes(call, "in_place"),
    }
    return [variant for variant in has if has[variant]]


def all_rows(only_sizes: Sequence[int] = ()) -> list[Row]:
    """Gives the matrix. `only_sizes` replaces the sizes of all rows that have one."""

    def rows(
        sample: str,
        calls: Iterable[str],
        sizes: Sequence[int] = (KIB, MIB),
        ranks: Sequence[int] = (2,),
        wanted: Sequence[str] = ("fresh",),
    ) -> Iterator[Row]:
        for call, count in itertools.product(calls, ranks):
            has_array = call != "barrier" and sample not in OBJECTS
            offered = [variant for variant in variants(call) if variant in wanted] or ["fresh"]
            for nbytes in (only_sizes or sizes) if has_array else [0]:
                yield from (Row(call, variant, sample, nbytes, count) for variant in offered)

    with_arrays = [call for call in CALLS if call != "barrier"]
    with_objects = [call for call in with_arrays if call != "reduce_scatter"]
    into_out = ["out"]
    found = [*rows("plain", CALLS, SIZES, RANKS, ["fresh", "out", "out=x", "in_place"])]
    found += rows("rewritten", with_arrays, [64 * KIB, MIB, 16 * MIB], wanted=into_out)
    found += rows("each-root", ROOTED, [8, KIB], RANKS, into_out)
    found += rows("strided", with_arrays)
    found += rows("sub-device", CALLS, ranks=[4])
    for dtype in DTYPES:
        found += rows(dtype, ["all_reduce"])
    for dtype in "uint8", "complex128":
        found += rows(dtype, ["all_gather", "send_recv"])
    for op in OPS:
        found += rows(op, ["all_reduce"])
    for kind in OBJECTS:
        found += rows(kind, with_objects, ranks=RANKS)
    found += rows("wait", ["all_reduce"], [8, KIB, 64 * KIB, MIB, 16 * MIB], RANKS, into_out)
    found += rows("wait", [*COLLECTIVES, "send_recv"], wanted=into_out)
    found += rows("overlap", ["all_reduce"], [MIB, 16 * MIB], wanted=into_out)
    for sample in OVER_MPI:
        found += rows(sample, CALLS, [8, KIB], wanted=into_out)
        found += rows(sample, ["all_reduce", *PAIRS], [64 * KIB, MIB], wanted=into_out)
        found += rows(sample, ["all_reduce"], [8, MIB, 16 * MIB], [4], into_out)
    return list(dict.fromkeys(found))


def concerns(row: Row, mpi: str) -> bool:
    """Open MPI's collectives for shared memory are four blocking calls within a host."""
    has_call = row.call in ("all_reduce", "reduce", "broadcast", "barrier")
    return mpi != "Open MPI sm" or (has_call and row.sample not in ("hosts", "wait", "overlap"))


def target(row: Row, mpi: str) -> float | None:
    """The speed-up over that MPI which the row should reach, if one is set."""
    is_small, is_large = row.nbytes <= KIB, row.nbytes >= MIB
    if row.sample in OVER_MPI:
        return 0.6 if is_small or row.call in PAIRS else None
    if row.sample in OBJECTS:
        return 1
    if row.sample == "overlap":
        return None
    if row.sample == "wait":
        if row.call != "all_reduce":
            return None
        return 0.5 if is_small else 1.5 if is_large else None
    if row.call in PAIRS:
        return 1 if row.nbytes <= 16 * MIB else None
    if row.call == "all_reduce":
        if is_small:
            return 2 if row.is_in_place else 1
        if is_large and row.variant == "in_place":
            return 1.5
        return 1.5 if row.has_yardstick and mpi == "Intel MPI" else 1
    return 1 if is_small or (is_large and row.call in MOVES) else None
