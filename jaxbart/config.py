"""A model's architecture. Families differ only in these fields."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

from jaxbart.errors import (
    JaxbartError,
    is_integer,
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
    "rotary",
    "none",
]
RotaryScaling = Literal["none", "linear", "dynamic", "llama3", "yarn"]
NormPlacement = Literal["post", "pre", "both"]
NormType = Literal["layer", "rms"]
Head = Literal["language", "masked-language", "classifier", "tokens", "span", "none"]
Sharding = Literal["data", "tensor"]
PROMPT_CACHE_MB = 256  # The default limit on the keys and values of recent prompts.
Precision = Literal["float32", "bfloat16", "int8"]
Side = Literal["encoder", "decoder"]

DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")
MOST_LABELS = 2**16
CONVOLUTION_WIDTH = 3  # The frames that each convolution of a front end reads.
SAMPLE_RATE, FRAME_STEP = 16_000, 160  # Of speech: samples in a second, and from frame to frame.
_SIZE_RANGES = {
    "vocab_size": (1, 2**22),
    "d_model": (1, 2**16),
    "encoder_layers": (0, 1024),
    "decoder_layers": (0, 1024),
    "encoder_attention_heads": (1, 1024),
    "decoder_attention_heads": (1, 1024),
    "encoder_key_value_heads": (0, 1024),
    "decoder_key_value_heads": (0, 1024),
    "encoder_ffn_dim": (1, 2**18),
    "decoder_ffn_dim": (1, 2**18),
    "max_position_embeddings": (1, 2**20),
    "encoder_width": (0, 2**16),
    "encoder_max_positions": (0, 2**20),
    "source_features": (0, 2**16),
    "head_width": (0, 2**12),
    "type_vocab_size": (0, 1024),
    "relative_buckets": (4, 2**12),
    "relative_max_distance": (4, 2**20),
    "rotary_original_positions": (0, 2**20),
}
_POSITIVE = ("init_std", "norm_epsilon", "rotary_base", "rotary_factor")
_OFF_AT_ZERO = (
    "attention_scale",
    "attention_soft_cap",
    "logit_soft_cap",
    "rotary_window_base",
    "rotary_low_turns",
    "rotary_high_turns",
    "rotary_magnitude",
)
_WINDOWS = ("encoder_windows", "decoder_windows")


@dataclass(frozen=True)
class StackShape:
    layers: int
    heads: int
    key_value_heads: int
    head_width: int
    hidden: int
    width: int
    max_positions: int
    positions: Positions

    @property
    def cached_per_token(self) -> int:
        """How many numbers one token's keys and values take, over all layers."""
        return 2 * self.layers * self.key_value_heads * self.head_width


@dataclass(frozen=True, kw_only=True)
class Config:
    """A Transformer's architecture. It is frozen and hashable, so `jax.jit` takes it as static.

    The defaults are BART large's. An encoder or decoder with no layers is absent. The manual has
    [a table of the fields](../blocks.md#config).

    Examples:
        >>> config = Config(encoder_layers=0, position_embedding_type="rotary")
        >>> config.has_encoder, config.d_model
        (False, 1024)
    """

    vocab_size: int = 50265
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_key_value_heads: int = 0  # 0 gives each query head its own keys and values.
    decoder_key_value_heads: int = 0
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    head_width: int = 0  # 0 is d_model / heads.

    # By default the encoder has the d_model and the positions below, as the decoder does.
    encoder_width: int = 0
    encoder_max_positions: int = 0
    encoder_position_type: Literal["same", Positions] = "same"
    source_features: int = 0  # If not 0, a source is frames of this many numbers, and not tokens.
    source_strides: tuple[int, ...] = ()  # Of convolutions over them. With none, each is projected.

    max_position_embeddings: int = 1024
    position_embedding_type: Positions = "learned"
    positions_skip_padding: bool = False
    relative_buckets: int = 32
    relative_max_distance: int = 128
    relative_bias_per_layer: bool = False
    rotary_base: float = 10_000.0
    rotary_window_base: float = 0.0  # For layers with a window; 0 is `rotary_base`.
    rotary_scaling: RotaryScaling = "none"
    rotary_factor: float = 1.0
    rotary_original_positions: int = 0
    rotary_low_turns: float = 0.0
    rotary_high_turns: float = 0.0
    rotary_magnitude: float = 0.0
    type_vocab_size: int = 0
    scale_embedding: bool = False
    embedding_norm: bool = True
    share_embeddings: bool = True

    # A pattern that repeats over the layers. 0 is a layer that attends to every token.
    encoder_windows: tuple[int, ...] = ()
    decoder_windows: tuple[int, ...] = ()
    scale_attention: bool = True
    attention_scale: float = 0.0  # 0 is 1 / sqrt(head_width).
    attention_soft_cap: float = 0.0
    query_key_norm: bool = False

    activation_function: Activation = "gelu"
    gated_feed_forward: bool = False
    norm_placement: NormPlacement = "post"
    norm_type: NormType = "layer"
    norm_epsilon: float = 1e-5
    norm_bias: bool = True
    first_attention_norm: bool = True
    layer_bias: bool = True

    head: Head = "language"
    tie_word_embeddings: bool = True
    scale_output: bool = False
    output_bias: bool = True
    logit_soft_cap: float = 0.0
    head_transform: bool = False
    head_transform_bias: bool = True
    labels: tuple[str, ...] = ()
    classifier_activation: Literal["tanh", "relu", "none"] = "tanh"
    classifier_pooling: Literal["token", "mean"] = "token"

    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        self._check_values()
        for name in ("labels", "source_strides", *_WINDOWS):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        self._check_combinations()
        self._check_dependent_fields()

    @staticmethod
    def preset(name: str, **changes: Any) -> "Config":
        """A named architecture.

        Args:
            name: such as "bart-base", "transformer-tiny" or "modern-base". An unknown name gives
                an error that lists them all.
            **changes: fields to change.

        Examples:
            >>> Config.preset("bart-base", dropout=0.0).d_model
            768
        """
        require_choice("The preset", name, PRESETS)
        return replace(PRESETS[name], **changes)

    @property
    def has_encoder(self) -> bool:
        """Whether the encoder has any layers."""
        return self.encoder_layers > 0

    @property
    def has_decoder(self) -> bool:
        """Whether the decoder has any layers."""
        return self.decoder_layers > 0

    @property
    def sides(self) -> tuple[Side, ...]:
        """The stacks that the model has: "encoder", "decoder" or both."""
        return tuple(side for side in get_args(Side) if getattr(self, f"{side}_layers"))

    @property
    def scores_tokens(self) -> bool:
        """Whether the head gives logits over the vocabulary."""
        return self.head in ("language", "masked-language")

    @property
    def frames_per_position(self) -> int:
        """How many of a source's frames make one position of the encoder."""
        return math.prod(self.source_strides)

    @property
    def most_frames(self) -> int:
        """The maximum length of a source that is frames."""
        return self.frames_per_position * self.stack("encoder").max_positions

    @property
    def first_stack(self) -> StackShape:
        """The sizes of the stack that reads the input: the encoder, or else the decoder."""
        return self.stack(self.sides[0])

    def stack(self, side: Side) -> StackShape:
        """The sizes of one stack, with defaults filled in.

        Args:
            side: "encoder" or "decoder".
        """
        names = ("layers", "attention_heads", "key_value_heads", "ffn_dim")
        layers, heads, shared, hidden = (getattr(self, f"{side}_{name}") for name in names)
        width, length = self.d_model, self.max_position_embeddings
        kind = self.position_embedding_type
        if side == "encoder":
            width, length = self.encoder_width or width, self.encoder_max_positions or length
            kind = kind if self.encoder_position_type == "same" else self.encoder_position_type
        head_width = self.head_width or width // heads
        return StackShape(layers, heads, shared or heads, head_width, hidden, width, length, kind)

    def window(self, side: Side, layer: int) -> int:
        """A layer's sliding window: its tokens see those fewer positions away. 0 means no limit.

        Args:
            side: "encoder" or "decoder".
            layer: the layer's index.
        """
        pattern: tuple[int, ...] = getattr(self, f"{side}_windows") or (0,)
        return pattern[layer % len(pattern)]

    def _check_values(self) -> None:
        for name, limits in _SIZE_RANGES.items():
            require_integer(name, getattr(self, name), *limits)
        for name in DROPOUTS:
            rate = getattr(self, name)
            require(is_number(rate) and 0 <= rate < 1, name, rate, "at least 0 and below 1")
        for name in _POSITIVE:
            value = getattr(self, name)
            require(is_number(value) and value > 0, name, value, "above 0")
        for name in _OFF_AT_ZERO:
            value = getattr(self, name)
            require(is_number(value) and value >= 0, name, value, "at least 0")
        for name in _WINDOWS:
            are_sizes = is_list_of(getattr(self, name), lambda x: is_integer(x) and 0 <= x <= 2**20)
            require(are_sizes, name, getattr(self, name), "a list of sizes, such as [128, 0]")
        are_strides = is_list_of(self.source_strides, lambda x: is_integer(x) and 1 <= x <= 3)
        are_strides = are_strides and len(self.source_strides) <= 9
        require(are_strides, "source_strides", self.source_strides, "up to 9 numbers from 1 to 3")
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
            shape = self.stack(side)
            if not self.head_width and shape.width % shape.heads:
                name = "d_model" if shape.width == self.d_model else "encoder_width"
                raise JaxbartError(
                    f"{name} ({shape.width}) must be a multiple of {side}_attention_heads "
                    f"({shape.heads}); change one of them."
                )
            if shape.heads % shape.key_value_heads:
                raise JaxbartError(
                    f"{side}_attention_heads ({shape.heads}) must be a multiple of "
                    f"{side}_key_value_heads ({shape.key_value_heads}); change one of them."
                )
            if shape.positions == "rotary":
                is_even = shape.head_width % 2 == 0
                require(is_even, "With rotary positions, head_width", shape.head_width, "even")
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
        if self.rotary_scaling in ("llama3", "yarn") and not self.rotary_original_positions:
            raise JaxbartError(f"{self.rotary_scaling} scaling needs rotary_original_positions.")

    def _check_dependent_fields(self) -> None:
        """Refuse a field that would have no effect, given the others."""
        positions = " ".join(self.stack(side).positions for side in self.sides)
        scaling = self.rotary_scaling
        is_rotary, has_ramp = "rotary" in positions, scaling in ("llama3", "yarn")
        may_differ = self.has_encoder and self.head == ("language" if self.has_decoder else "none")
        own = ("encoder_width", "encoder_max_positions", "encoder_position_type", "source_features")
        needs = {
            **dict.fromkeys(own, (may_differ, "a bare encoder, or both stacks that generate")),
            "source_strides": (self.source_features > 0, "source_features"),
            "relative_bias_per_layer": ("relative" in positions, "relative positions"),
            "rotary_base": (is_rotary, "rotary positions"),
            "rotary_window_base": (is_rotary, "rotary positions"),
            "rotary_scaling": (is_rotary, "rotary positions"),
            "rotary_factor": (scaling != "none", "a rotary_scaling"),
            "rotary_original_positions": (has_ramp, "llama3 or yarn scaling"),
            "rotary_low_turns": (has_ramp, "llama3 or yarn scaling"),
            "rotary_high_turns": (has_ramp, "llama3 or yarn scaling"),
            "rotary_magnitude": (scaling == "yarn", "yarn scaling"),
            "attention_scale": (self.scale_attention, "scale_attention"),
            "first_attention_norm": (self.norm_placement != "post", 'norm_placement "pre"'),
        }
        for name, (applies, needed) in needs.items():
            if not applies and getattr(self, name) != getattr(Config, name):
                raise JaxbartError(f"{name} has no effect without {needed}; leave it out.")


def _sized(width: int, layers: int, heads: int, hidden: int, **others: Any) -> Config:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": hidden}
    of_stacks: dict[str, Any] = {
        f"{side}_{name}": size for side in get_args(Side) for name, size in sizes.items()
    }
    return Config(d_model=width, **of_stacks | others)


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
LLAMA_TRAITS: dict[str, Any] = {
    "position_embedding_type": "rotary",
    "activation_function": "silu",
    "gated_feed_forward": True,
    "norm_placement": "pre",
    "norm_type": "rms",
    "norm_epsilon": 1e-6,
    "embedding_norm": False,
    "layer_bias": False,
    "output_bias": False,
}
MODERN_TRAITS = LLAMA_TRAITS | {"query_key_norm": True}

PRESETS = {
    "bart-base": _sized(768, 6, 12, 3072, attention_dropout=0.1, activation_dropout=0.1),
    "bart-large": Config(),
    "transformer-tiny": _sized(256, 3, 4, 512, vocab_size=6000, init_std=0.04, **ORIGINAL_TRAITS),
    "transformer-base": _sized(512, 6, 8, 2048, vocab_size=37000, **ORIGINAL_TRAITS),
    "transformer-big": _sized(1024, 6, 16, 4096, vocab_size=37000, dropout=0.3, **ORIGINAL_TRAITS),
    "modern-tiny": replace(
        _sized(256, 3, 4, 384, vocab_size=6000, init_std=0.04, **MODERN_TRAITS),
        encoder_key_value_heads=2,
        decoder_key_value_heads=2,
    ),
    "modern-base": replace(
        _sized(768, 12, 12, 2048, vocab_size=32000, **MODERN_TRAITS),
        encoder_key_value_heads=4,
        decoder_key_value_heads=4,
        encoder_windows=(256, 256, 0),
        max_position_embeddings=8192,
    ),
    "bert-base": replace(
        _sized(768, 12, 12, 3072, head="masked-language", **BERT_TRAITS),
        vocab_size=30522,
        max_position_embeddings=512,
        type_vocab_size=2,
        attention_dropout=0.1,
    ),
    "gpt2": _sized(768, 12, 12, 3072, vocab_size=50257, attention_dropout=0.1, **GPT2_TRAITS),
    "t5-small": _sized(512, 6, 8, 2048, vocab_size=32128, head_width=64, **T5_TRAITS),
}
