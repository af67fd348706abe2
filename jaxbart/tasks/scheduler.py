"""Keep every seat of every device busy, and hand results back in input order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxbart.decoding import Options, Sequences
from jaxbart.decoding.plan import make_plan
from jaxbart.kernels.cpu import NativeOps
from jaxbart.tasks.batch import Batch, Job, Replica, check_memory
from jaxbart.text.buckets import power_of_two_bucket

# Inputs are sorted this many batches at a time, which bounds memory and the wait for a result.
_BATCHES_SORTED = 4
# The rows that a pass can take while memory, not arithmetic, is still what limits it on a CPU.
_FREE_ROWS = {"float32": 8, "float16": 6, "bfloat16": 6, "int8": 4}


def draft_length(replica: Replica, options: Options, seats: int, drafts: bool | None) -> int:
    """How many copied tokens each pass checks. By default, only as many as come nearly free."""
    stored = jax.tree.leaves(replica.params["embedding"]["weight"])[0].dtype
    spare = _FREE_ROWS.get(stored.name, 0) // (seats * options.lanes) - 1
    if drafts is None:
        # Without the kernels, unused draft rows cost as much as used ones.
        drafts = isinstance(replica.ops, NativeOps) and spare > 0
    return max(1, spare) if drafts else 0


def open_batch(
    replica: Replica,
    options: Options,
    jobs: Sequence[Job],
    seats: int,
    seed: int,
    drafts: bool | None,
) -> Batch:
    plan = make_plan(options, draft_length(replica, options, seats, drafts))
    check_memory(replica, plan, seats, max(len(job.ids) for job in jobs))
    return Batch(replica, plan, seats, seed)


def decode_all(
    replicas: Sequence[Replica],
    options: Options,
    sources: Iterable[Sequence[int]],
    *,
    batch_size: int,
    seed: int,
    drafts: bool | None,
) -> Iterator[Sequences]:
    """Each source's sequences, as soon as they and all earlier ones are ready."""
    all_seats = batch_size * len(replicas)
    waiting = _sorted_by_length(sources, 1 if all_seats == 1 else _BATCHES_SORTED * all_seats)
    first = list(itertools.islice(waiting, all_seats))
    if not first:
        return
    replicas = replicas[: len(first)]
    seats = power_of_two_bucket(-(-len(first) // len(replicas)), 1, batch_size)
    batches = [open_batch(replica, options, first, seats, seed, drafts) for replica in replicas]
    waiting = itertools.chain(first, waiting)

    ready: dict[int, Sequences] = {}
    next_index = 0
    with ThreadPoolExecutor(len(batches)) as pool:
        # A thread per device, since a device's loop holds the thread that started it.
        on_each = pool.map if len(batches) > 1 else map
        while work := _deal(waiting, batches):
            for finished in on_each(_admit_and_advance, work.items()):
                ready |= finished
            while next_index in ready:
                yield ready.pop(next_index)
                next_index += 1


def _sorted_by_length(sources: Iterable[Sequence[int]], window: int) -> Iterator[Job]:
    for jobs in itertools.batched(itertools.starmap(Job, enumerate(sources)), window):
        yield from sorted(jobs, key=lambda job: -len(job.ids))


def _deal(waiting: Iterator[Job], batches: Sequence[Batch]) -> dict[Batch, list[Job]]:
    """Deal jobs to the free seats, emptiest batch first. Idle batches are left out."""
    hands: dict[Batch, list[Job]] = {batch: [] for batch in batches}
    for job in itertools.islice(waiting, sum(batch.free_seats for batch in batches)):
        hands[max(batches, key=lambda batch: batch.free_seats - len(hands[batch]))].append(job)
    return {batch: jobs for batch, jobs in hands.items() if jobs or batch.is_busy}


def _admit_and_advance(work: tuple[Batch, list[Job]]) -> dict[int, Sequences]:
    batch, jobs = work
    for job in jobs:
        batch.admit(job)
    return batch.advance()
