from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import jaxbart
from jaxbart.functional.int8 import RotatedMatrix, dequantize, quantize_rotated
from jaxbart.hub.family import NATIVE
from jaxbart.hub.large_inputs import norms_before, round_again
from tests.support import normal


def errors_by_input(weight, rounded):
    return np.std(np.asarray(dequantize(rounded)) - weight, axis=0)


def rounded_twice(weight, norm_scale):
    plain = quantize_rotated(weight)
    values, scale = np.array(plain.rotated), np.array(plain.scale)
    round_again(weight, norm_scale, values, scale)
    return plain, RotatedMatrix(values, scale)


@settings(max_examples=10)
@given(large=st.lists(st.integers(0, 511), min_size=1, max_size=3))
def test_large_inputs_meet_a_far_smaller_error_and_the_others_hardly_a_larger_one(large):
    weight, norm_scale = normal(0, 400, 512), np.ones(512, np.float32)
    norm_scale[large] = -15
    plain, careful = (errors_by_input(weight, x) for x in rounded_twice(weight, norm_scale))
    assert (careful[large] < plain[large] / 3).all()
    assert careful.mean() < 1.05 * plain.mean()


@pytest.mark.parametrize("norm_scale", [np.linspace(0.5, 3, 128), np.zeros(128)])
def test_even_scales_change_nothing(norm_scale):
    plain, careful = rounded_twice(normal(0, 9, 128), norm_scale)
    assert_array_equal(careful.rotated, plain.rotated)


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("post", ["decoder.embedding_norm", "encoder.layers.0.feed_forward_norm"]),
        ("pre", ["decoder.layers.0.self_attention_norm", "encoder.final_norm"]),
    ],
)
def test_a_weight_is_paired_with_the_norm_that_it_reads(placement, expected):
    config = replace(jaxbart.Config(encoder_layers=1, decoder_layers=1), norm_placement=placement)
    layout = NATIVE.layout(config)
    norms, layer = dict(norms_before(layout, config)), layout["decoder"]["layers"][0]
    products = layer["self_attention"]["query_key_value"], layer["cross_attention"]["key_value"]
    found = [norms[product["weight"]].names[0].replace("/", ".") for product in products]
    assert found == [f"{name}.scale" for name in expected]
    last = layout["decoder"].get("final_norm", layer["feed_forward_norm"])
    assert norms[layout["embedding"]["weight"]] == last["scale"]


def test_loading_in_int8_protects_a_large_input(folder):
    tensors, layer = load_file(folder / "model.safetensors"), "model.decoder.layers.1"
    tensors[f"{layer}.encoder_attn_layer_norm.weight"][5] = 100
    save_file(tensors, folder / "model.safetensors")
    params = jaxbart.load(folder, precision="int8").module.params
    rounded = jax.device_get(params["decoder"]["layers"][1]["feed_forward"]["expand"]["weight"])
    errors = errors_by_input(tensors[f"{layer}.fc1.weight"], rounded)
    assert errors[5] < np.median(errors) / 2
