"""What one layer needs to know besides its parameters."""

from dataclasses import dataclass
from typing import Any

from jaxbart.config import Activation, Config, NormPlacement, NormType, Side
from jaxbart.functional.positions import RelativeBuckets
from jaxbart.functional.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """The settings of one block. It is hashable, so `jax.jit` takes it as a static argument.

    Attributes that are not listed here mean what the `Config` field of the same name does.

    Attributes:
        heads: the number of query heads.
        key_value_heads: fewer than `heads` for grouped-query attention; 0 means as many.
        window: a token attends only to tokens fewer than this many positions away; 0 is no limit.
        rotary: gives self-attention rotary positions.
        relative: gives self-attention a relative position bias of its own.
        activation: the feed-forward network's activation function.

    Examples:
        >>> spec = BlockSpec(heads=4, key_value_heads=2, rotary=Rotary(), norm_placement="pre")
        >>> init_block(jax.random.key(0), 8, 16, spec)["self_attention"]["output"]["weight"].shape
        (8, 8)
    """

    heads: int
    key_value_heads: int = 0
    window: int = 0
    rotary: Rotary | None = None
    relative: RelativeBuckets | None = None
    query_key_norm: bool = False
    scale_attention: bool = True
    attention_scale: float = 0.0
    attention_soft_cap: float = 0.0
    activation: Activation = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm_placement: NormPlacement = "post"
    norm_type: NormType = "layer"
    norm_epsilon: float = 1e-5
    norm_bias: bool = True


def attention_spec(
    heads: int, groups: int = 0, scaled: bool = True, dropout_rate: float = 0.0, **others: Any
) -> BlockSpec:
    """For an attention that stands alone. Any norm on its queries and keys is an RMS norm."""
    return BlockSpec(
        heads=heads,
        key_value_heads=groups,
        scale_attention=scaled,
        attention_dropout=dropout_rate,
        norm_type="rms",
        norm_epsilon=1e-6,
        **others,
    )


def block_spec(config: Config, side: Side, layer: int = 0) -> BlockSpec:
    shape, window = config.stack(side), config.window(side, layer)
    has_own_bias = config.relative_bias_per_layer and "relative" in shape.positions
    rotary = Rotary(
        base=(window and config.rotary_window_base) or config.rotary_base,
        scaling=config.rotary_scaling,
        factor=config.rotary_factor,
        original_positions=config.rotary_original_positions,
        low_turns=config.rotary_low_turns,
        high_turns=config.rotary_high_turns,
        magnitude=config.rotary_magnitude,
    )
    return BlockSpec(
        heads=shape.heads,
        key_value_heads=shape.key_value_heads,
        window=window,
        rotary=rotary if shape.positions == "rotary" else None,
        relative=relative_buckets(config, side) if has_own_bias else None,
        query_key_norm=config.query_key_norm,
        scale_attention=config.scale_attention,
        attention_scale=config.attention_scale,
        attention_soft_cap=config.attention_soft_cap,
        activation=config.activation_function,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
        norm_placement=config.norm_placement,
        norm_type=config.norm_type,
        norm_epsilon=config.norm_epsilon,
        norm_bias=config.norm_bias,
    )


def relative_buckets(config: Config, side: Side) -> RelativeBuckets:
    return RelativeBuckets(config.relative_buckets, config.relative_max_distance, side == "encoder")
