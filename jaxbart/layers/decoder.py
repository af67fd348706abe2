"""A decoder, a few tokens at a time, with a cache of what came before."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.decoding.loop import Rows, Step
from jaxbart.errors import JaxbartError
from jaxbart.functional.masks import Mask
from jaxbart.layers.attention import cache_dtype
from jaxbart.layers.cache import Cache
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer
from jaxbart.sharding import gather_vocabulary

_POSITIONS = "positions"  # The entry that holds the position of each cached token.

# A forward pass over the new tokens' ids, whose layers are given the cache.
Forward = Callable[[Int[Array, "batch rows"], Cache], Array]


class DecoderCache(NamedTuple):
    own: dict[str, Any]  # Arrays `[batch, ..., slots, width]` for the tokens so far.
    states: dict[str, Any]  # Of recurrent layers: arrays `[batch, rows of a step, ...]`.
    memories: Any = None  # What the layers read of the source, if there is one.
    source_mask: Any = None

    @property
    def slots(self) -> int:
        return int(self.own[_POSITIONS].shape[-2])


def require_decoding(model: Transformer) -> None:
    if model.config.head != "language":
        raise JaxbartError("This model has no head that generates; use one such as BART or GPT-2.")


def cached_decoder(
    forward: Forward, batch: int, *, rows_per_step: int | None = None
) -> tuple[Step, Callable[[int], DecoderCache]]:
    """The `step` and `make_cache` with which `decoding.generate` searches a model of your own.

    Args:
        forward: `forward(ids, cache)` gives the logits of the new tokens `[batch, rows]`. It passes
            `cache=cache` to each self-attention, block or `recurrence`, and may read the tokens'
            `cache.positions`.
        batch: the number of inputs.
        rows_per_step: the beams times one more than the drafts. A `recurrence` then keeps that
            many states, and not one for each token.

    Examples:
        >>> attention = init_self_attention(jax.random.key(0), 8)
        >>> def forward(ids, cache):
        ...     return self_attention(attention, jax.nn.one_hot(ids, 8), heads=2, cache=cache)
        >>> options = jaxbart.decoding.Options(decoder_start_token_id=0, max_new_tokens=3)
        >>> model, source = cached_decoder(forward, batch=1), jnp.full((1, 1), -1)
        >>> jaxbart.decoding.generate(*model, options, source=source).tokens.shape
        (1, 1, 3)
    """

    def make_cache(slots: int) -> DecoderCache:
        cache = _empty(forward, batch, slots, rows_per_step)
        if len(cache.own) + len(cache.states) == 1:
            raise JaxbartError("No layer stored anything; pass cache=cache on to your layers.")
        return cache

    return partial(_run, forward), make_cache


def new_cache(
    model: Transformer,
    slots: int,
    encoded: Float[Array, "batch source model"] | None,
    source_mask: Bool[Array, "batch source"],
    context: Context,
    rows_per_step: int | None = None,
) -> DecoderCache:
    """An empty cache. Without an encoder, `source_mask` gives only the batch size."""
    memories = None
    if encoded is not None:
        memories = model.memories(encoded, replace(context, token_mask=source_mask))
    forward = partial(_hidden_states, model, context, memories, source_mask)
    cache = _empty(forward, source_mask.shape[0], slots, rows_per_step)
    return cache._replace(memories=memories, source_mask=source_mask)


def decode(
    model: Transformer, context: Context, cache: DecoderCache, rows: Rows
) -> tuple[Float[Array, "batch rows vocab"], DecoderCache]:
    """One step of greedy decoding, beams, a prompt or drafts, as `jaxbart.decoding` drives it."""
    forward = partial(_hidden_states, model, context, cache.memories, cache.source_mask)
    hidden, cache = _run(forward, cache, rows)
    logits = model.logits(hidden, replace(context, token_mask=rows.live))
    return gather_vocabulary(logits), cache


def _hidden_states(
    model: Transformer,
    context: Context,
    memories: Any,
    source_mask: Array,
    ids: Array,
    cache: Cache,
) -> Array:
    source = () if memories is None else (memories,)
    context = replace(
        context,
        mask=Mask(allowed=cache.visible),
        memory_mask=replace(context.memory_mask, key_segments=source_mask) if source else Mask(),
        positions=cache.positions,
        key_positions=cache.key_positions,
        token_mask=cache.live,
        cache=replace(cache, dtype=cache_dtype(context)),
    )
    return model.run_stack("decoder", ids, *source, context=context)


def _run(forward: Forward, stored: DecoderCache, rows: Rows) -> tuple[Array, DecoderCache]:
    positions = jnp.asarray(rows.positions, jnp.int32)
    cache = Cache(
        positions=positions,
        key_positions=positions,
        offset=rows.offset,
        visible=rows.mask,
        live=rows.live,
        entries=dict(stored.own),
        states=dict(stored.states),
    )
    cache.key_positions = cache.write(_POSITIONS, positions[..., None])[..., 0]
    return forward(rows.tokens, cache), stored._replace(own=cache.entries, states=cache.states)


def _empty(forward: Forward, batch: int, slots: int, rows_per_step: int | None) -> DecoderCache:
    """Only a forward pass can tell what the layers store, since any may have been replaced."""

    def first_pass() -> DecoderCache:
        ids, real = jnp.zeros((batch, 1), jnp.int32), jnp.ones((batch, 1), bool)
        rows = Rows(ids, ids, real[..., None], None, real)  # type: ignore[arg-type]
        return _run(forward, DecoderCache({}, {}), rows)[1]

    own, states, *_ = jax.eval_shape(first_pass)
    kept = rows_per_step or slots
    return DecoderCache(
        jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], slots, x.shape[-1]), x.dtype), own),
        jax.tree.map(lambda x: jnp.zeros((batch, kept, *x.shape[2:]), x.dtype), states),
    )
