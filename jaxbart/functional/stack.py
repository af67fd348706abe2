"""A stack of layers over embedded tokens: the encoder, or the decoder."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.block import BlockSpec, block
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.linear import embed
from jaxbart.functional.params import Params
from jaxbart.functional.positions import (
    learned_positions,
    relative_position_bias,
    sinusoidal_positions,
)


def block_spec(config: Config, side: Side) -> BlockSpec:
    return BlockSpec(
        heads=config.stack(side).heads,
        activation=config.activation_function,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
        norm_placement=config.norm_placement,
        norm_type=config.norm_type,
        norm_epsilon=config.norm_epsilon,
        scale_attention=config.scale_attention,
    )


def run_stack(
    params: Params,
    config: Config,
    side: Side,
    ids: Int[Array, "*batch query"],
    *,
    positions: Int[Array, "*#batch query"],
    mask: Bool[Array, "*#batch #query key"] | None,
    types: Int[Array, "*batch query"] | None = None,
    memories: Sequence[KeyValues] = (),
    memory_mask: Bool[Array, "*#batch #query source"] | None = None,
    caches: Sequence[KeyValues] = (),
    offset: Int[Array, "#batch"] | None = None,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> tuple[Float[Array, "*batch query model"], list[KeyValues]]:
    """The final hidden states, and the keys and values that each layer's self-attention read."""
    stack, spec = params[side], block_spec(config, side)
    first_key, *keys = split_key(dropout_key, 1 + len(stack["layers"]))
    x = dropout(_embed_inputs(params, config, side, ids, positions, types), spec.dropout, first_key)

    bias = None
    if config.position_embedding_type == "relative":
        # The slots that a row sees in a cache are its ancestors, in order.
        key_positions = (
            mask.cumsum(-1) - 1 if caches and mask is not None else positions[..., None, :]
        )
        bias = relative_position_bias(
            stack["relative_bias"],
            key_positions - positions[..., None],
            bidirectional=side == "encoder",
            max_distance=config.relative_max_distance,
        )

    # Layers are unrolled, because a scan over stacked weights copies each of them at every step.
    all_seen = []
    for index, layer in enumerate(stack["layers"]):
        x, seen = backend.layer(block)(
            layer,
            x,
            spec,
            mask=mask,
            bias=bias,
            memory=memories[index] if memories else None,
            memory_mask=memory_mask if memories else None,
            cache=caches[index] if caches else None,
            offset=offset,
            dropout_key=keys[index],
            backend=backend,
        )
        all_seen.append(seen)
    if config.norm_placement == "pre":
        x = spec.normalize(stack["final_norm"], x)
    return x, all_seen


def _embed_inputs(
    params: Params, config: Config, side: Side, ids: Array, positions: Array, types: Array | None
) -> Float[Array, "*batch query model"]:
    stack, kind = params[side], config.position_embedding_type
    x = embed(params["embedding"]["weight"], ids)
    if config.scale_embedding:
        x *= math.sqrt(config.d_model)
    if config.type_vocab_size:
        x += embed(stack["types"], jnp.zeros_like(ids) if types is None else types)
    if kind == "learned":
        x += learned_positions(stack["positions"], positions)
    elif kind != "relative":
        x += sinusoidal_positions(positions, config.d_model, halves=kind == "sinusoidal_halves")
    if config.embedding_norm:
        x = block_spec(config, side).normalize(stack["embedding_norm"], x)
    return x
