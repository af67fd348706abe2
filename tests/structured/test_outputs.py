"""Schemas, patterns and stop strings, through tiny random models."""

import json
import re
from functools import partial

import jax
import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbart
from jaxbart import JaxbartError
from jaxbart.engine.batch import SlotBatch
from jaxbart.tokenize.assembly import _CLEANS_BPE
from tests.structured.schemas import SCHEMAS
from tests.support import TINY, family

pytestmark = pytest.mark.filterwarnings("ignore:An output reached the maximum length")
SAMPLED = {"do_sample": True, "num_return_sequences": 8, "max_new_tokens": 120, "seed": 0}
BEAMS = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 120, "length_penalty": 0}
SCHEMA = {"properties": {"a": {"enum": [1, "é"]}, "b": {"type": "boolean"}}, "required": ["a"]}
PATTERN = r"[a-e]{2,3} \.[0-9]"  # Tokenizers that clean up spaces would remove this one.


def everything(results):
    return [each for result in results for each in (result, *result.alternatives)]


@pytest.mark.parametrize("search", [SAMPLED, BEAMS], ids=["samples", "beams"])
def test_an_output_that_ends_by_itself_is_valid(tiny, search):
    reasons = []

    @settings(max_examples=20)
    @given(SCHEMAS)
    def check(schema):
        for result in everything(tiny.generate("The mill.", json_schema=schema, **search)):
            reasons.append(result.finish_reason)
            if result.finish_reason == "eos":
                jsonschema.validate(json.loads(result.text), schema)

    check()
    assert reasons.count("eos") > len(reasons) / 10  # A random model's beams mostly go on.


def test_new_schemas_share_a_program_and_a_batch(tiny, compilations, monkeypatch):
    tiny.generate(["a", "b", "c"], json_schema=SCHEMA, num_beams=1)
    batches, add = set(), SlotBatch.add
    monkeypatch.setattr(SlotBatch, "add", lambda batch, x: (batches.add(batch), add(batch, x)))
    compilations.clear()
    own = [{"json_schema": {"const": [1]}}, {"json_schema": {"type": "null"}}, {"regex": "tide"}]
    results = tiny.generate(["a", "b", "c"], per_input=own, num_beams=1)
    assert ([x.text for x in results], compilations, len(batches)) == (
        ["[1]", "null", "tide"],
        [],
        1,
    )


def test_an_output_that_reaches_the_limit_says_so(tiny):
    with pytest.warns(UserWarning, match="may not fit its schema"):
        [result] = tiny.generate("a", regex="a{200}", num_beams=1, max_new_tokens=9)
    assert (result.finish_reason, set(result.text)) == ("length", {"a"})


def test_a_chat_and_its_stream_keep_to_a_pattern_with_drafts_or_without():
    model, messages = family("llama"), [{"role": "user", "content": "ab .1 ab .1"}]
    [reply] = model.chat(messages, regex=PATTERN, drafts=False)
    assert re.fullmatch(PATTERN, reply.text)
    assert (
        "".join(model.stream_chat(messages, regex=re.compile(PATTERN), drafts=True)) == reply.text
    )


@pytest.mark.parametrize("name", ["bart", "gpt2", "llama", "t5", "marian", "m2m100", "t5gemma"])
@given(st.text("abcde .,", max_size=12).map(lambda text: " ".join(text.split())))
def test_tokens_spell_the_text_that_they_decode_to(name, text):
    tokenizer = family(name).tokenizer
    for own in (tokenizer, tokenizer.continuing()):
        ids = [id for id in own.text_ids(text) if id != own.unknown_id]
        assert own.literal().decode(ids).replace(" .", ".").replace(" ,", ",").rstrip() == (
            own.decode(ids).replace(" .", ".").replace(" ,", ",").rstrip()
        )


def test_a_schema_holds_inside_a_callers_jit(tiny):
    options = tiny.options(
        json_schema=SCHEMA, do_sample=True, num_return_sequences=3, max_new_tokens=30
    )
    search = jax.jit(partial(jaxbart.generate_tokens, config=tiny.config, options=options))
    found = search(tiny.params, np.array([tiny.tokenize("The mill.")]), jax.random.key(0))
    assert found.ended.all()
    for tokens in found.tokens[0].tolist():
        jsonschema.validate(json.loads(tiny.tokenizer.decode(tokens)), SCHEMA)


def test_a_stop_string_ends_samples_and_streams_where_it_first_comes(tiny):
    free = tiny.generate("The mill.", **SAMPLED, min_new_tokens=120)
    stops = [re.findall("[a-z]{2}", x.text)[1] for x in everything(free)[:2]]
    stopped = everything(tiny.generate("The mill.", **SAMPLED, min_new_tokens=120, stop=stops))
    for result, whole in zip(stopped, everything(free), strict=True):
        assert result.text == re.split("|".join(stops), whole.text)[0]
        assert (result.finish_reason == "stop") == (result.text != whole.text)
        assert result.tokens == whole.tokens[: len(result.tokens)]
        assert not any(x in tiny.tokenizer.decode(result.tokens[:-1]) for x in stops)
    one = {
        "do_sample": True,
        "seed": 0,
        "min_new_tokens": 60,
        "max_new_tokens": 60,
        "stop": [*stops, "e"],
    }
    assert "".join(tiny.stream("The mill.", **one)) == tiny.generate("The mill.", **one)[0].text


def test_a_stop_string_is_looked_for_in_the_text_as_it_is_given_back(folder):
    settings = folder / "tokenizer_config.json"
    own = json.loads(settings.read_text()) if settings.exists() else {}
    settings.write_text(json.dumps(own | {"clean_up_tokenization_spaces": True, _CLEANS_BPE: True}))
    model = jaxbart.load(folder)
    assert model.tokenizer.before_cleaning("a.") == {"a.", "a ."}
    [result] = model.generate("The mill", regex=r"a \.b", stop="a.", num_beams=1)
    assert (result.text, result.finish_reason) == ("a .b", "eos")


def test_the_commands_take_a_schemas_file_a_pattern_and_stop_strings(invoke, tmp_path):
    (path := tmp_path / "schema.json").write_text(
        json.dumps(SCHEMA, indent=1), "utf-8-sig", newline="\r\n"
    )
    run = partial(invoke, "generate", "-", "--model", TINY, "--num-beams", 1, input="The mill")
    jsonschema.validate(json.loads(run("--json-schema", path)), SCHEMA)
    row = json.loads(run("--regex", "tide mill", "--stop", "x", "--stop", " m", "--format=jsonl"))
    assert (row["text"], row["finish_reason"]) == ("tide", "stop")
    for argument, message in (('{"type": "null"}', "name of a file"), (TINY / "x", "Cannot read")):
        with pytest.raises(JaxbartError, match=message):
            run("--json-schema", argument)
    path.write_text("{'type': 'null'}")
    with pytest.raises(JaxbartError, match=r"schema\.json is not JSON"):
        run("--json-schema", path)
    path.write_text("null")
    with pytest.raises(JaxbartError, match="holds no schema"):
        run("--json-schema", path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a", "json_schema": SCHEMA}, "give one"),
        ({"regex": "a", "choices": ["a"]}, "give one"),
        ({"regex": "a", "eos_token_id": None}, "set eos_token_id"),
        ({"regex": "a", "eos_token_id": 70}, "text of its own"),
        ({"regex": r"(a)\1"}, "a backreference"),
        ({"regex": 7}, "a regular expression"),
        ({"stop": "a", "required_phrases": ["tide"]}, "leave out.*stop"),
        ({"stop": [""]}, "1 to 100 characters"),
        ({"stop": ["a"] * 17}, "up to 16"),
    ],
)
def test_options_that_cannot_hold_are_refused(tiny, options, message):
    with pytest.raises(JaxbartError, match=message):
        tiny.generate("The mill.", **options)


def test_what_lacks_the_vocabulary_is_refused(tiny):
    with pytest.raises(
        JaxbartError, match=r"cannot spell any text that fits json_schema, such as '\{\}'"
    ):
        family("t5").generate("a", json_schema={"type": "object", "additionalProperties": False})
    with pytest.raises(JaxbartError, match=r"made by `Model\.options`"):
        jaxbart.decoding.Options(decoder_start_token_id=0, stop=["\n"])
    with pytest.raises(JaxbartError, match="another vocabulary"):
        tiny.options(stop="a").check_fits(tiny.config.vocab_size + 1, 1000)
    with pytest.raises(JaxbartError, match="for stop, use generate"):
        tiny.translate("a", stop="b")
