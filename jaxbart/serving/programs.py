"""Keep the compiled decoding programs few: fixed shapes, and a limit on their number."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxbart.engine.buckets import source_bucket
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import kind_of
from jaxbart.errors import JaxbartError
from jaxbart.serving.completion import Completion
from jaxbart.serving.limits import Limits, require_at_most
from jaxbart.tasks.direction import task_pairs
from jaxbart.tasks.documents import translates
from jaxbart.tasks.rounds import with_limit
from jaxbart.tasks.runtime import SUMMARIES, Runtime

# Most requests ask for no more new tokens than this, and then share batches with small caches.
_USUAL_ROOM = 159


class Programs:
    def __init__(self, runtime: Runtime, limits: Limits) -> None:
        self._runtime, self._limits = runtime, limits
        self._usual = list(_usual_requests(runtime)) if runtime.config.head == "language" else []
        # The checkpoint's own settings are always allowed.
        self._most_beams = max([limits.beams, *(x.options.beams for x in self._usual)])
        self._most_tokens = max([limits.new_tokens, *map(_new_tokens, self._usual)])
        self._at_start = {_key(self._shaped(request)) for request in self._usual}
        self._later: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._at_start) + len(self._later)

    def admit(self, request: Request) -> Request:
        """The request in one of the fixed shapes, if it is within the limits."""
        require_at_most(self._most_beams, request.options.beams, "beams or samples")
        require_at_most(self._most_tokens, _new_tokens(request), "new tokens")
        request = self._shaped(request)
        if (key := _key(request)) not in self._at_start and key not in self._later:
            if len(self._later) >= self._limits.programs:
                raise JaxbartError(
                    "These options need another compiled program, and the server has as many as it "
                    "allows; leave out num_beams, n, no_repeat_ngram_size and early_stopping, or "
                    f"ask for at most {_USUAL_ROOM} new tokens."
                )
            self._later.add(key)
        return request

    def rehearsals(self) -> Iterator[list[Request]]:
        """Short requests that compile the usual programs, if each list is run on its own."""
        replicas = self._runtime.replicas()
        copies = sum(replicas[0].profile.group_sizes) * len(replicas)
        distinct = {_key(request): request for request in map(self._shaped, self._usual)}
        for index, request in enumerate(distinct.values()):
            # All programs share the encoder's, of which there is one for each length.
            is_first_source = index == 0 and self._runtime.config.has_encoder
            for length in padded_lengths(self._runtime) if is_first_source else [1]:
                short = replace(with_limit(request, 1), ids=[0] * length, room=request.room)
                yield [short] * copies

    def _shaped(self, request: Request) -> Request:
        room = _USUAL_ROOM if _new_tokens(request) <= _USUAL_ROOM else self._most_tokens
        return replace(request, room=min(room, self._runtime.window), fixed_shape=True)


def _usual_requests(runtime: Runtime) -> Iterator[Request]:
    """What is asked with no options: by each task, by a stream, and by a temperature."""
    for settings in ({}, {"stream": True}, {"do_sample": True}):
        with suppress(JaxbartError):  # Such a request will be told what is wrong.
            yield Completion(runtime, **settings).generation.request([0], 0)
    for task in runtime.settings.options_by_task.keys() & {SUMMARIES, *task_pairs(runtime)}:
        with suppress(JaxbartError):
            request = Completion(runtime, task=task).generation.request([0], 0)
            yield from [request, with_limit(request, 1)]
    if runtime.tokenizer.languages or translates(runtime, {}):
        target = next(iter(runtime.tokenizer.languages), None)
        options: dict[str, Any] = runtime.tokenizer.for_languages(target=target).target_options
        with suppress(JaxbartError):
            request = Completion(runtime, **options).generation.request([0], 0)
            # Each sentence has a limit of its own, so both rooms are usual.
            yield from (with_limit(request, min(x, runtime.window)) for x in (1, _USUAL_ROOM + 1))


def padded_lengths(runtime: Runtime) -> list[int]:
    is_cheap, window = runtime.replicas(1)[0].backend.skips_long_padding, runtime.window
    return sorted({source_bucket(x + 1, window, padding_is_cheap=is_cheap) for x in range(window)})


def _new_tokens(request: Request) -> int:
    return request.options.longest - len(request.options.prompt)


def _key(request: Request) -> Hashable:
    return kind_of(request), request.room
