import jax
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh

import jaxbart
from jaxbart import JaxbartError
from jaxbart.functional.int8 import quantize_rotated
from jaxbart.functional.params import parameter_shapes
from jaxbart.sharding import Layout, lay_out
from tests.support import python

CONFIG = jaxbart.Config(encoder_layers=1, decoder_layers=1)
EXPAND = "encoder.layers.0.feed_forward.expand.weight"


def specs(strategy, tree):
    mesh = AbstractMesh((1, 4) if strategy == "tensor" else (4, 1), ("data", "tensor"))
    found = jax.tree.leaves_with_path(Layout(CONFIG, strategy, mesh).shardings(tree))
    return {jax.tree_util.keystr(x, simple=True, separator="."): tuple(s.spec) for x, s in found}


def test_optimiser_states_and_int8_scales_follow_their_weight():
    shapes = parameter_shapes(CONFIG)
    found = specs("tensor", jax.eval_shape(optax.adam(1.0).init, shapes))
    assert found[f"0.mu.{EXPAND}"] == ("tensor",)
    assert found["0.nu.decoder.layers.0.cross_attention.output.weight"] == (None, "tensor")
    assert found["0.mu.embedding.weight"] == found["0.count"] == ()  # 4 does not divide 50,265.
    weight = shapes["encoder"]["layers"][0]["feed_forward"]["contract"]["weight"]
    flat = {EXPAND.replace("expand", "contract"): jax.eval_shape(quantize_rotated, weight)}
    assert list(specs("tensor", flat).values()) == [(None, "tensor"), ()]


def test_a_replaced_child_is_fully_sharded_along_its_longest_axis():
    def build():
        module = jaxbart.nn.EncoderDecoder(CONFIG, rngs=nnx.Rngs(0))
        module.decoder.layers[0].feed_forward.expand = nnx.Linear(1024, 4096, rngs=nnx.Rngs(0))
        return module

    module, kernel = nnx.eval_shape(build), "decoder.layers.0.feed_forward.expand.kernel.value"
    full, tensor = specs("full", module), specs("tensor", module)
    assert full[kernel] == full[f"{EXPAND}.value"] == (None, "data")
    assert (tensor[kernel], tensor[f"{EXPAND}.value"]) == ((), ("tensor",))


def test_heads_that_the_devices_do_not_divide_are_refused():
    with pytest.raises(JaxbartError, match="16 heads among 3 devices"):
        lay_out(CONFIG, "tensor", jax.devices()[:1] * 3)


def test_four_devices_give_one_devices_tokens_and_losses(tmp_path):
    devices = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = python("-m", "tests.four_devices", tmp_path / "model", env=devices)
    assert run.returncode == 0, run.stderr[-3000:]
