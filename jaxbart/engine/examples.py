"""Examples as the model reads them, and batches of them. Training and the tasks share these."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxbart.layers.tokens import Tokens

IGNORED = -100  # The label of a token that has no loss.

# Any of: `source` and its `types` for the encoder, `target` for the decoder, and `labels`.
Example = dict[str, Sequence[int]]


class Batch(NamedTuple):
    """Rows of examples, padded or packed. `seq2seq_batch` and `packed_batches` make them.

    Attributes:
        source: the encoder's `ids`, with their `positions` and the `examples` that they belong to
            (numbered from 1 in each row; 0 at padding). None without an encoder.
        target: the same for the decoder.
        labels: for each token of the target or, without one, of the source. -100 is ignored.

    Examples:
        >>> batch = seq2seq_batch(tiny, [[5, 6], [7]], [[8, 2], [2]], start_token=0)
        >>> batch.source.examples.tolist(), batch.labels.tolist()
        ([[1, 1], [1, 0]], [[8, 2], [2, -100]])
    """

    source: Tokens | None
    target: Tokens | None
    labels: Int[Array, "*batch length"]

    @property
    def last(self) -> Tokens:
        """The tokens whose final states the head reads."""
        return self.target or self.source  # type: ignore[return-value]


def teacher_forced(source: Sequence[int], target: Sequence[int], start_token: int) -> Example:
    """The decoder reads the target one step behind the labels."""
    return {"source": source, "target": [start_token, *target[:-1]], "labels": target}


def pad_examples(examples: Sequence[Example], rows: int, lengths: Mapping[str, int]) -> Batch:
    """One example in each row."""
    return pack_rows([[x] for x in examples] + [[]] * (rows - len(examples)), lengths, examples[0])


def pack_rows(rows: Sequence[Sequence[Any]], lengths: Mapping[str, int], like: Any) -> Batch:
    """Each row's examples end to end. They have the keys of the example `like`.

    `lengths` has the width of each side that the model has, and of labels that are not for tokens.
    """

    def joined(name: str, side: str, filler: int, part: Callable[[int, Any], Any]) -> Any:
        """For each example, `part` of its number in the row and of its array of that name."""
        width = np.shape(like[name][0]) if name in like else ()  # Only real-valued labels have one.
        empty = np.float32("nan") if width else np.int32(filler)
        array = np.full((len(rows), lengths[side], *width), empty)
        for row, examples in zip(array, rows if name in like else (), strict=False):
            end = 0
            for number, example in enumerate(examples, 1):
                start, end = end, end + len(example[name])
                row[start:end] = part(number, example[name])
        return array

    def tokens(side: str) -> Tokens:
        has_types = side == "source" and "types" in like
        return Tokens(
            joined(side, side, 0, lambda _, ids: ids),
            joined(side, side, 0, lambda _, ids: np.arange(len(ids))),
            joined(side, side, 0, lambda number, _: number),
            joined("types", side, 0, lambda _, types: types) if has_types else None,
        )

    source, target = (tokens(side) if side in lengths else None for side in ("source", "target"))
    last = next(name for name in ("labels", "target", "source") if name in lengths)
    return Batch(source, target, joined("labels", last, IGNORED, lambda _, labels: labels))
