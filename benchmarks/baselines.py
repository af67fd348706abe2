"""Simpler and slower decoding steps, for one input. The ablation times them, and they must agree.

Each returns a step and a maker of its cache, as `jaxbart.decoding.generate` takes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxbart.engine.step import empty_layers, new_cache, step

from jaxbart.config import Config
from jaxbart.decoding import Options, Rows
from jaxbart.decoding.loop import Step
from jaxbart.functional import KeyValues, causal_mask
from jaxbart.functional.backend import Backend
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import decode, project_memories

Decoder = tuple[Step, Callable[[int], Any]]


def _parents(rows: Rows) -> Array:
    """Each beam's parent: the one slot of the last step that its mask shows."""
    lanes = rows.tokens.shape[1]
    last_step = jnp.maximum(rows.offset[0] - lanes, 0)
    return lax.dynamic_slice_in_dim(rows.mask[0], last_step, lanes, axis=1).argmax(-1)


def no_cache(
    params: Params, config: Config, backend: Backend, options: Options, encoded: Array
) -> Decoder:
    """Run the decoder on every beam's whole output at every step."""
    length = options.longest - 1

    def whole_pass(tokens: Array, rows: Rows) -> tuple[Array, Array]:
        place = rows.positions[0, 0]
        tokens = tokens[_parents(rows)].at[:, place].set(rows.tokens[0])
        memories = project_memories(params, config, encoded.repeat(options.lanes, 0))
        layout: dict[str, Any] = {"positions": jnp.arange(length), "mask": causal_mask(length)}
        hidden, _ = decode(params, config, tokens, memories, None, backend=backend, **layout)
        return backend.linear(params["embedding"], hidden[:, place])[None], tokens

    return whole_pass, lambda _: jnp.zeros((options.lanes, length), jnp.int32)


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
    length, memories = options.longest - 1, project_memories(params, config, encoded)

    def per_beam(layers: list[KeyValues]) -> list[KeyValues]:
        return jax.tree.map(lambda x: x[None].repeat(options.lanes, 0), layers)

    def gather_and_step(cache: Any, rows: Rows) -> tuple[Array, Any]:
        own, memories = cache
        if options.lanes > 1:
            own = jax.tree.map(lambda x: x[_parents(rows)], own)
        place = rows.positions[0, :1]
        mask = (jnp.arange(length) <= place)[None]
        run = partial(
            decode, params, config, positions=place, mask=mask, offset=place, backend=backend
        )
        hidden, own = jax.vmap(
            lambda token, own, memories: run(token[None, None], memories, None, caches=own),
            in_axes=(0, 0, None if shared else 0),
        )(rows.tokens[0], own, memories)
        return backend.linear(params["embedding"], hidden[:, 0, 0])[None], (own, memories)

    own = per_beam(empty_layers(params, config, 1, length))
    return gather_and_step, lambda _: (own, memories if shared else per_beam(memories))


def ancestry_mask(
    params: Params, config: Config, backend: Backend, options: Options, encoded: Array
) -> Decoder:
    """The step that jaxbart uses."""
    mask = jnp.ones(encoded.shape[:2], bool)
    return partial(step, params, config, backend), partial(new_cache, params, config, encoded, mask)
