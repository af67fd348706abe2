"""Summarise a document of any length: each part of it, and then the parts' summaries."""

import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack, get_args

from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError, require_choice
from jaxbart.tasks.base.arguments import DecodingSettings, Long
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.base.sources import Source, source_parts
from jaxbart.tasks.generating.results import Result, join_results
from jaxbart.tasks.generating.rounds import Round, run_rounds, with_limit
from jaxbart.tasks.generation import Generation, Parts, Streaming, TaskInRounds

Merge = Literal["join", "summary"]

# A part's summary may fill this share of the maximum length, so that each round of merging shrinks.
_PART_SHARE = 1 / 4


class NamedParts(NamedTuple):
    name: str
    parts: Parts


class Summarizer(TaskInRounds[NamedParts]):
    """Generates with the checkpoint's settings for summaries.

    Args:
        merge: what becomes of a document that is read in parts. "join" puts their summaries one
            after another, each within the maximum length. "summary" summarises those again, until
            one is left that is within that length. The default is "summary" if the caller gives a
            maximum length or required phrases, and otherwise "join".
        long: what to do with a document over the model's maximum length.
        first_number: the first document's place in its job, which decides its random draws.
        settings: those of `Generation`.
    """

    _decoder: type[Generation] = Generation

    def __init__(
        self,
        runtime: Runtime,
        *,
        merge: Merge | None = None,
        long: Long = "chunk",
        first_number: int = 0,
        **settings: Unpack[DecodingSettings],
    ) -> None:
        if merge is not None:
            require_choice("merge", merge, get_args(Merge))
        if merge == "summary" and long != "chunk":
            raise JaxbartError(
                f'merge="summary" is for a text that is read in parts; leave out long="{long}".'
            )
        self.generation = self._decoder(runtime, task=SUMMARIES, long=long, **settings)
        self._runtime, self._numbers = runtime, itertools.count(first_number)
        options = self.generation.options
        is_for_one = self.generation.is_maximum_asked or options.required_phrases
        self._merge = merge or ("summary" if is_for_one else "join")
        self._most = options.longest - len(options.prompt)

    def prepare(self, input: Source, name: str) -> NamedParts:
        parts = self.generation.prepare(input, name)
        options = self.generation.request(parts[0], 0).options
        # Only the caller's own minimum can be so high. The checkpoint's yields to the text.
        if (length := sum(map(len, parts))) < (least := options.shortest - len(options.prompt)):
            warnings.warn(
                f"{name} has {length:,} tokens and its summary must have at least {least:,}, so "
                "the model will pad or invent; lower --min-length (in Python, min_length).",
                stacklevel=2,
            )
        return NamedParts(name, parts)

    def first_round(self, document: NamedParts, number: int) -> Round:
        if len(document.parts) == 1:
            return Round(self._requests(document.parts, number), lambda results: results[0])
        if self._merge == "join":
            then = partial(self._join, document.name, number, ())
            return Round(self._requests(document.parts, number), then)
        # A short limit is for the last round: parts that were cut off would make poor material.
        own = self._runtime.settings.options | self._runtime.task_settings(SUMMARIES)
        usual = own.get("max_new_tokens") or own.get("max_length") or self._runtime.window
        limit = min(max(self._most, usual), int(self._runtime.window * _PART_SHARE))
        return self._shorten(document.parts, number, limit, ())

    def _join(
        self, name: str, number: int, first: tuple[Result, ...], results: list[Result]
    ) -> Round | Result:
        """Join the summaries. If the result exceeds the maximum length, summarise them in turn."""
        joined = replace(join_results(results), parts=first or tuple(results))
        parts = self._parts_of(joined)
        # Unless each round halves the text, time would not be linear, or even finite.
        if 1 < len(parts) <= len(results) / 2:
            then = partial(self._join, name, number, joined.parts)
            return Round(self._requests(parts, number), then)
        if self.generation.is_maximum_asked and len(joined.tokens) > self._most:
            warnings.warn(
                f"{name}: the maximum length holds for each of {len(results):,} parts, and joined "
                f"they have {len(joined.tokens):,} tokens; for one summary within it, use "
                '--merge summary (in Python, merge="summary").',
                stacklevel=2,
            )
        return joined

    def _shorten(self, parts: Parts, number: int, limit: int, first: tuple[Result, ...]) -> Round:
        """Summarise each part in `limit` tokens, and go on until their summaries are one part."""
        if limit < 1:
            raise JaxbartError('The model\'s window is too small to merge; use merge="join".')

        def then(results: list[Result]) -> Round | Result:
            joined = replace(join_results(results), parts=first or tuple(results))
            fewer = self._parts_of(joined)
            if len(fewer) > 1:
                has_halved = len(fewer) <= len(parts) / 2
                next_limit = limit if has_halved else limit // 2
                return self._shorten(fewer, number, next_limit, joined.parts)
            # If the model had nothing to say of any part, the first part stands for them all.
            last = self._requests(fewer or parts[:1], number)
            return Round(last, lambda results: replace(results[0], parts=joined.parts))

        # The words that the summary is to begin with, or to contain, are for the last round too.
        requests = (
            replace(x, options=replace(x.options, decoder_prefix=(), required_phrases=()))
            for x in self._requests(parts, number)
        )
        return Round([with_limit(request, limit) for request in requests], then)

    def _parts_of(self, joined: Result) -> Parts:
        if not joined.text:
            return []
        runtime, prefix = self._runtime, self._runtime.source_prefix(SUMMARIES)
        if runtime.tokenizer.unknown_id in joined.tokens:  # Read `<unk>` back as that token.
            runtime = runtime.with_special_tokens()
        return source_parts(runtime, joined.text, "The parts' summaries", "chunk", prefix)

    def _requests(self, parts: Parts, number: int) -> list[Request]:
        return [self.generation.request(ids, number) for ids in parts]


class SummaryStream(Summarizer):
    """Streams each part's summary in turn. One that is merged from several comes in one piece."""

    _decoder = Streaming
    generation: Streaming

    def run(self, items: Iterable[NamedParts]) -> Iterator[Any]:
        return map(self.stream, items)

    def stream(self, document: NamedParts) -> Generator[str, None, Result]:
        number = next(self._numbers)
        if len(document.parts) == 1 or self._merge == "join":
            return (yield from self.generation.stream(document.parts, number))
        [result] = run_rounds(self.generation.decode, [self.first_round(document, number)])
        yield result.text
        return result
