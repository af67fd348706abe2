"""The log-likelihood of a text, or of a target given its source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbart.config import Config
from jaxbart.engine.examples import IGNORED, Batch, Example, teacher_forced
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.functional.backend import Backend
from jaxbart.functional.checks import check_ids
from jaxbart.functional.heads import token_logits
from jaxbart.functional.params import Params
from jaxbart.tasks.passes import run_passes
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import (
    CUT_OR_REFUSE,
    Long,
    checked_pair,
    excess_to_cut,
    fitted,
    source_parts,
    words_of,
)
from jaxbart.tasks.task import checked_batch_size


@dataclass(frozen=True, kw_only=True)
class Likelihood:
    tokens: list[int]  # Those that were predicted, which a text's very first is not.
    log_probs: list[float]
    score: float  # Their sum.


class Scorer:
    def __init__(
        self,
        runtime: Runtime,
        *,
        task: str | None = None,
        long: Long = "error",
        batch_size: int = 4,
    ) -> None:
        runtime.require_head("score", "language")
        require_choice(
            "long", long, CUT_OR_REFUSE if runtime.config.has_encoder else get_args(Long)
        )
        self._runtime, self._long, self._batch_size = runtime, long, checked_batch_size(batch_size)
        self._prefix = runtime.source_prefix(task)

    def prepare(self, input: Any, name: str) -> list[Example]:
        runtime, tokenizer = self._runtime, self._runtime.tokenizer
        if isinstance(input, str) and runtime.config.has_encoder:
            raise JaxbartError(
                f"{name}: this model scores a target given a source; give both, as a pair or with "
                "--target-field, or use a model such as openai-community/gpt2."
            )
        source, text = None, input
        if not isinstance(input, str):
            source, text = checked_pair(input, name, "(source, target)")
        words = words_of(tokenizer.target, text, name)
        if source is not None and runtime.config.has_encoder:
            [ids] = source_parts(runtime, source, name, self._long, self._prefix)
            target = fitted(runtime, f"{name}'s target", self._long, words).ids
            return [teacher_forced(ids, target, runtime.settings.start_token)]
        given = tokenizer.wrap([] if source is None else words_of(tokenizer, source, name)).ids
        return self._windows(given + words, [IGNORED] * len(given) + words, name)

    def run(self, items: Iterable[list[Example]]) -> Iterator[Likelihood]:
        for examples, rows in run_passes(self._runtime, _log_probs, items, list, self._batch_size):
            scored = [
                (label, log_prob)
                for example, row in zip(examples, rows, strict=True)
                for label, log_prob in zip(example["labels"], row.tolist(), strict=False)
                if label != IGNORED
            ]
            log_probs = [log_prob for _, log_prob in scored]
            yield Likelihood(
                tokens=[x for x, _ in scored], log_probs=log_probs, score=sum(log_probs, 0.0)
            )

    def _windows(self, ids: list[int], labels: list[int], name: str) -> list[Example]:
        """With `long="chunk"`, consecutive windows, each of which begins with no context."""
        window, length = self._runtime.window, len(ids)
        if self._long != "chunk":
            length -= excess_to_cut(length, window, name, self._long)
        inputs, labels = ids[: length - 1], labels[1:length]
        examples: list[Example] = [
            {"target": inputs[start : start + window], "labels": labels[start : start + window]}
            for start in range(0, len(inputs), window)
        ]
        for example in examples:
            check_ids(np.asarray(example["target"]), self._runtime.config, name)
        return examples


def _log_probs(
    params: Params, config: Config, hidden: Array, batch: Batch, backend: Backend
) -> Array:
    logits = token_logits(params, config, hidden, backend)
    chosen = jnp.take_along_axis(logits, jnp.maximum(batch.labels, 0)[..., None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, -1)
