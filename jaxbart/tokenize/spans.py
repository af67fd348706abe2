"""Where each token is in its text, and the overlapping windows in which a model reads a context."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxbart.errors import JaxbartError, is_integer
from jaxbart.tokenize.tokenizer import Tokenizer, Wrapped

WINDOW, STRIDE = 384, 128
_LONGEST_UNKNOWN = 1000  # How far to look for the token that follows an unknown one.


class Window(NamedTuple):
    """A question, with the part of its context that `offsets` covers."""

    tokens: Wrapped
    offsets: Sequence[tuple[int, int]]


def context_windows(
    tokenizer: Tokenizer, question: str, context: str, window: int, stride: int
) -> list[Window]:
    """Windows of up to `window` tokens, each sharing `stride` tokens with the one before."""
    asked, ids = tokenizer.words(question.lstrip()), tokenizer.words(context)
    offsets, room = token_offsets(tokenizer, context, ids), tokenizer.room(window, 2) - len(asked)
    if not ids:
        raise JaxbartError("the context has no tokens; give it some text.")
    if len(ids) > room and room <= stride:
        raise JaxbartError(
            f"a question of {len(asked):,} tokens leaves too little of the window "
            f"({window}) for the context; shorten it, raise the window or lower the stride."
        )
    starts = [0] if len(ids) <= room else range(0, len(ids) - stride, room - stride)
    return [Window(tokenizer.wrap(asked, ids[x : x + room]), offsets[x : x + room]) for x in starts]


def gold_answers(answers: Any) -> list[tuple[str, int | None]]:
    """Each answer and its start, from a text, SQuAD's `text` and `answer_start`, or lists."""
    if isinstance(answers, list):
        return [found for answer in answers for found in gold_answers(answer)]
    text, start = (
        (answers.get("text"), answers.get("answer_start"))
        if isinstance(answers, dict)
        else (answers, None)
    )
    if isinstance(text, list):
        starts = (
            start if isinstance(start, list) and len(start) == len(text) else [None] * len(text)
        )
        return gold_answers(
            [{"text": x, "answer_start": y} for x, y in zip(text, starts, strict=True)]
        )
    if not (isinstance(text, str) and (start is None or is_integer(start))):
        raise JaxbartError('an answer must be text, or such as {"text": "...", "answer_start": 7}.')
    return [(text, start)]


def gold_span(answers: Any, context: str) -> tuple[int, int]:
    """The characters of the first answer, or an empty span if there is none."""
    for text, given in gold_answers(answers):
        start = context.find(text) if given is None else given
        if start < 0 or context[start : start + len(text)] != text:
            where = "" if given is None else f" at character {given}"
            raise JaxbartError(f"the answer {text!r} is not in the context{where}; fix it.")
        return start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    return 0, 0


def token_offsets(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
    """Each token's first character and the one after its last.

    Tokens are matched to the text with case, accents and spaces ignored, as tokenizers drop those.
    """
    folded_characters = [_fold(character) for character in text]
    folded = "".join(folded_characters)
    origins = [place for place, letters in enumerate(folded_characters) for _ in letters]
    origins.append(len(text))

    def span(start: int, end: int) -> tuple[int, int]:
        stop = origins[end - 1] + 1 if end > start else origins[start]
        while stop < len(text) and end > start and unicodedata.category(text[stop]) == "Mn":
            stop += 1
        return origins[start], stop

    offsets: list[tuple[int, int]] = []
    cursor, unknown = 0, 0
    for index, piece in enumerate(tokenizer.pieces(ids)):
        if piece is None:
            unknown += 1
        elif letters := _fold(piece):
            reach = cursor + len(letters) + _LONGEST_UNKNOWN
            start = folded.find(letters, cursor + bool(unknown), reach)
            start, end = (cursor, cursor) if start < 0 else (start, start + len(letters))
            # Before it may come unknown tokens, or the first bytes of its first character.
            offsets += [span(cursor, start if unknown else end)] * (index - len(offsets))
            offsets.append(span(start, end))
            cursor, unknown = end, 0
    return offsets + [span(cursor, len(folded))] * (len(ids) - len(offsets))


def _fold(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).casefold()
    return "".join(x for x in letters if unicodedata.category(x)[0] not in "CMZ" and x != "\ufffd")
