"""Translate a document sentence by sentence: given several at once, these models drop some."""

import itertools
import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.tasks.direction import choose_direction
from jaxbart.tasks.generation import Generation, Streaming
from jaxbart.tasks.results import Result, join_results
from jaxbart.tasks.rounds import Round, run_rounds, with_limit
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.sources import Source, checked_text
from jaxbart.tokenize.layout import Block, fill_layout, line_sentences, read_layout
from jaxbart.tokenize.sentences import fitting_pieces

# A translation may have this many tokens for each of its source's, and this many more.
_GROWTH, _SPARE_TOKENS = 3, 10
_SMALLEST_ROOM = 128
_LONGEST_SENTENCE = 128  # In tokens. One that is longer is cut after a clause, or else a word.
_DOTTED_ORDINALS = """cs ces da dan de deu et est fi fin hr hrv hu hun nb no nob pl pol sk slk sl
slv tr tur"""
_MARIAN_TARGET = re.compile(r">>(\w+)<<\s*")


class Document(NamedTuple):
    name: str
    blocks: list[Block]
    sentences: list[list[int]]  # Those of all blocks, as the model reads them.


class Translator:
    """Translates documents of any length, and keeps their lines, margins and paragraphs.

    Args:
        source_language: a code such as "en". By default, the checkpoint's own.
        target_language: likewise.
        first_number: the first document's place in its job, which decides its random draws.
        settings: those of `Generation`. Lengths apply to each sentence, and by default its
            maximum follows from its own length.
    """

    _decoder: type[Generation] = Generation

    def __init__(
        self,
        runtime: Runtime,
        *,
        source_language: str | None = None,
        target_language: str | None = None,
        first_number: int = 0,
        **settings: Any,
    ) -> None:
        runtime.require_head("translate", "language")
        if not runtime.config.has_encoder:
            raise JaxbartError(
                "This model continues a text and cannot translate it; use a model such as "
                "Helsinki-NLP/opus-mt-en-de."
            )
        if settings.pop("long", "chunk") != "chunk":
            raise JaxbartError("translate reads all of a text, however long; leave out long.")
        runtime, settings, source = choose_direction(
            runtime, source_language, target_language, settings
        )
        self._is_length_asked = any(settings.get(x) for x in ("max_length", "max_new_tokens"))
        self.generation = self._decoder(runtime, **settings)
        self._runtime, self._numbers = runtime, itertools.count(first_number)
        self._dotted_ordinals = (source or "").partition("_")[0] in _DOTTED_ORDINALS.split()
        prefix = runtime.tokenizer.encode(runtime.source_prefix(settings.get("task")))
        # Half the window, because the translation must fit into it too.
        self._longest_sentence = max(min((runtime.window - len(prefix)) // 2, _LONGEST_SENTENCE), 1)

    def prepare(self, input: Source, name: str) -> Document:
        if not isinstance(input, str):  # Token ids are taken as one sentence.
            return Document(name, [Block("", [""], [], "")], self.generation.prepare(input, name))
        text, opening = checked_text(input, name), self._own_target(input)
        with blamed_on(name):
            blocks = read_layout(text.removeprefix(opening), self._split)
        texts = (opening + x.strip() for block in blocks for x in block.sentences)
        return Document(name, blocks, [self.generation.prepare(x, name)[0] for x in texts])

    def run(self, items: Iterable[Document]) -> Iterator[Result]:
        return run_rounds(self.generation, map(self.first_round, items, self._numbers))

    def first_round(self, document: Document, number: int) -> Round:
        requests = [self._request(ids, number) for ids in document.sentences]
        return Round(requests, partial(self._finish, document))

    def _own_target(self, text: str) -> str:
        """A Marian source may name its own target, as ">>fr<< " does, for all its sentences."""
        tokenizer = self._runtime.tokenizer
        if not tokenizer.languages or tokenizer.target_language:
            return ""
        if match := _MARIAN_TARGET.match(text):
            return match[0]
        listed = ", ".join(sorted(tokenizer.languages))
        warnings.warn(
            f"This model writes several languages, and will pick one. To choose, give --model, and "
            f"--to (in Python, target_language) as one of {listed}.",
            stacklevel=2,
        )
        return ""

    def _split(self, line: str) -> Iterator[str]:
        encode = self._runtime.tokenizer.text_ids
        for sentence in line_sentences(line, dotted_ordinals=self._dotted_ordinals):
            yield from filter(str.strip, fitting_pieces(sentence, encode, self._longest_sentence))

    def _request(self, ids: Sequence[int], number: int) -> Request:
        request = self.generation.request(ids, number)
        if self._is_length_asked:
            return request
        prompt, window = len(request.options.prompt), self._runtime.window
        limit = max(_GROWTH * len(ids) + _SPARE_TOKENS, request.options.shortest)
        # Sentences with the same room share a batch, and a compiled program.
        room = power_of_two_bucket(prompt + limit, _SMALLEST_ROOM, window) - prompt
        return replace(with_limit(request, min(limit, room)), room=room)

    def _finish(self, document: Document, results: list[Result]) -> Result:
        sentences = [x.strip() for block in document.blocks for x in block.sentences]
        faults = {
            "reached the maximum length, which --max-new-tokens sets": lambda x: (
                x.finish_reason == "length"
            ),
            "came out empty": lambda x: not x.text.strip(),
        }
        for fault, applies in faults.items():
            if found := [text for text, x in zip(sentences, results, strict=True) if applies(x)]:
                warnings.warn(
                    f"{document.name}: {len(found):,} of {len(results):,} sentences {fault}; "
                    f"the first is {found[0][:60]!r}.",
                    stacklevel=2,
                )
        return _laid_out(document.blocks, join_results(results))


class TranslationStream(Translator):
    """Gives a translation line by line, as `Streaming` gives other text."""

    _decoder = Streaming

    def run(self, items: Iterable[Document]) -> Iterator[Any]:
        return map(self.stream, items)

    def stream(self, document: Document) -> Generator[str, None, Result]:
        requests = self.first_round(document, next(self._numbers)).requests
        shown, kept = itertools.tee(self.generation.decode(requests))
        for block in document.blocks:
            yield fill_layout([block], (x.text for x in shown))
        return self._finish(document, list(kept))


def _laid_out(blocks: Sequence[Block], joined: Result) -> Result:
    """The joined sentences, and each alternative, with its text in the document's layout."""
    return replace(
        joined,
        text=fill_layout(blocks, (part.text for part in joined.parts)),
        alternatives=tuple(_laid_out(blocks, other) for other in joined.alternatives),
        parts=joined.parts if len(joined.parts) > 1 else (),
    )
