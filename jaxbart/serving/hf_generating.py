"""Hugging Face's tasks that generate text."""

import warnings
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from jaxbart.decoding.defaults import MAXIMA
from jaxbart.errors import JaxbartError
from jaxbart.serving.bodies import (
    MOST_ENTRIES,
    Body,
    Decoding,
    Entry,
    OneOrMore,
    StopStrings,
    as_list,
)
from jaxbart.serving.choices import Choice, Token
from jaxbart.serving.completion import Completion, Wanted
from jaxbart.serving.limits import TEXT_GENERATION_TOKENS, require_at_most
from jaxbart.serving.penalties import penalty_options
from jaxbart.serving.responses import event_stream, json_response
from jaxbart.serving.service import Served
from jaxbart.serving.threads import in_thread
from jaxbart.serving.top_tokens import MOST_TOP_TOKENS
from jaxbart.tasks.base.arguments import Long
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.summarize import Merge, Summarizer
from jaxbart.tasks.translate import Translator
from jaxbart.tokenize.definition import clean_spaces

_FINISH_REASONS = {"eos": "eos_token", "length": "length", "stop": "stop_sequence"}


class DocumentParameters(Decoding):
    """Decoding options come among the parameters, or in `generate_parameters`."""

    generate_parameters: Decoding = Decoding()
    truncation: Literal["do_not_truncate", "longest_first", "only_first"] = "do_not_truncate"
    clean_up_tokenization_spaces: bool = False

    def options(self) -> dict[str, Any]:
        outer, inner = (x.model_dump(exclude_none=True) for x in (self, self.generate_parameters))
        if any(outer[name] != inner[name] for name in outer.keys() & inner.keys()):
            raise JaxbartError("parameters and generate_parameters disagree; use only one of them.")
        both = {name: x for name, x in (outer | inner).items() if name in Decoding.model_fields}
        return Decoding(**both).options()

    def text_of(self, result: Result) -> str:
        cleans = self.clean_up_tokenization_spaces
        return clean_spaces(result.text, partial=False) if cleans else result.text


class SummarizationParameters(DocumentParameters):
    merge: Merge | None = None


class SummarizationBody(Body):
    inputs: OneOrMore[str]
    parameters: SummarizationParameters = SummarizationParameters()


class TranslationParameters(DocumentParameters):
    src_lang: str | None = None
    tgt_lang: str | None = None
    glossary: dict[Entry, Entry] | None = Field(default=None, max_length=MOST_ENTRIES)
    protect: bool = True
    align: bool = False


class TranslationBody(Body):
    inputs: OneOrMore[str]
    parameters: TranslationParameters = TranslationParameters()


class Grammar(Body):
    type: Literal["json", "regex"]
    value: str | dict[str, Any]


class TextGenerationParameters(Decoding):
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(default=0, ge=0, le=MOST_TOP_TOKENS)
    return_full_text: bool = False
    stop: StopStrings | None = None
    grammar: Grammar | None = None
    best_of: int = Field(default=1, ge=1)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    truncate: int | None = Field(default=None, ge=1)
    watermark: Literal[False] = False  # Clients send it unasked.

    def options(self) -> dict[str, Any]:
        options = super().options() | self.settings(stop="stop")
        if grammar := self.grammar:
            options["regex" if grammar.type == "regex" else "json_schema"] = grammar.value
        return options

    def asks_for_sampling(self) -> bool | None:
        """As in TGI, whose clients send `do_sample=False` unasked: an active filter outranks it."""
        has_filter = self.top_k or {self.temperature, self.top_p, self.typical_p} - {None, 1}
        if has_filter and self.num_beams in (None, 1):
            return self.temperature != 0 and self.top_p != 0
        return super().asks_for_sampling()


class TextGenerationBody(Body):
    inputs: OneOrMore[str]
    parameters: TextGenerationParameters = TextGenerationParameters()
    stream: bool = False


async def summarization(body: SummarizationBody, service: Served) -> Response:
    """`summarize` each text. One that is too long is read in parts, unless it may be cut."""
    parameters = body.parameters
    long: Long = "chunk" if parameters.truncation == "do_not_truncate" else "truncate"
    settings = parameters.settings(merge="merge") | parameters.options()
    task = await in_thread(Summarizer, service.runtime, long=long, **settings)
    results = await service.run_documents(task, as_list(body.inputs))
    return json_response([{"summary_text": parameters.text_of(x)} for x in results])


async def translation(body: TranslationBody, service: Served) -> Response:
    """`translate` each text, sentence by sentence, so none is ever too long."""
    parameters, texts = body.parameters, as_list(body.inputs)
    settings = parameters.settings(source_language="src_lang", target_language="tgt_lang")
    settings |= parameters.settings(glossary="glossary", protect="protect", align="align")
    if parameters.align and parameters.clean_up_tokenization_spaces:
        raise JaxbartError(
            "clean_up_tokenization_spaces would shift the offsets of align; drop it."
        )
    most = service.limits.translated_characters
    require_at_most(most, sum(map(len, texts)), "characters to translate in a request")
    task = await in_thread(Translator, service.runtime, **settings, **parameters.options())
    results = await service.run_documents(task, texts)
    answers: list[dict[str, Any]] = [{"translation_text": parameters.text_of(x)} for x in results]
    for answer, result in zip(answers, results, strict=True):
        if parameters.align:
            answer["alignment"] = [link._asdict() for link in result.alignment]
        if result.untranslated:
            answer["untranslated"] = result.untranslated
    return json_response(answers)


async def text_generation(body: TextGenerationBody, service: Served) -> Response:
    """`generate` from each text, or stream the tokens from one."""
    parameters, texts = body.parameters, as_list(body.inputs)
    if body.stream and len(texts) > 1:
        raise JaxbartError("A stream follows one input; send the others on their own.")
    wanted = Wanted(
        best_of=parameters.best_of if parameters.best_of > 1 else None,
        stream=body.stream,
        top_tokens=parameters.top_n_tokens,
        prompt_tokens=parameters.decoder_input_details and not body.stream,
        truncate=parameters.truncate,
        default_tokens=TEXT_GENERATION_TOKENS,
    )
    vocab_size = service.runtime.config.vocab_size
    penalties = penalty_options(vocab_size, parameters.frequency_penalty, 0, {})
    completion = await Completion.new(service, parameters.options() | penalties, wanted)
    await completion.prepare(texts, "inputs")
    openings = [text if parameters.return_full_text else "" for text in texts]
    if body.stream:
        return event_stream("/", _events(completion, parameters, openings[0]))
    answers: list[dict[str, Any]] = []
    for opening, choice in zip(openings, await completion.run(), strict=True):
        answers.append({"generated_text": opening + choice.text})
        if parameters.details or parameters.decoder_input_details:
            answers[-1]["details"] = _details(choice, parameters) | _token_lists(choice)
        elif choice.finish_reason == "length" and parameters.model_fields_set.isdisjoint(MAXIMA):
            message = "An output was cut at the default length; allow more with max_new_tokens."
            warnings.warn(message, stacklevel=1)
    return json_response(answers)


async def _events(
    completion: Completion, parameters: TextGenerationParameters, opening: str
) -> AsyncGenerator[dict[str, Any]]:
    """An event for each token. The last has the whole text, which begins with `opening`."""
    count = 0
    async with aclosing(completion.stream()) as updates:
        async for _, choice, token in updates:
            count += 1
            event = {"index": count, "token": _token(token) | {"text": token.shown}}
            if token.top:
                event["top_tokens"] = list(map(_token, token.top))
            if token.finish_reason:
                details = _details(choice, parameters) | {"input_length": len(choice.prompt_ids)}
                yield event | {"generated_text": opening + choice.text, "details": details}
            else:
                yield event | {"generated_text": None, "details": None}


def _details(choice: Choice, parameters: TextGenerationParameters) -> dict[str, Any]:
    return {
        "finish_reason": _FINISH_REASONS[choice.finish_reason],
        "generated_tokens": len(choice.tokens),
        "seed": parameters.seed,
    }


def _token_lists(choice: Choice) -> dict[str, Any]:
    return {
        "prefill": list(map(_token, choice.prompt_tokens)),
        "tokens": list(map(_token, choice.tokens)),
        "top_tokens": [list(map(_token, token.top)) for token in choice.tokens if token.top],
    }


def _token(token: Token) -> dict[str, Any]:
    fields = {"id": token.id, "text": token.text, "special": token.is_special}
    return fields | {"logprob": token.log_prob}
