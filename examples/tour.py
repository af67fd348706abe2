"""The adapter of docs/tour.md, with the function that builds its model in another process."""

import jax
from flax import nnx

from jaxbart import nn


class WithAdapter(nnx.Module):
    def __init__(self, inner, width, rngs):
        self.inner = inner
        self.adapter_down = nnx.Linear(width, 8, rngs=rngs)
        self.adapter_up = nnx.Linear(8, width, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x, **context):
        return self.inner(x, **context) + self.adapter_up(jax.nn.gelu(self.adapter_down(x)))


def build(config):
    module = nn.EncoderDecoder(config, rngs=nnx.Rngs(0))
    block = module.decoder.layers[-1]
    block.feed_forward = WithAdapter(block.feed_forward, config.d_model, nnx.Rngs(0))
    return module
