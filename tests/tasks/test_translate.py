import json
import shutil
import warnings
from types import SimpleNamespace

import huggingface_hub
import pytest

import jaxbart
from jaxbart import JaxbartError
from jaxbart.cli import startup
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.translate import Translator
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from tests.support import FAMILIES, family
from tests.tasks.test_sources import mbart

# Random models seldom end a sentence, and the tests of that warning ask for it.
pytestmark = pytest.mark.filterwarnings("ignore:.*sentences (reached|were left)")

SENTENCES = ["A wheel.", "The tide turns.", "Rye", "A wheel"]
DOCUMENT = "{} {}\n\n  - {}\n1790\n{}"
SHORT = {"max_new_tokens": 4}


def changed(name, folder, file, **entries):
    path = shutil.copytree(FAMILIES / name, folder / name) / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))
    return path.parent


def laid_out(results):
    """A sentence for which the model wrote nothing stays as it was."""
    texts = (" ".join(x.text.split()) or y for x, y in zip(results, SENTENCES, strict=True))
    return DOCUMENT.format(*texts)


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


def test_the_command_keeps_the_files_own_layout(t5, t5_folder, invoke, tmp_path):
    opening, (path, out) = "\n\n    run(it)\n\n", (tmp_path / x for x in ("mill.md", "out.md"))
    path.write_text(opening + DOCUMENT.format(*SENTENCES) + "\n\n", "utf-8-sig", newline="\r\n")
    flags = ["--model", t5_folder, "--from", "en", "--to", "de", "--max-new-tokens", 4]
    expected = laid_out(t5.generate([f"to de: {x}" for x in SENTENCES], **SHORT))
    invoke("translate", path, *flags, "--output", out)
    assert out.read_bytes() == f"{opening}{expected}\n\n".replace("\n", "\r\n").encode()


def test_an_untranslated_sentence_makes_a_bad_row(t5_folder, invoke, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Translator, "_written", lambda _, x, __: "Tee" if x.plain == "Tea" else None
    )
    flags = ["--model", t5_folder, "--to", "de", "--lines", "--max-new-tokens", 4]
    with pytest.raises(JaxbartError, match="1 of 2 rows failed"):
        invoke(
            "translate", "-", *flags, "--output", out := tmp_path / "out.jsonl", input="Rye\nTea"
        )
    rows = map(json.loads, out.read_text().splitlines())
    assert [(x["text"], x.get("untranslated")) for x in rows] == [("Rye", ["Rye"]), ("Tee", None)]


def test_the_default_model_is_the_pairs_opus_mt(invoke, tmp_path, monkeypatch):
    def refuse(flags):
        raise JaxbartError(flags["model"])

    monkeypatch.setattr(startup, "load_runtime", refuse)
    (path := tmp_path / "mill.txt").write_text("The mill.")
    with pytest.raises(JaxbartError, match=r"^Helsinki-NLP/opus-mt-en-de$"):
        invoke("translate", path, "--from", "en", "--to", "de")
    with pytest.raises(JaxbartError, match="both languages"):
        invoke("translate", path, "--to", "de")


@pytest.mark.parametrize(
    ("status", "target", "message"),
    [
        (401, "pt", "no Helsinki-NLP/opus-mt-en-pt.*--model facebook/m2m100_418M"),
        (404, "xx", "check both codes.*facebook/nllb-200"),
        (503, "pt", "Could not download"),
    ],
)
def test_a_pair_that_opus_mt_lacks_names_another_model(
    invoke, tmp_path, monkeypatch, status, target, message
):
    def refuse(url):
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        raise huggingface_hub.errors.HfHubHTTPError("Refused", response=response)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    (path := tmp_path / "mill.txt").write_text("The mill.")
    with pytest.raises(JaxbartError, match=message):
        invoke("translate", path, "--from", "en", "--to", target)


def test_blank_texts_come_back_as_they_were(t5):
    blanks = [" ", "", "\n\t\r\n"]
    first, *others = t5.translate(["Rye", *blanks], target_language="fr", **SHORT)
    assert (bool(first.tokens), [x.text for x in others]) == (True, blanks)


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


def written(text, finish_reason="eos"):
    return Result(text=text, tokens=[5], log_probs=[0.0], finish_reason=finish_reason)


def test_a_cut_sentence_runs_again_and_one_with_no_translation_stays(t5):
    task = Translator(t5._runtime, target_language="de", protect=False)
    first = task.first_round(task.prepare("Mill. Tide. Wheel. Flour.", "It"), 0)
    cut = written("la la", "length")
    second = first.then([written("Mühle."), cut, cut, written(" ")])
    assert [x.ids for x in second.requests] == [x.ids for x in first.requests[1:3]]
    assert {x.options.longest for x in second.requests} == {t5._runtime.window}
    with pytest.warns(UserWarning, match=r"It: 2 of 4 sentences were left untranslated.*'Wheel.'"):
        assert second.then([written("Flut."), cut]).text == "Mühle. Flut. Wheel. Flour."


def test_a_sentence_that_the_users_limit_cut_is_reported(t5):
    task = Translator(t5._runtime, target_language="de", protect=False, **SHORT)
    first = task.first_round(task.prepare("Mill. Tide.", "It"), 0)
    with pytest.warns(UserWarning, match=r"It: 1 of 2 sentences reached.*'Tide.'"):
        assert first.then([written("Mühle."), written("Fl", "length")]).text == "Mühle. Fl"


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


def test_language_tokens_decide_over_a_task_in_the_config(tmp_path):
    """As mbart-large-cc25 has."""
    folder = mbart(tmp_path, "MBartTokenizer")
    ids = {x: read_tokenizer(folder).token_id(x) for x in ("ro_RO", "de_DE", "fr_XX")}
    tasks = {"translation_en_to_ro": {"decoder_start_token_id": ids["ro_RO"]}}
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_specific_params": tasks}))
    runtime = jaxbart.load(folder)._runtime

    def ends(**settings):
        task = Translator(runtime, **settings)
        [request] = task.first_round(task.prepare("The mill.", "text"), 0).requests
        return request.ids[-1], request.options.decoder_start_token_id

    assert ends(source_language="fr", target_language="de") == (ids["fr_XX"], ids["de_DE"])
    assert ends(task="translation_en_to_ro")[1] == ids["ro_RO"]
    with pytest.raises(JaxbartError, match="Choose the languages"):
        ends(source_language="fr")


def test_marian_takes_only_its_own_pair(tmp_path):
    pair = {"source_lang": "en", "target_lang": "de"}
    runtime = jaxbart.load(changed("marian", tmp_path, "tokenizer_config.json", **pair))._runtime
    with warnings.catch_warnings(action="error"):
        Translator(runtime, source_language="en-GB", target_language="de")
    for target in ("fr", "fra", "French"):
        with pytest.raises(JaxbartError, match="is for en to de"):
            Translator(runtime, source_language="en", target_language=target)


def test_marians_target_token_begins_every_sentence(tmp_path):
    path = shutil.copytree(FAMILIES / "marian", tmp_path / "model") / "vocab.json"
    *kept, (_, french), (_, spanish) = json.loads(path.read_text()).items()
    path.write_text(json.dumps(dict(kept) | {">>fr<<": french, ">>es<<": spanish}))
    runtime = jaxbart.load(path.parent)._runtime
    by_setting = Translator(runtime, target_language="es").prepare("Rye. Tide.", "text")
    by_text = Translator(runtime).prepare(">>fr<< Rye. Tide.", "text")
    assert [ids[0] for ids in by_setting.ids] == [spanish] * 2
    assert [ids[0] for ids in by_text.ids] == [french] * 2
    with pytest.raises(JaxbartError, match=r"target_language\) as one of es, fr"):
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
def test_t5_small_translates_every_sentence_and_marks_what_it_cannot_spell():
    text = "A dog runs. Two men sit in a boat. A woman reads.\n\nThe house is red. A child sleeps."
    model, texts = jaxbart.load("google-t5/t5-small"), [text, "Austria is a small country."]
    result, austria = model.translate(texts, target_language="de", num_beams=1)
    assert austria.text == "<unk>sterreich ist ein kleines Land."  # It has no Ö.
    first, second = result.text.split("\n\n")
    assert all(word in first for word in ("Hund", "Boot", "Frau"))
    assert all(word in second for word in ("Haus", "Kind"))
