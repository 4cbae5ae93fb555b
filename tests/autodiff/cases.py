"""For each differentiable op, functions that use it, and the shapes of their inputs."""

from collections import defaultdict

import numpy as np

import paradev
from paradev.ops import registry
from paradev.ops.derivatives import CONSTANT

CASES = defaultdict(list)
M, ROW, COLUMN, CUBE = (2, 3), (3,), (2, 1), (2, 3, 4)


def differentiable_ops():
    ops = [op for op in registry._ops.values() if op.is_builtin]
    return {op.name for op in ops if op.derivative is not CONSTANT}


def case(name, function, *shapes):
    """`function` takes the device, and then a tensor for each shape."""
    CASES[name].append((function, shapes))


def local(name, function, *shapes):
    case(name, lambda device, *inputs: function(*inputs), *shapes)


def by_name(name, *shapes, **attrs):
    case(name, lambda device, *inputs: device.execute(name, *inputs, **attrs), *shapes)


def uneven(rank):
    """One rank has no rows."""
    return (4, 0, 7, 1)[rank % 4], 2


UNARY = """negative positive conjugate reciprocal square sqrt exp exp2 expm1 log log1p log2 log10
    sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh fabs copy ravel"""
BINARY = "add subtract multiply divide remainder power maximum minimum hypot logaddexp arctan2"

for name in UNARY.split():
    by_name(name, M)
for name in BINARY.split():
    by_name(name, COLUMN, ROW)
    ufunc = getattr(np, name)
    local(name, lambda x, f=ufunc: (f(x, 0.55), f(2, x), f(x, x * x)), M)
local("power", lambda x: [(x - 0.5) ** n for n in (0, 1, 2, 3, -1)], M)
local("absolute", lambda x: abs(x - 0.5), M)
local("arccosh", lambda x: np.arccosh(x + 1), M)
local("where", lambda x, y: (np.where(x > 0.5, x, y), np.where(y > 0.5, 1, x)), COLUMN, ROW)
local("clip", lambda x, low, high: np.clip(x, low - 0.1, high + 0.1), CUBE, (4,), (3, 1))
local("clip", lambda x: (x.clip(max=0.5), x.clip(0.4, 0.6)), CUBE)
local("astype", lambda x: x.astype(np.longdouble).astype(float), M)
local("custom_gradient", paradev.custom_gradient(lambda g, y, x: g * y)(np.exp), M)

for name in "sum", "mean", "prod", "max", "min", "var", "std", "logsumexp":
    for attrs in {}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}:
        by_name(name, CUBE if attrs else M, **attrs)
by_name("std", CUBE, axis=-1, ddof=1)
by_name("sum", ())
local("prod", lambda x: (x * np.eye(3) - np.triu(np.ones((3, 3)), 1) * x).prod(1), (3, 3))
by_name("prod_slopes", CUBE, axis=(2, 0))
by_name("prod_slopes", M, M, M, axis=None)
by_name("cumsum", M)
by_name("cumsum", CUBE, axis=1)

by_name("reshape", CUBE, shape=(4, -1))
by_name("expand_dims", M, axis=(0, 2))
by_name("squeeze", COLUMN)
by_name("transpose", M)
by_name("transpose", CUBE, axes=(1, -1, 0))
by_name("swapaxes", CUBE, axis1=0, axis2=-1)
by_name("moveaxis", CUBE, source=0, destination=2)
by_name("flip", CUBE, axis=1)
by_name("broadcast_to", COLUMN, shape=(4, 2, 3))
by_name("concatenate", M, COLUMN, M, axis=-1)
by_name("concatenate", M, ROW, axis=None)
local("concatenate", lambda x: np.concatenate([np.ones((1, 2), "f4"), x, x]), uneven)
for axis in 0, 1, -1, -3:
    by_name("stack", M, M, axis=axis)

PICKS = np.array([2, 0, 2])
local("getitem", lambda x: (x[1], x[:, ::-2], x[..., None, 1], x[:, PICKS], x[x > 0.5]), CUBE)
local("getitem", lambda x: (x[[0, 0, 1], :, PICKS], x[0, 1, 2], x[()], x[[]]), CUBE)
local("scatter_add", lambda x, v: paradev.scatter_add(x, (slice(None), PICKS), v), M, ROW)
local("scatter_add", lambda x, v: paradev.scatter_add(x, 1, v), M, ())
local("take", lambda x: (np.take(x, PICKS), np.take(x, PICKS + 4, 1, mode="wrap")), M)
local("take_along_axis", lambda x: (np.take_along_axis(x, PICKS[None], 1), np.sort(x)), M)
local("repeat", lambda x: (x.repeat(2), np.repeat(x, PICKS, 1)), M)
by_name("tile", M, reps=(2, 1, 2))
by_name("roll", M, shift=1, axis=1)
by_name("tril", CUBE, k=1)
by_name("triu", ROW)
by_name("diag", ROW, k=1)
by_name("diag", M)
local("diagonal", lambda x: (x.diagonal(1, 1, 2), x.trace()), CUBE)
by_name("pad", M, pad_width=1)
by_name("pad", M, pad_width=(2, 1), mode="reflect")
local("section", lambda x: (np.split(x, 2, -1), np.array_split(x, [1, 5], 1)), CUBE)

for shapes in [(M, (3, 4)), (ROW, ROW), (M, ROW), ((3,), CUBE), (CUBE, (4,)), (CUBE, (4, 2))]:
    by_name("matmul", *shapes)
    by_name("dot", *shapes)
by_name("matmul", (5, 1, 2, 3), (2, 3, 4))
by_name("matmul", M, CUBE)
by_name("matmul", uneven, M)
by_name("dot", (), M)
by_name("dot", (5, 2, 3), CUBE)
by_name("vdot", M, (6,))
by_name("outer", M, ROW)
by_name("tensordot", (5, 2, 3), CUBE)
by_name("tensordot", CUBE, (4, 2), axes=([0, -1], [1, 0]))
by_name("tensordot", M, ROW, axes=0)
for subscripts, *shapes in [
    ("ij,jk", M, (3, 4)),
    ("ba,Cb", M, (4, 2)),
    ("ii", (3, 3)),
    ("iij->ji", (3, 3, 2)),
    ("ij,k->", M, ROW),
    ("...ij, ...jk -> ...ik", (5, 1, 2, 3), CUBE),
    ("i...,i...->...", CUBE, COLUMN),
    ("ij,ij->ij", COLUMN, M),
    ("ij,jk,k,->i", M, (3, 4), (4,), ()),
    ("bhqd,bhkd->bhqk", (2, 4, 16, 16), (2, 4, 3, 16)),
]:
    by_name("einsum", *shapes, subscripts=subscripts)

SQUARE, STACK, HEAVY = (3, 3), (2, 3, 3), 3 * np.eye(3)
for shapes in (SQUARE, ROW), (STACK, ROW), (SQUARE, CUBE):
    local("solve_columns", lambda a, b: np.linalg.solve(a + HEAVY, b), *shapes)
local("inv", lambda a: np.linalg.inv(a + HEAVY), STACK)
local("det", lambda a: np.linalg.det(a + np.eye(3)), STACK)
local("det_log", lambda a: np.linalg.slogdet(a - HEAVY), SQUARE)

case(
    "logsumexp_slopes",
    lambda d, x: d.execute("logsumexp_slopes", x, paradev.logsumexp(x, 1), axis=1),
    M,
)
by_name("reshape_like", M, (6,))
by_name("broadcast_like", ROW, M)
by_name("sum_like", CUBE, (3, 1))
by_name("conform", M, M)
by_name("spread_like", (2, 4), CUBE, axis=1, keepdims=False, is_mean=True)
case("part_like", lambda d, x: d.execute("part_like", x, x[:, :2], [0, 1], index=1, axis=1), M)
by_name("unselect", (2, 6), M, of="tile", reps=2)
by_name("cofactor", (2, 4), M, (3, 4), of="matmul", index=1)
case("keep_like", lambda d, x: d.execute("keep_like", x, x, first_rank(d)), M)


LOCAL = list(CASES)
"""The ops above, which act on each component apart."""


def first_rank(device):
    return device.pack([rank == 0 for rank in range(device.size)])


def last(device):
    return device.size - 1


def shares(device):
    return device.pack([float(rank % 3 + (rank == 0) * 2) for rank in range(device.size)])


def reduced(device, x, **attrs):
    """A controller can run no op on what only the root has, so it is passed on."""
    return device.broadcast(device.reduce(x, root=last(device), **attrs), last(device))


def scanned_before(device, x, op):
    """Rank 0 may get None, on which a controller can run no op, so the last's is passed on."""
    before = device.scan(x, op, exclusive=True)
    if op in ("sum", "prod"):
        return before
    return device.broadcast(before, last(device)) if device.size > 1 else x


def first_part(device, x, y):
    """The other parts have no cotangent."""
    parts = device.gather((x, y), last(device), parts=True)
    return device.broadcast(parts and parts[0][0], last(device))


for op in "sum", "mean", "prod", "max", "min":
    case(
        "all_reduce",
        lambda d, x, y, op=op: d.all_reduce({"x": x, "y": [y, None, x > 0]}, op),
        M,
        (),
    )
    case("reduce", lambda d, x, op=op: reduced(d, x, op=op), M)
    by_name("reduce_scatter", (4, 2), op=op)
    case("scan", lambda d, x, y, op=op: d.scan({"x": x, "y": [y, None]}, op), (2,), ())
    case("scan", lambda d, x, op=op: scanned_before(d, x, op), (2,))
case("all_gather", lambda d, x: d.scan(x, lambda a, b: a * b + a), (2,))
case("all_reduce", lambda d, x: d.all_reduce(x * first_rank(d) + np.eye(2, 3), "prod"), M)
case("all_reduce", lambda d, x: d.all_reduce(x, "mean", weight=shares(d)), M)
case("all_reduce", lambda d, x: d.start_execute("all_reduce", x, name="started").join(), M)
case("reduce", lambda d, x: reduced(d, x, op="mean", weight=3), M)
case("reduce_scatter", lambda d, x: d.reduce_scatter((x, x), "mean", weight=shares(d)), (2, 2))
case("all_gather", lambda d, x, y: d.all_gather({"x": x, "y": y}), uneven, ())
case("all_gather", lambda d, x, y: d.all_gather((x, y), parts=True), uneven, ())
case("all_gather", lambda d, x: d.all_gather([x**n for n in range(11)], parts=True)[0], ())
case("gather", lambda d, x, y: d.broadcast(d.gather((x, y), last(d)), last(d)), uneven, ())
case("gather", first_part, uneven, ())
case("broadcast", lambda d, x, y: d.broadcast([x, y], last(d)), M, ())
case("scatter", lambda d, x: d.scatter({"x": x}, last(d)), (4, 2))
case("scatter", lambda d, x: d.scatter([x * (r + 1) for r in range(d.size)], parts=True), uneven)
case("all_to_all", lambda d, x, y: d.all_to_all((x, y)), uneven, (1,))
case("all_to_all", lambda d, x: d.all_to_all([x[r:] for r in range(d.size)], parts=True), uneven)
case("tensor", lambda d, x: d.tensor({"x": x, "n": [1, 2]}), uneven)
case("mirror", lambda d, x: d.mirror((x, 3)), M)
case("shard", lambda d, x: d.shard(d.all_reduce(x)), (4, 2))
