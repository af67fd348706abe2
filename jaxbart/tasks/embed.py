"""One vector for each text, pooled from the encoder's final states, or else the decoder's."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.engine.examples import Batch, Example
from jaxbart.errors import require_choice
from jaxbart.functional.params import Params
from jaxbart.tasks.passes import run_passes
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import CUT_OR_REFUSE, Long, fitted, words_of
from jaxbart.tasks.task import checked_batch_size

Pooling = Literal["mean", "first", "last"]


class Embedder:
    def __init__(
        self,
        runtime: Runtime,
        *,
        pooling: Pooling = "mean",
        normalize: bool = False,
        long: Long = "error",
        batch_size: int = 16,
    ) -> None:
        require_choice("pooling", pooling, get_args(Pooling))
        require_choice("long", long, CUT_OR_REFUSE)
        self._runtime, self._long, self._batch_size = runtime, long, checked_batch_size(batch_size)
        self._pooling, self._normalize = get_args(Pooling).index(pooling), normalize

    def prepare(self, input: Any, name: str) -> list[Example]:
        runtime = self._runtime
        tokens = fitted(runtime, name, self._long, words_of(runtime.tokenizer, input, name))
        return [{"source" if runtime.config.has_encoder else "target": tokens.ids}]

    def run(self, items: Iterable[list[Example]]) -> Iterator[Float[np.ndarray, " model"]]:
        for _, [pooled] in run_passes(self._runtime, _every_pooling, items, list, self._batch_size):
            vector = pooled[self._pooling]
            yield vector / max(np.linalg.norm(vector), 1e-12) if self._normalize else vector


def _every_pooling(params: Params, config: Config, hidden: Array, batch: Batch, _: Any) -> Array:
    present = batch.last.present
    lengths = jnp.maximum(present.sum(-1), 1)
    mean = jnp.where(present[..., None], hidden, 0).sum(1) / lengths[:, None]
    return jnp.stack([mean, hidden[:, 0], hidden[jnp.arange(len(hidden)), lengths - 1]], axis=1)
