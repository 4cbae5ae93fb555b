"""Two ranks on the device type TORCH."""

import itertools
import warnings

import numpy as np
import torch
from numpy.testing import assert_allclose

import paradev

STRICT = "allow_soft_placement: false"
random = np.random.default_rng(0)
SPECIAL = np.array([0.0, -0.0, -1.5, 2.5, np.inf, -np.inf, np.nan])
VALUES = [
    *(random.normal(size=shape) for shape in [(), (3,), (3, 3), (0, 3)]),
    random.normal(size=(2, 3, 3)).astype(np.float32),
    SPECIAL,
    SPECIAL[:, None].astype(np.float32),
    np.arange(3),
    2,
    0.3,
]
ATTRS = {
    "axis": [0, -1, (), (0, 1), 5],
    "keepdims": [True],
    "dtype": [np.float32, np.int32],
    "shape": [-1, (3, -1), (1, -2)],
    "axes": [(1, 0), (0,)],
}


paradev.define_op(
    "pool", inputs={"x": "T"}, outputs={"y": "T"}, types={"T": ["float64"]}, attrs={"width": int}
)
paradev.register_kernel("pool", "TORCH")(lambda x, width: x.reshape(-1, width).amax(1))


def outcome(device, op, inputs, attrs):
    try:
        return device._context.apply_named(op, inputs, attrs).numpy()
    except paradev.InvalidArgumentError:
        return None


def every_kernel_agrees_with_numpy(device, cpu):
    compared = 0
    for op in paradev.list_ops({kernel.op for kernel in paradev.list_kernels(None, "TORCH")}):
        if len(op.inputs) > 2 or op.name in ("pool", "spread_like", "cofactor", "logsumexp_slopes"):
            continue
        options = [{}] + [{name: v} for name in op.attrs for v in ATTRS.get(name, [])]
        cases = itertools.product(itertools.product(VALUES, repeat=len(op.inputs)), options)
        for inputs, attrs in itertools.islice(cases, 0, None, 1 + 6 * (len(op.inputs) > 1)):
            if attrs.get("dtype") is np.int32 and op.name != "astype":
                continue
            if "like" in op.inputs and not isinstance(inputs[-1], np.ndarray):
                continue  # Derivatives pass only tensors there.
            found, expected = (outcome(d, op.name, inputs, attrs) for d in (device, cpu))
            label = f"{op.name}{inputs} {attrs}"
            assert (found is None) == (expected is None), label
            if expected is not None:
                assert_allclose(found, expected, 1e-5, 1e-6, err_msg=label, strict=True)
                compared += 1
    assert compared > 500


def loss(params, x, labels):
    hidden = np.tanh(x @ params["w"] + params["b"])
    logits = np.maximum(hidden, 0.1) @ params["v"]
    return (paradev.logsumexp(logits, 1) - (logits * labels).sum(1)).mean()


def a_network_trains_without_leaving_torch(device):
    shapes = {"w": (4, 5), "b": (5,), "v": (5, 3)}
    params = {name: random.normal(size=shape) for name, shape in shapes.items()}
    x, labels = random.normal(size=(8, 4)), np.eye(3)[random.integers(3, size=8)]
    expected = paradev.grad(loss)(params, x, labels)

    def step(params, x, labels):
        return device.all_reduce(paradev.grad(loss)(params, x, labels), "mean")

    for function in step, paradev.function(step):
        found = function(device.mirror(params), device.shard(x), device.shard(labels))
        for name, gradient in found.items():
            assert type(gradient._value.memory) is torch.Tensor
            assert_allclose(gradient.numpy(), expected[name], 1e-10)


with paradev.ParallelDevice(device_type="TORCH", config=STRICT) as device:
    a_network_trains_without_leaving_torch(device)
    assert_allclose(device.execute("pool", device.tensor([1.0, 5, 4, 2]), width=2), [5, 4])

with (
    paradev.ParallelDevice(device_type="TORCH") as device,
    paradev.ParallelDevice() as cpu,
    np.errstate(all="ignore"),
    warnings.catch_warnings(action="ignore"),
):
    every_kernel_agrees_with_numpy(device.split(device.rank), cpu.split(cpu.rank))
print("all held")
