"""A library: importing it registers its ops."""

import numpy as np

import paradev

paradev.define_op(
    "leaky_relu",
    inputs={"x": "T"},
    outputs={"y": "T"},
    types={"T": ["float32", "float64"]},
    attrs={"slope": paradev.Attr(float, default=0.01)},
    shape=lambda x, slope: x,
    gradient=lambda g, y, x, slope: np.where(x > 0, g, slope * g),
)


@paradev.register_kernel("leaky_relu")
def leaky_relu(x, *, slope):
    return np.where(x > 0, x, slope * x)


@paradev.register_op("softplus", gradient=lambda g, y, x: g * np.exp(x - y))
def softplus(x):
    return np.logaddexp(0, x)
