"""The feed-forward network's non-linearities, by the names that checkpoints give them."""

import math
from collections.abc import Callable

import jax
from jaxtyping import Array

from jaxbart.config import Activation


def gelu(x: Array) -> Array:
    """x Φ(x). This is BART's; `jax.nn.gelu` defaults to an approximation, `gelu_new` below."""
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def activate(x: Array, activation: Activation | None) -> Array:
    return x if activation is None else ACTIVATIONS[activation](x)
