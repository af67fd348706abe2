"""Word alignments from cross-attention, by one more forward pass over a finished output."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Float

from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.compiling import Program
from jaxbart.engine.examples import Batch, Example, pad_examples
from jaxbart.engine.weights import FlatModel
from jaxbart.errors import JaxbartError
from jaxbart.layers.context import Observer
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import source_parts
from jaxbart.tasks.generating.results import Link, Result
from jaxbart.tasks.generating.rounds import Round
from jaxbart.tasks.generation import Generation, TaskInRounds
from jaxbart.tokenize.markup import LETTER
from jaxbart.tokenize.offsets import Span, token_offsets

# In scripts without spaces each character is a word. So is a punctuation mark, and `[1]`.
_WORD = regex.compile(rf"{LETTER}+|\[\d+\]|(?=\S)\X")
_SHORTEST_PADDING = 64


class WordWeights(NamedTuple):
    source: list[Span]
    output: list[Span]
    weights: Float[np.ndarray, "output source"]  # Each row sums to 1.

    def links(self) -> tuple[Link, ...]:
        best: list[int] = self.weights.argmax(-1).tolist() if self.source else []
        return tuple(Link(self.source[i], word) for i, word in zip(best, self.output, strict=False))


def word_weights(runtime: Runtime, generation: Generation, source: str, output: str) -> WordWeights:
    """How far each word of `output` comes from each word of `source`."""
    tokenizer, options, prefix = runtime.tokenizer, generation.options, generation.source_prefix
    source_ids = tokenizer.text_ids(prefix + source, warn=False)[
        : tokenizer.text_limit(runtime.window)
    ]
    wrapped = tokenizer.wrap(source_ids)
    prompt = [*options.prompt, *[options.forced_bos_token_id or 0] * options.forces_bos]
    output_ids = tokenizer.target.text_ids(output, warn=False)[: runtime.window - len(prompt)]
    example: Example = {"source": wrapped.ids, "target": prompt + output_ids}
    length = max(map(len, example.values()))
    lengths = dict.fromkeys(example, power_of_two_bucket(length, _SHORTEST_PADDING, runtime.window))
    batch = pad_examples([example], 1, lengths)
    by_token = np.asarray(_token_weights(runtime.replicas(1)[0].flat, batch))
    by_token = by_token[len(prompt) - 1 :, wrapped.last_start :][
        : len(output_ids), : len(source_ids)
    ]

    source_words, output_words = ([x.span() for x in _WORD.finditer(y)] for y in (source, output))
    source_tokens = np.array(token_offsets(tokenizer, prefix + source, source_ids)) - len(prefix)
    output_tokens = token_offsets(tokenizer.target, output, output_ids)
    weights = _overlaps(output_words, output_tokens) @ by_token
    weights = weights @ _overlaps(source_words, source_tokens).T + 1e-20
    return WordWeights(source_words, output_words, weights / weights.sum(-1, keepdims=True))


def _overlaps(words: Sequence[Span], tokens: Any) -> Float[np.ndarray, "word token"]:
    ours, theirs = np.reshape(words, (-1, 1, 2)), np.reshape(tokens, (1, -1, 2))
    return ((ours[..., 0] < theirs[..., 1]) & (theirs[..., 0] < ours[..., 1])).astype(np.float32)


@Program
def _token_weights(flat: FlatModel, batch: Batch) -> Float[Array, "target source"]:
    """Row `i` is for the token at position `i + 1`.

    Late layers look at the source of the token that they are about to predict, and early ones at
    that of the token that they have just read (Chen et al. 2020). A link needs both to agree.
    """
    model, observer = flat.unflatten(), Observer(wants_attention=True)
    model.final_states(batch.source, batch.target, model.new_context(observer=observer))
    observer.require_everything(model.config)
    layers = jnp.concatenate(observer.attention["cross"], dtype=jnp.float32).mean(1)
    early, late = layers[: -(-len(layers) // 3)], layers[len(layers) // 2 :]
    return early.mean(0)[1:] * late.mean(0)[:-1]


class Aligning(TaskInRounds[tuple[str, Any]]):
    """A task whose results also have their `alignment`."""

    def __init__(self, runtime: Runtime, task: TaskInRounds[Any], first_number: int = 0) -> None:
        if not runtime.config.has_encoder:
            raise JaxbartError("This model has no cross-attention to align by; leave out align.")
        self._runtime, self._task, self.generation = runtime, task, task.generation
        self._numbers = itertools.count(first_number)

    def prepare(self, input: Any, name: str) -> tuple[str, Any]:
        if not isinstance(input, str):
            raise JaxbartError(f"{name} is not text, so it has no words; leave out align.")
        prefix = self.generation.source_prefix
        if len(source_parts(self._runtime, input, name, "chunk", prefix)) > 1:
            raise JaxbartError(
                f"{name} is over the model's maximum length; shorten it, or leave out align."
            )
        return input, self._task.prepare(input, name)

    def first_round(self, item: tuple[str, Any], number: int) -> Round:
        return self._task.first_round(item[1], number).finished_by(partial(self._aligned, item[0]))

    def _aligned(self, source: str, result: Result) -> Result:
        links = word_weights(self._runtime, self.generation, source, result.text).links()
        others = tuple(self._aligned(source, other) for other in result.alternatives)
        return replace(result, alignment=links, alternatives=others)
