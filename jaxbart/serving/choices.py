"""One generated sequence as clients see it: token by token, and cut at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from jaxbart.serving.stops import Stops
from jaxbart.tasks.generating.results import Result
from jaxbart.tokenize.tokenizer import Tokenizer

FinishReason = Literal["eos", "length", "stop"]


@dataclass
class Token:
    id: int
    log_prob: float | None  # A prompt's first token has none.
    text: str  # What it adds, which is nothing within a character.
    is_special: bool
    spelling: bytes  # Its own share of the text's UTF-8, even within a character.
    shown: str = ""  # What a stream sends with it. Text waits while it could be a stop string.
    finish_reason: FinishReason | None = None  # Only the last token has one.
    top: list["Token"] = field(default_factory=list)  # The likeliest tokens at its place.


class Choice:
    """It grows with `extend`, until `finish` is called or a stop string is found."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], stops: Sequence[str]) -> None:
        self.prompt_ids, self.prompt_tokens, self.tokens = prompt_ids, list[Token](), list[Token]()
        self._tokenizer, self._stops = tokenizer, Stops(stops)

    @property
    def text(self) -> str:
        return "".join(token.shown for token in self.tokens)

    @property
    def finish_reason(self) -> FinishReason:
        return (self.tokens and self.tokens[-1].finish_reason) or "length"

    @property
    def is_stopped(self) -> bool:
        return self._stops.is_found

    @property
    def mean_log_prob(self) -> float:
        return sum(token.log_prob or 0 for token in self.tokens) / max(len(self.tokens), 1)

    def extend(self, ids: Sequence[int], log_probs: Sequence[float]) -> None:
        """Take the sequence as far as it has been generated."""
        self._add(tokens_of(self._tokenizer, ids, log_probs, len(self.tokens), is_whole=False))

    def finish(self, result: Result) -> None:
        tokens = tokens_of(self._tokenizer, result.tokens, result.log_probs, len(self.tokens))
        tokens[-1].finish_reason = result.finish_reason
        if not self.tokens and "".join(token.text for token in tokens) != result.text:
            # One of `choices` comes back as it was written, however its tokens spell it.
            for token in tokens:
                token.text = result.text if token is tokens[0] else ""
        self._add(tokens)

    def _add(self, tokens: list[Token]) -> None:
        for token in tokens:
            token.shown = self._stops.feed(token.text, is_last=token.finish_reason is not None)
            self.tokens.append(token)
            if self.is_stopped:
                token.finish_reason = "stop"
                return


def tokens_of(
    tokenizer: Tokenizer,
    ids: Sequence[int],
    log_probs: Sequence[float | None],
    start: int = 0,
    *,
    is_whole: bool = True,
) -> list[Token]:
    """The tokens from `start` on. The texts of a whole sequence's tokens add up to its text."""
    tokens, special_ids = [], set(tokenizer.special_ids)
    before = tokenizer.decode(ids[:start], partial=True)
    for place, id in enumerate(ids[start:], start):
        text = tokenizer.decode(ids[: place + 1], partial=not (is_whole and place == len(ids) - 1))
        added = text[len(before) :]
        spelling = tokenizer.partial_bytes(id) or added.lstrip("\ufffd").encode()
        tokens.append(Token(id, log_probs[place], added, id in special_ids, spelling))
        before = text
    return tokens


def lone_tokens(tokenizer: Tokenizer, scored: Sequence[tuple[int, float]]) -> list[Token]:
    """Tokens outside any sequence, each spelt as it would be after a word, or else by its name."""
    word, special_ids, tokens = tokenizer.target.text_ids("a"), set(tokenizer.special_ids), []
    for id, log_prob in scored:
        text = tokenizer.decode([*word, id]).removeprefix(tokenizer.decode(word))
        text = text if text.strip("\ufffd") else tokenizer.name(id)
        spelling = tokenizer.partial_bytes(id) or text.encode()
        tokens.append(Token(id, log_prob, text, id in special_ids, spelling))
    return tokens
