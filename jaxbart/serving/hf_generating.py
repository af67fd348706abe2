"""Hugging Face's tasks that generate text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from starlette.responses import JSONResponse, Response

from jaxbart.errors import JaxbartError
from jaxbart.serving.bodies import Body, Decoding, as_list
from jaxbart.serving.completion import Completion, Token
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.responses import event_stream
from jaxbart.serving.service import Served
from jaxbart.serving.stops import Stops
from jaxbart.tasks.sources import Long
from jaxbart.tasks.summarize import Merge, Summarizer
from jaxbart.tasks.translate import Translator
from jaxbart.tokenize.layout import line_sentences, read_layout


class DocumentParameters(Decoding):
    """Decoding options come among the parameters, or in `generate_parameters`."""

    generate_parameters: Decoding = Decoding()

    def options(self) -> dict[str, Any]:
        outer, inner = super().options(), self.generate_parameters.options()
        if any(outer[name] != inner[name] for name in outer.keys() & inner.keys()):
            raise JaxbartError("parameters and generate_parameters disagree; use only one of them.")
        return outer | inner


class SummarizationParameters(DocumentParameters):
    truncation: Literal["do_not_truncate", "longest_first", "only_first"] = "do_not_truncate"
    merge: Merge = "join"


class SummarizationBody(Body):
    inputs: str | list[str]
    parameters: SummarizationParameters = SummarizationParameters()


class TranslationParameters(DocumentParameters):
    src_lang: str | None = None
    tgt_lang: str | None = None
    truncation: Literal["do_not_truncate"] = "do_not_truncate"


class TranslationBody(Body):
    inputs: str | list[str]
    parameters: TranslationParameters = TranslationParameters()


class TextGenerationParameters(Decoding):
    details: bool = False
    return_full_text: bool = False
    stop: list[str] | None = None
    # Clients send these unasked. Only the values that change nothing are accepted.
    decoder_input_details: Literal[False] = False
    watermark: Literal[False] = False


class TextGenerationBody(Body):
    inputs: str | list[str]
    parameters: TextGenerationParameters = TextGenerationParameters()
    stream: bool | None = None


async def summarization(body: SummarizationBody, service: Served) -> Response:
    """`summarize` each text. One over the model's window is read in parts, unless it may be cut."""
    parameters = body.parameters
    long: Long = "chunk" if parameters.truncation == "do_not_truncate" else "truncate"
    task = Summarizer(service.runtime, merge=parameters.merge, long=long, **parameters.options())
    results = await service.decode(task, await service.prepare(task, as_list(body.inputs)))
    return JSONResponse([{"summary_text": result.text} for result in results])


async def translation(body: TranslationBody, service: Served) -> Response:
    """`translate` each text, sentence by sentence."""
    languages = body.parameters.settings(source_language="src_lang", target_language="tgt_lang")
    task = Translator(service.runtime, **languages, **body.parameters.options())
    texts = as_list(body.inputs)
    blocks = await asyncio.to_thread(read_layout, "\n\n".join(texts), line_sentences)
    count = sum(len(block.sentences) for block in blocks)
    require_at_most(service.limits.sentences, count, "sentences in a request")
    results = await service.decode(task, await service.prepare(task, texts))
    return JSONResponse([{"translation_text": result.text} for result in results])


async def text_generation(body: TextGenerationBody, service: Served) -> Response:
    """`generate` from each text, or stream the tokens from one."""
    parameters, texts = body.parameters, as_list(body.inputs)
    stops = Stops(as_list(parameters.stop))
    task = Completion(service.runtime, stream=bool(body.stream), **parameters.options())
    sources = await service.prepare(task, texts)
    openings = [text if parameters.return_full_text else "" for text in texts]
    if body.stream:
        tokens = service.stream(task, sources)
        return event_stream("/", _events(tokens, stops, openings[0], len(sources[0])))
    answers: list[dict[str, Any]] = []
    for opening, result in zip(openings, await service.decode(task, sources), strict=True):
        text, is_stopped = stops.cut(result.text)
        answers.append({"generated_text": opening + text})
        if parameters.details:
            details = _details(result.finish_reason, is_stopped, len(result.tokens))
            listed = [_token(token) for token in task.tokens_of(result)]
            answers[-1]["details"] = details | {"prefill": [], "tokens": listed}
    return JSONResponse(answers)


async def _events(
    tokens: AsyncGenerator[Token], stops: Stops, text: str, input_length: int
) -> AsyncGenerator[dict[str, Any]]:
    """An event for each token. The last has the whole text, which begins with `text`."""
    count = 0
    async with aclosing(tokens):
        async for token in tokens:
            piece = stops.feed(token.text, is_last=token.finish_reason is not None)
            count, text = count + 1, text + piece
            event = {"index": count, "token": _token(token._replace(text=piece))}
            if token.finish_reason or stops.is_found:
                details = _details(token.finish_reason, stops.is_found, count)
                details["input_length"] = input_length
                yield event | {"generated_text": text, "details": details}
                return
            yield event | {"generated_text": None, "details": None}


def _token(token: Token) -> dict[str, Any]:
    fields = {"id": token.id, "text": token.text, "special": token.is_special}
    return fields | {"logprob": token.log_prob}


def _details(reason: str | None, is_stopped: bool, count: int) -> dict[str, Any]:
    reason = "stop_sequence" if is_stopped else "eos_token" if reason == "eos" else reason
    return {"finish_reason": reason, "generated_tokens": count}
