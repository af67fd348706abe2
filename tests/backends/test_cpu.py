import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxbart import functional as F
from jaxbart.backends.build import register_kernels, supported_lanes
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend
from tests.support import normal

PRECISIONS = ["float32", "float16", "bfloat16", "int8"]


@pytest.fixture(scope="module", params=[8, 16], ids=["AVX2", "AVX-512"])
def native(request):
    if request.param not in supported_lanes() or not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("the kernels need these vectors and a C++ compiler")
    assert register_kernels(request.param)
    with jax.default_device(jax.devices("cpu")[0]):
        yield NativeBackend(lanes=request.param)


def linear_params(weight, precision):
    """Parameters in `precision`, and the exact matrix that they stand for."""
    stored = F.quantize(weight) if precision == "int8" else weight.astype(precision)
    exact = stored.values * stored.scale if precision == "int8" else stored
    return {"weight": stored, "bias": normal(2, len(weight))}, exact.astype(np.float64)


@pytest.mark.parametrize("precision", PRECISIONS)
@given(rows=st.integers(1, 70), steps=st.sampled_from([1, 3, 65]), outs=st.integers(1, 150))
@example(rows=201, steps=128, outs=97)
@example(rows=90, steps=65, outs=53)
@example(rows=100, steps=1, outs=5)
def test_products_agree_with_numpy_and_skip_dead_rows(native, precision, rows, steps, outs):
    ins = steps * 2 * native.lanes
    x, live = normal(0, rows, ins), normal(rows, rows) > -1
    params, exact = linear_params(normal(1, outs, ins) / np.float32(ins**0.5), precision)
    y = native.only(live).linear(params, x)
    if precision == "int8":
        factor = 16383 / abs(x).max(-1, keepdims=True)  # Its inputs are rounded to 15 bits.
        x = np.round(x * factor) / factor
    assert_allclose(y, (x @ exact.T + params["bias"]) * live[:, None], atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rows_bits_do_not_depend_on_the_other_rows(native, precision):
    x, (params, _) = normal(0, 211, 2080), linear_params(normal(1, 50, 2080), precision)
    together = native.linear(params, x)
    for rows in (slice(3, 4), slice(5, 8), slice(100, 109), slice(30, 63), slice(9, 99)):
        assert_array_equal(native.linear(params, x[rows]), together[rows])


def test_every_float16_weight_gives_the_bits_that_float32_does(native):
    weight = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weight = weight[np.isfinite(weight)].reshape(-1, 32)
    x, bias = normal(0, 5, 32), np.zeros(len(weight), np.float32)
    narrow, wide = ({"weight": w, "bias": bias} for w in (weight, weight.astype(np.float32)))
    assert_array_equal(native.linear(narrow, x), native.linear(wide, x))


@pytest.mark.parametrize("copies", [1, 8], ids=["few rows", "many rows"])
def test_int8_survives_the_extremes(native, copies):
    params, _ = linear_params(np.ones((3, 8192), np.float32), "int8")
    x = np.array([[1], [-1], [0], [1]], np.float32).repeat(8192, 1)
    x[3, 5] = np.nan
    y = native.linear(params, np.tile(x, (copies, 1))) - params["bias"]
    assert_allclose(y[:, 0], [8192, -8192, 0, np.nan] * copies, rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@given(queries=st.integers(1, 60), keys=st.integers(1, 100), vectors=st.sampled_from([1, 3, 4, 8]))
@example(queries=49, keys=33, vectors=16)
@example(queries=7, keys=130, vectors=7)
@example(queries=4, keys=65, vectors=4)
@example(queries=5, keys=65, vectors=8)
def test_attention_agrees_with_float64(native, dtype, queries, keys, vectors):
    width = vectors * native.lanes
    query = 4 * normal(0, 2, 3, queries, width)
    key, value = normal(1, 2, 2, 3, keys, width).astype(dtype)
    mask = normal(keys, 2, 1, queries, keys) > 0
    scores = query @ key.astype(np.float64).swapaxes(-1, -2) / np.sqrt(width)
    weights = np.exp(scores) * mask
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    expected = weights @ value.astype(np.float64)
    assert_allclose(native.attention(query, key, value, mask), expected, atol=3e-5)


@pytest.mark.parametrize(("some", "all_queries"), [(1, 8), (9, 30)])
def test_attention_never_reads_hidden_keys_and_they_change_no_bits(native, some, all_queries):
    query, (key, value) = normal(0, 1, 2, all_queries, 16), normal(1, 2, 1, 2, 90, 16)
    seen = normal(2, 90) > 0
    compact = native.attention(query[:, :, :some], key[:, :, seen], value[:, :, seen], None)
    key[:, :, ~seen] = value[:, :, ~seen] = np.nan
    assert_array_equal(native.attention(query, key, value, seen)[:, :, :some], compact)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rows", [1, 4, 100])
def test_the_arrangement_for_xla_changes_no_result(precision, rows):
    x, (params, _) = jnp.asarray(normal(0, 2, rows, 20)), linear_params(normal(1, 7, 20), precision)
    assert_allclose(jax.jit(XlaCpuBackend().linear)(params, x), F.linear(params, x), atol=1e-5)
