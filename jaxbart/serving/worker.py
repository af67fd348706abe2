"""A thread that steps the engine, and coroutines that wait for its tickets."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace

from jaxbart.decoding import Sequences
from jaxbart.engine.requests import Request, Ticket
from jaxbart.engine.scheduler import Engine

# It is shown a request's ticket after each of the engine's steps.
Watcher = Callable[[Ticket], None]


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._has_work, self._is_stopping = threading.Event(), False
        self._watched: set[asyncio.Event] = set()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    async def decode(self, request: Request, watcher: Watcher | None = None) -> Sequences:
        """The request's sequences. Cancelling frees its slot."""
        ticket = self._engine.submit(replace(request, stream=watcher is not None))
        changed = asyncio.Event()
        ticket.add_done_callback(lambda _: self._loop.call_soon_threadsafe(changed.set))
        if watcher:
            self._watched.add(changed)
        self._has_work.set()
        try:
            while not ticket.done():
                if watcher:
                    watcher(ticket)
                await changed.wait()
                changed.clear()
            return ticket.result()
        finally:
            self._watched.discard(changed)
            self._engine.cancel(ticket)

    def _run(self) -> None:
        while self._has_work.wait() and not self._is_stopping:
            self._has_work.clear()
            if self._engine.step() or self._is_stopping:
                self._has_work.set()
            if self._watched:
                self._loop.call_soon_threadsafe(self._wake_watchers)

    def _wake_watchers(self) -> None:
        for changed in self._watched:
            changed.set()
