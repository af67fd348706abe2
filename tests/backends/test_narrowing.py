import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from jaxbart.backends.narrowing import Narrower
from jaxbart.functional import quantize
from tests.support import normal


@pytest.fixture(params=["1", "0"], ids=["kernels", "no kernels"])
def narrower(request, monkeypatch):
    monkeypatch.setenv("JAXBART_KERNELS", request.param)
    return Narrower()


@pytest.mark.parametrize("intruder", [None, 1 + 2**-11, 2**-25, 65520.0])
def test_float16_is_exact_or_says_that_it_is_not(narrower, intruder):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    rows = np.float32(every[np.isfinite(every)].reshape(64, -1).T)  # Strided, as GPT-2's are.
    rows[-1, -1] = intruder or 0
    narrow = np.empty(rows.shape, np.float16)
    assert narrower.to_float16(rows, narrow) == (intruder is None)
    assert_array_equal(narrow[:-1], rows[:-1])


def test_int8_rows_are_rotated_and_rounded(narrower):
    rows = normal(0, 600, 128)
    values, scale = np.empty(rows.shape, np.int8), np.empty((600, 1), np.float32)
    narrower.to_rotated_int8(rows, values, scale)
    exact = (rows.reshape(-1, 64) @ linalg.hadamard(64) / 8).reshape(rows.shape)
    assert_allclose(scale, quantize(exact).scale, rtol=1e-6)
    assert_allclose(values, exact / scale, atol=0.5001)
