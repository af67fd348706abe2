"""Carry a sentence's hidden spans through a model that can only read and write plain text.

A span that has a word's place is replaced by a stand-in, which the model copies. Tags are left out,
and put back around the words that the model's attention links to those that they enclosed.
"""

import functools
import html
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from jaxbart.errors import require
from jaxbart.tasks.translating.glossary import Glossary
from jaxbart.tasks.translating.projection import Align, Tag, with_tags
from jaxbart.tokenize.markup import (
    FILLER,
    LETTER,
    MARKER,
    Masked,
    Role,
    Span,
    depends_on_order,
    hide_markup,
)
from jaxbart.tokenize.tokenizer import Tokenizer

_FEW_WORDS = 16  # In letters.
_SHORTEST_READING = 3  # A shorter respelling of a name would also be found inside other words.
_LETTER = regex.compile(LETTER)
_OWN_WORD = regex.compile(r"\p{Lu}\p{Ll}|\p{L}{4}")  # And no unit or ending, as in `{width}px`.
_LONE_TAG = regex.compile(r"<[^<]*>")
_WORD_OR_CHARACTER = regex.compile(rf"{LETTER}+|(?!\s|{MARKER}|{FILLER})\X")
_RUN = regex.compile(r"l?w(?:s*[wl])*|s+|.")  # Of the kinds of pieces that `_pieces` names.
_PIECE = regex.compile(rf"{MARKER}|{FILLER}+|{LETTER}+|.", regex.DOTALL)
_APOSTROPHE = "\u2019"
# Letters that Unicode does not decompose into a plain letter and an accent.
_PLAIN_LETTERS = str.maketrans("ŁłØøĐđÐðĦħ\u0131ÆæŒœÞþßƏə", "LlOoDdDdHhiAaOoTtsEe")


class Protector:
    """Decides what to hide from a model, and what it reads instead.

    Args:
        tokenizer: the model's.
        glossary: terms and their translations.
        protect: whether to hide markup, and what the vocabulary cannot spell.
    """

    def __init__(
        self, tokenizer: Tokenizer, glossary: Mapping[str, str] | None, protect: bool
    ) -> None:
        require(isinstance(protect, bool), "protect", protect, "true or false")
        self._tokenizer, self._protect = tokenizer, protect
        self._glossary = Glossary({} if glossary is None else glossary)
        self._can_read = functools.cache(functools.partial(_can_spell, tokenizer))
        self._can_write = functools.cache(functools.partial(_can_spell, tokenizer.target))

    def mask(self, text: str) -> Masked:
        masked = Masked(text)
        if self._protect:
            hide_markup(masked)
        terms = self._glossary.find(masked)
        masked.hide_at([(x, self._term(text[x:y], z, masked.is_html)) for x, y, z in terms])
        if self._protect and not all(map(self._can_read, set(text))):
            masked.hide(_WORD_OR_CHARACTER, self._unspellable)
        return masked

    def can_read_most(self, text: str) -> bool:
        """False for more than a few words that are mostly in a script that the vocabulary lacks."""
        letters = [*filter(str.isalpha, text)]
        return len(letters) < _FEW_WORDS or 2 * sum(map(self._can_read, letters)) >= len(letters)

    def sentence(self, text: str, spans: Mapping[str, Span]) -> "Sentence":
        """What the model is to read of one sentence of a masked text."""
        if not spans:
            return Sentence(text, plain=text)
        pieces = _pieces(text, spans)
        is_inner = [x.strip() and not (span and span.role is Role.SYMBOL) for x, span in pieces]
        inner = list(itertools.compress(itertools.count(), is_inner))
        if not inner:
            return Sentence(text, before=text)
        before, after = (
            "".join(x for x, _ in y) for y in (pieces[: inner[0]], pieces[inner[-1] + 1 :])
        )
        sentence = Sentence(text, before, after)
        for place in range(inner[0], inner[-1] + 1):
            piece, span = pieces[place]
            if span is None:
                sentence.plain += piece
            elif span.role is Role.ESCAPE:
                sentence.plain += (
                    span.reading if self._can_copy(span.reading) else _respelled(span.reading)
                )
                sentence.escapes[span.reading] = piece
            elif span.role in (Role.OPENING, Role.CLOSING):
                sentence.tags.append(Tag(len(sentence.plain), piece, span.role))
            elif span.role is Role.SYMBOL and (span.reading or _clings(pieces, place)):
                # `&nbsp;` stands for a space, and so does a symbol between two words.
                is_between = (pieces[place - 1][0][-1] + pieces[place + 1][0][0]).isalpha()
                space = span.reading or " " * (is_between and "<wbr" not in span.text)
                sentence.plain += space
                sentence.tags.append(Tag(len(sentence.plain), piece, span.role, bool(space)))
            else:
                sentence.add_word(self._stand_in(span, piece, sentence), piece, span)
        return sentence

    def _term(self, text: str, translation: str, is_html: bool) -> Span:
        reading = translation if self._can_copy(translation) else _respelled(translation)
        written = html.escape(translation, quote=False) if is_html else translation
        return Span(text, Role.WORD, reading, written)

    def _unspellable(self, text: str) -> Span | None:
        if all(map(self._can_read, unicodedata.normalize("NFC", text))):
            return None
        if text == _APOSTROPHE:
            return Span(text, Role.ESCAPE, "'")
        if not any(map(str.isalpha, text)):
            return Span(text, Role.SYMBOL)
        respelled = _respelled(text)
        return Span(text, Role.WORD, respelled if len(respelled) >= _SHORTEST_READING else "")

    def _made_up_words(self) -> Iterator[str]:
        """X1, X2 and so on. A small vocabulary may lack the rare letters that serve best."""
        letters = [*filter(self._can_copy, "XZQYKVTA")] or ["X"]
        digits = [*filter(self._can_copy, "123456789")] or [""]
        for length in itertools.count(1):
            yield from map("".join, itertools.product(*[letters] * length, digits))

    def _can_copy(self, text: str) -> bool:
        return all(self._can_read(x) and self._can_write(x) for x in text)

    def _stand_in(self, span: Span, piece: str, sentence: "Sentence") -> str:
        """The span's own reading if the model can copy it, and else a made-up word.

        Inside a sentence, `[1]` disturbs the rest less than any word does, even a respelled name.
        At the start, a model takes it for a footnote's mark, and not for the subject.
        """
        is_inside = any(map(str.isalnum, sentence.plain)) and self._can_copy("[]")
        is_name = span.text[0].isupper() and not span.translation
        if (reading := span.reading) and self._can_copy(reading) and not (is_name and is_inside):
            is_taken = any(
                (reading in x.text or x.text in reading) and x.piece != piece
                for x in sentence.stand_ins
            )
            if reading == span.written or not (is_taken or reading in sentence.masked):
                return reading
        taken = " ".join([sentence.masked, *(x.text for x in sentence.stand_ins)])
        words = map("[{}]".format, itertools.count(1)) if is_inside else self._made_up_words()
        return next(word for word in words if word not in taken)


class StandIn(NamedTuple):
    text: str  # What the model reads, and has to write.
    piece: str  # Of the masked text.
    is_final: bool  # A glossary's translation stands for itself.


@dataclass
class Sentence:
    """A masked sentence, the `plain` one that the model reads, and the way back."""

    masked: str
    before: str = ""  # Symbols at its edges, which stay there.
    after: str = ""
    plain: str = ""
    stand_ins: list[StandIn] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)
    escapes: dict[str, str] = field(default_factory=dict)
    ordered: list[str] = field(default_factory=list)  # The stand-ins that may not change places.

    @property
    def has_spans(self) -> bool:
        return self.plain != self.masked

    def add_word(self, stand_in: str, piece: str, span: Span) -> None:
        self.plain += stand_in
        self.stand_ins.append(StandIn(stand_in, piece, stand_in == span.written))
        self.ordered += [stand_in] * depends_on_order(span)

    def is_kept_in(self, translation: str) -> bool:
        """Whether a translation of `plain` has every stand-in, in an order that is allowed."""
        found = [match[0] for match in self._find_stand_ins(translation)]
        counts = Counter(found)
        counts.update({x.text: translation.count(x.text) for x in self.stand_ins if x.is_final})
        in_order = [text for text in dict.fromkeys(found) if text in self.ordered] == self.ordered
        return in_order and not Counter(x.text for x in self.stand_ins) - counts

    def restored(self, translation: str, align: Align) -> str | None:
        """The translation with the markers of all spans in it, or None if one has no place."""
        if not self.is_kept_in(translation):
            return None
        pieces = [self.escapes.get(character, character) for character in translation]
        waiting = defaultdict[str, list[str]](list)
        for stand_in in self.stand_ins:
            waiting[stand_in.text].append(stand_in.piece)
        for match in self._find_stand_ins(translation):
            # A stand-in that the model repeated is dropped: a second `%s` would break its string.
            piece = waiting[match[0]].pop(0) if waiting[match[0]] else ""
            pieces[match.start() : match.end()] = [piece, *[""] * (len(match[0]) - 1)]
        for term in {x.text for x in self.stand_ins if x.is_final}:  # No tag may divide a term.
            for match in regex.finditer(regex.escape(term), translation):
                whole = "".join(pieces[match.start() : match.end()])
                pieces[match.start() : match.end()] = [whole, *[""] * (len(term) - 1)]
        text = with_tags(self.plain, self.tags, translation, pieces, align)
        return text and self.before + text + self.after

    def _find_stand_ins(self, translation: str) -> Iterator[regex.Match]:
        texts = sorted({x.text for x in self.stand_ins if not x.is_final}, key=len, reverse=True)
        return regex.finditer("|".join(map(regex.escape, texts)) or "(?!)", translation)


def _pieces(text: str, spans: Mapping[str, Span]) -> list[tuple[str, Span | None]]:
    """A masked text's characters and spans.

    A word-like span takes in a unit or ending that touches it, as in `{width}px`. If it touches a
    word, it clings to that word as a symbol does. Symbols run together.
    """
    pieces = [piece for piece in _PIECE.findall(text) if piece[0] != FILLER]
    words = {place for place, piece in enumerate(pieces) if _LETTER.match(piece)}
    own_words = {place for place in words if _OWN_WORD.match(pieces[place])}

    def kind(place: int) -> str:
        """w for a word-like span, s for a symbol, l for letters, and a dot for anything else."""
        if not (span := spans.get(pieces[place][0])):
            return "l" if place in words and place not in own_words else "."
        touched = words if _LONE_TAG.fullmatch(span.text) else own_words
        if span.role is Role.WORD and touched.intersection((place - 1, place + 1)):
            return "." if span.reading or depends_on_order(span) else "s"
        return "w" if span.role is Role.WORD else "s" if span[1:3] == (Role.SYMBOL, "") else "."

    found: list[tuple[str, Span | None]] = []
    for run in _RUN.finditer("".join(map(kind, range(len(pieces))))):
        own = pieces[run.start() : run.end()]
        if len(own) == 1 and run[0] != "s":
            found.append(("".join(own), spans.get(own[0][0])))
        else:
            whole = "".join(spans[x[0]].text if x[0] in spans else x for x in own)
            found.append(
                ("".join(own), Span(whole, Role.WORD if run[0].strip("s") else Role.SYMBOL))
            )
    return found


def _clings(pieces: Sequence[tuple[str, Span | None]], place: int) -> bool:
    """Whether a symbol touches the text before or after it, and does not stand as a word would."""
    before, after = pieces[place - 1][0], pieces[place + 1][0]
    return not (before.isspace() or before in "([") or after[0].isalnum()


def _can_spell(tokenizer: Tokenizer, character: str) -> bool:
    """A symbol must also come back as it was, where normalising would turn ™ into TM."""
    ids = tokenizer.text_ids(character, warn=False)
    is_symbol = unicodedata.category(character) in ("So", "Sm", "Sc", "No")
    return tokenizer.unknown_id not in ids and not (
        is_symbol and character not in tokenizer.decode(ids)
    )


def _respelled(word: str) -> str:
    """Without accents, as a name is often written abroad."""
    letters = unicodedata.normalize("NFKD", word.translate(_PLAIN_LETTERS))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
