"""Find the span of a context that answers a question."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
from jaxtyping import Float

from jaxbart.engine.examples import Example
from jaxbart.errors import JaxbartError, blamed_on, require_integer
from jaxbart.tasks.base.arguments import AnswerArguments, with_defaults
from jaxbart.tasks.base.passes import head_logits, run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import checked_pair, overflowing_sample
from jaxbart.tokenize.spans import STRIDE, WINDOW, Window, context_windows


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The result of `Model.answer`.

    Attributes:
        answer: `context[start:end]`.
        start: the index of the answer's first character in the context.
        end: the index after its last character.
        score: the probability of that start times that of that end, within their window.
    """

    answer: str
    start: int
    end: int
    score: float


class Question(NamedTuple):
    context: str
    windows: list[Window]


class Answerer:
    def __init__(self, runtime: Runtime, **given: Unpack[AnswerArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(AnswerArguments, given)
        runtime.require_head("answer", "span")
        window, stride = self._settings["window"], self._settings["stride"]
        self._window = min(WINDOW, runtime.window) if window is None else window
        require_integer("window", self._window, 8, runtime.window)
        self._stride = self._window * STRIDE // WINDOW if stride is None else stride
        require_integer("stride", self._stride, 0, self._window - 1)
        require_integer("max_answer_length", self._settings["max_answer_length"], 1)

    def prepare(self, input: Any, name: str) -> Question:
        question, context = checked_pair(input, name, "(question, context)")
        with blamed_on(name):
            if overflowing_sample(self._runtime, question):
                raise JaxbartError(f"the question has {len(question):,} characters; shorten it.")
            windows = context_windows(
                self._runtime.tokenizer, question, context, self._window, self._stride
            )
        return Question(context, windows)

    def run(self, items: Iterable[Question]) -> Iterator[Answer]:
        found = run_passes(
            self._runtime, head_logits, items, self._examples, self._settings["batch_size"]
        )
        for (context, windows), all_logits in found:
            by_window = [
                (logits[tokens.last_start :][: len(offsets)], offsets)
                for (tokens, offsets), logits in zip(windows, all_logits, strict=True)
            ]
            yield best_answer(context, by_window, self._settings["max_answer_length"])

    def _examples(self, question: Question) -> list[Example]:
        return [self._runtime.settings.example_of(tokens) for tokens, _ in question.windows]


def best_answer(
    context: str,
    by_window: Iterable[tuple[Float[np.ndarray, "token 2"], Sequence[tuple[int, int]]]],
    longest: int,
) -> Answer:
    """The span whose two logits add up to the most, given each window's logits and offsets."""
    candidates = []
    for logits, offsets in by_window:
        sums, places = logits[:, :1] + logits[:, 1], np.arange(len(logits))
        lengths = places - places[:, None] + 1
        allowed = np.where((lengths >= 1) & (lengths <= longest), sums, -np.inf)
        first, last = divmod(int(allowed.argmax()), len(logits))
        probability = np.exp(sums[first, last] - np.logaddexp.reduce(logits).sum())
        candidates.append(
            (sums[first, last], offsets[first][0], offsets[last][1], float(probability))
        )
    _, start, end, score = max(candidates, key=lambda candidate: candidate[0])
    answer = context[start:end].rstrip()  # The last token may consist of spaces.
    return Answer(answer=answer, start=start, end=start + len(answer), score=score)
