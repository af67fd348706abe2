"""Learning sentence vectors from pairs of texts that belong together."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from jaxbart.engine.examples import IGNORED, Batch, Example
from jaxbart.errors import JaxbartError
from jaxbart.functional.dropout import split_key
from jaxbart.functional.linear import einsum
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.sentence_transformers import MODULES_FILE, POOLINGS, Pooler
from jaxbart.hub.settings import Settings
from jaxbart.layers.tokens import Tokens
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.training.data import pipeline
from jaxbart.training.objectives.base import Objective
from jaxbart.training.recipe import Recipe
from jaxbart.training.step.criteria import cross_entropy
from jaxbart.training.step.learner import Learner, in_parts
from jaxbart.training.step.losses import Terms

_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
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


class Embed(Objective):
    """The same stack reads the source and the target. The pair has one label, which counts it."""

    head, shapes, names = "none", (("encoder",), ("decoder",)), ("source", None, "target")
    sees_whole_batch = True

    def __init__(self, recipe: Recipe, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, settings, tokenizer)
        self.embedding = settings.embedding or Pooler()
        self.limit = min(self.limit, self.embedding.max_length or self.limit)

    @classmethod
    def adapt(cls, recipe: Recipe, model: Checkpoint) -> Checkpoint:
        pooler = _pooler_to_train(recipe, model.settings)
        return replace(model, settings=replace(model.settings, embedding=pooler))

    @classmethod
    def batch_shape(
        cls, recipe: Recipe, sources: Sequence[pipeline.Source]
    ) -> pipeline.PackedShape:
        return pipeline.batch_shape(sources, recipe.batch_tokens, ["labels"])

    def embeddings(self, model: Learner, batch: Batch, key: Array | None) -> Pairs:
        embed = partial(embed_pairs, self.embedding)
        return in_parts(embed, model, batch, key, self.recipe.accumulate)

    def loss(self, model: Learner, batch: Batch, key: Array | None) -> tuple[Array, Terms]:
        """Each source must pick its own target by cosine similarity (Henderson et al. 2017)."""
        pairs, temperature = self.embeddings(model, batch, key), self.recipe.embed_temperature
        scores = einsum("sw,tw->st", pairs.sources, pairs.targets) / temperature
        scores = jnp.where(pairs.negatives | jnp.eye(len(scores), dtype=bool), scores, -1e9)
        labels = jnp.where(pairs.present, jnp.arange(len(scores)), IGNORED)
        losses, correct = cross_entropy(scores, labels, 0.0)
        count = pairs.present.sum().clip(min=1)
        return losses.sum() / count, {"accuracy": correct.sum() / count}

    def examples_of(self, *values: Any) -> Iterator[Example]:
        source, target = map(self._ids, values)
        if source and target:
            yield {"source": source, "target": target, "labels": [0]}

    def _ids(self, text: str) -> list[int] | None:
        if not text.strip():
            raise JaxbartError("one of its texts is blank; fill it in, or remove the row.")
        text = self.embedding.prompt + text
        ids = self.tokenizer.text_ids(text.lower() if self.embedding.lower_case else text)
        tokens = self._fitted(self.tokenizer, ids)
        return tokens.ids if tokens else None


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


def _pooler_to_train(recipe: Recipe, settings: Settings) -> Pooler:
    """The checkpoint's own pooling, or else the mean. Its files are sentence-transformers'."""
    embedding = settings.embedding or _mean_pooling(settings.config.d_model)
    if embedding.fault:
        raise JaxbartError(embedding.fault)
    if embedding.prompt and not embedding.pools_prompt:
        raise JaxbartError("jaxbart cannot pool without the prompt; set include_prompt to true.")
    length = embedding.max_length or settings.config.max_position_embeddings
    length = max(length, recipe.max_length or 0)
    if length == embedding.max_length:
        return embedding
    stored = {"max_seq_length": length, "do_lower_case": embedding.lower_case}
    files = {**embedding.files, "sentence_bert_config.json": _json(stored)}
    return replace(embedding, max_length=length, files=files)


def _mean_pooling(width: int) -> Pooler:
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(_MODULES.items())
    ]
    pooling = {"word_embedding_dimension": width, POOLINGS["mean"][1]: True}
    files = {MODULES_FILE: _json(modules), "1_Pooling/config.json": _json(pooling)}
    return Pooler(normalize=True, files=files)


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()
