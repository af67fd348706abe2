"""Token ids in, token ids out, for use inside a caller's own `jit` or `vmap`."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxbart import decoding
from jaxbart.config import Config
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.engine.step import new_cache, step
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN
from jaxbart.functional.checks import check_ids
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import encode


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
    `key` is needed only for sampling. For a model without an encoder, the sources are prompts.
    """
    if config.head != "language":
        raise JaxbartError("This model has no head that generates; use one such as BART or GPT-2.")
    check_ids(source_ids, config, "source_ids")
    options.check_fits(config.vocab_size, config.max_position_embeddings)
    ids = jnp.asarray(source_ids)
    mask = jnp.ones(ids.shape, bool) if source_mask is None else jnp.asarray(source_mask, bool)
    if ids.ndim != 2 or mask.shape != ids.shape:
        raise JaxbartError(
            f"source_ids {ids.shape} and source_mask {mask.shape} must both be (batch, source)."
        )
    source = jnp.where(mask, ids.astype(jnp.int32), NO_TOKEN)
    encoded = prompts = None
    if config.has_encoder:
        encoded = encode(params, config, ids, mask)
    else:
        options.check_fits(config.vocab_size, config.max_position_embeddings, ids.shape[1])
        source = prompts = jnp.take_along_axis(source, jnp.argsort(~mask, stable=True), -1)
    return decoding.generate(
        partial(step, params, config, PLAIN),
        partial(new_cache, params, config, encoded, mask),
        options,
        source=source,
        prompts=prompts,
        key=key,
        draft_length=draft_length,
    )
