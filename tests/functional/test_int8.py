import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import jaxbart
from jaxbart import functional as F
from jaxbart.functional.int8 import dequantize, quantize_rotated, rotate
from tests.support import TINY, normal


@pytest.mark.parametrize(("width", "block"), [(128, 64), (96, 32), (20, 4), (7, 1)])
def test_rotating_is_a_hadamard_transform_of_each_block(width, block):
    matrix = linalg.block_diag(*[linalg.hadamard(block) / block**0.5] * (width // block))
    x = normal(0, 2, 3, width)
    assert_allclose(jax.jit(rotate)(x), x @ matrix, atol=1e-5)


def test_a_rotated_product_is_far_closer_beside_an_outlier():
    x, weight = normal(0, 16, 256), normal(1, 24, 256)
    x[:, 9], weight[:, 9] = 100, 0.1
    plain, rotated = (
        jax.jit(F.linear)({"weight": store(weight)}, x) - x @ weight.T
        for store in (F.quantize, jax.jit(quantize_rotated))
    )
    assert np.std(rotated) < np.std(plain) / 3


def test_a_rotated_table_embeds_its_own_rows():
    table = normal(0, 24, 256)
    stored, ids = jax.jit(quantize_rotated)(table), np.array([[3, 23, 24]])
    assert_allclose(jax.jit(dequantize)(stored), table, atol=0.04)
    expected = np.stack([table[3], table[23], np.full(256, np.nan)])
    assert_allclose(jax.jit(F.embed)(stored, ids)[0], expected, atol=0.04)


def test_a_rotated_tables_rows_are_exact_however_many_are_looked_up():
    stored = jax.jit(quantize_rotated)(normal(0, 24, 64))
    exact = np.float32(np.int64(stored.rotated) @ linalg.hadamard(64) / 8) * stored.scale
    for count in (1, 24):
        assert np.array_equal(jax.jit(F.embed)(stored, np.arange(count)), exact[:count])


def test_an_int8_models_weights_read_as_values_times_scale(tiny):
    model, exact = jaxbart.load(TINY, precision="int8"), tiny.params["embedding"]["weight"]
    for params in (model.params, model.module.params):
        weight = params["embedding"]["weight"]
        assert weight.rotated.dtype == np.int8
        assert abs(weight.values * weight.scale - exact).max() < 0.02 * abs(exact).max()
