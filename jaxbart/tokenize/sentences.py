"""Split a text at sentence boundaries, and gather sentences into parts that fit a limit."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxbart.tokenize.offsets import Span, token_offsets
from jaxbart.tokenize.tokenizer import Tokenizer

_ENDING = re.compile(
    # Stops that a space follows: the Latin ones, then Arabic, Urdu, Devanagari and Ethiopic.
    r"""[.!?…\u061f\u06d4\u0964\u1362]["'\u201d\u2019)\]]*(?=\s)"""
    r"|[\u3002\uff01\uff1f][\u300d\u201d]?"  # Chinese and Japanese stops, which need no space.
    r"|\S(?=[ \t]*\n\s*\n)"  # The end of a paragraph.
)
_ABBREVIATION = re.compile(r"\b([^\W\d]|Mrs?|Ms|Dr|Prof|St|Gen|Gov|Sen|Rep|Lt|Jr|vs|No|Fig|al)\.$")
# Where to cut a text that is too long, best first: after a clause, or else after a word.
_CUTS = (re.compile(r"[,;:](?=\s)|[\u3001\uff0c\uff1a\uff1b]"), re.compile(r"\S(?=\s)"))
_CHARACTERS_AT_ONCE = 2**16  # Tokenising takes about 100 bytes for each.


def split_sentences(text: str) -> list[str]:
    """Pieces that join to give `text` again. White space goes with the sentence after it."""
    endings = (match.end() for match in _ENDING.finditer(text, 0, len(text.rstrip()) - 1))
    cuts = [end for end in endings if not _ABBREVIATION.search(text, max(end - 5, 0), end)]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def sentence_ids(sentences: Iterable[str], tokenizer: Tokenizer, limit: int) -> Iterator[list[int]]:
    """Each sentence's share of the ids of the whole text. One over `limit` comes in pieces.

    Tokenised alone, a sentence could gain a space, or split a token that its neighbour shares.
    """
    before = ""
    for some, later in itertools.pairwise(itertools.chain(_stretches(sentences), [[]])):
        text = "".join([before, *some, *later[:1]])
        ids = tokenizer.text_ids(text)
        offsets = token_offsets(tokenizer, text, ids)
        starts = list(itertools.accumulate((start for start, _ in offsets), max))
        edges = itertools.accumulate(map(len, some), initial=len(before))
        cuts = [bisect.bisect_left(starts, edge) for edge in edges]
        if not later:
            cuts[-1] = len(ids)
        for first, end in itertools.pairwise(cuts):
            while first < end:
                cut = end if end - first <= limit else _best_cut(text, offsets, first, limit)
                yield ids[first:cut]
                first = cut
        before = some[-1]


def _stretches(sentences: Iterable[str]) -> Iterator[list[str]]:
    some, size = list[str](), 0
    for sentence in sentences:
        some.append(sentence)
        if (size := size + len(sentence)) >= _CHARACTERS_AT_ONCE:
            yield some
            some, size = [], 0
    yield from filter(None, [some])


def _best_cut(text: str, offsets: Sequence[Span], first: int, limit: int) -> int:
    """The last token within `limit` that begins a word or a clause, or else a character."""

    def merit(token: int) -> int:
        end, start = offsets[token - 1][1], offsets[token][0]
        if start > end or (start == end > 0 and _CUTS[0].match(text, end - 1)):
            return 2
        return start == end and unicodedata.category(text[start : start + 1] or " ")[0] != "M"

    return max(range(first + limit, first, -1), key=merit)


def fitting_pieces(text: str, encode: Callable[[str], list[int]], limit: int) -> Iterator[str]:
    """Pieces of at most `limit` tokens that join to give `text`. No character is cut in two."""
    start = 0
    while start < len(text):
        size = 4 * limit  # It doubles until it holds too much, so that time is linear.
        while (fits := len(encode(ahead := text[start : start + size])) <= limit) and (
            start + size < len(text)
        ):
            size *= 2
        piece = ahead if fits else _first_piece(ahead, encode, limit)
        yield piece
        start += len(piece)


def _first_piece(text: str, encode: Callable[[str], list[int]], limit: int) -> str:
    sizes = range(1, len(text) + 1)
    size = max(bisect.bisect(sizes, limit, key=lambda size: len(encode(text[:size]))), 1)
    for pattern in _CUTS:
        ends = [match.end() for match in pattern.finditer(text, size // 2, size)]
        if ends and len(encode(text[: ends[-1]])) <= limit:
            return text[: ends[-1]]
    # An accent or a vowel sign stays with its letter.
    end = size
    while 0 < end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end -= 1
    return text[: end if end and len(encode(text[:end])) <= limit else size]


def gather(
    sentences: Iterable[list[int]], limit: int, enough: float | None = None
) -> Iterator[list[list[int]]]:
    """Runs of sentences with at most `limit` ids. A run ends early once it has `enough`."""
    part, size = list[list[int]](), 0
    for sentence in sentences:
        if part and (size + len(sentence) > limit or size >= (enough or limit)):
            yield part
            part, size = [], 0
        part.append(sentence)
        size += len(sentence)
    if part:
        yield part


def even_parts(text: str, tokenizer: Tokenizer, limit: int) -> list[list[int]]:
    """The whole text in as few parts as fit, of about one size, so that the last is not tiny."""
    sentences = list(sentence_ids(split_sentences(text), tokenizer, limit))
    fullest = list(gather(sentences, limit))
    even = list(gather(sentences, limit, sum(map(len, sentences)) / max(len(fullest), 1)))
    return [join(part) for part in min(even, fullest, key=len)]


def join(sentences: Iterable[list[int]]) -> list[int]:
    return [id for sentence in sentences for id in sentence]
