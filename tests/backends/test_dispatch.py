"""The kernels serve a caller's own transformations, and gradients are those of plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import functional as F
from jaxbart.backends.cpu import has_kernels
from jaxbart.decoding import Options
from jaxbart.layers.transformer import Transformer
from tests.support import FAMILIES, family, normal

SPEC = F.BlockSpec(heads=2, key_value_heads=1, attention_soft_cap=2.0, norm_placement="pre")
PARAMS, X = F.init_block(jax.random.key(0), 32, 64, SPEC, std=0.2), normal(0, 2, 5, 32)
needs_kernels = pytest.mark.skipif(not has_kernels(), reason="the kernels cannot run here")


def ours(params, x):
    return F.block(params, x, SPEC, mask=F.causal_mask(5))[0]


def plain(params, x):
    """The same block from the equations alone, which never reach `dispatch`."""
    attention, network = params["self_attention"], params["feed_forward"]
    stacked = F.linear(attention["query_key_value"], F.layer_norm(params["self_attention_norm"], x))
    heads = stacked.reshape(*x.shape[:-1], 4, 16).swapaxes(-2, -3)
    mixed = F.grouped_query_attention(*jnp.split(heads, [2, 3], -3), F.causal_mask(5), cap=2.0)
    x += F.linear(attention["output"], mixed.swapaxes(-2, -3).reshape(x.shape))
    hidden = F.linear(network["expand"], F.layer_norm(params["feed_forward_norm"], x))
    return x + F.linear(network["contract"], jax.nn.gelu(hidden, approximate=False))


def loss(f):
    return lambda params, x: jnp.sin(f(params, x)).sum()


def scanned(f):
    return lambda params, x: jax.lax.scan(lambda x, _: (f(params, x), None), x, length=2)[0]


def stacked(params):
    return jax.tree.map(lambda x: jnp.stack([x, 0.5 * x]), params)


WITH_KERNELS = {
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "grad of scan": lambda f: jax.grad(loss(scanned(f)), (0, 1)),
    "grad of vmap of checkpoint": lambda f: jax.grad(loss(jax.vmap(jax.checkpoint(f), (None, 0)))),
    "gradients by example": lambda f: jax.vmap(jax.grad(loss(f)), (None, 0)),
    "jvp": lambda f: lambda *inputs: jax.jvp(f, inputs, inputs),
    "hessian": lambda f: lambda *inputs: jax.jvp(jax.grad(loss(f), 1), inputs, inputs),
}
TRANSFORMS = WITH_KERNELS | {
    "ensemble": lambda f: lambda params, x: jax.vmap(f, (0, None))(stacked(params), x),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f), 1)), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_block_equals_the_plain_form(name):
    lowered = jax.jit(TRANSFORMS[name](ours)).lower(PARAMS, jnp.asarray(X))
    found, expected = lowered.compile()(PARAMS, X), jax.jit(TRANSFORMS[name](plain))(PARAMS, X)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(a, b, atol=1e-4 * abs(b).max())
    if name in WITH_KERNELS and has_kernels():
        assert all(f"@jaxbart_{x}" in lowered.as_text() for x in ("linear", "attention"))


def test_a_block_runs_with_jit_disabled_and_exports_without_the_kernels():
    with jax.disable_jit():
        found = ours(PARAMS, X)
    assert_allclose(jax.export.export(jax.jit(ours))(PARAMS, X).call(PARAMS, X), found, atol=1e-4)


@needs_kernels
@pytest.mark.parametrize("name", sorted(x.name for x in FAMILIES.iterdir() if x.is_dir()))
def test_every_family_leaves_no_attention_to_xla(name):
    config, ids = family(name).config, np.ones((1, 4), np.int32)
    tokens = jaxbart.layers.tokens.Tokens.padded(config, ids)

    def run(params):
        if config.head == "language":
            return jaxbart.generate_tokens(
                params, ids, config=config, options=Options(decoder_start_token_id=0)
            )
        sides = (tokens if has else None for has in (config.has_encoder, config.has_decoder))
        model = Transformer(params, config)
        return model.final_states(*sides, model.new_context())

    text = jax.jit(run).lower(family(name).params).as_text()
    assert "@jaxbart_attention" in text
    assert "batching_dims = [0, 1" not in text
