"""Scaled dot-product attention (Vaswani et al. 2017, section 3.2.1)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.errors import JaxbartError
from jaxbart.functional.dropout import dropout
from jaxbart.functional.linear import einsum


def attention_weights(
    query: Float[Array, "*batch query width"],
    key: Float[Array, "*batch key width"],
    mask: Bool[Array, "*#batch #query key"] | None = None,
    *,
    bias: Float[Array, "*#batch query key"] | None = None,
) -> Float[Array, "*batch query key"]:
    """softmax(Q Kᵀ / sqrt(width) + bias), in float32.

    A masked key weighs exactly 0. A query with no key to see gets zeros, not NaN.
    """
    if query.shape[-1] != key.shape[-1]:
        raise JaxbartError(f"Queries {query.shape} and keys {key.shape} must end in one width.")
    if mask is not None and mask.dtype != bool:
        raise JaxbartError(f"The mask must be boolean (true to attend), not {mask.dtype}.")
    scores = einsum("...qw,...kw->...qk", query.astype(key.dtype), key)
    scores /= math.sqrt(query.shape[-1])
    if bias is not None:
        scores += bias
    if mask is None:
        return jax.nn.softmax(scores)
    return jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min)) * mask


def scaled_dot_product_attention(
    query: Float[Array, "*batch query width"],
    key: Float[Array, "*batch key width"],
    value: Float[Array, "*batch key value_width"],
    mask: Bool[Array, "*#batch #query key"] | None = None,
    *,
    bias: Float[Array, "*#batch query key"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch query value_width"]:
    """Attention(Q, K, V) = softmax(Q Kᵀ / sqrt(width)) V. Heads are one more batch axis."""
    weights = dropout(attention_weights(query, key, mask, bias=bias), dropout_rate, dropout_key)
    return einsum("...qk,...kw->...qw", weights.astype(value.dtype), value)
