import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxbart import JaxbartError
from tests.decoding.toy import EOS, START, Toy, as_lists, decode, options

seeds = st.integers(0, 10**6)


def every_sequence(vocab, longest):
    for length in range(1, longest + 1):
        for tokens in itertools.product(range(vocab), repeat=length):
            if EOS not in tokens[:-1] and (tokens[-1] == EOS or length == longest):
                yield list(tokens)


@pytest.mark.parametrize(
    ("penalty", "divisor"),
    [
        ({"length_penalty": 0.0}, lambda n: 1),
        ({"length_penalty": 2.0}, lambda n: n**2),
        ({"length_penalty": -1.0}, lambda n: 1 / n),
        ({"length_alpha": 3.0}, lambda n: ((5 + n) / 6) ** 3),
    ],
)
@given(seeds)
def test_a_wide_enough_beam_equals_brute_force(penalty, divisor, seed):
    toy = Toy.random(seed, 3)
    ranked = sorted(every_sequence(3, 4), key=lambda x: -sum(toy.steps(x)) / divisor(len(x)))
    wide = options(
        num_beams=24, early_stopping="never", max_new_tokens=4, num_return_sequences=5, **penalty
    )
    assert as_lists(decode(toy, wide)) == ranked[:5]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 3, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "decoder_prefix": [3, 4, 2]},
        {"do_sample": True, "temperature": 2.0, "num_return_sequences": 2, "decoder_prefix": [5]},
    ],
)
@given(seeds)
def test_a_score_is_the_sum_of_the_models_steps(settings, seed):
    toy, chosen = Toy.random(seed, 8), options(max_length=14, min_length=7, **settings)
    found = decode(toy, chosen, key=jax.random.key(seed))
    for lane, tokens in enumerate(as_lists(found)):
        steps = toy.steps(tokens, chosen.prompt)
        assert 7 <= len(chosen.prompt) + len(tokens) <= 14
        assert_allclose(found.log_probs[0, lane, : len(tokens)], steps, atol=1e-4)
        assert_allclose(found.scores[0, lane], sum(steps), atol=1e-3)


@given(seeds)
def test_each_beam_blocks_the_ngrams_of_its_own_history(seed):
    chosen = options(num_beams=4, num_return_sequences=4, no_repeat_ngram_size=2, min_length=12)
    for tokens in as_lists(decode(Toy.random(seed, 7), chosen)):
        assert max(Counter(itertools.pairwise([START, *tokens])).values()) == 1


def test_sampled_frequencies_match_the_distribution():
    toy, draws = Toy.random(0, 4), 20_000
    sampling = options(do_sample=True, max_new_tokens=2, num_return_sequences=2)
    found = decode(toy, sampling, jnp.full((draws // 2, 1), -1), jax.random.key(0))
    counts = Counter(map(tuple, np.asarray(found.tokens).reshape(draws, 2).tolist()))
    for tokens in every_sequence(4, 2):
        chance = np.exp(sum(toy.steps(tokens)))
        padded = (*tokens, 0)[:2]
        assert abs(counts[padded] / draws - chance) < 4 * np.sqrt(chance / draws)


def test_sampling_needs_a_key():
    with pytest.raises(JaxbartError, match="needs a key"):
        decode(Toy.random(0, 4), options(do_sample=True))


@pytest.mark.parametrize("beams", [1, 2])
def test_banning_every_token_gives_no_sequence(beams):
    found = decode(Toy.random(0, 3), options(num_beams=beams, suppress_tokens=[0, 1, 2]))
    assert as_lists(found) == [[]]
