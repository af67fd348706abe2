"""The three shapes of Transformer as Flax modules."""

from functools import partial
from typing import ClassVar, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional import heads
from jaxbart.functional.checks import check_ids
from jaxbart.functional.dropout import split_key
from jaxbart.functional.params import Params
from jaxbart.functional.stack import block_spec
from jaxbart.functional.transformer import Tokens, encode, final_states
from jaxbart.nn.base import Module, assign
from jaxbart.nn.layers import Block, Linear, norm_for, normal_param


class Stack(Module):
    """The parameters of the encoder or of the decoder, less the embedding that they share."""

    def __init__(self, config: Config, side: Side, *, rngs: nnx.Rngs) -> None:
        width, std, shape = config.d_model, config.init_std, config.stack(side)
        spec = block_spec(config, side)
        if config.position_embedding_type == "learned":
            self.positions = normal_param((config.max_position_embeddings, width), std, rngs)
        if config.position_embedding_type == "relative":
            self.relative_bias = normal_param((config.relative_buckets, shape.heads), std, rngs)
        if config.type_vocab_size:
            self.types = normal_param((config.type_vocab_size, width), std, rngs)
        if config.embedding_norm:
            self.embedding_norm = norm_for(spec, width)
        self.layers = nnx.List(
            Block(
                width,
                shape.hidden,
                spec,
                reads_source=side == "decoder" and config.has_encoder,
                head_width=shape.head_width,
                gated=config.gated_feed_forward,
                use_bias=config.layer_bias,
                std=std,
                rngs=rngs,
            )
            for _ in range(shape.layers)
        )
        if config.norm_placement == "pre":
            self.final_norm = norm_for(spec, width)


class TaskHead(Module):
    """The layers between the final hidden states and a task's logits."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        from_hidden = partial(Linear, config.d_model, std=config.init_std, rngs=rngs)
        if config.head != "span":
            self.dense = from_hidden(config.d_model)
        if config.head == "masked-language":
            self.norm = norm_for(block_spec(config, "encoder"), config.d_model)
        else:
            self.output = from_hidden(2 if config.head == "span" else len(config.labels))


class Transformer(Module):
    """Calling a model changes no state, so it works inside `jax.jit`, `jax.grad` and `jax.vmap`.

    It returns what `config.head` names: logits over the vocabulary for each token, over the labels
    for each row, or for each token being a span's start and end; with no head, hidden states.
    Masks are false at padding. Dropout runs only when there is a `dropout_key`.
    """

    sides: ClassVar[tuple[Side, ...]]

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        if config.sides != self.sides:
            raise JaxbartError(f"This config needs jaxbart.nn.{shape_for(config).__name__}.")
        self.config = config
        tied, biased = config.tie_word_embeddings, config.scores_tokens and config.output_bias
        table = partial(Linear, config.d_model, config.vocab_size, std=config.init_std, rngs=rngs)
        self.embedding = table(use_bias=biased and tied)
        if config.has_encoder:
            self.encoder = Stack(config, "encoder", rngs=rngs)
        if config.has_decoder:
            self.decoder = Stack(config, "decoder", rngs=rngs)
        if config.head not in ("language", "none"):
            self.head = TaskHead(config, rngs=rngs)
        if config.scores_tokens and not tied:
            self.output = table(use_bias=biased)

    @classmethod
    def from_params(cls, config: Config, params: Params) -> Self:
        """A module around existing arrays; nothing is initialised or copied."""
        module = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))
        assign(module, params)
        return module

    def _tokens(
        self, name: str, ids: Array, mask: Array | None, types: Array | None = None
    ) -> Tokens:
        check_ids(ids, self.config, name)
        return Tokens.padded(self.config, ids, mask, types)

    def _predict(self, source: Tokens | None, target: Tokens | None, key: Array | None) -> Array:
        params, config = self.params, self.config
        body_key, head_key = split_key(key, 2)
        hidden = final_states(params, config, source, target, dropout_key=body_key)
        if config.head == "classifier":
            ends = (source or target).examples.cumsum(-1).argmax(-1) + 1  # type: ignore[union-attr]
            place = heads.summary_position(config, ends)[..., None, None]
            summary = jnp.take_along_axis(hidden, place, -2)[..., 0, :]
            return heads.label_logits(params, config, summary, head_key)
        if config.head == "span":
            return heads.span_logits(params, hidden)
        return heads.token_logits(params, config, hidden) if config.scores_tokens else hidden


class _WithEncoder(Transformer):
    def encode(
        self,
        source_ids: Int[Array, "*batch source"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch source model"]:
        check_ids(source_ids, self.config, "source_ids")
        return encode(self.params, self.config, source_ids, source_mask, dropout_key=dropout_key)


class EncoderDecoder(_WithEncoder):
    """A bidirectional encoder and a causal decoder: BART, T5 and the original Transformer."""

    sides = ("encoder", "decoder")

    def __call__(
        self,
        source_ids: Int[Array, "*batch source"],
        target_ids: Int[Array, "*batch target"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """`target_ids` begin with the start token, and each predicts the token after it."""
        source = self._tokens("source_ids", source_ids, source_mask)
        return self._predict(source, self._tokens("target_ids", target_ids, None), dropout_key)


class EncoderOnly(_WithEncoder):
    """BERT and its relatives."""

    sides = ("encoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"],
        *,
        mask: Bool[Array, "*batch length"] | None = None,
        type_ids: Int[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        return self._predict(self._tokens("ids", ids, mask, type_ids), None, dropout_key)


class DecoderOnly(Transformer):
    """GPT-2. Padding may be on either side."""

    sides = ("decoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"],
        *,
        mask: Bool[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        return self._predict(None, self._tokens("ids", ids, mask), dropout_key)


Bart = EncoderDecoder


def shape_for(config: Config) -> type[Transformer]:
    return next(x for x in (EncoderDecoder, EncoderOnly, DecoderOnly) if x.sides == config.sides)
