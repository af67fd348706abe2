"""Plain generation, as both OpenAI's completions and Hugging Face's text generation ask for it."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxbart.decoding.defaults import is_unlimited
from jaxbart.engine.examples import Example, teacher_forced
from jaxbart.engine.requests import Request, Ticket
from jaxbart.errors import JaxbartError
from jaxbart.serving.choices import Choice, Token, lone_tokens, tokens_of
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.service import Service
from jaxbart.serving.threads import in_patterns_thread, in_thread
from jaxbart.serving.top_tokens import Prediction, TopTokens
from jaxbart.tasks.base.sources import Source
from jaxbart.tasks.chat import reply_limit
from jaxbart.tasks.generating.automata import as_automata
from jaxbart.tasks.generating.rounds import with_limit
from jaxbart.tasks.generation import Generation, Streaming

Update = tuple[int, Choice, Token]  # A choice's index, the choice, and its next token.


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a request asks for besides its decoding options."""

    choices: int = 1  # For each prompt.
    best_of: int | None = None  # Generate this many, and keep the likeliest.
    stream: bool = False
    top_tokens: int = 0  # How many of the likeliest tokens to give at each place.
    prompt_tokens: bool = False  # Whether to give the prompt's tokens, with log-probabilities.
    prompt_only: bool = False  # Generate nothing.
    truncate: int | None = None  # Keep only so many of a prompt's last tokens.
    default_tokens: int | None = None  # For a decoder, if nothing sets a maximum length.

    @property
    def needs_scores(self) -> bool:
        return self.top_tokens > 0 or self.prompt_tokens


class Completion:
    """Get one from `new`, call `prepare`, which refuses all it can, and then `run` or `stream`."""

    @staticmethod
    async def new(service: Service, options: dict[str, Any], wanted: Wanted) -> "Completion":
        has_pattern = "regex" in options or "json_schema" in options
        return await (in_patterns_thread if has_pattern else in_thread)(
            Completion, service, options, wanted
        )

    def __init__(self, service: Service, options: dict[str, Any], wanted: Wanted) -> None:
        self._service, self._runtime, self._wanted = service, service.runtime, wanted
        self._count = wanted.best_of or wanted.choices
        if self._count < wanted.choices:
            raise JaxbartError("best_of must be at least n; raise it, or leave it out.")
        options = options | as_automata(self._runtime, options)
        kind = Streaming if wanted.stream else Generation
        beams = kind(self._runtime, **options).options.num_beams
        if beams < self._count and options.get("num_beams", 1) == 1:
            options = {"do_sample": True} | options  # As OpenAI's default temperature is 1.
        # Beams come from one search. Samples are separate requests, which need no new program.
        self._is_beam_search = beams > 1 and (
            "num_beams" in options or not options.get("do_sample")
        )
        returned = self._count if self._is_beam_search else 1
        self._generation = kind(self._runtime, num_return_sequences=returned, **options)
        self._is_unlimited = is_unlimited(self._runtime.settings.options, options)
        self.prompts: list[list[int]] = []

    async def prepare(self, prompts: Sequence[Source], name: str, *, numbered: bool = True) -> None:
        """Check and tokenise the prompts. Errors call them `name`, with an index if `numbered`."""
        service = self._service
        service.check_count(prompts, name)
        require_at_most(service.limits.inputs, len(prompts) * self._count, "choices in a request")
        names = (f"{name}[{index}]" if numbered else name for index in itertools.count())
        ids = map(self._prompt_ids, prompts, names)
        self.prompts = await in_thread(lambda: list(ids))
        service.programs.shaped(self._request(self.prompts[0], 0))
        if self._wanted.needs_scores:
            longest = (self._request(x, 0).options.upper_bound.given(len(x)) for x in self.prompts)
            most = service.limits.scored_tokens * 5 // max(self._wanted.top_tokens, 5)
            require_at_most(most, self._count * sum(longest), "scored tokens")

    async def run(self, report: Callable[[Update], None] | None = None) -> list[Choice]:
        """Each prompt's choices, best first with `best_of`. `report` is told of each new token."""
        wanted = self._wanted
        choices = [
            Choice(self._generation, ids) for ids in self.prompts for _ in range(self._count)
        ]
        step = self._count if self._is_beam_search else 1
        requests = [self._request(x.prompt_ids, n) for n, x in enumerate(choices[::step])]

        async def generate(number: int) -> None:
            await self._generate(requests[number], choices[number * step :][:step], report)

        await self._service.in_turns(generate, [] if wanted.prompt_only else requests)
        self._service.metrics.generated_tokens.inc(sum(len(choice.tokens) for choice in choices))
        if wanted.best_of:
            groups = itertools.batched(choices, self._count)
            ranked = (sorted(group, key=lambda x: -x.mean_log_prob) for group in groups)
            choices = [choice for group in ranked for choice in group[: wanted.choices]]
        if wanted.needs_scores:
            await self._score(choices)
        return choices

    async def stream(self) -> AsyncGenerator[Update]:
        """Tokens as they are generated or, if they must be ranked or scored first, at the end."""
        wanted, updates = self._wanted, asyncio.Queue[Update | None]()
        is_live = not (wanted.needs_scores or wanted.best_of)
        running = asyncio.create_task(self.run(updates.put_nowait if is_live else None))
        running.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            while update := await updates.get():
                yield update
            choices = running.result()
        finally:
            running.cancel()
        for index, choice in enumerate([] if is_live else choices):
            for token in choice.tokens:
                yield index, choice, token

    def _request(self, prompt: list[int], number: int) -> Request:
        request, tokens = self._generation.request(prompt, number), self._wanted.default_tokens
        is_free = self._is_unlimited and not (
            self._runtime.config.has_encoder or request.options.trie
        )
        if is_free and request.options.pattern:  # Its own default length may be past the server's.
            tokens = tokens or self._service.limits.new_tokens
        if not (tokens and is_free):
            return request
        limit = reply_limit(self._runtime, prompt, {}, min(tokens, self._service.limits.new_tokens))
        return with_limit(request, limit["max_new_tokens"])

    def _prompt_ids(self, prompt: Source, name: str) -> list[int]:
        if (kept := self._wanted.truncate) and isinstance(prompt, str) and prompt.strip():
            tokenizer = self._runtime.tokenizer
            prompt = tokenizer.wrap(
                tokenizer.text_ids(prompt)[-max(tokenizer.text_limit(kept), 1) :]
            ).ids
        return self._generation.prepare(prompt, name)[0]

    async def _generate(
        self, request: Request, choices: list[Choice], report: Callable[[Update], None] | None
    ) -> None:
        first, reported = choices[0], 0

        def report_new_tokens() -> None:
            nonlocal reported
            if report:
                for token in first.tokens[reported:]:
                    report((request.number, first, token))
                reported = len(first.tokens)

        def watch(ticket: Ticket) -> None:
            # The engine's thread sets the tokens last, so they are read first.
            first.extend(ticket.tokens, ticket.log_probs)
            report_new_tokens()

        # Which beam wins, and a choice's text, are known only at the end.
        is_watched = report and not (self._is_beam_search or request.options.trie)
        best = await self._service.decode(self._generation, request, watch if is_watched else None)
        for choice, result in zip(choices, (best, *best.alternatives), strict=False):
            await in_thread(choice.finish, result)
        report_new_tokens()

    async def _score(self, choices: list[Choice]) -> None:
        """Give tokens their likeliest alternatives, and prompts their tokens."""
        examples = list(map(self._example, choices))
        job = await self._service.run_batched(TopTokens, {}, examples)
        for choice, predictions in zip(choices, job.outcomes, strict=True):
            await in_thread(self._add_scores, choice, predictions)

    def _example(self, choice: Choice) -> Example:
        """It has at least one label, even if nothing was generated."""
        generated = [token.id for token in choice.tokens]
        if self._runtime.config.has_encoder:
            start = self._generation.options.decoder_start_token_id
            return teacher_forced(choice.prompt_ids, generated or [0], start)
        ids = choice.prompt_ids + (generated or [0])
        return {"target": ids[:-1], "labels": ids[1:]}

    def _add_scores(self, choice: Choice, predictions: list[Prediction]) -> None:
        tokenizer, ids = self._runtime.tokenizer, choice.prompt_ids
        has_encoder = self._runtime.config.has_encoder
        scored = list(
            zip(choice.tokens, predictions[0 if has_encoder else len(ids) - 1 :], strict=False)
        )
        if self._wanted.prompt_tokens:
            choice.prompt_tokens = tokens_of(tokenizer, ids, [None] * len(ids))
            if not has_encoder:  # An encoder's input is not predicted.
                scored += zip(choice.prompt_tokens[1:], predictions, strict=False)
        for token, prediction in scored:
            token.log_prob = prediction.log_prob
            token.top = lone_tokens(tokenizer, prediction.top[: self._wanted.top_tokens])
