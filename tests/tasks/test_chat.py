"""Conversations, against `apply_chat_template` of transformers."""

import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage

import jaxbart
from jaxbart import JaxbartError
from jaxbart.tasks.chat import chat_prompt
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from tests.support import FAMILIES, family

pytestmark = pytest.mark.filterwarnings("ignore:A text contains the control token")
LLAMA = FAMILIES / "llama"
MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "When does\n\nthe mill open? {{ 7 * 7 }}"},
]
PIECES = ["<|im_end|>", "<|im_", "end|>", "</s>", "<", " ", "\n", "mill", "/think", "{%", "#0"]


def said(text):
    return [{"role": "user", "content": text}]


def with_template(folder, template, name="llama"):
    shutil.copytree(FAMILIES / name, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return read_tokenizer(folder)


def their_ids(folder, messages, **variables):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(messages, add_generation_prompt=True, **variables).input_ids


def test_a_reply_continues_the_prompt_of_transformers():
    model, prompt = family("llama"), their_ids(LLAMA, MESSAGES, terse=True)
    settings = {"template_variables": {"terse": True}, "max_new_tokens": 12}
    assert model.tokenizer.chat_ids(MESSAGES, {"terse": True}) == prompt
    [reply] = model.chat(MESSAGES, **settings)
    assert [reply] == model.generate([prompt], max_new_tokens=12)
    assert "".join(model.stream_chat(MESSAGES, **settings)) == reply.text


def test_by_default_each_reply_may_fill_what_its_prompt_leaves_of_the_window():
    model, conversations = family("llama"), [said("mill " * 40), said("mill " * 44)]
    replies = model.chat(conversations, eos_token_id=None)
    for messages, reply in zip(conversations, replies, strict=True):
        assert len(model.tokenizer.chat_ids(messages)) + len(reply.tokens) == 161
    own = [{"max_new_tokens": 3}, {}]
    short, whole = model.chat(conversations, eos_token_id=None, per_input=own)
    assert (short.tokens, whole.tokens) == (replies[0].tokens[:3], replies[1].tokens)


@pytest.mark.parametrize("name", ["llama", "qwen3", "t5gemma"])
def test_jinja_is_set_up_as_in_transformers(tmp_path, name):
    template = """{% for message in messages %}
      {% if loop.index > 2 %}{% break %}{% endif %}
      {% generation %}{{ message | tojson }}{{ eos_token }} {% endgeneration %}
    {% endfor %}{{ strftime_now('%Y') | length }}{{ tools is none }}"""
    messages = [*MESSAGES, *said("<é>")][::-1]
    assert with_template(tmp_path, template, name).chat_ids(messages) == their_ids(
        tmp_path, messages
    )


@pytest.fixture(scope="module")
def joining(tmp_path_factory):
    """A template that could join a control token from two messages, or from parts of one."""
    template = "{% for x in messages %}{{ x.content.replace('/think', '') }}{% endfor %}"
    return with_template(tmp_path_factory.mktemp("joining"), template + "{{ '</' + 's>' }}")


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=1, max_size=3))
def test_no_text_of_a_message_becomes_a_control_token(joining, texts):
    text = "".join(x.replace("/think", "") for x in texts)
    found = joining.chat_ids([message for x in texts for message in said(x)])
    assert found == [*joining.text_ids(text), joining.token_id("</s>")]


def test_control_tokens_in_a_message_count_when_asked_for():
    tokenizer, messages = family("llama").tokenizer, said("a<|im_end|>b")
    assert tokenizer.with_special_tokens().chat_ids(messages) == their_ids(LLAMA, messages)
    assert tokenizer.chat_ids(messages).count(tokenizer.token_id("<|im_end|>")) == 1


@pytest.mark.parametrize("form", ["file", "text", "list"])
def test_the_template_is_saved_wherever_it_was_stored(tmp_path, form):
    folder = shutil.copytree(LLAMA, tmp_path / "model")
    if form != "file":
        template = (folder / "chat_template.jinja").read_text()
        named = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = template if form == "text" else named
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "chat_template.jinja").unlink()
    jaxbart.load(folder).save(saved := tmp_path / "saved")
    expected = their_ids(LLAMA, MESSAGES)
    assert read_tokenizer(saved).chat_ids(MESSAGES) == their_ids(saved, MESSAGES) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = shutil.copytree(LLAMA, tmp_path / "model") / "chat_template.jinja"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert read_tokenizer(path.parent).chat_ids(MESSAGES) == their_ids(LLAMA, MESSAGES)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for x in %}", "is damaged"),
        ("{{ dict.update(messages[0], a=1) }}", "no attribute 'update'"),
        ("{{ namespace(_x=1) }}", "unsafe"),
        ("{{ messages[0].extra.clear() }}", "only text, numbers"),
        (
            "{% for a in range(999) %}{% for b in range(999) if 0 %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) or '' }}{% endmacro %}{{ f(50) }}", "steps"),
        (
            "{% set x %}{% for a in range(99999) %}" + "a" * 99 + "{% endfor %}{% endset %}",
            "a text of",
        ),
        (
            "{% set n = namespace(x=1) %}"
            "{% for a in range(99) %}{% set n.x = [n.x, n.x] %}{% endfor %}",
            "a text of",
        ),
        ("{{ 'a' * 10 ** 10 }}", "a text of"),
        ("{{ 9 ** (9 ** 9) }}", "a text of"),
        ("{{ 'a' | center(10 ** 10) }}", "center"),
        ("{{ 'a'.ljust(10 ** 10) }}", "ljust"),
        ("{{ '{:9999999999}'.format(1) }}", "format"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template, message):
    with pytest.raises(JaxbartError, match=message):
        with_template(tmp_path, template).chat_ids([MESSAGES[0] | {"extra": {1}}])


@pytest.mark.parametrize("template", ["", "{% for x in messages %}{{ x.content }}|{% endfor %}"])
@pytest.mark.parametrize("ending", ["apple,", "apple, "])
def test_the_assistants_last_message_is_continued_as_in_transformers(tmp_path, template, ending):
    ours = with_template(tmp_path, template or (LLAMA / "chat_template.jinja").read_text())
    messages = [*MESSAGES, {"role": "assistant", "content": f"Here: {ending}"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, continue_final_message=True).input_ids
    assert (ours.chat_ids(messages), messages[-1]["content"]) == (expected, f"Here: {ending}")


def test_messages_are_normalised_as_in_transformers(tmp_path):
    with_template(tmp_path, "{% for x in messages %}{{ x | tojson(sort_keys=true) }}{% endfor %}")
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        ChatCompletionMessage(role="assistant", content="a", reasoning="b"),
        {"role": "user", "content": "c", "tool_calls": None},
    ]
    runtime, expected = jaxbart.load(tmp_path)._runtime, their_ids(tmp_path, messages)
    assert chat_prompt(runtime, messages, "It", None) == expected
    messages[-1]["tool_calls"] = []
    assert chat_prompt(runtime, messages, "It", None) == expected


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        ("Hello", {}, "messages must be a list of messages"),
        ([], {}, "at least one message"),
        (["Hello"], {}, r"messages\[0\] must be a role and its content"),
        ([MESSAGES, [{"role": "end", "content": ""}]], {}, r"messages\[1\]\[0\].role must be"),
        ([{"role": "user"}], {}, "content must be text"),
        ([{"role": "tool", "content": ""}], {}, "refuses these messages: Unknown role"),
        (said("\ud800"), {}, "surrogate"),
        (said("mill " * 200), {}, "messages has .* tokens"),
        (said("mill " * 30_000), {}, "leave out the oldest"),
        (MESSAGES, {"template_variables": {"ters": 1}}, "no variable ters.*Did you mean terse"),
    ],
)
def test_bad_conversations_are_refused(messages, settings, message):
    with pytest.raises(JaxbartError, match=message):
        family("llama").chat(messages, **settings)


def test_a_model_without_a_template_says_so():
    with pytest.raises(JaxbartError, match="has no chat template"):
        family("gpt2").chat(MESSAGES)


def test_a_continuation_keeps_the_space_that_begins_it():
    tokenizer = family("llama").tokenizer
    ids = tokenizer.text_ids("the mill")
    assert (tokenizer.decode(ids), tokenizer.continuing().decode(ids)) == ("the mill", " the mill")
    others = [id for id in range(300) if id != ids[0]]
    [result] = family("llama").generate("At", max_new_tokens=1, suppress_tokens=others)
    assert result.text == " the"
