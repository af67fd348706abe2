"""The encoder-decoder (Lewis et al. 2019) as functions of its parameters."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config
from jaxbart.functional.block import BlockParams, BlockSpec, block
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.checks import check_ids
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.linear import LinearParams, embed
from jaxbart.functional.masks import causal_mask
from jaxbart.functional.multi_head import project_memory
from jaxbart.functional.norm import NormParams, layer_norm
from jaxbart.functional.ops import PLAIN, Ops
from jaxbart.functional.positions import learned_positions, sinusoidal_positions


class StackParams(TypedDict):
    positions: NotRequired[Float[Array, "position model"]]
    embedding_norm: NormParams
    layers: list[BlockParams]


class Params(TypedDict):
    embedding: LinearParams  # Its weight embeds both sides' tokens and, with its bias, scores them.
    encoder: StackParams
    decoder: StackParams


# Layers are unrolled, because a scan over stacked weights copies each of them at every step.
# The inner jit has all layers share one trace.
_block = jax.jit(block, static_argnames="spec")


def block_spec(config: Config, heads: int) -> BlockSpec:
    return BlockSpec(
        heads=heads,
        activation=config.activation_function,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
    )


def _embed_inputs(
    params: Params,
    stack: StackParams,
    config: Config,
    ids: Int[Array, "*batch length"],
    positions: Int[Array, "*#batch length"],
    dropout_key: Array | None,
) -> Float[Array, "*batch length model"]:
    x = embed(params["embedding"]["weight"], ids)
    if config.scale_embedding:
        x *= math.sqrt(config.d_model)
    if config.position_embedding_type == "learned":
        x += learned_positions(stack["positions"], positions)
    else:
        x += sinusoidal_positions(positions, config.d_model)
    return dropout(layer_norm(stack["embedding_norm"], x), config.dropout, dropout_key)


def _for_every_query(mask: Array | None) -> Bool[Array, "*batch 1 key"] | None:
    return None if mask is None else jnp.asarray(mask, bool)[..., None, :]


@jax.named_scope("encoder")
def encode(
    params: Params,
    config: Config,
    ids: Int[Array, "*batch source"],
    mask: Bool[Array, "*batch source"] | None = None,
    *,
    dropout_key: Array | None = None,
    ops: Ops = PLAIN,
) -> Float[Array, "*batch source model"]:
    """The bidirectional encoder. `mask` is false at padding."""
    stack, spec = params["encoder"], block_spec(config, config.encoder_attention_heads)
    first_key, *keys = split_key(dropout_key, 1 + len(stack["layers"]))
    x = _embed_inputs(params, stack, config, ids, jnp.arange(ids.shape[-1]), first_key)
    mask = _for_every_query(mask)
    for layer, key in zip(stack["layers"], keys, strict=True):
        x, _ = _block(layer, x, spec, mask=mask, dropout_key=key, ops=ops)
    return x


@jax.named_scope("memory")
def project_memories(
    params: Params, config: Config, encoded: Float[Array, "*batch source model"]
) -> list[KeyValues]:
    """What each decoder layer reads of an encoded source."""
    heads = config.decoder_attention_heads
    return [
        project_memory(layer["cross_attention"], encoded, heads=heads)
        for layer in params["decoder"]["layers"]
    ]


@jax.named_scope("decoder")
def decode(
    params: Params,
    config: Config,
    ids: Int[Array, "*batch query"],
    memories: Sequence[KeyValues],
    source_mask: Bool[Array, "*batch source"] | None,
    *,
    positions: Int[Array, "*#batch query"],
    mask: Bool[Array, "*#batch query key"],
    caches: Sequence[KeyValues] | None = None,
    offset: Int[Array, "#batch"] | None = None,
    dropout_key: Array | None = None,
    ops: Ops = PLAIN,
) -> tuple[Float[Array, "*batch query model"], list[KeyValues]]:
    """The decoder, on a whole target or on rows appended to `caches` at `offset`."""
    stack, spec = params["decoder"], block_spec(config, config.decoder_attention_heads)
    first_key, *keys = split_key(dropout_key, 1 + len(stack["layers"]))
    x = _embed_inputs(params, stack, config, ids, positions, first_key)
    memory_mask, updated = _for_every_query(source_mask), []
    for index, layer in enumerate(stack["layers"]):
        x, cache = _block(
            layer,
            x,
            spec,
            mask=mask,
            memory=memories[index],
            memory_mask=memory_mask,
            cache=None if caches is None else caches[index],
            offset=offset,
            dropout_key=keys[index],
            ops=ops,
        )
        updated.append(cache)
    return x, updated


def forward(
    params: Params,
    config: Config,
    source_ids: Int[Array, "*batch source"],
    target_ids: Int[Array, "*batch target"],
    *,
    source_mask: Bool[Array, "*batch source"] | None = None,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch target vocab"]:
    """Logits for the token after each of `target_ids`, which begin with the start token."""
    check_ids(source_ids, config, "source_ids")
    check_ids(target_ids, config, "target_ids")
    encoder_key, decoder_key = split_key(dropout_key, 2)
    encoded = encode(params, config, source_ids, source_mask, dropout_key=encoder_key)
    length = target_ids.shape[-1]
    hidden, _ = decode(
        params,
        config,
        target_ids,
        project_memories(params, config, encoded),
        source_mask,
        positions=jnp.arange(length),
        mask=causal_mask(length),
        dropout_key=decoder_key,
    )
    return PLAIN.linear(params["embedding"], hidden)
