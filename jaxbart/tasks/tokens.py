"""Token ids in, token ids out, for use inside a caller's own `jit` or `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxbart import decoding
from jaxbart.config import Config
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.errors import JaxbartError
from jaxbart.functional.checks import check_ids
from jaxbart.functional.ops import PLAIN
from jaxbart.functional.transformer import Params, encode, project_memories
from jaxbart.tasks.step import Cache, cache_dtype, empty_layers, step


def generate_tokens(
    params: Params,
    source_ids: Int[Array, "batch source"],
    key: Array | None = None,
    *,
    config: Config,
    options: decoding.Options,
    source_mask: Bool[Array, "batch source"] | None = None,
    draft_length: int = 0,
) -> decoding.Sequences:
    """Decode a batch as a pure function, in plain JAX for any device.

    `config`, `options` and `draft_length` are static. `source_mask` is false at padding, and
    `key` is needed only for sampling.
    """
    check_ids(source_ids, config, "source_ids")
    options.check_fits(config.vocab_size, config.max_position_embeddings)
    ids = jnp.asarray(source_ids)
    mask = jnp.ones(ids.shape, bool) if source_mask is None else jnp.asarray(source_mask, bool)
    if ids.ndim != 2 or mask.shape != ids.shape:
        raise JaxbartError(
            f"source_ids {ids.shape} and source_mask {mask.shape} must both be (batch, source)."
        )
    memories = project_memories(params, config, encode(params, config, ids, mask))
    memories = jax.tree.map(lambda part: part.astype(cache_dtype(params)), memories)
    return decoding.generate(
        partial(step, params, config, PLAIN),
        lambda slots: Cache(empty_layers(params, config, len(ids), slots), memories, mask),
        options,
        source=jnp.where(mask, ids.astype(jnp.int32), NO_TOKEN),
        key=key,
        draft_length=draft_length,
    )
