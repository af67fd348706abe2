from functools import partial

import jax
import numpy as np
import pytest

import jaxbart
from jaxbart.backends.gpu import FusedAttentionBackend
from jaxbart.decoding.plan import make_plan
from jaxbart.engine import programs
from jaxbart.functional.backend import PLAIN
from tests.decoding.toy import as_lists
from tests.support import TINY, all_tokens, reference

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


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("float32", {"num_beams": 4, "no_repeat_ngram_size": 3}),
        ("bfloat16", {"do_sample": True, "top_k": 5, "top_p": 0.9}),
        ("int8", {"decoder_prefix": [0, 5]}),
    ],
)
def test_the_programs_lower_for_accelerators_with_no_call_to_the_host(
    platform, precision, settings
):
    model = jaxbart.load(TINY, precision=precision)
    params, config, options = model.params, model.config, model.options(**settings)
    backend = PLAIN if precision == "float32" else FusedAttentionBackend("xla")
    plan, source = make_plan(options), np.zeros((1, 160), np.int32)

    def serve(params, source):
        state = programs.vacant(params, plan, config=config, seats=2, source_capacity=160)
        encoded = programs.encode_source(params, backend, source, config=config)
        layer = params["decoder"]["layers"][0]["cross_attention"]
        stored = programs.store_source(layer, backend, state.cache.memories[0], 0, source, encoded)
        state = programs.restart(params, backend, plan, state, 0, source, 0, 0, config=config)
        _, found = programs.advance(
            params, backend, plan, state, 99, config=config, passes_per_check=8
        )
        return stored, found

    def pure(params, source):
        key = jax.random.key(0)
        return jaxbart.generate_tokens(params, source, key, config=config, options=options)

    for function in (serve, pure):
        text = jax.export.export(jax.jit(function), platforms=[platform])(
            params, source
        ).mlir_module()
        assert "stablehlo.while" in text
        assert "callback" not in text
        assert "jaxbart_linear" not in text
        if precision == "float32":
            products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
            assert {"HIGHEST" in line for line in products} == {True}
