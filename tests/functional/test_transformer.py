import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import functional as F
from jaxbart.engine.step import empty_layers
from jaxbart.functional.transformer import decode, project_memories
from tests.support import FIXTURES, reference


def first_layers(params, side, count):
    return params | {side: params[side] | {"layers": params[side]["layers"][:count]}}


@pytest.mark.parametrize("name", ["tiny-bart", "tiny-relu"])
def test_every_layer_agrees_with_transformers(name):
    model, expected = jaxbart.load(FIXTURES / name), reference(f"{name}.npz")
    params, config = model.params, model.config
    source, target, mask = expected["source"], expected["target"], expected["mask"]
    for count, hidden in enumerate(expected["encoder"]):
        encoded = F.encode(first_layers(params, "encoder", count), config, source, mask)
        assert_allclose(encoded[mask], hidden[mask], atol=1e-4, rtol=0)
    memories = project_memories(params, config, encoded)
    layout = {"positions": jnp.arange(11), "mask": F.causal_mask(11)}
    for count, hidden in enumerate(expected["decoder"]):
        partial = first_layers(params, "decoder", count)
        decoded, _ = decode(partial, config, target, memories, mask, **layout)
        assert_allclose(decoded, hidden, atol=1e-4, rtol=0)
    logits = F.forward(params, config, source, target, source_mask=mask)
    assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


def test_cached_decoding_equals_the_full_pass(tiny):
    expected, params, config = reference("tiny-bart.npz"), tiny.params, tiny.config
    mask = expected["mask"]
    memories = project_memories(params, config, F.encode(params, config, expected["source"], mask))
    caches = empty_layers(params, config, 3, 16)
    for start, stop in [(0, 4), (4, 5), (5, 6), (6, 10), (10, 11)]:
        hidden, caches = decode(
            params,
            config,
            expected["target"][:, start:stop],
            memories,
            mask,
            positions=jnp.arange(start, stop),
            mask=F.causal_mask(16)[start:stop],
            caches=caches,
            offset=jnp.array([start]),
        )
        assert_allclose(hidden, expected["decoder"][-1][:, start:stop], atol=1e-4)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1, 300]], "id 300, outside"),
        ([[-1]], "id -1, outside"),
        ([[1.0]], "whole-number"),
        ([[]], "is empty"),
        ([[1] * 161], "160 positions"),
    ],
)
def test_bad_ids_are_refused(tiny, ids, message):
    with pytest.raises(jaxbart.JaxbartError, match=message):
        F.forward(tiny.params, tiny.config, np.array(ids), np.array([[2]]))


def test_a_bad_id_under_jit_gives_nan_for_that_input_alone(tiny):
    run = jax.jit(F.forward, static_argnums=1)
    logits = run(tiny.params, tiny.config, np.array([[300], [299]]), np.array([[2], [2]]))
    assert np.isnan(logits).any((1, 2)).tolist() == [True, False]
