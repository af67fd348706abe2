"""The whole Transformer: an encoder-decoder, an encoder alone or a decoder alone."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Precision, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.attention import soft_cap
from jaxbart.functional.dropout import dropout, split_key
from jaxbart.functional.linear import einsum, stored_type
from jaxbart.functional.masks import Mask
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.params import Params
from jaxbart.functional.spec import block_spec
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.basic import Embedding, Linear, basic_layers, project
from jaxbart.layers.context import Context, Observer
from jaxbart.layers.front_end import FrontEnd
from jaxbart.layers.replaced import Replaced
from jaxbart.layers.stack import Stack
from jaxbart.layers.tokens import Tokens, are_vectors, check_frames


@pytree
class TaskHead(Layer):
    """Holds the layers between the final hidden states and a task's logits."""

    dense: Child | None = None
    norm: Child | None = None
    output: Child | None = None


@pytree
class Transformer(Layer):
    """The one kind of model, which the engine, the tasks and the trainer run.

    Attributes:
        precision: what the weights were loaded in.
        has_stock_layers: it was built from `config` and `params`, which so describe it fully.
    """

    embedding: Any
    source_embedding: Any = None  # For the encoder, if it does not share `embedding`.
    front_end: Any = None  # For the encoder, if it reads frames.
    encoder: Any = None
    decoder: Any = None
    head: Any = None
    output: Any = None  # Scores tokens, unless `embedding` does.
    has_stock_layers = True

    def __init__(self, params: Params, config: Config) -> None:
        parts: dict[str, Any] = {}
        for name, part in params.items():
            if name in config.sides:
                parts[name] = Stack(part, config, name)
            elif name == "front_end":
                parts[name] = FrontEnd(part, config)
            elif name == "head":
                parts[name] = TaskHead(**basic_layers(part, block_spec(config, config.sides[-1])))
            elif name in ("embedding", "source_embedding", "output"):
                parts[name] = Linear(part) if name == "output" else Embedding(part)
        super().__init__(**parts)
        self._config, stored = config, stored_type(params["embedding"]["weight"])
        self.precision: Precision = _PRECISIONS.get(stored, "float32")

    @property
    def config(self) -> Config:
        """What the model was built from. To change it, change or replace the children."""
        return self._config

    def as_layers(self) -> "Transformer":
        """The model as a tree of plain layers. A Flax module overrides this and the next two."""
        return self

    def ignoring_sown(self) -> Self:
        """The model, or a copy that may be called anywhere, even if its layers `sow`."""
        return self

    def for_inference(self) -> "Transformer":
        """`ignoring_sown` and `as_layers`, with any of Flax's own layers in evaluation mode."""
        return self

    def new_context(self, **fields: Any) -> Context:
        """A context for inference. In reduced precision, accelerators use bfloat16 activations."""
        is_reduced = self.precision != "float32" and jax.default_backend() != "cpu"
        dtype = "bfloat16" if is_reduced else None
        is_long = bool(self.config.source_features)
        return Context(dtype=dtype, precision=self.precision, is_long=is_long, **fields)

    def embed(self, ids: Array, side: Side = "decoder") -> Float[Array, "*rows model"]:
        """The tokens' embeddings. Vectors that stand in for ids are left as they are."""
        if are_vectors(ids):
            return jnp.asarray(ids)
        if side == "encoder" and self.config.source_features:
            check_frames(ids, self.config, "the source")
        embedding = (side == "encoder" and self.source_embedding) or self.embedding
        x = embedding(jnp.asarray(ids))
        return x * math.sqrt(x.shape[-1]) if self.config.scale_embedding else x

    def stack_input(self, tokens: Tokens, context: Context) -> Array:
        """The ids, or the front end's vectors for any frames."""
        if tokens.frames is None:
            return tokens.ids
        if isinstance(self.front_end, FrontEnd):
            return self.front_end(tokens.frames, tokens.present, replace(context, token_mask=None))
        vectors = self.front_end(tokens.frames)
        if vectors.shape != (shape := (*tokens.ids.shape, self.config.stack("encoder").width)):
            raise JaxbartError(
                f"The front_end gives {vectors.shape}, and the encoder needs {shape}; change it, "
                "or the config's source_strides."
            )
        return vectors

    def run_stack(
        self, side: Side, ids: Array, *source: Any, context: Context
    ) -> Float[Array, "*batch length model"]:
        if context.observer:
            context.observer.side = side
        with jax.named_scope(side):
            return getattr(self, side)(self.embed(ids, side), *source, context=context)

    def encode_padded(
        self,
        ids: Int[Array, "*batch source"],
        mask: Bool[Array, "*batch source"] | None,
        context: Context,
        frames: Float[Array, "*batch frames features"] | None = None,
    ) -> Float[Array, "*batch source model"]:
        """The encoder's output, for one example in each row."""
        if not self.config.has_encoder:
            raise JaxbartError("This model has no encoder; call its module for logits.")
        source = Tokens.padded(self.config, ids, mask)._replace(frames=frames)
        context = replace(context, positions=source.positions, token_mask=source.present)
        if mask is not None:
            context = replace(context, mask=replace(context.mask, key_segments=source.examples))
        return self.run_stack("encoder", self.stack_input(source, context), context=context)

    @jax.named_scope("memory")
    def memories(self, encoded: Float[Array, "*batch source model"], context: Context) -> Any:
        """What decoding keeps of an encoded source: if possible, each layer's keys and values."""
        is_ours = isinstance(self.decoder, Stack)
        return self.decoder.memories(encoded, context) if is_ours else encoded

    def final_states(
        self,
        source: Tokens | None,
        target: Tokens | None,
        context: Context,
        *,
        is_encoded: bool = False,
    ) -> Float[Array, "*batch length model"]:
        """The decoder's output for a `target`, and without one the encoder's for the `source`.

        With `is_encoded`, the source's vectors are the encoder's output already.
        """
        return _final_states(self, source, target, context, is_encoded)

    def pool(
        self, hidden: Float[Array, "*batch length model"], tokens: Tokens
    ) -> Float[Array, "*batch length model"]:
        """For a classifier that pools by the mean, give each token the mean of its example."""
        if self.config.head != "classifier" or self.config.classifier_pooling != "mean":
            return hidden
        length = hidden.shape[-2]
        together = jnp.float32(tokens.sees(tokens).dense(length, length))
        shares = together / together.sum(-1, keepdims=True).clip(min=1)
        return einsum("...qk,...km->...qm", shares, jnp.float32(hidden))

    def summary(
        self,
        hidden: Float[Array, "*batch length model"],
        source: Tokens | None,
        target: Tokens | None,
    ) -> Float[Array, "*batch model"]:
        """The hidden state that a classifier reads, for one example in each row."""
        first, last = cast(Tokens, source or target), cast(Tokens, target or source)
        place = summary_position(self.config, first.examples.cumsum(-1).argmax(-1) + 1)
        return jnp.take_along_axis(self.pool(hidden, last), place[..., None, None], -2)[..., 0, :]

    def logits(
        self, hidden: Float[Array, "*rows model"], context: Context
    ) -> Float[Array, "*rows out"]:
        """The logits of the config's head: over tokens, over labels, or for a span's two ends."""
        return _logits(self, hidden, context)

    def predict(
        self,
        source: Tokens | None,
        target: Tokens | None,
        dropout_key: Array | None,
        observer: Observer | None = None,
        is_encoded: bool = False,
    ) -> Array:
        """What a model's call returns, for one example in each row."""
        body_key, head_key = split_key(dropout_key, 2)
        context = self.new_context(dropout_key=body_key, observer=observer)
        hidden = self.final_states(source, target, context, is_encoded=is_encoded)
        if self.config.head == "none":
            return jnp.float32(hidden) if context.dtype else hidden
        if self.config.head == "classifier":
            hidden = self.summary(hidden, source, target)
        return self.logits(hidden, replace(context, dropout_key=head_key))


_PRECISIONS: dict[str, Precision] = {"int8": "int8", "bfloat16": "bfloat16"}


def as_model(weights: Params | Transformer, config: Config | None) -> Transformer:
    """Wrap a dictionary of parameters in layers. Public functions take that, or a module."""
    if isinstance(weights, Transformer):
        if config not in (None, weights.config):
            raise JaxbartError("config differs from the module's own; pass module.config.")
        return weights
    if not isinstance(weights, Mapping) or config is None:
        raise JaxbartError(
            "Give a model of jaxbart.nn, or a dictionary of parameters and a config."
        )
    return Transformer(weights, config)


def summary_position(config: Config, lengths: Any) -> Any:
    """The token that stands for a whole text: a decoder's last, which saw it all, or the first."""
    return lengths - 1 if config.has_decoder else 0 * lengths


@on_any_mesh
def _final_states(
    model: Transformer,
    source: Tokens | None,
    target: Tokens | None,
    context: Context,
    is_encoded: bool,
) -> Array:
    keys = dict(zip(("encoder", "decoder"), split_key(context.dropout_key, 2), strict=True))

    def run(side: Side, tokens: Tokens, *encoded: Array, memory_mask: Mask) -> Array:
        own = replace(
            context,
            mask=replace(tokens.sees(tokens), causal=side == "decoder"),
            memory_mask=memory_mask,
            positions=tokens.positions,
            token_mask=tokens.present,
            types=tokens.types,
            dropout_key=keys[side],
        )
        return model.run_stack(side, model.stack_input(tokens, own), *encoded, context=own)

    if source is None:
        assert target is not None
        return run("decoder", target, memory_mask=Mask())
    encoded = source.ids if is_encoded else run("encoder", source, memory_mask=Mask())
    if target is None:
        return encoded
    return run("decoder", target, encoded, memory_mask=target.sees(source))


@on_any_mesh
@jax.named_scope("head")
def _logits(model: Transformer, hidden: Array, context: Context) -> Array:
    config, head = model.config, model.head or TaskHead()
    if not config.scores_tokens:
        context = replace(context, dtype=None)  # Such a head is too small to be worth rounding.
    if isinstance(head, Replaced):  # A user's head, which computes the logits itself.
        if not callable(head.child):
            raise JaxbartError(f"The head, a {head.name}, needs a __call__; add one.")
        head = TaskHead(output=head)

    if head.dense and head.norm:
        hidden = head.norm(project(head.dense, hidden, context, config.activation_function))
    elif head.dense:
        activate = jnp.tanh if config.classifier_activation == "tanh" else jax.nn.relu
        hidden = activate(project(head.dense, hidden, context))
    if config.labels:
        hidden = dropout(hidden, config.dropout, context.dropout_key)
    if config.scores_tokens and config.scale_output:
        hidden /= math.sqrt(config.d_model)
    if output := head.output or model.output:
        logits = project(output, hidden, context, is_logits=True)
    else:
        logits = _tied_logits(model, hidden, context)
    return soft_cap(logits, config.logit_soft_cap)


def _tied_logits(model: Transformer, hidden: Array, context: Context) -> Array:
    """Score tokens with the embedding: by its `attend`, or else by its vector for each id."""
    embedding = model.embedding
    if isinstance(embedding, Embedding):
        return embedding.attend(hidden, context=context)
    if hasattr(embedding.child, "attend"):
        return embedding.child.attend(hidden)
    inner = jax.tree.leaves(embedding, is_leaf=lambda node: isinstance(node, Embedding))
    # The wrapped embedding holds the output bias.
    wrapped: Params = next((x.params for x in inner if isinstance(x, Embedding)), {})
    vectors = embedding(jnp.arange(model.config.vocab_size))
    return Embedding(wrapped | {"weight": vectors}).attend(hidden, context=context)
