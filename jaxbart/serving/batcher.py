"""Run the tasks that do not generate, with inputs from concurrent requests in one batch."""

import asyncio
import collections
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxbart.tasks.base.task import Task

# A batch has about this many characters for two cores: enough to be efficient, and soon over.
BATCH_CHARACTERS = 8192
_SMALLEST_INPUT = 64  # A shorter input costs as much as one of this many characters.


class Job[Item, Outcome]:
    """One request's inputs.

    Args:
        task: what to run.
        key: jobs with equal keys have interchangeable tasks, and so can share a batch.
        items: the inputs, as the task prepared them.
        sizes: the number of characters in each input.
    """

    def __init__(
        self, task: Task[Item, Outcome], key: Hashable, items: list[Item], sizes: Sequence[int]
    ) -> None:
        self.task, self.key, self.items, self.sizes = task, key, items, sizes
        # By length, so that a batch has little padding.
        self.waiting = sorted(range(len(items)), key=sizes.__getitem__)
        self.found: dict[int, Outcome] = {}
        self.finished = asyncio.get_running_loop().create_future()

    @property
    def outcomes(self) -> list[Outcome]:
        return [self.found[index] for index in range(len(self.items))]


Batch = list[tuple[Job[Any, Any], int]]  # Each input's job, and its index there.


class Batcher:
    """Runs one batch at a time, in a thread. Jobs that arrive meanwhile share the next batch.

    So a lone request never waits for company, and a large one takes turns with the others.
    """

    def __init__(self, characters: int = BATCH_CHARACTERS) -> None:
        self._characters = characters
        self._thread = ThreadPoolExecutor(1, "batches")
        self._jobs: list[Job[Any, Any]] = []
        self._running: asyncio.Task[None] | None = None

    async def run(self, job: Job[Any, Any]) -> None:
        """Fill in the job's outcomes. Cancelling drops the inputs that have not begun."""
        self._jobs.append(job)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_batches())
        await job.finished

    def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _run_batches(self) -> None:
        while batch := self._next_batch():
            await self._run_batch(batch)

    def _next_batch(self) -> Batch:
        """An input from each job in turn, among those that can share with the first in line."""
        jobs = [job for job in self._jobs if job.waiting and not job.finished.done()]
        turns = collections.deque(job for job in jobs if job.key == jobs[0].key)
        batch: Batch = []
        characters = 0
        while turns and characters < self._characters:
            job = turns.popleft()
            batch.append((job, index := job.waiting.pop()))
            characters += max(job.sizes[index], _SMALLEST_INPUT)
            if job.waiting:
                turns.append(job)
        served = {job for job, _ in batch}
        self._jobs = sorted(jobs, key=served.__contains__)  # They go to the end of the line.
        return batch

    async def _run_batch(self, batch: Batch) -> None:
        jobs = list(dict.fromkeys(job for job, _ in batch))
        items = [job.items[index] for job, index in batch]
        try:
            running = self._thread.submit(lambda: list(jobs[0].task.run(items)))
            outcomes = await asyncio.wrap_future(running)
        except Exception as error:
            if len(jobs) > 1:  # Run each on its own, so that only the one at fault fails.
                for job in jobs:
                    await self._run_batch([entry for entry in batch if entry[0] is job])
            elif not jobs[0].finished.done():
                jobs[0].finished.set_exception(error)
            return
        for (job, index), outcome in zip(batch, outcomes, strict=True):
            job.found[index] = outcome
            if len(job.found) == len(job.items) and not job.finished.done():
                job.finished.set_result(None)
