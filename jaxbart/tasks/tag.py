"""Label each token of a text, and join the tokens into entities."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Array, Float

from jaxbart.config import Config
from jaxbart.engine.examples import Example
from jaxbart.errors import require_choice, require_integer
from jaxbart.functional.checks import check_ids
from jaxbart.functional.heads import head_logits
from jaxbart.functional.params import Params
from jaxbart.tasks.passes import run_passes
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import ids_of
from jaxbart.tasks.task import checked_batch_size
from jaxbart.tokenize.offsets import token_offsets

Grouping = Literal["word", "token", "none"]

_OUTSIDE = "O"
# Begin, inside, end or last, and single or unit.
_PLACE_IN_ENTITY = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)
# Thai, Lao, Myanmar, Khmer, kana and ideographs, in which letters that touch need not be one word.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]"
)


@dataclass(frozen=True, kw_only=True)
class Entity:
    text: str  # It is the tagged text's `[start:end]`.
    label: str
    start: int
    end: int
    score: float  # The mean probability of its words' or tokens' labels.


@dataclass(frozen=True, kw_only=True)
class Tagging:
    entities: list[Entity]


class TextTokens(NamedTuple):
    text: str
    ids: list[int]


class Labelled(NamedTuple):
    """A token or a word, with its likeliest label."""

    start: int
    end: int
    label: str
    score: float


class Tagger:
    """Finds the entities in texts of any length.

    Args:
        grouping: "word" gives each word its first token's label, and joins words into entities.
            "token" joins tokens by their own labels. "none" gives each token with its full label.
        window: the most tokens that the model reads at once. By default, all that it can.
        stride: how many tokens a window shares with the one before. By default, a quarter.
        batch_size: how many windows run at once.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        grouping: Grouping = "word",
        window: int | None = None,
        stride: int | None = None,
        batch_size: int = 16,
    ) -> None:
        runtime.require_head("tag", "tokens")
        require_choice("grouping", grouping, get_args(Grouping))
        window = runtime.window if window is None else window
        require_integer("window", window, 8, runtime.window)
        self._room = runtime.tokenizer.room(window)
        self._stride = self._room // 4 if stride is None else stride
        require_integer("stride", self._stride, 0, self._room - 1)
        self._runtime, self._grouping = runtime, grouping
        self._batch_size = checked_batch_size(batch_size)

    def prepare(self, input: Any, name: str) -> TextTokens:
        ids = ids_of(self._runtime, input, name, "chunk")
        for start in self._starts(ids):
            check_ids(np.asarray(ids[start : start + self._room]), self._runtime.config, name)
        return TextTokens(input, ids)

    def run(self, items: Iterable[TextTokens]) -> Iterator[Tagging]:
        tokenizer = self._runtime.tokenizer
        found = run_passes(self._runtime, _logits, items, self._examples, self._batch_size)
        for (text, ids), windows in found:
            offsets = token_offsets(tokenizer, text, ids)
            labels = self._best_labels(ids, windows)
            tokens = [Labelled(*span, *label) for span, label in zip(offsets, labels, strict=True)]
            spellings = list(map(tokenizer.name, ids))
            units = _units(text, tokens, spellings, whole_words=self._grouping == "word")
            yield Tagging(entities=entities_of(text, units, join=self._grouping != "none"))

    def _starts(self, ids: Sequence[int]) -> range:
        last = max(len(ids) - self._stride, min(len(ids), 1))
        return range(0, last, self._room - self._stride)

    def _examples(self, item: TextTokens) -> list[Example]:
        parts = (item.ids[start : start + self._room] for start in self._starts(item.ids))
        return [self._runtime.settings.example_of(self._runtime.tokenizer.wrap(x)) for x in parts]

    def _best_labels(self, ids: list[int], windows: list[np.ndarray]) -> list[tuple[str, float]]:
        """Windows that overlap each label the half of the overlap that is nearer their middle."""
        names, opening = self._runtime.config.labels, self._runtime.tokenizer.wrap([]).last_start
        logits: Float[np.ndarray, "token label"] = np.empty((len(ids), len(names)), np.float32)
        for start, window in zip(self._starts(ids), windows, strict=True):
            skipped, length = start and self._stride // 2, min(self._room, len(ids) - start)
            logits[start + skipped : start + length] = window[opening:][skipped:length]
        scores = np.exp(logits.max(-1) - np.logaddexp.reduce(logits, -1)).tolist()
        return [(names[best], x) for best, x in zip(logits.argmax(-1), scores, strict=True)]


def _units(
    text: str, tokens: Sequence[Labelled], spellings: Sequence[str], *, whole_words: bool
) -> list[Labelled]:
    """Words, or tokens of whole characters. Each has its first token's label; spaces have none."""
    units: list[Labelled] = []
    for token, spelling in zip(tokens, spellings, strict=True):
        # SentencePiece's mark of a word's start can be a token, and is then the word's first.
        if token.start == token.end and not (whole_words and spelling == "▁"):
            continue
        shares_character = units and token.start < units[-1].end
        if shares_character or (
            whole_words and units and _continues(text, units[-1], token, spelling)
        ):
            units[-1] = units[-1]._replace(end=token.end)
        else:
            units.append(token)
    return [unit for unit in units if unit.start < unit.end]


def _continues(text: str, word: Labelled, token: Labelled, spelling: str) -> bool:
    if spelling.startswith("##") and not text.startswith("#", token.start):
        return True  # WordPiece says so itself.
    if not word.end == token.start < token.end:
        return False
    seam = text[token.start - 1 : token.start + 1]
    are_letters = all(unicodedata.category(character)[0] in "LMN" for character in seam)
    return word.start == word.end or (are_letters and not _UNSPACED.search(seam))


def entities_of(text: str, units: Iterable[Labelled], *, join: bool) -> list[Entity]:
    """With `join`, B-PER I-PER B-PER is two entities labelled PER. What is outside is dropped."""
    groups: list[tuple[str, list[Labelled]]] = []
    is_open = False
    for unit in units:
        parts = _PLACE_IN_ENTITY.fullmatch(unit.label) if join else None
        place, label = parts.groups() if parts else ("S", unit.label)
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
        if label != _OUTSIDE
    ]


def _logits(params: Params, config: Config, hidden: Array, *_: Any) -> Array:
    return head_logits(params, config, hidden)
