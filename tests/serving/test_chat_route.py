"""Chat completions through OpenAI's client, and the limit on inputs."""

import json
import shutil
from unittest.mock import ANY

import openai
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart.engine.shapes import divide
from jaxbart.serving.choices import lone_tokens, tokens_of
from jaxbart.serving.limits import Limits
from jaxbart.serving.openai_chat import Message
from jaxbart.serving.programs import padded_lengths
from jaxbart.serving.service import Service
from jaxbart.tasks.generation import Generation
from tests.serving.servers import hub, openai_client, serve
from tests.support import FAMILIES, family

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The\nmill?"}]
LIMITS = Limits(input_tokens=64, new_tokens=10)


@pytest.fixture(scope="module")
def server():
    with serve(family("llama"), limits=LIMITS) as running:
        yield running


@pytest.fixture(scope="module")
def create(server):
    with openai_client(server) as client:
        yield lambda **fields: client.chat.completions.create(
            **{"model": "tiny", "messages": MESSAGES} | fields
        )


@pytest.fixture(scope="module")
def expected():
    return family("llama").chat(MESSAGES, max_new_tokens=10)[0]


def test_the_reply_is_that_of_the_model(create, expected):
    answer = create(logprobs=True, top_logprobs=2)
    [choice], prompt = answer.choices, family("llama").tokenizer.chat_ids(MESSAGES)
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (answer.object, choice.finish_reason) == ("chat.completion", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 10)
    scored = choice.logprobs.content
    assert_allclose([x.logprob for x in scored], expected.log_probs, atol=1e-4)
    assert_allclose([x.top_logprobs[0].logprob for x in scored], expected.log_probs, atol=1e-4)


def test_a_stream_gives_the_role_the_text_the_reason_and_the_usage(create, expected):
    first, *middle, last, usage = create(stream=True, stream_options={"include_usage": True})
    assert (first.object, first.choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    assert len(middle) > 1
    assert "".join(x.choices[0].delta.content for x in middle) == expected.text
    assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 10)


def test_other_spellings_stops_and_the_hubs_client(server, create, expected):
    parts = [{"type": "text", "text": text} for text in ("The", "mill?")]
    messages = [MESSAGES[0] | {"role": "developer"}, {"role": "user", "content": parts}]
    stop = expected.text[-3:]
    [choice] = create(messages=messages, max_completion_tokens=10, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text.split(stop)[0], "stop")
    assert hub(server).chat_completion(MESSAGES).choices[0].message.content == expected.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "function"}]}, "does not support tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format needs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"messages": []}, "messages is empty"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "one limit"),
        ({"max_tokens": 30}, "at most 20 new tokens"),
        ({"extra_body": {"chat_template_kwargs": {"messages": "x"}}}, "no variable messages"),
        ({"messages": [{"role": "user", "content": "mill " * 60}]}, "conversation has.*most 64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(create, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        create(**fields)


def test_what_clients_send_unasked_is_accepted(create, expected):
    unasked = {"tools": [], "tool_choice": "none", "store": False, "parallel_tool_calls": False}
    [choice] = create(**unasked, metadata={"a": "b"}, logprobs=True, top_logprobs=20).choices
    assert (choice.message.content, len(choice.logprobs.content[0].top_logprobs)) == (
        expected.text,
        20,
    )
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    sent = choice.message.model_dump() | {"content": None, "tool_calls": [call], "reasoning": "b"}
    message = Message.model_validate(sent).for_template()
    assert message == {"role": "assistant", "reasoning": "b", "tool_calls": [ANY]}
    assert message["tool_calls"][0]["function"]["arguments"] == {"a": 1}


def test_the_bytes_of_tokens_join_to_give_an_emoji():
    tokenizer = family("gpt2").tokenizer
    ids = tokenizer.text_ids("a 😀é.")
    for tokens in (tokens_of(tokenizer, ids, ids), lone_tokens(tokenizer, [(x, 0) for x in ids])):
        assert b"".join(x.spelling for x in tokens) == "a 😀é.".encode()


def test_text_generation_has_the_default_length_of_its_pipeline():
    body = {"inputs": ["The", "mill " * 40], "parameters": {"min_new_tokens": 20, "details": True}}
    body["parameters"]["sequence_bias"] = [[[0], -1e9]]  # EOS.
    model = family("gpt2")
    with serve(model) as server:
        found = json.loads(server.ask("/pipeline/text-generation", body)[1])
    lengths = [161 - len(model.tokenize(text)) for text in body["inputs"]]
    assert [x["details"]["generated_tokens"] for x in found] == lengths


def test_an_input_may_fill_the_limit_and_still_have_its_output(server):
    assert json.loads(server.ask("/info")[1])["max_input_tokens"] == 64
    body = {"prompt": [5] * 64, "max_tokens": 10, "min_new_tokens": 10}
    assert json.loads(server.ask("/v1/completions", body)[1])["usage"]["total_tokens"] == 74
    assert server.ask("/v1/completions", body | {"prompt": [5] * 65})[0] == 400
    assert "at most 64" in server.ask("/v1/embeddings", {"input": [1] + [5] * 64})[1]


@pytest.mark.parametrize("name", ["llama", "t5gemma"])
def test_a_window_of_131072_costs_the_server_what_one_of_2048_does(tmp_path, name):
    def reserved(positions):
        folder = shutil.copytree(FAMILIES / name, tmp_path / str(positions))
        config = (folder / "config.json").read_text().replace(": 160", f": {positions}")
        (folder / "config.json").write_text(config)
        service = Service(jaxbart.load(folder)._runtime, name)
        assert service.runtime.config.max_position_embeddings == positions
        request = service.programs.shaped(Generation(service.runtime).request([5], 0))
        shape = divide(service.runtime.replicas()[0], [request], 1, [])
        return shape, padded_lengths(service.runtime)

    assert reserved(131_072) == reserved(2048)
