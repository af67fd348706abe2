"""What tells a Transformer the order of its tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbart.functional.linear import embed


def learned_positions(
    table: Float[Array, "position width"], positions: Int[Array, "*shape"]
) -> Float[Array, "*shape width"]:
    """BART's positions: one trained row for each. A position past the table gives NaN."""
    return embed(table, positions)


def sinusoidal_positions(
    positions: Int[Array, "*shape"], width: int
) -> Float[Array, "*shape width"]:
    """PE(p, 2i) = sin(p / 10000^(2i / width)), and PE(p, 2i + 1) is the cosine.

    Vaswani et al. 2017, section 3.5: sines and cosines alternate, they are not two halves.
    """
    feature = jnp.arange(width)
    angles = positions[..., None] / 10000 ** (feature // 2 * 2 / width)
    return jnp.where(feature % 2 == 0, jnp.sin(angles), jnp.cos(angles))
