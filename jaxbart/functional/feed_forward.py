"""The position-wise feed-forward network (Vaswani et al. 2017, section 3.3)."""

import math
from collections.abc import Callable
from typing import NotRequired, TypedDict

import jax
from jaxtyping import Array, Float

from jaxbart.config import Activation
from jaxbart.errors import require_choice
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.dropout import dropout
from jaxbart.functional.linear import LinearParams


class FeedForwardParams(TypedDict):
    gate: NotRequired[LinearParams]
    expand: LinearParams
    contract: LinearParams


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


def feed_forward(
    params: FeedForwardParams,
    x: Float[Array, "*rows model"],
    *,
    activation: Activation = "gelu",
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*rows model"]:
    """FFN(x) = activation(x W₁ + b₁) W₂ + b₂.

    With a gate, the hidden layer is activation(x W_gate) ⊙ x W₁ (Shazeer 2020).
    """
    require_choice("activation", activation, ACTIVATIONS)
    activate, hidden = ACTIVATIONS[activation], backend.linear(params["expand"], x)
    if "gate" in params:
        hidden *= activate(backend.linear(params["gate"], x))
    else:
        hidden = activate(hidden)
    return backend.linear(params["contract"], dropout(hidden, dropout_rate, dropout_key))
