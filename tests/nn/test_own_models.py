"""Our layers decode inside a model that is entirely a user's, by public names alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, decoding, nn
from jaxbart import functional as F
from tests.support import normal

MODERN = {"key_value_heads": 2, "rotary": F.Rotary(), "window": 3, "query_key_norm": True}
SPEC = F.BlockSpec(heads=4, **MODERN)
SOURCE, PROMPTS = normal(0, 2, 4, 16), np.array([[5, 6, 7, 8], [9, 3, -1, -1]])
OPTIONS = decoding.Options(
    decoder_start_token_id=0, num_beams=3, num_return_sequences=3, max_new_tokens=7
)


class Own(nnx.Module):
    def __init__(self):
        settings = {"std": 0.3, "rngs": nnx.Rngs(0)}
        self.embedding = nn.Embedding(20, 16, **settings)
        self.attention = nn.SelfAttention(16, 4, **MODERN, **settings)
        self.cross = nn.CrossAttention(16, 4, key_value_heads=2, **settings)
        self.block = nn.Block(16, 32, SPEC, **settings)

    def __call__(self, ids, cache=None):
        x = self.embedding(ids)
        x += self.attention(x, causal=True, cache=cache)
        x += self.cross(x, self.cross.memory(SOURCE))
        return self.embedding.attend(self.block(x, causal=True, cache=cache))


def by_hand(model, attention, block, caches, rows):
    where = {"offset": rows.offset, "positions": rows.positions, "mask": rows.mask}
    x = model.embedding(rows.tokens)
    attended, first = attention(x, cache=caches[0], **where)
    x += attended
    memory = F.project_memory(model.cross.params, SOURCE, heads=2)
    x += F.cross_attention(model.cross.params, x, memory)
    x, second = block(x, cache=caches[1], **where)
    return model.embedding.attend(x), (first, second)


def empty(slots):
    return (F.empty_cache(2, 2, slots, 4),) * 2


def functions(model):
    settings = {"heads": 4, "rotary": F.Rotary(), "window": 3}
    attention = partial(F.self_attention, model.attention.params, **settings)
    return attention, partial(F.block, model.block.params, spec=SPEC)


WAYS = {
    "cached_decoder": lambda model: F.cached_decoder(model, 2),
    "modules": lambda model: (partial(by_hand, model, model.attention, model.block), empty),
    "functions": lambda model: (partial(by_hand, model, *functions(model)), empty),
}
whole_pass = jax.jit(lambda model, ids: jax.nn.log_softmax(model(ids)))


@pytest.mark.parametrize("way", WAYS)
def test_beams_with_rotary_positions_groups_and_windows_equal_one_whole_pass(way):
    def search(model):
        return decoding.generate(*WAYS[way](model), OPTIONS, source=PROMPTS, prompts=PROMPTS)

    found, places = jax.jit(search)(Own()), (PROMPTS >= 0).sum(-1, keepdims=True) + np.arange(7)
    for beam in range(3):
        ids, tokens = np.pad(PROMPTS.clip(0), ((0, 0), (0, 7))), np.asarray(found.tokens[:, beam])
        np.put_along_axis(ids, places, tokens, 1)
        expected = np.asarray(whole_pass(Own(), ids))[[[0], [1]], places - 1, tokens]
        assert_allclose(found.log_probs[:, beam], expected, atol=1e-4)


def test_a_loop_of_ones_own_needs_only_a_cache_and_an_offset():
    block, x, cache = Own().block, normal(1, 2, 6, 16), F.empty_cache(2, 2, 6, 4)

    @jax.jit
    def in_two_parts(block):
        first, filled = block(x[:, :4], cache=cache, offset=0)
        second, _ = block(x[:, 4:], cache=filled, offset=4, causal=True)
        return jnp.concatenate([first, second], 1), block(x, mask=F.causal_mask(6))

    assert_allclose(*in_two_parts(block), atol=1e-4)
    for half in ({"cache": cache}, {"offset": 0}):
        with pytest.raises(JaxbartError, match="and an offset to write at together"):
            block(x, **half)


def extends_twice(ids, cache):
    cache.extend(jnp.zeros((*ids.shape, 4)))
    return cache.extend(jnp.ones((*ids.shape, 4)))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (extends_twice, r"called cache\.extend twice"),
        (lambda ids, cache: cache.extend(jnp.ones((1, 5, 4))), r"not \(1, 5, 4\)"),
        (lambda ids, cache: jax.nn.one_hot(ids, 4), "pass cache=cache on"),
    ],
)
def test_a_misused_cache_is_refused(forward, message):
    with pytest.raises(JaxbartError, match=message):
        F.cached_decoder(forward, 1)[1](8)


def test_layers_that_share_a_cache_may_each_extend_it():
    def layer(ids, cache):
        return cache.extend(jax.nn.one_hot(ids, 4))

    _, make_cache = F.cached_decoder(lambda *x: layer(*x) + layer(*x), 1)
    assert [x.shape for x in jax.tree.leaves(make_cache(8))].count((1, 8, 4)) == 2


@pytest.mark.parametrize("absent", ["encoder_layers", "decoder_layers"])
def test_forward_runs_one_stack_as_its_module_does(absent):
    sizes = {"d_model": 32, "vocab_size": 20, "encoder_layers": 1, "decoder_layers": 1, absent: 0}
    head = "language" if absent == "encoder_layers" else "masked-language"
    config = jaxbart.Config.preset("transformer-tiny", head=head, **sizes)
    module, ids = jaxbart.from_config(config).module, PROMPTS.clip(0)

    @jax.jit
    def both(module):
        found = F.forward(module.params, config, ids, source_mask=ids > 0)
        return found, module(ids, mask=ids > 0)

    assert_allclose(*both(module), atol=1e-5)
    with pytest.raises(JaxbartError, match="one stack"):
        F.forward(module.params, config, ids, ids)


def test_a_hook_for_the_sources_keys_is_used_in_training_and_decoding_alike():
    class Halved(nn.CrossAttention):
        def memory(self, source):
            return super().memory(source / 2)

    sizes = {"d_model": 32, "vocab_size": 20, "encoder_layers": 1, "decoder_layers": 1}
    config, ids = jaxbart.Config.preset("transformer-tiny", **sizes), PROMPTS[:1]
    plain, hooked = (nn.Bart(config, rngs=nnx.Rngs(0)) for _ in range(2))
    for module, kind in ((plain, nn.CrossAttention), (hooked, Halved)):
        module.decoder.layers[0].cross_attention = kind(32, 4, std=0.3, rngs=nnx.Rngs(1))

    @jax.jit
    def run(plain, hooked):
        cache = F.init_decoder_cache(hooked, config, 1, 4, encoder_outputs=hooked.encode(ids))
        stepped, _ = F.decoder_step(hooked, config, cache, ids, 0)
        return stepped, hooked(ids, ids), plain(None, ids, encoder_outputs=plain.encode(ids) / 2)

    *found, expected = run(plain, hooked)
    assert_allclose(found, [expected] * 2, atol=1e-4)
