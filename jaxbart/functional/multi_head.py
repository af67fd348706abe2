"""Multi-head attention (Vaswani et al. 2017, section 3.2.2), over a sequence or its source.

Each `apply_` function is the wiring, given its linear layers as callables. The function after it
takes a dictionary of parameters, and the modules of `jaxbart.nn` pass their children.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend, Projection
from jaxbart.functional.cache import Cache, KeyValues
from jaxbart.functional.linear import LinearParams
from jaxbart.functional.masks import Mask, MaskLike, describe
from jaxbart.functional.positions import Bias


class SelfAttentionParams(TypedDict):
    query_key_value: LinearParams  # The three weights stacked, for one product in place of three.
    output: LinearParams


class CrossAttentionParams(TypedDict):
    query: LinearParams
    key_value: LinearParams
    output: LinearParams


class Scoring(NamedTuple):
    """How queries weigh keys, besides by their dot products."""

    mask: Mask
    bias: Bias | None
    scaled: bool
    dropout_rate: float
    dropout_key: Array | None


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


def attend(
    query: Float[Array, "*batch heads query width"],
    seen: KeyValues,
    scoring: Scoring,
    backend: Backend,
) -> Float[Array, "*batch query model"]:
    """Concat(head_1, ..., head_h)."""
    if not scoring.scaled:
        query *= math.sqrt(query.shape[-1])  # T5 does not divide its scores by this.
    heads = backend.attention(
        query,
        *backend.readable(seen),
        scoring.mask,
        bias=scoring.bias,
        dropout_rate=scoring.dropout_rate,
        dropout_key=scoring.dropout_key if scoring.dropout_rate else None,
    )
    return merge_heads(heads)


def apply_self_attention(
    x: Float[Array, "*batch query model"],
    scoring: Scoring,
    *,
    query_key_value: Projection,
    output: Projection,
    heads: int,
    apply_positions: Callable[[Array, Array], tuple[Array, Array]] | None = None,
    cache: Cache | None,
    backend: Backend,
) -> Float[Array, "*batch query model"]:
    query, key, value = (split_heads(y, heads) for y in jnp.split(query_key_value(x), 3, axis=-1))
    if apply_positions is not None:
        query, key = apply_positions(query, key)
    seen = KeyValues(key, value)
    if cache is not None:
        seen = cache.extend(backend.cacheable(seen))
    return output(attend(query, seen, scoring, backend))


def self_attention(
    params: SelfAttentionParams,
    x: Float[Array, "*batch query model"],
    *,
    heads: int,
    mask: MaskLike = None,
    causal: bool = False,
    bias: Bias | None = None,
    scaled: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    cache: Cache | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch query model"]:
    """A sequence attends to itself: MultiHead(x, x, x) = Concat(head_1, ..., head_h) Wᴼ.

    Args:
        mask: `[..., query, key]`, true to attend. For padding, pass `mask[..., None, :]`.
        causal: attend only backwards.
        bias: `[..., heads, query, key]`, added to the scores.
        scaled: divide the scores by the square root of a head's width, which T5 does not.
        dropout_rate: for the attention weights, if there is a `dropout_key`.
    """
    mask = describe(mask, x.shape[:-1], causal=causal)
    return apply_self_attention(
        x,
        Scoring(mask, bias, scaled, dropout_rate, dropout_key),
        query_key_value=partial(backend.linear, params["query_key_value"]),
        output=partial(backend.linear, params["output"]),
        heads=heads,
        cache=cache,
        backend=backend,
    )


def apply_memory(
    source: Float[Array, "*batch key model"], key_value: Projection, heads: int
) -> KeyValues:
    return KeyValues(*(split_heads(y, heads) for y in jnp.split(key_value(source), 2, axis=-1)))


def project_memory(
    params: CrossAttentionParams,
    source: Float[Array, "*batch key model"],
    *,
    heads: int,
    backend: Backend = PLAIN,
) -> KeyValues:
    """A source's keys and values: computed once, then shared by every step and every beam."""
    return apply_memory(source, partial(backend.linear, params["key_value"]), heads)


def apply_cross_attention(
    x: Float[Array, "*batch query model"],
    memory: KeyValues,
    scoring: Scoring,
    *,
    query: Projection,
    output: Projection,
    backend: Backend,
) -> Float[Array, "*batch query model"]:
    heads = jax.tree.leaves(memory)[0].shape[-3]
    return output(attend(split_heads(query(x), heads), memory, scoring, backend))


def cross_attention(
    params: CrossAttentionParams,
    x: Float[Array, "*batch query model"],
    memory: KeyValues,
    *,
    mask: MaskLike = None,
    scaled: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch query model"]:
    """A sequence attends to another, whose `memory` comes from `project_memory`.

    The other arguments are those of `self_attention`.
    """
    return apply_cross_attention(
        x,
        memory,
        Scoring(describe(mask, x.shape[:-1]), None, scaled, dropout_rate, dropout_key),
        query=partial(backend.linear, params["query"]),
        output=partial(backend.linear, params["output"]),
        backend=backend,
    )
