from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from jaxbart import functional as F
from jaxbart.backends import cpu
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend, cpu_backend
from jaxbart.functional.int8 import quantize_rotated
from tests.support import normal

STORED = {
    "float32": np.float32,
    "float16": np.float16,
    "int8": F.quantize,
    "rotated": jax.jit(quantize_rotated),
}


@pytest.fixture
def native():
    if not isinstance(backend := cpu_backend("float32"), NativeBackend):
        pytest.skip("the kernels cannot run here")
    with jax.default_device(jax.devices("cpu")[0]):
        yield backend


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("rows", [1, 100])
def test_the_arrangement_for_xla_changes_no_result(kind, rows):
    x, params = normal(0, 2, rows, 20), {"weight": STORED[kind](normal(1, 7, 20))}
    found, expected = (jax.jit(f)(params, x) for f in (XlaCpuBackend().linear, F.linear))
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("width", [20, 96, 128])
def test_every_weight_and_width_is_multiplied_by_the_kernels_or_by_xla(native, kind, width):
    x, weight, bias = normal(0, 2, 3, width), normal(1, 7, width) / width**0.5, normal(2, 7)
    found = jax.jit(native.linear)({"weight": STORED[kind](np.float32(weight)), "bias": bias}, x)
    assert_allclose(found, x @ weight.T + bias, atol=0.003 if "float" in kind else 0.05)


@pytest.mark.parametrize(("weight", "bias"), [((7, 32), 7), ((7, 64), 6)])
def test_the_kernels_never_get_arrays_that_do_not_fit(native, weight, bias):
    with pytest.raises(JaxbartError, match="do not fit"):
        native.linear({"weight": normal(0, *weight), "bias": normal(0, bias)}, normal(0, 3, 64))


def test_xla_keeps_only_the_large_products_it_has_instructions_for(native, monkeypatch):
    monkeypatch.setattr(cpu, "cpu_features", lambda: {"avx512_bf16", "avx512_vnni"})
    for precision in ("float32", "bfloat16", "int8"):
        assert cpu_backend(precision).only_few_rows == (precision == "bfloat16")


def test_an_int8_model_wide_enough_for_bytes_is_close_and_ignores_its_batch(native, tiny, tmp_path):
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
    options = {"decoder_start_token_id": 2, "max_new_tokens": 4, "batch_size": 3}
    together, expected = (x.generate(sources, **options) for x in (model, exact))
    assert_allclose([x.log_probs for x in together], [x.log_probs for x in expected], atol=0.1)
    reordered = model.generate(sources[::-1][:2], **options)
    assert [x.log_probs for x in reordered] == [x.log_probs for x in together[::-1][:2]]
