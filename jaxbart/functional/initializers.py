"""Random parameters, for a whole model or for one of its blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbart.config import Config
from jaxbart.functional import params
from jaxbart.functional.block import BlockParams, BlockSpec
from jaxbart.functional.feed_forward import FeedForwardParams
from jaxbart.functional.multi_head import CrossAttentionParams, SelfAttentionParams
from jaxbart.functional.params import Parameter, Params, Spec


def init(config: Config, key: Array) -> Params:
    """A model's float32 parameters: normal weights of spread `config.init_std`, and zero biases.

    For example, `init(Config.preset("bart-base"), jax.random.key(0))`.
    """
    return _draw(params.parameter_spec(config), key, config.init_std)


def init_block(
    key: Array,
    width: int,
    hidden: int,
    spec: BlockSpec,
    *,
    reads_source: bool = False,
    gated: bool = False,
    use_bias: bool = True,
    std: float = 0.02,
) -> BlockParams:
    """Parameters for `block`. With `reads_source` it has cross-attention too."""
    layer = params.layer_spec(
        width,
        hidden,
        width,
        reads_source=reads_source,
        gated=gated,
        use_bias=use_bias,
        norm_type=spec.norm_type,
    )
    return _draw(layer, key, std)


def init_self_attention(
    key: Array, width: int, *, use_bias: bool = True, std: float = 0.02
) -> SelfAttentionParams:
    """Parameters for `self_attention`, with any number of heads that divides `width`."""
    return _draw(params.self_attention_spec(width, width, use_bias), key, std)


def init_cross_attention(
    key: Array, width: int, *, use_bias: bool = True, std: float = 0.02
) -> CrossAttentionParams:
    """Parameters for `project_memory` and `cross_attention`."""
    return _draw(params.cross_attention_spec(width, width, use_bias), key, std)


def init_feed_forward(
    key: Array,
    width: int,
    hidden: int,
    *,
    gated: bool = False,
    use_bias: bool = True,
    std: float = 0.02,
) -> FeedForwardParams:
    """Parameters for `feed_forward`."""
    return _draw(params.feed_forward_spec(width, hidden, gated, use_bias), key, std)


def initial_value(parameter: Parameter, key: Array | None, std: float) -> Array:
    """Only a parameter that begins as "normal" needs the key."""
    if parameter.initial == "normal" and key is not None:
        return std * jax.random.normal(key, parameter.shape, jnp.float32)
    return jnp.full(parameter.shape, parameter.initial == "ones", jnp.float32)


def _draw(spec: Spec, key: Array, std: float) -> Any:
    parameters, structure = jax.tree.flatten(spec)
    keys = jax.random.split(key, len(parameters))
    values = [initial_value(x, key, std) for x, key in zip(parameters, keys, strict=True)]
    return jax.tree.unflatten(structure, values)
