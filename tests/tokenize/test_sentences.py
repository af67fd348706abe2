import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart.tokenize.sentences import even_parts, fitting_pieces, split_sentences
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
    length = len(tokenizer("bart").text_ids(text))
    parts = even_parts(text, tokenizer("bart"), length - 1)
    assert all(tokenizer("bart").decode(part).endswith(".") for part in parts)
    assert (len(parts), min(map(len, parts)) > length / 3) == (2, True)
