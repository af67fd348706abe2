"""A model's architecture. Families differ only in these fields."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

from jaxbart.errors import (
    JaxbartError,
    is_list_of,
    is_number,
    require,
    require_choice,
    require_integer,
)

Activation = Literal["gelu", "gelu_new", "relu", "silu", "swish"]
Positions = Literal[
    "learned",
    "sinusoidal",
    "sinusoidal_halves",
    "sinusoidal_m2m",
    "relative",
    "learned_relative",
    "none",
]
NormPlacement = Literal["post", "pre"]
NormType = Literal["layer", "rms"]
Head = Literal["language", "masked-language", "classifier", "tokens", "span", "none"]
Precision = Literal["float32", "bfloat16", "int8"]
Side = Literal["encoder", "decoder"]

DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")
MOST_LABELS = 2**16
_SIZE_RANGES = {
    "vocab_size": (1, 2**22),
    "d_model": (1, 2**16),
    "encoder_layers": (0, 1024),
    "decoder_layers": (0, 1024),
    "encoder_attention_heads": (1, 1024),
    "decoder_attention_heads": (1, 1024),
    "encoder_ffn_dim": (1, 2**18),
    "decoder_ffn_dim": (1, 2**18),
    "max_position_embeddings": (1, 2**20),
    "head_width": (0, 2**12),
    "type_vocab_size": (0, 1024),
    "relative_buckets": (4, 2**12),
    "relative_max_distance": (4, 2**20),
}


@dataclass(frozen=True)
class StackShape:
    layers: int
    heads: int
    head_width: int
    hidden: int

    @property
    def cached_per_token(self) -> int:
        """The numbers in one token's keys and values."""
        return 2 * self.layers * self.heads * self.head_width


@dataclass(frozen=True, kw_only=True)
class Config:
    """A Transformer's shape. Frozen and hashable, so `jax.jit` takes it as static.

    The defaults are BART large's. A side with no layers is absent. docs/blocks.md has each field.
    """

    vocab_size: int = 50265
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    head_width: int = 0  # 0 is d_model / heads.

    max_position_embeddings: int = 1024
    position_embedding_type: Positions = "learned"
    positions_skip_padding: bool = False
    relative_buckets: int = 32
    relative_max_distance: int = 128
    type_vocab_size: int = 0
    scale_embedding: bool = False
    embedding_norm: bool = True

    activation_function: Activation = "gelu"
    gated_feed_forward: bool = False
    norm_placement: NormPlacement = "post"
    norm_type: NormType = "layer"
    norm_epsilon: float = 1e-5
    scale_attention: bool = True
    layer_bias: bool = True

    head: Head = "language"
    tie_word_embeddings: bool = True
    scale_output: bool = False
    output_bias: bool = True
    labels: tuple[str, ...] = ()
    classifier_activation: Literal["tanh", "relu", "none"] = "tanh"

    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        self._check_values()
        object.__setattr__(self, "labels", tuple(self.labels))
        self._check_combinations()

    @staticmethod
    def preset(name: str, **changes: Any) -> "Config":
        """A published architecture, such as `"bart-base"`, with any fields changed."""
        require_choice("The preset", name, PRESETS)
        return replace(PRESETS[name], **changes)

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def has_decoder(self) -> bool:
        return self.decoder_layers > 0

    @property
    def sides(self) -> tuple[Side, ...]:
        return tuple(side for side in get_args(Side) if getattr(self, f"{side}_layers"))

    @property
    def scores_tokens(self) -> bool:
        return self.head in ("language", "masked-language")

    def stack(self, side: Side) -> StackShape:
        layers, heads, hidden = (
            getattr(self, f"{side}_{name}") for name in ("layers", "attention_heads", "ffn_dim")
        )
        return StackShape(layers, heads, self.head_width or self.d_model // heads, hidden)

    def _check_values(self) -> None:
        for name, limits in _SIZE_RANGES.items():
            require_integer(name, getattr(self, name), *limits)
        for name in DROPOUTS:
            rate = getattr(self, name)
            require(is_number(rate) and 0 <= rate < 1, name, rate, "at least 0 and below 1")
        for name in ("init_std", "norm_epsilon"):
            value = getattr(self, name)
            require(is_number(value) and value > 0, name, value, "above 0")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                require(isinstance(value, bool), field.name, value, "true or false")
            elif get_origin(field.type) is Literal:
                require_choice(field.name, value, get_args(field.type))
        are_names = is_list_of(self.labels, lambda label: isinstance(label, str))
        are_names = are_names and len(set(self.labels)) == len(self.labels)
        require(are_names, "labels", self.labels, "different names")
        require_integer("The number of labels", len(self.labels), 0, MOST_LABELS)

    def _check_combinations(self) -> None:
        if not self.sides:
            raise JaxbartError("encoder_layers and decoder_layers are both 0; raise one of them.")
        for side in self.sides:
            if not self.head_width and self.d_model % self.stack(side).heads:
                raise JaxbartError(
                    f"d_model ({self.d_model}) must be a multiple of {side}_attention_heads "
                    f"({self.stack(side).heads}); change one of them."
                )
        if self.scores_tokens and self.has_decoder != (self.head == "language"):
            fitting = "language" if self.has_decoder else "masked-language"
            raise JaxbartError(
                f"With {self.decoder_layers} decoder_layers, head must be {fitting!r}, "
                f"not {self.head!r}."
            )
        if (self.head in ("classifier", "tokens")) != bool(self.labels):
            raise JaxbartError(
                'labels and head="classifier" (or "tokens") go together; set both or neither.'
            )
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise JaxbartError("relative_max_distance must exceed half of relative_buckets.")


def _both_sides(width: int, layers: int, heads: int, hidden: int, **others: Any) -> Config:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": hidden}
    sided: dict[str, Any] = {
        f"{side}_{name}": size for side in get_args(Side) for name, size in sizes.items()
    }
    return Config(d_model=width, **sided | others)


# What sets each family apart from BART.
ORIGINAL_TRAITS: dict[str, Any] = {
    "position_embedding_type": "sinusoidal",
    "activation_function": "relu",
    "scale_embedding": True,
    "embedding_norm": False,
}
BERT_TRAITS: dict[str, Any] = {"decoder_layers": 0, "norm_epsilon": 1e-12}
GPT2_TRAITS: dict[str, Any] = {
    "encoder_layers": 0,
    "norm_placement": "pre",
    "activation_function": "gelu_new",
    "embedding_norm": False,
    "output_bias": False,
}
T5_TRAITS: dict[str, Any] = {
    "position_embedding_type": "relative",
    "max_position_embeddings": 512,
    "activation_function": "relu",
    "norm_placement": "pre",
    "norm_type": "rms",
    "norm_epsilon": 1e-6,
    "embedding_norm": False,
    "scale_attention": False,
    "scale_output": True,
    "layer_bias": False,
    "output_bias": False,
}

PRESETS = {
    "bart-base": _both_sides(768, 6, 12, 3072, attention_dropout=0.1, activation_dropout=0.1),
    "bart-large": Config(),
    "transformer-tiny": _both_sides(
        256, 3, 4, 512, vocab_size=6000, init_std=0.04, **ORIGINAL_TRAITS
    ),
    "transformer-base": _both_sides(512, 6, 8, 2048, vocab_size=37000, **ORIGINAL_TRAITS),
    "transformer-big": _both_sides(
        1024, 6, 16, 4096, vocab_size=37000, dropout=0.3, **ORIGINAL_TRAITS
    ),
    "bert-base": replace(
        _both_sides(768, 12, 12, 3072, head="masked-language", **BERT_TRAITS),
        vocab_size=30522,
        max_position_embeddings=512,
        type_vocab_size=2,
        attention_dropout=0.1,
    ),
    "gpt2": _both_sides(768, 12, 12, 3072, vocab_size=50257, attention_dropout=0.1, **GPT2_TRAITS),
    "t5-small": _both_sides(512, 6, 8, 2048, vocab_size=32128, head_width=64, **T5_TRAITS),
}
