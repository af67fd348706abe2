"""A captioner in plain JAX: an encoder-decoder whose source is a picture's patches.

It learns to say in which quarter of a picture a bright spot is. Flax is never imported.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxbart
from jaxbart import functional as F

WORDS = ["<start>", "<end>", "top", "bottom", "left", "right"]
sizes = {"vocab_size": len(WORDS), "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
config = jaxbart.Config.preset("transformer-tiny", source_features=16, dropout=0.0, **sizes)
options = jaxbart.decoding.Options(decoder_start_token_id=0, eos_token_id=1, max_new_tokens=3)
optimizer = optax.adam(3e-3)


def pictures(key, count):
    """Noisy pictures as 4 patches of 16 pixels, and their captions' ids."""
    spot_key, noise_key = jax.random.split(key)
    spot = jax.random.randint(spot_key, (count,), 0, 4)
    noise = 0.2 * jax.random.normal(noise_key, (count, 4, 16))
    captions = jnp.stack([0 * spot, 2 + spot // 2, 4 + spot % 2, 1 + 0 * spot], axis=1)
    return jax.nn.one_hot(spot, 4)[..., None] + noise, captions


def loss(params, key):
    patches, captions = pictures(key, 32)
    logits = F.forward(params, config, patches, captions[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, captions[:, 1:]).mean()


def step(carry, key):
    params, state = carry
    updates, state = optimizer.update(jax.grad(loss)(params, key), state)
    return (optax.apply_updates(params, updates), state), None


params, keys = F.init(config, jax.random.key(0)), jax.random.split(jax.random.key(2), 300)
(params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), keys)
patches, expected = pictures(jax.random.key(1), 8)
caption = jax.jit(lambda *x: jaxbart.generate_tokens(*x, config=config, options=options))
captions = caption(params, patches).tokens[:, 0]
print(*(" ".join(WORDS[id] for id in ids[:-1]) for ids in captions.tolist()), sep="\n")
assert (captions == expected[:, 1:]).all()
assert "flax" not in sys.modules
