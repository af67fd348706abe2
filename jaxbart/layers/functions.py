"""The layers as pure functions of dictionaries of parameters. `jaxbart.functional` exports them.

Those that run a whole model also take a module of `jaxbart.nn` as their `params`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Activation, Config
from jaxbart.decoding.loop import Rows
from jaxbart.errors import JaxbartError
from jaxbart.functional.cache import KeyValues, Offset
from jaxbart.functional.masks import MaskLike
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.params import Params
from jaxbart.functional.positions import Bias
from jaxbart.functional.rotary import Rotary
from jaxbart.functional.spec import BlockSpec, attention_spec
from jaxbart.layers.attention import CrossAttention, SelfAttention
from jaxbart.layers.block import Block, FeedForward
from jaxbart.layers.cache import Cache
from jaxbart.layers.decoder import DecoderCache, decode, new_cache, require_decoding
from jaxbart.layers.tokens import Source, check_vectors, given_tokens
from jaxbart.layers.transformer import Transformer, as_model


def self_attention(
    params: Params,
    x: Float[Array, "*batch query model"],
    *,
    heads: int,
    mask: MaskLike = None,
    causal: bool = False,
    bias: Bias | None = None,
    rotary: Rotary | None = None,
    window: int = 0,
    scaled: bool = True,
    soft_cap: float = 0.0,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    cache: Cache | KeyValues | None = None,
    offset: Offset | None = None,
    positions: Int[Array, "*#batch query"] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*batch query model"] | tuple[Float[Array, "*batch query model"], KeyValues]:
    """Multi-head attention of a sequence to itself: Concat(head_1, ..., head_h) Wᴼ.

    See Vaswani et al. 2017, section 3.2.2.

    Args:
        params: from `init_self_attention`, or an `nn.SelfAttention`'s. Their shapes give the number
            of key-value heads and the width of a head.
        x: the hidden states.
        heads: the number of query heads.
        mask: `[..., query, key]`, true to attend. For padding, pass `mask[..., None, :]`.
        causal: let each token attend only to itself and to earlier tokens.
        bias: `[..., heads, query, key]`, added to the scores.
        rotary: the frequencies of rotary positions, if the layer is to have them.
        window: a token attends only to tokens fewer than this many positions away; 0 is no limit.
        scaled: divide the scores by the square root of a head's width. T5 does not.
        soft_cap: a soft cap on the scores; 0 means none.
        dropout_rate: for the attention weights.
        dropout_key: a random key. Without one, there is no dropout.
        cache: the cache that your layer was given; or one from `empty_cache`, as for `block`, and
            then the new cache is returned too.
        offset: as for `block`.
        positions: as for `block`.
        dtype: the type to compute in and return.

    Examples:
        >>> params = init_self_attention(jax.random.key(0), 8)
        >>> self_attention(params, jnp.ones((1, 3, 8)), heads=2, causal=True).shape
        (1, 3, 8)
    """
    fused, all_queries = _shape(params["query_key_value"])[0], _shape(params["output"])[1]
    groups, remainder = divmod(heads * (fused - all_queries), 2 * all_queries)
    if remainder or all_queries % heads:
        raise JaxbartError(f"These parameters cannot be divided into {heads} heads; correct heads.")
    spec = attention_spec(
        heads, groups, scaled, dropout_rate, rotary=rotary, attention_soft_cap=soft_cap
    )
    layer = SelfAttention(params, spec)
    layer.window, layer.dtype = window, dtype
    where: Any = {"cache": cache, "offset": offset, "positions": positions}
    return layer(x, mask=mask, causal=causal, bias=bias, dropout_key=dropout_key, **where)


def _shape(linear: Params) -> tuple[int, ...]:
    return jax.tree.leaves(linear["weight"])[0].shape


def project_memory(
    params: Params, source: Float[Array, "*batch key model"], *, heads: int
) -> KeyValues:
    """A source's keys and values for `cross_attention`.

    Compute them once, and share them between all decoding steps and beams.

    Args:
        params: from `init_cross_attention`.
        source: the encoder's output.
        heads: the number of key-value heads.

    Examples:
        >>> params = init_cross_attention(jax.random.key(0), 8)
        >>> project_memory(params, jnp.ones((1, 3, 8)), heads=2).key.shape
        (1, 2, 3, 4)
    """
    return CrossAttention(params, attention_spec(heads)).memory(source)


def cross_attention(
    params: Params,
    x: Float[Array, "*batch query model"],
    memory: KeyValues,
    *,
    mask: MaskLike = None,
    bias: Bias | None = None,
    scaled: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*batch query model"]:
    """Multi-head attention of one sequence to another (Vaswani et al. 2017, section 3.2.3).

    Args:
        params: from `init_cross_attention`.
        x: the hidden states of the sequence that attends.
        memory: the other sequence's keys and values, from `project_memory`.
        mask: `[..., query, key]`, true to attend. For padding, pass `mask[..., None, :]`.
        bias: `[..., heads, query, key]`, added to the scores.
        scaled: divide the scores by the square root of a head's width. T5 does not.
        dropout_rate: for the attention weights.
        dropout_key: a random key. Without one, there is no dropout.
        dtype: the type to compute in and return.

    Examples:
        >>> params = init_cross_attention(jax.random.key(0), 8)
        >>> memory = project_memory(params, jnp.ones((1, 3, 8)), heads=2)
        >>> cross_attention(params, jnp.ones((1, 3, 8)), memory).shape
        (1, 3, 8)
    """
    heads = _shape(params["query"])[0] // memory.key.shape[-1]
    layer = CrossAttention(params, attention_spec(heads, 0, scaled, dropout_rate))
    layer.dtype = dtype
    return layer(x, KeyValues(*memory), mask=mask, bias=bias, dropout_key=dropout_key)


def feed_forward(
    params: Params,
    x: Float[Array, "*rows model"],
    *,
    activation: Activation = "gelu",
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*rows model"]:
    """FFN(x) = activation(x W₁ + b₁) W₂ + b₂, with a gate if `params` has one (Shazeer 2020).

    Args:
        params: from `init_feed_forward`.
        x: the hidden states.
        activation: "gelu", "gelu_new" (the tanh approximation), "relu", "silu" or "swish".
        dropout_rate: for the hidden layer.
        dropout_key: a random key. Without one, there is no dropout.
        dtype: the type to compute in and return.

    Examples:
        >>> params = init_feed_forward(jax.random.key(0), 8, 16)
        >>> feed_forward(params, jnp.ones((1, 3, 8))).shape
        (1, 3, 8)
    """
    spec = BlockSpec(heads=1, activation=activation, activation_dropout=dropout_rate)
    layer = FeedForward(params, spec)
    layer.dtype = dtype
    return layer(x, dropout_key=dropout_key)


def block(
    params: Params,
    x: Float[Array, "*batch query model"],
    spec: BlockSpec,
    *,
    mask: MaskLike = None,
    causal: bool = False,
    bias: Bias | None = None,
    memory: KeyValues | None = None,
    memory_mask: MaskLike = None,
    cache: Cache | KeyValues | None = None,
    offset: Offset | None = None,
    positions: Int[Array, "*#batch query"] | None = None,
    key_positions: Int[Array, "#batch slots"] | None = None,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Float[Array, "*batch query model"], KeyValues]:
    """One Transformer layer: self-attention, optional cross-attention, and a feed-forward network.

    Args:
        params: from `init_block`.
        x: the hidden states.
        spec: the block's settings.
        mask: for self-attention, true to attend. With a cache, its last axis covers the cache, and
            by default a token attends to itself and to all that is before it there.
        causal: let each token attend only to itself and to earlier tokens.
        bias: added to the scores of self-attention.
        memory: the source's keys and values, from `project_memory`. It turns cross-attention on.
        memory_mask: for cross-attention, true to attend.
        cache: from `empty_cache` or the previous step. The keys and values of `x` are added to it.
            The cache that `cached_decoder` gives is taken too, with no offset.
        offset: the first cache position to write. A write past the end of the cache gives NaN,
            since compiled code cannot raise.
        positions: of the tokens, for rotary positions and sliding windows. The default is each
            token's index in `x` or, with a cache, in the cache.
        key_positions: of the tokens in the cache. By default they are counted back from
            `positions` along each token's mask, which is right for beams and for padding.
        dropout_key: a random key. Without one, there is no dropout.
        dtype: the type to compute in and return. `dtype=x.dtype` suits a `lax.scan` over layers.

    Returns:
        The output.
        The keys and values that self-attention read. If a cache was given, they are the new cache.

    Examples:
        >>> spec = BlockSpec(heads=2)
        >>> params = init_block(jax.random.key(0), 8, 16, spec)
        >>> y, cache = block(params, jnp.ones((1, 3, 8)), spec, mask=causal_mask(3))
        >>> y.shape, cache.key.shape
        ((1, 3, 8), (1, 2, 3, 4))
    """
    layer = Block(params, spec)
    layer.dtype = dtype
    masks: Any = {"mask": mask, "causal": causal, "memory_mask": memory_mask, "bias": bias}
    run: Any = partial(layer, x, memory, positions=positions, dropout_key=dropout_key, **masks)
    if offset is not None or isinstance(cache, tuple):
        return run(cache=cache, offset=offset, key_positions=key_positions)
    places = jnp.arange(x.shape[-2]) if positions is None else positions
    own = cache.for_child() if cache else Cache(positions=places, key_positions=places)
    return run(cache=own), own.stored(own.entries, "0")


@on_any_mesh
def encode(
    params: Params | Transformer,
    config: Config,
    ids: Source,
    mask: Bool[Array, "*batch source"] | None = None,
    *,
    type_ids: Int[Array, "*batch source"] | None = None,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch length model"]:
    """Run the encoder, and return its final hidden states.

    Args:
        params: from `init` or `model.params`, or a model of `jaxbart.nn`.
        config: the architecture.
        ids: the token ids, or the frames of a model with `source_features`.
        mask: false at padding.
        type_ids: BERT's token types: 1 in the second text of a pair.
        dropout_key: a random key. Without one, there is no dropout.

    Examples:
        >>> params = init(tiny, jax.random.key(0))
        >>> encode(params, tiny, jnp.array([[5, 6, 7]])).shape
        (1, 3, 8)
    """
    model = as_model(params, config).as_layers()
    context = model.new_context(types=type_ids, dropout_key=dropout_key)
    frames = None
    if config.source_features:
        source = given_tokens(config, "ids", ids, mask)
        ids, mask, frames = source.ids, source.present, source.frames
    encoded = model.encode_padded(ids, mask, context, frames)
    return jnp.float32(encoded) if context.dtype else encoded


def forward(
    params: Params | Transformer,
    config: Config,
    source_ids: Source | None,
    target_ids: Int[Array, "*batch target"] | None = None,
    *,
    source_mask: Bool[Array, "*batch source"] | None = None,
    inputs_embeds: Float[Array, "*batch source model"] | None = None,
    encoder_outputs: Float[Array, "*batch source model"] | None = None,
    dropout_key: Array | None = None,
) -> Float[Array, "..."]:
    """What a model's call returns: with a language head, the logits for each next token.

    An encoder or a decoder alone has only one input, which may be given in either place.

    Args:
        params: from `init` or `model.params`, or a model of `jaxbart.nn`.
        config: the architecture.
        source_ids: the encoder's input. Pass None with `inputs_embeds` or `encoder_outputs`.
        target_ids: the decoder's input, which begins with the start token.
        source_mask: false at the source's padding.
        inputs_embeds: the source's embeddings, to which the encoder adds positions.
        encoder_outputs: hidden states for the decoder to attend to, from an encoder of your own.
        dropout_key: a random key. Without one, there is no dropout.

    Examples:
        >>> params, ids = init(tiny, jax.random.key(0)), jnp.array([[5, 6, 7]])
        >>> forward(params, tiny, ids, ids).shape
        (1, 3, 16)
    """
    model = as_model(params, config).as_layers()
    if len(config.sides) == 2:
        vectors = {"inputs_embeds": inputs_embeds, "encoder_outputs": encoder_outputs}
        source = given_tokens(config, "source_ids", source_ids, source_mask, **vectors)
        target = given_tokens(config, "target_ids", target_ids)
        return model.predict(source, target, dropout_key, None, encoder_outputs is not None)
    if encoder_outputs is not None or not (source_ids is None or target_ids is None):
        raise JaxbartError("This model has one stack, and so one input; leave out the other.")
    ids = target_ids if source_ids is None else source_ids
    tokens = given_tokens(config, "source_ids", ids, source_mask, inputs_embeds=inputs_embeds)
    if config.has_encoder:
        return model.predict(tokens, None, dropout_key)
    return model.predict(None, tokens, dropout_key)


@on_any_mesh
def init_decoder_cache(
    params: Params | Transformer,
    config: Config,
    batch: int,
    slots: int,
    *,
    encoder_outputs: Float[Array, "batch source model"] | None = None,
    source_mask: Bool[Array, "batch source"] | None = None,
) -> DecoderCache:
    """An empty cache for `decoder_step`, with the source's keys and values already projected.

    Args:
        params: from `init` or `model.params`, or a model of `jaxbart.nn`.
        config: the architecture.
        batch: the number of sequences.
        slots: the number of tokens that the cache can hold for each sequence.
        encoder_outputs: from `encode`. Give them if, and only if, the model has an encoder.
        source_mask: false at the source's padding.

    Examples:
        >>> params, encoded = init(tiny, jax.random.key(0)), jnp.ones((1, 3, 8))
        >>> init_decoder_cache(params, tiny, 1, 10, encoder_outputs=encoded).slots
        10
    """
    model = as_model(params, config).ignoring_sown().as_layers()
    require_decoding(model)
    if config.has_encoder != (encoder_outputs is not None):
        raise JaxbartError("Give encoder_outputs if the model has an encoder, and only then.")
    mask = jnp.zeros((batch, 0), bool)
    if encoder_outputs is not None:
        check_vectors(encoder_outputs, config, "encoder_outputs", has_positions=False)
        rows = (batch, encoder_outputs.shape[-2])
        mask = jnp.ones(rows, bool) if source_mask is None else jnp.asarray(source_mask, bool)
        if not rows == mask.shape == encoder_outputs.shape[:-1]:
            raise JaxbartError(
                f"encoder_outputs {encoder_outputs.shape} and source_mask {mask.shape} must both "
                f"begin with {rows}."
            )
    return new_cache(model, slots, encoder_outputs, mask, model.new_context())


@on_any_mesh
def decoder_step(
    params: Params | Transformer,
    config: Config,
    cache: DecoderCache,
    ids: Int[Array, "batch rows"],
    offset: Offset,
    *,
    positions: Int[Array, "batch rows"] | None = None,
    mask: Bool[Array, "batch rows slots"] | None = None,
) -> tuple[Float[Array, "batch rows vocab"], DecoderCache]:
    """One decoding step: the logits for the token after each of `ids`, and the updated cache.

    Args:
        params: from `init` or `model.params`, or a model of `jaxbart.nn`.
        config: the architecture.
        cache: from `init_decoder_cache`, or from the previous step.
        ids: the new tokens of each sequence: one, or several such as a whole prompt.
        offset: the first cache position to write, which is usually the number of tokens so far. A
            write past the end of the cache gives NaN, since compiled code cannot raise.
        positions: of the new tokens; by default their indices in the cache.
        mask: the cache positions that each new token sees; by default its own and all before it.

    Examples:
        >>> params, encoded = init(tiny, jax.random.key(0)), jnp.ones((1, 3, 8))
        >>> cache = init_decoder_cache(params, tiny, 1, 10, encoder_outputs=encoded)
        >>> logits, cache = decoder_step(params, tiny, cache, jnp.array([[0, 5, 6]]), offset=0)
        >>> logits.shape
        (1, 3, 16)
    """
    model = as_model(params, config).as_layers()
    places = jnp.broadcast_to(jnp.reshape(offset, (-1, 1)) + jnp.arange(ids.shape[1]), ids.shape)
    visible = jnp.arange(cache.slots) <= places[..., None] if mask is None else mask
    rows = Rows(
        tokens=ids,
        positions=places if positions is None else jnp.broadcast_to(positions, ids.shape),
        mask=jnp.broadcast_to(visible, (*ids.shape, cache.slots)),
        offset=jnp.asarray(offset),
        live=jnp.ones(ids.shape, bool),
    )
    logits, cache = decode(model, model.new_context(), cache, rows)
    return jnp.where(places[:, -1:, None] < cache.slots, logits, jnp.nan), cache
