"""Label each token of a text, and join the tokens into entities."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
from jaxtyping import Float, Int

from jaxbart.engine.examples import Example
from jaxbart.errors import blamed_on, require_integer
from jaxbart.layers.tokens import check_ids
from jaxbart.tasks.base.arguments import TagArguments, with_defaults
from jaxbart.tasks.base.passes import head_logits, run_passes
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import checked_text
from jaxbart.tokenize.offsets import token_offsets

_OUTSIDE = "O"
_SECTION_CHARACTERS = 2**14
# The last space between two words; or, in a script without spaces, the last symbol; or anywhere.
_UP_TO_A_CUT = [re.compile(x, re.DOTALL) for x in (r".*\S(?= \S)", r".+(?=\W)", ".+")]
# Begin, inside, end or last, and single or unit.
_PLACE_IN_ENTITY = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)
# Thai, Lao, Myanmar, Khmer, kana and ideographs, in which letters that touch need not be one word.
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]"


@dataclass(frozen=True, kw_only=True)
class Entity:
    """A labelled span of a text.

    Attributes:
        text: the input's `[start:end]`.
        label: such as "PER".
        start: the index of the entity's first character in the input.
        end: the index after its last character.
        score: the mean probability of its words' or tokens' labels.
    """

    text: str
    label: str
    start: int
    end: int
    score: float


@dataclass(frozen=True, kw_only=True)
class Tagging:
    """The result of `Model.tag`.

    Attributes:
        entities: in the order of the text.
    """

    entities: list[Entity]


@dataclass(frozen=True, eq=False)
class TextTokens:
    """A text and its ids. A long one is tokenised in sections, which bounds the memory."""

    text: str
    ids: Int[np.ndarray, " token"]
    section_ends: list[tuple[int, int]]  # In characters, and in tokens.


class _Window(NamedTuple):
    text_number: int
    tokens: TextTokens
    start: int


class Labelled(NamedTuple):
    """A token or a word, with its likeliest label."""

    start: int
    end: int
    label: str
    score: float


class Tagger:
    """Finds the entities in texts of any length."""

    def __init__(self, runtime: Runtime, **given: Unpack[TagArguments]) -> None:
        self._runtime, self._settings = runtime, with_defaults(TagArguments, given)
        runtime.require_head("tag", "tokens")
        window, stride = self._settings["window"], self._settings["stride"]
        window = runtime.window if window is None else window
        require_integer("window", window, 8, runtime.window)
        self._length = runtime.tokenizer.text_limit(window)
        self._stride = self._length // 4 if stride is None else stride
        require_integer("stride", self._stride, 0, self._length - 1)

    def prepare(self, input: Any, name: str) -> TextTokens:
        sections, ends = list[np.ndarray](), [(0, 0)]
        for section in _sections(checked_text(input, name)):
            with blamed_on(f"{name}, after character {ends[-1][0]:,}" if sections else name):
                ids = np.array(self._runtime.tokenizer.text_ids(section), np.int32)
            for start in range(0, len(ids), self._length):
                check_ids(ids[start : start + self._length], self._runtime.config, name)
            sections.append(ids)
            ends.append((ends[-1][0] + len(section), ends[-1][1] + len(ids)))
        return TextTokens(input, np.concatenate(sections), ends)

    def run(self, items: Iterable[TextTokens]) -> Iterator[Tagging]:
        windows = (
            _Window(number, tokens, start)
            for number, tokens in enumerate(items)
            for start in self._starts(tokens)
        )
        found = run_passes(
            self._runtime, head_logits, windows, self._examples, self._settings["batch_size"]
        )
        for (_, tokens), own in itertools.groupby(found, lambda result: result[0][:2]):
            labels = (x for window, [logits] in own for x in self._best_labels(window, logits))
            spelt = (
                (Labelled(*span, *label), spelling)
                for (span, spelling), label in zip(self._spans(tokens), labels, strict=True)
            )
            units = _units(tokens.text, spelt, whole_words=self._settings["grouping"] == "word")
            yield Tagging(
                entities=entities_of(tokens.text, units, join=self._settings["grouping"] != "none")
            )

    def _starts(self, tokens: TextTokens) -> range:
        return range(0, max(len(tokens.ids) - self._stride, 1), self._length - self._stride)

    def _examples(self, window: _Window) -> list[Example]:
        ids = window.tokens.ids[window.start : window.start + self._length].tolist()
        return [self._runtime.settings.example_of(self._runtime.tokenizer.wrap(ids))]

    def _best_labels(
        self, window: _Window, logits: Float[np.ndarray, "token label"]
    ) -> Iterator[tuple[str, float]]:
        """Where two windows overlap, each labels the half that is nearer to its own middle."""
        starts, half = self._starts(window.tokens), self._stride // 2
        is_last = window.start == starts[-1]
        end = len(window.tokens.ids) - window.start if is_last else starts.step + half
        opening = len(self._runtime.tokenizer.opening)
        logits = logits[opening:][half if window.start else 0 : end]
        scores = np.exp(logits.max(-1) - np.logaddexp.reduce(logits, -1)).tolist()
        names = (self._runtime.config.labels[best] for best in logits.argmax(-1))
        return zip(names, scores, strict=True)

    def _spans(self, tokens: TextTokens) -> Iterator[tuple[tuple[int, int], str]]:
        """Where each token is in the text, and how the vocabulary spells it."""
        tokenizer = self._runtime.tokenizer
        for (begin, first), (end, last) in itertools.pairwise(tokens.section_ends):
            ids = tokens.ids[first:last].tolist()
            offsets = token_offsets(tokenizer, tokens.text[begin:end], ids)
            for (start, stop), id in zip(offsets, ids, strict=True):
                yield (begin + start, begin + stop), tokenizer.name(id)


def _sections(text: str) -> Iterator[str]:
    """Split `text` before spaces, so that the parts give the same tokens as the whole text."""
    start = 0
    while len(text) - start > _SECTION_CHARACTERS:
        part = text[start : start + _SECTION_CHARACTERS]
        cut = next(filter(None, (pattern.match(part) for pattern in _UP_TO_A_CUT)))
        yield cut[0]
        start += cut.end()
    yield text[start:]


def _units(
    text: str, tokens: Iterable[tuple[Labelled, str]], *, whole_words: bool
) -> Iterator[Labelled]:
    """Words, or tokens of whole characters. Each has its first token's label; spaces have none."""
    unit: Labelled | None = None
    for token, spelling in tokens:
        # SentencePiece's mark of a word's start can be a token, and is then the word's first.
        if token.start == token.end and not (whole_words and spelling == "▁"):
            continue
        if unit and (
            token.start < unit.end or (whole_words and _continues(text, unit, token, spelling))
        ):
            unit = unit._replace(end=token.end)
            continue
        if unit and unit.start < unit.end:
            yield unit
        unit = token
    if unit and unit.start < unit.end:
        yield unit


def _continues(text: str, word: Labelled, token: Labelled, spelling: str) -> bool:
    if spelling.startswith("##") and not text.startswith("#", token.start):
        return True  # WordPiece says so itself.
    if not word.end == token.start < token.end:
        return False
    seam = text[token.start - 1 : token.start + 1]
    are_letters = all(unicodedata.category(character)[0] in "LMN" for character in seam)
    return word.start == word.end or (are_letters and not re.search(_UNSPACED, seam))


def entities_of(text: str, units: Iterable[Labelled], *, join: bool) -> list[Entity]:
    """With `join`, B-PER I-PER B-PER is two entities labelled PER. Units labelled O are dropped."""
    groups: list[tuple[str, list[Labelled]]] = []
    is_open = False
    for unit in units:
        parts = _PLACE_IN_ENTITY.fullmatch(unit.label) if join else None
        place, label = parts.groups() if parts else ("S", unit.label)
        if label == _OUTSIDE:
            is_open = False
            continue
        if is_open and label == groups[-1][0] and place not in ("B", "S", "U"):
            groups[-1][1].append(unit)
        else:
            groups.append((label, [unit]))
        is_open = place in (None, "B", "I")
    return [
        Entity(
            text=text[group[0].start : group[-1].end],
            label=label,
            start=group[0].start,
            end=group[-1].end,
            score=sum(unit.score for unit in group) / len(group),
        )
        for label, group in groups
    ]
