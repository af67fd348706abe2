"""A minGRU (Feng et al. 2024) in place of a decoder's self-attention, trained to swap two words.

Its state has a fixed size, so a decoding step does not slow as the output grows:

    jaxbart bench modern-tiny --module stock --module examples/recurrent.py:build \
        --length 16 --output-length 64,1000 --batch-size 8 --rounds 9
"""

import itertools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jaxbart
from jaxbart import functional as F
from jaxbart import nn, training


def compose(earlier, later):
    """Each stands for h -> keep * h + add, and so does the one after the other."""
    (keep, add), (then_keep, then_add) = earlier, later
    return keep * then_keep, add * then_keep + then_add


class MinGRU(nnx.Module):
    """h = (1 - z) * h + z * candidate, where z and the candidate depend on the token alone."""

    def __init__(self, width, rngs):
        self.gate_and_candidate = nn.Linear(width, 2 * width, std=width**-0.5, rngs=rngs)
        self.output = nn.Linear(width, width, std=width**-0.5, rngs=rngs)

    def __call__(self, x, **context):
        gate, candidate = jnp.split(self.gate_and_candidate(x), 2, axis=-1)
        z, unchanged = jax.nn.sigmoid(gate), (jnp.ones(x.shape[-1]), jnp.zeros(x.shape[-1]))
        _, h = F.recurrence(compose, unchanged, (1 - z, z * candidate), associative=True, **context)
        return self.output(h)


def build(config):
    """The model that `config` describes, with a minGRU for each self-attention of its decoder."""
    kind = nn.EncoderDecoder if config.has_encoder else nn.DecoderOnly
    module = kind(config, rngs=(rngs := nnx.Rngs(0)))
    for block in module.decoder.layers:
        block.self_attention = MinGRU(config.d_model, rngs)
    return module


def main():
    sizes = {"d_model": 64, "vocab_size": 300, "encoder_layers": 1, "decoder_layers": 1}
    module = build(jaxbart.Config.preset("modern-tiny", dropout=0.0, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        lines = itertools.permutations(["red", "green", "blue", "grey"], 2)
        rows = [json.dumps({"source": " ".join(x), "target": " ".join(x[::-1])}) for x in lines]
        Path(folder, "rows.jsonl").write_text("\n".join(rows * 20))
        settings = {"steps": 200, "learning_rate": 3e-3, "batch_tokens": 64}
        recipe = training.Recipe(train=f"{folder}/rows.jsonl", out=f"{folder}/run", **settings)
        model = jaxbart.load(training.train(recipe, module=module), module=build)
    [result] = model.generate("red green", num_beams=3)
    print(result.text)


if __name__ == "__main__":
    main()
