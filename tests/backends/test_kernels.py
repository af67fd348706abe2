"""Each build that this processor can run, against NumPy in float64."""

import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special

from jaxbart.backends.build import load_kernels, supported_instruction_sets
from jaxbart.backends.compiler import find_compiler
from jaxbart.backends.cpu import NativeBackend
from jaxbart.backends.kernels import Kernels
from jaxbart.backends.plain import Scoring
from jaxbart.functional.int8 import RotatedMatrix, quantize
from jaxbart.functional.masks import Mask
from jaxbart.functional.positions import RelativeBias, RelativeBuckets, dense_bias
from tests.support import normal

PRECISIONS = ["float32", "float16", "bfloat16", "int8"]
HADAMARD = linalg.hadamard(64) / 8
few_examples = settings(max_examples=4)  # Each shape is compiled.
BUILDS = {each.name: each for each in supported_instruction_sets()}
if "avx512_bf16" in BUILDS:  # It has all the code of this one.
    del BUILDS["avx512_vnni"]


@pytest.fixture(scope="module", params=BUILDS.values(), ids=lambda each: each.name)
def kernels(request):
    if not find_compiler():
        pytest.skip("the kernels need a C++ compiler")
    assert load_kernels(request.param)
    with jax.default_device(jax.devices("cpu")[0]):
        yield Kernels(request.param)


def attention_of(kernels, precision="float32"):
    @jax.jit
    def attend(query, key, value, visible, bias):
        scoring = Scoring(query.shape[-1] ** -0.5, precision=precision, is_long=True)
        backend = NativeBackend(kernels=kernels)
        return backend.attention(query, key, value, Mask(allowed=visible), scoring, bias)

    return attend


def rotated(x):
    return (x.reshape(-1, 64) @ HADAMARD).reshape(x.shape)


def stored(weight, precision):
    """`weight` in `precision`, and the exact matrix that this stands for."""
    if precision != "int8":
        return weight.astype(precision), weight.astype(precision).astype(np.float64)
    values, scale = quantize(np.float32(rotated(weight)))
    return RotatedMatrix(values, scale), rotated(values * np.float64(scale))


def product(kernels, x, weight, bias=None, live=None, activation=None):
    live = np.ones(len(x), bool) if live is None else live
    linear = jax.jit(kernels.linear, static_argnums=4)
    return np.asarray(linear(x, weight, bias, live, activation))


def exact_in_bytes(kernels, rows, ins):
    """Rows that rotate to whole multiples of the scale that this build rounds them on."""
    blocks = np.random.default_rng(rows).integers(-31, 32, (rows, ins // 64, 64))
    if kernels.instructions.name in ("avx2", "avx512"):  # An octet of short_sums.h that is full.
        blocks[..., [0, 1, 16, 17, 32, 33, 48, 49]] = 125, 0, 0, -125, 1, 0, 0, 0
    else:
        blocks[..., 0] = 127
    return np.float32(rotated(blocks.reshape(rows, ins) * np.linspace(0.005, 0.03, rows)[:, None]))


@pytest.mark.parametrize("precision", PRECISIONS)
@few_examples
@given(rows=st.integers(1, 70), blocks=st.sampled_from([1, 3, 17]), outs=st.integers(1, 150))
@example(rows=201, blocks=64, outs=197)
@example(rows=7, blocks=33, outs=53)
@example(rows=771, blocks=32, outs=3)
def test_products_agree_with_numpy_and_skip_dead_rows(kernels, precision, rows, blocks, outs):
    ins = 64 * blocks
    x = exact_in_bytes(kernels, rows, ins) if precision == "int8" else normal(0, rows, ins)
    live, bias = normal(rows, rows) > -1, normal(2, outs)
    weight, exact = stored(normal(1, outs, ins) / np.float32(ins**0.5), precision)
    expected = (x @ exact.T + bias) * live[:, None]
    assert_allclose(product(kernels, x, weight, bias, live), expected, atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rows_bits_do_not_depend_on_the_other_rows(kernels, precision):
    x, (weight, _) = normal(0, 211, 2112), stored(normal(1, 50, 2112), precision)
    together = product(kernels, x, weight, activation="gelu")
    for rows in (
        slice(3, 4),
        slice(5, 8),
        slice(20, 25),
        slice(100, 109),
        slice(30, 63),
        slice(9, 99),
    ):
        live = np.zeros(len(x), bool)
        live[rows] = True
        assert_array_equal(product(kernels, x, weight, None, live, "gelu")[rows], together[rows])


def test_every_float16_weight_gives_the_bits_that_float32_does(kernels):
    weight = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weight, x = weight[np.isfinite(weight)].reshape(-1, 32), normal(0, 5, 32)
    assert_array_equal(product(kernels, x, weight), product(kernels, x, np.float32(weight)))


@pytest.mark.parametrize("copies", [1, 16], ids=["few rows", "many rows"])
def test_byte_products_never_saturate_and_keep_nan(kernels, copies):
    ins = 2**15
    weight = RotatedMatrix(np.int8([[127], [-127]]).repeat(ins, 1), np.ones((2, 1), np.float32))
    x = np.float32(rotated(np.array([[1], [-1], [0], [1]]).repeat(ins, 1)))
    x[3, 5] = np.nan
    expected = np.outer([1, -1, 0, np.nan] * copies, [127, -127]) * ins
    assert_allclose(product(kernels, np.tile(x, (copies, 1)), weight), expected, rtol=0.015)


@pytest.mark.parametrize("rows", [3, 48], ids=["few rows", "many rows"])
@given(seed=st.integers(0, 2**31), share=st.sampled_from([0.02, 0.1, 0.5, 1]))
def test_no_weights_overflow_a_sum_of_byte_products(kernels, rows, seed, share):
    """Each row meets the weights that make all its products as large as they can be."""
    random = np.random.default_rng(seed)
    x = random.uniform(0.8, 1, (rows, 256)) * (random.random((rows, 256)) < share)
    x[:, 0] = 1
    x[::5, :64] *= random.choice([1, 30])  # Blocks with an outlier are summed in another way.
    x[1:] *= random.choice([-1, 1], (rows - 1, 256))
    values = np.int8(np.where(np.vstack([x, -x]) > 0, 127, -128))
    weight = RotatedMatrix(values, np.ones((2 * rows, 1), np.float32))
    found, exact = product(kernels, np.float32(rotated(x)), weight), x @ values.T
    assert (abs(found - exact) <= 0.025 * 128 * abs(x).sum(1, keepdims=True)).all()


def test_every_build_rounds_inputs_to_at_least_seven_bits(kernels):
    """With coarser inputs, GPT-2's best token differs from float32's one time in six."""
    x, (weight, exact) = normal(0, 64, 1024), stored(normal(1, 50, 1024), "int8")
    assert np.std(product(kernels, x, weight) - x @ exact.T) < 0.016 * np.std(x @ exact.T)


def test_rounding_rows_with_outliers_loses_a_fraction_of_what_plain_int8_does(kernels):
    x, (weight, exact) = normal(0, 64, 1024), stored(normal(1, 50, 1024), "int8")
    x[:, 700] = 100
    plain = np.multiply(*quantize(x)) @ exact.T
    errors = [np.std(y - x @ exact.T) for y in (product(kernels, x, weight), plain)]
    assert errors[0] < errors[1] / 5


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gelu", lambda x: x * special.ndtr(x)),
        (
            "gelu_new",
            lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        ),
        ("relu", lambda x: np.maximum(x, 0)),
        ("silu", lambda x: x * special.expit(x)),
    ],
)
def test_activations_have_the_precision_of_float32(kernels, activation, exact):
    inputs = np.float32([*np.linspace(-12, 12, 10_001), -1e4, 1e4, -100, 100, np.nan])
    zeros = np.zeros((len(inputs), 16), np.float32)
    found = product(kernels, zeros[:1], zeros, inputs, activation=activation)[0]
    assert_allclose(found, exact(np.float64(inputs)), rtol=3e-7, atol=1.5e-7)


def test_gelu_after_int8_is_within_its_stated_error(kernels):
    inputs = np.float32([*np.linspace(-12, 12, 1001), -1e4, np.nan])
    zeros = np.zeros((len(inputs), 64), np.float32)
    found = product(kernels, zeros[:1], stored(zeros, "int8")[0], inputs, activation="gelu")[0]
    assert_allclose(found, inputs * special.ndtr(inputs), atol=2e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@few_examples
@given(
    queries=st.integers(1, 60),
    keys=st.integers(1, 100),
    width=st.sampled_from([16, 48, 64, 128]),
    biases=st.integers(0, 2),
)
@example(queries=49, keys=33, width=256, biases=1)
@example(queries=7, keys=130, width=112, biases=2)
@example(queries=4, keys=65, width=64, biases=0)
@example(queries=1, keys=70, width=48, biases=2)
def test_attention_agrees_with_float64(kernels, precision, queries, keys, width, biases):
    query, visible = 4 * normal(0, 2, 3, queries, width), normal(keys, 2, queries, keys) > 0
    bias = normal(3, biases, 3, queries, keys) if biases else None
    narrow = quantize if precision == "int8" else lambda x: x.astype(precision)
    memory = [narrow(x) for x in normal(1, 2, 2, 3, keys, width)]
    key, value = (np.float64(np.multiply(*x) if precision == "int8" else x) for x in memory)
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(width) + (bias if biases else 0)
    weights = np.exp(scores) * visible[:, None]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    found = attention_of(kernels)(query, *memory, visible, bias)
    assert_allclose(found, weights @ value, atol=3e-5)


@few_examples
@given(queries=st.integers(1, 60), keys=st.integers(1, 200), biases=st.integers(0, 2))
@example(queries=49, keys=131, biases=1)
def test_rounded_attention_is_close_whatever_the_values_scales(kernels, queries, keys, biases):
    query, visible = 2 * normal(0, 2, 3, queries, 64), normal(keys, 2, queries, keys) > -1
    key, value = normal(1, 2, 2, 3, keys, 64)
    value *= 1e5 * np.exp(normal(2, keys, 1) / 2)
    visible[1, 16:] = value[:, :, 0] = 0
    bias = normal(3, biases, 3, queries, keys) if biases else None
    exact, rounded = (
        attention_of(kernels, x)(query, key, value, visible, bias) for x in ("float32", "int8")
    )
    assert np.std(rounded - exact) <= 0.03 * np.std(exact)


def test_rounded_attention_does_not_overflow_when_all_bytes_are_at_their_largest(kernels):
    query = key = rotated(np.ones((1, 1, 64, 64))).astype(np.float32)
    value = np.float32(np.broadcast_to(np.sign(normal(0, 64)), key.shape))
    halves = np.where(np.arange(64)[:, None] % 2, key, 0.99 * key)
    inputs = query, halves, value * np.arange(1, 65, dtype=np.float32)[:, None] ** 0.1
    visible = np.ones((1, 64, 64), bool)
    exact, rounded = (attention_of(kernels, x)(*inputs, visible, None) for x in ("float32", "int8"))
    assert_allclose(rounded, exact, rtol=0.02)


def test_padding_and_other_queries_change_no_bits_of_rounded_attention(kernels):
    attend = attention_of(kernels, "int8")
    query, key, value = normal(0, 3, 1, 2, 160, 64)
    visible = np.broadcast_to(np.arange(160) < 70, (1, 160, 160))
    alone = attend(query[:, :, :9], key[:, :, :70], value[:, :, :70], visible[:, :9, :70], None)
    key[:, :, 120:] = value[:, :, 120:] = np.nan
    visible = visible | (np.arange(160) == 20)[:, None] & (np.arange(160) < 120)
    assert_array_equal(attend(query, key, value, visible, None)[:, :, :9], alone)


@pytest.mark.parametrize(("some", "all_queries"), [(1, 8), (9, 30)])
def test_attention_never_reads_hidden_keys_and_they_change_no_bits(kernels, some, all_queries):
    def attend(query, key, value, seen):
        visible = np.broadcast_to(seen, (1, query.shape[2], len(seen)))
        return attention_of(kernels)(query, key, value, visible, None)

    query, (key, value) = normal(0, 1, 2, all_queries, 16), normal(1, 2, 1, 2, 90, 16)
    seen = normal(2, 90) > 0
    compact = attend(query[:, :, :some], key[:, :, seen], value[:, :, seen], seen[seen])
    key[:, :, ~seen] = value[:, :, ~seen] = np.nan
    assert_array_equal(attend(query, key, value, seen)[:, :, :some], compact)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_lone_query_in_a_large_batch_has_the_bits_that_it_has_among_drafts(kernels, precision):
    batch = 8 * os.cpu_count()  # With so many, a task takes all the heads of an input.
    query, bias = normal(0, batch, 2, 3, 64), normal(1, batch, 2, 3, 41)
    visible = normal(2, batch, 3, 41) > 0
    visible[0] = False
    memory = [quantize(x) if precision == "int8" else x for x in normal(3, 2, batch, 2, 41, 64)]
    attend = attention_of(kernels)
    lone = attend(query[:, :, :1], *memory, visible[:, :1], bias[:, :, :1])
    drafted = attend(*jax.tree.map(lambda x: x[:3], (query, *memory, visible, bias)))
    assert_array_equal(lone[:3], drafted[:, :, :1])


@pytest.mark.parametrize(("precision", "causal"), [("float32", True), ("int8", False)])
def test_a_packed_input_has_the_bits_that_it_has_alone_with_a_whole_bias(
    kernels, precision, causal
):
    size, table = 200, normal(0, 8, 2)
    backend, buckets = NativeBackend(kernels=kernels), RelativeBuckets(8, 20, not causal)

    @partial(jax.jit, static_argnums=3)
    def attend(inputs, segments, positions, is_whole):
        bias = RelativeBias(table, positions, positions, buckets)
        mask, scoring = Mask(segments, segments, causal=causal), Scoring(0.125, precision=precision)
        return backend.attention(
            *inputs, mask, scoring, dense_bias(bias, size) if is_whole else bias
        )

    for lengths in ([5, 1, 1, 30, 150, 9], [70, 16, 3, 64, 47], [200]):
        inputs, places = normal(len(lengths), 3, 2, size, 64), np.arange(size)
        segments = np.repeat([*range(1, len(lengths) + 1), 0], [*lengths, size - sum(lengths)])
        starts = np.cumsum([0, *lengths])
        packed = np.asarray(attend(inputs, segments, places - starts[segments - 1], False))
        for start, length in zip(starts, lengths, strict=False):
            alone = attend(np.roll(inputs, -start, 2), np.int64(places < length), places, True)
            assert_array_equal(packed[:, start : start + length], np.asarray(alone)[:, :length])


@pytest.mark.parametrize("centre", [True, False], ids=["layer", "rms"])
def test_norms_agree_with_float64(kernels, centre):
    x, (scale, bias) = 3 + normal(0, 700, 48), normal(2, 2, 48)
    centred = np.float64(x) - centre * x.mean(-1, keepdims=True, dtype=np.float64)
    expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.1) * scale
    found = kernels.normalize(x, scale, bias if centre else None, centre=centre, epsilon=0.1)
    assert_allclose(found, expected + centre * bias, atol=5e-6)


def test_rows_are_quantized_as_jax_does_it(kernels):
    x = normal(0, 2, 3, 128)
    x[0, 0] = 0
    (values, scale), expected = kernels.quantize(x), quantize(x)
    assert_array_equal(values, expected.values)
    assert_allclose(scale, expected.scale, rtol=1e-6)


@few_examples
@given(size=st.integers(9, 3000), k=st.integers(1, 9))
@example(size=50_265, k=8)
def test_a_pass_over_the_vocabulary_agrees_with_jax_even_on_ties_and_bans(kernels, size, k):
    scores = (10 * normal(size, 2, 3, size)).round()
    scores[0, 0, 3:] = scores[0, 1] = scores[1, 0, ::2] = -np.inf
    best, total = jax.jit(lambda x: (kernels.top_k(x, k), kernels.log_sum_exp(x)))(scores)
    assert_array_equal(best, jax.lax.top_k(jnp.asarray(scores), k))
    assert_allclose(total, special.logsumexp(np.float64(scores), -1), atol=1e-5)
