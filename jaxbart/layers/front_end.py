"""What an encoder has in the place of an embedding, if its source is frames and not tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbart.config import CONVOLUTION_WIDTH, Config
from jaxbart.functional.params import Params
from jaxbart.layers.base import Child, Layer, pytree
from jaxbart.layers.basic import Linear, project
from jaxbart.layers.context import Context


@pytree
class FrontEnd(Layer):
    """Has a `projection` of each frame, or else the convolutions `conv1`, `conv2` and so on."""

    projection: Child | None = None

    def __init__(self, params: Params, config: Config) -> None:
        super().__init__(**{name: Linear(part) for name, part in params.items()})
        self.strides, self.activation = config.source_strides, config.activation_function

    def __call__(
        self,
        frames: Float[Array, "*batch frames features"],
        present: Bool[Array, "*batch length"] | None = None,
        context: Context | None = None,
    ) -> Float[Array, "*batch length model"]:
        """A vector for each position. Frames at positions that are not `present` count as zeros."""
        x, context = frames, Context.of(self, frames, context)
        if self.projection:
            return project(self.projection, x, context)
        for number, stride in enumerate(self.strides, 1):
            if present is not None:
                x = x * jnp.repeat(present, x.shape[-2] // present.shape[-1], -1)[..., None]
            convolution = getattr(self, f"conv{number}")
            x = project(convolution, _neighbourhoods(x, stride), context, self.activation)
        return x


def _neighbourhoods(x: Array, stride: int) -> Array:
    """With its neighbours beside each frame, a convolution is a linear layer, with its kernels."""
    frames, reach = x.shape[-2], CONVOLUTION_WIDTH // 2
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(reach, reach), (0, 0)])
    shifted = [padded[..., i : i + frames : stride, :] for i in range(CONVOLUTION_WIDTH)]
    return jnp.concatenate(shifted, -1)
