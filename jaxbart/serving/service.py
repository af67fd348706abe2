"""Run tasks for the routes, without holding up the event loop."""

import asyncio
import copy
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, Any, Protocol

import fastapi

from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError, is_integer
from jaxbart.serving.batcher import BATCH_CHARACTERS, Batcher, Job
from jaxbart.serving.limits import Limits, Refusal, require_at_most
from jaxbart.serving.metrics import Metrics
from jaxbart.serving.programs import Programs
from jaxbart.serving.rehearsals import main_task_rehearsals
from jaxbart.serving.threads import in_thread
from jaxbart.serving.worker import Watcher, Worker
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.task import Task, prepared
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.generating.rounds import Round
from jaxbart.tasks.generation import Generation

# One request has at most this many batches' worth in the engine, so that others get their turn.
_BATCHES_AHEAD, _USUAL_BATCH = 2, 32


class DocumentTask[Item](Task[Item, Result], Protocol):
    @property
    def generation(self) -> Generation: ...

    def first_round(self, item: Item, number: int, /) -> Round: ...


class Service:
    """A model that clients know by `name`. It works while it is entered, in an event loop."""

    def __init__(self, runtime: Runtime, name: str, limits: Limits | None = None) -> None:
        self.name, self.limits = name, limits or Limits()
        self.runtime = runtime = _within(runtime, self.limits)
        batches = runtime.replicas(1)[0].profile.default_batches
        self._usual_batch = _USUAL_BATCH * batches
        self.metrics, self.started, self.is_ready = Metrics(), int(time.time()), False
        self.programs, self._worker = Programs(runtime, self.limits), Worker(runtime.engine)
        self.metrics.programs.set_function(lambda: len(self.programs))
        # A task cannot be paused within an input, so slow inputs have a thread of their own.
        self._quick, self._slow = (Batcher(batches * BATCH_CHARACTERS) for _ in range(2))
        # BART fills masks by decoding, in shapes of its own, which must not stall the main engine.
        self._batched_runtime = copy.copy(runtime)
        self._batched_runtime.engine = copy.copy(runtime.engine)

    def __enter__(self) -> "Service":
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        for part in (self._worker, self.programs, self._quick, self._slow):
            part.stop()

    async def warm_up(self) -> None:
        await self.programs.warm_up()
        for rehearsal in main_task_rehearsals(self.runtime):
            await in_thread(rehearsal)
        self.is_ready = True

    def require_ready(self) -> None:
        if not self.is_ready:
            message = "The model's programs are being compiled; try again shortly."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def check_count(self, inputs: Sequence[Any], name: str) -> None:
        if not inputs:
            raise JaxbartError(f"{name} is empty; give it some text.")
        require_at_most(self.limits.inputs, len(inputs), "inputs in a request")

    async def run_batched[Item, Outcome](
        self,
        kind: Callable[..., Task[Item, Outcome]],
        settings: Mapping[str, Any],
        inputs: Sequence[Any],
        *,
        name: str = "inputs",
        passes: int = 1,
        is_slow: bool = False,
    ) -> Job[Item, Outcome]:
        """Run a task that does not generate, together with requests that have the same settings.

        Args:
            kind: the task's class.
            settings: its keyword arguments.
            inputs: all are checked before any runs.
            name: what errors call the inputs.
            passes: how many times the model reads each input.
            is_slow: whether even a short input takes long.
        """
        self.check_count(inputs, name)

        def prepare() -> tuple[Task[Item, Outcome], list[Item], list[int]]:
            task = kind(self._batched_runtime, **settings)
            return task, list(prepared(task, inputs, name)), [passes * len(str(x)) for x in inputs]

        task, items, sizes = await in_thread(prepare)
        job = Job(task, (kind, repr(settings)), items, sizes)
        await (self._slow if is_slow or max(sizes) > BATCH_CHARACTERS else self._quick).run(job)
        return job

    async def run_documents(self, task: DocumentTask[Any], texts: list[str]) -> list[Result]:
        """Summarise or translate each text, with the results that `run_rounds` would give."""
        self.check_count(texts, "inputs")
        first_rounds = await in_thread(
            lambda: list(map(task.first_round, prepared(task, texts, "inputs"), itertools.count()))
        )
        requests = [request for first in first_rounds for request in first.requests]
        require_at_most(self.limits.inputs, len(requests), "sentences or parts in a request")
        found, results = iter(await self._decode_all(task.generation, requests)), []
        for first in first_rounds:
            own = list(itertools.islice(found, len(first.requests)))
            outcome = await in_thread(first.then, own)
            while isinstance(outcome, Round):
                own = await self._decode_all(task.generation, outcome.requests)
                outcome = await in_thread(outcome.then, own)
            results.append(outcome)
        return results

    async def decode(
        self, generation: Generation, request: Request, watcher: Watcher | None = None
    ) -> Result:
        request = self.programs.shaped(request)
        async with self.programs.compiled_for(request):
            with self.metrics.open_inputs.track_inprogress():
                sequences = await self._worker.decode(request, watcher)
        return generation.result(sequences, request)

    async def in_turns[T](
        self, run: Callable[[int], Awaitable[T]], requests: Sequence[Request]
    ) -> list[T]:
        """`run` the index of each request, with only a few batches' worth under way at once."""
        indexes, found = iter(range(len(requests))), dict[int, T]()

        async def run_some() -> None:
            for index in indexes:
                found[index] = await run(index)

        batch_size = next((x.batch_size for x in requests), None) or self._usual_batch
        at_once = min(len(requests), _BATCHES_AHEAD * batch_size)
        runners = [asyncio.create_task(run_some()) for _ in range(at_once)]
        try:
            await asyncio.gather(*runners)
        finally:
            for runner in runners:
                runner.cancel()
        return [found[index] for index in range(len(requests))]

    async def _decode_all(self, generation: Generation, requests: list[Request]) -> list[Result]:
        results = await self.in_turns(lambda i: self.decode(generation, requests[i]), requests)
        self.metrics.generated_tokens.inc(sum(len(result.tokens) for result in results))
        return results


def _within(runtime: Runtime, limits: Limits) -> Runtime:
    """The model as it is served: its inputs, and its own maximum lengths, are cut to the limits.

    Batches reserve memory for the longest input and output, so these have limits of their own.
    """
    longest = max(limits.input_tokens, limits.new_tokens)
    most = {"max_new_tokens": longest, "max_length": limits.input_tokens + limits.new_tokens}

    def limited(options: Mapping[str, Any]) -> dict[str, Any]:
        given = (name for name in most if is_integer(options.get(name)))
        return {**options, **{name: min(options[name], most[name]) for name in given}}

    served, settings = copy.copy(runtime), runtime.settings
    by_task = {task: limited(options) for task, options in settings.options_by_task.items()}
    served.settings = replace(settings, options=limited(settings.options), options_by_task=by_task)
    served.window = min(runtime.window, limits.input_tokens)
    return served


async def _service_of(request: fastapi.Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, fastapi.Depends(_service_of)]
