"""JAX's arrays as leaves of a nest: to numpy's arrays and back.

A PRNG key travels as one item of a structured dtype, whose field is named for its algorithm. So an
array of keys keeps its shape, is split as any other, and cannot be added.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.leaves import LeafAdapter, Pin, Reduction, Traits

_KEY = "PRNG key of "


def _is_key(leaf: jax.Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _to_numpy(leaf: jax.Array) -> Array:
    try:
        if not _is_key(leaf):
            return np.asarray(leaf)
        words = np.ascontiguousarray(jax.random.key_data(leaf))
    except RuntimeError as error:  # It has been donated, or lies partly in other processes.
        raise InvalidArgumentError(f"cannot read this JAX array: {error}") from error
    return _as_keys(words, leaf)


def _as_keys(words: Array, like: jax.Array) -> Array:
    field = f"{_KEY}{jax.random.key_impl(like)}", words.dtype, words.shape[like.ndim :]
    return np.ndarray(like.shape, np.dtype([field]), words)


def _traits(leaf: jax.Array) -> Traits:
    return Traits(str(leaf.dtype), getattr(leaf, "weak_type", False))


def _to_jax(array: Array, like: Any = None) -> jax.Array:
    if like is None:
        like = Traits(array.dtype.name, is_weak=False)
    elif not isinstance(like, Traits):
        like = _traits(like)._replace(beside=like)
    dtype, is_weak, beside = like
    if names := array.dtype.names:
        leaf = jax.random.wrap_key_data(array[names[0]], impl=names[0].removeprefix(_KEY))
    elif dtype != array.dtype.name:
        leaf = jax.device_put(array)  # The mean of integers is as wide as JAX's own would be.
    else:
        with jax.enable_x64(array.real.itemsize == 8):  # Or JAX would narrow it without a word.
            leaf = _weakened(jax.device_put(array)) if is_weak else jax.device_put(array)
    if beside is None or not beside.committed:
        return leaf
    fits = beside.shape == leaf.shape or len(beside.sharding.device_set) == 1
    return jax.device_put(leaf, beside.sharding) if fits else leaf


def _weakened(leaf: jax.Array) -> jax.Array:
    """JAX has no call for this. An array that is filled from a Python scalar is weak."""
    blank = jnp.full(leaf.shape, np.zeros((), leaf.dtype).item())
    return blank.at[...].set(leaf) if blank.dtype == leaf.dtype else leaf


class _JaxLeaves(LeafAdapter):
    to_array = staticmethod(_to_numpy)
    from_array = staticmethod(_to_jax)
    traits = staticmethod(_traits)

    def is_leaf(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

    def copy(self, leaf: jax.Array) -> jax.Array:
        return leaf

    def describe(self, leaf: jax.Array) -> str:
        dtype = _to_numpy(leaf).dtype if _is_key(leaf) else leaf.dtype
        return f"{dtype}{list(leaf.shape)}"

    def describe_refused(self, value: object) -> str | None:
        if isinstance(value, jax.core.Tracer):
            return "being traced by JAX. Make this call outside jax.jit, jax.grad and the like"
        return None

    def target(self, leaf: jax.Array) -> Array:
        raise InvalidArgumentError(
            "a JAX array is immutable, so it cannot take a result. Assign it."
        )

    def reduce(self, leaf: jax.Array) -> Reduction:
        return _to_jax, (_to_numpy(leaf), _traits(leaf))

    def pin(self, leaf: jax.Array) -> Pin | None:
        # On the CPU, XLA leaves a donated buffer alone for as long as numpy has a view of it.
        if leaf.is_deleted():
            return None
        data = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        shards = data.addressable_shards if data.is_fully_addressable else []
        views = [(s.index, np.asarray(s.data)) for s in shards if s.device.platform == "cpu"]

        def recovered() -> jax.Array:
            if not (views and leaf.is_deleted()):
                return leaf
            whole = np.empty(data.shape, data.dtype)
            for index, view in views:
                whole[index] = view
            return _to_jax(_as_keys(whole, leaf) if _is_key(leaf) else whole, leaf)

        return recovered


ADAPTER = _JaxLeaves()
