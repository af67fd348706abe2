"""The key-value cache, which decoding keeps from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

# A cache position for each sequence, or one for all.
Offset = Int[Array, "#batch"] | Int[Array, ""] | int


class KeyValues(NamedTuple):
    """The keys and values of one attention layer: a cache, or an encoded source's projections.

    Attributes:
        key: `[*batch, heads, key, width]`.
        value: of the same shape.

    Examples:
        >>> key, value = KeyValues(key=jnp.zeros((1, 2, 5, 4)), value=jnp.zeros((1, 2, 5, 4)))
        >>> key.shape
        (1, 2, 5, 4)
    """

    key: Float[Array, "*batch heads key width"]
    value: Float[Array, "*batch heads key width"]


def empty_cache(
    batch: int, heads: int, slots: int, head_width: int, dtype: DTypeLike = jnp.float32
) -> KeyValues:
    """A key-value cache of zeros for one attention layer, as `block` takes it.

    Args:
        batch: the number of sequences.
        heads: the number of key-value heads.
        slots: the number of tokens that the cache can hold for each sequence.
        head_width: the width of one head.
        dtype: the type that keys and values are stored in.

    Examples:
        >>> empty_cache(batch=1, heads=2, slots=5, head_width=4).key.shape
        (1, 2, 5, 4)
    """
    shape = (batch, heads, slots, head_width)
    return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def append_to_cache[Tree](cache: Tree, new: Tree, offset: Offset) -> Tree:
    """A copy of the cache, with `new` written into it from each sequence's `offset` on.

    Entries are never moved: a mask says which ones a query sees. Compiled code cannot raise an
    error, so floats that would run past the end of the cache are written as NaN.

    Args:
        cache: any pytree of arrays `[batch, ..., slots, width]`, such as `KeyValues`.
        new: the same pytree, with arrays `[batch, ..., tokens, width]`.
        offset: the first cache position to write, for each sequence or for all.

    Examples:
        >>> cache = append_to_cache(jnp.zeros((1, 3, 1)), jnp.ones((1, 1, 1)), jnp.array([1]))
        >>> cache.ravel().tolist()
        [0.0, 1.0, 0.0]
    """

    def unless_past_the_end(slots: Array, rows: Array) -> Array:
        if not jnp.issubdtype(rows.dtype, jnp.floating):
            return rows
        fits = jnp.asarray(offset) + rows.shape[-2] <= slots.shape[-2]
        return jnp.where(fits.reshape(-1, *[1] * (rows.ndim - 1)), rows, jnp.nan)

    return write_slots(cache, jax.tree.map(unless_past_the_end, cache, new), offset)


def write_slots[Tree](cache: Tree, new: Tree, offset: Offset) -> Tree:
    """`append_to_cache` without its check, for a caller that knows the new entries fit."""

    def write(slots: Array, rows: Array, start: Array) -> Array:
        rows = rows.astype(slots.dtype)
        return lax.dynamic_update_slice_in_dim(slots, rows, start, -2, allow_negative_indices=False)

    def write_batch(slots: Array, rows: Array) -> Array:
        if slots.shape[0] == 1:  # With `vmap` this is a scatter, which is slow to compile.
            return write(slots, rows, jnp.reshape(offset, ()))
        return jax.vmap(write)(slots, rows, jnp.broadcast_to(offset, slots.shape[:1]))

    return jax.tree.map(write_batch, cache, new)
