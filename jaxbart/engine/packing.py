"""Short examples share rows of tokens, so that little of a forward pass is padding."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxbart.engine.buckets import source_bucket
from jaxbart.engine.examples import Batch, Example, pack_rows
from jaxbart.engine.weights import Replica

# Attention costs the square of a row's length. Int8 attention also rounds keys in blocks of 64, so
# in a longer row an example's result would depend on where it lies.
LONGEST_SHARED_ROW = 64

Row = list[int]  # The indices of the examples that it holds.


class Place(NamedTuple):
    """Where an example's tokens lie in a packed batch: its target's, or else its source's."""

    index_of_example: int
    row: int
    tokens: slice


def length_of(example: Example) -> int:
    return max(len(ids) for name, ids in example.items() if name != "frames")


def row_length(replica: Replica, tokens: int, longest: int | None = None) -> int:
    """The padded length of a row that has this many tokens."""
    longest = longest or replica.config.first_stack.max_positions
    return source_bucket(tokens, longest, padding_is_cheap=replica.profile.skips_long_padding)


def assign_rows(
    replica: Replica, examples: Sequence[Example], most_per_row: int = LONGEST_SHARED_ROW
) -> list[Row]:
    """Rows with the longest examples first. Each is filled up with the longest that still fit."""
    lengths = list(map(length_of, examples))
    waiting, rows = sorted(range(len(examples)), key=lengths.__getitem__), list[Row]()
    # A front end or a replaced layer might mix a row's tokens without heeding the mask.
    config = replica.config
    may_share = replica.model.has_stock_layers and not config.source_features
    shared = may_share * min(
        LONGEST_SHARED_ROW, *(config.stack(x).max_positions for x in config.sides)
    )
    while waiting:
        rows.append([waiting.pop()])
        free = shared - lengths[rows[-1][0]]
        while len(rows[-1]) < most_per_row and (
            fitting := bisect.bisect_right(waiting, free, key=lengths.__getitem__)
        ):
            rows[-1].append(waiting.pop(fitting - 1))
            free -= lengths[rows[-1][-1]]
    return rows


def pack(
    examples: Sequence[Example], rows: Sequence[Row], batch_rows: int, lengths: dict[str, int]
) -> tuple[Batch, list[Place]]:
    """The arrays of `rows`, padded to `batch_rows`. `lengths` is by "source" and "target"."""
    last, places = "target" if "target" in lengths else "source", list[Place]()
    for number, row in enumerate(rows):
        ends = itertools.accumulate((len(examples[x][last]) for x in row), initial=0)
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        places += map(Place, row, itertools.repeat(number), spans)
    filled = [[examples[x] for x in row] for row in rows] + [[]] * (batch_rows - len(rows))
    return pack_rows(filled, lengths, examples[0]), places


def padded_lengths(
    replica: Replica, examples: Sequence[Example], rows: Sequence[Row], longest: int | None = None
) -> dict[str, int]:
    """The `lengths` that `pack` needs for these rows."""
    sides = [side for side in ("source", "target") if side in examples[0]]
    used = {x: max(sum(len(examples[i][x]) for i in row) for row in rows) for x in sides}
    return {side: row_length(replica, tokens, longest) for side, tokens in used.items()}
