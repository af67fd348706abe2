from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import functional as F
from jaxbart.decoding import Options
from tests.decoding.toy import as_lists
from tests.support import all_tokens, family, reference

SOURCES = reference("generation.json")["sources"]
LENGTH = max(map(len, SOURCES))
IDS = np.array([ids + [1] * (LENGTH - len(ids)) for ids in SOURCES])
MASK = IDS != 1


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "top_p": 0.9}])
def test_a_padded_batch_inside_jit_equals_the_model(tiny, settings):
    run = partial(jaxbart.generate_tokens, config=tiny.config, options=tiny.options(**settings))
    found = jax.jit(run)(tiny.params, IDS, jax.random.key(7), source_mask=MASK)
    expected = tiny.generate(SOURCES, seed=7, batch_size=4, **settings)
    assert [as_lists(found, index) for index in range(6)] == list(map(all_tokens, expected))


def test_it_maps_over_keys_and_over_parameters(tiny):
    options = tiny.options(do_sample=True, min_length=10)
    run = jax.jit(
        partial(jaxbart.generate_tokens, config=tiny.config, options=options, draft_length=2)
    )
    keys = jax.random.split(jax.random.key(0), 2)
    other = jax.tree.map(lambda x: x * 0.9, tiny.params)
    both = jax.tree.map(lambda *pair: np.stack(pair), tiny.params, other)
    mapped = jax.vmap(run, (0, None, 0))(both, IDS[:2], keys)
    assert np.array_equal(mapped.tokens[0], run(tiny.params, IDS[:2], keys[0]).tokens)
    assert np.array_equal(mapped.tokens[1], run(other, IDS[:2], keys[1]).tokens)


def test_vectors_can_stand_in_for_ids(tiny):
    params, config, options = tiny.params, tiny.config, tiny.options(max_new_tokens=5)
    embeds = F.embed(params["embedding"]["weight"], IDS)
    encoded = F.encode(params, config, IDS, MASK)
    expected = tiny.generate(SOURCES, max_new_tokens=5)
    logits = F.forward(params, config, IDS, IDS[:, :3], source_mask=MASK)
    for vectors in ({"inputs_embeds": embeds}, {"encoder_outputs": encoded}):
        given = {"source_mask": MASK, **vectors}
        found = jaxbart.generate_tokens(params, None, config=config, options=options, **given)
        assert [as_lists(found, index) for index in range(6)] == list(map(all_tokens, expected))
        assert_allclose(F.forward(params, config, None, IDS[:, :3], **given), logits, atol=1e-5)
    with pytest.raises(jaxbart.JaxbartError, match="Give one of source_ids, inputs_embeds"):
        F.forward(params, config, IDS, IDS, inputs_embeds=embeds)


def test_scores_have_their_true_gradient_and_tokens_none(tiny):
    config, source = tiny.config, IDS[:1, :4]
    options = tiny.options(do_sample=True, num_return_sequences=2, max_new_tokens=4)

    def sampled(params, temperature):
        own = replace(options, temperature=temperature)
        found = jaxbart.generate_tokens(
            params, source, jax.random.key(0), config=config, options=own
        )
        return found.scores.sum(), found

    def forced(params, found):
        tokens = found.tokens[0]
        target = jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=options.prompt[0])
        logits = F.forward(params, config, source.repeat(2, 0), target)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], -1)[..., 0]
        return (chosen * F.padding_mask(found.lengths[0], 4)).sum()

    differentiated = jax.jit(jax.grad(sampled, (0, 1), has_aux=True))
    (slopes, by_temperature), found = differentiated(tiny.params, 5.0)
    jax.tree.map(
        partial(assert_allclose, atol=1e-3), slopes, jax.jit(jax.grad(forced))(tiny.params, found)
    )
    assert by_temperature == 0
    assert not np.array_equal(differentiated(tiny.params, 0.01)[1].tokens, found.tokens)


def test_a_prompt_of_vectors_is_continued_and_differentiated():
    model = family("gpt2")
    prompts, options = np.array([[0, 0, 9, 8], [5, 6, 7, 4]]), model.options(max_new_tokens=3)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def run(embeds):
        given = {"inputs_embeds": embeds, "source_mask": prompts > 0}
        found = jaxbart.generate_tokens(
            model.params, None, config=model.config, options=options, **given
        )
        return found.scores.sum(), found

    slopes, found = run(F.embed(model.params["embedding"]["weight"], prompts))
    expected = model.generate([[9, 8], [5, 6, 7, 4]], max_new_tokens=3)
    assert [as_lists(found, index) for index in range(2)] == list(map(all_tokens, expected))
    assert np.array_equal(slopes.any(-1), prompts > 0)


def test_padding_is_masked_if_its_id_can_mean_nothing_else(tiny):
    options, ids = tiny.options(max_new_tokens=4), np.array([[0, 9, 2, 1, 1], [0, 8, 7, 6, 2]])
    search = jax.jit(partial(jaxbart.generate_tokens, config=tiny.config, options=options))
    found = search(tiny.params, ids)
    [alone] = tiny.generate([[0, 9, 2]], max_new_tokens=4)
    assert_allclose(found.log_probs[0, 0], alone.log_probs, atol=1e-4)
    given = [{}, {"pad_token_id": 0}, {"pad_token_id": 2, "eos_token_id": 2}]
    each = [replace(Options(decoder_start_token_id=0, **x), num_beams=2) for x in given]
    assert [(x.pad_token_id, x.padding_id) for x in each] == [(0, None), (0, 0), (2, None)]
