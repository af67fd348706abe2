from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from jaxbart import functional as F
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend, cpu_backend
from jaxbart.backends.plain import Multiplying
from jaxbart.functional.int8 import quantize_rotated
from tests.support import assert_scored_alike, normal

STORED = {
    "float32": np.float32,
    "float16": np.float16,
    "int8": F.quantize,
    "rotated": jax.jit(quantize_rotated),
}


@pytest.fixture
def native():
    if not isinstance(backend := cpu_backend(), NativeBackend):
        pytest.skip("the kernels cannot run here")
    with jax.default_device(jax.devices("cpu")[0]):
        yield backend


def multiplier(backend):
    return jax.jit(partial(backend.linear, active=None, how=Multiplying("relu")))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_arrangement_of_few_rows_for_xla_changes_no_result(dtype):
    x, params = normal(0, 2, 3, 20), {"weight": dtype(normal(1, 7, 20)), "bias": normal(2, 7)}
    multiply = multiplier(XlaCpuBackend())
    assert "optimization_barrier" in multiply.lower(params, x).as_text()
    expected = x @ np.float64(params["weight"]).T + params["bias"]
    assert_allclose(multiply(params, x), expected.clip(min=0), atol=1e-5)


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("width", [20, 96, 128])
def test_every_weight_and_width_is_multiplied_by_the_kernels_or_by_xla(native, kind, width):
    x, weight, bias = normal(0, 2, 3, width), normal(1, 7, width) / width**0.5, normal(2, 7)
    found = multiplier(native)({"weight": STORED[kind](np.float32(weight)), "bias": bias}, x)
    assert_allclose(
        found, (x @ weight.T + bias).clip(min=0), atol=0.003 if "float" in kind else 0.05
    )


@pytest.mark.parametrize(("weight", "bias"), [((7, 32), 7), ((7, 64), 6)])
def test_the_kernels_never_get_arrays_that_do_not_fit(native, weight, bias):
    with pytest.raises(JaxbartError, match="do not fit"):
        multiplier(native)(
            {"weight": normal(0, *weight), "bias": normal(0, bias)}, normal(0, 3, 64)
        )


def test_an_int8_model_wide_enough_for_bytes_is_close_and_ignores_its_batch(
    native, on_each_build, tiny, tmp_path
):
    """The fixtures are narrower than a block of the rotation, so XLA multiplies theirs."""
    sizes = {"d_model": 64, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "init_std": 0.1}
    counts = (
        "encoder_layers",
        "decoder_layers",
        "encoder_attention_heads",
        "decoder_attention_heads",
    )
    exact = jaxbart.from_config(replace(tiny.config, **sizes, **dict.fromkeys(counts, 1)))
    exact.save(tmp_path / "model")
    model = jaxbart.load(tmp_path / "model", precision="int8")
    sources = [list(range(start, start + length)) for start, length in ((5, 30), (40, 9), (90, 17))]
    options = {"max_new_tokens": 4, "batch_size": 3}
    together = model.generate(sources, **options)
    assert_scored_alike(together, sources, exact, atol=0.1)
    reordered = model.generate(sources[::-1][:2], **options)
    assert [x.log_probs for x in reordered] == [x.log_probs for x in together[::-1][:2]]
