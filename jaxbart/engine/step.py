"""The Transformer as the step function that `jaxbart.decoding` drives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.config import Config, Precision
from jaxbart.decoding import Rows
from jaxbart.functional import KeyValues, empty_cache
from jaxbart.functional.backend import Backend
from jaxbart.functional.heads import token_logits
from jaxbart.functional.linear import stored_type as weight_type
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import decode, project_memories


class Cache(NamedTuple):
    own: list[KeyValues]  # For each layer, of the tokens generated so far.
    memories: list[KeyValues]  # For each layer, of the source.
    source_mask: Bool[Array, "batch source"]


def stored_type(params: Params) -> str:
    return weight_type(params["embedding"]["weight"])


def precision_of(params: Params) -> Precision:
    stored = stored_type(params)
    return "int8" if stored == "int8" else "bfloat16" if stored == "bfloat16" else "float32"


def cache_dtype(params: Params) -> jnp.dtype:
    """Beside narrow weights, keys and values would be much of what a step reads."""
    return jnp.dtype(jnp.float32 if precision_of(params) == "float32" else jnp.bfloat16)


def empty_layers(params: Params, config: Config, batch: int, slots: int) -> list[KeyValues]:
    shape = config.stack("decoder")
    return [
        empty_cache(batch, shape.heads, slots, shape.head_width, cache_dtype(params))
        for _ in range(shape.layers)
    ]


def new_cache(
    params: Params,
    config: Config,
    encoded: Float[Array, "batch source model"] | None,
    source_mask: Bool[Array, "batch source"],
    slots: int,
) -> Cache:
    memories = [] if encoded is None else project_memories(params, config, encoded)
    memories = jax.tree.map(lambda part: part.astype(cache_dtype(params)), memories)
    return Cache(empty_layers(params, config, len(source_mask), slots), memories, source_mask)


def step(
    params: Params, config: Config, backend: Backend, cache: Cache, rows: Rows
) -> tuple[Float[Array, "batch rows vocab"], Cache]:
    backend = backend.only(rows.live)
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
        backend=backend,
    )
    return token_logits(params, config, hidden, backend), cache._replace(own=own)
