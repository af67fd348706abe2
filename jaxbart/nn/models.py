"""Encoder-decoder, encoder-only and decoder-only Transformers as Flax modules."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, Unpack

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.params import Params, parameter_shapes, parameter_spec
from jaxbart.layers import functions, transformer
from jaxbart.layers.context import Observer, Patch
from jaxbart.layers.tokens import Source, given_tokens
from jaxbart.nn.base import LinearSettings, Module, blank
from jaxbart.nn.description import describe


class Activations(NamedTuple):
    """The intermediate values of one forward pass, from `inspect`.

    Attributes:
        output: what the call returns.
        hidden_states: for "encoder" and "decoder", each layer's input and then the final output.
        attention: for "encoder", "causal" and "cross", each layer's weights.

    Examples:
        >>> module, ids = EncoderDecoder(tiny, rngs=nnx.Rngs(0)), jnp.array([[5, 6, 7]])
        >>> found = module.inspect(ids, ids, attention=True)
        >>> len(found.hidden_states["encoder"]), found.attention["cross"][0].shape
        (2, (1, 2, 3, 3))
    """

    output: Array
    hidden_states: dict[str, list[Float[Array, "*batch length model"]]]
    attention: dict[str, list[Float[Array, "*batch heads query key"]]]


class Transformer(Module, transformer.Transformer):
    """The base class of `EncoderDecoder`, `EncoderOnly` and `DecoderOnly`.

    Calling a model changes no state, so it works inside `jax.jit`, `jax.grad` and `jax.vmap`. The
    call returns what `config.head` names: logits over the vocabulary for each token, logits over
    the labels, or each token's logits for being a span's start and end. With no head it returns the
    final hidden states.

    Args:
        config: the architecture.
        rngs: Flax's random streams.
        **settings: as for `Linear`.

    Examples:
        >>> module = EncoderDecoder(tiny, rngs=nnx.Rngs(0))
        >>> isinstance(module, Transformer), sorted(module.params)
        (True, ['decoder', 'embedding', 'encoder'])
    """

    sides: ClassVar[tuple[Side, ...]]

    def __init__(
        self, config: Config, *, rngs: nnx.Rngs, **settings: Unpack[LinearSettings]
    ) -> None:
        self._check_shape(config)
        build = partial(transformer.Transformer, config=config)
        self._initialize(build, parameter_spec(config), rngs, config.init_std, **settings)

    @classmethod
    def from_params(cls, config: Config, params: Params) -> Self:
        """A module around existing arrays; nothing is initialised or copied.

        Args:
            config: the architecture.
            params: from `functional.init`, `model.params` or training.
        """
        cls._check_shape(config)
        module = blank(cls)
        module._become(transformer.Transformer(params, config))
        return module

    @property
    def has_stock_layers(self) -> bool:  # type: ignore[override]
        """Whether no layer was replaced, so that `config` and `params` describe it fully."""
        stock = module_class(self.config).from_params(self.config, parameter_shapes(self.config))
        return describe(self) == describe(stock)

    def as_layers(self) -> transformer.Transformer:
        """The model as the engine runs it: a tree of plain layers around the same arrays."""
        model = super().as_layers()
        model.has_stock_layers = False
        return model

    def ignoring_sown(self) -> Self:
        """A copy that discards whatever its layers `sow`, and so may be called anywhere."""
        # A copy that is made while Flax captures nothing goes on capturing nothing.
        capturing: Any = nnx.capture(_copy)
        return capturing(_copy(self))

    def for_inference(self) -> transformer.Transformer:
        """`ignoring_sown` and `as_layers`, with any of Flax's own layers in evaluation mode."""
        copy = self.ignoring_sown()
        copy.eval()
        return copy.as_layers()

    @on_any_mesh
    def inspect(
        self, *inputs: Any, attention: bool = False, patch: Patch | None = None, **keywords: Any
    ) -> Activations:
        """Call the model, and keep its activations. It works under `jit`, `vmap` and `grad`.

        Args:
            *inputs: the positional arguments of the model's call.
            attention: keep the attention weights too, which kernels otherwise never store.
            patch: `patch(stack, index, states)` returns what to use in place of
                `hidden_states[stack][index]`, where `stack` is "encoder" or "decoder".
            **keywords: the keyword arguments of the model's call.
        """
        observer = Observer(attention, patch)
        output = self(*inputs, **keywords, observer=observer)
        observer.require_everything(self.config)
        return Activations(output, observer.hidden_states, observer.attention)

    @classmethod
    def _check_shape(cls, config: Config) -> None:
        if config.sides != cls.sides:
            raise JaxbartError(f"This config needs jaxbart.nn.{module_class(config).__name__}.")


class _WithEncoder(Transformer):
    def encode(
        self,
        source_ids: Source,
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch length model"]:
        """The encoder's final hidden states.

        Args:
            source_ids: the token ids.
            source_mask: false at padding.
            dropout_key: a random key. Without one, there is no dropout.
        """
        given_tokens(self.config, "source_ids", source_ids)  # It checks them.
        return functions.encode(self, self.config, source_ids, source_mask, dropout_key=dropout_key)


class EncoderDecoder(_WithEncoder):
    """A bidirectional encoder and a causal decoder: BART, T5 and the original Transformer.

    It is also named `Bart`. The constructor's arguments are those of `Transformer`.

    Examples:
        >>> module, ids = EncoderDecoder(tiny, rngs=nnx.Rngs(0)), jnp.array([[5, 6, 7]])
        >>> module(ids, ids).shape
        (1, 3, 16)
    """

    sides = ("encoder", "decoder")

    def __call__(
        self,
        source_ids: Source | None,
        target_ids: Int[Array, "*batch target"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        inputs_embeds: Float[Array, "*batch source model"] | None = None,
        encoder_outputs: Float[Array, "*batch source model"] | None = None,
        dropout_key: Array | None = None,
        observer: Observer | None = None,
    ) -> Array:
        """The head's logits. With a language head, each of `target_ids` predicts the next token.

        Args:
            source_ids: the encoder's input. Pass None with `inputs_embeds` or `encoder_outputs`.
            target_ids: the decoder's input, which begins with the start token.
            source_mask: false at the source's padding.
            inputs_embeds: the source's embeddings, to which the encoder adds positions.
            encoder_outputs: hidden states for the decoder to attend to, from your own encoder.
            dropout_key: a random key. Without one, there is no dropout.
        """
        vectors = {"inputs_embeds": inputs_embeds, "encoder_outputs": encoder_outputs}
        source = given_tokens(self.config, "source_ids", source_ids, source_mask, **vectors)
        target = given_tokens(self.config, "target_ids", target_ids)
        return self.predict(source, target, dropout_key, observer, encoder_outputs is not None)


class EncoderOnly(_WithEncoder):
    """A bidirectional encoder: BERT and its relatives.

    The constructor's arguments are those of `Transformer`.

    Examples:
        >>> from dataclasses import replace
        >>> config = replace(tiny, decoder_layers=0, head="masked-language")
        >>> EncoderOnly(config, rngs=nnx.Rngs(0))(jnp.array([[5, 6, 7]])).shape
        (1, 3, 16)
    """

    sides = ("encoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"] | None = None,
        *,
        inputs_embeds: Float[Array, "*batch length model"] | None = None,
        mask: Bool[Array, "*batch length"] | None = None,
        type_ids: Int[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
        observer: Observer | None = None,
    ) -> Array:
        """The head's logits, or with no head the final hidden states.

        Args:
            ids: the token ids.
            inputs_embeds: their embeddings, in place of `ids`.
            mask: false at padding.
            type_ids: BERT's token types: 1 in the second text of a pair.
            dropout_key: a random key. Without one, there is no dropout.
        """
        tokens = given_tokens(self.config, "ids", ids, mask, type_ids, inputs_embeds=inputs_embeds)
        return self.predict(tokens, None, dropout_key, observer)


class DecoderOnly(Transformer):
    """A causal decoder: GPT-2, Llama and their relatives.

    The constructor's arguments are those of `Transformer`.

    Examples:
        >>> from dataclasses import replace
        >>> module = DecoderOnly(replace(tiny, encoder_layers=0), rngs=nnx.Rngs(0))
        >>> module(jnp.array([[5, 6, 7]])).shape
        (1, 3, 16)
    """

    sides = ("decoder",)

    def __call__(
        self,
        ids: Int[Array, "*batch length"] | None = None,
        *,
        inputs_embeds: Float[Array, "*batch length model"] | None = None,
        mask: Bool[Array, "*batch length"] | None = None,
        dropout_key: Array | None = None,
        observer: Observer | None = None,
    ) -> Array:
        """The head's logits. With a language head, each of `ids` predicts the next token.

        Args:
            ids: the token ids.
            inputs_embeds: their embeddings, in place of `ids`.
            mask: false at padding, which may be on the left or the right.
            dropout_key: a random key. Without one, there is no dropout.
        """
        tokens = given_tokens(self.config, "ids", ids, mask, inputs_embeds=inputs_embeds)
        return self.predict(None, tokens, dropout_key, observer)


Bart = EncoderDecoder


def module_class(config: Config) -> type[Transformer]:
    return next(x for x in (EncoderDecoder, EncoderOnly, DecoderOnly) if x.sides == config.sides)


def check_model(module: object) -> None:
    """Refuse overrides that would be ignored: tasks and training call only a model's children."""
    if not isinstance(module, Transformer):
        raise JaxbartError(
            f"The module must be a jaxbart.nn.EncoderDecoder, EncoderOnly or DecoderOnly, not "
            f"{type(module).__name__}; build one, and replace its children."
        )
    for name in sorted(module._overridden() - {"inspect"}):
        raise JaxbartError(
            f"{type(module).__name__} overrides {name}, which decoding and training do not call; "
            "replace its embedding, encoder, decoder or head instead."
        )


def _copy[Tree](module: Tree) -> Tree:
    """New modules and variables, which belong to the current trace, around the same arrays."""
    return jax.tree.map(lambda x: x, module)
