"""Fill each mask in a text: with one token for encoders like BERT, and with a span for BART."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxbart.decoding.options import MOST_BEAMS
from jaxbart.engine.compiling import Program
from jaxbart.engine.weights import FlatModel
from jaxbart.errors import JaxbartError, blamed_on, require_integer
from jaxbart.tasks.base.arguments import FillMaskArguments, with_defaults
from jaxbart.tasks.base.passes import hidden_states, run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import checked_text, overflowing_sample
from jaxbart.tasks.generating.infill import Guesses, longest_output, search_spans
from jaxbart.tokenize.tokenizer import MASKS, Tokenizer


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One way to fill a mask.

    Attributes:
        token: the text of the token or span.
        score: its probability.
        ids: its token ids.
    """

    token: str
    score: float
    ids: list[int]


@dataclass(frozen=True, kw_only=True)
class Filling:
    """The result of `Model.fill_mask`.

    Attributes:
        text: the input, with the best candidate in place of each mask.
        masks: the candidates for each mask, best first.
    """

    text: str
    masks: list[list[Candidate]]

    @property
    def candidates(self) -> list[Candidate]:
        """The candidates for the first mask."""
        return self.masks[0]


class Masked(NamedTuple):
    text: str
    ids: list[int]


class MaskFiller:
    def __init__(self, runtime: Runtime, **given: Unpack[FillMaskArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(FillMaskArguments, given)
        runtime.require_head("fill-mask", "masked-language", "language")
        mask_id, config = runtime.tokenizer.mask_id, runtime.config
        if mask_id is None or mask_id >= config.vocab_size or not config.has_encoder:
            raise JaxbartError(
                "This checkpoint has no trained mask token; use one such as "
                "FacebookAI/roberta-base, or facebook/bart-base for spans."
            )
        self._mask_id, self._top_k = mask_id, self._settings["top_k"]
        require_integer("top_k", self._top_k, 1, min(MOST_BEAMS, config.vocab_size))
        spellings = "|".join(map(re.escape, (*MASKS, runtime.tokenizer.name(mask_id))))
        self._mask = re.compile(rf"(?<!\s)(\s*)(?:{spellings})")  # With the spaces before the mask.

    def prepare(self, input: Any, name: str) -> Masked:
        tokenizer, window = self._runtime.tokenizer, self._runtime.window
        texts = self._mask.split(checked_text(input, name))[::2]
        with blamed_on(name):
            if any(overflowing_sample(self._runtime, text) for text in texts):
                raise JaxbartError(f"its {len(input):,} characters are far too many; shorten it.")
            first, *others = map(tokenizer.text_ids, texts)
        if not others:
            raise JaxbartError(f"{name} has no mask; put <mask> where a word is missing.")
        if self._runtime.config.has_decoder and not all(others[:-1]):
            raise JaxbartError(
                f"{name} has two masks in a row; for this model one stands for a span."
            )
        ids = tokenizer.wrap(first + [id for text in others for id in (self._mask_id, *text)]).ids
        length = (
            longest_output(ids, self._mask_id) if self._runtime.config.has_decoder else len(ids)
        )
        if length > window:
            raise JaxbartError(
                f"{name} needs {length:,} tokens, and the model has {window:,}; shorten it."
            )
        return Masked(input, ids)

    def run(self, items: Iterable[Masked]) -> Iterator[Filling]:
        ahead, behind = itertools.tee(items)
        fill = search_spans if self._runtime.config.has_decoder else _rank_tokens
        found = fill(
            self._runtime,
            (item.ids for item in ahead),
            self._mask_id,
            self._top_k,
            self._settings["batch_size"],
        )
        for item, guesses in zip(behind, found, strict=True):
            masks = list(map(self._candidates, guesses))
            yield Filling(text=self.filled(item.text, masks), masks=masks)

    def _candidates(self, guesses: Guesses) -> list[Candidate]:
        tokenizer = self._runtime.tokenizer
        return [
            Candidate(
                token=tokenizer.decode(ids).strip() or "".join(map(tokenizer.name, ids)),
                score=guesses[ids],
                ids=list(ids),
            )
            for ids in sorted(guesses, key=lambda ids: -guesses[ids])[: self._top_k]
        ]

    def filled(self, text: str, masks: Sequence[Sequence[Candidate]]) -> str:
        """`text` with the first of each mask's candidates in its place."""
        filled, *rest = self._mask.split(text)
        for (space, after), [best, *_] in zip(itertools.batched(rest, 2), masks, strict=True):
            filled += fill_after(self._runtime.tokenizer, filled, space, best) + after
        return filled


def fill_after(tokenizer: Tokenizer, before: str, space: str, candidate: Candidate) -> str:
    """What replaces a mask and the `space` before it. A piece such as "##able" joins its word."""
    word = tokenizer.text_ids("a")
    spelt = tokenizer.decode([*word, *candidate.ids]).removeprefix(tokenizer.decode(word))
    if not spelt.strip():
        return space + candidate.token
    if not spelt[0].isspace():
        return (space if "\n" in space else "") + spelt.rstrip()
    # A new word needs a space before it, unless it is in a script that has none.
    neighbours = before[-1:] or " ", spelt.strip()[0]
    would_join = all(x.isalnum() and unicodedata.east_asian_width(x) != "W" for x in neighbours)
    return (space or " " * would_join) + spelt.strip()


def _rank_tokens(
    runtime: Runtime, sources: Iterable[list[int]], mask_id: int, count: int, batch_size: int
) -> Iterator[list[Guesses]]:
    [replica] = runtime.replicas(1)

    def guesses(state: np.ndarray) -> Guesses:
        scores, ids = _best_tokens(replica.flat, state, count=count)
        return {(id,): score for id, score in zip(ids.tolist(), scores.tolist(), strict=True)}

    for ids, [hidden] in run_passes(
        runtime, hidden_states, sources, lambda x: [{"source": x}], batch_size
    ):
        yield [guesses(hidden[place]) for place, id in enumerate(ids) if id == mask_id]


@Program
def _best_tokens(
    flat: FlatModel, hidden: Float[Array, " model"], *, count: int
) -> tuple[Array, Array]:
    model = flat.unflatten()
    [logits] = model.logits(hidden[None], model.new_context())
    return jax.lax.top_k(jax.nn.softmax(logits), count)
