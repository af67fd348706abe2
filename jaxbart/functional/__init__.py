"""The Transformer as pure JAX functions. Parameters are plain dictionaries of arrays.

Nothing here imports Flax, and everything works under `jit`, `vmap` and `grad`.
"""

from typing import TYPE_CHECKING, Any

from jaxbart.functional.attention import (
    attention_weights,
    grouped_query_attention,
    scaled_dot_product_attention,
    soft_cap,
)
from jaxbart.functional.audio import log_mel
from jaxbart.functional.cache import KeyValues, append_to_cache, empty_cache
from jaxbart.functional.dropout import dropout
from jaxbart.functional.initializers import (
    init,
    init_block,
    init_cross_attention,
    init_feed_forward,
    init_self_attention,
)
from jaxbart.functional.int8 import Int8Matrix, quantize
from jaxbart.functional.linear import embed, linear
from jaxbart.functional.masks import causal_mask, padding_mask, sliding_window_mask
from jaxbart.functional.norm import layer_norm, rms_norm
from jaxbart.functional.positions import (
    learned_positions,
    relative_position_bias,
    sinusoidal_positions,
)
from jaxbart.functional.rotary import Rotary, rotary_positions
from jaxbart.functional.spec import BlockSpec

if TYPE_CHECKING:
    from jaxbart.layers.decoder import cached_decoder
    from jaxbart.layers.functions import (
        block,
        cross_attention,
        decoder_step,
        encode,
        feed_forward,
        forward,
        init_decoder_cache,
        project_memory,
        self_attention,
    )
    from jaxbart.layers.recurrence import recurrence

__all__ = [
    "BlockSpec",
    "Int8Matrix",
    "KeyValues",
    "Rotary",
    "append_to_cache",
    "attention_weights",
    "block",
    "cached_decoder",
    "causal_mask",
    "cross_attention",
    "decoder_step",
    "dropout",
    "embed",
    "empty_cache",
    "encode",
    "feed_forward",
    "forward",
    "grouped_query_attention",
    "init",
    "init_block",
    "init_cross_attention",
    "init_decoder_cache",
    "init_feed_forward",
    "init_self_attention",
    "layer_norm",
    "learned_positions",
    "linear",
    "log_mel",
    "padding_mask",
    "project_memory",
    "quantize",
    "recurrence",
    "relative_position_bias",
    "rms_norm",
    "rotary_positions",
    "scaled_dot_product_attention",
    "self_attention",
    "sinusoidal_positions",
    "sliding_window_mask",
    "soft_cap",
]


def __getattr__(name: str) -> Any:
    """Functions that run whole layers are built on the equations here, so they load late."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxbart.functional' has no attribute {name!r}")
    from jaxbart.layers import decoder, functions, recurrence

    return getattr({"cached_decoder": decoder, "recurrence": recurrence}.get(name, functions), name)
