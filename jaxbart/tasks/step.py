"""The Transformer as the step function that `jaxbart.decoding` drives."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.config import Config, Precision
from jaxbart.decoding import Rows
from jaxbart.functional import Int8Matrix, KeyValues, empty_cache
from jaxbart.functional.ops import Ops
from jaxbart.functional.transformer import Params, decode


class Cache(NamedTuple):
    own: list[KeyValues]  # For each layer, of the tokens generated so far.
    memories: list[KeyValues]  # For each layer, of the source.
    source_mask: Bool[Array, "batch source"]


def precision_of(params: Params) -> Precision:
    weight = params["embedding"]["weight"]
    if isinstance(weight, Int8Matrix):
        return "int8"
    return "bfloat16" if weight.dtype == jnp.bfloat16 else "float32"


def cache_dtype(params: Params) -> jnp.dtype:
    """Beside narrow weights, keys and values would be much of what a step reads."""
    return jnp.dtype(jnp.float32 if precision_of(params) == "float32" else jnp.bfloat16)


def empty_layers(params: Params, config: Config, batch: int, slots: int) -> list[KeyValues]:
    heads = config.decoder_attention_heads
    return [
        empty_cache(batch, heads, slots, config.d_model // heads, cache_dtype(params))
        for _ in range(config.decoder_layers)
    ]


def step(
    params: Params, config: Config, ops: Ops, cache: Cache, rows: Rows
) -> tuple[Float[Array, "batch rows vocab"], Cache]:
    ops = ops.only(rows.live)
    hidden, own = decode(
        params,
        config,
        rows.tokens,
        cache.memories,
        cache.source_mask,
        positions=rows.positions,
        mask=rows.mask,
        caches=cache.own,
        offset=rows.offset,
        ops=ops,
    )
    return ops.linear(params["embedding"], hidden), cache._replace(own=own)
