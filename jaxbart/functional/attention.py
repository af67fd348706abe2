"""Scaled dot-product attention (Vaswani et al. 2017, section 3.2.1), and its modern variants."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.errors import JaxbartError
from jaxbart.functional.dropout import dropout
from jaxbart.functional.linear import einsum


def soft_cap(x: Float[Array, "*shape"], cap: float) -> Float[Array, "*shape"]:
    """cap · tanh(x / cap), which bounds scores or logits smoothly (Bello et al. 2016; Gemma 2).

    Args:
        x: scores or logits.
        cap: the bound. With 0, `x` is returned unchanged.

    Examples:
        >>> soft_cap(jnp.array([0.0, 1000.0]), 50).tolist()
        [0.0, 50.0]
    """
    return cap * jnp.tanh(x / cap) if cap else x


def attention_weights(
    query: Float[Array, "*#batch query width"],
    key: Float[Array, "*#batch key width"],
    mask: Bool[Array, "..."] | None = None,
    *,
    bias: Float[Array, "..."] | None = None,
    scale: float | None = None,
    cap: float = 0.0,
) -> Float[Array, "*batch query key"]:
    """softmax(Q Kᵀ / sqrt(width) + bias), in float32.

    Args:
        query: a vector for each position that attends.
        key: a vector for each position that is attended to.
        mask: true where a query may attend to a key. A masked key gets a weight of exactly 0, and
            a query whose keys are all masked gets zeros, not NaN.
        bias: added to the scores. Like the mask, it broadcasts to `[*batch, query, key]`.
        scale: multiplies the scores; by default 1 / sqrt(width).
        cap: a `soft_cap` on the scores, applied before the bias.

    Examples:
        >>> mask = jnp.array([[True, True, False]])
        >>> attention_weights(jnp.ones((1, 4)), jnp.ones((3, 4)), mask).tolist()
        [[0.5, 0.5, 0.0]]
    """
    if query.shape[-1] != key.shape[-1]:
        raise JaxbartError(f"Queries {query.shape} and keys {key.shape} must have the same width.")
    if mask is not None and mask.dtype != bool:
        raise JaxbartError(f"The mask must be boolean (true to attend), not {mask.dtype}.")
    scores = einsum("...qw,...kw->...qk", query.astype(key.dtype), key)
    scores = soft_cap(scores * (query.shape[-1] ** -0.5 if scale is None else scale), cap)
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores)
    return weights if mask is None else weights * mask


def scaled_dot_product_attention(
    query: Float[Array, "*#batch query width"],
    key: Float[Array, "*#batch key width"],
    value: Float[Array, "*#batch key value_width"],
    mask: Bool[Array, "..."] | None = None,
    *,
    bias: Float[Array, "..."] | None = None,
    scale: float | None = None,
    cap: float = 0.0,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch query value_width"]:
    """Attention(Q, K, V) = softmax(Q Kᵀ / sqrt(width)) V (Vaswani et al. 2017, section 3.2.1).

    For several heads, give them as one more batch axis.

    Args:
        query: a vector for each position that attends.
        key: a vector for each position that is attended to.
        value: a vector for each key. The result is a weighted mean of these.
        mask: true where a query may attend to a key, as for `attention_weights`.
        bias: added to the scores.
        scale: as for `attention_weights`.
        cap: as for `attention_weights`.
        dropout_rate: for the attention weights.
        dropout_key: a random key. Without one, there is no dropout.

    Examples:
        >>> values = jnp.array([[1.0], [3.0]])
        >>> scaled_dot_product_attention(jnp.ones((1, 4)), jnp.ones((2, 4)), values).tolist()
        [[2.0]]
    """
    weights = attention_weights(query, key, mask, bias=bias, scale=scale, cap=cap)
    weights = dropout(weights, dropout_rate, dropout_key)
    return einsum("...qk,...kw->...qw", weights.astype(value.dtype), value)


def grouped_query_attention(
    query: Float[Array, "*#batch heads query width"],
    key: Float[Array, "*#batch groups key width"],
    value: Float[Array, "*#batch groups key value_width"],
    mask: Bool[Array, "..."] | None = None,
    *,
    bias: Float[Array, "..."] | None = None,
    scale: float | None = None,
    cap: float = 0.0,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch heads query value_width"]:
    """Attention in which each group of query heads shares keys and values (Ainslie et al. 2023).

    With as many groups as heads, this is multi-head attention. No key or value is copied.

    Args:
        query: the queries of every head. Consecutive heads form a group.
        key: the keys of each group.
        value: the values of each group.
        mask: `[*batch, query, key]`, true to attend, and the same for every head.
        bias: `[*batch, heads, query, key]`, added to the scores.
        scale: as for `attention_weights`.
        cap: as for `attention_weights`.
        dropout_rate: for the attention weights.
        dropout_key: a random key. Without one, there is no dropout.

    Examples:
        >>> query, shared = jnp.ones((8, 5, 16)), jnp.ones((2, 7, 16))
        >>> grouped_query_attention(query, shared, shared).shape
        (8, 5, 16)
    """
    heads, groups = query.shape[-3], key.shape[-3]
    if heads % groups:
        raise JaxbartError(f"{heads} query heads cannot share {groups} key-value heads equally.")

    def by_group(x: Array) -> Float[Array, "*batch groups heads_in_group rows columns"]:
        *batch, count, rows, columns = (1,) * (3 - x.ndim) + x.shape
        return x.reshape(*batch, min(groups, count), max(count // groups, 1), rows, columns)

    attended = scaled_dot_product_attention(
        by_group(query),
        by_group(key),
        by_group(value),
        None if mask is None else mask[..., None, None, :, :],
        bias=None if bias is None else by_group(bias),
        scale=scale,
        cap=cap,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
    return attended.reshape(*attended.shape[:-4], heads, *attended.shape[-2:])


def split_heads(
    x: Float[Array, "*batch length model"], heads: int
) -> Float[Array, "*batch heads length width"]:
    if x.shape[-1] % heads:
        raise JaxbartError(f"The width must be a multiple of {heads} heads; got shape {x.shape}.")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(
    x: Float[Array, "*batch heads length width"],
) -> Float[Array, "*batch length model"]:
    """Concat(head_1, ..., head_h)."""
    *batch, heads, length, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, heads * width)
