"""Data that any rank can make for every rank, and what one process makes of it with numpy."""

import functools
import socket

import ml_dtypes
import numpy as np

OPS = ["sum", "mean", "prod", "min", "max", "any", "all"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
NUMBERS = [
    np.dtype(dtype)
    for dtype in (
        *("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"),
        *(np.longlong, np.longdouble, np.clongdouble, ">i2", ">f2", ">f8", ">c8"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4),
    )
]
OTHERS = [
    np.dtype(dtype)
    for dtype in (
        *("M8[ns]", ">M8[D]", "m8[s]", "S3", "U5", ">U2", "V7"),
        [("id", "u1"), ("place", ">f4", (2,)), ("tag", "S2")],
        np.dtype([("flag", "?"), ("value", "f8")], align=True),
    )
]
LAYOUTS = ["plain", "fortran", "strided", "reversed", "unaligned", "read-only"]

_FOLDS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_FOLDS |= {op: getattr(np, op) for op in BITWISE}


def sample(seed, shape, dtype="f4"):
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.names:
        array = np.zeros(shape, dtype)
        for name in dtype.names:
            array[name] = sample(seed, array[name].shape, dtype[name].base)
        return array
    if dtype.kind in "SUmM":
        return np.array(random.integers(0, 99999, shape)).astype(dtype)
    if dtype.kind in "iu" or dtype.type is np.void:
        data = bytearray(random.bytes(int(np.prod(shape)) * dtype.itemsize))
        return np.frombuffer(data, dtype).reshape(shape)
    values = np.array(random.standard_normal(shape) * 2)
    if dtype.kind == "c":
        return np.array(values + 1j * random.standard_normal(shape)).astype(dtype)
    if dtype.name == "int4":
        values = np.array(values.clip(-8, 7), "i1")
    return np.array(values > 0) if dtype.kind == "b" else values.astype(dtype)


def samples(size, shape, dtype="f4"):
    return [sample(rank, shape, dtype) for rank in range(size)]


def laid_out(array, layout):
    """An equal array that lies differently in memory."""
    if layout == "fortran":
        return array.copy("F")
    if layout == "strided":
        result = np.zeros((*array.shape, 2), array.dtype)[..., 1]
    elif layout == "reversed" and array.ndim:
        result = np.zeros_like(array)[::-1]
    elif layout == "unaligned":
        result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    else:
        result = np.zeros_like(array)
    result[...] = array
    result.flags.writeable = layout != "read-only"
    return result


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


@functools.cache
def hosts():
    """Each rank's host. The first call is collective."""
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(socket.gethostname())


def folded(fold, values, hosts):
    """Rank order within each host. Then pairs of hosts, down to a power of two, and a tree."""
    totals = [
        functools.reduce(fold, [v for v, own in zip(values, hosts, strict=True) if own == host])
        for host in dict.fromkeys(hosts)
    ]
    pair = 0
    while len(totals).bit_count() > 1:
        totals[pair : pair + 2] = [fold(*totals[pair : pair + 2])]
        pair += 1

    def tree(leaves):
        half = len(leaves) // 2
        return fold(tree(leaves[:half]), tree(leaves[half:])) if half else leaves[0]

    return tree(totals)


@np.errstate(all="ignore")
def reduced(arrays, op="sum", placement=None):
    """The fold in the documented order and dtypes. `placement` has the host of each array."""
    stack = native(np.stack(arrays))
    if op in ("any", "all"):
        return np.asarray(getattr(np, op)(stack != 0, axis=0))
    result = working = stack.dtype
    if op == "mean" and (result.kind == "b" or "int" in result.name):
        result = working = np.dtype("f8")
    elif result.kind == "b" and op in ("sum", "prod"):
        result = working = np.dtype("i8")
    elif result.name == "int4":
        working = np.dtype("i8")
    elif "float" in result.name and result.itemsize <= 2:
        working = np.dtype("f4")
    fold = _complex_product if op == "prod" and result.kind == "c" else _FOLDS[op]
    total = np.array(folded(fold, stack.astype(working), placement or hosts()))
    if op == "mean":
        for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
            part /= len(arrays)
    return total.astype(result)


def _complex_product(a, b):
    """Within rounding of `a * b`, whose last bit depends on the length and the processor."""
    product = np.array(a * b)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    np.testing.assert_allclose(product, a * b, rtol=1e-6)
    return product


def assert_same(found, expected, note=""):
    """The same types, dtypes, shapes and values, all the way down a nest."""
    assert type(found) is type(expected), note
    if isinstance(expected, dict):
        assert list(found) == list(expected), note
        for key in expected:
            assert_same(found[key], expected[key], f"{note}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{note}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
        if found.dtype.hasobject or found.dtype.names or found.dtype.char in "gG":
            # Pointers and padding have no defined bytes.
            np.testing.assert_array_equal(found, expected, note)
        else:
            is_same = found.tobytes() == expected.tobytes()
            assert is_same, f"{note}\n{found!r}\n{expected!r}"
    else:
        assert found == expected, note


def lengths_near_thresholds(size, itemsize):
    """Every limit of the transports is a power of two of bytes, in all or per rank, or 40."""
    limits = {40, 63_488, 63_488 * size, 4 << 20, 8 << 20}
    for power in range(3, 21):
        limits |= {1 << power, (1 << power) * size, (1 << power) // size}
    return sorted({max(limit // itemsize + step, 0) for limit in limits for step in (-1, 0, 1)})


def rows_of(array, device):
    return np.array_split(array, device.size)[device.rank]
