"""A layer that gives only its recurrence is right wherever a model is run."""

import runpy
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, decoding, nn, training
from jaxbart import functional as F
from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/recurrent.py"))
SIZES = {"d_model": 32, "vocab_size": 12, "encoder_layers": 0, "decoder_layers": 3}
CONFIG = jaxbart.Config.preset("modern-tiny", dropout=0.0, init_std=0.3, **SIZES)


class Elman(nnx.Module):
    """Not associative, and with a state that is a matrix and does not begin at zero."""

    def __call__(self, x, **context):
        def step(state, token):
            return jnp.tanh(0.9 * state[::-1] + token.reshape(4, 8))

        return F.recurrence(step, jnp.full((4, 8), 0.5), x, **context).reshape(x.shape)


@pytest.fixture(scope="module")
def hybrid():
    module = nn.DecoderOnly(CONFIG, rngs=nnx.Rngs(0))
    module.decoder.layers[0].self_attention = EXAMPLE["MinGRU"](32, nnx.Rngs(1))
    module.decoder.layers[2].self_attention = Elman()
    return module


whole_pass = jax.jit(lambda module, ids: jax.nn.log_softmax(module(ids)))


def assert_as_in_one_pass(module, prompt, tokens, log_probs):
    ids = np.zeros((1, 320), np.int32)
    ids[0, : len(prompt) + len(tokens)] = [*prompt, *tokens]
    expected = whole_pass(module, ids)[0, len(prompt) - 1 + np.arange(len(tokens)), tokens]
    assert_allclose(log_probs, expected, atol=2e-4)


scans = {
    kind: jax.jit(partial(F.recurrence, EXAMPLE["compose"], (2.0, 3.0), associative=kind))
    for kind in (True, False)
}


@given(st.lists(st.sampled_from(["start", "token", "padding"]), min_size=9, max_size=9))
def test_both_scans_begin_each_example_anew_and_pass_over_padding(kinds):
    keep, add = np.random.default_rng(0).uniform(0.5, 1.5, (2, 1, 9)).astype(np.float32)
    real, positions = (np.array([kinds]) != x for x in ("padding", "start"))
    expected, h = [], 3.0
    for index in np.flatnonzero(real):
        h = (h if positions[0, index] else 3.0) * keep[0, index] + add[0, index]
        expected.append(h)
    for scan in scans.values():
        _, found = scan((keep, add), positions=np.int32(positions), token_mask=real)
        assert_allclose(np.asarray(found)[real], expected, rtol=1e-5)


def test_the_engine_is_right_with_beams_and_with_prompts_read_in_chunks_and_again(hybrid):
    model, long = jaxbart.from_module(hybrid), np.random.default_rng(0).integers(12, size=290)
    for prompts in ([long.tolist(), [5], [3, 4, 7]], [[*long[:200].tolist(), 3], [6, 2]]):
        results = model.generate(prompts, num_beams=3, num_return_sequences=3, max_new_tokens=9)
        for prompt, result in zip(prompts, results, strict=True):
            for each in (result, *result.alternatives):
                assert_as_in_one_pass(hybrid, prompt, each.tokens, each.log_probs)


def test_drafts_and_left_padding_are_right_and_the_state_does_not_grow(hybrid):
    # With four tokens that are all in the prompt, some drafts are accepted and some are not.
    banned = (0, *range(5, 12))
    options = decoding.Options(
        decoder_start_token_id=0,
        num_beams=2,
        num_return_sequences=2,
        max_new_tokens=20,
        suppress_tokens=banned,
    )
    ids = np.array([[1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4], [0, 0, 0, 0, 0, 1, 2, 3, 4, 4, 2, 1]])
    search = jax.jit(partial(jaxbart.generate_tokens, options=options, draft_length=2))
    traced = search.trace(hybrid, ids, source_mask=ids > 0)
    assert "f32[2,6,4,8]" in str(traced.jaxpr)  # A state for each row of one step.
    found = search(hybrid, ids, source_mask=ids > 0)
    for prompt, tokens, log_probs in zip(ids, *map(np.asarray, found[:3:2]), strict=True):
        for sequence in zip(tokens, log_probs, strict=True):
            assert_as_in_one_pass(hybrid, prompt[prompt > 0], *sequence)


def test_packed_examples_have_the_loss_and_gradient_of_separate_ones():
    config = replace(CONFIG, encoder_layers=1, decoder_layers=1)
    sources, targets = [[5, 6, 7], [8, 9]], [[3, 4, 2], [7, 7, 9, 2]]
    apart = training.seq2seq_batch(config, sources, targets, 0)
    packed = next(training.packed_batches(config, sources, targets, 0, batch_tokens=16))
    counts = np.bincount(np.diff(np.flatnonzero(packed.labels[0] == 2), prepend=-1), minlength=5)
    chosen = [0] * counts[3] + [1] * counts[4]
    assert len(chosen) > 2
    apart = jax.tree.map(lambda x: x[chosen], apart)
    step = jax.jit(jax.value_and_grad(training.loss), static_argnums=1)
    found, expected = (step(EXAMPLE["build"](config), config, x) for x in (packed, apart))
    jax.tree.map(partial(assert_allclose, atol=1e-4), found, expected)


def counting(ids, cache):
    count = F.recurrence(jnp.add, 0.0, jnp.ones(ids.shape), cache=cache)
    return -((jnp.arange(8) - count[..., None]) ** 2)


def test_too_few_kept_states_give_no_result_and_not_a_wrong_one():
    options = decoding.Options(decoder_start_token_id=0, num_beams=3, max_new_tokens=4)

    def best(rows):
        model = F.cached_decoder(counting, 1, rows_per_step=rows)
        return decoding.generate(*model, options, source=jnp.full((1, 1), -1))

    enough, too_few = jax.jit(lambda: (best(3), best(1)))()
    assert enough.tokens.tolist() == [[[1, 2, 3, 4]]]
    assert not too_few.lengths.any() or np.isnan(too_few.scores).all()


def test_mistakes_are_named():
    with pytest.raises(JaxbartError, match=r"state of shapes \(\) into \(3,\)"):
        F.recurrence(jnp.add, 0.0, jnp.ones((1, 2, 3)))
    with pytest.raises(TypeError, match="no argument position"):
        F.recurrence(jnp.add, 0.0, jnp.ones((1, 2)), position=None)
