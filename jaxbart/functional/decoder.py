"""The decoder, a few tokens at a time, with a cache of what came before."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import Cache
from jaxbart.functional.checks import check_vectors
from jaxbart.functional.heads import token_logits
from jaxbart.functional.masks import Mask
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.network import Weights
from jaxbart.functional.transformer import project_memories, run_stack


class DecoderCache(NamedTuple):
    own: list[Any]  # For each layer, the keys and values of the tokens so far.
    memories: list[Any]  # For each layer, those of the source.
    source_mask: Bool[Array, "batch source"]


@on_any_mesh
def init_decoder_cache(
    params: Weights,
    config: Config,
    batch: int,
    slots: int,
    *,
    encoder_outputs: Float[Array, "batch source model"] | None = None,
    source_mask: Bool[Array, "batch source"] | None = None,
    backend: Backend = PLAIN,
) -> DecoderCache:
    """A cache for `decoder_step`, with `slots` tokens' room for each of `batch` inputs.

    An encoder-decoder needs `encoder_outputs`, whose `source_mask` is false at padding.
    """
    if config.head != "language":
        raise JaxbartError("This model has no head that generates; use one such as BART or GPT-2.")
    if config.has_encoder != (encoder_outputs is not None):
        raise JaxbartError("Give encoder_outputs if the model has an encoder, and only then.")
    cache = DecoderCache([], [], jnp.zeros((batch, 0), bool))
    if encoder_outputs is not None:
        check_vectors(encoder_outputs, config, "encoder_outputs", has_positions=False)
        rows = (batch, encoder_outputs.shape[-2])
        mask = jnp.ones(rows, bool) if source_mask is None else jnp.asarray(source_mask, bool)
        if not rows == mask.shape == encoder_outputs.shape[:-1]:
            raise JaxbartError(
                f"encoder_outputs {encoder_outputs.shape} and source_mask {mask.shape} must both "
                f"begin with {rows}."
            )
        cache = DecoderCache([], project_memories(params, config, encoder_outputs, backend), mask)

    def first_pass() -> list[Any]:
        ids, sees = jnp.zeros((batch, 1), int), jnp.ones((batch, 1, slots), bool)
        return decode(params, config, cache, ids, 0, ids, sees, backend)[1].own

    # Only a pass can tell what the layers store, since any of them may have been replaced.
    own = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(first_pass))
    return cache._replace(own=own)


@on_any_mesh
def decoder_step(
    params: Weights,
    config: Config,
    cache: DecoderCache,
    ids: Int[Array, "batch rows"],
    offset: Int[Array, "#batch"] | int,
    *,
    positions: Int[Array, "batch rows"] | None = None,
    mask: Bool[Array, "batch rows slots"] | None = None,
) -> tuple[Float[Array, "batch rows vocab"], DecoderCache]:
    """The logits for the token after each of `ids`, and the cache with those ids in it.

    Args:
        offset: the first slot to write, which is usually the number of tokens so far. Compiled
            code cannot raise, so a write past the last slot gives NaN.
        positions: by default, each row's slot.
        mask: the slots that each row sees; by default its own and all before it.
    """
    slots = jax.tree.leaves(cache.own)[0].shape[-2]
    places = jnp.broadcast_to(jnp.reshape(offset, (-1, 1)) + jnp.arange(ids.shape[1]), ids.shape)
    positions = places if positions is None else positions
    mask = jnp.arange(slots) <= places[..., None] if mask is None else mask
    logits, cache = decode(params, config, cache, ids, offset, positions, mask, PLAIN)
    return jnp.where(places[:, -1:, None] < slots, logits, jnp.nan), cache


def decode(
    params: Weights,
    config: Config,
    cache: DecoderCache,
    ids: Int[Array, "batch rows"],
    offset: Int[Array, "#batch"] | int,
    positions: Int[Array, "batch rows"],
    mask: Bool[Array, "batch rows slots"],
    backend: Backend,
) -> tuple[Float[Array, "batch rows vocab"], DecoderCache]:
    """One pass, for greedy decoding, beams, prompts and drafts alike."""
    own = Cache(list(cache.own), jnp.asarray(offset), mask.shape[-1])
    hidden = run_stack(
        params,
        config,
        "decoder",
        ids,
        *([cache.memories] if config.has_encoder else []),
        positions=positions,
        mask=Mask(allowed=mask),
        memory_mask=Mask(key_segments=cache.source_mask) if config.has_encoder else None,
        cache=own,
        backend=backend,
    )
    return token_logits(params, config, hidden, backend), cache._replace(own=own.written)
