"""Layer normalisation, and its root-mean-square form."""

from typing import NotRequired, TypedDict

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class NormParams(TypedDict):
    scale: Float[Array, " width"]
    bias: NotRequired[Float[Array, " width"]]


def layer_norm(
    params: NormParams, x: Float[Array, "*rows width"], *, epsilon: float = 1e-5
) -> Float[Array, "*rows width"]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias. BART's epsilon is not Flax's 1e-6."""
    x = _at_least_float32(x)
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon) * params["scale"] + params["bias"]


def rms_norm(
    params: NormParams, x: Float[Array, "*rows width"], *, epsilon: float = 1e-6
) -> Float[Array, "*rows width"]:
    """x / sqrt(mean(x²) + epsilon) * scale: T5's, with no centring and no bias."""
    x = _at_least_float32(x)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * params["scale"]


def _at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
