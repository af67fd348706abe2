"""Equal blocks are traced once, wherever the model is called."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxbart
from jaxbart import nn, training
from jaxbart.layers.block import Block

IDS = jnp.ones((1, 5), int)
_widths = itertools.count(18)


def forward(module, config):
    jax.jit(lambda module: module(IDS, IDS)).trace(module)


def search(module, config):
    options = jaxbart.decoding.Options(num_beams=2, max_length=4, decoder_start_token_id=0)
    jax.jit(partial(jaxbart.generate_tokens, options=options)).trace(module, IDS)


def train(module, config, remat=False):
    optimizer = optax.sgd(0.1)
    state = training.TrainState.create(module, optimizer, jax.random.key(0))
    batch = training.seq2seq_batch(config, [[5, 6]], [[7, 8]], start_token=0)
    step = partial(training.train_step, config=config, optimizer=optimizer, remat=remat)
    jax.jit(step).trace(state, batch)


@pytest.mark.parametrize("use", [forward, search, train, partial(train, remat=True)])
def test_a_deeper_model_traces_no_more_blocks(tiny, monkeypatch, use):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *x, **y: calls.append(1) or call(*x, **y))

    def blocks_traced(layers):
        width = next(_widths)  # One that JAX has no trace of.
        sizes = {"encoder_layers": layers, "decoder_layers": layers}
        sizes |= {"encoder_ffn_dim": width, "decoder_ffn_dim": width}
        config = dataclasses.replace(tiny.config, **sizes)
        calls.clear()
        use(nn.EncoderDecoder(config, rngs=nnx.Rngs(0)), config)
        return len(calls)

    assert blocks_traced(3) == blocks_traced(1) >= 2
