"""Sentence vectors from packed rows, and the loss with in-batch negatives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from jaxbart.engine.examples import IGNORED, Batch
from jaxbart.functional.dropout import split_key
from jaxbart.functional.linear import einsum
from jaxbart.hub.sentence_transformers import Pooler
from jaxbart.layers.context import Context
from jaxbart.layers.tokens import Tokens
from jaxbart.layers.transformer import Transformer
from jaxbart.training.step.criteria import cross_entropy
from jaxbart.training.step.losses import Totals

_ACTIVATIONS = {"Tanh": jnp.tanh, "ReLU": jax.nn.relu, "Identity": lambda x: x}


@dataclass(frozen=True)
class Contrast:
    """How the task `embed` pools, and into how many `parts` it splits a batch to save memory."""

    embedding: Pooler
    temperature: float
    parts: int = 1


class Pairs(NamedTuple):
    """The vectors of a batch. Only the pairs that are `present` hold texts."""

    sources: Float[Array, "pair width"]
    targets: Float[Array, "pair width"]
    present: Bool[Array, " pair"]
    text_hashes: UInt32[Array, "pair 2"]

    @property
    def negatives(self) -> Bool[Array, "pair pair"]:
        """Whether target j is wrong for source i: their pairs have neither text in common."""
        differ = (self.text_hashes[:, None] != self.text_hashes).all(-1)
        return differ & self.present[:, None] & self.present


def embed_pairs(model: Transformer, batch: Batch, context: Context, contrast: Contrast) -> Pairs:
    """`batch.labels` has an entry for each pair that a row could hold."""
    assert batch.source
    assert batch.target
    numbers, vectors, hashes = jnp.arange(1, batch.labels.shape[-1] + 1), [], []
    keys = split_key(context.dropout_key, 2)
    for tokens, key in zip((batch.source, batch.target), keys, strict=True):
        source, target = (tokens, None) if model.config.has_encoder else (None, tokens)
        hidden = jnp.float32(model.final_states(source, target, replace(context, dropout_key=key)))
        members = tokens.examples[:, None] == numbers[:, None]
        vectors.append(_vectors(hidden, members, contrast.embedding))
        hashes.append(_text_hashes(tokens, members))
    sources, targets = (x.reshape(-1, x.shape[-1]) for x in vectors)
    present = (batch.labels != IGNORED).ravel()
    return Pairs(sources, targets, present, jnp.stack(hashes, -1).reshape(-1, 2))


def totals(pairs: Pairs, temperature: float) -> Totals:
    """Each source must pick its own target by cosine similarity (Henderson et al. 2017)."""
    scores = einsum("sw,tw->st", pairs.sources, pairs.targets) / temperature
    scores = jnp.where(pairs.negatives | jnp.eye(len(scores), dtype=bool), scores, -1e9)
    labels = jnp.where(pairs.present, jnp.arange(len(scores)), IGNORED)
    losses, correct = cross_entropy(scores, labels, 0.0)
    return Totals(losses.sum(), *(x.sum(dtype=jnp.float32) for x in (correct, pairs.present)))


def _vectors(
    hidden: Float[Array, "rows length model"],
    members: Bool[Array, "rows pair length"],
    embedding: Pooler,
) -> Float[Array, "rows pair width"]:
    """What `model.embed` gives for each text, scaled to length 1."""
    lengths = members.sum(-1, keepdims=True).clip(min=1)
    places = members.cumsum(-1) * members  # From 1 within each text.
    weights = {
        "first": places == 1,
        "last": places == lengths,
        "mean": members / lengths,
        "root_mean": members / jnp.sqrt(lengths),
        "weighted_mean": places / (lengths * (lengths + 1) / 2),
    }

    def pooled(kind: str) -> Array:
        if kind == "max":
            return jnp.where(members[..., None], hidden[:, None], hidden.min() - 1).max(2)
        return einsum("rpl,rlm->rpm", jnp.float32(weights[kind]), hidden)

    vectors = jnp.concatenate(list(map(pooled, embedding.poolings)), -1)
    for layer in embedding.dense:
        vectors = einsum("rpi,oi->rpo", vectors, jnp.asarray(layer.weight)) + layer.bias
        vectors = _ACTIVATIONS[layer.activation](vectors)
    vectors = vectors[..., : embedding.max_width]
    return vectors * jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)


def _text_hashes(tokens: Tokens, members: Bool[Array, "rows pair length"]) -> Array:
    """Equal texts get equal numbers, wherever they lie in their rows."""
    mixed = jnp.uint32(tokens.ids) * 0x1E3779B1 + jnp.uint32(tokens.positions + 1) * 0x05EBCA77
    mixed = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D
    return (members * (mixed ^ (mixed >> 12))[:, None]).sum(-1)
