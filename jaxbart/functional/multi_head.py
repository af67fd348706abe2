"""Multi-head attention (Vaswani et al. 2017, section 3.2.2), over a sequence or its source."""

import math
from typing import Any, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.masks import causal_mask


class SelfAttentionParams(TypedDict):
    query_key_value: LinearParams  # The three weights stacked, for one product in place of three.
    output: LinearParams


class CrossAttentionParams(TypedDict):
    query: LinearParams
    key_value: LinearParams
    output: LinearParams


def split_heads(
    x: Float[Array, "*batch length model"], heads: int
) -> Float[Array, "*batch heads length width"]:
    if x.shape[-1] % heads:
        raise JaxbartError(f"The width must be a multiple of {heads} heads; got shape {x.shape}.")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(
    x: Float[Array, "*batch heads length width"],
) -> Float[Array, "*batch length model"]:
    *batch, heads, length, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, heads * width)


def project_self(
    params: SelfAttentionParams, x: Float[Array, "*batch query model"], heads: int, backend: Backend
) -> tuple[Float[Array, "*batch heads query width"], KeyValues]:
    parts = jnp.split(backend.linear(params["query_key_value"], x), 3, axis=-1)
    query, key, value = (split_heads(part, heads) for part in parts)
    return query, KeyValues(key, value)


def project_memory(
    params: CrossAttentionParams,
    source: Float[Array, "*batch key model"],
    *,
    heads: int,
    backend: Backend = PLAIN,
) -> KeyValues:
    """A source's keys and values: computed once, then shared by every step and every beam."""
    parts = jnp.split(backend.linear(params["key_value"], source), 2, axis=-1)
    return KeyValues(*(split_heads(part, heads) for part in parts))


def attend(
    output: LinearParams,
    query: Float[Array, "*batch heads query width"],
    memory: KeyValues,
    mask: Bool[Array, "*#batch #query key"] | None,
    *,
    bias: Float[Array, "*#batch heads query key"] | None = None,
    scaled: bool = True,
    dropout_rate: float,
    dropout_key: Array | None,
    backend: Backend,
) -> Float[Array, "*batch query model"]:
    """MultiHead = Concat(head_1, ..., head_h) Wᴼ, from queries, keys and values in heads."""
    if mask is not None:
        mask = mask[..., None, :, :]
    if not scaled:
        query *= math.sqrt(query.shape[-1])  # T5 does not divide its scores by this.
    extras: dict[str, Any] = {} if bias is None else {"bias": bias}
    if dropout_key is not None:
        extras |= {"dropout_rate": dropout_rate, "dropout_key": dropout_key}
    return backend.linear(output, merge_heads(backend.attention(query, *memory, mask, **extras)))


def self_attention(
    params: SelfAttentionParams,
    x: Float[Array, "*batch query model"],
    *,
    heads: int,
    mask: Bool[Array, "*#batch #query key"] | None = None,
    causal: bool = False,
    bias: Float[Array, "*#batch heads query key"] | None = None,
    scaled: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch query model"]:
    """A sequence attends to itself: in both directions, or only backwards if `causal`."""
    if causal:
        earlier = causal_mask(x.shape[-2])
        mask = earlier if mask is None else mask & earlier
    query, own = project_self(params, x, heads, backend)
    return attend(
        params["output"],
        query,
        own,
        mask,
        bias=bias,
        scaled=scaled,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        backend=backend,
    )


def cross_attention(
    params: CrossAttentionParams,
    x: Float[Array, "*batch query model"],
    memory: KeyValues,
    *,
    mask: Bool[Array, "*#batch #query key"] | None = None,
    scaled: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch query model"]:
    """A sequence attends to another, whose `memory` comes from `project_memory`."""
    query = split_heads(backend.linear(params["query"], x), memory.key.shape[-3])
    return attend(
        params["output"],
        query,
        memory,
        mask,
        scaled=scaled,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        backend=backend,
    )
