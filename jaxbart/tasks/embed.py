"""One vector for each text, pooled from the encoder's final states, or else the decoder's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float

from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError, require
from jaxbart.hub.sentence_transformers import Pooler
from jaxbart.tasks.base.arguments import EmbedArguments, with_defaults
from jaxbart.tasks.base.passes import hidden_states, run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import (
    checked_text,
    excess_to_cut,
    fitted,
    ids_of,
    source_parts,
)


class Embedder:
    def __init__(self, runtime: Runtime, **given: Unpack[EmbedArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(EmbedArguments, given)
        self._steps = _chosen(runtime.settings.embedding or Pooler(), self._settings)
        self._long = self._settings["long"] or "error"

    @property
    def width(self) -> int:
        return self._steps.width(self._runtime.config.first_stack.width)

    def prepare(self, input: Any, name: str) -> list[Example]:
        if isinstance(input, str):
            ids = self._ids(self._steps.prompt + checked_text(input, name), name)
        else:
            [ids] = source_parts(self._runtime, input, name, self._long)
        return [{"source" if self._runtime.config.has_encoder else "target": ids}]

    def run(self, items: Iterable[list[Example]]) -> Iterator[Float[np.ndarray, " width"]]:
        found = run_passes(
            self._runtime, hidden_states, items, list, self._settings["batch_size"], self._pool
        )
        return (vector for _, [vector] in found)

    def _pool(self, states: Float[np.ndarray, "token model"]) -> Float[np.ndarray, " width"]:
        vector = np.concatenate([_POOL[name](states) for name in self._steps.poolings])
        for layer in self._steps.dense:
            vector = layer(vector)
        vector = (_unit(vector) if self._steps.normalize else vector)[: self.width]
        return _unit(vector) if self._settings["normalize"] else vector

    def _ids(self, text: str, name: str) -> list[int]:
        runtime, steps = self._runtime, self._steps
        ids = ids_of(runtime, text.lower() if steps.lower_case else text, name, self._long)
        length, cuts_start = len(runtime.tokenizer.wrap(ids).ids), runtime.tokenizer.cuts_start
        if steps.max_length:
            limit, end = min(steps.max_length, runtime.window), "first" if cuts_start else "last"
            excess = excess_to_cut(length, limit, name, self._long, end)
            ids = ids[excess:] if cuts_start else ids[: len(ids) - excess]
        return fitted(runtime, name, self._long, ids).ids


def _chosen(steps: Pooler, given: EmbedArguments) -> Pooler:
    """The checkpoint's settings, with the caller's in their place."""
    pooling, normalize, prompt = given["pooling"], given["normalize"], given["prompt"]
    if pooling is not None:
        if steps.poolings != (pooling,):
            steps = replace(steps, poolings=(pooling,), dense=())
    elif steps.fault:
        raise JaxbartError(f"{steps.fault} To pool the hidden states alone, set pooling.")
    if normalize is not None:
        steps = replace(steps, normalize=bool(normalize))
    if prompt is not None:
        require(isinstance(prompt, str), "prompt", prompt, "text")
        steps = replace(steps, prompt=prompt)
    if steps.prompt and not steps.pools_prompt:
        raise JaxbartError(
            "The checkpoint's pooling sets include_prompt to false, which jaxbart does not "
            'implement; pass prompt="" to embed without a prompt.'
        )
    return steps


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(vector @ vector) ** 0.5, 1e-12)


# Each takes one text's final hidden states, of shape [token, model].
_POOL: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "first": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.sum(0) / len(states),
    "root_mean": lambda states: states.sum(0) / len(states) ** 0.5,
    "weighted_mean": lambda states: np.average(
        states, 0, np.arange(1, len(states) + 1, dtype=states.dtype)
    ),
    "last": lambda states: states[-1],
}
