"""One forward pass over many examples, packed by length, for the tasks that do not decode."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxbart.engine import packing
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.compiling import Program
from jaxbart.engine.examples import Batch, Example
from jaxbart.engine.weights import FlatModel, Replica
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import Transformer
from jaxbart.tasks.base.runtime import Runtime

# From a batch's final hidden states to an array with an entry for each token.
Readout = Callable[[Transformer, Array, Batch, Context], Array]

_BATCHES_SORTED = 64
_BATCHES_IN_FLIGHT = 2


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
    """Devices take batches in turn. Each gets its next batch before the host waits for results."""
    running = collections.deque[tuple[Array, list[packing.Place]]]()

    def results_until(left: int) -> Iterator[tuple[int, np.ndarray]]:
        while len(running) > left:
            on_device, places = running.popleft()
            rows = np.asarray(on_device)
            yield from ((index, rows[row, tokens]) for index, row, tokens in places)

    batches = _batches(replicas[0], examples, batch_size)
    for (batch, places), replica in zip(batches, itertools.cycle(replicas), strict=False):
        running.append((_read(replica.flat, batch, readout=readout), places))
        yield from results_until(_BATCHES_IN_FLIGHT * len(replicas))
    yield from results_until(0)


def _batches(
    replica: Replica, examples: list[Example], batch_size: int
) -> Iterator[tuple[Batch, list[packing.Place]]]:
    """A batch of long rows has fewer rows, which bounds memory."""
    rows, done = packing.assign_rows(replica, examples), 0
    while done < len(rows):
        length = packing.row_length(replica, packing.length_of(examples[rows[done][0]]))
        most = min(batch_size, batch_size * replica.profile.tokens_per_row // length)
        count = power_of_two_bucket(len(rows), 1, max(most, 1))
        chosen, done = rows[done : done + count], done + count
        yield packing.pack(
            examples, chosen, count, packing.padded_lengths(replica, examples, chosen)
        )


@Program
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
