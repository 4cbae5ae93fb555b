"""JAX's arrays and trees, and a comparison that misses nothing of them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Adam(NamedTuple):
    count: jax.Array
    mean: dict


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, unit):
        self.values, self.unit = values, unit

    def tree_flatten(self):
        return (self.values,), self.unit

    @classmethod
    def tree_unflatten(cls, unit, children):
        return cls(*children, unit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Training:
    params: object
    moments: object
    rate: float = dataclasses.field(default=0.5, metadata={"static": True})
    apply: object = dataclasses.field(default=np.tanh, metadata={"static": True})


def training(n):
    moments = Adam(jnp.asarray(n), {"w": jnp.asarray(np.arange(2) + n, jnp.bfloat16)})
    return Training(Scaled(jnp.asarray(np.arange(3, dtype="f4") * n), 7), moments)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array)
        assert jax.typeof(ours) == jax.typeof(theirs)  # The dtype, the shape and weakness.
        if jnp.issubdtype(ours.dtype, jax.dtypes.prng_key):
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        assert np.asarray(ours).tolist() == np.asarray(theirs).tolist()
