from functools import partial

import jax
import numpy as np
import pytest

import jaxbart
from tests.decoding.toy import as_lists
from tests.support import all_tokens, reference

SOURCES = reference("generation.json")["sources"]
LENGTH = max(map(len, SOURCES))
IDS = np.array([ids + [1] * (LENGTH - len(ids)) for ids in SOURCES])
MASK = IDS != 1


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "top_p": 0.9}])
def test_a_padded_batch_inside_jit_equals_the_model(tiny, settings):
    run = partial(jaxbart.generate_tokens, config=tiny.config, options=tiny.options(**settings))
    found = jax.jit(run)(tiny.params, IDS, jax.random.key(7), source_mask=MASK)
    expected = tiny.generate(SOURCES, seed=7, batch_size=4, **settings)
    assert [as_lists(found, index) for index in range(6)] == list(map(all_tokens, expected))


def test_it_maps_over_keys_and_over_parameters(tiny):
    options = tiny.options(do_sample=True, min_length=10)
    run = jax.jit(
        partial(jaxbart.generate_tokens, config=tiny.config, options=options, draft_length=2)
    )
    keys = jax.random.split(jax.random.key(0), 2)
    other = jax.tree.map(lambda x: x * 0.9, tiny.params)
    both = jax.tree.map(lambda *pair: np.stack(pair), tiny.params, other)
    mapped = jax.vmap(run, (0, None, 0))(both, IDS[:2], keys)
    assert np.array_equal(mapped.tokens[0], run(tiny.params, IDS[:2], keys[0]).tokens)
    assert np.array_equal(mapped.tokens[1], run(other, IDS[:2], keys[1]).tokens)
