"""Thin Flax NNX modules over `jaxbart.functional`."""

from jaxbart.nn.layers import (
    Block,
    CrossAttention,
    FeedForward,
    LayerNorm,
    Linear,
    RmsNorm,
    SelfAttention,
)
from jaxbart.nn.models import Bart, DecoderOnly, EncoderDecoder, EncoderOnly

__all__ = [
    "Bart",
    "Block",
    "CrossAttention",
    "DecoderOnly",
    "EncoderDecoder",
    "EncoderOnly",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "RmsNorm",
    "SelfAttention",
]
