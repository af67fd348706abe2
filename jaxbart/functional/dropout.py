"""Dropout with explicit keys. No key means no dropout."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def dropout(x: Float[Array, "*shape"], rate: float, key: Array | None) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate`, and scale the rest to keep the mean."""
    if key is None or rate == 0:
        return x
    return jnp.where(_random_bits(key, x.shape) >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)


def _random_bits(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """A hash of the key and each element's index. JAX's generators would dominate a CPU's step."""
    words = jax.random.key_data(key)
    start = _scramble(words[0], _scramble(words[-1], words[0]))
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _scramble(index + start, _scramble(start, words[-1]))


def _scramble(x: Array, salt: Array) -> Array:
    """Multiplying carries each bit upwards, and shifting brings the high bits back down."""
    x = (x ^ x >> 16) * jnp.uint32(0x7FEB352D) ^ salt
    x = (x ^ x >> 15) * jnp.uint32(0x846CA68B)
    return x ^ x >> 16


def split_key(key: Array | None, count: int) -> Sequence[Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
