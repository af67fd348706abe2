"""Find a glossary's terms in a text."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import regex

from jaxbart.errors import JaxbartError, require
from jaxbart.tokenize.markup import FILLER, LETTER, MARKER, Masked

_SPACE = regex.compile(r"\p{Zs}*+(?:\r?\n[ \t]*+)?")  # A term may run on over one line break.
_TERMS = ""  # The key in the trie under which the terms that end at a node are.


class _Word(NamedTuple):
    text: str  # With a space before it, if one is there.
    start: int
    end: int


class Glossary:
    """Terms match whole words, and the longest wins. One in lower case matches in any case.

    >>> glossary = Glossary({"car": "Kraftwagen", "car park": "Parkplatz"})
    >>> list(glossary.find(Masked("Car park: no cars, one car.")))
    [(0, 8, 'Parkplatz'), (23, 26, 'Kraftwagen')]
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        holds = isinstance(entries, Mapping) and all(
            isinstance(text, str) and text.strip() for entry in entries.items() for text in entry
        )
        require(holds, "glossary", entries, 'terms and translations, as {"car": "Kraftwagen"}')
        self._trie: dict[str, Any] = {}
        for term, given in entries.items():
            words = [word.text for word in _words(Masked(" ".join(term.split())))]
            node, translation = self._trie, " ".join(given.split())
            for word in words:
                node = node.setdefault(word.lower(), {})
            if node.setdefault(_TERMS, {}).setdefault("".join(words), translation) != translation:
                raise JaxbartError(f"The glossary translates {term!r} twice; keep one.")

    def find(self, masked: Masked) -> Iterator[tuple[int, int, str]]:
        """Each term's start and end, and its translation."""
        words, end = list(_words(masked)) if self._trie else [], 0
        for first, word in enumerate(words):
            if word.start >= end and (found := [*self._beginning_at(words, first)]):
                end, translation = found[-1]
                yield word.start, end, translation

    def _beginning_at(self, words: list[_Word], first: int) -> Iterator[tuple[int, str]]:
        node, term = self._trie, ""
        for place in range(first, len(words)):
            text = words[place].text if term else words[place].text.lstrip()
            if not (node := node.get(text.lower(), {})):
                return
            term, terms = term + text, node.get(_TERMS, {})
            if translation := terms.get(term) or terms.get(term.lower()):
                yield words[place].end, translation


def _words(masked: Masked) -> Iterator[_Word]:
    """Words and other characters as they read, however entities and apostrophes spell them."""
    readings = {ord(x): span.reading for x, span in masked.spans.items() if span.reading}
    letters = "".join(chr(x) for x, reading in readings.items() if reading.isalpha())
    letter = f"{LETTER}|[{letters}]{FILLER}*" if letters else LETTER
    plain, end = readings | {ord(FILLER): ""}, 0
    for match in regex.finditer(rf"(?:{letter})++|{MARKER}|\S", masked.text):
        if not (text := match[0].translate(plain).replace("\u2019", "'")).isspace():
            gap = masked.text[end : match.start()].translate(plain)
            space = " " if _SPACE.fullmatch(gap) else "\n"
            yield _Word(space * bool(gap) + unicodedata.normalize("NFC", text), *match.span())
            end = match.end()
