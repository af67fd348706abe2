"""The Transformer as pure JAX functions. Parameters are plain dictionaries of arrays.

Nothing here imports Flax, and everything works under `jit`, `vmap` and `grad`.
"""

from jaxbart.functional.attention import attention_weights, scaled_dot_product_attention
from jaxbart.functional.block import BlockSpec, block
from jaxbart.functional.cache import KeyValues, append_to_cache, empty_cache
from jaxbart.functional.decoder import decoder_step, init_decoder_cache
from jaxbart.functional.dropout import dropout
from jaxbart.functional.feed_forward import feed_forward
from jaxbart.functional.initializers import (
    init,
    init_block,
    init_cross_attention,
    init_feed_forward,
    init_self_attention,
)
from jaxbart.functional.linear import Int8Matrix, embed, linear, quantize
from jaxbart.functional.masks import causal_mask, padding_mask
from jaxbart.functional.multi_head import cross_attention, project_memory, self_attention
from jaxbart.functional.norm import layer_norm, rms_norm
from jaxbart.functional.positions import (
    learned_positions,
    relative_position_bias,
    sinusoidal_positions,
)
from jaxbart.functional.transformer import encode, forward

__all__ = [
    "BlockSpec",
    "Int8Matrix",
    "KeyValues",
    "append_to_cache",
    "attention_weights",
    "block",
    "causal_mask",
    "cross_attention",
    "decoder_step",
    "dropout",
    "embed",
    "empty_cache",
    "encode",
    "feed_forward",
    "forward",
    "init",
    "init_block",
    "init_cross_attention",
    "init_decoder_cache",
    "init_feed_forward",
    "init_self_attention",
    "layer_norm",
    "learned_positions",
    "linear",
    "padding_mask",
    "project_memory",
    "quantize",
    "relative_position_bias",
    "rms_norm",
    "scaled_dot_product_attention",
    "self_attention",
    "sinusoidal_positions",
]
