"""Schemas and patterns, through the clients that ask for them."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from jaxbart.serving.limits import Limits
from jaxbart.structured import byte_automata
from tests.serving.servers import answer_on, held, hub, openai_client, serve, wait_until
from tests.support import family

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "The mill?"}]}


class Mill(pydantic.BaseModel):
    kind: Literal["tide", "wind"]
    wheels: int = pydantic.Field(ge=1, le=12)


@pytest.fixture(scope="module")
def server():
    with serve(family("llama"), limits=Limits(input_tokens=64, new_tokens=60)) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    with openai_client(server) as client:
        yield client.chat.completions


def test_openais_client_parses_a_reply_and_a_stream(chat):
    [expected] = family("llama").chat(CHAT["messages"], json_schema=Mill, max_new_tokens=60)
    mill = Mill.model_validate_json(expected.text)
    assert chat.parse(**CHAT, response_format=Mill).choices[0].message.parsed == mill
    with chat.stream(**CHAT, response_format=Mill) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == mill
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**CHAT, response_format=Mill, max_tokens=3)


def test_the_other_ways_to_ask_for_a_form(server, chat):
    closing_soon = {str(family("llama").tokenizer.token_id("<0x7D>")): 100}
    answer = chat.create(**CHAT, response_format={"type": "json_object"}, logit_bias=closing_soon)
    assert json.loads(answer.choices[0].message.content) == {}
    body = {"prompt": "a", "regex": "[0-9]{3}"}
    assert re.fullmatch(
        "[0-9]{3}", json.loads(server.ask("/v1/completions", body)[1])["choices"][0]["text"]
    )
    grammar = {"type": "json", "value": Mill.model_json_schema()}
    text = hub(server, "text-generation").text_generation("a", grammar=grammar)
    assert Mill.model_validate_json(text)


def test_slow_schemas_hold_up_no_other_request(server):
    plain = {"prompt": "a", "max_tokens": 2}
    with held(byte_automata, "matching") as (released, calls):
        slow = [server.send("/v1/completions", plain | {"regex": f"a{x}"}) for x in range(20)]
        wait_until(lambda: calls and server.metric("open_requests") == 20)
        assert (server.ask("/v1/completions", plain)[0], len(calls)) == (200, 1)
        for connection in slow[1:]:
            connection.close()
        wait_until(lambda: server.metric("open_requests") == 1)
        released.set()
        assert answer_on(slow[0])[0] == 200
    assert len(calls) <= 2  # Those whose clients had left were dropped.
    status, text = server.ask("/v1/completions", plain | {"json_schema": {"not": {}}})
    assert (status, "does not enforce" in text) == (400, True)
