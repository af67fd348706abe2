"""BART as a Flax module."""

from typing import Self

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config
from jaxbart.functional import transformer
from jaxbart.functional.checks import check_ids
from jaxbart.nn.base import Module, assign
from jaxbart.nn.layers import Block, LayerNorm, Linear, normal_param


class Stack(Module):
    """The parameters of the encoder or of the decoder, less the embedding that they share."""

    def __init__(self, config: Config, *, is_decoder: bool, rngs: nnx.Rngs) -> None:
        width, std = config.d_model, config.init_std
        depth, heads, hidden = (
            (config.decoder_layers, config.decoder_attention_heads, config.decoder_ffn_dim)
            if is_decoder
            else (config.encoder_layers, config.encoder_attention_heads, config.encoder_ffn_dim)
        )
        spec = transformer.block_spec(config, heads)
        if config.position_embedding_type == "learned":
            self.positions = normal_param((config.max_position_embeddings, width), std, rngs)
        self.embedding_norm = LayerNorm(width)
        self.layers = nnx.List(
            Block(width, hidden, spec, reads_source=is_decoder, std=std, rngs=rngs)
            for _ in range(depth)
        )


class Bart(Module):
    """A bidirectional encoder and a causal decoder, with tied embeddings (Lewis et al. 2019).

    Calling it changes no state, so it works inside `jax.jit`, `jax.grad` and `jax.vmap`.
    """

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Linear(config.d_model, config.vocab_size, std=config.init_std, rngs=rngs)
        self.encoder = Stack(config, is_decoder=False, rngs=rngs)
        self.decoder = Stack(config, is_decoder=True, rngs=rngs)

    @classmethod
    def from_params(cls, config: Config, params: transformer.Params) -> Self:
        """A module around existing arrays; nothing is initialised or copied."""
        module = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))
        assign(module, params)
        return module

    def encode(
        self,
        source_ids: Int[Array, "*batch source"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch source model"]:
        check_ids(source_ids, self.config, "source_ids")
        return transformer.encode(
            self.params, self.config, source_ids, source_mask, dropout_key=dropout_key
        )

    def __call__(
        self,
        source_ids: Int[Array, "*batch source"],
        target_ids: Int[Array, "*batch target"],
        *,
        source_mask: Bool[Array, "*batch source"] | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "*batch target vocab"]:
        """Logits for the token after each of `target_ids`, which begin with the start token.

        `source_mask` is false at padding. Dropout runs only when there is a `dropout_key`.
        """
        return transformer.forward(
            self.params,
            self.config,
            source_ids,
            target_ids,
            source_mask=source_mask,
            dropout_key=dropout_key,
        )
