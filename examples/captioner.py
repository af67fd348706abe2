"""A captioner in plain JAX: an image encoder of our own, under jaxbart's decoder.

It learns to say in which quarter of a picture a bright spot is. Flax is never imported.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxbart
from jaxbart import functional as F

WORDS = ["<start>", "<end>", "top", "bottom", "left", "right"]
config = jaxbart.Config.preset(
    "transformer-tiny", vocab_size=len(WORDS), d_model=32, decoder_layers=1, dropout=0.0
)


def pictures(key, count):
    """Noisy pictures as 4 patches of 16 pixels, and their captions' ids."""
    spot_key, noise_key = jax.random.split(key)
    spot = jax.random.randint(spot_key, (count,), 0, 4)
    patches = jax.nn.one_hot(spot, 4)[..., None] + 0.2 * jax.random.normal(
        noise_key, (count, 4, 16)
    )
    return patches, jnp.stack([0 * spot, 2 + spot // 2, 4 + spot % 2, 1 + 0 * spot], axis=1)


def see(vision, patches):
    return jnp.tanh(patches @ vision["pixels"] + vision["places"])


def loss(params, key):
    patches, captions = pictures(key, 32)
    seen = see(params["vision"], patches)
    logits = F.forward(params["text"], config, None, captions[:, :-1], encoder_outputs=seen)
    return optax.softmax_cross_entropy_with_integer_labels(logits, captions[:, 1:]).mean()


@jax.jit
def train(key):
    text_key, pixels_key, places_key, data_key = jax.random.split(key, 4)
    text = F.init(config, text_key)
    del text["encoder"]
    vision = {
        "pixels": 0.25 * jax.random.normal(pixels_key, (16, 32)),
        "places": jax.random.normal(places_key, (4, 32)),
    }
    params, optimizer = {"text": text, "vision": vision}, optax.adam(3e-3)

    def step(carry, key):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    start = (params, optimizer.init(params))
    return jax.lax.scan(step, start, jax.random.split(data_key, 200))[0][0]


@jax.jit
def caption(params, patches):
    options = jaxbart.decoding.Options(decoder_start_token_id=0, eos_token_id=1, max_new_tokens=3)
    seen = see(params["vision"], patches)
    found = jaxbart.generate_tokens(
        params["text"], None, config=config, options=options, encoder_outputs=seen
    )
    return found.tokens[:, 0]


patches, expected = pictures(jax.random.key(1), 8)
captions = caption(train(jax.random.key(0)), patches)
print(*(" ".join(WORDS[id] for id in ids[:-1]) for ids in captions.tolist()), sep="\n")
assert (captions == expected[:, 1:]).all()
assert "flax" not in sys.modules
