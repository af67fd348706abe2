import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxbart.training import noise
from jaxbart.training.noise import Document

MASK = -1
NOISES = [
    noise.TokenMasking(MASK),
    noise.TokenDeletion(),
    noise.TextInfilling(MASK),
    noise.TextInfilling(MASK, rate=1.0, mean_span=0.3),
    noise.SentencePermutation(),
    noise.DocumentRotation(),
]


def counting(*lengths):
    return Document.of(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))


def draws(corrupt, document, count=200):
    return [corrupt(document, np.random.default_rng(seed)).tokens for seed in range(count)]


@given(
    st.lists(st.integers(1, 9), min_size=1), st.lists(st.sampled_from(NOISES)), st.integers(0, 99)
)
def test_any_chain_is_seeded_and_neither_lengthens_nor_repeats(lengths, noises, seed):
    first, second = (
        noise.chain(*noises)(counting(*lengths), np.random.default_rng(seed)) for _ in range(2)
    )
    assert np.array_equal(first, second)
    assert len(first.tokens) == len(first.sentences) <= sum(lengths)
    kept = first.tokens[first.tokens != MASK]
    assert len(set(kept)) == len(kept)


@pytest.mark.parametrize("corrupt", NOISES[:3])
@pytest.mark.parametrize("length", [5, 200])
def test_three_tenths_of_the_tokens_go_and_the_rest_keep_their_order(corrupt, length):
    kept = [x[x != MASK] for x in draws(corrupt, counting(length))]
    assert np.mean([len(x) / length for x in kept]) == pytest.approx(0.7, abs=0.02)
    assert all((np.diff(x) > 0).all() for x in kept)


def test_each_mask_stands_for_a_span_of_poisson_length():
    spans = []
    for tokens in draws(noise.TextInfilling(MASK), counting(2000), 20):
        kept = np.flatnonzero(tokens != MASK)
        masks, missing = np.diff(kept) - 1, np.diff(tokens[kept]) - 1
        assert not missing[masks == 0].any()
        spans += missing[masks == 1].tolist()
    assert [np.mean(spans), np.var(spans)] == pytest.approx([3, 3], rel=0.08)
    assert np.mean(np.equal(spans, 0)) == pytest.approx(np.exp(-3), rel=0.25)


def test_three_sentences_reach_all_six_orders_and_a_rotation_every_start():
    orders = set(map(tuple, draws(noise.SentencePermutation(), counting(2, 1, 2))))
    assert len(orders) == 6
    assert (3, 4, 2, 0, 1) in orders
    assert set(map(tuple, draws(noise.DocumentRotation(), counting(3)))) == {
        (0, 1, 2),
        (1, 2, 0),
        (2, 0, 1),
    }


@given(st.integers(2, 300), st.floats(0.01, 1), st.integers(1, 100), st.integers(0, 99))
def test_span_corruption_loses_nothing_and_its_lengths_are_fixed(length, rate, sentinels, seed):
    corrupt, tokens = noise.SpanCorruption(range(-1, -sentinels - 1, -1), rate), list(range(length))
    source, target = corrupt(tokens, np.random.default_rng(seed))
    spans = {x[0]: x[1:].tolist() for x in np.split(target, np.flatnonzero(np.less(target, 0)))[1:]}
    assert [x for id in source for x in spans.get(id, [id])] == tokens
    assert list(spans) == list(range(-1, -len(spans) - 1, -1))
    assert abs(len(target) - len(spans) - rate * length) <= 1
    assert list(map(len, corrupt(tokens, np.random.default_rng(0)))) == [len(source), len(target)]
