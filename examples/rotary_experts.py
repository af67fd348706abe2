"""A small BART with rotary positions and a mixture of experts, trained to swap two words."""

import itertools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jaxbart
from jaxbart import nn, training


class RotaryAttention(nn.SelfAttention):
    def apply_positions(self, query, key, positions):
        half = query.shape[-1] // 2
        angles = positions[..., None, :, None] * 10000 ** (-jnp.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        halves = (jnp.split(x, 2, axis=-1) for x in (query, key))
        return [jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves]


class Experts(nnx.Module):
    def __init__(self, width, count, rngs):
        self.router = nnx.Linear(width, count, rngs=rngs)
        self.experts = nnx.List(nn.FeedForward(width, 2 * width, rngs=rngs) for _ in range(count))

    def __call__(self, x):
        shares = jax.nn.softmax(self.router(x))
        shares *= shares == shares.max(-1, keepdims=True)  # Each token goes to its best expert.
        return sum(shares[..., i, None] * expert(x) for i, expert in enumerate(self.experts))


sizes = {"d_model": 64, "vocab_size": 300, "encoder_layers": 1, "decoder_layers": 1}
changes = {"position_embedding_type": "none", "dropout": 0.0}
config = jaxbart.Config.preset("transformer-tiny", **sizes, **changes)
module = nn.Bart(config, rngs=(rngs := nnx.Rngs(0)))
for block in [*module.encoder.layers, *module.decoder.layers]:
    block.self_attention = RotaryAttention(64, heads=4, std=0.1, rngs=rngs)
    block.feed_forward = Experts(64, count=2, rngs=rngs)

with tempfile.TemporaryDirectory() as folder:
    lines = itertools.permutations(["red", "green", "blue", "grey"], 2)
    rows = [json.dumps({"source": " ".join(x), "target": " ".join(x[::-1])}) for x in lines]
    Path(folder, "rows.jsonl").write_text("\n".join(rows))
    settings = {"steps": 200, "learning_rate": 3e-3, "batch_tokens": 64}
    recipe = training.Recipe(train=f"{folder}/rows.jsonl", out=f"{folder}/run", **settings)
    model = jaxbart.load(training.train(recipe, module=module), module=module)

[result] = model.generate("red green", num_beams=3)
print(result.text)
source, target = model.tokenize("red green"), [*model.options().prompt, *result.tokens]
uncached = jax.nn.log_softmax(jax.jit(nn.Bart.__call__)(module, *map(jnp.array, (source, target))))
expected = uncached[jnp.arange(len(result.tokens)), jnp.array(result.tokens)]
assert jnp.allclose(jnp.array(result.log_probs), expected, atol=1e-4)
