"""Learning from text alone, which is cut into blocks at the ends of sentences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from jaxbart.config import Side
from jaxbart.decoding.options import as_ids
from jaxbart.engine.examples import IGNORED, Example, teacher_forced
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.records import Record
from jaxbart.hub.settings import Settings
from jaxbart.tokenize.sentences import gather, join, sentence_ids, split_sentences
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.training import noise
from jaxbart.training.objectives.base import BOTH_SIDES, Objective
from jaxbart.training.recipe import Recipe


class _FromBlocks(Objective):
    names = ("text", None, None)
    shapes: ClassVar[tuple[tuple[Side, ...], ...]] = (BOTH_SIDES,)

    @classmethod
    def targets(cls, records: Iterable[Record]) -> Iterator[str]:
        """Pretraining by noise teaches the words of a text, and not its layout."""
        return (" ".join(record.text.split()) for record in records)

    def _blocks(self, records: Iterable[Record]) -> Iterator[tuple[list[list[int]], bool]]:
        """Runs of sentences that fit the limit, and whether each ends its text. None is dropped."""
        numbers, tokenizers = itertools.count(), (self.tokenizer, self._labels_tokenizer)
        limit = min(tokenizer.text_limit(self.limit) for tokenizer in tokenizers)
        # The lines of a text file run on, while each row of other files is a text of its own.
        for _, text in itertools.groupby(records, lambda x: x.id if x.is_line else next(numbers)):
            first = next(text)
            lines = (split_sentences(x.running_text) for x in itertools.chain([first], text))
            ids = sentence_ids(itertools.chain.from_iterable(lines), self.tokenizer, limit)
            with blamed_on(first.place):
                for block, following in itertools.pairwise(
                    itertools.chain(gather(ids, limit), [[]])
                ):
                    yield block, not following

    @cached_property
    def _labels_tokenizer(self) -> Tokenizer:
        """Not that of targets, since a restored text keeps the language of its source."""
        if len(self.config.sides) == 1:
            return self.tokenizer
        return self.settings.framed(self.tokenizer)

    def _restoring(self, source: Sequence[int], target: Sequence[int]) -> Example:
        source, target = self.tokenizer.wrap(source).ids, self._labels_tokenizer.wrap(target).ids
        return teacher_forced(source, target, self.settings.start_token)

    def _mask_id(self) -> int:
        mask_id = self.tokenizer.mask_id
        if mask_id is None or mask_id >= self.config.vocab_size:
            raise JaxbartError(
                f"The model has no mask token, which {self.recipe.task} needs; use one that has, "
                "such as facebook/bart-base or FacebookAI/roberta-base, or a --preset."
            )
        return mask_id


class Denoise(_FromBlocks):
    def __init__(self, recipe: Recipe, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, settings, tokenizer)
        rate = recipe.noise_rate or noise.TextInfilling.rate
        makers: dict[str, Any] = {
            "masking": lambda: noise.TokenMasking(self._mask_id(), rate),
            "deletion": lambda: noise.TokenDeletion(rate),
            "infilling": lambda: noise.TextInfilling(self._mask_id(), rate),
            "permutation": noise.SentencePermutation,
            "rotation": noise.DocumentRotation,
        }
        self._noise = noise.chain(*(makers[name]() for name in recipe.noise))

    def drawn(self, stored: Any, rng: np.random.Generator) -> Example:
        start = len(self.tokenizer.opening)
        ids = stored["source"][start : start + len(stored["sentences"])]
        noisy = self._noise(noise.Document(ids, stored["sentences"]), rng)
        source = self.tokenizer.wrap(noisy.tokens.tolist()).ids
        return {"source": source, "target": stored["target"], "labels": stored["labels"]}

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        for block, _ in self._blocks(records):
            example = self._restoring(text := join(block), text)
            yield example | {"sentences": noise.Document.of(block).sentences.tolist()}


class RestoreSpans(_FromBlocks):
    """T5's pretraining."""

    def __init__(self, recipe: Recipe, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, settings, tokenizer)
        if not tokenizer.sentinel_ids:
            raise JaxbartError(
                "The model has no sentinels such as <extra_id_0>, which span-corruption needs; "
                "use one that has, such as google-t5/t5-small, or a --preset."
            )
        rate = recipe.noise_rate or noise.SpanCorruption.rate
        self._corrupt = noise.SpanCorruption(tokenizer.sentinel_ids, rate)

    def drawn(self, stored: Any, rng: np.random.Generator) -> Example:
        return self._restoring(*self._corrupt(stored["text"], rng))

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        rng = np.random.default_rng(0)
        for block, _ in self._blocks(records):
            if len(text := join(block)) > 1:
                # Every draw has the same lengths, so one is stored for the packing to go by.
                yield self.drawn({"text": text}, rng) | {"text": text}


class MaskedLanguage(_FromBlocks):
    head, shapes = "masked-language", (("encoder",),)

    def drawn(self, stored: Any, rng: np.random.Generator) -> Example:
        """Of the chosen tokens, BERT masks 80%, swaps 10% and leaves 10% (Devlin et al. 2019)."""
        ids, places = stored["source"].copy(), np.flatnonzero(stored["labels"] != IGNORED)
        count = max(noise.share_of(len(places), self.recipe.noise_rate or 0.15, rng), 1)
        chosen, fate = rng.permutation(places)[:count], rng.random(count)
        labels = np.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        swapped = np.where(
            fate < 0.9, rng.integers(self.config.vocab_size, size=count), ids[chosen]
        )
        ids[chosen] = np.where(fate < 0.8, self._mask_id(), swapped)
        return stored | {"source": ids, "labels": labels}

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        self._mask_id()
        for block, _ in self._blocks(records):
            tokens = self.tokenizer.wrap(ids := join(block))
            # WordPiece calls any word of over 100 characters unknown, which is no label to learn.
            places = enumerate(ids, tokens.last_start)
            if labels := {place: id for place, id in places if id != self.tokenizer.unknown_id}:
                yield self._labelled(tokens, labels)


class CausalLanguage(_FromBlocks):
    head, shapes = "language", (("decoder",),)

    @classmethod
    def targets(cls, records: Iterable[Record]) -> Iterator[str]:
        return (record.running_text for record in records)

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        opening, ends = self.tokenizer.opening, as_ids(self.settings.options.get("eos_token_id"))
        for block, is_last in self._blocks(records):
            ids = join(block)
            # With `special_tokens`, a text may have its own start and end.
            ids = ids if ids[: len(opening)] == opening else opening + ids
            ids += ends[:1] if is_last and ids[-1] not in ends else []
            if len(ids) > 1:
                yield {"target": ids[:-1], "labels": ids[1:]}
