"""Sentence vectors from packed rows, and the loss with in-batch negatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from jaxbart.engine.examples import IGNORED, Batch
from jaxbart.functional.dropout import split_key
from jaxbart.functional.linear import einsum
from jaxbart.hub.sentence_transformers import Pooler
from jaxbart.layers.tokens import Tokens
from jaxbart.training.step.criteria import cross_entropy
from jaxbart.training.step.learner import Learner
from jaxbart.training.step.losses import Terms

_ACTIVATIONS = {"Tanh": jnp.tanh, "ReLU": jax.nn.relu, "Identity": lambda x: x}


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


def embed_pairs(pooler: Pooler, model: Learner, batch: Batch, key: Array | None) -> Pairs:
    """`batch.labels` has an entry for each pair that a row could hold."""
    numbers, vectors, hashes = jnp.arange(1, batch.labels.shape[-1] + 1), [], []
    for tokens, own_key in zip((batch.source, batch.target), split_key(key, 2), strict=True):
        one = batch._replace(target=tokens)
        members = one.last.examples[:, None] == numbers[:, None]
        vectors.append(_vectors(jnp.float32(model.hidden_states(one, own_key)), members, pooler))
        hashes.append(_text_hashes(one.last, members))
    sources, targets = (x.reshape(-1, x.shape[-1]) for x in vectors)
    present = (batch.labels != IGNORED).ravel()
    return Pairs(sources, targets, present, jnp.stack(hashes, -1).reshape(-1, 2))


def loss(pairs: Pairs, temperature: float) -> tuple[Array, Terms]:
    """Each source must pick its own target by cosine similarity (Henderson et al. 2017)."""
    scores = einsum("sw,tw->st", pairs.sources, pairs.targets) / temperature
    scores = jnp.where(pairs.negatives | jnp.eye(len(scores), dtype=bool), scores, -1e9)
    labels = jnp.where(pairs.present, jnp.arange(len(scores)), IGNORED)
    losses, correct = cross_entropy(scores, labels, 0.0)
    count = pairs.present.sum().clip(min=1)
    return losses.sum() / count, {"accuracy": correct.sum() / count}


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
