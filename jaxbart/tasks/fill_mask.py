"""Fill each mask in a text: with one token by BERT's kind, and with a span by BART's."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.decoding.options import MOST_BEAMS
from jaxbart.errors import JaxbartError, blamed_on, require_integer
from jaxbart.functional.heads import token_logits
from jaxbart.functional.ops import Ops
from jaxbart.functional.params import Params
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.infill import LONGEST_SPAN, KeepToSource, follow
from jaxbart.tasks.passes import run_passes
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import checked_text
from jaxbart.tasks.task import checked_batch_size
from jaxbart.text.tokenizer import MASKS

# A mask swallows the space before it.
_MASK = re.compile(r"(?<!\s)(\s*)(?:" + "|".join(map(re.escape, MASKS)) + ")")
_FEWEST_BEAMS = 8


@dataclass(frozen=True, kw_only=True)
class Candidate:
    token: str
    score: float
    ids: list[int]


@dataclass(frozen=True, kw_only=True)
class Filling:
    text: str  # With the best candidate in place of each mask.
    masks: list[list[Candidate]]

    @property
    def candidates(self) -> list[Candidate]:
        """Those of the first mask."""
        return self.masks[0]


class Masked(NamedTuple):
    text: str
    ids: list[int]


class MaskFiller:
    def __init__(self, runtime: Runtime, *, top_k: int = 5, batch_size: int = 8) -> None:
        runtime.require_head("fill-mask", "masked-language", "language")
        mask_id, config = runtime.tokenizer.mask_id, runtime.config
        if mask_id is None or mask_id >= config.vocab_size or not config.has_encoder:
            raise JaxbartError(
                "This checkpoint has no trained mask token; use one such as "
                "FacebookAI/roberta-base, or facebook/bart-base for spans."
            )
        require_integer("top_k", top_k, 1, min(MOST_BEAMS, config.vocab_size))
        self._runtime, self._mask_id, self._top_k = runtime, mask_id, top_k
        self._batch_size = checked_batch_size(batch_size)

    def prepare(self, input: Any, name: str) -> Masked:
        tokenizer, window = self._runtime.tokenizer, self._runtime.window
        texts = _MASK.split(checked_text(input, name))[::2]
        with blamed_on(name):
            first, *others = map(tokenizer.words, texts)
        if not others:
            raise JaxbartError(f"{name} has no mask; put <mask> where a word is missing.")
        if self._runtime.config.has_decoder and not all(others[:-1]):
            raise JaxbartError(
                f"{name} has two masks in a row; for this model one stands for a span."
            )
        ids = tokenizer.wrap(first + [id for words in others for id in (self._mask_id, *words)]).ids
        if (length := self._longest_output(ids)) > window:
            raise JaxbartError(
                f"{name} needs {length:,} tokens, and the model has {window:,}; shorten it."
            )
        return Masked(input, ids)

    def run(self, items: Iterable[Masked]) -> Iterator[Filling]:
        fill = self._spans if self._runtime.config.has_decoder else self._single_tokens
        for item, masks in fill(items):
            best = iter(candidates[0].token for candidates in masks)
            text = _MASK.sub(lambda match: match[1] + next(best), item.text)  # noqa: B023
            yield Filling(text=text, masks=masks)

    def _longest_output(self, ids: list[int]) -> int:
        return len(ids) + self._runtime.config.has_decoder * LONGEST_SPAN * ids.count(self._mask_id)

    def _candidate(self, ids: Sequence[int], score: float) -> Candidate:
        tokenizer = self._runtime.tokenizer
        token = tokenizer.decode(ids).strip() or "".join(map(tokenizer.name, ids))
        return Candidate(token=token, score=score, ids=list(ids))

    def _single_tokens(
        self, items: Iterable[Masked]
    ) -> Iterator[tuple[Masked, list[list[Candidate]]]]:
        [replica] = self._runtime.replicas(1)
        best = partial(
            _best_tokens, replica.params, replica.ops, config=replica.config, count=self._top_k
        )
        found = run_passes(
            self._runtime, _states, items, lambda x: [{"source": x.ids}], self._batch_size
        )
        for item, [hidden] in found:
            rows = (best(hidden[place]) for place, id in enumerate(item.ids) if id == self._mask_id)
            pairs = (zip(scores.tolist(), ids.tolist(), strict=True) for scores, ids in rows)
            yield item, [[self._candidate([id], score) for score, id in mask] for mask in pairs]

    def _spans(self, items: Iterable[Masked]) -> Iterator[tuple[Masked, list[list[Candidate]]]]:
        """A span's score is its share of the probability of all the texts that the search found."""
        beams = max(self._top_k, _FEWEST_BEAMS)
        keep = KeepToSource(self._mask_id, np.array(self._runtime.tokenizer.special_ids))  # type: ignore[arg-type]
        settings = self._runtime.settings.options
        unset = dict.fromkeys(settings.keys() - {"decoder_start_token_id", "eos_token_id"})
        search = {"num_beams": beams, "num_return_sequences": beams, "length_penalty": 0.0}
        for some in itertools.batched(items, 4 * self._batch_size):
            longest = max(self._longest_output(item.ids) for item in some)
            options: Any = unset | search | {"max_new_tokens": longest, "logits_processor": [keep]}
            generation = Generation(self._runtime, batch_size=self._batch_size, **options)
            for item, result in zip(some, generation.run([x.ids] for x in some), strict=True):
                results = (result, *result.alternatives)
                weights = [math.exp(each.score - result.score) for each in results]
                shares = [weight / sum(weights) for weight in weights]
                yield (
                    item,
                    self._ranked(item.ids, [each.tokens for each in results], shares, longest),
                )

    def _ranked(
        self, source: list[int], outputs: list[list[int]], shares: list[float], width: int
    ) -> list[list[Candidate]]:
        by_mask: dict[int, dict[str, Candidate]] = {
            i: {} for i, x in enumerate(source) if x == self._mask_id
        }
        for tokens, share in zip(outputs, shares, strict=True):
            padded = (np.pad(x, (0, width - len(x)), constant_values=-1) for x in (tokens, source))
            places = np.asarray(_follow(*padded, self._mask_id)[1])[: len(tokens)]
            for place, seen in by_mask.items():
                new = self._candidate(np.array(tokens)[places == place].tolist(), share)
                old = seen.setdefault(new.token, replace(new, score=0.0))
                seen[new.token] = replace(old, score=old.score + share)
        return [sorted(x.values(), key=lambda c: -c.score)[: self._top_k] for x in by_mask.values()]


_follow = jax.jit(follow)


def _states(params: Params, config: Config, hidden: Array, *_: Any) -> Array:
    return hidden


@partial(jax.jit, static_argnames=("config", "count"))
def _best_tokens(
    params: Params, ops: Ops, hidden: Float[Array, " model"], *, config: Config, count: int
) -> tuple[Array, Array]:
    return jax.lax.top_k(jax.nn.softmax(token_logits(params, config, hidden[None], ops)[0]), count)
