"""Learning sentence vectors from pairs of texts that belong together."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxtyping import Array

from jaxbart.engine.examples import Batch, Example
from jaxbart.errors import JaxbartError
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.sentence_transformers import MODULES_FILE, POOLINGS, Pooler
from jaxbart.hub.settings import Settings
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.training.data import pipeline
from jaxbart.training.objectives.base import Objective
from jaxbart.training.recipe import Recipe
from jaxbart.training.step import contrastive
from jaxbart.training.step.learner import Learner, in_parts
from jaxbart.training.step.losses import Terms

_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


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

    def embeddings(self, model: Learner, batch: Batch, key: Array | None) -> contrastive.Pairs:
        embed = partial(contrastive.embed_pairs, self.embedding)
        return in_parts(embed, model, batch, key, self.recipe.accumulate)

    def loss(self, model: Learner, batch: Batch, key: Array | None) -> tuple[Array, Terms]:
        return contrastive.loss(self.embeddings(model, batch, key), self.recipe.embed_temperature)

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
