"""`shard_map`, the policies of `jax.checkpoint` and `jax.export` treat our layers like any."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxbart
from jaxbart import functional as F
from jaxbart.decoding import Options
from tests.support import normal

SIZES = {"d_model": 32, "vocab_size": 40, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ = jaxbart.Config.preset("transformer-tiny", init_std=0.3, **SIZES)
DECODER = replace(jaxbart.Config.preset("modern-tiny", init_std=0.3, **SIZES), encoder_layers=0)
IDS = np.array([[5, 9, 7, 3, 4], [6, 8, 1, 1, 1], [9, 9, 4, 1, 1]])
USUAL = {"decoder_start_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "max_new_tokens": 5}
SEARCHES = {
    "beams and drafts": (SEQ2SEQ, 2, {"num_beams": 2, "no_repeat_ngram_size": 2}),
    "samples": (DECODER, 0, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}),
}


def search_of(name):
    config, drafts, settings = SEARCHES[name]
    options = Options(**USUAL, **settings)
    search = partial(jaxbart.generate_tokens, config=config, options=options, draft_length=drafts)
    return partial(search, key=jax.random.key(1)), F.init(config, jax.random.key(0))


def assert_same(found, expected):
    assert_array_equal(found.tokens, expected.tokens)
    assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)


@pytest.mark.parametrize("name", SEARCHES)
def test_decoding_runs_in_a_default_shard_map_and_exports_for_any_batch_and_length(name):
    search, params = search_of(name)
    expected = jax.jit(search)(params, IDS)
    mesh = jax.make_mesh((1, 1), ("data", "unused"))
    divided = jax.shard_map(search, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(divided)(params, jax.device_put(IDS, P("data"))), expected)

    shape = jax.export.symbolic_shape("batch, length" if name != "samples" else "batch, 5")
    exported = jax.export.export(jax.jit(search))(params, jax.ShapeDtypeStruct(shape, np.int32))
    assert_same(exported.call(params, IDS), expected)


def test_a_gradient_in_a_shard_map_is_that_of_the_whole_batch():
    params, mesh = F.init(SEQ2SEQ, jax.random.key(0)), jax.make_mesh((1,), ("data",))

    def loss(params, ids):
        return jnp.sin(F.forward(params, SEQ2SEQ, ids, ids)).sum()

    def summed(params, ids):
        return jax.grad(lambda params: jax.lax.psum(loss(params, ids), "data"))(params)

    expected = jax.jit(jax.grad(loss))(params, IDS)
    divided = jax.shard_map(summed, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        found = jax.jit(divided)(params, jax.device_put(IDS, P("data")))
    jax.tree.map(partial(assert_allclose, atol=1e-3), found, expected)


@pytest.mark.parametrize(
    "config", [SEQ2SEQ, replace(SEQ2SEQ, position_embedding_type="relative"), DECODER]
)
def test_a_forward_pass_exports_for_any_batch_and_length(config):
    def forward(params, ids):
        return F.forward(params, config, ids if config.has_encoder else None, ids)

    params, shape = F.init(config, jax.random.key(0)), jax.export.symbolic_shape("batch, length")
    exported = jax.export.export(jax.jit(forward))(params, jax.ShapeDtypeStruct(shape, np.int32))
    assert_allclose(exported.call(params, IDS), jax.jit(forward)(params, IDS), atol=1e-4)


def test_a_checkpoints_policy_saves_the_multiplications_that_it_names():
    spec, policies = F.BlockSpec(heads=2), jax.checkpoint_policies
    params, x = F.init_block(jax.random.key(0), 32, 80, spec, std=0.2), normal(0, 3, 5, 32)

    def loss(policy):
        block = jax.checkpoint(lambda params: F.block(params, x, spec)[0], policy=policy)
        return lambda params: jnp.sin(block(params)).sum()

    def saved(policy):
        backward = jax.eval_shape(lambda params: jax.vjp(loss(policy), params)[1], params)
        return {leaf.shape for leaf in jax.tree.leaves(backward)} & {projected, hidden, attended}

    projected, hidden, attended = (3, 5, 96), (3, 5, 80), (3, 2, 5, 16)
    assert saved(policies.nothing_saveable) == set()
    assert saved(policies.dots_with_no_batch_dims_saveable) == {projected, hidden}
    assert saved(policies.dots_saveable) == {projected, hidden, attended}
    found, expected = (jax.jit(jax.grad(loss(x)))(params) for x in (policies.dots_saveable, None))
    jax.tree.map(partial(assert_allclose, atol=1e-4), found, expected)
