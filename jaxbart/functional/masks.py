"""Masks are booleans, true where a query may attend to a key. Combine them with `&`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def causal_mask(length: int) -> Bool[Array, "query key"]:
    """Each position sees itself and those before it."""
    return jnp.tri(length, dtype=bool)


def padding_mask(lengths: Int[Array, "*batch"], length: int) -> Bool[Array, "*batch key"]:
    """True for each sequence's first `lengths` positions. `[..., None, :]` adds the query axis."""
    return jnp.arange(length) < jnp.asarray(lengths)[..., None]
