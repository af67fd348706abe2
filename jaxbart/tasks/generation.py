"""Generating from sources or prompts, and from documents too long to be read at once."""

import collections
import itertools
import secrets
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack, get_args

import jax

from jaxbart.backends.profile import CPU, profile_for
from jaxbart.decoding import Sequences
from jaxbart.decoding.defaults import MAXIMA, MINIMA
from jaxbart.engine.examples import of_frames
from jaxbart.engine.requests import Request, Ticket
from jaxbart.errors import JaxbartError, blamed_on, require, require_choice, require_integer
from jaxbart.hub.checkpoint import require_tokenizer
from jaxbart.layers.tokens import check_frames
from jaxbart.structured.stops import before_stop
from jaxbart.tasks.base.arguments import LARGEST_BATCH, DecodingArguments, GenerationSettings, Long
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.base.sources import CUT_OR_REFUSE, Source, given_frames, prompt_ids, source_parts
from jaxbart.tasks.generating.options import options_for
from jaxbart.tasks.generating.results import (
    Result,
    cut_at_stops,
    join_results,
    read_result,
    with_texts_of_choices,
)
from jaxbart.tasks.generating.rounds import Round, run_rounds
from jaxbart.tasks.generating.stages import submit_in_stages

# Requests are submitted this many batches at a time, and as many again wait behind them.
_BATCHES_AHEAD = 2
Parts = list[Any]  # Each is a list of ids, or an array of frames.


class TaskInRounds[Item]:
    """A task that generates. Inputs of several such tasks can share batches."""

    generation: "Generation"  # What decodes its rounds.
    _numbers: Iterator[int]  # Each input's place in its job, which decides its random draws.

    def prepare(self, input: Any, name: str) -> Item:
        raise NotImplementedError

    def first_round(self, item: Item, number: int, /) -> Round:
        raise NotImplementedError

    def run(self, items: Iterable[Item]) -> Iterator[Result]:
        return run_rounds(self.generation.decode, map(self.first_round, items, self._numbers))


class Generation(TaskInRounds[Parts]):
    """Resolves a call's keywords. From here on they travel as `Options`, inside each `Request`."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        batch_size: int | None = None,
        long: Long = "error",
        seed: int | None = None,
        drafts: bool | None = None,
        task: str | None = None,
        first_number: int = 0,
        **asked: Unpack[DecodingArguments],
    ) -> None:
        self.options = options_for(runtime, task, asked)
        self._runtime, self.generation = runtime, self
        self.tokenizer = runtime.output_tokenizer if runtime.optional_tokenizer else None
        if self.options.pattern:
            self.tokenizer = runtime.output_tokenizer.literal()
        require_choice(
            "long", long, get_args(Long) if runtime.config.has_encoder else CUT_OR_REFUSE
        )
        require(drafts is None or isinstance(drafts, bool), "drafts", drafts, "true, false or None")
        self._seed = secrets.randbits(32) if seed is None else seed
        require_integer("seed", self._seed, 0, 2**32 - 1)
        if batch_size is not None:
            require_integer("batch_size", batch_size, 1, LARGEST_BATCH)
        self._long, self._drafts, self._batch_size = long, drafts, batch_size
        self.source_prefix = runtime.source_prefix(task)
        given = {name for name, value in asked.items() if value is not None}
        self.is_maximum_asked = not given.isdisjoint(MAXIMA)
        self._minimum_yields = task == SUMMARIES and given.isdisjoint(MINIMA)
        self._prompt_ending: Sequence[int] = ()
        if not runtime.config.has_encoder:
            self._prompt_ending = self.options.decoder_prefix
            self.options = replace(self.options, decoder_prefix=())
        # A resumed job goes on with the draws of the inputs that are left.
        self._numbers = itertools.count(first_number)

    def prepare(self, input: Source, name: str) -> Parts:
        if self._runtime.config.source_features:
            return [given_frames(self._runtime, input, name)]
        if self._runtime.config.has_encoder:
            parts = source_parts(self._runtime, input, name, self._long, self.source_prefix)
            if len(parts) > 1 and (self.options.trie or self.options.pattern):
                raise JaxbartError(
                    f"{name} is too long, and choices, regex and json_schema need it whole; "
                    'shorten it, or have it cut with --long truncate (in Python, long="truncate").'
                )
            return parts
        bound, config = self.options.upper_bound, self._runtime.config
        positions = config.max_position_embeddings
        limit = positions + 1 - bound.tokens if bound.after_prompt else positions
        limit = min(limit, self._runtime.window)
        ids = prompt_ids(self._runtime, input, name, self._long, limit, self._prompt_ending)
        with blamed_on(name):
            self.options.check_fits(config.vocab_size, positions, len(ids))
        return [ids]

    def request(self, source: Any, number: int) -> Request:
        """`number` is the input's place, which with the seed decides its random draws."""
        options, ids, frames = self.options, source, None
        if self._runtime.config.source_features:
            check_frames(source, self._runtime.config, "the source")
            ids, frames = of_frames(self._runtime.config, source).values()
        if self._minimum_yields:
            # A model that must write nearly as much as it has read invents the rest.
            shortest = min(options.shortest, len(ids) // 2)
            options = replace(options, min_length=shortest, min_new_tokens=None)
        return Request(
            ids, options, self._seed, number, self._batch_size, self._drafts, frames=frames
        )

    def first_round(self, parts: Parts, number: int) -> Round:
        return Round([self.request(ids, number) for ids in parts], _as_one)

    def decode(self, requests: Iterable[Request]) -> Iterator[Result]:
        """Each request's result, as soon as it and all earlier ones are ready."""
        engine, tickets = self._runtime.engine, collections.deque[Ticket]()
        are_many = False

        def results_until(left: int) -> Iterator[Result]:
            while len(tickets) > left or (tickets and tickets[0].done()):
                yield self.result(engine.wait(tickets[0]), tickets.popleft().request)

        try:
            for some, ahead in self._chunks(requests):
                are_many |= len(some) > CPU.fewest_slots
                tickets.extend(submit_in_stages(self._runtime, some, are_many=are_many))
                yield from results_until(ahead)
            yield from results_until(0)
        finally:
            for ticket in tickets:
                engine.cancel(ticket)

    def _chunks(self, requests: Iterable[Request]) -> Iterator[tuple[list[Request], int]]:
        """Requests to submit together, and how many may then be left waiting.

        A CPU takes fewer long inputs at a time, so that results come soon after their inputs.
        """
        profile, devices = profile_for(jax.default_backend()), jax.local_device_count()
        batches = devices * profile.default_batches
        slots = self._batch_size * devices if self._batch_size else profile.batch_size * batches
        most = fewest = _BATCHES_AHEAD * slots if slots > 1 else 0
        if self._batch_size is None and jax.default_backend() == "cpu":
            fewest = _BATCHES_AHEAD * profile.fewest_slots * batches
        some, tokens = list[Request](), 0
        for request in requests:
            some, tokens = [*some, request], tokens + len(request.ids)
            if len(some) >= (most if tokens < most * profile.tokens_per_row else fewest):
                yield some, min(len(some), most)
                some, tokens = [], 0
        yield from [(some, most)] if some else []

    def result(self, sequences: Sequences, request: Request) -> Result:
        options, forced_end = request.options, None
        if options.forced_eos_token_id:
            prompt = len(options.prompt if self._runtime.config.has_encoder else request.ids)
            forced_end = options.upper_bound.given(prompt) - prompt
        result = read_result(sequences, self.tokenizer, forced_end)
        if options.trie and options.trie.texts:
            result = with_texts_of_choices(result, options.trie.texts)
        if options.stop_strings:
            result = cut_at_stops(result, options.stop_strings)
        reasons = {each.finish_reason for each in (result, *result.alternatives)}
        if options.pattern and "length" in reasons:
            warnings.warn(
                "An output reached the maximum length, and may not fit its schema or pattern; "
                "allow more with --max-new-tokens (in Python, max_new_tokens).",
                stacklevel=1,
            )
        return result

    def settled_text(self, tokens: Sequence[int]) -> str:
        """The beginning of the result's text, as far as its first `tokens` decide it."""
        if self.options.trie:  # A choice is given as the caller wrote it, which they may not spell.
            return ""
        text = require_tokenizer(self.tokenizer).decode(tokens, partial=True)
        return before_stop(text, self.options.stop_strings, partial=True)


class Streaming(Generation):
    def __init__(self, runtime: Runtime, **settings: Unpack[GenerationSettings]) -> None:
        for name in ("num_beams", "num_return_sequences"):
            if settings.get(name) not in (None, 1):
                raise JaxbartError(f"Streaming follows one sequence; leave out {name}.")
        settings["num_beams"] = settings["num_return_sequences"] = 1
        super().__init__(runtime, **settings)

    def run(self, items: Iterable[Parts]) -> Iterator[Any]:
        return map(self.stream, items)

    def stream(self, parts: Parts, number: int | None = None) -> Generator[str, None, Result]:
        """Pieces of text as they are generated, from one part after another; then the result."""
        number, results = next(self._numbers) if number is None else number, list[Result]()
        for ids in parts:
            yield from [" "] if results else []
            results.append(
                (yield from self._pieces(replace(self.request(ids, number), stream=True)))
            )
        return _as_one(results)

    def _pieces(self, request: Request) -> Generator[str, None, Result]:
        require_tokenizer(self.tokenizer)
        engine, shown = self._runtime.engine, 0
        ticket = engine.submit(request)
        try:
            while not ticket.done():
                engine.step()
                if piece := self.settled_text(ticket.tokens)[shown:]:
                    shown += len(piece)
                    yield piece
        finally:
            engine.cancel(ticket)
        result = self.result(ticket.result(), request)
        yield from filter(None, [result.text[shown:]])
        return result


def _as_one(parts: list[Result]) -> Result:
    return parts[0] if len(parts) == 1 else join_results(parts)
