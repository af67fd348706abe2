"""Keys and values that decoding keeps from step to step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


def append_to_cache[Tree](cache: Tree, new: Tree, offset: Int[Array, "#batch"]) -> Tree:
    """Write `new` into the slots from each input's `offset` on.

    Nothing is ever moved: a mask says which slots a query sees. Leave room, because JAX shifts a
    write that would pass the end back over earlier slots.
    """

    def write(slots: Array, rows: Array, start: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(slots, rows.astype(slots.dtype), start, axis=-2)

    def write_batch(slots: Array, rows: Array) -> Array:
        return jax.vmap(write)(slots, rows, jnp.broadcast_to(offset, slots.shape[:1]))

    return jax.tree.map(write_batch, cache, new)


@jax.tree_util.register_dataclass
@dataclass
class Cache:
    """What the layers of one pass have stored, and will store. It lasts only for that pass.

    Layers take their entries in the order in which they run. Where there is none yet, one is made
    to fit, so a replaced layer may store whatever it needs.
    """

    unread: list[Any]
    offset: Int[Array, "#batch"]
    slots: int = field(metadata={"static": True})
    written: list[Any] = field(default_factory=list)

    def extend[Tree](self, new: Tree) -> Tree:
        """Store arrays of shape `[batch, ..., rows, width]`, and return all the slots."""

        def empty(rows: Array) -> Array:
            return jnp.zeros((*rows.shape[:-2], self.slots, rows.shape[-1]), rows.dtype)

        stored = self.unread.pop(0) if self.unread else jax.tree.map(empty, new)
        self.written.append(append_to_cache(stored, new, self.offset))
        return self.written[-1]

    def take_next(self) -> "Cache":
        """Split off one entry, for a layer that runs inside a `jit` of its own."""
        return Cache([self.unread.pop(0)] if self.unread else [], self.offset, self.slots)
