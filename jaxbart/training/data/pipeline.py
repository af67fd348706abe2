"""Batches through Grain: shuffled, packed by token count, deterministic and resumable.

Packing puts several examples in a row. Every batch then has one shape, so the step compiles once,
and little of it is padding. All processes plan the same batches, from the examples' lengths alone.
Each then reads, and adds noise to, only the examples in its own rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import grain
import numpy as np

from jaxbart.config import Config
from jaxbart.engine.examples import Batch, Example, pack_rows
from jaxbart.errors import require_integer
from jaxbart.training.data.corpus import Corpus
from jaxbart.training.step.losses import seq2seq_examples

_SHORTEST_ROW = 64
_OPEN_ROWS = 64  # An example goes in the first of this many rows that has space for it.
_SAMPLE_FOR_EPOCHS = 20_000  # Examples.
_SHORTEST_EPOCH = 64  # Grain takes as long to shuffle a few examples as to shuffle thousands.

# For each row of a batch, the places of its examples in the order of drawing.
Plan = list[list[int]]
# Makes the example that one step sees from the stored one, with any noise.
Draw = Callable[[Any, np.random.Generator], Any]


class Source(NamedTuple):
    """One data set of a mixture. Its share of the examples is its share of the weights."""

    train: Corpus
    valid: Corpus | None = None
    weight: float = 1


@dataclass(frozen=True)
class PackedShape:
    rows: int
    # Of the source and the target, and of any name that has an entry for each example.
    lengths: Mapping[str, int]


def mean_lengths(sources: Sequence[Source]) -> dict[str, Fraction]:
    """The mean source length and the mean target length of the examples that are drawn."""
    weights = [Fraction(x.weight) for x in sources]
    return {
        name: sum(
            w * x.train.total[name] / len(x.train) for w, x in zip(weights, sources, strict=True)
        )
        / Fraction(sum(weights))
        for name in ("source", "target")
        if name in sources[0].train.total
    }


def batch_shape(
    sources: Sequence[Source],
    batch_tokens: int,
    per_example: Sequence[str] = (),
    packs: bool = True,
) -> PackedShape:
    """Rows that hold the longest example, whose sources and targets fill up at the same rate."""
    means = mean_lengths(sources)
    corpora = [corpus for x in sources for corpus in (x.train, x.valid) if corpus]
    longest = {name: max(corpus.longest[name] for corpus in corpora) for name in means}
    main = max(means, key=means.__getitem__)
    examples = max(longest[main], min(_SHORTEST_ROW, batch_tokens)) / means[main]
    examples = examples if packs else Fraction(1)
    lengths = {x: 8 * math.ceil(max(Fraction(longest[x]), examples * means[x]) / 8) for x in means}
    lengths |= dict.fromkeys(per_example, math.ceil(2 * examples) if packs else 1)
    tokens, alternatives = lengths[main], sources[0].train.alternatives
    if alternatives > 1:
        tokens = max(tokens, alternatives * lengths["target"])
    return PackedShape(max(round(batch_tokens / tokens), 1), lengths)


def steps_for(epochs: float, sources: Sequence[Source], shape: PackedShape, seed: int) -> int:
    """How many batches hold that many epochs. For much data, it is estimated from a sample."""
    wanted, seen, batches = epochs * sum(len(x.train) for x in sources), 0, 0
    for plan in _plans(_endless(sources, seed), shape, seed):
        seen, batches = seen + sum(map(len, plan)), batches + 1
        if seen >= min(wanted, _SAMPLE_FOR_EPOCHS):
            break
    return math.ceil(batches * wanted / seen)


def training_batches(
    sources: Sequence[Source],
    draws: Sequence[Draw],
    shape: PackedShape,
    seed: int,
    own_rows: Sequence[int] | None,
) -> grain.IterDataset[Any]:
    """Endless batches. Each epoch is shuffled anew, and gets new noise."""
    plans = _plans(_endless(sources, seed), shape, seed)
    return _filled(plans, _endless(sources, seed, draws), shape, own_rows)


def validation_batches(
    corpus: Corpus, draw: Draw, shape: PackedShape, own_rows: Sequence[int] | None
) -> grain.IterDataset[Any]:
    """One epoch, always with the same noise."""
    stored = grain.MapDataset.source(corpus)
    return _filled(_plans(stored, shape, 0), stored.random_map(draw, seed=0), shape, own_rows)


def packed_batches(
    config: Config,
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    start_token: int,
    *,
    batch_tokens: int = 2048,
    seed: int = 0,
) -> Iterator[Batch]:
    """Endless shuffled batches for teacher forcing, all of one shape, so a step compiles once.

    Args:
        config: the architecture, against which the ids are checked.
        sources: the ids of each source, with its special tokens.
        targets: the ids of each target, with its special tokens.
        start_token: the decoder's first input.
        batch_tokens: about how many tokens a batch has, in its sources or its targets.
        seed: decides the order. The iterator's `get_state` and `set_state` keep its position.

    Examples:
        >>> batches = packed_batches(tiny, [[5, 6, 7]] * 8, [[8, 2]] * 8, 0, batch_tokens=16)
        >>> next(batches).labels.shape
        (1, 16)
    """
    require_integer("batch_tokens", batch_tokens, 1)
    require_integer("seed", seed, 0)
    examples = seq2seq_examples(config, sources, targets, start_token)
    corpus: Any = _InMemory(examples * math.ceil(_SHORTEST_EPOCH / len(examples)))
    shape = batch_shape([Source(corpus)], batch_tokens)
    return iter(
        training_batches([Source(corpus)], [lambda x, _: x], shape, seed, range(shape.rows))
    )


class _InMemory(list[Example]):
    """Stands in for a `Corpus`."""

    alternatives = 1

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self.total = {name: sum(len(x[name]) for x in self) for name in self[0]}
        self.longest = {name: max(len(x[name]) for x in self) for name in self[0]}


def _endless(
    sources: Sequence[Source], seed: int, draws: Sequence[Draw] = ()
) -> grain.MapDataset[Any]:
    """The stored examples in their order of drawing, or with `draws` what steps see of them."""
    each = []
    for number, source in enumerate(sources):
        stored = grain.MapDataset.source(source.train).shuffle(seed + number).repeat()
        each.append(stored.random_map(draws[number], seed=seed + number) if draws else stored)
    return grain.MapDataset.mix(each, [x.weight for x in sources]) if each[1:] else each[0]


def _plans(stored: grain.MapDataset[Any], shape: PackedShape, seed: int) -> grain.IterDataset[Plan]:
    def stand_in(place: int, example: Any) -> dict[str, np.ndarray]:
        return {side: np.full(len(example[side]), place, np.int64) for side in shape.lengths}

    def places_in(rows: Sequence[Mapping[str, np.ndarray]]) -> Plan:
        side = next(iter(shape.lengths))
        return [
            row[side][(row[f"{side}_positions"] == 0) & (row[f"{side}_segment_ids"] > 0)].tolist()
            for row in rows
        ]

    in_turn = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    packed = grain.experimental.FirstFitPackIterDataset(
        stored.map_with_index(stand_in).to_iter_dataset(in_turn),
        length_struct=dict(shape.lengths),
        num_packing_bins=_OPEN_ROWS,
        seed=seed,
    )
    return packed.batch(shape.rows, batch_fn=places_in)


def _filled(
    plans: grain.IterDataset[Plan],
    examples: grain.MapDataset[Any],
    shape: PackedShape,
    own_rows: Sequence[int] | None,
) -> grain.IterDataset[Any]:
    """The `own_rows` of each batch; those past `shape.rows` are empty, so devices can share.

    With None, a batch is the list of all its examples.
    """
    first: Any = examples[0]

    def filled(plan: Plan) -> Any:
        if own_rows is None:
            return [examples[x] for row in plan for x in row]
        rows = [[examples[x] for x in plan[row]] if row < len(plan) else [] for row in own_rows]
        return pack_rows(rows, shape.lengths, first)

    return plans.map(filled)
