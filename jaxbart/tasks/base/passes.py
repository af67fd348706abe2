"""One forward pass over many examples, packed by length, for the tasks that do not decode."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxbart.backends.profile import TOKENS_FOR_ONE_CORE
from jaxbart.engine import packing
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.compiling import Program
from jaxbart.engine.examples import Batch, Example
from jaxbart.engine.lanes import Lane, lanes_at_most
from jaxbart.engine.weights import FlatModel, Replica
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer
from jaxbart.tasks.base.runtime import Runtime

# From a batch's final hidden states to an array with an entry for each token.
Readout = Callable[[Transformer, Array, Batch, Context], Array]

_BATCHES_SORTED = 64
_BATCHES_IN_FLIGHT = 2
# The kernels skip padding, but XLA's work on it would be a sixth of a call for one short text.
SHORT_ROWS = (16, 32)


def run_passes[Item](
    runtime: Runtime,
    readout: Readout,
    items: Iterable[Item],
    examples_of: Callable[[Item], Sequence[Example]],
    batch_size: int,
    reduce: Callable[[np.ndarray], np.ndarray] = np.copy,
) -> Iterator[tuple[Item, list[np.ndarray]]]:
    """Each item, in order, with the readout of each of its examples. Equal examples run once.

    Args:
        runtime: The model.
        readout: What to compute for each token, on the device.
        items: They are read a few batches ahead.
        examples_of: An item's examples.
        batch_size: The most rows in a forward pass. Short examples share a row.
        reduce: What to keep of the readout of one example's tokens.
    """
    replicas = runtime.replicas()
    for some in itertools.batched(items, _BATCHES_SORTED * batch_size * len(replicas)):
        examples = {_identity(x): x for item in some for x in examples_of(item)}
        keys, results = list(examples), _run(replicas, readout, [*examples.values()], batch_size)
        found = {keys[index]: reduce(tokens) for index, tokens in results}
        for item in some:
            yield item, [found[_identity(example)] for example in examples_of(item)]


def _run(
    replicas: Sequence[Replica], readout: Readout, examples: list[Example], batch_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """A lane gets its next batch before the host waits for the results of its last."""
    batches = _batches(replicas[0], examples, batch_size)
    if len(batches) == 1:  # Watching it from another thread would only add to its latency.
        batch, places = packing.pack(examples, *batches[0])
        yield from _by_example(_read(replicas[0].flat, batch, readout=readout), places)
        return
    count = _lane_count(replicas[0], batches)
    free = [Lane(x, number) for number in range(count) for x in replicas] * _BATCHES_IN_FLIGHT
    running: dict[Future[None], tuple[Lane, Array, list[packing.Place]]] = {}

    def next_results() -> Iterator[tuple[int, np.ndarray]]:
        for ready in wait(running, return_when=FIRST_COMPLETED).done:
            lane, rows, places = running.pop(ready)
            free.append(lane)
            yield from _by_example(rows, places)

    for layout in batches:
        batch, places = packing.pack(examples, *layout)
        if not free:
            yield from next_results()
        with (lane := free.pop(0)).launching():
            rows = _read(lane.replica.flat, batch, readout=readout)
        running[lane.watch(rows)] = lane, rows, places
    while running:
        yield from next_results()


def _by_example(on_device: Array, places: list[packing.Place]) -> Iterator[tuple[int, np.ndarray]]:
    rows = np.asarray(on_device)
    return ((index, rows[row, tokens]) for index, row, tokens in places)


class _Layout(NamedTuple):
    """The arguments of `pack` for one batch."""

    rows: list[packing.Row]
    batch_rows: int
    lengths: dict[str, int]


def _batches(replica: Replica, examples: list[Example], batch_size: int) -> list[_Layout]:
    """A batch of long rows has fewer rows, which bounds memory. Two lanes each take half."""
    tokens = batch_size * replica.profile.tokens_per_row // min(replica.profile.cores, 2)
    rows, done, batches = packing.assign_rows(replica, examples), 0, []
    if len(rows) == 1 and replica.profile.skips_long_padding:
        used = sum(map(packing.length_of, examples))
        short = [length for length in SHORT_ROWS if used <= length]
        usual = packing.padded_lengths(replica, examples, rows)
        return [_Layout(rows, 1, {side: min([x, *short]) for side, x in usual.items()})]
    while done < len(rows):
        length = packing.row_length(replica, packing.length_of(examples[rows[done][0]]))
        most = min(batch_size, tokens // length)
        count = power_of_two_bucket(len(rows), 1, max(most, 1))
        chosen, done = rows[done : done + count], done + count
        batches.append(_Layout(chosen, count, packing.padded_lengths(replica, examples, chosen)))
    return batches


def _lane_count(replica: Replica, batches: list[_Layout]) -> int:
    """Large batches get several cores each, so that the memory for each core stays small."""
    cores = replica.profile.cores
    tokens = max((x.batch_rows * max(x.lengths.values()) for x in batches), default=1)
    return lanes_at_most(min(len(batches), cores * TOKENS_FOR_ONE_CORE // tokens), cores)


@partial(Program, tokens=lambda batch: sum(x.ids.size for x in (batch.source, batch.target) if x))
def _read(flat: FlatModel, batch: Batch, *, readout: Readout) -> Array:
    model = flat.unflatten()
    context = model.new_context(skips_padding=True)
    hidden = model.final_states(batch.source, batch.target, context)
    hidden = hidden.astype(np.float32)  # A sum over a text's tokens would be coarse in bfloat16.
    return readout(model, hidden, batch, replace(context, token_mask=batch.last.present))


def head_logits(model: Transformer, hidden: Array, _: Batch, context: Context) -> Array:
    """The readout of a head that scores each token."""
    return model.logits(hidden, context)


def hidden_states(model: Transformer, hidden: Array, *_: Any) -> Array:
    """The readout of the final hidden states themselves."""
    return hidden


def _identity(example: Example) -> Any:
    return tuple(map(tuple, example.values()))
