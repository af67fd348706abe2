"""A batch on one device, whose seats are refilled as their inputs finish."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxbart.allocator import release_freed_memory
from jaxbart.decoding.plan import Plan
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.decoding.sequences import PASSES_PER_CHECK, Sequences
from jaxbart.engine import programs
from jaxbart.engine.buckets import power_of_two_bucket, source_bucket
from jaxbart.engine.step import cache_dtype
from jaxbart.host import require_memory
from jaxbart.tasks.runtime import Replica

_SMALLEST_SOURCE_CAPACITY = 128
_MOST_ROOMY_SEATS = 16
_LARGE_BATCH_BYTES = 2**28  # Below this, faulting released pages in again is not worth the time.


@dataclass(frozen=True)
class Job:
    index: int  # Its place among the results.
    number: int  # With the seed, this decides its random draws.
    ids: Sequence[int]


class Batch:
    def __init__(self, replica: Replica, plan: Plan, seats: int, seed: int) -> None:
        self._replica, self._seed = replica, np.uint32(seed)
        self._plan = jax.device_put(plan, replica.device)
        self._jobs: list[Job | None] = [None] * seats
        self._window = replica.config.max_position_embeddings
        # The kernels never read padding, so one program with room for any source serves all.
        roomy = replica.backend.skips_padding and seats <= _MOST_ROOMY_SEATS
        self._least_capacity = self._window if roomy else _SMALLEST_SOURCE_CAPACITY
        capacity = self._source_capacity()
        if _bytes_needed(replica, plan, seats, capacity) > _LARGE_BATCH_BYTES:
            release_freed_memory()  # Or the caches of earlier batches would pile up.
        with jax.default_device(replica.device):
            state = programs.vacant(
                replica.params,
                self._plan,
                config=replica.config,
                seats=seats,
                source_capacity=capacity,
            )
        self._state = jax.device_put(state, replica.device)

    @property
    def free_seats(self) -> int:
        return self._jobs.count(None)

    @property
    def is_busy(self) -> bool:
        return any(self._jobs)

    def admit(self, job: Job) -> None:
        """Read a source or prompt, alone so that no neighbour pads it, and start its search."""
        seat = np.int32(self._jobs.index(None))
        self._jobs[seat] = job
        params, config, backend = self._replica.params, self._replica.config, self._replica.backend
        source = np.full((1, self._window), NO_TOKEN, np.int32)
        source[0, : len(job.ids)] = job.ids
        if config.has_encoder:
            bucket = source_bucket(
                len(job.ids), self._window, padding_is_cheap=backend.skips_long_padding
            )
            self._store(source[:, :bucket], seat)
        number = np.int32(job.number)
        self._state = programs.restart(
            params,
            backend,
            self._plan,
            self._state,
            seat,
            source,
            self._seed,
            number,
            config=config,
        )

    def advance(self, pause_at: int | None = None) -> dict[int, Sequences]:
        """Decode until an input finishes or reaches `pause_at`; the finished, by their index."""
        replica = self._replica
        checks_are_cheap = replica.device.platform == "cpu" or pause_at is not None
        self._state, sequences = programs.advance(
            replica.params,
            replica.backend,
            self._plan,
            self._state,
            np.int32(pause_at or np.iinfo(np.int32).max),
            config=replica.config,
            passes_per_check=1 if checks_are_cheap else PASSES_PER_CHECK,
        )
        done, sequences = jax.device_get((self._state.search.done, sequences))
        finished = {}
        for seat, job in enumerate(self._jobs):
            if job and done[seat]:
                finished[job.index] = jax.tree.map(operator.itemgetter(seat), sequences)
                self._jobs[seat] = None
        return finished

    def first_lane(self) -> list[int]:
        """What the first seat has generated so far."""
        search = self._state.search
        tokens, start = jax.device_get((search.running.tokens, search.prompt_length))
        return [token for token in tokens[0, 0, start[0] :].tolist() if token != NO_TOKEN]

    def _store(self, source: np.ndarray, seat: np.int32) -> None:
        params, config, backend = self._replica.params, self._replica.config, self._replica.backend
        encoded = programs.encode_source(params, backend, source, config=config)
        _, memories, mask = self._state.cache
        if (capacity := self._source_capacity()) != mask.shape[1]:
            memories, mask = programs.resize_sources(memories, mask, capacity=capacity)
        memories = [
            programs.store_source(layer["cross_attention"], backend, memory, seat, source, encoded)
            for layer, memory in zip(params["decoder"]["layers"], memories, strict=True)
        ]
        cache = self._state.cache._replace(memories=memories, source_mask=mask)
        self._state = self._state._replace(cache=cache)

    def _source_capacity(self) -> int:
        longest = max((len(job.ids) for job in self._jobs if job), default=1)
        return power_of_two_bucket(longest, self._least_capacity, self._window)


def check_memory(replica: Replica, plan: Plan, seats: int, longest_source: int) -> None:
    """Refuse a batch whose caches and logits alone exceed the device's memory."""
    needed = _bytes_needed(replica, plan, seats, longest_source)
    remedy = "lower batch_size, num_beams or the maximum length"
    require_memory(needed, replica.device, "This batch", remedy)


def _bytes_needed(replica: Replica, plan: Plan, seats: int, source_length: int) -> int:
    config = replica.config
    per_token = config.stack("decoder").cached_per_token * cache_dtype(replica.params).itemsize
    cached = plan.slots + (source_length if config.has_encoder else 0)
    logits = plan.lanes * plan.depth * config.vocab_size * 4
    return seats * (cached * per_token + logits)
