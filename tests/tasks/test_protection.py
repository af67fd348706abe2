"""Spans in a translation. Most tests play the model, by answering the rounds of a translator."""

import re
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbart
from jaxbart import JaxbartError
from jaxbart.tasks import translate
from jaxbart.tasks.generating.alignment import WordWeights
from jaxbart.tasks.generating.rounds import Round
from jaxbart.tasks.translating.protection import Protector
from tests.support import TINY, family
from tests.tasks.test_translate import written
from tests.tokenize.test_markup import DOCUMENTS, VERBATIM


def equal_words(runtime, generation, source, output):
    """Links each word to those that are the same but for case."""
    ours, theirs = (list(re.finditer(r"\w+|\S", text)) for text in (source, output))
    weights = [[x[0].lower() == y[0].lower() for x in ours] for y in theirs]
    return WordWeights([x.span() for x in ours], [x.span() for x in theirs], np.float32(weights))


def translated(model, text, rewrite, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(translate, "word_weights", equal_words)
        task = translate.Translator(model._runtime, **settings)
    document = task.prepare(text, "It")
    outcome = task.first_round(document, 0)
    plain = {tuple(x): y.plain for x, y in zip(document.ids, document.sentences, strict=True)}
    while isinstance(outcome, Round):
        outcome = outcome.then([written(rewrite(plain[tuple(x.ids)])) for x in outcome.requests])
    return outcome


def backwards(sentence):
    return " ".join(reversed(sentence.split()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a {x} b `c d` {w}px", "{w}px `c d` B {x} A"),
        ("a <b>b <i>c</i></b> [d e](f) g", "G [E D](f) <b><i>C</i> B</b> A"),
        ("<b>A bb. C d</b> e", "<b>BB. A E D C</b>"),
        ("a b[^1] c&nbsp;d <a id=x></a>e", "<a id=x></a>E&nbsp;D C B[^1] A"),
        ("<td>a b</td><td>c &amp; d&#39;s</td>", "<td>B A</td><td>D&#39;S &amp; C</td>"),
        ("# a b\n\n```\nc d\n```\n> - *e* f", "# B A\n\n```\nc d\n```\n> - F *E*"),
    ],
)
def test_spans_follow_their_words(tiny, text, expected):
    assert translated(tiny, text, lambda x: backwards(x).upper()).text == expected


@settings(max_examples=150)
@given(DOCUMENTS.map("".join), st.sampled_from([str, backwards]))
def test_no_character_of_any_document_is_lost(tiny, text, rewrite):
    with warnings.catch_warnings(action="ignore"):
        result = translated(tiny, text, rewrite)
    assert sorted("".join(result.text.split())) == sorted("".join(text.split()))


def test_names_and_symbols_that_the_vocabulary_lacks_are_kept():
    read = []
    text = "🎉 Mr Núñez and 東京 like 🍕🍕 and Acme™ mills. 👍"
    result = translated(family("marian"), text, lambda x: read.append(x) or x.replace("and", "und"))
    assert result.text == text.replace("and", "und")
    assert read[0].isascii()
    with pytest.warns(UserWarning, match="mostly in a script"):
        result = translated(family("marian"), "東京" * 9, str)
    assert (result.text,) == result.untranslated == ("東京" * 9,)


def test_a_lost_placeholder_is_required_in_a_second_attempt_and_then_reported(tiny):
    task = translate.Translator(tiny._runtime, do_sample=True)
    first = task.first_round(task.prepare("Mill {x}. Tide %s and %d.", "It"), 0)
    second = first.then([written("Mühle [1] [1]."), written("[2] und [1] Flut.")])
    [options] = [request.options for request in second.requests]
    assert [tiny.tokenizer.decode(ids).strip() for ids in options.required_phrases] == [
        "[1]",
        "[2]",
    ]
    assert (options.phrases_in_order, options.num_beams, options.do_sample) == (True, 4, False)
    assert second.then([written("Flut [1] und [2].")]).text == "Mühle {x} . Flut %s und %d."
    with pytest.warns(UserWarning, match="1 of 2 sentences were left.*'Tide %s and %d.'"):
        assert second.then([written("Flut.")]).text.endswith("Tide %s and %d.")


@pytest.mark.filterwarnings("ignore:.*sentences reached")
def test_even_a_random_model_writes_every_span_and_term(invoke, tmp_path):
    (path := tmp_path / "terms.csv").write_text("term;translation\nmill;tide wheel\n")
    flags = ["--model", TINY, "--glossary", path, "--max-new-tokens", 24]
    text = invoke("translate", "-", *flags, input="The Mill has {count} <b>wheels</b>.")
    assert re.search("<b>.+</b>", text)
    assert ("tide wheel" in text, text.count("{count}"), "The Mill" in text) == (True, 1, False)


def test_a_glossary_matches_whole_words_and_the_longest_term(tiny):
    glossary = {"car": "Wagen", "car park": "Parkplatz", "US": "USA"}
    text = "A Car, a car park, `car`, a carpet, us and the US."
    expected = "A Wagen, a Parkplatz, `car`, a carpet, us and the USA."
    assert translated(tiny, text, str, glossary=glossary).text == expected
    for wrong in ({"car": ""}, ["car"], {"a b": "x", "a  b": "y"}):
        with pytest.raises(JaxbartError, match="glossary"):
            tiny.translate("A car.", glossary=wrong)


def test_protection_can_be_turned_off(tiny):
    assert translated(tiny, "a {x} <b>c</b>", str.upper, protect=False).text == "A {X} <B>C</B>"


def test_links_have_offsets_into_the_whole_document(tiny):
    text = "1. a  bb. C {d}\n\n```\na\n```\n<p>e 1</p>"
    result = translated(tiny, text, backwards, align=True)
    pairs = [(text[slice(*x.source)], result.text[slice(*x.output)]) for x in result.alignment]
    assert pairs == [(x, x) for x in ["bb", *".a{d}C1e"]]
    assert result.alignment[-2].source == (text.rindex("1"), text.rindex("1") + 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<li><img src="a.png">Settings</li>', '<li><img src="a.png">SETTINGS</li>'),
        ("{\\an8}The train is late.", "{\\an8}THE TRAIN IS LATE."),
        ("<v Bob>so {icon}Home a<br>go<img>on", "<v Bob>SO {icon}HOME A<br>GO<img>ON"),
        ("salt&amp;pepper {n}px", "SALT&amp;PEPPER {n}px"),
        ('<b translate="no">a <b>b</b> c</b> d', '<b translate="no">a <b>b</b> c</b> D'),
        (":::warning\nmind it\n:::", ":::warning\nMIND IT\n:::"),
        (
            "WEBVTT\n\nNOTE a\nb\n\nintro\n00:01.000 --> 00:02.000 align:start\nhello\n",
            "WEBVTT\n\nNOTE a\nb\n\nintro\n00:01.000 --> 00:02.000 align:start\nHELLO\n",
        ),
    ],
)
def test_words_beside_markup_are_translated_and_its_keywords_are_not(tiny, text, expected):
    assert translated(tiny, text, str.upper).text == expected


def test_a_sentence_runs_on_over_the_lines_of_html(tiny):
    read, text = [], "<p>\r\n  The mill\r\n  of 1790\r\n  <b>\r\n  is old</b>.\r\n</p>\r\nA\r\nb"
    result = translated(tiny, text, lambda x: read.append(" ".join(x.split())) or x)
    assert (read, result.text.count("\r\n")) == (["The mill of 1790 is old.", "A", "b"], 7)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use the car\n  park today.", "Use the\n  Parkplatz today."),
        ("A car\n\npark", "A car\n\npark"),
        ("The owner\u2019s, owner&#39;s", "The Halter, Halter"),
        ("<p>R&amp;D at the caf&eacute;</p>", "<p>F&amp;E at the &lt;Lokal&gt;</p>"),
        ("R&D, car&nbsp;park", "F&amp;E, Parkplatz"),
        ("R&D at the café", "F&E at the <Lokal>"),
    ],
)
def test_a_term_is_found_however_it_is_spelt_and_its_translation_stays_text(tiny, text, expected):
    glossary = {"car park": "Parkplatz", "owner's": "Halter", "R&D": "F&E", "café": "<Lokal>"}
    assert translated(tiny, text, str, glossary=glossary).text == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('#: a.py:1\nmsgid "Open"\nmsgstr ""', "a gettext catalogue"),
        ("[Script Info]\r\nTitle: Mill", "ASS subtitles"),
        ('Text.\n\n!!! warning "Mind"\n\n    It is wet.', "an indented admonition"),
        ('{"title": "The mill"}', "JSON"),
        ("en:\n  title: The mill", "YAML"),
        ("title=The mill\nopen = Open it", "keys and values"),
        ("\\section{Mills}", "LaTeX"),
        ('<?xml version="1.0"?>\n<xliff version="1.2">', "XLIFF"),
        ("<b>" * 1100 + "a" + "</b>" * 1100, "nested over 100 deep"),
    ],
    ids=lambda x: x[:12],
)
def test_what_cannot_be_kept_whole_is_refused_by_name(tiny, text, message):
    with pytest.raises(JaxbartError, match=message):
        translated(tiny, text, str)
    assert translated(tiny, f"See:\n```\n{text}\n```", str).text == f"See:\n```\n{text}\n```"


@pytest.mark.parametrize("written", ["", "<unk> <unk> <unk>!"])
def test_the_result_names_what_was_left_untranslated(tiny, written):
    with pytest.warns(UserWarning, match="1 of 3 sentences were left"):
        result = translated(tiny, "Wow {x}. Tide.\nwow", lambda x: written if x == "wow" else x)
    assert (result.text, result.untranslated) == ("Wow {x}. Tide.\nwow", ("wow",))


def test_a_long_line_of_placeholders_gets_each_stand_in_once(tiny, monkeypatch):
    made = mock.Mock(wraps=Protector._stand_in)
    monkeypatch.setattr(Protector, "_stand_in", lambda *x: made(*x))
    translate.Translator(tiny._runtime).prepare("Values: " + "%s " * 800, "It")
    assert made.call_count == 800


@pytest.mark.checkpoint
def test_t5_small_keeps_spans_in_their_places():
    cases = {
        "Mrs Núñez lives in Łódź.": "Frau Núñez lebt in Łódź.",
        "Dear {customer}, you have {count} new messages.": (
            "Liebe {customer}, Sie haben {count} neue Nachrichten."
        ),
        "He has <b>seen</b> the <i>old man</i> in the garden.": (
            "Er hat den <i>alten Mann</i> im Garten <b>gesehen</b>."
        ),
        "Open `a dog` in **the house**.\n\n```\nThe dog.\n```": None,
        "Austria has a red car.": "Österreich hat einen roten Kraftwagen.",
    }
    model, glossary = (
        jaxbart.load("google-t5/t5-small"),
        {"car": "Kraftwagen", "Austria": "Österreich"},
    )
    results = model.translate(list(cases), target_language="de", glossary=glossary)
    for expected, result in zip(cases.values(), results, strict=True):
        if expected:
            assert result.text == expected
        else:
            assert re.search(r"`a dog` \*?\*?i.*Haus\*\*\.\n\n```\nThe dog\.\n```$", result.text)
    texts = [f"The man gives {span} to the woman." for span in VERBATIM]
    for span, result in zip(VERBATIM, model.translate(texts, target_language="de"), strict=True):
        assert (result.text.count(span), "Frau" in result.text) == (1, True)
