"""Translate a document sentence by sentence: given several at once, these models drop some."""

import itertools
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Unpack

from jaxbart.decoding.defaults import with_required_phrases
from jaxbart.decoding.options import FORMS
from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.engine.requests import Request
from jaxbart.errors import JaxbartError, blamed_on, require
from jaxbart.tasks.base.arguments import DecodingSettings, Long
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import Source
from jaxbart.tasks.generating.alignment import word_weights
from jaxbart.tasks.generating.options import phrase_ids
from jaxbart.tasks.generating.results import Link, Result, join_results
from jaxbart.tasks.generating.rounds import Round, run_rounds, with_limit
from jaxbart.tasks.generation import Generation, Streaming, TaskInRounds
from jaxbart.tasks.translating.direction import choose_direction
from jaxbart.tasks.translating.protection import Protector, Sentence
from jaxbart.tokenize.layout import Paragraph, fill_layout, line_sentences, read_layout
from jaxbart.tokenize.markup import Masked
from jaxbart.tokenize.sentences import fitting_pieces

# At first a translation may have this many tokens for each of its source's, and this many more.
_GROWTH, _SPARE_TOKENS = 3, 10
_MOST_TOKENS = 511  # For one that reached that limit.
_SHORTEST_RESERVED = 128
_LONGEST_SENTENCE = 128  # In tokens. One that is longer is cut after a clause, or else a word.
_DOTTED_ORDINALS = """cs ces da dan de deu et est fi fin hr hrv hu hun nb no nob pl pol sk slk sl
slv tr tur"""
_NO_WORDS = re.compile(r"\s*|(?:[^\w<]*+<unk>)++\W*")
_MARIAN_TARGET = re.compile(r">>(\w+)<<\s*")


class SourceText(NamedTuple):
    name: str
    source: str
    masked: Masked
    blocks: list[Paragraph]  # Of the masked text.
    sentences: list[Sentence]  # Those of all blocks.
    ids: list[list[int]]  # Of each sentence, as the model reads it.


class Translator(TaskInRounds[SourceText]):
    """Translates documents of any length, and keeps their layout, markup and placeholders.

    Args:
        source_language: a code such as "en". By default, the checkpoint's own.
        target_language: likewise.
        glossary: terms, each with the translation that it must have.
        protect: whether to keep markup, code, placeholders, addresses and what the vocabulary
            cannot spell. Otherwise they are translated as text.
        align: whether results have their `alignment`.
        first_number: the first document's place in its job, which decides its random draws.
        settings: those of `Generation`. Lengths apply to each sentence, and by default the
            checkpoint's maximum is not used.
    """

    _decoder: type[Generation] = Generation

    def __init__(
        self,
        runtime: Runtime,
        *,
        source_language: str | None = None,
        target_language: str | None = None,
        glossary: Mapping[str, str] | None = None,
        protect: bool = True,
        align: bool = False,
        task: str | None = None,
        long: Long = "chunk",
        first_number: int = 0,
        **settings: Unpack[DecodingSettings],
    ) -> None:
        runtime.require_head("translate", "language")
        if not runtime.config.has_encoder:
            raise JaxbartError(
                "This model continues a text and cannot translate it; use a model such as "
                "Helsinki-NLP/opus-mt-en-de."
            )
        if long != "chunk":
            raise JaxbartError("translate reads all of a text, however long; leave out long.")
        for name in (name for name in (*FORMS, "stop") if settings.get(name) is not None):
            raise JaxbartError(f"translate works sentence by sentence; for {name}, use generate.")
        require(isinstance(align, bool), "align", align, "true or false")
        runtime, directed, source = choose_direction(
            runtime, source_language, target_language, {"task": task, **settings}
        )
        self.generation, self._aligns = self._decoder(runtime, **directed), align
        self._protector = Protector(runtime.tokenizer, glossary, protect)
        self._word_weights = partial(word_weights, runtime, self.generation)
        self._runtime, self._numbers = runtime, itertools.count(first_number)
        self._by_length: dict[int, Request] = {}  # Options are slow to make, and so are shared.
        self._dotted_ordinals = (source or "").partition("_")[0] in _DOTTED_ORDINALS.split()
        prefix = runtime.tokenizer.encode(self.generation.source_prefix)
        # Half the maximum length, because the translation must fit too and may be longer.
        self._longest_sentence = max(min((runtime.window - len(prefix)) // 2, _LONGEST_SENTENCE), 1)

    def prepare(self, input: Source, name: str) -> SourceText:
        if not isinstance(input, str):  # Token ids are taken as one sentence.
            if self._aligns:
                raise JaxbartError(f"{name} is not text, so it has no words; leave out align.")
            ids = self.generation.prepare(input, name)
            return SourceText(
                name, "", Masked(""), [Paragraph("", [""], [], "")], [Sentence("")], ids
            )
        with blamed_on(name):
            opening = self._own_target(input)
            masked = self._protector.mask(input.removeprefix(opening))
            blocks = list(self._blocks(masked))
            texts = [sentence.strip() for block in blocks for sentence in block.sentences]
            sentences = [self._protector.sentence(text, masked.spans) for text in texts]
            if len(sentences) > 1 and self.generation.options.required_phrases:
                raise JaxbartError(
                    "each of its sentences would have the required_phrases; give one sentence, or "
                    "use a glossary."
                )
        ids = [self.generation.prepare(opening + (x.plain or "."), name)[0] for x in sentences]
        return SourceText(name, input, masked, blocks, sentences, ids)

    def first_round(self, document: SourceText, number: int) -> Round:
        requests = [self._first_request(ids, number) for ids in document.ids]
        return self._round(document.sentences, requests, partial(self._finish, document))

    def _own_target(self, text: str) -> str:
        """A Marian source may name its own target, as ">>fr<< " does, for all its sentences."""
        tokenizer = self._runtime.tokenizer
        if not tokenizer.languages or tokenizer.target_language or not text.strip():
            return ""
        if match := _MARIAN_TARGET.match(text):
            return match[0]
        listed = ", ".join(sorted(tokenizer.languages))
        raise JaxbartError(
            "this model writes several languages; give --model, and --to (in Python, "
            f"target_language) as one of {listed}."
        )

    def _blocks(self, masked: Masked) -> Iterator[Paragraph]:
        for text, is_html, separator in masked.between_breaks():
            yield from read_layout(text, partial(self._split, masked), flows=is_html)
            yield from [Paragraph(separator, [], [], "")] if separator else []

    def _split(self, masked: Masked, line: str) -> Iterator[str]:
        def encode(text: str) -> list[int]:
            return self._runtime.tokenizer.text_ids(masked.roughly_read(text))

        start, limit = 0, self._longest_sentence
        for like in line_sentences(masked.as_prose(line), dotted_ordinals=self._dotted_ordinals):
            sentence, start = line[start : start + len(like)], start + len(like)
            # A plain character is a token at most, so most sentences need not be tokenised here.
            surely_fits = sentence.isascii() and len(sentence) < limit
            pieces = [sentence] if surely_fits else fitting_pieces(sentence, encode, limit)
            yield from filter(str.strip, pieces)

    def _first_request(self, ids: Sequence[int], number: int) -> Request:
        """Short limits keep the caches small. A sentence that reaches its limit runs again."""
        request = self.generation.request(ids, number)
        if self.generation.is_maximum_asked:
            return request
        if len(ids) not in self._by_length:
            limit = _GROWTH * len(ids) + _SPARE_TOKENS + request.options.needed_tokens
            self._by_length[len(ids)] = self._limited(request, limit)
        return replace(self._by_length[len(ids)], ids=ids, number=number)

    def _round(
        self,
        sentences: Sequence[Sentence],
        requests: list[Request],
        then: Callable[[list[Result]], Round | Result],
    ) -> Round:
        """Decode the requests, and again those whose results another attempt could mend."""

        def retry(results: list[Result]) -> Round | Result:
            attempts = map(self._next_attempt, sentences, requests, results)
            again = {place: request for place, request in enumerate(attempts) if request}

            def replace_results(better: list[Result]) -> Round | Result:
                by_place = dict(zip(again, better, strict=True))
                return then([by_place.get(place, x) for place, x in enumerate(results)])

            if not again:
                return then(results)
            return self._round([sentences[x] for x in again], [*again.values()], replace_results)

        return Round(requests, retry)

    def _next_attempt(self, sentence: Sentence, request: Request, result: Result) -> Request | None:
        """Stand-ins are mostly copied unasked, so they are required only after one was lost."""
        if result.finish_reason == "length" and not self.generation.is_maximum_asked:
            longer = self._limited(request, _MOST_TOKENS)
            if longer.options.longest > request.options.longest:
                return longer
        if all(sentence.is_kept_in(x.text) for x in (result, *result.alternatives)):
            return None
        with suppress(JaxbartError):  # They are too many for the limit, which `_finish` reports.
            own = [phrase_ids(self._runtime.tokenizer, x.text) for x in sentence.stand_ins]
            phrases = [*own, *self.generation.options.required_phrases]
            options = with_required_phrases(request.options, phrases, len(sentence.ordered) > 1)
            return None if options == request.options else replace(request, options=options)
        return None

    def _limited(self, request: Request, new_tokens: int) -> Request:
        prompt, window = len(request.options.prompt), self._runtime.window
        limit = max(new_tokens, request.options.shortest)
        # Sentences that reserve the same length share a batch, and a compiled program.
        reserved = power_of_two_bucket(prompt + limit, _SHORTEST_RESERVED, window) - prompt
        return replace(with_limit(request, min(limit, reserved)), reserved_length=reserved)

    def _written(self, sentence: Sentence, result: Result) -> str | None:
        """A sentence's masked translation. With None, its source stays, so nothing is lost."""
        is_endless = result.finish_reason == "length" and not self.generation.is_maximum_asked
        if not sentence.masked:  # It was given as ids, so there is no source text to keep.
            return result.text
        if not sentence.plain:
            return sentence.masked
        if is_endless or _NO_WORDS.fullmatch(result.text):
            return None
        return sentence.restored(result.text.strip(), self._word_weights)

    def _finish(self, document: SourceText, results: list[Result]) -> Result:
        written = list(map(self._written, document.sentences, results))
        result = self._laid_out(document, join_results(results), written)
        outcomes = zip(document.sentences, results, written, strict=True)
        cut = [x.masked for x, own, text in outcomes if text and own.finish_reason == "length"]
        why = "the model wrote no words, never ended, or had no place for a tag or placeholder"
        if not self._protector.can_read_most(document.source):
            why = "the text is mostly in a script that the model cannot read"
            result = replace(result, untranslated=(document.source.strip(),))
        faults = {
            f"were left untranslated, since {why}": result.untranslated,
            "reached the maximum length, which --max-new-tokens sets": cut,
        }
        for fault, found in faults.items():
            if found:
                warnings.warn(
                    f"{document.name}: {len(found):,} of {len(results) or 1:,} sentences {fault}; "
                    f"the first is {document.masked.original(found[0])[:60]!r}.",
                    stacklevel=2,
                )
        return result

    def _laid_out(self, document: SourceText, joined: Result, written: list[str | None]) -> Result:
        """The joined sentences, and each alternative, with its text in the document's layout."""
        texts = [x or y.masked for x, y in zip(written, document.sentences, strict=True)]
        text = document.masked.reveal(fill_layout(document.blocks, texts))
        others = (
            self._laid_out(document, x, [*map(self._written, document.sentences, x.parts)])
            for x in joined.alternatives
        )
        parts = (
            replace(part, text=document.masked.reveal(own)) if sentence.has_spans else part
            for part, own, sentence in zip(joined.parts, texts, document.sentences, strict=True)
        )
        left = (x for x, own in zip(document.sentences, written, strict=True) if own is None)
        return replace(
            joined,
            text=text,
            untranslated=tuple(document.masked.original(x.masked) for x in left),
            alternatives=tuple(others),
            parts=tuple(parts) if len(joined.parts) > 1 else (),
            alignment=tuple(self._links(document, texts, text)) if self._aligns else (),
        )

    def _links(self, document: SourceText, texts: Sequence[str], output: str) -> Iterator[Link]:
        """Each sentence's links, with offsets into the whole source and the whole output."""
        masked, translations = document.masked, iter(texts)
        in_source, in_output = _Cursor(document.source), _Cursor(output)
        in_source.read(self._own_target(document.source))
        for block in document.blocks:
            in_source.read(masked.original(block.margin))
            in_output.read(masked.reveal(block.margin))
            for sentence in block.sentences:
                source, text = masked.original(sentence).strip(), masked.reveal(next(translations))
                to_source, to_output = in_source.read(source), in_output.read(text)
                for link in self._word_weights(source, text).links():
                    yield Link(to_source(link.source), to_output(link.output))


class _Cursor:
    """Finds pieces of a text one after another, whatever has become of their white space."""

    def __init__(self, text: str) -> None:
        self._offsets = (match.start() for match in re.finditer(r"\S", text))

    def read(self, piece: str) -> Callable[[tuple[int, int]], tuple[int, int]]:
        """Move past the next piece. Returns what turns a word's span in it into one in the text."""
        found = {match.start(): next(self._offsets) for match in re.finditer(r"\S", piece)}
        return lambda span: (found[span[0]], found[span[1] - 1] + 1)


class TranslationStream(Translator):
    """Gives a translation line by line, as `Streaming` gives other text."""

    _decoder = Streaming

    def run(self, items: Iterable[SourceText]) -> Iterator[Any]:
        return map(self.stream, items)

    def stream(self, document: SourceText) -> Generator[str, None, Result]:
        number = next(self._numbers)
        rounds = (
            self._round([sentence], [self._first_request(ids, number)], itemgetter(0))
            for sentence, ids in zip(document.sentences, document.ids, strict=True)
        )
        shown, kept = itertools.tee(run_rounds(self.generation.decode, rounds))
        texts = (
            self._written(x, y) or x.masked for x, y in zip(document.sentences, shown, strict=True)
        )
        for block in document.blocks:
            yield document.masked.reveal(fill_layout([block], texts))
        return self._finish(document, list(kept))
