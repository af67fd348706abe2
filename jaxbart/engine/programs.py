"""The compiled programs behind `Model.generate`.

They act on a batch of seats, each of which decodes one input at a time. Only `encode_source` and
`store_source` depend on a source's length. Weights are arguments, and the state is donated.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxbart.config import Config
from jaxbart.decoding import loop
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.decoding.sequences import Sequences, read_sequences
from jaxbart.engine.step import Cache, empty_layers, step
from jaxbart.functional import KeyValues, project_memory
from jaxbart.functional.backend import Backend
from jaxbart.functional.multi_head import CrossAttentionParams
from jaxbart.functional.params import Params
from jaxbart.functional.transformer import encode


def _put[Tree](batch: Tree, one: Tree, seat: Int[Array, ""]) -> Tree:
    """Write one input's arrays over the start of its seat's. What lies beyond stays masked."""

    def put(whole: Array, part: Array) -> Array:
        part = part if part.dtype == whole.dtype else part.astype(whole.dtype)
        return lax.dynamic_update_slice_in_dim(whole, part, seat, axis=0)

    updated: Tree = jax.tree.map(put, batch, one)
    return updated


@partial(jax.jit, static_argnames=("config", "seats", "source_capacity"))
def vacant(
    params: Params, plan: Plan, *, config: Config, seats: int, source_capacity: int
) -> loop.State:
    cache = Cache(
        own=empty_layers(params, config, seats, plan.slots),
        memories=empty_layers(params, config, seats, source_capacity) if config.has_encoder else [],
        source_mask=jnp.zeros((seats, source_capacity), bool),
    )
    source = jnp.full((seats, config.max_position_embeddings), NO_TOKEN, jnp.int32)
    keys = jax.random.split(jax.random.key(0), seats)
    state = loop.begin(plan, cache, loop.shared_prompts(plan, seats), source, keys)
    return state._replace(search=state.search._replace(done=jnp.ones(seats, bool)))


@partial(jax.jit, static_argnames="capacity")
def resize_sources(
    memories: list[KeyValues], mask: Array, *, capacity: int
) -> tuple[list[KeyValues], Array]:
    def resize(array: Array, axis: int) -> Array:
        padding = [(0, 0, 0)] * array.ndim
        padding[axis] = (0, capacity - array.shape[axis], 0)
        return lax.pad(array, jnp.zeros((), array.dtype), padding)

    return jax.tree.map(partial(resize, axis=2), memories), resize(mask, axis=1)


@partial(jax.jit, static_argnames="config")
def encode_source(
    params: Params, backend: Backend, source: Int[Array, "1 bucket"], *, config: Config
) -> Float[Array, "1 bucket model"]:
    mask = source != NO_TOKEN
    return encode(params, config, jnp.maximum(source, 0), mask, backend=backend.only(mask))


@partial(jax.jit, donate_argnames="memory")
def store_source(
    params: CrossAttentionParams,
    backend: Backend,
    memory: KeyValues,
    seat: Int[Array, ""],
    source: Int[Array, "1 bucket"],
    encoded: Float[Array, "1 bucket model"],
) -> KeyValues:
    """One layer's memory. Given all layers, XLA would hold every layer's product at once."""
    backend = backend.only(source != NO_TOKEN)
    new = project_memory(params, encoded, heads=memory.key.shape[1], backend=backend)
    return _put(memory, new, seat)


@partial(jax.jit, static_argnames="config", donate_argnames="state")
def restart(
    params: Params,
    backend: Backend,
    plan: Plan,
    state: loop.State,
    seat: Int[Array, ""],
    source: Int[Array, "1 window"],
    seed: Int[Array, ""],
    index: Int[Array, ""],
    *,
    config: Config,
) -> loop.State:
    """Begin the search for input number `index`, whose source is already stored at `seat`.

    Without an encoder, the source is the prompt.
    """
    prompts = loop.shared_prompts(plan, 1) if config.has_encoder else source[:, : len(plan.prompt)]
    prompt_slots = len(plan.prompt) - 1
    cache = Cache(
        own=empty_layers(params, config, 1, prompt_slots),
        memories=jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, seat, 1), state.cache.memories),
        source_mask=source[:, : state.cache.source_mask.shape[1]] != NO_TOKEN,
    )
    cache = loop.prefill(partial(step, params, config, backend), cache, prompts, prompt_slots)
    key = jax.random.fold_in(jax.random.key(seed), index)

    def without_memories(state: loop.State) -> Any:
        return state._replace(cache=state.cache._replace(memories=None))

    fresh = loop.begin(plan, cache, prompts, source, key[None])
    updated: loop.State = _put(without_memories(state), without_memories(fresh), seat)
    return updated._replace(cache=updated.cache._replace(memories=state.cache.memories))


@partial(jax.jit, static_argnames=("config", "passes_per_check"), donate_argnames="state")
def advance(
    params: Params,
    backend: Backend,
    plan: Plan,
    state: loop.State,
    pause_at: Int[Array, ""],
    *,
    config: Config,
    passes_per_check: int,
) -> tuple[loop.State, Sequences]:
    """Decode until one more input is done, or is `pause_at` tokens long."""
    was_busy = ~state.search.done

    def proceed(state: loop.State) -> Array:
        needs_host = state.search.done | (state.search.length >= pause_at)
        return was_busy.any() & ~(was_busy & needs_host).any()

    state = loop.run(partial(step, params, config, backend), plan, state, proceed, passes_per_check)
    return state, read_sequences(plan, state.search)
