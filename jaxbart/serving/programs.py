"""The server's decoding programs: fixed shapes, compiled away from the engine, and few of them."""

import asyncio
import copy
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from jaxbart.engine.buckets import source_bucket
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import kinds_of
from jaxbart.errors import JaxbartError
from jaxbart.serving.limits import Limits, require_at_most
from jaxbart.structured.token_automata import for_no_stops
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.chat import reply_limit
from jaxbart.tasks.generating.dispatch import translates
from jaxbart.tasks.generating.rounds import with_limit
from jaxbart.tasks.generation import Generation, Streaming
from jaxbart.tasks.translating.direction import task_pairs

# Most requests ask for no more new tokens than this, and then share batches with small caches.
_SHORT_OUTPUT = 159


@dataclass
class _Search:
    """One kind of search, such as 4 beams with no repeated trigram."""

    example: Request
    compilations: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # By output size.
    users: int = 0  # Requests and compilations that are under way.


class Programs:
    """The checkpoint's own searches stay compiled, and so do the others that were used last."""

    def __init__(self, runtime: Runtime, limits: Limits) -> None:
        self._runtime, self._limits = runtime, limits
        generates = runtime.config.head == "language"
        self._usual = list(_usual_requests(runtime, limits)) if generates else []
        # The checkpoint's own settings are always allowed.
        self._most_beams = max([limits.beams, *(x.options.beams for x in self._usual)])
        self._most_tokens = max([limits.new_tokens, *map(_new_tokens, self._usual)])
        usual = list(map(self.shaped, self._usual))
        self._pinned = dict(zip(kinds_of(usual), map(_Search, usual), strict=True))
        self._recent: dict[Hashable, _Search] = {}  # The least recently used is first.
        self._line, self._released = asyncio.Lock(), asyncio.Event()
        self._compiler = ThreadPoolExecutor(1, "compiler")

    def __len__(self) -> int:
        return sum(len(x.compilations) for x in (self._pinned | self._recent).values())

    def shaped(self, request: Request) -> Request:
        """The request in one of the fixed shapes, if it is within the limits."""
        require_at_most(self._most_beams, request.options.beams, "beams")
        require_at_most(self._most_tokens, _new_tokens(request), "new tokens")
        longest = min(self._most_tokens, self._runtime.config.max_position_embeddings)
        reserved = min(_SHORT_OUTPUT, longest) if _new_tokens(request) <= _SHORT_OUTPUT else longest
        if request.options.stop is None:
            no_stops = for_no_stops(self._runtime.config.vocab_size)
            request = replace(request, options=replace(request.options, stop=no_stops))
        return replace(
            request, reserved_length=reserved, fixed_shape=True, longest_input=self._runtime.window
        )

    async def warm_up(self) -> None:
        """Compile the checkpoint's own searches, and the encoder for every length of input."""
        requests = list(map(self.shaped, self._usual))
        for request in requests:
            async with self.compiled_for(request):
                pass
        if requests and self._runtime.config.has_encoder:
            for length in padded_lengths(self._runtime):
                await self._compile(requests[0], length)

    @asynccontextmanager
    async def compiled_for(self, request: Request) -> AsyncIterator[None]:
        """Wait until a shaped request's program is compiled, and keep it from being evicted."""
        [kind] = kinds_of([request])
        search = self._pinned.get(kind) or await self._admit(kind, request)
        if request.reserved_length not in search.compilations:
            search.users += 1
            compilation = search.compilations[request.reserved_length] = self._compile(request)
            compilation.add_done_callback(
                partial(self._end_compilation, search, request.reserved_length)
            )
        search.users += 1
        try:
            await asyncio.shield(search.compilations[request.reserved_length])
            yield
        finally:
            self._release(search)

    def stop(self) -> None:
        self._compiler.shutdown(cancel_futures=True)

    async def _admit(self, kind: Hashable, request: Request) -> _Search:
        """Evict an idle search if need be. Waiting for one also bounds the memory of batches."""
        async with self._line:  # First come, first served, so a busy search does become idle.
            while kind not in self._recent and len(self._recent) >= self._limits.programs:
                if idle := [other for other, search in self._recent.items() if not search.users]:
                    self._runtime.engine.evict(self._recent.pop(idle[0]).example)
                else:
                    self._released.clear()
                    await self._released.wait()
            search = self._recent[kind] = self._recent.pop(kind, _Search(request))
            return search

    def _compile(self, request: Request, source_length: int = 1) -> asyncio.Future[None]:
        fewest = max(request.options.needed_tokens, 1)  # Choices and phrases must still fit.
        short = replace(with_limit(request, fewest), ids=[0] * source_length)
        both = [replace(short, stream=stream) for stream in (False, True)]
        return asyncio.wrap_future(self._compiler.submit(_rehearse, self._runtime, both))

    def _end_compilation(self, search: _Search, reserved: int, done: asyncio.Future[None]) -> None:
        if done.cancelled() or done.exception():  # The next request will try again.
            del search.compilations[reserved]
        self._release(search)

    def _release(self, search: _Search) -> None:
        search.users -= 1
        self._released.set()


def _rehearse(runtime: Runtime, requests: Sequence[Request]) -> None:
    """Run each in an engine of its own. Engines share compiled code, so the server's goes on."""
    engine, replicas = copy.copy(runtime.engine), runtime.replicas()
    copies = (sum(replicas[0].profile.group_sizes) or 1) * len(replicas)
    for request in requests:
        for ticket in engine.submit_all([request] * copies):
            engine.wait(ticket)


def _usual_requests(runtime: Runtime, limits: Limits) -> Iterator[Request]:
    """What is asked with no options: by each task, a chat, a stream and a temperature."""
    for kind in (Generation, Streaming, partial(Generation, do_sample=True)):
        with suppress(JaxbartError):  # Such a request will be told what is wrong.
            request = kind(runtime).request([0], 0)
            yield from [request, with_limit(request, 1)]
            if runtime.tokenizer.has_chat_template or not runtime.config.has_encoder:
                yield with_limit(
                    request, *reply_limit(runtime, [0], {}, limits.new_tokens).values()
                )
    for task in runtime.settings.options_by_task.keys() & {SUMMARIES, *task_pairs(runtime)}:
        with suppress(JaxbartError):
            request = Generation(runtime, task=task).request([0], 0)
            yield from [request, with_limit(request, 1)]
    if runtime.tokenizer.languages or translates(runtime, {}):
        target = next(iter(runtime.tokenizer.languages), None)
        options: dict[str, Any] = runtime.tokenizer.for_languages(target=target).target_options
        with suppress(JaxbartError):
            request = Generation(runtime, **options).request([0], 0)
            # Each sentence has a limit of its own, so both sizes are usual.
            lengths = (min(tokens, runtime.window) for tokens in (1, _SHORT_OUTPUT + 1))
            yield from (with_limit(request, length) for length in lengths)


def padded_lengths(runtime: Runtime) -> list[int]:
    is_cheap, window = runtime.replicas(1)[0].profile.skips_long_padding, runtime.window
    return sorted({source_bucket(x + 1, window, padding_is_cheap=is_cheap) for x in range(window)})


def _new_tokens(request: Request) -> int:
    return request.options.longest - len(request.options.prompt)
