"""The accelerators' back ends against plain JAX. Pallas is interpreted, and cuDNN's arguments go
to JAX's reference; neither runs on its own device here."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxbart
from jaxbart.backends import fastest_backend, training_backend, trials
from jaxbart.backends.accelerator import AcceleratorBackend
from jaxbart.backends.blockwise import BlockwiseBackend
from jaxbart.backends.gpu import GpuBackend
from jaxbart.backends.profile import ACCELERATOR
from jaxbart.backends.tpu import TpuBackend
from jaxbart.decoding.processors import _find_cutoff
from jaxbart.engine import weights
from jaxbart.engine.examples import pad_examples
from jaxbart.functional.backend import PLAIN
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import RelativeBias
from jaxbart.tasks import passes
from tests.support import TINY, all_tokens, normal, reference

EMULATED = {
    "gpu": partial(GpuBackend, implementation="xla"),
    "tpu": partial(TpuBackend, interpret=True),
}
on_both = pytest.mark.parametrize("device", EMULATED)


def output_and_gradients(function, *inputs):
    def both(*inputs):
        output, backward = jax.vjp(function, *inputs)
        return output, backward(output)

    return jax.tree.leaves(jax.jit(both)(*inputs))


def test_blocks_give_plain_attention_with_packing_causality_bias_and_dropout():
    segments, positions = np.array([[1] * 6 + [2] * 5, [1] * 8 + [0] * 3]), np.arange(11)

    def attend(backend, x, table):
        bias = RelativeBias(table, positions, positions[None], False, 8)
        mask, key = Mask(segments, segments, causal=True), jax.random.key(0)
        return backend.attention(*x, mask, bias=bias, dropout_rate=0.3, dropout_key=key)

    inputs = list(normal(0, 3, 2, 2, 11, 4)), normal(1, 4, 2)
    ours, plain = (
        output_and_gradients(partial(attend, x), *inputs)
        for x in (BlockwiseBackend(block=4), PLAIN)
    )
    for found, expected in zip(ours, plain, strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_the_memory_of_a_blockwise_gradient_grows_linearly():
    def memory(length):
        def loss(x):
            return BlockwiseBackend().attention(x, x, x, Mask(causal=True)).sum()

        x = jax.ShapeDtypeStruct((1, 2, length, 8), "float32")
        return jax.jit(jax.grad(loss)).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert memory(2048) < 4.5 * memory(512)


@on_both
def test_the_kernel_for_packed_sequences_and_its_gradient_match_plain_jax(device):
    backend = EMULATED[device](compute_dtype="bfloat16", fuses_sequences=True)
    assert trials.kernel_works(backend, 8)


@on_both
def test_the_kernel_for_steps_passes_its_trial(device):
    backend = EMULATED[device](compute_dtype="bfloat16", fuses_steps=True, pads_at_end=True)
    assert trials.kernel_works(backend, 8)


@on_both
def test_a_step_reads_nothing_past_the_keys_in_use(device):
    lengths, (query, key, value) = np.array([1, 130, 300]), normal(0, 3, 3, 2, 300, 8)
    in_use = np.arange(300) < lengths[:, None]
    mask = Mask(allowed=in_use[:, None] & (np.arange(300) % np.c_[1:4] == 0))
    expected = PLAIN.attention(query[:, :, :3], key, value, mask)
    backend = EMULATED[device](fuses_steps=True)
    assert_array_equal(backend.keys_in_use(mask.allowed), lengths)
    assert_array_equal(
        backend.only(np.c_[[True, True, False]]).keys_in_use(mask.allowed), [1, 130, 1]
    )
    if device == "tpu":  # JAX's reference for cuDNN does read them all.
        key, value = (np.where(in_use[:, None, :, None], x, np.nan) for x in (key, value))
    found = jax.jit(backend.attention)(query[:, :, :3], key, value, mask)
    assert_allclose(found, expected, atol=1e-5)


def test_the_engine_gives_the_tokens_of_transformers_as_it_runs_on_a_gpu(monkeypatch):
    """In float32, so that tokens can be compared."""
    backend = EMULATED["gpu"](fuses_steps=True, fuses_sequences=True, pads_at_end=True)
    monkeypatch.setattr(weights, "fastest_backend", lambda *_: backend)
    monkeypatch.setattr(weights, "profile_for", lambda _: ACCELERATOR)
    generation = reference("generation.json")
    case = next(case for case in generation["cases"] if case["options"] == {"num_beams": 3})
    results = jaxbart.load(TINY).generate(generation["texts"], num_beams=3)
    assert [all_tokens(result) for result in results] == case["tokens"]


def test_a_task_reads_float32_from_a_model_that_runs_in_bfloat16(tiny):
    batch = pad_examples([{"source": [5, 6]}], 1, {"source": 2})
    read = partial(passes._read, config=tiny.config, readout=lambda *arguments: arguments[2])
    backend = AcceleratorBackend(compute_dtype="bfloat16")
    assert jax.eval_shape(read, tiny.params, backend, batch).dtype == np.float32


def test_a_kernel_that_cannot_run_is_passed_over_with_a_warning(tiny):
    trials.kernel_works.cache_clear()
    with jax.default_device("cpu"), pytest.warns(UserWarning, match="a slower form is used"):
        backends = [x("gpu", tiny.config, "bfloat16") for x in (fastest_backend, training_backend)]
    assert not any(x.fuses_steps or x.fuses_sequences for x in backends)


def test_a_kernel_with_wrong_results_is_passed_over(monkeypatch):
    def ignore_mask(self, *inputs, mask):
        return PLAIN.attention(*inputs, Mask())

    monkeypatch.setattr(GpuBackend, "attend_in_step", ignore_mask)
    backend = GpuBackend(compute_dtype="bfloat16", fuses_steps=True, pads_at_end=True)
    with pytest.warns(UserWarning, match="its results are wrong"):
        assert not trials.kernel_works.__wrapped__(backend, 8)


top_three = jax.jit(partial(AcceleratorBackend().top_k, k=3))


@given(st.integers(0, 2**32 - 1), st.integers(1, 2000), st.sampled_from([0, 0.5, 0.999, 1]))
def test_top_k_by_blocks_is_top_k_with_the_same_ties(seed, levels, banned):
    random = np.random.default_rng(seed)
    scores = np.float32(random.integers(levels, size=(2, 1001)))
    scores[random.random(scores.shape) < banned] = -np.inf
    assert_array_equal(top_three(scores), jax.lax.top_k(scores, 3))


def test_log_sum_exp_in_one_pass_copes_with_large_and_banned_logits():
    logits = normal(0, 3, 500) * np.float32([[1], [1e3], [1]])
    logits[2, :400] = -np.inf
    assert_allclose(AcceleratorBackend().log_sum_exp(logits), PLAIN.log_sum_exp(logits), rtol=1e-6)


find_cutoff = jax.jit(_find_cutoff, static_argnums=3)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=9, max_size=9), st.integers(1, 9))
def test_an_accelerators_search_for_a_cut_off_finds_the_kth_best(ranks, k):
    assert int(find_cutoff(np.uint32(ranks), jnp.ones(9, int), k, 4)) == sorted(ranks)[-k]
