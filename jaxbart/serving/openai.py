"""OpenAI's routes: completions, embeddings and models."""

import base64
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from jaxbart.errors import JaxbartError
from jaxbart.serving.bodies import Body, Decoding, ListOf, OneOrMore, StopString, StopStrings
from jaxbart.serving.choices import Token
from jaxbart.serving.completion import Completion, Wanted
from jaxbart.serving.embeddings import embed
from jaxbart.serving.limits import Refusal
from jaxbart.serving.penalties import MOST_BIASES, penalty_options
from jaxbart.serving.responses import event_stream, json_response
from jaxbart.serving.service import Served, Service
from jaxbart.serving.threads import in_thread
from jaxbart.serving.top_tokens import MOST_TOP_TOKENS
from jaxbart.tasks.base.sources import Source
from jaxbart.tasks.generating.results import FinishReason

router = APIRouter(tags=["OpenAI"])
type TextsOrIds = OneOrMore[str] | OneOrMore[ListOf[int]]
Bias = Annotated[float, Field(ge=-100, le=100)]
_LIMITS = {"max_tokens", "max_completion_tokens", "max_new_tokens"}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Decoding):
    """What completions and chat completions share."""

    model: str | None = None
    max_tokens: int | None = None
    n: int = Field(default=1, ge=1)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[str, Bias] = Field(default={}, max_length=MOST_BIASES)
    stop: StopString | StopStrings | None = None
    regex: str | None = None
    json_schema: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    def options_for(self, service: Service) -> dict[str, Any]:
        """The options as `generate` takes them."""
        limits = self.model_dump(include=_LIMITS, exclude_none=True)
        if len(set(limits.values())) > 1:
            raise JaxbartError(f"{' and '.join(limits)} are one limit; give only one.")
        penalties = (self.frequency_penalty, self.presence_penalty, self.logit_bias)
        options = self.options() | penalty_options(service.runtime.config.vocab_size, *penalties)
        options |= self.settings(stop="stop", regex="regex", json_schema="json_schema")
        return options | ({"max_new_tokens": max(limits.values())} if limits else {})

    def wanted(self) -> Wanted:
        return Wanted(choices=self.n, stream=self.stream)


class CompletionBody(Generating):
    prompt: TextsOrIds
    best_of: int | None = Field(default=None, ge=1)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MOST_TOP_TOKENS)

    def options_for(self, service: Service) -> dict[str, Any]:
        return super().options_for(service) | ({"max_new_tokens": 1} if self._prompt_only else {})

    def wanted(self) -> Wanted:
        return replace(
            super().wanted(),
            best_of=None if self.best_of in (1, self.n) else self.best_of,
            top_tokens=self.logprobs or 0,
            prompt_tokens=self.echo and self.logprobs is not None,
            prompt_only=self._prompt_only,
        )

    @property
    def _prompt_only(self) -> bool:
        return self.max_tokens == 0 and not self.stream


class EmbeddingBody(Body):
    model: str | None = None
    input: TextsOrIds
    dimensions: int | None = None
    truncate: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None


@router.get("/v1/models")
async def models(service: Served) -> Response:
    """A list of the one model that is served."""
    return json_response({"object": "list", "data": [_model(service)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    """The model, if that is its name."""
    require_served(service, name)
    return json_response(_model(service))


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: Served) -> Response:
    """`generate` from each prompt, with the checkpoint's value for any option that is left out."""
    require_served(service, body.model)
    runtime, prompts = service.runtime, _inputs(body.prompt)
    completion = await Completion.new(service, body.options_for(service), body.wanted())
    await completion.prepare(prompts, "prompt")
    texts = (x if isinstance(x, str) else runtime.tokenizer.decode(x) for x in prompts)
    echoes = [x for x in (texts if body.echo else [""] * len(prompts)) for _ in range(body.n)]
    head = answer_head(service, "cmpl", "text_completion")
    if body.stream:
        chunks = _chunks(body, completion, head, echoes)
        return event_stream("/v1/completions", chunks, last="[DONE]")
    choices = await completion.run()
    answers = (
        _choice(body, index, echo + x.text, x.finish_reason, x.prompt_tokens + x.tokens)
        for index, (echo, x) in enumerate(zip(echoes, choices, strict=True))
    )
    counts = usage(completion, sum(len(choice.tokens) for choice in choices))
    listed = await in_thread(lambda: list(answers))
    return json_response(head | {"choices": listed, "usage": counts})


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, service: Served) -> Response:
    """`embed` each text, or each list of token ids."""
    require_served(service, body.model)
    settings = body.settings(dimensions="dimensions", truncate="truncate")
    _require_own_ids(service, _inputs(body.input))
    vectors, tokens = await embed(service, _inputs(body.input), "input", **settings)
    data = []
    for index, vector in enumerate(vectors):
        packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        embedding = packed if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    counts = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": service.name, "data": data, "usage": counts})


async def _chunks(
    body: CompletionBody, completion: Completion, head: dict[str, Any], echoes: list[str]
) -> AsyncGenerator[dict[str, Any]]:
    """A chunk for each piece of text. If it is asked for, the last chunk has the usage."""
    generated, offsets = 0, dict[int, int]()
    async with aclosing(completion.stream()) as updates:
        async for index, choice, token in updates:
            generated, text, tokens = generated + 1, token.shown, [token]
            if index not in offsets:
                offsets[index], text, tokens = (
                    0,
                    echoes[index] + text,
                    choice.prompt_tokens + tokens,
                )
            if text or token.finish_reason or body.logprobs is not None:
                piece = _choice(body, index, text, token.finish_reason, tokens, offsets[index])
                yield head | {"choices": [piece]}
            offsets[index] += sum(len(x.text) for x in tokens)
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(completion, generated)}


def _choice(
    body: CompletionBody,
    index: int,
    text: str,
    reason: FinishReason | None,
    tokens: list[Token],
    offset: int = 0,
) -> dict[str, Any]:
    logprobs = None if body.logprobs is None else _logprobs(tokens, offset)
    return {
        "index": index,
        "text": text,
        "logprobs": logprobs,
        "finish_reason": finish_reason(reason),
    }


def _logprobs(tokens: list[Token], offset: int) -> dict[str, Any]:
    def top(token: Token) -> dict[str, float | None] | None:
        """The likeliest tokens, and always the one that was chosen."""
        others = {x.text: x.log_prob for x in reversed(token.top) if x.id != token.id}
        return None if token.log_prob is None else others | {token.text: token.log_prob}

    offsets = itertools.accumulate((len(token.text) for token in tokens), initial=offset)
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.log_prob for token in tokens],
        "top_logprobs": list(map(top, tokens)),
        "text_offset": list(offsets)[:-1],
    }


def answer_head(service: Service, prefix: str, kind: str) -> dict[str, Any]:
    """The fields that an answer has, and each chunk of a stream."""
    identity = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind}
    return identity | {"created": int(time.time()), "model": service.name}


def finish_reason(reason: FinishReason | None) -> str | None:
    return "stop" if reason == "eos" else reason


def usage(completion: Completion, generated: int) -> dict[str, int]:
    read = sum(map(len, completion.prompts))
    return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}


def _inputs(given: Any) -> Sequence[Source]:
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    return [given] if is_one else given


def _require_own_ids(service: Service, inputs: Sequence[Source]) -> None:
    """LangChain sends the ids of OpenAI's vocabulary unasked. They lack our special tokens."""
    template, _, start = service.runtime.tokenizer.wrap(())
    closing = template[start:]
    for index, ids in enumerate(inputs):
        if not isinstance(ids, str) and [*ids[:start], *ids[len(ids) - len(closing) :]] != template:
            raise JaxbartError(
                f"input[{index}] has token ids without this model's special tokens, so they are "
                "from another tokenizer; send text, as LangChain's OpenAIEmbeddings does with "
                "check_embedding_ctx_length=False."
            )


def _model(service: Service) -> dict[str, Any]:
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "jaxbart",
    }


def require_served(service: Service, model: str | None) -> None:
    if model not in (None, service.name):
        message = f"This server has only the model {service.name}; ask for that, not {model!r}."
        raise Refusal(HTTPStatus.NOT_FOUND, message)
