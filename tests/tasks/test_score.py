"""What is scored is what was given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, TruncationWarning
from jaxbart.engine.examples import IGNORED
from jaxbart.tasks.score import Scorer
from tests.support import family, write_rows

LONG = "The tide turns the mill. " * 60


def read_and_scored(name, input, **settings):
    """The ids of the one example, and those of them that are scored."""
    [example] = Scorer(family(name)._runtime, **settings).prepare(input, "It")
    ids = [*example["target"], example["labels"][-1]]
    return ids, [id for id in example["labels"] if id != IGNORED]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_long_context_loses_its_beginning_and_the_continuation_nothing(name):
    tokenizer = family(name).tokenizer
    whole, opening = tokenizer.text_ids(LONG + "Rye"), tokenizer.opening
    expected = opening + whole[len(opening) - 160 :], whole[len(tokenizer.text_ids(LONG[:-1])) :]
    with pytest.warns(TruncationWarning, match="cut the first"):
        assert read_and_scored(name, (LONG, "Rye"), long="truncate") == expected
    assert read_and_scored(name, (LONG, "Rye"), long="chunk") == expected
    with pytest.raises(JaxbartError, match="--long truncate"):
        read_and_scored(name, (LONG, "Rye"))


@pytest.mark.parametrize("name", ["gpt2", "bart"])
@pytest.mark.parametrize("text", [LONG, LONG * 100], ids=["long", "huge"])
def test_a_continuation_or_target_that_does_not_fit_is_refused_and_never_cut(name, text):
    with pytest.raises(JaxbartError, match="cutting it would change its score"):
        family(name).score([("The mill", text)], long="truncate")


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
@given(st.integers(0, 24))
def test_wherever_a_text_is_divided_its_parts_spell_it(name, place):
    tokenizer, text = family(name).tokenizer, "The mill.\nIt opens in May"
    ids, scored = read_and_scored(name, (text[:place], text[place:]))
    assert tokenizer.decode(ids) == text
    assert tokenizer.continuing().decode(scored).endswith(text[place:])
    if " " in text[max(place - 1, 0) : place + 1]:
        assert scored == tokenizer.text_ids(text)[len(tokenizer.text_ids(text[:place].rstrip())) :]


@pytest.mark.parametrize(("name", "first"), [("gpt2", 0), ("llama", 1), ("qwen3", 0)])
@pytest.mark.parametrize("context", ["", []])
def test_with_no_context_all_tokens_are_scored_after_bos(name, first, context):
    ids = family(name).tokenizer.text_ids("The mill")
    assert read_and_scored(name, (context, "The mill")) == ([first, *ids], ids)


def test_t5gemmas_target_has_one_start_and_one_end():
    ids = family("t5gemma").tokenizer.text_ids("cold")
    assert read_and_scored("t5gemma", ("hot", "cold")) == ([2, *ids, 1], [*ids, 1])
    assert list(family("t5gemma").options(choices=["cold"]).trie.texts) == [tuple(ids)]


def test_retrieval_refuses_a_cross_encoder(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"source": "a", "target": "b"}])
    with pytest.raises(JaxbartError, match="retrieval compares vectors"):
        jaxbart.evaluate(family("bert-classifier"), rows, metric="retrieval")


@pytest.mark.checkpoint
def test_gpt2_gives_a_trailing_space_to_the_continuation():
    pairs = [("The capital is ", "Paris"), ("The capital is", " Paris")]
    first, second = jaxbart.load("openai-community/gpt2").score(pairs)
    assert (first, first.tokens) == (second, [6342])
    assert_allclose(first.score, -7.4395, atol=1e-3)
