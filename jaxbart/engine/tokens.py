"""Token ids in, token ids out, for use inside a caller's own `jit`, `vmap` or `grad`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart import decoding
from jaxbart.config import Config
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.decoding.sequences import for_each_input, padded_ids, with_prefixes
from jaxbart.errors import JaxbartError
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.params import Params
from jaxbart.layers.decoder import DecoderCache, decode, new_cache, require_decoding
from jaxbart.layers.tokens import Source, Tokens, given_tokens
from jaxbart.layers.transformer import Transformer, as_model


class _Inputs(NamedTuple):
    """All that the tokens' probabilities can be differentiated by."""

    model: Transformer
    encoded: Float[Array, "batch source model"] | None
    prompt_embeds: Float[Array, "batch prompt model"] | None


@on_any_mesh
def generate_tokens(
    params: Params | Transformer,
    source_ids: Source | None,
    key: Array | None = None,
    *,
    config: Config | None = None,
    options: decoding.Options | Sequence[decoding.Options],
    source_mask: Bool[Array, "batch source"] | None = None,
    inputs_embeds: Float[Array, "batch source model"] | None = None,
    encoder_outputs: Float[Array, "batch source model"] | None = None,
    required_phrases: Int[Array, "batch phrase token"] | None = None,
    draft_length: int = 0,
) -> decoding.Sequences:
    """Decode a batch as a pure function, with the kernels of whichever device it runs on.

    Under `jax.grad` the tokens are constants, and `log_probs` and `scores` have their true
    gradients. `config`, `options` and `draft_length` are static.

    Args:
        params: a dictionary of parameters, or a model of `jaxbart.nn`.
        source_ids: the encoder's ids or frames or, for a decoder-only model, the prompts. Pass None
            with `inputs_embeds` or `encoder_outputs`.
        key: needed only for sampling.
        config: needed only with a dictionary.
        options: how to decode; or a tuple, with options for each input that compile alike.
        source_mask: false at padding. Without it, the options' `pad_token_id` marks padding, unless
            that id is also an EOS, as GPT-2's is.
        inputs_embeds: the embeddings of `source_ids`, in their place.
        encoder_outputs: hidden states for the decoder to attend to, from an encoder of your own.
        required_phrases: each input's own, with -1 as padding. Unlike the option, they may be
            traced. An input whose phrases do not fit gets sequences of length 0.
        draft_length: how many tokens copied from the source to check in each step.

    Examples:
        >>> params = jaxbart.functional.init(tiny, jax.random.key(0))
        >>> options = decoding.Options(decoder_start_token_id=0, num_beams=2, max_new_tokens=4)
        >>> search = jax.jit(lambda *x: generate_tokens(*x, config=tiny, options=options))
        >>> search(params, jnp.array([[5, 6, 7]])).tokens.shape
        (1, 1, 4)
    """
    model = as_model(params, config).for_inference()
    config = model.config
    require_decoding(model)
    if encoder_outputs is not None and not config.has_encoder:
        raise JaxbartError("This model has no cross-attention; leave out encoder_outputs.")
    vectors = {"inputs_embeds": inputs_embeds, "encoder_outputs": encoder_outputs}
    given = given_tokens(config, "source_ids", source_ids, **vectors)
    if given.frames is not None:
        given = given_tokens(config, "source_ids", source_ids, source_mask)
        source_ids = source_mask = None
    mask = given.present if source_mask is None else jnp.asarray(source_mask, bool)
    if given.present.ndim != 2 or mask.shape != given.present.shape:
        raise JaxbartError(
            f"The source {given.ids.shape} and source_mask {mask.shape} must both begin with "
            "(batch, source)."
        )
    batch, length = mask.shape
    if not (config.has_encoder or isinstance(length, int)):
        raise JaxbartError(
            "The prompts' length sizes the cache; export them padded to a fixed one."
        )
    each = for_each_input(options, batch)
    for own in each:
        prompt_length = 0 if config.has_encoder else length + len(own.decoder_prefix)
        own.check_fits(config.vocab_size, config.max_position_embeddings, prompt_length)
    if source_mask is None and source_ids is not None:
        padding = [[NO_TOKEN if own.padding_id is None else own.padding_id] for own in each]
        mask &= jnp.asarray(source_ids) != jnp.array(padding)

    # A vector's id is one past the vocabulary, so that no logits processor acts on it.
    ids = jnp.asarray(config.vocab_size if source_ids is None else source_ids, jnp.int32)
    source = jnp.where(mask, ids, NO_TOKEN)
    context = model.new_context(skips_padding=True)
    if config.has_encoder:
        is_encoded = encoder_outputs is not None
        encoded = given.ids
        if not is_encoded:
            encoded = model.encode_padded(given.ids, mask, context, given.frames)
        inputs = _Inputs(model, encoded, None)
        prompts = padded_ids([own.prompt for own in each], batch)
    else:
        padding_last = jnp.argsort(~mask, stable=True)
        prompts, each = with_prefixes(jnp.take_along_axis(source, padding_last, 1), each)
        source = prompts
        if inputs_embeds is not None:
            inputs_embeds = jnp.take_along_axis(inputs_embeds, padding_last[..., None], 1)
        inputs = _Inputs(model, None, inputs_embeds)

    constants = lax.stop_gradient(inputs)

    def run(cache: DecoderCache, rows: decoding.Rows) -> tuple[Array, DecoderCache]:
        rows = rows._replace(tokens=_decoder_inputs(constants, rows.tokens, rows.positions))
        return decode(constants.model, context, cache, rows)

    def make_cache(slots: int) -> DecoderCache:
        rows = each[0].beams * (1 + draft_length)
        return new_cache(constants.model, slots, constants.encoded, mask, context, rows)

    found = decoding.generate(
        run,
        make_cache,
        each if len(each) > 1 else each[0],
        source=source if source_ids is not None else jnp.full_like(source, NO_TOKEN),
        prompts=None if config.has_encoder else prompts,
        required_phrases=required_phrases,
        key=key,
        draft_length=draft_length,
    )
    return found._replace(log_probs=_log_probs(inputs, (found, prompts, mask)))


def _decoder_inputs(inputs: _Inputs, ids: Array, positions: Array) -> Array:
    """The ids or, if the prompts were given as vectors, vectors for every row."""
    if inputs.prompt_embeds is None:
        return ids
    in_prompt = ids == inputs.model.config.vocab_size
    prompt = jnp.take_along_axis(inputs.prompt_embeds, positions[..., None], 1, mode="clip")
    generated = inputs.model.embed(jnp.where(in_prompt, 0, ids))
    return jnp.where(in_prompt[..., None], prompt, generated)


@jax.custom_jvp
def _log_probs(inputs: _Inputs, search: Any) -> Array:
    """The search's own. Only a derivative pays for one more forward pass over the tokens."""
    return search[0].log_probs


@_log_probs.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, search = primals
    _, tangent = jax.jvp(
        lambda inputs: _teacher_forced_log_probs(inputs, *search), (inputs,), tangents[:1]
    )
    return _log_probs(inputs, search), tangent


def _teacher_forced_log_probs(
    inputs: _Inputs, found: decoding.Sequences, prompts: Array, source_mask: Array
) -> Float[Array, "batch sequence token"]:
    model, config = inputs.model, inputs.model.config
    context, steps = model.new_context(), jnp.arange(found.tokens.shape[-1])
    places = (prompts != NO_TOKEN).sum(-1, keepdims=True) + steps
    source = None if inputs.encoded is None else Tokens.padded(config, inputs.encoded, source_mask)

    def for_one_sequence(tokens: Int[Array, "batch token"]) -> Array:
        ids = jnp.pad(jnp.maximum(prompts, 0), ((0, 0), (0, len(steps))))
        ids = jnp.put_along_axis(ids, places, tokens, 1, inplace=False)[:, :-1]
        positions = jnp.minimum(jnp.arange(ids.shape[1]), config.max_position_embeddings - 1)
        rows = _decoder_inputs(inputs, ids, positions[None])
        target = Tokens(rows, positions, jnp.ones_like(ids))
        hidden = model.final_states(source, target, context, is_encoded=True)
        hidden = jnp.take_along_axis(hidden, places[..., None] - 1, 1)
        log_probs = jax.nn.log_softmax(model.logits(hidden, context))
        return jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]

    log_probs = jax.vmap(for_one_sequence, 1, 1)(found.tokens)
    return jnp.where(steps < found.lengths[..., None], log_probs, 0)
