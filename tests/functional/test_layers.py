import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from jaxbart import functional as F
from tests.support import normal

SPEC = F.BlockSpec(heads=4)


def test_sinusoids_alternate_as_in_the_paper():
    expected = [f(7 / 10000 ** (i / 6)) for i in (0, 2, 4) for f in (math.sin, math.cos)]
    assert_allclose(F.sinusoidal_positions(jnp.array(7), 6), expected, atol=1e-6)


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = jnp.ones(100_000)
    dropped = F.dropout(x, 0.25, jax.random.key(0))
    assert_allclose([(dropped == 0).mean(), dropped.mean()], [0.25, 1], atol=0.01)
    assert F.dropout(x, 0.25, None) is x


def test_an_id_outside_the_table_gives_nan_and_not_another_row():
    table = jnp.asarray(normal(0, 4, 3))
    for weight in (table, F.quantize(table)):
        rows = F.embed(weight, jnp.array([3, 4, -1]))
        assert np.isnan(rows).all(-1).tolist() == [False, True, True]


@given(st.integers(0, 10**6))
def test_int8_is_close_and_rows_do_not_affect_each_other(seed):
    weight, x = normal(seed, 24, 64), jnp.asarray(normal(seed + 1, 3, 64))
    params = {"weight": F.quantize(jnp.asarray(weight)), "bias": jnp.ones(24)}
    y = F.linear(params, x)
    assert_allclose(y, x @ weight.T + 1, atol=0.5)
    assert_array_equal(F.linear(params, x.at[1:].multiply(1000))[0], y[0])


def test_without_positions_permuting_the_input_permutes_the_output(tiny):
    params = tiny.params["encoder"]["layers"][0]
    x, order = normal(0, 9, 32), np.random.default_rng(0).permutation(9)
    assert_allclose(
        F.block(params, x[order], SPEC)[0], F.block(params, x, SPEC)[0][order], atol=1e-5
    )


def test_a_block_works_under_jit_vmap_and_grad(tiny):
    params, x = tiny.params["encoder"]["layers"][0], normal(0, 2, 5, 32)

    def run(x):
        return F.block(params, x, SPEC, mask=F.causal_mask(5))[0]

    assert_allclose(jax.jit(jax.vmap(run))(x), run(x), atol=1e-5)
    check_grads(jax.jit(run), (x,), order=1, eps=1e-3, atol=2e-2, rtol=2e-2)


def test_each_input_writes_to_the_cache_at_its_own_offset():
    new = F.KeyValues(*jnp.ones((2, 2, 1, 2, 1)))
    cache = F.append_to_cache(F.empty_cache(2, 1, 5, 1), new, jnp.array([0, 3]))
    assert_array_equal(cache.value[:, 0, :, 0], [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])


def test_blocks_scan_in_the_type_that_they_are_asked_for():
    keys, x = jax.random.split(jax.random.key(0), 3), jnp.bfloat16(normal(0, 2, 5, 32))
    stacked = jax.vmap(lambda key: F.init_block(key, 32, 64, SPEC, std=0.2))(keys)

    def run(x):
        return jax.lax.scan(lambda x, one: F.block(one, x, SPEC, dtype=x.dtype), x, stacked)[0]

    assert run(x).dtype == jnp.bfloat16
    assert_allclose(jnp.float32(run(x)), run(jnp.float32(x)), atol=0.3)


def test_random_parameters_have_the_shapes_and_spread_that_the_config_gives(tiny):
    params = F.init(tiny.config, jax.random.key(0))
    assert jax.tree.map(jnp.shape, params) == jax.tree.map(jnp.shape, tiny.params)
    first, second = params["encoder"]["layers"][:2]
    weight = first["feed_forward"]["expand"]["weight"]
    assert_allclose(weight.std(), tiny.config.init_std, rtol=0.1)
    assert not np.allclose(weight, second["feed_forward"]["expand"]["weight"])
    assert_array_equal(first["feed_forward_norm"]["scale"], 1)
    assert_array_equal(first["feed_forward_norm"]["bias"], 0)


def test_single_blocks_have_initialisers():
    key, x = jax.random.key(0), normal(0, 5, 32)
    cross = F.init_cross_attention(key, 32)
    outputs = [
        F.self_attention(F.init_self_attention(key, 32), x, heads=4),
        F.cross_attention(cross, x, F.project_memory(cross, x, heads=4)),
        F.feed_forward(F.init_feed_forward(key, 32, 64, gated=True), x),
    ]
    assert all(y.shape == x.shape and y.any() for y in outputs)
