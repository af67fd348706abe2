from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh

import jaxbart
from jaxbart import JaxbartError
from jaxbart.functional.int8 import quantize_rotated
from jaxbart.functional.params import parameter_shapes
from jaxbart.layers.attention import split_fused
from jaxbart.layers.head_order import HeadOrder
from jaxbart.sharding import Layout, lay_out
from tests.support import FOUR_DEVICES, python, same_params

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


@dataclass(frozen=True)
class Gpu:
    """As JAX reports the GPUs of a cluster, where each host is a slice of its own."""

    id: int
    process_index: int
    slice_index: int
    platform = "gpu"
    device_kind = "NVIDIA H100"
    client = None


def hosts_in_mesh(hosts, *settings):
    """Ids alternate between the hosts, so that sorting by id would mix them."""
    gpus = [Gpu(n * len(hosts) + i, i, i) for i, count in enumerate(hosts) for n in range(count)]
    mesh = lay_out(CONFIG, settings[0], gpus, *settings[1:]).mesh
    return [[gpu.process_index for gpu in group] for group in mesh.devices]


def test_hosts_in_different_slices_form_a_mesh_whose_tensor_axis_stays_within_a_host():
    assert hosts_in_mesh([2, 2], "data") == hosts_in_mesh([2, 2], "full") == [[0], [0], [1], [1]]
    assert hosts_in_mesh([4, 4], "tensor") == [[0] * 4, [1] * 4]
    assert hosts_in_mesh([4, 2], "tensor", 2) == [[0, 0], [0, 0], [1, 1]]
    for settings, message in [
        (("tensor", 8), "Groups of 8 devices do not fit a host that has 4"),
        (("tensor", 0), "tensor_devices must be a whole number"),
        (("full", 2), "sharding must be tensor"),
    ]:
        with pytest.raises(JaxbartError, match=message):
            hosts_in_mesh([4, 4], *settings)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4), st.integers(1, 3))
def test_interleaving_gives_each_device_its_own_heads(shards, groups_each, group_size, width):
    keys, path = shards * groups_each * width, "decoder.layers.3.self_attention.query_key_value"
    parts = (keys * group_size, keys, keys)
    order, rows = HeadOrder(shards, ((path, parts),)), np.arange(sum(parts))
    adapter = path.replace(".", "-")
    state = {"mu": {f"{path}.bias": rows, adapter: {"up": rows, "down": rows}}}
    found = order.interleave(state)["mu"]
    stored = np.split(rows, np.cumsum(parts[:2]))
    for index, share in enumerate(np.split(found[f"{path}.bias"], shards)):
        assert share.tolist() == [x for part in stored for x in np.split(part, shards)[index]]
    assert np.concatenate(split_fused(found[adapter]["up"], parts, shards)).tolist() == list(rows)
    assert found[adapter]["down"] is rows
    assert same_params(order.restore({"mu": found}), state)


def test_each_kind_of_sharding_compiles_to_the_fewest_collectives_and_trains_alike():
    run = python("-m", "tests.collectives", env=FOUR_DEVICES)
    assert run.returncode == 0, run.stderr[-3000:]


def test_four_devices_give_one_devices_tokens(tmp_path):
    run = python("-m", "tests.four_devices", tmp_path / "model", env=FOUR_DEVICES)
    assert run.returncode == 0, run.stderr[-3000:]
