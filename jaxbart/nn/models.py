"""The three shapes of Transformer as Flax modules."""

from typing import Any, ClassVar, Self, Unpack

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional import heads
from jaxbart.functional.checks import check_ids
from jaxbart.functional.dropout import split_key
from jaxbart.functional.network import Network
from jaxbart.functional.params import Params, parameter_spec
from jaxbart.functional.transformer import Tokens, encode, final_states, given_tokens
from jaxbart.nn.base import LinearSettings, Module, assign
from jaxbart.nn.layers import Embedding, Linear
from jaxbart.nn.network import ModuleNetwork
from jaxbart.nn.stack import Stack, TaskHead


class Transformer(Module):
    """Calling a model changes no state, so it works inside `jax.jit`, `jax.grad` and `jax.vmap`.

    It returns what `config.head` names: logits over the vocabulary for each token, over the labels
    for each row, or for each token being a span's start and end; with no head, hidden states.
    In place of ids, which are then None, it takes their embeddings as `inputs_embeds`.
    Masks are false at padding. Dropout runs only when there is a `dropout_key`.
    """

    sides: ClassVar[tuple[Side, ...]]

    def __init__(
        self, config: Config, *, rngs: nnx.Rngs, **settings: Unpack[LinearSettings]
    ) -> None:
        if config.sides != self.sides:
            raise JaxbartError(f"This config needs jaxbart.nn.{shape_for(config).__name__}.")
        self._config, spec = config, parameter_spec(config)
        width, vocab = config.d_model, config.vocab_size
        shared: dict[str, Any] = {"std": config.init_std, "rngs": rngs, **settings}
        self.embedding: Any = Embedding(
            vocab, width, use_bias="bias" in spec["embedding"], **shared
        )
        if config.has_encoder:
            self.encoder: Any = Stack(config, "encoder", rngs=rngs, **settings)
        if config.has_decoder:
            self.decoder: Any = Stack(config, "decoder", rngs=rngs, **settings)
        if "head" in spec:
            self.head: Any = TaskHead(config, rngs=rngs, **settings)
        if "output" in spec:
            self.output: Any = Linear(width, vocab, use_bias="bias" in spec["output"], **shared)

    @property
    def config(self) -> Config:
        """What the model was built from. To change it, change or replace the children."""
        return self._config

    @classmethod
    def from_params(cls, config: Config, params: Params) -> Self:
        """A module around existing arrays; nothing is initialised or copied."""
        module = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))
        assign(module, params)
        return module

    def as_network(self) -> Network:
        return ModuleNetwork(self)

    def _predict(
        self,
        source: Tokens | None,
        target: Tokens | None,
        key: Array | None,
        is_encoded: bool = False,
    ) -> Array:
        config, (body_key, head_key) = self.config, split_key(key, 2)
        hidden = final_states(
            self, config, source, target, is_encoded=is_encoded, dropout_key=body_key
        )
        if config.head == "none":
            return hidden
        if config.head == "classifier":
            ends = (source or target).examples.cumsum(-1).argmax(-1) + 1  # type: ignore[union-attr]
            place = heads.summary_position(config, ends)[..., None, None]
            hidden = jnp.take_along_axis(hidden, place, -2)[..., 0, :]
        return heads.head_logits(self, config, hidden, head_key)


class _WithEncoder(Transformer):
    def encode(
        self,
        source_ids: Int[Array, "*batch source"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch source model"]:
        check_ids(source_ids, self.config, "source_ids")
        return encode(self, self.config, source_ids, source_mask, dropout_key=dropout_key)


class EncoderDecoder(_WithEncoder):
    """A bidirectional encoder and a causal decoder: BART, T5 and the original Transformer."""

    sides = ("encoder", "decoder")

    def __call__(
        self,
        source_ids: Int[Array, "*batch source"] | None,
        target_ids: Int[Array, "*batch target"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        inputs_embeds: Float[Array, "*batch source model"] | None = None,
        encoder_outputs: Float[Array, "*batch source model"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """`target_ids` begin with the start token, and each predicts the token after it."""
        vectors = {"inputs_embeds": inputs_embeds, "encoder_outputs": encoder_outputs}
        source = given_tokens(self.config, "source_ids", source_ids, source_mask, **vectors)
        target = given_tokens(self.config, "target_ids", target_ids)
        return self._predict(source, target, dropout_key, encoder_outputs is not None)


class EncoderOnly(_WithEncoder):
    """BERT and its relatives."""

    sides = ("encoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"] | None = None,
        *,
        inputs_embeds: Float[Array, "*batch length model"] | None = None,
        mask: Bool[Array, "*batch length"] | None = None,
        type_ids: Int[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        tokens = given_tokens(self.config, "ids", ids, mask, type_ids, inputs_embeds=inputs_embeds)
        return self._predict(tokens, None, dropout_key)


class DecoderOnly(Transformer):
    """GPT-2. Padding may be on either side."""

    sides = ("decoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"] | None = None,
        *,
        inputs_embeds: Float[Array, "*batch length model"] | None = None,
        mask: Bool[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        tokens = given_tokens(self.config, "ids", ids, mask, inputs_embeds=inputs_embeds)
        return self._predict(None, tokens, dropout_key)


Bart = EncoderDecoder


def shape_for(config: Config) -> type[Transformer]:
    return next(x for x in (EncoderDecoder, EncoderOnly, DecoderOnly) if x.sides == config.sides)
