"""From automata over bytes to automata over a vocabulary's tokens."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from jaxbart.decoding.automaton import MAY_END, MOST_ENTRIES, SILENT, SINK, START, Automaton
from jaxbart.errors import JaxbartError
from jaxbart.structured import byte_automata
from jaxbart.structured.byte_automata import ByteAutomaton, distinct_rows, too_large

# The smallest tables. Most schemas fit the first, and most lists of stop strings the second.
_PATTERN_ENTRIES, _STOP_ENTRIES = 2**19, 2**15
_KEPT = 16


class Vocabulary(NamedTuple):
    spellings: tuple[bytes, ...]  # What each of the model's tokens adds to a text.
    drops_opening_space: bool


@functools.lru_cache(_KEPT)
def for_pattern(expression: str, name: str, vocabulary: Vocabulary) -> Automaton:
    """It allows only tokens after which the vocabulary can still complete a match."""
    automaton = byte_automata.matching(expression, name)
    table, column_of = _over_tokens(automaton, vocabulary, name)
    can_end = _can_end(table)
    if not can_end[START]:
        raise JaxbartError(
            f"The model's vocabulary cannot spell any text that fits {name}, such as "
            f"{automaton.shortest_text()!r:.60}; use a model that has those characters."
        )
    return Automaton(np.where(can_end[table], table, SINK), column_of, _PATTERN_ENTRIES)


@functools.lru_cache(_KEPT)
def for_stops(stops: tuple[str, ...], spelt: frozenset[str], vocabulary: Vocabulary) -> Automaton:
    """`spelt` has the `stops` as tokens may spell them, before the tokenizer tidies its text."""
    automaton = byte_automata.finding({text.encode(errors="surrogatepass") for text in spelt})
    return Automaton(*_over_tokens(automaton, vocabulary, "stop"), _STOP_ENTRIES, stops)


@functools.cache
def for_no_stops(vocab_size: int) -> Automaton:
    """It finds nothing, and lets a request share its batch with those that have stop strings."""
    return Automaton(np.full((2, 2), SINK), np.full(vocab_size, SILENT), _STOP_ENTRIES)


def _over_tokens(
    automaton: ByteAutomaton, vocabulary: Vocabulary, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The table and `column_of` of an `Automaton`.

    A run of bytes has an effect: the state that it leads to, from each state. There are far fewer
    effects than tokens, so each step from one effect to another is worked out only once.
    """
    table, may_end = automaton.skipping_a_space() if vocabulary.drops_opening_space else automaton
    firsts, kinds = distinct_rows(table.T)
    steps, kind_of_byte = table.T[firsts].astype(np.int16), bytes(kinds.tolist())
    effects = [np.arange(len(table), dtype=np.int16)]
    numbers: dict[bytes, int] = {}

    @functools.cache
    def after(effect: int, kind: int) -> int:
        longer = steps[kind][effects[effect]]
        if (number := numbers.setdefault(longer.tobytes(), len(effects))) == len(effects):
            if (len(effects) + 2) * len(table) > MOST_ENTRIES:
                raise too_large(name, f"{MOST_ENTRIES:,} entries")
            effects.append(longer)
        return number

    found = [functools.reduce(after, x.translate(kind_of_byte), 0) for x in vocabulary.spellings]
    used, columns = np.unique([0, *found], return_inverse=True)
    special = np.array([np.full(len(table), SINK), np.where(may_end, START, SINK)], np.int16)
    table = np.column_stack([*special, *(effects[effect] for effect in used[1:])])
    return table, np.where(columns[1:] == 0, SILENT, columns[1:] + MAY_END)


def _can_end(table: np.ndarray) -> np.ndarray:
    """For each state, whether some tokens lead from it to one where the text may end."""
    sources = collections.defaultdict(list)
    for state, targets in enumerate(table[:, MAY_END + 1 :]):
        for target in np.unique(targets).tolist():
            sources[target].append(state)
    can_end = table[:, MAY_END] != SINK
    waiting = np.flatnonzero(can_end).tolist()
    while waiting:
        new = [state for state in sources[waiting.pop()] if not can_end[state]]
        can_end[new] = True
        waiting += new
    return can_end
