"""A model's architecture, under the names that BART's `config.json` uses."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from jaxbart.errors import JaxbartError, is_number, require, require_choice, require_integer

Activation = Literal["gelu", "gelu_new", "relu", "silu", "swish"]
Positions = Literal["learned", "sinusoidal"]
Precision = Literal["float32", "bfloat16", "int8"]

_LARGEST_SIZES = {
    "vocab_size": 2**22,
    "d_model": 2**16,
    "encoder_layers": 1024,
    "decoder_layers": 1024,
    "encoder_attention_heads": 1024,
    "decoder_attention_heads": 1024,
    "encoder_ffn_dim": 2**18,
    "decoder_ffn_dim": 2**18,
    "max_position_embeddings": 2**20,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """An encoder-decoder's shape. Frozen and hashable, so `jax.jit` takes it as static.

    The defaults are BART large's.
    """

    vocab_size: int = 50265
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    max_position_embeddings: int = 1024
    activation_function: Activation = "gelu"
    position_embedding_type: Positions = "learned"
    scale_embedding: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for name, largest in _LARGEST_SIZES.items():
            require_integer(name, getattr(self, name), 1, largest)
        for name in ("encoder_attention_heads", "decoder_attention_heads"):
            if self.d_model % getattr(self, name):
                raise JaxbartError(
                    f"d_model ({self.d_model}) must be a multiple of {name} "
                    f"({getattr(self, name)}); change one of them."
                )
        for name in ("dropout", "attention_dropout", "activation_dropout"):
            rate = getattr(self, name)
            require(is_number(rate) and 0 <= rate < 1, name, rate, "at least 0 and below 1")
        require_choice("activation_function", self.activation_function, get_args(Activation))
        require_choice("position_embedding_type", self.position_embedding_type, get_args(Positions))
        scaled, spread = self.scale_embedding, self.init_std
        require(isinstance(scaled, bool), "scale_embedding", scaled, "true or false")
        require(is_number(spread) and spread > 0, "init_std", spread, "above 0")

    @staticmethod
    def preset(name: str, **changes: Any) -> "Config":
        """`"bart-base"` or `"bart-large"`, with any fields changed."""
        require_choice("The preset", name, _PRESETS)
        return replace(_PRESETS[name], **changes)


_PRESETS = {
    "bart-base": Config(
        d_model=768,
        encoder_layers=6,
        decoder_layers=6,
        encoder_attention_heads=12,
        decoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_ffn_dim=3072,
        attention_dropout=0.1,
        activation_dropout=0.1,
    ),
    "bart-large": Config(),
}
