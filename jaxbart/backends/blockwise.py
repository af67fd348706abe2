"""Attention a block of queries at a time, in plain JAX (Rabe and Staats 2021)."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxbart.functional.attention import attention_weights
from jaxbart.functional.backend import Backend
from jaxbart.functional.dropout import dropout_rows
from jaxbart.functional.linear import einsum
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import Bias, dense_bias


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class BlockwiseBackend(Backend):
    """Its memory grows linearly with length, because it holds only one block's scores.

    The gradient computes each block again. Results are those of `Backend`, dropout included.

    Attributes:
        block: the most queries in a block.
    """

    block: int = field(default=128, metadata={"static": True})

    def attention(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        *,
        bias: Bias | None = None,
        dropout_rate: float = 0.0,
        dropout_key: Array | None = None,
    ) -> Array:
        queries, keys = query.shape[-2], key.shape[-2]
        blocks = math.ceil(queries / self.block)
        size, dtype = math.ceil(queries / blocks), self.cast(key).dtype
        if blocks > 1:
            # The blocks' gradients for these are summed in their type, where bfloat16 would drift.
            key, value = (x.astype(jnp.promote_types(dtype, jnp.float32)) for x in (key, value))

        def attend(start: Array | int) -> Array:
            weights = attention_weights(
                lax.dynamic_slice_in_dim(query, start, size, axis=-2),
                key.astype(dtype),
                mask.dense(size, keys, start)[..., None, :, :],
                bias=None if bias is None else dense_bias(bias, size, start),
            )
            weights = dropout_rows(weights, dropout_rate, dropout_key, start, queries)
            attended = einsum("...qk,...kw->...qw", weights.astype(dtype), value.astype(dtype))
            return self.cast(attended)

        if blocks == 1:
            # With so few keys, keeping the scores for the gradient costs little.
            return attend(0) if keys <= self.block else jax.checkpoint(attend)(0)
        # Where blocks do not divide the queries, the last overlaps the one before it.
        starts = jnp.minimum(jnp.arange(blocks) * size, queries - size)
        *first, last = lax.map(jax.checkpoint(attend, prevent_cse=False), starts)
        return jnp.concatenate([*first, last[..., blocks * size - queries :, :]], axis=-2)
