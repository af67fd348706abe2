"""Layer normalisation."""

from typing import TypedDict

from jax import lax
from jaxtyping import Array, Float


class NormParams(TypedDict):
    scale: Float[Array, " width"]
    bias: Float[Array, " width"]


def layer_norm(
    params: NormParams, x: Float[Array, "*rows width"], *, epsilon: float = 1e-5
) -> Float[Array, "*rows width"]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias. BART's epsilon is not Flax's 1e-6."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon) * params["scale"] + params["bias"]
