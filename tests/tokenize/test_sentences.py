import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart.tokenize.sentences import even_parts, fitting_pieces, split_sentences
from jaxbart.tokenize.spans import context_windows, gold_span, token_offsets
from tests.support import family

PROSE = st.lists(st.text() | st.sampled_from([". ", "Mr. ", "\n\n", "word ", '?" '])).map("".join)


def tokenizer(name):
    return family(name)._runtime.tokenizer


def test_sentences_end_at_stops_and_blank_lines_but_not_at_abbreviations():
    sentences = [
        "Dr. J. Ames left the U.S. in 3.5 days.",
        ' "Why?"',
        " A title",
        "\n\nit ends .",
        " 好。",
        "是的! ",
    ]
    assert split_sentences("".join(sentences)) == sentences


@given(PROSE, st.integers(1, 40))
def test_parts_fit_and_lose_no_character_but_white_space(text, limit):
    assert "".join(split_sentences(text)) == text
    parts = even_parts(text, tokenizer("bart"), limit)
    assert all(0 < len(part) <= limit for part in parts)
    assert tokenizer("bart").decode([id for part in parts for id in part]).split() == text.split()


@given(st.text("潮水推动磨坊的轮子🙂\uff0c", min_size=1, max_size=80), st.integers(4, 40))
def test_text_without_spaces_is_cut_between_characters(text, limit):
    parts = even_parts(text, tokenizer("bart"), limit)
    assert max(map(len, parts)) <= limit
    assert "".join(map(tokenizer("bart").decode, parts)) == text


@pytest.mark.parametrize(
    "pieces",
    [["一二三四五六\uff0c", "七八九十"], ["ab cde,", " f ghi"], ["abcdefghi", "e\u0301z"]],
)
def test_a_cut_follows_a_clause_and_leaves_an_accent_with_its_letter(pieces):
    assert list(fitting_pieces("".join(pieces), lambda x: list(map(ord, x)), 10)) == pieces


def test_parts_end_with_sentences_and_the_last_is_no_stub():
    text = "Tide mill. " * 10 + "End."
    length = len(tokenizer("bart").words(text))
    parts = even_parts(text, tokenizer("bart"), length - 1)
    assert all(tokenizer("bart").decode(part).endswith(".") for part in parts)
    assert (len(parts), min(map(len, parts)) > length / 3) == (2, True)


@pytest.mark.parametrize(
    ("name", "text", "spans"),
    [
        ("bert", "The  TÍDE 東 mi\u0301ll", ["The", "TÍDE", "東", "mi\u0301ll"]),
        ("bart", "é 🙂z", ["é", "é", "🙂", "🙂", "🙂", "🙂", "🙂", "z"]),
    ],
)
def test_offsets_survive_case_accents_unknown_tokens_and_split_characters(name, text, spans):
    offsets = token_offsets(tokenizer(name), text, tokenizer(name).words(text))
    assert [text[start:end] for start, end in offsets] == spans


@given(PROSE, st.sampled_from(["bert", "bart", "t5"]))
def test_every_token_has_an_offset_in_order(text, name):
    ids = tokenizer(name).words(text)
    offsets = token_offsets(tokenizer(name), text, ids)
    assert len(offsets) == len(ids)
    assert offsets == sorted(offsets)
    assert all(0 <= start <= end <= len(text) for start, end in offsets)


@given(st.integers(1, 200), st.integers(0, 10))
def test_windows_cover_the_context_and_share_the_stride(words, stride):
    windows = context_windows(tokenizer("bert"), "the", "the " * words, 20, stride)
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


@pytest.mark.parametrize("name", ["t5", "marian", "bert", "gpt2"])
def test_special_tokens_stay_text_in_every_kind_of_tokenizer(name):
    found = set(tokenizer(name).words("a </s> <pad>[SEP] <|endoftext|>"))
    assert {tokenizer(name).name(id) for id in found & set(tokenizer(name).special_ids)} <= {
        "<unk>",
        "[UNK]",
    }
