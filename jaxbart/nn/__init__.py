"""Thin Flax NNX modules over `jaxbart.functional`."""

from jaxbart.nn.bart import Bart
from jaxbart.nn.layers import Block, CrossAttention, FeedForward, LayerNorm, Linear, SelfAttention

__all__ = ["Bart", "Block", "CrossAttention", "FeedForward", "LayerNorm", "Linear", "SelfAttention"]
