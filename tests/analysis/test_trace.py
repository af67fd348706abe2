import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxbart import Config
from jaxbart.analysis.costs import estimate_costs
from jaxbart.backends.dispatch import use_backend
from jaxbart.backends.plain import Backend
from jaxbart.decoding import Rows
from jaxbart.functional import init_decoder_cache
from jaxbart.functional.params import parameter_shapes
from jaxbart.layers.context import Context
from jaxbart.layers.decoder import decode
from jaxbart.layers.tokens import Tokens
from jaxbart.layers.transformer import Transformer
from tests.support import family, reference

SOURCE, TARGET = reference("families/families.json")["pairs"][0]


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_attention_and_hidden_states_are_those_of_transformers(name):
    trace, expected = family(name).trace(SOURCE, TARGET), reference(f"families/{name}.npz")
    queries = {"encoder": len(trace.tokens["encoder"]), "decoder": 12}
    for kind, theirs in {"encoder": "encoder", "causal": "decoder", "cross": "cross"}.items():
        ours = trace.attention[kind][:, :, :12]
        assert_allclose(
            ours,
            expected[f"{theirs}_attentions"][:, :, : ours.shape[2], : ours.shape[3]],
            atol=1e-5,
        )
    for side, count in queries.items():
        ours = trace.hidden_states[side][:, :count]
        assert_allclose(ours, expected[f"{side}_hidden_states"][:, :count], atol=1e-4)


@pytest.mark.parametrize("name", ["bart", "gpt2"])
def test_without_a_target_the_steps_are_those_that_decoding_took(name):
    trace, [result] = (
        family(name).trace(SOURCE, max_new_tokens=5),
        family(name).generate(SOURCE, max_new_tokens=5),
    )
    assert trace.output == result.text
    assert_allclose(np.log([x.probability for x in trace.steps]), result.log_probs, atol=1e-4)
    assert trace.steps[0].candidates[0] == trace.steps[0][:2]


def test_an_encoder_has_one_kind_of_attention_and_no_steps():
    trace = family("bert").trace(SOURCE)
    assert (list(trace.attention), trace.steps, trace.tokens["encoder"][0]) == (
        ["encoder"],
        [],
        "[CLS]",
    )


@pytest.mark.parametrize(
    "preset", ["bart-base", "transformer-tiny", "gpt2", "t5-small", "bert-base"]
)
@pytest.mark.parametrize(("batch", "source", "target", "beams"), [(2, 512, 128, 4), (1, 16, 16, 1)])
def test_costs_are_within_a_twentieth_of_xlas_own(preset, batch, source, target, beams):
    config = Config.preset(preset)
    params, costs = (
        parameter_shapes(config),
        estimate_costs(config, "float32", batch, source, target, beams),
    )

    def shaped(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    def forward(params, *ids):
        sides = [None if x is None else Tokens.padded(config, x) for x in ids]
        return Transformer(params, config).predict(*sides, None)

    def flops(function, *arguments):
        with use_backend(Backend(block=2**20)):
            return jax.jit(function).lower(*arguments).cost_analysis()["flops"]

    def size(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    sides = (
        shaped(source) if config.has_encoder else None,
        shaped(target) if config.has_decoder else None,
    )
    assert costs.forward_flops == pytest.approx(flops(forward, params, *sides), rel=0.05)
    assert costs.weight_bytes == size(params)
    if config.has_decoder:
        slots, mask = beams * target, shaped(source, dtype=bool)
        encoded = shaped(source, config.d_model, dtype="float32") if config.has_encoder else None
        cache = jax.eval_shape(
            lambda p, x: init_decoder_cache(p, config, len(mask), slots, encoder_outputs=x),
            params,
            encoded,
        )
        rows = Rows(
            shaped(beams),
            shaped(beams),
            shaped(beams, slots, dtype=bool),
            shaped(),
            shaped(beams, dtype=bool),
        )
        measured = flops(
            lambda p, *x: decode(Transformer(p, config), Context(), *x), params, cache, rows
        )
        assert costs.decode_step_flops == pytest.approx(measured, rel=0.05)
        assert costs.cache_bytes == size(cache[:3]) - size(cache.own["positions"])
