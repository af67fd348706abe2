"""Score a finished sequence again, for the likeliest tokens at each place: decoding keeps none."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbart.engine.examples import Batch, Example
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer
from jaxbart.tasks.base.passes import run_passes
from jaxbart.tasks.base.runtime import Runtime

MOST_TOP_TOKENS = 20  # As in OpenAI's API.
_BATCH_SIZE = 4  # A row has logits for each of its tokens, which take much memory.


class Prediction(NamedTuple):
    log_prob: float  # Of the token that came next.
    top: list[tuple[int, float]]  # Ids and their log-probabilities, best first.


class TopTokens:
    """A task that gives a `Prediction` for each label of an example."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def prepare(self, input: Example, name: str) -> list[Example]:
        return [input]

    def run(self, items: Iterable[list[Example]]) -> Iterator[list[Prediction]]:
        for [example], [rows] in run_passes(self._runtime, _top_tokens, items, list, _BATCH_SIZE):
            yield [
                Prediction(log_probs[0], list(zip(map(int, ids[1:]), log_probs[1:], strict=True)))
                for ids, log_probs in rows[: len(example["labels"])].tolist()
            ]


def _top_tokens(model: Transformer, hidden: Array, batch: Batch, context: Context) -> Array:
    """For each place, the ids of its label and of the top tokens, and their log-probabilities."""
    log_probs = jax.nn.log_softmax(model.logits(hidden, context))
    _, best = jax.lax.top_k(log_probs, min(MOST_TOP_TOKENS, log_probs.shape[-1]))
    ids = jnp.concatenate([jnp.maximum(batch.labels, 0)[..., None], best], -1)
    # A readout gives one array, and float32 holds any token id exactly.
    return jnp.stack([ids.astype(jnp.float32), jnp.take_along_axis(log_probs, ids, -1)], -2)
