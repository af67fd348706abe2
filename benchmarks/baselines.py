"""Simpler and slower decoding steps, for one input. The ablation times them, and they must agree.

Each returns a step and a maker of its cache, as `jaxbart.decoding.generate` takes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbart.config import Config
from jaxbart.decoding import Options, Rows
from jaxbart.decoding.loop import Step
from jaxbart.engine.programs import step
from jaxbart.functional.backend import Backend
from jaxbart.functional.decoder import DecoderCache, decode, init_decoder_cache
from jaxbart.functional.heads import token_logits
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import Tokens, final_states

Decoder = tuple[Step, Callable[[int], Any]]


def _parents(rows: Rows) -> Array:
    """Each beam's parent: the one slot of the last step that its mask shows."""
    beams = rows.tokens.shape[1]
    last_step = jnp.maximum(rows.offset[0] - beams, 0)
    return lax.dynamic_slice_in_dim(rows.mask[0], last_step, beams, axis=1).argmax(-1)


def no_cache(
    params: Params, config: Config, backend: Backend, options: Options, encoded: Array
) -> Decoder:
    """Run the decoder on every beam's whole output at every step."""
    source = Tokens.padded(config, encoded.repeat(options.beams, 0))

    def whole_pass(tokens: Array, rows: Rows) -> tuple[Array, Array]:
        place = rows.positions[0, 0]
        tokens = tokens[_parents(rows)].at[:, place].set(rows.tokens[0])
        target = Tokens.padded(config, tokens)
        hidden = final_states(params, config, source, target, is_encoded=True, backend=backend)
        return token_logits(params, config, hidden[:, place], backend)[None], tokens

    return whole_pass, lambda _: jnp.zeros((options.beams, options.longest - 1), jnp.int32)


def gathered_cache(
    params: Params,
    config: Config,
    backend: Backend,
    options: Options,
    encoded: Array,
    *,
    shared: bool,
) -> Decoder:
    """Each beam gathers its parent's cache, and has its own copy of the source unless `shared`."""
    length = options.longest - 1
    one = init_decoder_cache(params, config, 1, length, encoder_outputs=encoded, backend=backend)
    own, memories = jax.tree.map(lambda x: x[None].repeat(options.beams, 0), one[:2])
    axes: Any = DecoderCache(0, None if shared else 0, None)  # type: ignore[arg-type]

    def gather_and_step(cache: DecoderCache, rows: Rows) -> tuple[Array, DecoderCache]:
        if options.beams > 1:
            cache = cache._replace(own=jax.tree.map(lambda x: x[_parents(rows)], cache.own))
        place = rows.positions[:, :1]
        mask = jnp.arange(length) <= place[None]

        def one_beam(cache: DecoderCache, token: Array) -> tuple[Array, DecoderCache]:
            return decode(params, config, cache, token[None, None], place[0], place, mask, backend)

        logits, cache = jax.vmap(one_beam, (axes, 0), (0, axes))(cache, rows.tokens[0])
        return logits[None, :, 0, 0], cache

    cache = one._replace(own=own, memories=one.memories if shared else memories)
    return gather_and_step, lambda _: cache


def ancestry_mask(
    params: Params, config: Config, backend: Backend, options: Options, encoded: Array
) -> Decoder:
    """The step that jaxbart uses."""
    make_cache = partial(init_decoder_cache, params, config, 1, encoder_outputs=encoded)
    return partial(step, params, config, backend), partial(make_cache, backend=backend)
