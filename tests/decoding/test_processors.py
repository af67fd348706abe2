from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxbart.decoding import History
from jaxbart.decoding.chain import processors_for
from jaxbart.decoding.cutoff import keep_best
from jaxbart.decoding.processors import TopK, resolve_bounds
from jaxbart.decoding.sampler import draw_tokens
from tests.decoding.toy import options
from tests.support import normal, reference

EXPECTED = reference("processors.json")


def process(settings, history=(1,), source=()):
    tokens, source = (jnp.array([*ids, -1, -1, -1]) for ids in (history, source))
    scores = jnp.array(EXPECTED["scores"])
    for processor in resolve_bounds(processors_for(options(**settings)), 1):
        scores = processor(scores, History(tokens, jnp.int32(len(history)), source))
    return scores


@pytest.mark.parametrize("case", EXPECTED["sampling"], ids=lambda case: str(case["options"]))
def test_sampling_filters_agree_with_transformers(case):
    probabilities = jax.nn.softmax(process(case["options"] | {"do_sample": True}))
    assert_allclose(probabilities, case["probabilities"], rtol=1e-5)


@pytest.mark.parametrize("case", reference("searches.json")["typical"])
def test_typical_sampling_agrees_with_transformers(case):
    probabilities = jax.nn.softmax(process({"do_sample": True, "typical_p": case["typical_p"]}))
    assert_allclose(probabilities, case["probabilities"], rtol=1e-5)


@pytest.mark.parametrize(("size", "banned"), EXPECTED["copying"]["banned"].items())
def test_blocking_the_sources_ngrams_agrees_with_transformers(size, banned):
    copying = EXPECTED["copying"]
    settings = {"encoder_no_repeat_ngram_size": int(size)}
    scores = process(settings, copying["history"], copying["source"])
    assert np.flatnonzero(np.isinf(scores)).tolist() == banned


@given(st.lists(st.integers(-4, 4), min_size=9, max_size=9), st.integers(1, 9))
def test_top_k_keeps_what_sorting_would_with_ties_and_bans(values, k):
    scores = np.where(np.array(values) == -4, -np.inf, values).astype(np.float32)
    kept = TopK(k)(jnp.asarray(scores), None)
    assert kept.tolist() == np.where(scores >= np.sort(scores)[-k], scores, -np.inf).tolist()


def test_a_tiny_temperature_is_greedy():
    scores = process({"do_sample": True, "temperature": 1e-45})
    assert jax.nn.softmax(scores)[np.argmax(EXPECTED["scores"])] == 1


@partial(jax.jit, static_argnums=0)
def kept_on(platform, scores, weights, wanted):
    with mock.patch.object(jax.lax, "platform_dependent", lambda **ways: ways[platform]()):
        return jax.vmap(keep_best)(scores, weights, wanted)


@pytest.mark.parametrize("platform", ["cpu", "default"])
@given(st.integers(0, 2**32 - 1), st.integers(1, 400), st.sampled_from([0, 0.9]))
def test_the_cut_off_is_that_of_sorting_within_the_shortlist_and_beyond(
    platform, seed, levels, banned
):
    random = np.random.default_rng(seed)
    scores = np.float32(random.integers(-levels, levels, (4, 200)))
    scores[random.random(scores.shape) < banned] = -np.inf
    weights, wanted = random.integers(1, 4, scores.shape), np.array([1, 100, 130, 200])
    found = kept_on(platform, scores, weights, wanted)
    for own, weight, enough, kept in zip(scores, weights, wanted, found, strict=True):
        order = np.argsort(-own)
        last = order[np.searchsorted(weight[order].cumsum(), enough)]
        assert kept.tolist() == np.where(own >= own[last], own, -np.inf).tolist()


@pytest.mark.parametrize("vocab", [7, 1100])
def test_tokens_are_drawn_as_often_as_the_softmax_says(vocab):
    scores, draws = normal(0, vocab) + np.arange(vocab, dtype=np.float32) / vocab, 40_000
    scores[1::3] = scores[256:512] = -np.inf  # The second is a whole block.
    drawn = jax.jit(lambda x: draw_tokens(jax.random.key(0), jnp.tile(x, (draws, 1))))(scores)
    counts, allowed = np.bincount(drawn, minlength=vocab), scores > -np.inf
    assert not counts[~allowed].any()
    expected = draws * special.softmax(np.float64(scores[allowed]))
    assert stats.chisquare(counts[allowed], expected).pvalue > 0.01
