"""Learning labels: of a whole text, of each word, or of an answer's ends."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxbart.engine.examples import IGNORED, Example
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.classes import find_label
from jaxbart.files.records import Record, label_name
from jaxbart.layers.transformer import summary_position
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tokenize.spans import STRIDE, WINDOW, context_windows, gold_span
from jaxbart.training.objectives.base import BOTH_SIDES, Objective
from jaxbart.training.objectives.labels import (
    MULTI_LABEL,
    REGRESSION,
    Classes,
    LabelSet,
    class_names,
    classifier_labels,
    real_number,
)
from jaxbart.training.recipe import Recipe
from jaxbart.training.step.criteria import SPAN_END, SPAN_START


class _WithClasses(Objective):
    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.config.labels)}

    def _number_of(self, label: str) -> int:
        known = label if label in self._numbers else find_label(label, self.config.labels)
        if known is None:
            raise JaxbartError(
                f"the label {label!r:.40} is not in the training data; add it, or fix it."
            )
        return self._numbers[known]


class Classify(_WithClasses):
    """One class is stored as the label of the token that stands for the text.

    Several classes, or a real number's bits, are stored as `values` beside a mark on that token.
    """

    head, names = "classifier", ("text", None, "label")
    shapes = (("encoder",), BOTH_SIDES, ("decoder",))

    @classmethod
    def label_set(cls, recipe: Recipe) -> LabelSet:
        return classifier_labels(cls.training_records(recipe), cls.fields(recipe)[-1].name)

    def examples_of(self, *values: Any) -> Iterator[Example]:
        *texts, label = values
        beside: Example = {}
        if self.settings.problem_type == REGRESSION:
            beside["values"] = [int(np.float32(real_number(label)).view(np.int32))]
        elif self.settings.problem_type == MULTI_LABEL:
            beside["values"] = list(map(self._number_of, class_names(label)))
        number = 0 if beside else self._number_of(label_name(label))
        if tokens := self._fitted(self.tokenizer, *map(self.tokenizer.text_ids, texts)):
            place = summary_position(self.config, len(tokens.ids))
            yield self._labelled(tokens, {place: number}) | beside

    def drawn(self, stored: Any, rng: np.random.Generator) -> Any:
        if "values" not in stored:
            return stored
        wanted = np.zeros(len(self.config.labels), np.float32)
        if self.settings.problem_type == REGRESSION:
            wanted[:] = stored["values"].view(np.float32)
        else:
            wanted[stored["values"]] = 1
        labels = np.where(stored["labels"][:, None] == IGNORED, np.float32("nan"), wanted)
        return {name: x for name, x in stored.items() if name != "values"} | {"labels": labels}


class Regress(Classify):
    """For scores that are all whole numbers, and would otherwise be taken for classes."""

    @classmethod
    def label_set(cls, recipe: Recipe) -> LabelSet:
        return LabelSet((cls.fields(recipe)[-1].name,), REGRESSION)


class Tag(_WithClasses):
    """A word's tag is the label of its first token, as in BERT's paper."""

    head, shapes, names = "tokens", (("encoder",),), ("tokens", None, "tags")

    @classmethod
    def texts(cls, recipe: Recipe, records: Iterable[Record]) -> Iterator[str]:
        return (" ".join(_listed(record.values[0])) for record in records)

    @classmethod
    def label_set(cls, recipe: Recipe) -> LabelSet:
        classes = Classes()
        for record in cls.training_records(recipe):
            with blamed_on(record.place):
                for _, tag in _tagged_words(*record.values):
                    classes.add(tag)
        return LabelSet(classes.names())

    def examples_of(self, *values: Any) -> Iterator[Example]:
        ids, labels = list[int](), dict[int, int]()
        for word, tag in _tagged_words(*values):
            if pieces := self.tokenizer.text_ids(" " * bool(ids) + word):
                labels[len(ids)] = self._number_of(tag)
                ids += pieces
        if tokens := self._fitted(self.tokenizer, ids):
            limit = self.tokenizer.text_limit(self.limit)
            kept = {tokens.last_start + place: x for place, x in labels.items() if place < limit}
            yield self._labelled(tokens, kept)


def _listed(value: Any) -> list[str]:
    """A list, or a table's cell with spaces between the items."""
    items = value if isinstance(value, list) else label_name(value).split()
    return [x if isinstance(x, str) else label_name(x) for x in items]


def _tagged_words(words: Any, tags: Any) -> list[tuple[str, str]]:
    words, tags = _listed(words), _listed(tags)
    if not len(words) == len(tags) > 0:
        raise JaxbartError(f"it has {len(words)} words and {len(tags)} tags; give each word one.")
    return list(zip(words, tags, strict=True))


class Span(Objective):
    head, shapes, names = "span", (("encoder",), BOTH_SIDES), ("question", "context", "answers")

    @property
    def window(self) -> int:
        return self.recipe.max_length or min(WINDOW, self.limit)

    @property
    def stride(self) -> int:
        return self.window * STRIDE // WINDOW

    def examples_of(self, *values: Any) -> Iterator[Example]:
        question, context, answers = values
        start, end = gold_span(answers, context)
        windows = context_windows(self.tokenizer, question, context, self.window, self.stride)
        for tokens, offsets in windows:
            inside = [
                i for i, x in enumerate(offsets, tokens.last_start) if start < x[1] and x[0] < end
            ]
            if not (inside and offsets[0][0] <= start and end <= offsets[-1][1]):
                inside = [0]  # A window without the whole answer points at its first token.
            labels = {inside[0]: SPAN_START}
            labels[inside[-1]] = labels.get(inside[-1], 0) + SPAN_END
            yield self._labelled(tokens, labels)

    def outputs(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
        answerer = Answerer(runtime, window=self.window, stride=self.stride)
        answers = answerer.run(answerer.prepare(x.values[:2], x.place) for x in records)
        return zip(records, (x.answer for x in answers), strict=True)
