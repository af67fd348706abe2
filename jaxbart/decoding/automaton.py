"""A finite automaton over a model's tokens, in two arrays which compiled code can walk."""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

# State 0 is never left. For a pattern it is a dead end, and for stop strings one has been found.
SINK, START = 0, 1
# Two columns are special. Tokens with no text, such as EOS, have the first, which is all SINK.
# No token has the second, which is START for a state in which the text may end.
SILENT, MAY_END = 0, 1
MOST_ENTRIES = 2**23
_GROWTH = 4


class Automaton:
    """Tokens that lead from every state to the same state share a column of the table.

    Args:
        table: the next state, for each state and column.
        column_of: for each token.
        smallest: the table is padded to this size, or to a power of 4 times it, so that similar
            automata share a compiled program.
        stops: the strings that it looks for, if it is for `stop`.
    """

    def __init__(
        self,
        table: Int[np.ndarray, "state column"],
        column_of: Int[np.ndarray, " vocab"],
        smallest: int,
        stops: Sequence[str] = (),
    ) -> None:
        size = smallest
        while size < table.size:
            size *= _GROWTH
        self.table = np.pad(table.astype(np.int16).ravel(), (0, size - table.size))
        self.column_of, self.stops = column_of.astype(np.int32), tuple(stops)
        self.states, self.columns = table.shape
        contents = (self.table[: table.size].tobytes(), self.column_of.tobytes())
        self._digest = hashlib.sha256(b"".join(contents)).digest(), table.shape, self.stops

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + self.column_of.nbytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Automaton) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)
