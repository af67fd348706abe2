"""Automata that read a text's UTF-8, a byte at a time."""

import collections
import subprocess
import sys
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxbart.decoding.automaton import SINK, START
from jaxbart.errors import JaxbartError
from jaxbart.structured import determinize

_ROUNDS_TO_MINIMIZE = 100
_SPACE = ord(" ")


class ByteAutomaton(NamedTuple):
    """Its states are numbered as those of `Automaton` are."""

    table: Int[np.ndarray, "state 256"]
    may_end: Bool[np.ndarray, " state"]

    def skipping_a_space(self) -> "ByteAutomaton":
        """The same, but an opening space is not read, since the tokenizer drops it."""
        moved = len(self.table)  # The old start gets this number.
        table = np.where(self.table == START, moved, self.table)
        table = np.vstack([table, table[START]])
        table[START, _SPACE] = moved
        return ByteAutomaton(table, np.append(self.may_end, self.may_end[START]))

    def shortest_text(self) -> str:
        texts, waiting = {SINK: b"", START: b""}, collections.deque([START])
        while not self.may_end[state := waiting.popleft()]:
            for byte, target in enumerate(self.table[state].tolist()):
                if target not in texts:
                    texts[target] = texts[state] + bytes([byte])
                    waiting.append(target)
        return texts[state].decode()


def too_large(name: str, limit: str) -> JaxbartError:
    return JaxbartError(
        f"{name} needs an automaton past the limit of {limit}; make it shorter, or lower or remove "
        "its counts, such as maxLength, maxItems and {1,1000}."
    )


def matching(expression: str, name: str) -> ByteAutomaton:
    """For the texts that a regular expression matches whole. Errors call it `name`."""
    command = [sys.executable, "-P", determinize.__file__]
    run = subprocess.run(command, input=expression.encode(), capture_output=True)
    if run.returncode < 0 or run.returncode == determinize.TOO_LARGE:
        raise too_large(
            name, f"{determinize.MOST_STATES:,} states or {determinize.SECONDS} seconds"
        )
    if run.returncode == determinize.INVALID:
        raise JaxbartError(
            f"{name} has a part that no text can match, or is nested too deeply; make it simpler."
        )
    if run.returncode:
        last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise JaxbartError(f"outlines-core failed on {name} ({last_line}); install it again.")
    entries = np.frombuffer(run.stdout, np.int16).reshape(-1, 257)
    return _minimized(ByteAutomaton(entries[:, :-1], entries[:, -1] != SINK))


def finding(texts: Collection[bytes]) -> ByteAutomaton:
    """It reaches SINK where the first of `texts` ends (Aho and Corasick 1975)."""
    beginnings = sorted({x[:length] for x in texts for length in range(len(x))} | {b""}, key=len)
    numbers = {text: number for number, text in enumerate(beginnings, START)}
    following = collections.defaultdict(set)
    for text in texts:
        for length, byte in enumerate(text):
            following[text[:length]].add(byte)
    table = np.full((1 + len(numbers), 256), START, np.int16)
    table[SINK] = SINK
    fallbacks = {b"": START}  # The state after each beginning without its first byte.
    for text, state in numbers.items():
        table[state] = table[fallbacks[text]]
        for byte in following[text]:
            longer = text + bytes([byte])
            fallbacks[longer] = table[state, byte]
            is_found = longer in texts or fallbacks[longer] == SINK
            table[state, byte] = SINK if is_found else numbers[longer]
    return ByteAutomaton(table, np.zeros(len(table), bool))


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of the first of each kind of row, in order, and each row's kind."""
    numbers: dict[bytes, int] = {}
    kinds = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], np.int32)
    return np.unique(kinds, return_index=True)[1], kinds


def _minimized(automaton: ByteAutomaton) -> ByteAutomaton:
    """Merge the states that no text tells apart (Moore 1956), as those of a list's items are.

    Each round looks one byte further. A long count needs many rounds and has little to merge.
    """
    table, may_end = automaton
    distinct_bytes = table[:, distinct_rows(table.T)[0]]
    firsts, groups = distinct_rows(np.column_stack([may_end, np.arange(len(table)) == SINK]))
    for _ in range(min(_ROUNDS_TO_MINIMIZE, 2**19 // len(table))):
        count = len(firsts)
        firsts, groups = distinct_rows(np.column_stack([groups, groups[distinct_bytes]]))
        if len(firsts) == count:
            return ByteAutomaton(groups[table[firsts]], may_end[firsts])
    return automaton
