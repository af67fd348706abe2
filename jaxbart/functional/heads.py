"""From final hidden states to what a task needs: scores for tokens, labels or a span's ends."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.dropout import dropout
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.network import Weights, network_of


def head_logits(
    params: Weights,
    config: Config,
    hidden: Float[Array, "*rows model"],
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*rows out"]:
    """The logits of whichever head the config names, for each row."""
    if config.scores_tokens:
        return token_logits(params, config, hidden, backend)
    return label_logits(params, config, hidden, dropout_key)


@on_any_mesh
@jax.named_scope("vocabulary")
def token_logits(
    params: Weights, config: Config, hidden: Float[Array, "*rows model"], backend: Backend = PLAIN
) -> Float[Array, "*rows vocab"]:
    head = network_of(params, config).head(replace(backend, gives_logits=True))
    if head.dense and head.norm:
        hidden = head.norm(head.dense(hidden, config.activation_function))
    if config.scale_output:
        hidden /= math.sqrt(config.d_model)
    return head.output(hidden)


@on_any_mesh
def label_logits(
    params: Weights,
    config: Config,
    hidden: Float[Array, "*rows model"],
    dropout_key: Array | None = None,
) -> Float[Array, "*rows label"]:
    """For a text or each of its tokens. A span's two labels are being its first, and its last."""
    head = network_of(params, config).head(PLAIN)
    if head.dense:
        activate = jnp.tanh if config.classifier_activation == "tanh" else jax.nn.relu
        hidden = activate(head.dense(hidden))
    return head.output(dropout(hidden, 0 if config.head == "span" else config.dropout, dropout_key))


def summary_position(config: Config, lengths: Any) -> Any:
    """The token that stands for a whole text: a decoder's last, which saw it all, or the first."""
    return lengths - 1 if config.has_decoder else 0 * lengths
