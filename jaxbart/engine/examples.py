"""Examples as the model reads them, and batches of them. Training and the tasks share these."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxbart.config import Config
from jaxbart.layers.tokens import Tokens

IGNORED = -100  # The label of a token that has no loss.

# Any of: `source` with its `types` or `frames` for the encoder, `target` for the decoder, and
# `labels`. Other names go to a batch's `extras`, but for those with a leading _, which stay behind.
Example = dict[str, Any]
_USUAL_NAMES = ("source", "types", "frames", "target", "labels")


class Batch(NamedTuple):
    """Rows of examples, padded or packed. `seq2seq_batch` and `packed_batches` make them.

    Attributes:
        source: the encoder's `ids`, with their `positions` and the `examples` that they belong to
            (numbered from 1 in each row; 0 at padding). None without an encoder.
        target: the same for the decoder.
        labels: for each token of the target or, without one, of the source. -100 is ignored.
        extras: an objective's other arrays, by name.

    Examples:
        >>> batch = seq2seq_batch(tiny, [[5, 6], [7]], [[8, 2], [2]], start_token=0)
        >>> batch.source.examples.tolist(), batch.labels.tolist()
        ([[1, 1], [1, 0]], [[8, 2], [2, -100]])
    """

    source: Tokens | None
    target: Tokens | None
    labels: Int[Array, "*batch length"]
    extras: Mapping[str, Array] = {}

    @property
    def last(self) -> Tokens:
        """The tokens whose final states the head reads."""
        return self.target or self.source  # type: ignore[return-value]


def teacher_forced(source: Sequence[int], target: Sequence[int], start_token: int) -> Example:
    """The decoder reads the target one step behind the labels."""
    return {"source": source, "target": [start_token, *target[:-1]], "labels": target}


def of_frames(config: Config, frames: np.ndarray) -> Example:
    """Each position has an id past the vocabulary, so that no logits processor acts on it."""
    frames = np.pad(frames, ((0, -len(frames) % config.frames_per_position), (0, 0)))
    ids = [config.vocab_size] * (len(frames) // config.frames_per_position)
    return {"source": ids, "frames": frames.astype(np.float32, copy=False)}


def continued(prompt: Sequence[int], answer: Sequence[int]) -> Example:
    """A decoder alone reads both, and learns only the answer."""
    return {"target": [*prompt, *answer][:-1], "labels": [*[IGNORED] * (len(prompt) - 1), *answer]}


def as_alternatives(examples: Sequence[Example]) -> Example:
    """Several targets for one source, as one example. Its target and labels gain a last axis."""
    shape = max(len(x["target"]) for x in examples), len(examples)
    target, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
    for column, example in enumerate(examples):
        length = len(example["target"])
        target[:length, column], labels[:length, column] = example["target"], example["labels"]
    return examples[0] | {"target": target, "labels": labels}


def pad_examples(examples: Sequence[Example], rows: int, lengths: Mapping[str, int]) -> Batch:
    """One example in each row."""
    return pack_rows([[x] for x in examples] + [[]] * (rows - len(examples)), lengths, examples[0])


def pack_rows(rows: Sequence[Sequence[Any]], lengths: Mapping[str, int], like: Any) -> Batch:
    """Each row's examples end to end. They have the keys of the example `like`.

    `lengths` has the width of each side that the model has, and of each name that has an entry for
    each example and not for each token.
    """
    last = "target" if "target" in lengths else "source"
    if "frames" in like:
        per_position = len(like["frames"]) // len(like["source"])
        lengths = {**lengths, "frames": lengths["source"] * per_position}

    def joined(name: str, empty: np.ndarray, part: Callable[[int, Any], Any]) -> Any:
        """For each example, `part` of its number in the row and of its array of that name."""
        length = lengths.get(name) or lengths["source" if name == "types" else last]
        array = np.full((len(rows), length, *empty.shape), empty)
        for row, examples in zip(array, rows if name in like else (), strict=False):
            end = 0
            for number, example in enumerate(examples, 1):
                start, end = end, end + len(example[name])
                row[start:end] = part(number, example[name])
        return array

    def values(name: str) -> Any:
        entry = np.asarray(like.get(name, [0])[0])
        is_real, is_label = entry.dtype.kind == "f", name == "labels"
        filler = (np.nan if is_real else IGNORED) if is_label else 0
        return joined(name, np.full(entry.shape, filler, "f4" if is_real else "i4"), lambda _, x: x)

    def tokens(side: str) -> Tokens:
        zero = np.zeros((), np.int32)
        positions = joined(side, zero, lambda _, ids: np.arange(len(ids)))
        examples = joined(side, zero, lambda number, _: number)
        others = {x: values(x) for x in ("types", "frames") if side == "source" and x in like}
        return Tokens(values(side), positions, examples, **others)

    source, target = (tokens(side) if side in lengths else None for side in ("source", "target"))
    others = sorted(x for x in like if x not in _USUAL_NAMES and not x.startswith("_"))
    return Batch(source, target, values("labels"), {name: values(name) for name in others})
