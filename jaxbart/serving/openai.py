"""OpenAI's routes: completions, embeddings and the list of models."""

import base64
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import JSONResponse, Response

from jaxbart.errors import JaxbartError
from jaxbart.serving.bodies import Body, Decoding, as_list
from jaxbart.serving.completion import Completion, Token
from jaxbart.serving.limits import Refusal
from jaxbart.serving.responses import event_stream
from jaxbart.serving.service import Served, Service
from jaxbart.serving.stops import Stops
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.sources import Source

router = APIRouter(tags=["OpenAI"])


class StreamOptions(Body):
    include_usage: bool = False


class CompletionBody(Decoding):
    model: str | None = None
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Clients send these unasked. Only the values that change nothing are accepted.
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    frequency_penalty: float | None = Field(default=None, ge=0, le=0)
    presence_penalty: float | None = Field(default=None, ge=0, le=0)
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    logprobs: None = None
    suffix: None = None

    def prompts(self) -> Sequence[Source]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt

    def options(self) -> dict[str, Any]:
        if self.max_tokens is not None and self.max_new_tokens is not None:
            raise JaxbartError("max_tokens and max_new_tokens are one limit; give only one.")
        renamed = self.settings(max_new_tokens="max_tokens", num_return_sequences="n")
        return super().options() | renamed


class EmbeddingBody(Body):
    model: str | None = None
    input: str | list[str]
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None


@router.get("/v1/models")
async def models(service: Served) -> Response:
    """The one model that is served."""
    model = {"id": service.name, "object": "model", "created": service.started}
    return JSONResponse({"object": "list", "data": [model | {"owned_by": "jaxbart"}]})


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: Served) -> Response:
    """`generate` from each prompt, with the checkpoint's value for any option that is left out."""
    _require_served(service, body.model)
    prompts, stops = body.prompts(), Stops(as_list(body.stop))
    task = Completion(service.runtime, stream=bool(body.stream), **body.options())
    sources = await service.prepare(task, prompts, "prompt")
    read = sum(map(len, sources))
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": service.name,
    }
    if body.stream:
        tokens = service.stream(task, sources)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _chunks(tokens, stops, head, read if with_usage else None)
        return event_stream("/v1/completions", chunks, last="[DONE]")
    results = [
        x for best in await service.decode(task, sources) for x in (best, *best.alternatives)
    ]
    choices = []
    for index, result in enumerate(results):
        text, is_stopped = stops.cut(result.text)
        choices.append(_choice(index, text, _finish_reason(result.finish_reason, is_stopped)))
    usage = _usage(read, sum(len(result.tokens) for result in results))
    return JSONResponse(head | {"choices": choices, "usage": usage})


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, service: Served) -> Response:
    """`embed` each text."""
    _require_served(service, body.model)
    task = Embedder(service.runtime)
    items = await service.prepare(task, as_list(body.input), "input")
    data = []
    for index, vector in enumerate(await service.run(task, items)):
        packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        embedding = packed if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    read = sum(max(map(len, example.values())) for item in items for example in item)
    usage = {"prompt_tokens": read, "total_tokens": read}
    return JSONResponse({"object": "list", "model": service.name, "data": data, "usage": usage})


async def _chunks(
    tokens: AsyncGenerator[Token], stops: Stops, head: dict[str, Any], read: int | None
) -> AsyncGenerator[dict[str, Any]]:
    """A chunk for each piece of text. Given how many tokens were `read`, the last has the usage."""
    generated = 0
    async with aclosing(tokens):
        async for token in tokens:
            generated += 1
            text = stops.feed(token.text, is_last=token.finish_reason is not None)
            reason = _finish_reason(token.finish_reason, stops.is_found)
            if text or reason:
                yield head | {"choices": [_choice(0, text, reason)]}
            if reason:
                break
    if read is not None:
        yield head | {"choices": [], "usage": _usage(read, generated)}


def _require_served(service: Service, model: str | None) -> None:
    if model not in (None, service.name):
        message = f"This server has only the model {service.name}; ask for that, not {model!r}."
        raise Refusal(HTTPStatus.NOT_FOUND, message)


def _finish_reason(reason: str | None, is_stopped: bool) -> str | None:
    return "stop" if is_stopped or reason == "eos" else reason


def _choice(index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}


def _usage(read: int, generated: int) -> dict[str, int]:
    return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
