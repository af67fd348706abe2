import json
import shutil
import warnings

import pytest

import jaxbart
from jaxbart import JaxbartError
from jaxbart.cli import startup
from jaxbart.tasks.translate import Translator
from tests.support import FAMILIES, family

# Random models seldom end a sentence, and the tests of that warning ask for it.
pytestmark = pytest.mark.filterwarnings("ignore:.*sentences (reached|came out)")

SENTENCES = ["A wheel?", "The tide turns.", "Flour", "A wheel"]
DOCUMENT = "{} {}\n\n  - {}\n1790\n{}"
SHORT = {"max_new_tokens": 4}


def changed(name, folder, file, **entries):
    path = shutil.copytree(FAMILIES / name, folder / name) / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))
    return path.parent


def laid_out(results):
    first, second, item, last = (" ".join(result.text.split()) for result in results)
    return f"{first} {second}".strip() + f"\n\n  - {item}\n1790\n{last}"


@pytest.fixture(scope="module")
def t5_folder(tmp_path_factory):
    tasks = {f"translation_en_to_{code}": {"prefix": f"to {code}: "} for code in ("de", "fr")}
    return changed("t5", tmp_path_factory.mktemp("t5"), "config.json", task_specific_params=tasks)


@pytest.fixture(scope="module")
def t5(t5_folder):
    return jaxbart.load(t5_folder)


def test_each_sentence_is_translated_as_if_alone_and_put_in_its_place(t5):
    alone = t5.generate([f"to fr: {x}" for x in SENTENCES], **SHORT)
    text = DOCUMENT.format(*SENTENCES)
    number, result = t5.translate(["42", text], target_language="fr", **SHORT)
    assert [part.tokens for part in result.parts] == [x.tokens for x in alone]
    assert (number.text, result.text) == ("42", laid_out(alone))
    chunked = {"task": "translation_en_to_fr", "long": "chunk"} | SHORT
    assert t5.generate(text, **chunked)[0].text == result.text
    assert "".join(t5.stream(text, **chunked)) == result.text


def test_the_command_keeps_lines(t5, t5_folder, invoke, tmp_path):
    (path := tmp_path / "mill.txt").write_bytes(
        DOCUMENT.format(*SENTENCES).replace("\n", "\r\n").encode("utf-8-sig")
    )
    flags = ["--model", t5_folder, "--from", "en", "--to", "de", "--max-new-tokens", 4]
    expected = laid_out(t5.generate([f"to de: {x}" for x in SENTENCES], **SHORT))
    assert invoke("translate", path, *flags) == expected + "\n"


def test_the_default_model_is_the_pairs_opus_mt(invoke, tmp_path, monkeypatch):
    def refuse(flags):
        raise JaxbartError(flags["model"])

    monkeypatch.setattr(startup, "load_runtime", refuse)
    (path := tmp_path / "mill.txt").write_text("The mill.")
    with pytest.raises(JaxbartError, match=r"^Helsinki-NLP/opus-mt-en-de$"):
        invoke("translate", path, "--from", "en", "--to", "de")
    with pytest.raises(JaxbartError, match="both languages"):
        invoke("translate", path, "--to", "de")


def test_a_sentences_limit_follows_from_its_length_and_no_word_is_left_out():
    model, text = family("marian"), "The mill. A " + "tide and a wheel, " * 60
    task = Translator(model._runtime)
    requests = task.first_round(task.prepare(text, "text"), 0).requests
    read = " ".join(model._runtime.tokenizer.decode(request.ids) for request in requests)
    assert (
        read.split()
        == model._runtime.tokenizer.decode(model._runtime.tokenizer.encode(text)).split()
    )
    limits = [request.options.max_new_tokens for request in requests]
    assert limits[0] == 3 * len(model.tokenize("The mill.")) + 10
    assert (len(limits) > 3, max(limits)) == (True, 159)


def test_a_sentence_that_was_cut_is_reported(t5):
    with pytest.warns(UserWarning, match=r"texts\[0\]: 2 of 2 sentences reached.*'The mill.'"):
        t5.translate("The mill. The tide.", target_language="de", min_new_tokens=4, **SHORT)


@pytest.mark.parametrize(
    ("name", "source", "target"), [("m2m100", "de", "fr"), ("nllb", "deu_Latn", "eng_Latn")]
)
def test_language_tokens_are_those_of_transformers(name, source, target, tmp_path):
    from transformers import AutoTokenizer

    peer = AutoTokenizer.from_pretrained(FAMILIES / name, src_lang=source, tgt_lang=target)
    task = Translator(family(name)._runtime, source_language=source, target_language=target)
    [request] = task.first_round(task.prepare("The mill.", "text"), 0).requests
    assert list(request.ids) == peer("The mill.").input_ids
    assert request.options.forced_bos_token_id == peer(text_target="a").input_ids[0]
    with pytest.raises(JaxbartError, match=f"no language 'xx'.*{target}"):
        Translator(family(name)._runtime, source_language=source, target_language="xx")
    no_target = jaxbart.load(changed(name, tmp_path, "tokenizer_config.json", tgt_lang=None))
    with pytest.raises(JaxbartError, match=f"--to.*{target}"):
        no_target.translate("The mill.", source_language=source)


def test_marian_takes_only_its_own_pair(tmp_path):
    pair = {"source_lang": "en", "target_lang": "de"}
    runtime = jaxbart.load(changed("marian", tmp_path, "tokenizer_config.json", **pair))._runtime
    with warnings.catch_warnings(action="error"):
        Translator(runtime, source_language="en", target_language="de")
    with pytest.raises(JaxbartError, match="is for en to de"):
        Translator(runtime, source_language="en", target_language="fr")


def test_marians_target_token_begins_every_sentence(tmp_path):
    path = shutil.copytree(FAMILIES / "marian", tmp_path / "model") / "vocab.json"
    *kept, (_, french), (_, spanish) = json.loads(path.read_text()).items()
    path.write_text(json.dumps(dict(kept) | {">>fr<<": french, ">>es<<": spanish}))
    runtime = jaxbart.load(path.parent)._runtime
    by_setting = Translator(runtime, target_language="es").prepare("Mill. Tide.", "text")
    by_text = Translator(runtime).prepare(">>fr<< Mill. Tide.", "text")
    assert [ids[0] for ids in by_setting.sentences] == [spanish] * 2
    assert [ids[0] for ids in by_text.sentences] == [french] * 2
    with pytest.warns(UserWarning, match="one of es, fr"):
        Translator(runtime).prepare("Mill.", "text")


def test_what_a_model_cannot_translate_is_refused(t5, tiny):
    for languages in ({"target_language": "es"}, {"source_language": "de"}, {}):
        with pytest.raises(JaxbartError, match="translates en to de, en to fr"):
            t5.translate("The mill.", **languages)
    with pytest.raises(JaxbartError, match="names no languages"):
        tiny.translate("The mill.", target_language="de")
    with pytest.raises(JaxbartError, match="cannot translate"):
        family("gpt2").translate("The mill.")


@pytest.mark.checkpoint
def test_t5_small_translates_every_sentence_of_a_paragraph():
    text = "A dog runs. Two men sit in a boat. A woman reads.\n\nThe house is red. A child sleeps."
    [result] = jaxbart.load("google-t5/t5-small").translate(text, target_language="de", num_beams=1)
    first, second = result.text.split("\n\n")
    assert all(word in first for word in ("Hund", "Boot", "Frau"))
    assert all(word in second for word in ("Haus", "Kind"))
