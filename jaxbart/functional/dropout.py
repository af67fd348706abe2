"""Dropout with explicit keys. No key means no dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def dropout(x: Float[Array, "*shape"], rate: float, key: Array | None) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate`, and scale the rest to keep the mean.

    This is the dropout of Srivastava et al. 2014.

    Args:
        x: an array of any shape.
        rate: the probability of zeroing an element.
        key: a random key. With None, `x` is returned unchanged.

    Examples:
        >>> sorted(set(dropout(jnp.ones(64), 0.5, jax.random.key(0)).tolist()))
        [0.0, 2.0]
    """
    if key is None or rate == 0:
        return x
    # Hash the key with each element's index. JAX's generators would dominate a step on a CPU.
    index = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    words = jax.random.key_data(key)
    start = _scramble(words[0], _scramble(words[-1], words[0]))
    bits = _scramble(index + start, _scramble(start, words[-1]))
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)


def _scramble(x: Array, salt: Array) -> Array:
    """Multiplying carries each bit upwards, and shifting brings the high bits back down."""
    x = (x ^ x >> 16) * jnp.uint32(0x7FEB352D) ^ salt
    x = (x ^ x >> 15) * jnp.uint32(0x846CA68B)
    return x ^ x >> 16


def split_key(key: Array | None, count: int) -> Sequence[Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
