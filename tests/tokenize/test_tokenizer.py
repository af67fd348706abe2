import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart import JaxbartError
from jaxbart.engine.buckets import source_bucket
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from tests.support import TINY, reference

TOKENIZER = read_tokenizer(TINY)
GENERATION = reference("generation.json")


@given(st.lists(st.text() | st.sampled_from(["</s>", "<s>", "<pad>", "<mask>"])).map("".join))
def test_text_survives_and_special_tokens_in_it_stay_text(text):
    first, *inside, last = TOKENIZER.encode(text)
    assert (first, last) == (0, 2)
    assert not {0, 1, 2, 3} & set(inside)
    assert TOKENIZER.decode([first, *inside, last]) == text


def test_vocab_and_merges_files_give_the_same_ids(tmp_path):
    model = json.loads((TINY / "tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (tmp_path / "merges.txt").write_bytes("\r\n".join(lines).encode())
    older = read_tokenizer(tmp_path)
    assert list(map(older.encode, GENERATION["texts"])) == GENERATION["sources"]
    assert list(map(older.decode, GENERATION["sources"])) == GENERATION["texts"]


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(JaxbartError, match="at character 2"):
        TOKENIZER.encode("ab\ud83d")


@pytest.mark.parametrize(("cheap", "count"), [(True, 7), (False, 17)])
def test_buckets_hold_their_source_and_are_few(cheap, count):
    buckets = {n: source_bucket(n, 1024, padding_is_cheap=cheap) for n in range(1, 1025)}
    assert all(length <= bucket <= 1024 for length, bucket in buckets.items())
    assert len(set(buckets.values())) == count
