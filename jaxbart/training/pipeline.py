"""Batches through Grain: shuffled, packed by token count, deterministic and resumable.

Packing puts several examples in a row. Every batch then has one shape, so the step compiles once,
and little of it is padding.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from jaxbart.engine.examples import IGNORED, Batch, Example, as_batch
from jaxbart.training.corpus import Corpus
from jaxbart.training.objectives import Objective

_SHORTEST_ROW = 64
_OPEN_ROWS = 64  # An example goes in the first of this many rows that has room for it.


@dataclass(frozen=True)
class Shape:
    rows: int
    lengths: Mapping[str, int]  # Of the source and the target, where there is one.


def batch_shape(corpora: Sequence[Corpus], batch_tokens: int) -> Shape:
    """Rows that hold the longest example, with sides that fill up at about the same rate."""
    totals = {x: corpora[0].total[x] for x in ("source", "target") if x in corpora[0].total}
    longest = {side: max(corpus.longest[side] for corpus in corpora) for side in totals}
    main = max(totals, key=totals.__getitem__)
    width = max(longest[main], min(_SHORTEST_ROW, batch_tokens))
    wanted = {x: max(longest[x], width * totals[x] / totals[main]) for x in totals}
    lengths: dict[str, int] = {side: 8 * math.ceil(length / 8) for side, length in wanted.items()}
    return Shape(max(round(batch_tokens / lengths[main]), 1), lengths)


def training_batches(
    corpus: Corpus, objective: Objective, shape: Shape, seed: int, rows: int
) -> grain.IterDataset[Batch]:
    """Endless. Each epoch has an order and a noise of its own."""
    examples = grain.MapDataset.source(corpus).shuffle(seed).repeat()
    return _batches(examples, objective, shape, seed, rows)


def validation_batches(
    corpus: Corpus, objective: Objective, shape: Shape
) -> grain.IterDataset[Batch]:
    """One pass, always with the same noise."""
    return _batches(grain.MapDataset.source(corpus), objective, shape, 0, shape.rows)


def _batches(
    stored: grain.MapDataset[Any], objective: Objective, shape: Shape, seed: int, rows: int
) -> grain.IterDataset[Batch]:
    """Batches of `shape`, filled up to `rows` with empty rows so that devices can share them."""

    def draw(example: Any, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(ids, np.int32) for name, ids in objective.drawn(example, rng).items()
        }

    def stack(packed: Sequence[Mapping[str, np.ndarray]]) -> Batch:
        arrays = {name: np.stack([row[name] for row in packed]) for name in packed[0]}
        empty = ((0, rows - len(packed)), (0, 0))
        return as_batch(
            {k: np.pad(x, empty, constant_values=_filler(k)) for k, x in arrays.items()}
        )

    examples = stored.random_map(draw, seed=seed)
    first: Example = examples[0] or {}
    last_side = "target" if "target" in shape.lengths else "source"
    sides = {"labels": last_side, "types": "source"}
    packed = grain.experimental.FirstFitPackIterDataset(
        examples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={name: shape.lengths[sides.get(name, name)] for name in first},
        padding_struct={name: _filler(name) for name in first},
        meta_features=[name for name in first if name in sides],
        num_packing_bins=_OPEN_ROWS,
        seed=seed,
    )
    return packed.batch(shape.rows, batch_fn=stack)


def _filler(name: str) -> int:
    return IGNORED if name == "labels" else 0
