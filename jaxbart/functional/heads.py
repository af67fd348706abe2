"""From final hidden states to what a task needs: scores for tokens, labels or a span's ends."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.dropout import dropout
from jaxbart.functional.feed_forward import ACTIVATIONS
from jaxbart.functional.linear import linear
from jaxbart.functional.params import Params
from jaxbart.functional.stack import block_spec


@jax.named_scope("vocabulary")
def token_logits(
    params: Params, config: Config, hidden: Float[Array, "*rows model"], backend: Backend = PLAIN
) -> Float[Array, "*rows vocab"]:
    if config.head == "masked-language":
        head = params["head"]
        hidden = ACTIVATIONS[config.activation_function](backend.linear(head["dense"], hidden))
        hidden = block_spec(config, "encoder").normalize(head["norm"], hidden)
    if config.scale_output:
        hidden /= math.sqrt(config.d_model)
    return backend.linear(params.get("output", params["embedding"]), hidden)


def label_logits(
    params: Params,
    config: Config,
    hidden: Float[Array, "*rows model"],
    dropout_key: Array | None = None,
) -> Float[Array, "*rows label"]:
    activate = jnp.tanh if config.classifier_activation == "tanh" else jax.nn.relu
    pooled = activate(linear(params["head"]["dense"], hidden))
    return linear(params["head"]["output"], dropout(pooled, config.dropout, dropout_key))


def span_logits(params: Params, hidden: Float[Array, "*rows model"]) -> Float[Array, "*rows 2"]:
    """How likely each token is to be an answer's first, and its last."""
    return linear(params["head"]["output"], hidden)


def summary_position(config: Config, lengths: Any) -> Any:
    """The token that stands for a whole text: a decoder's last, which saw it all, or the first."""
    return lengths - 1 if config.has_decoder else 0 * lengths
