from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxbart
from jaxbart import functional as F
from jaxbart import nn
from tests.support import TINY, normal, reference

EXPECTED = reference("tiny-bart.npz")
SOURCE, TARGET, MASK = EXPECTED["source"], EXPECTED["target"], EXPECTED["mask"]


def test_the_loaded_module_agrees_with_transformers_under_jit_and_vmap(tiny):
    @jax.jit
    def run(module, *inputs):
        return jax.vmap(lambda s, t, m: module(s, t, source_mask=m))(*inputs)

    assert_allclose(run(tiny.module, SOURCE, TARGET, MASK), EXPECTED["logits"], atol=1e-4)
    encoded = tiny.module.encode(SOURCE, source_mask=MASK)
    assert_allclose(encoded[MASK], EXPECTED["encoder"][-1][MASK], atol=1e-4)


def test_a_random_module_has_the_shapes_of_a_loaded_one(tiny):
    fresh = nn.Bart(tiny.config, rngs=nnx.Rngs(0))
    assert jax.tree.map(jnp.shape, fresh.params) == jax.tree.map(jnp.shape, tiny.params)


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
def test_a_random_module_learns_inside_a_users_jit_and_grad(tiny, positions):
    module = nn.Bart(replace(tiny.config, position_embedding_type=positions), rngs=nnx.Rngs(0))

    def loss(module):
        logits = module(SOURCE, TARGET[:, :-1], source_mask=MASK)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), TARGET[:, 1:, None], -1).mean()

    @jax.jit
    def descend(module):
        value, gradients = jax.value_and_grad(loss)(module)
        return value, jax.tree.map(lambda weight, slope: weight - 0.5 * slope, module, gradients)

    losses = []
    for _ in range(30):
        value, module = descend(module)
        losses.append(value)
    assert losses[-1] < losses[0] / 2


def test_dropout_follows_its_key(tiny):
    def run(seed):
        return tiny.module(SOURCE, TARGET, dropout_key=jax.random.key(seed))

    assert_array_equal(run(0), run(0))
    assert not np.allclose(run(0), run(1))


def test_the_small_modules_compose_into_the_block(tiny):
    layer, x, source = tiny.module.decoder.layers[0], normal(0, 2, 5, 32), normal(1, 2, 7, 32)
    y = layer.self_attention_norm(x + layer.self_attention(x, causal=True))
    y = layer.cross_attention_norm(y + layer.cross_attention(y, source))
    y = layer.feed_forward_norm(y + layer.feed_forward(y))
    assert_allclose(layer(x, source, mask=F.causal_mask(5)), y, atol=1e-5)


def test_changes_to_the_module_show_in_generate():
    model = jaxbart.load(TINY)
    bias = model.module.embedding.bias
    bias[...] = bias[...].at[77].set(1000)
    assert model.generate(["Tide"], max_new_tokens=4)[0].tokens == [0, 77, 77, 2]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_narrow_modules_stay_close(precision):
    logits = jaxbart.load(TINY, precision=precision).module(SOURCE, TARGET, source_mask=MASK)
    assert 0 < np.abs(logits - EXPECTED["logits"]).mean() < 0.1 * EXPECTED["logits"].std()
