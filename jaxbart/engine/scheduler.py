"""Keep every seat of every device busy, and hand results back in input order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxbart.decoding import Options, Sequences
from jaxbart.decoding.plan import make_plan
from jaxbart.engine.batch import Batch, Job, check_memory
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.step import stored_type
from jaxbart.tasks.runtime import Replica

# Inputs are sorted this many batches at a time, which bounds memory and the wait for a result.
_BATCHES_SORTED = 4
_SMALLEST_PROMPT_ROOM = 32
# The rows that a pass can take while memory, not arithmetic, is still what limits it on a CPU.
_FREE_ROWS = {"float32": 8, "float16": 6, "bfloat16": 6, "int8": 4}


def draft_length(replica: Replica, options: Options, seats: int, drafts: bool | None) -> int:
    """How many copied tokens each pass checks. By default, only as many as come nearly free."""
    spare = _FREE_ROWS.get(stored_type(replica.params), 0) // (seats * options.lanes) - 1
    if drafts is None:
        # Without the kernels, unused draft rows cost as much as used ones.
        drafts = replica.backend.skips_padding and spare > 0
    return max(1, spare) if drafts else 0


def open_batch(
    replica: Replica,
    options: Options,
    jobs: Sequence[Job],
    seats: int,
    seed: int,
    drafts: bool | None,
) -> Batch:
    room = max(_prompt_room(replica, job) for job in jobs)
    plan = make_plan(options, draft_length(replica, options, seats, drafts), room)
    check_memory(replica, plan, seats, longest_source=max(len(job.ids) for job in jobs))
    return Batch(replica, plan, seats, seed)


def decode_all(
    replicas: Sequence[Replica],
    options: Options,
    sources: Iterable[tuple[int, Sequence[int]]],
    *,
    batch_size: int,
    seed: int,
    drafts: bool | None,
) -> Iterator[Sequences]:
    """Each numbered source's sequences, as soon as they and all earlier ones are ready."""
    all_seats, room = batch_size * len(replicas), 0

    def room_so_far(job: Job) -> int:
        nonlocal room
        return (room := max(room, _prompt_room(replicas[0], job)))

    ready: dict[int, Sequences] = {}
    next_index = 0
    jobs = _sorted_by_length(sources, 1 if all_seats == 1 else _BATCHES_SORTED * all_seats)
    # A prompt that is too long for the open batches waits for them to end, and opens larger ones.
    for _, waiting in itertools.groupby(jobs, room_so_far):
        first = list(itertools.islice(waiting, all_seats))
        used = replicas[: len(first)]
        seats = power_of_two_bucket(-(-len(first) // len(used)), 1, batch_size)
        batches = [open_batch(replica, options, first, seats, seed, drafts) for replica in used]
        for finished in _run(batches, itertools.chain(first, waiting)):
            ready |= finished
            while next_index in ready:
                yield ready.pop(next_index)
                next_index += 1


def _prompt_room(replica: Replica, job: Job) -> int:
    if replica.config.has_encoder:
        return 0
    window = replica.config.max_position_embeddings
    return power_of_two_bucket(len(job.ids), _SMALLEST_PROMPT_ROOM, window)


def _sorted_by_length(sources: Iterable[tuple[int, Sequence[int]]], window: int) -> Iterator[Job]:
    jobs = (Job(index, number, ids) for index, (number, ids) in enumerate(sources))
    for some in itertools.batched(jobs, window):
        yield from sorted(some, key=lambda job: -len(job.ids))


def _run(batches: Sequence[Batch], waiting: Iterator[Job]) -> Iterator[dict[int, Sequences]]:
    with ThreadPoolExecutor(len(batches)) as pool:
        # A thread per device, since a device's loop holds the thread that started it.
        on_each = pool.map if len(batches) > 1 else map
        while work := _deal(waiting, batches):
            yield from list(on_each(_admit_and_advance, work.items()))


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
