"""Processors with a state, and the stop strings that are built on them."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

from jaxbart import JaxbartError
from jaxbart.decoding import StatefulProcessor
from jaxbart.structured.token_automata import Vocabulary, for_stops
from tests.decoding.test_search import seeds
from tests.decoding.toy import EOS, Toy, as_lists, decode, options

VOCAB = 5


def by_its_state(scores, history, state):
    return scores.at[1 + state["sum"] % 4].add(-3.0) + state["last"] * jnp.arange(VOCAB) / 9


def by_its_history(scores, history):
    last = jnp.where(history.length > 1, history.last(1)[0], 0)
    return by_its_state(scores, history, {"sum": history.tokens[1:].clip(0).sum(), "last": last})


COUNTING = StatefulProcessor(
    by_its_state,
    lambda state, token: {"sum": state["sum"] + token, "last": token},
    {"sum": 0, "last": 0},
)


@pytest.mark.parametrize(
    "search",
    [
        {"num_beams": 3, "num_return_sequences": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.5},
    ],
    ids=["beams", "samples", "groups"],
)
@given(seeds)
def test_a_state_follows_its_beam_through_drafts(search, seed):
    toy, key = Toy.random(seed, VOCAB), jax.random.key(seed)
    with_state, without = (
        options(**search, min_length=9, max_new_tokens=12, logits_processor=[processor])
        for processor in (COUNTING, by_its_history)
    )
    expected = decode(toy, without, key=key)
    # Drafts are copied from the source. These are right until the one that is changed.
    source = expected.tokens[:, 0].at[0, 5].set(2)
    assert as_lists(decode(toy, with_state, source, key, draft_length=3)) == as_lists(expected)


def test_an_update_that_changes_the_states_type_is_refused():
    halving = StatefulProcessor(lambda scores, *_: scores, lambda state, token: state / 2, 1)
    with pytest.raises(JaxbartError, match=r"int32\(\) into float32\(\)"):
        decode(Toy.random(0, VOCAB), options(logits_processor=[halving]))


@given(seeds)
def test_beams_finish_at_a_stop_string_and_are_ranked_on_what_they_keep(seed):
    spellings = (b"", b"a", b"b", b"ba")
    stop = for_stops(("ab",), frozenset(["ab"]), Vocabulary(spellings, False))

    def endings(tokens):
        text = b"".join(spellings[token] for token in tokens)
        if b"ab" in text or len(tokens) == 3 or tokens[-1:] == [EOS]:
            return [(tokens, b"ab" in text or tokens[-1] == EOS)]
        return [found for token in range(4) for found in endings([*tokens, token])]

    toy, search = Toy.random(seed, 4), {"num_beams": 40, "early_stopping": "never"}
    best = sorted(endings([]), key=lambda x: -sum(toy.steps(x[0])) / len(x[0]))[:8]
    found = decode(toy, options(**search, num_return_sequences=8, max_new_tokens=3, stop=stop))
    assert list(zip(as_lists(found), found.ended[0].tolist(), strict=True)) == best
    assert_allclose(found.scores[0], [sum(toy.steps(x)) for x, _ in best], atol=1e-3)
