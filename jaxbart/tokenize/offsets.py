"""Where each token is in its text. `tokenizers` 1.x does not say, so tokens are matched to it."""

import functools
import re
import string
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence

from jaxbart.tokenize.tokenizer import Tokenizer

Span = tuple[int, int]
_REACH = 16  # How many characters a normaliser may drop or rewrite before the next token.
# Compiling such ranges takes milliseconds, so that waits for their first use.
_IDEOGRAPH = "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]"


def token_offsets(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[Span]:
    """Each token's first character and the one after its last, without spaces at either end.

    Tokens that share a character's bytes share a span, and a token of spaces has an empty one.

    Args:
        tokenizer: The tokenizer that made `ids`.
        text: The text as it was given.
        ids: Its `text_ids`.
    """
    letters = "".join(map(_fold, text))
    origins = [place for place, character in enumerate(text) for _ in _fold(character)]
    origins.append(len(text))
    pieces = list(tokenizer.pieces(ids))
    offsets, cursor, last_end = list[Span](), 0, 0
    for index, piece in enumerate(pieces):
        if piece is None and origins[cursor] < last_end and not _is_mark(letters, cursor):
            # It is part of a character that became several, such as ½.
            span, cursor = (origins[cursor], last_end), cursor + 1
        elif piece is None:
            span = _unknown_span(tokenizer, text, last_end)
            cursor = max(cursor, bisect_left(origins, span[1]))
        elif wanted := "".join(map(_fold, piece)):
            start, cursor = _match(letters, cursor, wanted)
            following = pieces[index + 1] if index + 1 < len(pieces) else " "
            # Accents belong to the letter before them, unless the next token may spell them.
            if following and not _is_mark(_fold(following[0]), 0):
                while _is_mark(letters, cursor) and _is_accent_on(text, origins, cursor):
                    cursor += 1
            span = origins[start], origins[cursor - 1] + 1 if cursor > start else origins[start]
        else:
            continue
        offsets += [(span[0], span[0]) if x else span for x in pieces[len(offsets) : index]]
        offsets.append(span)
        last_end = span[1]
    return offsets + [(last_end, last_end)] * (len(ids) - len(offsets))


def _is_accent_on(text: str, origins: Sequence[int], cursor: int) -> bool:
    """Whether the mark at `cursor` is on the letter before it, and is no symbol of its own."""
    before, place = origins[cursor - 1], origins[cursor]
    return place == before or (place == before + 1 and _is_mark(text, place))


def _match(letters: str, cursor: int, wanted: str) -> Span:
    """Where `wanted` is in `letters`, at `cursor` or soon after. Extra accents are passed over."""
    if letters.startswith(wanted, cursor):
        return cursor, cursor + len(wanted)
    for start in range(cursor, min(cursor + _REACH, len(letters))):
        end = start
        for letter in wanted:
            while end > start and _is_mark(letters, end) and letters[end] != letter:
                end += 1
            if letters[end : end + 1] != letter:
                break
            end += 1
        else:
            return start, end
    return cursor, cursor


def _unknown_span(tokenizer: Tokenizer, text: str, start: int) -> Span:
    """WordPiece gives up on a whole word, and SentencePiece on a run of characters."""

    def visible(part: str) -> list[str | None]:
        pieces = tokenizer.pieces(tokenizer.text_ids(part, warn=False))
        return [piece for piece in pieces if piece is None or any(map(_fold, piece))]

    def after(place: int) -> int:
        """The end of the character at `place`, with its accents."""
        while _is_mark(text, place + 1):
            place += 1
        return min(place + 1, len(text))

    while start < len(text) and not visible(text[start : after(start)]):
        start = after(start)
    end = start
    # Looking for the word's end after each of its many unknown characters would take too long.
    begins_word = start == 0 or not text[start - 1].isalnum() or _ends_word(text[start - 1])
    while begins_word and end < len(text) and not _ends_word(text[end]):
        end += 1
    if visible(text[start:end]) != [None]:
        first = visible(text[start : after(start)])
        end = (
            after(start)
            if first == [None]
            else start + (visible(text[start : start + 1]) == [None])
        )
    last = start
    while start < end < len(text) and not text[end].isspace():
        if not visible(text[end : after(end)]) == visible(text[last : after(end)]) == [None]:
            break
        last, end = end, after(end)
    return start, end


def _ends_word(character: str) -> bool:
    return (
        character.isspace()
        or character in string.punctuation
        or unicodedata.category(character)[0] == "P"
        or bool(re.match(_IDEOGRAPH, character))
    )


def _is_mark(letters: str, place: int) -> bool:
    return place < len(letters) and unicodedata.category(letters[place])[0] == "M"


@functools.lru_cache(maxsize=2**14)
def _fold(character: str) -> str:
    """The character without what tokenizers change: its case and form, or all of a space."""
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(x for x in letters if unicodedata.category(x)[0] not in "CZ" and x != "\ufffd")
