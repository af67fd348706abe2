import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart.tokenize.offsets import token_offsets
from jaxbart.tokenize.spans import context_windows, gold_span
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from tests.support import FAMILIES

TOKENIZERS = {name: read_tokenizer(FAMILIES / name) for name in ("bert", "bart", "t5", "marian")}
LONG_WORD = "the" * 700


@pytest.mark.parametrize(
    ("name", "text", "spans"),
    [
        ("bert", "The  TÍDE 東 mi\u0301ll", ["The", "TÍDE", "東", "mi\u0301ll"]),
        ("bert", f"the {LONG_WORD} the 東京 mill", ["the", LONG_WORD, "the", "東", "京", "mill"]),
        ("bert", "the \u00b4 the ½ mill", ["the", "\u00b4", "the", "½", "mill"]),
        ("bart", "é 🙂z", ["é", "é", "", "🙂", "🙂", "🙂", "🙂", "z"]),
        ("t5", "theÉÉe 東京 the", ["the", "ÉÉ", "e", "", "東京", "the"]),
    ],
    ids=["accents", "long word", "symbols", "bytes", "unknown characters"],
)
def test_offsets_survive_case_accents_unknown_tokens_and_split_characters(name, text, spans):
    offsets = token_offsets(TOKENIZERS[name], text, TOKENIZERS[name].text_ids(text))
    assert [text[start:end] for start, end in offsets] == spans


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.text(max_size=6) | st.sampled_from(["the ", " mill", "\n"])).map("".join))
def test_every_token_has_an_offset_in_order_and_none_loses_its_place(name, text):
    tokenizer, text = TOKENIZERS[name], f"{text} the"
    ids = tokenizer.text_ids(text, warn=False)
    offsets = token_offsets(tokenizer, text, ids)
    assert len(offsets) == len(ids)
    assert [start for start, _ in offsets] == sorted(start for start, _ in offsets)
    assert all(0 <= start <= end <= len(text) for start, end in offsets)
    assert offsets[-1] == (len(text) - 3, len(text))


@given(st.integers(1, 200), st.integers(0, 10))
def test_windows_cover_the_context_and_share_the_stride(words, stride):
    windows = context_windows(TOKENIZERS["bert"], "the", "the " * words, 20, stride)
    assert {span for window in windows for span in window.offsets} == {
        (4 * i, 4 * i + 3) for i in range(words)
    }
    assert all(len(window.tokens.ids) <= 20 for window in windows)
    assert len(windows) == 1 or len(set(windows[0].offsets) & set(windows[1].offsets)) == stride


@pytest.mark.parametrize(
    "answers", ["b c", ["b c"], {"text": ["b c"], "answer_start": [2]}, [{"text": "b c"}]]
)
def test_answers_are_read_in_each_usual_form(answers):
    assert gold_span(answers, "a b c") == (2, 5)
