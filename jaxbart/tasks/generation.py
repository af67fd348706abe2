"""Generating from sources or prompts, and from documents too long to be read at once."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from jaxbart.decoding import Options, Sequences
from jaxbart.decoding.defaults import resolve_options
from jaxbart.decoding.options import as_ids
from jaxbart.engine.batch import Job
from jaxbart.engine.scheduler import decode_all, open_batch
from jaxbart.errors import JaxbartError, blamed_on, require, require_choice, require_integer
from jaxbart.tasks.results import Result, join_results, read_result
from jaxbart.tasks.runtime import SUMMARIES, Runtime
from jaxbart.tasks.sources import CUT_OR_REFUSE, Long, Source, prompt_ids, source_parts
from jaxbart.tasks.task import checked_batch_size

Parts = list[list[int]]


def options_for(runtime: Runtime, task: str | None, asked: dict[str, Any]) -> Options:
    """The checkpoint's defaults, then its `task_specific_params[task]`, then what is `asked`."""
    runtime.require_head("generate", "language")
    config = runtime.config
    if task == SUMMARIES and not config.has_encoder:
        raise JaxbartError(
            "This model continues a text and cannot summarise it; use generate, or a model such as "
            "facebook/bart-large-cnn."
        )
    inherited = runtime.settings.options | runtime.task_settings(task)
    inherited.pop("prefix", None)
    if not config.has_encoder:
        inherited["decoder_start_token_id"] = 0  # Each prompt takes its place.
    if isinstance(prefix := asked.get("decoder_prefix"), str):
        opening = as_ids((inherited | asked).get("forced_bos_token_id"))
        words = runtime.tokenizer.target.words(prefix)
        asked = asked | {"decoder_prefix": [*opening, *words] if words else []}
    options = resolve_options(inherited, asked)
    options.check_fits(config.vocab_size, runtime.window)
    return options


class Generation:
    def __init__(
        self,
        runtime: Runtime,
        *,
        batch_size: int = 8,
        long: Long = "error",
        seed: int | None = None,
        drafts: bool | None = None,
        task: str | None = None,
        first_number: int = 0,
        **asked: Any,
    ) -> None:
        self._runtime, self.options = runtime, options_for(runtime, task, asked)
        require_choice(
            "long", long, get_args(Long) if runtime.config.has_encoder else CUT_OR_REFUSE
        )
        require(drafts is None or isinstance(drafts, bool), "drafts", drafts, "true, false or None")
        self._seed = secrets.randbits(32) if seed is None else seed
        require_integer("seed", self._seed, 0, 2**32 - 1)
        self._batch_size, self._long, self._drafts = checked_batch_size(batch_size), long, drafts
        self._is_summary = task == SUMMARIES
        self._prefix = runtime.source_prefix(task)
        self._prompt_ending: Sequence[int] = ()
        if not runtime.config.has_encoder:
            self._prompt_ending = self.options.decoder_prefix
            self.options = replace(self.options, decoder_prefix=())
        # A resumed job goes on with the draws of the inputs that are left.
        self._first_number = first_number

    def prepare(self, input: Source, name: str) -> Parts:
        if self._runtime.config.has_encoder:
            return source_parts(self._runtime, input, name, self._long, self._prefix)
        bound, window = self.options.upper_bound, self._runtime.window
        limit = window + 1 - bound.tokens if bound.after_prompt else window
        ids = prompt_ids(self._runtime, input, name, self._long, limit, self._prompt_ending)
        with blamed_on(name):
            self.options.check_fits(self._runtime.config.vocab_size, window, len(ids))
        return [ids]

    def run(self, items: Iterable[Parts]) -> Iterator[Result]:
        ahead, behind = itertools.tee(enumerate(items, self._first_number))
        results = self._decode((number, ids) for number, parts in ahead for ids in parts)
        for number, parts in behind:
            found = list(itertools.islice(results, len(parts)))
            yield found[0] if len(parts) == 1 else self._merge(found, number)

    def _decode(self, sources: Iterable[tuple[int, Sequence[int]]]) -> Iterator[Result]:
        ahead, behind = itertools.tee(sources)
        found = decode_all(
            self._runtime.replicas(),
            self.options,
            ahead,
            batch_size=self._batch_size,
            seed=self._seed,
            drafts=self._drafts,
        )
        return (self._result(x, ids) for x, (_, ids) in zip(found, behind, strict=True))

    def _merge(self, first_round: list[Result], number: int) -> Result:
        """Join the parts. Summaries that together overflow the window are summarised in turn."""
        merged = join_results(first_round)
        while self._is_summary and merged.text:
            parts = self.prepare(merged.text, "The parts' summaries")
            # Unless each round halves the text, time would not be linear, or even finite.
            if not 1 < len(parts) <= len(merged.parts) / 2:
                break
            merged = join_results(list(self._decode((number, ids) for ids in parts)))
        return replace(merged, parts=tuple(first_round))

    def _prompt_length(self, ids: Sequence[int]) -> int:
        return len(self.options.prompt if self._runtime.config.has_encoder else ids)

    def _result(self, sequences: Sequences, ids: Sequence[int]) -> Result:
        prompt, options = self._prompt_length(ids), self.options
        forced_end = (
            options.upper_bound.given(prompt) - prompt if options.forced_eos_token_id else None
        )
        return read_result(sequences, self._runtime.tokenizer, forced_end)


class Streaming(Generation):
    def __init__(self, runtime: Runtime, **settings: Any) -> None:
        for name in ("num_beams", "num_return_sequences"):
            if settings.get(name) not in (None, 1):
                raise JaxbartError(f"Streaming follows one sequence; leave out {name}.")
            settings[name] = 1
        super().__init__(runtime, **settings)

    def run(self, items: Iterable[Parts]) -> Iterator[Any]:
        return map(self.stream, items)

    def stream(self, parts: Parts) -> Iterator[str]:
        """Pieces of text as they are generated, from one part after another."""
        for index, ids in enumerate(parts):
            yield from [" "] if index else []
            yield from filter(None, self._pieces(Job(0, 0, ids)))

    def _pieces(self, job: Job) -> Iterator[str]:
        [replica] = self._runtime.replicas(1)
        batch = open_batch(replica, self.options, [job], 1, self._seed, self._drafts)
        batch.admit(job)
        tokens: list[int] = []
        shown = 0
        while not (finished := batch.advance(self._prompt_length(job.ids) + len(tokens) + 1)):
            tokens = batch.first_lane()
            # A character's bytes can span tokens, so a broken one at the end may yet mend.
            whole = self._runtime.tokenizer.decode(tokens).rstrip("\ufffd")
            yield whole[shown:]
            shown = len(whole)
        yield self._result(finished[0], job.ids).text[shown:]
