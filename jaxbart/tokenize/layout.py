"""Take the sentences out of a document, and put others back in their places."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxbart.tokenize.markup import FILLER
from jaxbart.tokenize.sentences import split_sentences

_LINE_BREAK = re.compile(r"(\r\n|[\n\r\f\v\x85\u2028\u2029])")
# Indentation, then any marks of a list, a quotation or a heading.
_MARGIN = re.compile(r"\s*(?:(?:[-*+\u2022>]|#{1,6}|\d{1,3}[.)])\s+)*")
_UNSPACED_STOPS = tuple("\u3002\uff01\uff1f\uff0c\u300d")  # No space follows these.
_SPACES = re.compile(" ")
_ORDINAL = re.compile(r"(?<![\w.,])\d{1,2}\.$")
# Text that was wrapped to a margin has lines of about one length, within these.
_WRAP_WIDTHS, _RAGGEDNESS = range(55, 121), 20


class Paragraph(NamedTuple):
    """A line, or the lines of a paragraph that was wrapped to a margin."""

    margin: str  # What comes before the first sentence, and is kept as it is.
    sentences: list[str]  # Each with the white space before it.
    wraps: list[str]  # The line breaks inside a wrapped paragraph, with their indentation.
    ending: str


def read_layout(
    text: str, split: Callable[[str], Iterable[str]], *, flows: bool = False
) -> list[Paragraph]:
    """The text's blocks. A line with no letter, such as a rule or a number, has no sentences.

    Args:
        text: a whole document.
        split: gives the sentences of one line, which must join to give that line again.
        flows: its line breaks are only spaces, as in HTML.
    """
    pieces = _LINE_BREAK.split(text)
    lines = zip(pieces[::2], [*pieces[1::2], ""], strict=True)
    blocks, is_prose = [], str.strip if flows else _has_letters
    for _, group in itertools.groupby(lines, lambda line: bool(is_prose(line[0]))):
        paragraph = list(group)
        texts = [line for line, _ in paragraph]
        are_items = any(_margin(line).strip() or "\t" in line.strip() for line in texts[1:])
        if not any(map(_has_letters, texts)):
            blocks += [Paragraph(line, [], [], ending) for line, ending in paragraph]
        elif not are_items and (flows or _is_wrapped(texts)):
            blocks.append(_block(paragraph, split))
        else:  # Only a line that begins inside a hidden span continues the one before.
            starts = [i for i, line in enumerate(texts) if not i or line.lstrip()[0] != FILLER]
            runs = itertools.pairwise([*starts, len(texts)])
            blocks += [_block(paragraph[first:end], split) for first, end in runs]
    return blocks


def fill_layout(blocks: Sequence[Paragraph], replacements: Iterable[str]) -> str:
    """The document with each sentence replaced by the next of `replacements`."""
    replacements, pieces = iter(replacements), []
    for block in blocks:
        body = ""
        for sentence in block.sentences:
            if replacement := " ".join(next(replacements).split()):
                space = sentence.removesuffix(sentence.lstrip())
                usual = "" if body.endswith(_UNSPACED_STOPS) else " "
                body += ((space if space.strip(" ") else usual) if body else "") + replacement
        pieces += [block.margin, _wrapped(body, block.wraps), block.ending]
    return "".join(pieces)


def line_sentences(line: str, *, dotted_ordinals: bool = False) -> Iterator[str]:
    """A line's sentences, cut only where the next one clearly begins. A tab also ends one.

    Args:
        line: text without line breaks.
        dotted_ordinals: the language writes "3." for "3rd", as German does.
    """
    for cell in re.findall(r"\s*[^\t]+", line):
        uses_capitals, sentence = cell != cell.lower(), ""
        for piece in split_sentences(cell):
            goes_on = (
                (uses_capitals and piece.lstrip()[:1].islower())  # As after "approx."
                or (dotted_ordinals and _ORDINAL.search(sentence[-4:]))
                or not (_has_letters(piece) and _has_letters(sentence))
            )
            if not goes_on:
                yield sentence
                sentence = ""
            sentence += piece
        yield sentence


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _margin(line: str) -> str:
    return match[0] if (match := _MARGIN.match(line)) else ""


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Whether a sentence runs on over a line break, in lines that fill one width."""
    lengths = [len(line.rstrip()) for line in lines]
    width = max(lengths)
    return (
        width in _WRAP_WIDTHS
        and all(length >= width - _RAGGEDNESS for length in lengths[:-1])
        and any(line != line.lower() for line in lines)
        and any(
            line.rstrip()[-1] not in ".!?" and (first.islower() or first == FILLER)
            for line, first in zip(lines, (x.lstrip()[0] for x in lines[1:]), strict=False)
        )
    )


def _block(lines: Sequence[tuple[str, str]], split: Callable[[str], Iterable[str]]) -> Paragraph:
    margin, (last, ending) = _margin(lines[0][0]), lines[-1]
    body = " ".join(line.removeprefix(_margin(line)).rstrip() for line, _ in lines)
    body = body.replace(f" {FILLER}", FILLER)
    wraps = [end + _margin(line) for (_, end), (line, _) in itertools.pairwise(lines)]
    return Paragraph(margin, list(split(body)), wraps, last.removeprefix(last.rstrip()) + ending)


def _wrapped(text: str, wraps: Sequence[str]) -> str:
    """The text in lines of about one length, with one of `wraps` between each two."""
    lines, start = [], 0
    for index, wrap in enumerate(wraps):
        even = (len(text) - start) // (len(wraps) - index + 1)
        spaces = (match.start() for match in _SPACES.finditer(text, start, start + 2 * even + 1))
        # Chinese has no spaces and may be cut anywhere, but a lone word stays whole.
        is_unspaced = text.endswith(_UNSPACED_STOPS)
        anywhere = start + even if is_unspaced else text.find(" ", start) % (len(text) + 1)
        cut = min(spaces, key=lambda place: abs(place - start - even), default=anywhere)
        lines += [text[start:cut], wrap]
        start = cut + text.startswith(" ", cut)
    return "".join([*lines, text[start:]])
