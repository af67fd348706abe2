"""One generated sequence as clients see it: token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxbart.hub.checkpoint import require_tokenizer
from jaxbart.tasks.generating.results import FinishReason, Result
from jaxbart.tasks.generation import Generation
from jaxbart.tokenize.tokenizer import Tokenizer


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
    """It grows with `extend`, until `finish` is called."""

    def __init__(self, generation: Generation, prompt_ids: list[int]) -> None:
        self.prompt_ids, self.prompt_tokens, self.tokens = prompt_ids, list[Token](), list[Token]()
        self._generation, self._tokenizer = generation, require_tokenizer(generation.tokenizer)

    @property
    def text(self) -> str:
        return "".join(token.shown for token in self.tokens)

    @property
    def finish_reason(self) -> FinishReason:
        return (self.tokens and self.tokens[-1].finish_reason) or "length"

    @property
    def mean_log_prob(self) -> float:
        return sum(token.log_prob or 0 for token in self.tokens) / max(len(self.tokens), 1)

    def extend(self, ids: Sequence[int], log_probs: Sequence[float]) -> None:
        """Take the sequence as far as it has been generated."""
        self._add(ids, tokens_of(self._tokenizer, ids, log_probs, len(self.tokens), is_whole=False))

    def finish(self, result: Result) -> None:
        tokens = tokens_of(self._tokenizer, result.tokens, result.log_probs, len(self.tokens))
        if self._generation.options.trie and "".join(x.text for x in tokens) != result.text:
            # One of `choices` comes back as it was written, however its tokens spell it.
            for token in tokens:
                token.text = result.text if token is tokens[0] else ""
        *earlier, last = tokens
        self._add(result.tokens, earlier)
        last.shown, last.finish_reason = result.text[len(self.text) :], result.finish_reason
        self.tokens.append(last)

    def _add(self, ids: Sequence[int], tokens: list[Token]) -> None:
        shown = len(self.text)
        for token in tokens:
            self.tokens.append(token)
            token.shown = self._generation.settled_text(ids[: len(self.tokens)])[shown:]
            shown += len(token.shown)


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
