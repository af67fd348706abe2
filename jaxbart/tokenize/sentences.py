"""Split a text at sentence boundaries, and gather sentences into parts that fit a window."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxbart.tokenize.tokenizer import Tokenizer

_ENDING = re.compile(
    r"""[.!?…]["'\u201d\u2019)\]]*(?=\s)|[\u3002\uff01\uff1f][\u300d\u201d]?|\S(?=[ \t]*\n\s*\n)"""
)
_ABBREVIATION = re.compile(r"\b([^\W\d]|Mrs?|Ms|Dr|Prof|St|Gen|Gov|Sen|Rep|Lt|Jr|vs|No|Fig|al)\.$")
_WORD = re.compile(r"\s*\S+")


def split_sentences(text: str) -> list[str]:
    """Pieces that join to give `text` again. White space goes with the sentence after it."""
    endings = (match.end() for match in _ENDING.finditer(text, 0, len(text.rstrip()) - 1))
    cuts = [end for end in endings if not _ABBREVIATION.search(text, max(end - 5, 0), end)]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def sentence_ids(text: str, tokenizer: "Tokenizer", limit: int) -> Iterator[list[int]]:
    """Each sentence's ids. One longer than `limit` comes in pieces, cut between words if it can."""
    for sentence in split_sentences(text):
        if len(ids := tokenizer.words(sentence)) > limit:
            words = map(tokenizer.words, _WORD.findall(sentence.rstrip()))
            pieces = (list(piece) for word in words for piece in itertools.batched(word, limit))
            yield from (join(part) for part in gather(pieces, limit))
        elif ids:
            yield ids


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


def even_parts(text: str, tokenizer: "Tokenizer", limit: int) -> list[list[int]]:
    """The whole text in as few parts as fit, of about one size, so that the last is no stub."""
    sentences = list(sentence_ids(text, tokenizer, limit))
    fullest = list(gather(sentences, limit))
    even = list(gather(sentences, limit, sum(map(len, sentences)) / max(len(fullest), 1)))
    return [join(part) for part in min(even, fullest, key=len)]


def join(sentences: Iterable[list[int]]) -> list[int]:
    return [id for sentence in sentences for id in sentence]
