"""OpenAI's chat completions, for a checkpoint with a chat template."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field, Json
from starlette.responses import Response

from jaxbart.errors import JaxbartError
from jaxbart.serving.bodies import Body, ListOf
from jaxbart.serving.choices import Token
from jaxbart.serving.completion import Completion, Wanted
from jaxbart.serving.openai import Generating, answer_head, finish_reason, require_served, usage
from jaxbart.serving.responses import event_stream, json_response
from jaxbart.serving.service import Served, Service
from jaxbart.serving.threads import in_thread
from jaxbart.serving.top_tokens import MOST_TOP_TOKENS
from jaxbart.tasks.chat import chat_prompt, reply_limit
from jaxbart.tasks.generating.results import FinishReason

router = APIRouter(tags=["OpenAI"])
_ROUTE = "/v1/chat/completions"
_UNNAMED = "dummy"  # What Hugging Face's client sends if it was given only an address.


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: str
    arguments: Json[Any]  # OpenAI sends them as text, and templates expect an object.


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


type Nothing = Annotated[list[Any], Field(max_length=0)]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | ListOf[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: ListOf[ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: Nothing | None = None  # A client sends back a message as it got it.

    def for_template(self) -> dict[str, Any]:
        """Templates know the developer as the system, and a message as one text."""
        message = self.model_dump(exclude={"annotations"}, exclude_none=True)
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        return message | {"role": "system" if self.role == "developer" else self.role}


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    rules: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # A schema is enforced either way.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | None = None  # Hugging Face's client sends a `json_schema` so.

    def rules(self) -> dict[str, Any] | None:
        match self.type, self.json_schema, self.value:
            case "text", None, None:
                return None
            case "json_object", None, value:
                return {"type": "object"} if value is None else value
            case "json_schema", NamedSchema(rules=rules), None:
                return rules
        raise JaxbartError(
            "response_format needs both the type json_schema and that field, or neither."
        )


class ChatBody(Generating):
    messages: ListOf[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_TOP_TOKENS)
    response_format: ResponseFormat = ResponseFormat()
    chat_template_kwargs: dict[str, bool | int | str] = Field(default={}, max_length=16)
    # Clients send these unasked. Only the values that change nothing are accepted.
    tools: Nothing | None = None
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    store: Literal[False] = False
    metadata: dict[str, str] = Field(default={}, max_length=16)

    def options_for(self, service: Service) -> dict[str, Any]:
        if (rules := self.response_format.rules()) is None:
            return super().options_for(service)
        if self.json_schema is not None:
            raise JaxbartError("response_format and json_schema are one setting; give only one.")
        return super().options_for(service) | {"json_schema": rules}

    def wanted(self) -> Wanted:
        if self.top_logprobs and not self.logprobs:
            raise JaxbartError("top_logprobs needs logprobs; set that to true.")
        return replace(super().wanted(), top_tokens=self.top_logprobs)


@router.post(_ROUTE)
async def chat_completions(body: ChatBody, service: Served) -> Response:
    """The assistant's reply to the messages, which fill the checkpoint's chat template."""
    require_served(service, None if body.model == _UNNAMED else body.model)
    service.check_count(body.messages, "messages")
    runtime, messages = service.runtime, [message.for_template() for message in body.messages]
    prompt = await in_thread(chat_prompt, runtime, messages, "messages", body.chat_template_kwargs)
    options = body.options_for(service)
    options |= reply_limit(runtime, prompt, options, service.limits.new_tokens)
    completion = await Completion.new(service, options, body.wanted())
    await completion.prepare([prompt], "The conversation", numbered=False)
    if body.stream:
        head = answer_head(service, "chatcmpl", "chat.completion.chunk")
        return event_stream(_ROUTE, _chunks(body, completion, head), last="[DONE]")
    choices = await completion.run()
    listed = [
        _choice(body, index, x.tokens, x.finish_reason)
        | {"message": {"role": "assistant", "content": x.text}}
        for index, x in enumerate(choices)
    ]
    counts = usage(completion, sum(len(choice.tokens) for choice in choices))
    head = answer_head(service, "chatcmpl", "chat.completion")
    return json_response(head | {"choices": listed, "usage": counts})


async def _chunks(
    body: ChatBody, completion: Completion, head: dict[str, Any]
) -> AsyncGenerator[dict[str, Any]]:
    """For each choice: its role, then each piece of its text, and last the reason that it ended."""

    def chunk(choice: dict[str, Any], **delta: str) -> dict[str, Any]:
        return head | {"choices": [choice | {"delta": delta}]}

    for index in range(body.n):
        yield chunk(_choice(body, index, []), role="assistant", content="")
    generated = 0
    async with aclosing(completion.stream()) as updates:
        async for index, _, token in updates:
            generated += 1
            if token.shown or body.logprobs:
                yield chunk(_choice(body, index, [token]), content=token.shown)
            if token.finish_reason:
                yield chunk(_choice(body, index, [], token.finish_reason))
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(completion, generated)}


def _choice(
    body: ChatBody, index: int, tokens: list[Token], reason: FinishReason | None = None
) -> dict[str, Any]:
    logprobs = None
    if body.logprobs and tokens:
        scored = [_scored(x) | {"top_logprobs": list(map(_scored, x.top))} for x in tokens]
        logprobs = {"content": scored}
    return {"index": index, "logprobs": logprobs, "finish_reason": finish_reason(reason)}


def _scored(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.log_prob, "bytes": list(token.spelling)}
