"""Plain generation as the server runs it: one input, one request, and the text of each token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxbart.tasks.generation import Generation, Streaming
from jaxbart.tasks.results import Result
from jaxbart.tasks.rounds import Round
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import Source


class Token(NamedTuple):
    id: int
    log_prob: float
    text: str  # What it adds, which is nothing within a character.
    is_special: bool
    finish_reason: str | None  # Only the last has one.


class Completion:
    """With `stream` it follows one beam. `settings` are those of `Generation`."""

    def __init__(self, runtime: Runtime, *, stream: bool = False, **settings: Any) -> None:
        self.generation = (Streaming if stream else Generation)(runtime, **settings)
        self._tokenizer = runtime.tokenizer

    def prepare(self, input: Source, name: str) -> list[int]:
        return self.generation.prepare(input, name)[0]

    def first_round(self, ids: list[int], number: int) -> Round:
        return Round([self.generation.request(ids, number)], lambda results: results[0])

    def tokens_of(self, result: Result, start: int = 0) -> list[Token]:
        """The result's tokens from `start` on. The texts of all of them add up to its text."""
        *tokens, last = self.tokens_so_far(result.tokens, result.log_probs, start)
        shown = self._tokenizer.decode(result.tokens[:-1], partial=True)
        text = result.text[len(shown) :]
        return [*tokens, last._replace(text=text, finish_reason=result.finish_reason)]

    def tokens_so_far(
        self, ids: Sequence[int], log_probs: Sequence[float], start: int
    ) -> list[Token]:
        """The tokens from `start` on of a sequence that will go on."""
        tokens, special_ids = [], self._tokenizer.special_ids
        shown = self._tokenizer.decode(ids[:start], partial=True)
        for place in range(start, len(ids)):
            id, text = ids[place], self._tokenizer.decode(ids[: place + 1], partial=True)
            tokens.append(Token(id, log_probs[place], text[len(shown) :], id in special_ids, None))
            shown = text
        return tokens
