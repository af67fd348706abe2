"""Keys and values that decoding keeps from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class KeyValues(NamedTuple):
    key: Float[Array, "*batch heads key width"]
    value: Float[Array, "*batch heads key width"]


def empty_cache(
    batch: int, heads: int, slots: int, head_width: int, dtype: DTypeLike = jnp.float32
) -> KeyValues:
    shape = (batch, heads, slots, head_width)
    return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def append_to_cache(cache: KeyValues, new: KeyValues, offset: Int[Array, "#batch"]) -> KeyValues:
    """Write `new` into the slots from each input's `offset` on.

    Nothing is ever moved: a mask says which slots a query sees. Leave room, because JAX shifts a
    write that would pass the end back over earlier slots.
    """
    offset = jnp.broadcast_to(offset, cache.key.shape[:1])

    def write(slots: Array, rows: Array, start: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(slots, rows.astype(slots.dtype), start, axis=-2)

    return KeyValues(*(jax.vmap(write)(*pair, offset) for pair in zip(cache, new, strict=True)))
