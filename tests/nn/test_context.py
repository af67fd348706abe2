"""What a replaced layer is told, and what it may do."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxbart
from jaxbart import JaxbartError, nn, training
from jaxbart import functional as F
from jaxbart.decoding import Options
from tests.support import assert_scored_alike, family, normal

SIZES = {"d_model": 64, "vocab_size": 40, "encoder_layers": 1, "decoder_layers": 1}
CONFIG = jaxbart.Config.preset("modern-tiny", dropout=0.0, init_std=0.3, **SIZES)
PARAMS = F.init(CONFIG, jax.random.key(0))
SOURCE, TARGET = np.array([[5, 9, 7, 3]]), np.array([[0, 4, 8]])
SETTINGS = {"num_beams": 3, "max_new_tokens": 7, "no_repeat_ngram_size": 1}
BEAMS = Options(decoder_start_token_id=0, **SETTINGS)


def build(change=lambda block: None, config=CONFIG):
    module = nn.Bart.from_params(config, PARAMS)
    change(module.decoder.layers[0])
    return module


def wrapped(kind, name="self_attention", **settings):
    return build(lambda block: setattr(block, name, kind(getattr(block, name), **settings)))


class Wrapper(nnx.Module):
    def __init__(self, inner, size=3):
        self.inner, self.size = inner, size


class WithoutPositions(Wrapper):
    def __call__(self, x, mask, cache=None):
        return self.inner(x, mask=mask, cache=cache)


class WithoutCache(Wrapper):
    def __call__(self, x, mask, positions):
        return self.inner(x, mask=mask, positions=positions)


class Window(Wrapper):
    def __call__(self, x, mask, positions, key_positions, **context):
        mask &= positions[..., :, None] - key_positions[..., None, :] < self.size
        return self.inner(x, mask=mask, positions=positions, **context)


class Sowing(Wrapper):
    def __call__(self, x, token_mask, **context):
        self.sow(nnx.Intermediate, "real", token_mask)
        return self.inner(x, **context)


search = jax.jit(partial(jaxbart.generate_tokens, source_ids=SOURCE, options=BEAMS))


def assert_same_search(module, other):
    found, expected = search(module), search(other)
    assert_array_equal(found.tokens, expected.tokens)
    assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)


def test_rotary_attention_is_right_in_a_wrapper_that_passes_only_mask_and_cache():
    assert_same_search(wrapped(WithoutPositions), build())


def test_a_wrapper_that_hides_positions_from_a_hook_or_a_stack_is_refused():
    class Hooked(nn.SelfAttention):
        def apply_positions(self, query, key, positions):
            return query * positions[..., None, :, None], key

    attention = WithoutPositions(Hooked(64, 4, rngs=nnx.Rngs(0)))
    hooked, stacked = build(lambda block: setattr(block, "self_attention", attention)), build()
    stacked.encoder = WithoutPositions(stacked.encoder)
    for module in (hooked, stacked):
        with pytest.raises(JaxbartError, match="WithoutPositions takes no positions"):
            search(module)


def test_a_window_over_the_keys_positions_is_the_built_in_one_with_beams():
    windowed = build(config=replace(CONFIG, decoder_windows=(3,)))
    assert_same_search(wrapped(Window), windowed)
    assert not np.allclose(search(windowed).log_probs, search(build()).log_probs, atol=0.01)


def test_a_layer_without_a_cache_is_replayed_with_its_window_and_that_is_said():
    windowed = build(config=replace(CONFIG, decoder_windows=(3,)))
    module = nnx.clone(windowed)
    block = module.decoder.layers[0]
    block.self_attention = WithoutCache(block.self_attention)
    with pytest.warns(UserWarning, match="WithoutCache stores nothing in its cache"):
        assert_same_search(module, windowed)


def test_a_layers_own_error_reaches_the_user():
    class Faulty(Wrapper):
        def __call__(self, x, mask, cache=None):
            return x if cache is None else len(cache)

    with pytest.raises(TypeError, match="has no len"):
        jaxbart.from_module(wrapped(Faulty)).generate(SOURCE)


def test_a_feed_forward_knows_the_real_tokens_and_may_sow_anywhere():
    module, mask = wrapped(Sowing, "feed_forward"), np.array([[True, True, False, False]])
    block = module.encoder.layers[0]
    block.feed_forward = Sowing(block.feed_forward)
    call = nnx.capture(lambda module: module(SOURCE, TARGET, source_mask=mask), nnx.Intermediate)
    sown = jax.jit(call)(module)[1]
    assert_array_equal(sown["encoder"]["layers"][0]["feed_forward"]["real"].get_value()[0], mask)

    [result] = jaxbart.from_module(module).generate(SOURCE, **SETTINGS)
    assert result.tokens == search(module).tokens[0, 0, :7].tolist()
    optimizer = optax.sgd(1.0)
    state = training.TrainState.create(module, optimizer, jax.random.key(0))
    step = jax.jit(partial(training.train_step, config=CONFIG, optimizer=optimizer, remat=True))
    batch = training.seq2seq_batch(CONFIG, SOURCE.tolist(), [result.tokens], 0)
    assert step(state, batch)[1]["loss"] == pytest.approx(-result.score / 7, abs=1e-4)


def test_a_module_that_differs_from_what_was_saved_is_refused(tmp_path):
    jaxbart.from_module(build()).save(tmp_path / "stock")
    jaxbart.from_module(wrapped(Window)).save(tmp_path / "own")
    relu = build(lambda block: setattr(block.feed_forward, "activation", "relu"))
    for folder, module, message in (
        ("stock", relu, "activation is 'silu' in .*, and 'relu' in the module"),
        ("stock", build(config=replace(CONFIG, rotary_base=500)), "config.rotary_base is 10000"),
        ("own", wrapped(Window, size=5), "self_attention.size is 3 in .*, and 5 in the module"),
    ):
        with pytest.raises(JaxbartError, match=message):
            jaxbart.load(tmp_path / folder, module=module)
    jaxbart.load(tmp_path / "stock", module=build(config=replace(CONFIG, dropout=0.3)))


def test_a_module_of_the_users_loads_in_int8_and_stays_as_it_was(tmp_path, on_each_build):
    module = wrapped(Window)
    jaxbart.from_module(module).save(tmp_path / "own")
    model = jaxbart.load(tmp_path / "own", module=module, precision="int8")
    weight = model.module.decoder.layers[0].self_attention.inner.output.weight.get_value()
    assert (weight.rotated.dtype, module.embedding.weight.dtype) == (np.int8, np.float32)
    jaxbart.from_module(build(config=replace(CONFIG, decoder_windows=(3,)))).save(
        tmp_path / "stock"
    )
    stock = jaxbart.load(tmp_path / "stock", precision="int8")
    assert_scored_alike(model.generate(SOURCE, **SETTINGS), SOURCE, stock, atol=0.3)


def test_patching_the_encoders_output_gives_the_other_sources_logits_and_has_gradients():
    @jax.jit
    def run(module):
        donor = module.inspect(SOURCE[:, ::-1], TARGET, attention=True)

        def patched(share):
            def patch(side, index, states):
                wanted = donor.hidden_states["encoder"][1]
                return (
                    states + share * (wanted - states)
                    if (side, index) == ("encoder", 1)
                    else states
                )

            return module.inspect(SOURCE, TARGET, patch=patch).output

        slope = jax.grad(lambda share: patched(share)[0, 0, 0])(0.5)
        return donor, patched(1.0), slope, (patched(0.51) - patched(0.49))[0, 0, 0] / 0.02

    donor, output, slope, difference = run(build())
    assert_allclose(output, donor.output, atol=1e-4)
    assert slope == pytest.approx(float(difference), rel=0.02)
    assert donor.attention["cross"][0].shape == (1, 4, 3, 4)


def test_a_decoder_prefix_follows_each_prompt_as_in_generate():
    model, prompts = family("gpt2"), [[5, 6, 7], [8]]
    settings = {"decoder_prefix": [9, 10], "max_new_tokens": 4, "min_new_tokens": 4}
    generate = jax.jit(partial(jaxbart.generate_tokens, options=model.options(**settings)))
    ids = np.array([[5, 6, 7], [0, 0, 8]])
    found = generate(model.module, ids, source_mask=ids > 0)
    expected = model.generate(prompts, **settings)
    assert_allclose(found.log_probs[:, 0], [x.log_probs for x in expected], atol=1e-4)


def test_a_write_past_the_end_of_a_cache_gives_nan_for_that_input():
    spec, x = F.BlockSpec(heads=2), normal(0, 2, 1, 16)
    params, cache = F.init_block(jax.random.key(0), 16, 16, spec), F.empty_cache(2, 2, 3, 8)
    step = partial(F.block, spec=spec, mask=jnp.ones((2, 1, 3), bool), offset=jnp.array([2, 3]))
    assert np.isnan(jax.jit(step)(params, x, cache=cache)[0]).any((1, 2)).tolist() == [False, True]
    stored = F.append_to_cache(jnp.zeros((2, 3, 16)), x, jnp.array([2, 3]))
    assert np.isnan(stored).any((1, 2)).tolist() == [False, True]
