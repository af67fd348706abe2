"""The position-wise feed-forward network (Vaswani et al. 2017, section 3.3)."""

from functools import partial
from typing import NotRequired, TypedDict

from jaxtyping import Array, Float

from jaxbart.config import Activation
from jaxbart.errors import require_choice
from jaxbart.functional.activations import ACTIVATIONS
from jaxbart.functional.backend import PLAIN, Backend, Projection
from jaxbart.functional.dropout import dropout
from jaxbart.functional.linear import LinearParams


class FeedForwardParams(TypedDict):
    gate: NotRequired[LinearParams]
    expand: LinearParams
    contract: LinearParams


def apply_feed_forward(
    x: Float[Array, "*rows model"],
    *,
    expand: Projection,
    contract: Projection,
    gate: Projection | None,
    activation: Activation,
    dropout_rate: float,
    dropout_key: Array | None,
) -> Float[Array, "*rows model"]:
    require_choice("activation", activation, ACTIVATIONS)
    hidden = expand(x, activation) if gate is None else expand(x) * gate(x, activation)
    return contract(dropout(hidden, dropout_rate, dropout_key))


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

    With a gate, the hidden layer is activation(x W_gate) ⊙ x W₁ (Shazeer 2020). Dropout acts on
    the hidden layer, and only if there is a `dropout_key`.
    """
    return apply_feed_forward(
        x,
        expand=partial(backend.linear, params["expand"]),
        contract=partial(backend.linear, params["contract"]),
        gate=partial(backend.linear, params["gate"]) if "gate" in params else None,
        activation=activation,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
