"""Run tasks for the routes, without holding up the event loop."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, Any, Protocol

import fastapi

from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError
from jaxbart.serving.completion import Completion, Token
from jaxbart.serving.limits import Limits, Refusal, require_at_most
from jaxbart.serving.metrics import Metrics
from jaxbart.serving.programs import Programs
from jaxbart.serving.reading import reading_rehearsals
from jaxbart.serving.worker import Worker
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.results import Result
from jaxbart.tasks.rounds import Round
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.task import Task


class Preparing[Item](Protocol):
    def prepare(self, input: Any, name: str) -> Item: ...


class GeneratingTask[Item](Protocol):
    @property
    def generation(self) -> Generation: ...

    def first_round(self, item: Item, number: int, /) -> Round: ...


class Service:
    """A model that clients know by `name`. It works while it is entered."""

    def __init__(self, runtime: Runtime, name: str, limits: Limits | None = None) -> None:
        self.runtime, self.name, self.limits = runtime, name, limits or Limits()
        self.metrics, self.started, self.is_ready = Metrics(), int(time.time()), False
        self._programs = Programs(runtime, self.limits)
        self._worker = Worker(runtime.engine, self.metrics)
        self._reading = ThreadPoolExecutor(1, "reading")  # For the tasks that do not generate.
        self.metrics.programs.set_function(lambda: len(self._programs))

    def __enter__(self) -> "Service":
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()
        self._reading.shutdown(cancel_futures=True)

    async def warm_up(self) -> None:
        for requests in self._programs.rehearsals():
            await self._worker.decode(requests)
        for rehearsal in reading_rehearsals(self.runtime):
            await asyncio.to_thread(rehearsal)
        self.is_ready = True

    def require_ready(self) -> None:
        if not self.is_ready:
            message = "The model's programs are being compiled; try again shortly."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    async def prepare[Item](
        self, task: Preparing[Item], inputs: Sequence[Any], name: str = "inputs"
    ) -> list[Item]:
        """Check and tokenise all of a request's inputs. Errors call them `name`."""
        if not inputs:
            raise JaxbartError(f"{name} is empty; give it some text.")
        require_at_most(self.limits.inputs, len(inputs), "inputs in a request")
        items = (task.prepare(input, f"{name}[{index}]") for index, input in enumerate(inputs))
        return await asyncio.to_thread(lambda: list(items))

    async def run[Item, Outcome](
        self, task: Task[Item, Outcome], items: list[Item]
    ) -> list[Outcome]:
        """The outcomes of a task that does not generate."""
        return await asyncio.wrap_future(self._reading.submit(lambda: list(task.run(items))))

    async def decode[Item](self, task: GeneratingTask[Item], items: list[Item]) -> list[Result]:
        """The results of a task that generates, as `run_rounds` would give them."""
        first_rounds = [task.first_round(item, number) for number, item in enumerate(items)]
        requests = [request for first in first_rounds for request in first.requests]
        found, results = iter(await self._results(task.generation, requests)), []
        for first in first_rounds:
            outcome = first.then(list(itertools.islice(found, len(first.requests))))
            while isinstance(outcome, Round):
                outcome = outcome.then(await self._results(task.generation, outcome.requests))
            results.append(outcome)
        return results

    def stream(self, task: Completion, sources: list[list[int]]) -> AsyncGenerator[Token]:
        """The tokens of the one source. What can be refused is refused before the first."""
        if len(sources) > 1:
            raise JaxbartError("A stream follows one input; send the others on their own.")
        request = self._programs.admit(task.generation.request(sources[0], 0))
        return self._tokens(task, replace(request, stream=True))

    async def _tokens(self, task: Completion, request: Request) -> AsyncGenerator[Token]:
        sent = 0
        async with aclosing(self._worker.follow(request)) as steps:
            async for ticket in steps:
                if ticket.done():
                    break
                # The engine's thread sets the tokens last, so they are read first.
                for token in task.tokens_so_far(ticket.tokens, ticket.log_probs, sent):
                    sent += 1
                    self.metrics.generated_tokens.inc()
                    yield token
        for token in task.tokens_of(task.generation.result(ticket.result(), request), sent):
            self.metrics.generated_tokens.inc()
            yield token

    async def _results(self, generation: Generation, requests: list[Request]) -> list[Result]:
        requests = list(map(self._programs.admit, requests))
        results = list(map(generation.result, await self._worker.decode(requests), requests))
        self.metrics.generated_tokens.inc(sum(len(result.tokens) for result in results))
        return results


async def _service_of(request: fastapi.Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, fastapi.Depends(_service_of)]
