"""Layer normalisation, and its root-mean-square form."""

from typing import NotRequired, TypedDict

from jax import lax
from jaxtyping import Array, Float


class NormParams(TypedDict):
    scale: Float[Array, " width"]
    bias: NotRequired[Float[Array, " width"]]


def layer_norm(
    params: NormParams, x: Float[Array, "*rows width"], *, epsilon: float = 1e-5
) -> Float[Array, "*rows width"]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias. BART's epsilon is not Flax's 1e-6."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon) * params["scale"] + params["bias"]


def rms_norm(
    params: NormParams, x: Float[Array, "*rows width"], *, epsilon: float = 1e-6
) -> Float[Array, "*rows width"]:
    """x / sqrt(mean(x²) + epsilon) * scale: T5's, with no centring and no bias."""
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * params["scale"]
