"""A thread that steps the engine, and coroutines that wait for its tickets."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial

from jaxbart.decoding import Sequences
from jaxbart.engine.requests import Request, Ticket
from jaxbart.engine.scheduler import Engine
from jaxbart.serving.metrics import Metrics

# One caller has at most this many batches' worth in the engine, so that others get their turn.
_BATCHES_AHEAD = 2


class Worker:
    """A coroutine that is cancelled gives up its slots, and its places in the engine's queue."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._has_work, self._is_stopping = threading.Event(), False
        self._after_each_step: set[Callable[[], object]] = set()
        self._listeners_lock = threading.Lock()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    async def decode(self, requests: Sequence[Request]) -> list[Sequences]:
        """Each request's sequences, in order."""
        ahead = _BATCHES_AHEAD * requests[0].batch_size if requests else 0
        tickets, found = self._submit(requests[:ahead]), list[Sequences]()
        try:
            while len(found) < len(requests):
                found.append(await asyncio.wrap_future(tickets[len(found)]))
                tickets += self._submit(requests[len(tickets) : len(tickets) + 1])
            return found
        finally:
            for ticket in tickets:
                self._engine.cancel(ticket)

    async def follow(self, request: Request) -> AsyncGenerator[Ticket]:
        """The request's ticket after each of the engine's steps. Closing this cancels it."""
        stepped = asyncio.Event()
        notify = partial(asyncio.get_running_loop().call_soon_threadsafe, stepped.set)
        with self._listeners_lock:
            self._after_each_step.add(notify)
        [ticket] = self._submit([request])
        try:
            while True:
                await stepped.wait()
                stepped.clear()
                yield ticket
        finally:
            self._engine.cancel(ticket)
            with self._listeners_lock:
                self._after_each_step.remove(notify)

    def _submit(self, requests: Sequence[Request]) -> list[Ticket]:
        tickets = self._engine.submit_all(requests) if requests else []
        for ticket in tickets:
            self._metrics.open_inputs.inc()
            ticket.add_done_callback(lambda _: self._metrics.open_inputs.dec())
            self._has_work.set()
        return tickets

    def _run(self) -> None:
        while self._has_work.wait() and not self._is_stopping:
            self._has_work.clear()
            if self._engine.step() or self._is_stopping:
                self._has_work.set()
            with self._listeners_lock:
                for notify in self._after_each_step:
                    notify()
