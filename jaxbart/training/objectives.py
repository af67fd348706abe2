"""Each task's way from rows of a file to examples: once when stored, and again when drawn."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxbart.config import Head, Side
from jaxbart.engine.examples import IGNORED, Example, teacher_forced
from jaxbart.errors import JaxbartError, TruncationWarning, blamed_on
from jaxbart.files.records import Record, label_name, read_records
from jaxbart.files.rows import Field
from jaxbart.functional.checks import check_ids
from jaxbart.functional.heads import summary_position
from jaxbart.hub.settings import Settings
from jaxbart.recipe import Recipe, Task
from jaxbart.tokenize.sentences import gather, join, sentence_ids
from jaxbart.tokenize.spans import STRIDE, WINDOW, context_windows, gold_span
from jaxbart.tokenize.tokenizer import Tokenizer, Wrapped
from jaxbart.training import noise
from jaxbart.training.losses import SPAN_END, SPAN_START

_BOTH: tuple[Side, ...] = ("encoder", "decoder")


class Objective:
    head: ClassVar[Head]
    shapes: ClassVar[tuple[tuple[Side, ...], ...]] = (_BOTH,)  # A preset is cut down to the first.
    # The default names of the source, pair and target fields, where the task reads them.
    names: ClassVar[tuple[str, str | None, str | None]] = ("text", None, None)

    def __init__(self, recipe: Recipe, settings: Settings, tokenizer: Tokenizer) -> None:
        self.recipe, self.settings, self.tokenizer = recipe, settings, tokenizer
        self.config = settings.config
        self.limit = recipe.max_length or self.config.max_position_embeddings
        if self.limit > self.config.max_position_embeddings:
            raise JaxbartError(
                f"max_length exceeds the model's {self.config.max_position_embeddings:,} "
                "positions; lower it."
            )
        self._too_long = 0

    @classmethod
    def fields(cls, recipe: Recipe) -> list[Field]:
        source, pair, target = cls.names
        fields = [
            Field(recipe.source_field or source, "--source-field"),
            Field(recipe.pair_field or pair or "", "--pair-field"),
            Field(recipe.target_field or target or "", "--target-field", cls.head == "language"),
        ]
        return [field for field in fields if field.name]

    @classmethod
    def records(cls, recipe: Recipe, paths: Sequence[str]) -> Iterator[Record]:
        for path in paths:
            yield from read_records(path, *cls.fields(recipe), by_line=True)

    def stored(self, paths: Sequence[str]) -> Iterator[Example]:
        self._too_long = 0
        for example in self._from_records(self.records(self.recipe, paths)):
            for side in example.keys() & {"source", "target"}:
                check_ids(np.asarray(example[side]), self.config, f"A text of {paths[0]}")
            yield example
        if self._too_long:
            action = "cut" if self.recipe.long == "truncate" else "skipped"
            texts = f"{self._too_long:,} texts of over {self.limit:,} tokens"
            message = f"{', '.join(paths)}: {action} {texts}."
            warnings.warn(message, TruncationWarning, stacklevel=2)

    def drawn(self, stored: Any, rng: np.random.Generator) -> Example:
        """The example as one step sees it. No side is longer than it was when stored."""
        return stored

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        for record in records:
            with blamed_on(record.place):
                yield from self._from_values(*record.values)

    def _from_values(self, *values: Any) -> Iterator[Example]:
        raise NotImplementedError

    def _fitted(self, tokenizer: Tokenizer, *texts: str) -> Wrapped | None:
        """The texts' tokens within the limit, or None if they are to be skipped."""
        words = [tokenizer.words(text) for text in texts]
        room = tokenizer.room(self.limit, len(texts))
        if (excess := sum(map(len, words)) - room) > 0:
            if self.recipe.long == "error":
                raise JaxbartError(
                    f"it has {self.limit + excess:,} tokens, over the limit of {self.limit:,}; "
                    "shorten it, or use --long truncate or --long skip."
                )
            self._too_long += 1
            if self.recipe.long == "skip":
                return None
            for _ in range(excess):
                max(words, key=len).pop()
        return tokenizer.wrap(*words)

    def _labelled(self, tokens: Wrapped, labels: dict[int, int]) -> Example:
        every = [labels.get(place, IGNORED) for place in range(len(tokens.ids))]
        return self.settings.example_of(tokens) | {"labels": every}

    def _blocks(
        self, records: Iterable[Record], room: int
    ) -> Iterator[tuple[list[list[int]], bool]]:
        """Runs of sentences that fit `room`, and whether each ends its text. Nothing is dropped."""
        numbers = itertools.count()

        def sentences(record: Record) -> Iterator[list[int]]:
            with blamed_on(record.place):
                yield from sentence_ids(" " * record.is_line + record.text, self.tokenizer, room)

        # The lines of a text file run on, while each row of other files is a text of its own.
        for _, text in itertools.groupby(records, lambda x: x.id if x.is_line else next(numbers)):
            blocks = gather(itertools.chain.from_iterable(map(sentences, text)), room)
            for block, following in itertools.pairwise(itertools.chain(blocks, [[]])):
                yield block, not following

    def _mask_id(self) -> int:
        mask_id = self.tokenizer.mask_id
        if mask_id is None or mask_id >= self.config.vocab_size:
            raise JaxbartError(
                f"The model has no mask token, which {self.recipe.task} needs; use one that has, "
                "such as facebook/bart-base or FacebookAI/roberta-base, or a --preset."
            )
        return mask_id


class Seq2Seq(Objective):
    head, names = "language", ("source", None, "target")

    def _from_values(self, *values: Any) -> Iterator[Example]:
        source = self._fitted(self.tokenizer, values[0])
        if source and (target := self._fitted(self.tokenizer.target, values[1])):
            yield teacher_forced(source.ids, target.ids, self.settings.start_token)


class Denoise(Objective):
    head = "language"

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
        start = self.tokenizer.wrap([]).last_start
        words = stored["source"][start : start + len(stored["sentences"])]
        noisy = self._noise(noise.Document(words, stored["sentences"]), rng)
        source = self.tokenizer.wrap(noisy.tokens.tolist()).ids
        return {"source": source, "target": stored["target"], "labels": stored["labels"]}

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        for block, _ in self._blocks(records, self.tokenizer.room(self.limit)):
            ids, numbers = self.tokenizer.wrap(join(block)).ids, noise.Document.of(block).sentences
            yield teacher_forced(ids, ids, self.settings.start_token) | {
                "sentences": numbers.tolist()
            }


class Classify(Objective):
    head, shapes, names = "classifier", (("encoder",), _BOTH, ("decoder",)), ("text", None, "label")

    def _from_values(self, *values: Any) -> Iterator[Example]:
        label, known = label_name(values[-1]), self.config.labels
        if label not in known:
            raise JaxbartError(
                f"the label {label!r} is not in the training data; add it, or fix it."
            )
        if tokens := self._fitted(self.tokenizer, *values[:-1]):
            place = summary_position(self.config, len(tokens.ids))
            yield self._labelled(tokens, {place: known.index(label)})


class Span(Objective):
    head, shapes, names = "span", (("encoder",), _BOTH), ("question", "context", "answers")

    def _from_values(self, *values: Any) -> Iterator[Example]:
        question, context, answers = values
        start, end = gold_span(answers, context)
        window = self.recipe.max_length or min(WINDOW, self.limit)
        stride = window * STRIDE // WINDOW
        for tokens, offsets in context_windows(self.tokenizer, question, context, window, stride):
            inside = [
                i for i, x in enumerate(offsets, tokens.last_start) if start < x[1] and x[0] < end
            ]
            if not (inside and offsets[0][0] <= start and end <= offsets[-1][1]):
                inside = [0]  # A window without the whole answer points at its first token.
            labels = {inside[0]: SPAN_START}
            labels[inside[-1]] = labels.get(inside[-1], 0) + SPAN_END
            yield self._labelled(tokens, labels)


class MaskedLanguage(Objective):
    head, shapes = "masked-language", (("encoder",),)

    def drawn(self, stored: Any, rng: np.random.Generator) -> Example:
        """Of the chosen tokens, BERT masks 80%, swaps 10% and leaves 10% (Devlin et al. 2019)."""
        ids, words = stored["source"].copy(), np.flatnonzero(stored["labels"] != IGNORED)
        count = max(noise.share_of(len(words), self.recipe.noise_rate or 0.15, rng), 1)
        chosen, fate = rng.permutation(words)[:count], rng.random(count)
        labels = np.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        swapped = np.where(
            fate < 0.9, rng.integers(self.config.vocab_size, size=count), ids[chosen]
        )
        ids[chosen] = np.where(fate < 0.8, self._mask_id(), swapped)
        return stored | {"source": ids, "labels": labels}

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        self._mask_id()
        for block, _ in self._blocks(records, self.tokenizer.room(self.limit)):
            tokens = self.tokenizer.wrap(words := join(block))
            yield self._labelled(tokens, dict(enumerate(words, tokens.last_start)))


class CausalLanguage(Objective):
    head, shapes = "language", (("decoder",),)

    def _from_records(self, records: Iterable[Record]) -> Iterator[Example]:
        end = np.atleast_1d(self.settings.options.get("eos_token_id", []))[:1].tolist()
        for block, is_last in self._blocks(records, self.tokenizer.room(self.limit)):
            if len(ids := self.tokenizer.wrap(join(block)).ids + end * is_last) > 1:
                yield {"target": ids[:-1], "labels": ids[1:]}


OBJECTIVES: dict[Task, type[Objective]] = {
    "seq2seq": Seq2Seq,
    "denoise": Denoise,
    "classify": Classify,
    "span": Span,
    "masked-lm": MaskedLanguage,
    "causal-lm": CausalLanguage,
}
