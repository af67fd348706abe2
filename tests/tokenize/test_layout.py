import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart.tokenize.layout import fill_layout, line_sentences, read_layout

PIECES = ["Mill", "tide", ". ", " ", "\n", "\r\n", "\t", "- ", "12", "好\u3002", "x" * 50, "? "]
DOCUMENTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join)


def sentences_of(text):
    return [x.strip() for block in read_layout(text, line_sentences) for x in block.sentences]


def rewritten(text, change):
    return fill_layout(read_layout(text, line_sentences), map(change, sentences_of(text)))


@given(DOCUMENTS)
def test_no_character_and_no_line_is_lost(text):
    again = rewritten(text, str)
    assert "".join(again.split()) == "".join(text.split())
    assert again.count("\n") == text.count("\n")


def test_only_sentences_are_replaced():
    text = "# Mill\r\n\r\n  - It turns. It grinds. \r\n2. Tide\tLow\r\n---\r\n1790\r\n"
    assert sentences_of(text) == ["Mill", "It turns.", "It grinds.", "Tide", "Low"]
    assert rewritten(text, lambda _: "X") == ("# X\r\n\r\n  - X X \r\n2. X\tX\r\n---\r\n1790\r\n")


def test_a_wrapped_paragraph_is_read_by_sentence_and_keeps_its_number_of_lines():
    sentences = [
        "The wheel of the old mill turns for five hours after each high tide, day and night.",
        "Volunteers from Eling grind the flour that the town's two bakeries buy every week.",
    ]
    text = textwrap.indent(textwrap.fill(" ".join(sentences), 64), "  ")
    assert sentences_of(text) == sentences
    lines = rewritten(text, str.upper).split("\n")
    assert " ".join(lines).split() == text.upper().split()
    assert [line.startswith("  ") and 50 < len(line) < 70 for line in lines] == [True] * 3


def test_lines_of_a_list_or_a_corpus_stay_apart():
    lines = ["a man in a red coat is waiting for the ferry to come back"] * 2
    assert sentences_of("\n".join(lines)) == lines
    assert sentences_of("Flour\nsalt\nwater") == ["Flour", "salt", "water"]


@pytest.mark.parametrize(
    ("line", "dotted_ordinals", "count"),
    [
        ("It weighs approx. two tons. It turns.", False, 2),
        ("it turns. it grinds.", False, 2),
        ("Sie kam am 3. Mai 1790. Es regnete.", True, 2),
        ("He was 25. She was not.", False, 2),
        ("चक्की चलती है\u0964 पानी बहता है\u0964", False, 2),
    ],
)
def test_where_a_lines_sentences_end(line, dotted_ordinals, count):
    assert len(list(line_sentences(line, dotted_ordinals=dotted_ordinals))) == count


def test_spaces_between_sentences_follow_the_new_script():
    assert rewritten("好\u3002是\u3002", lambda _: "Yes.") == "Yes. Yes."
    assert rewritten("Good. Yes.", lambda _: "是\u3002") == "是\u3002是\u3002"
