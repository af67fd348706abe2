"""Run by test_sharding.py, in a process that has four simulated devices."""

import re
import sys
from functools import partial

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal

import jaxbart
import tests.compiling  # noqa: F401
from benchmarks import deviceless
from jaxbart import functional as F
from jaxbart.backends import operations
from jaxbart.backends.dispatch import use_backend
from jaxbart.backends.gpu import GpuBackend
from jaxbart.backends.plain import PLAIN, Scoring
from jaxbart.decoding import Options
from jaxbart.engine import programs
from jaxbart.functional.masks import Mask
from jaxbart.functional.params import parameter_shapes
from jaxbart.sharding import lay_out
from jaxbart.tasks.base import passes
from jaxbart.training import TrainState, seq2seq_batch, train_step
from tests.support import same_params

SIZES = {"vocab_size": 40, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
CONFIG = jaxbart.Config.preset("transformer-tiny", attention_dropout=0.1, **SIZES)
RANDOM = np.random.default_rng(0)
PARAMS = jax.tree.map(
    lambda x: np.float32(RANDOM.normal(0, 0.3, x.shape)), parameter_shapes(CONFIG)
)
MODEL = jaxbart.from_module(jaxbart.nn.EncoderDecoder.from_params(CONFIG, jax.device_put(PARAMS)))
IDS = np.random.default_rng(0).integers(40, size=(4, 6))
SETTINGS = {"num_beams": 2, "max_new_tokens": 5, "no_repeat_ngram_size": 1}
OPTIONS = Options(decoder_start_token_id=0, **SETTINGS)
generate = jax.jit(partial(jaxbart.generate_tokens, config=CONFIG, options=OPTIONS))
TOKENS = np.asarray(generate(PARAMS, IDS).tokens)[:, 0]
assert len(np.unique(TOKENS, axis=0)) > 1


def generating(folder):
    MODEL.save(folder)
    model = jaxbart.load(folder, sharding="tensor")
    caches, advance = [], programs.advance

    def note_caches(flat, state, *arguments, **settings):
        stored = jax.tree.leaves([state.cache.own, state.cache.memories])
        caches.extend(x for x in stored if x.ndim == 4)
        assert {x.addressable_shards[0].data.shape[1] for x in caches[-4:]} == {1}
        return advance(flat, state, *arguments, **settings)

    programs.advance, note_caches.prepare = note_caches, advance.prepare
    results = model.generate(IDS.tolist(), batch_size=2, **SETTINGS)
    assert_array_equal([result.tokens for result in results], TOKENS)
    assert caches
    assert len(advance.prepared) == 1


def two_groups(folder):
    """Tensor and data sharding together, on int8 weights, which have a scale for each row."""
    loaded = [
        jaxbart.load(folder, precision="int8", **settings)
        for settings in ({}, {"sharding": "tensor", "tensor_devices": 2})
    ]
    replicas, ids = loaded[1]._runtime.replicas(), RANDOM.integers(40, size=(4, 40)).tolist()
    held = [{x.id for x in replica.flat.arrays[0].devices()} for replica in replicas]
    assert held == [{0, 1}, {2, 3}]
    with use_backend(PLAIN):
        whole, divided = (x.embed(ids, batch_size=2, pooling="mean") for x in loaded)
    assert_allclose(divided, whole, atol=0.03)
    assert same_params(*(x.params for x in loaded))


def one_pass_tasks():
    devices, read = [], passes._read

    def note_device(*arguments, **settings):
        rows = read(*arguments, **settings)
        devices.extend(rows.devices())
        return rows

    passes._read = note_device
    ids = RANDOM.integers(40, size=(4, 40))  # Too long to share a row.
    found = MODEL.embed(ids.tolist(), batch_size=1, pooling="mean")
    assert set(devices) == set(jax.devices())
    assert_allclose(
        found, jax.jit(F.encode, static_argnums=1)(PARAMS, CONFIG, ids).mean(1), atol=1e-4
    )


def kernels_on_each_device():
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2)
    x, mask = np.float32(RANDOM.normal(size=(4, 2, 6, 8))), Mask(allowed=IDS[:, None] > 9)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data", "tensor")))
    scoring = Scoring(8**-0.5, precision="bfloat16")
    attend = jax.jit(partial(operations.attention, scoring=scoring))
    with use_backend(GpuBackend(implementation="xla")):
        found = attend(placed, placed, placed, mask)
    assert_allclose(found, PLAIN.attention(x, x, x, mask, scoring), atol=0.03)
    with deviceless.as_if_on("gpu"):
        text = attend.trace(placed, placed, placed, mask).lower(lowering_platforms=("cuda",))
    assert re.search(r"__cudnn.*tensor<2x6x1x8xbf16>", text.as_text())


def explicit_axes():
    forward = jax.jit(F.forward, static_argnums=1)
    expected = forward(PARAMS, CONFIG, IDS, IDS)
    mesh = jax.make_mesh((2, 2), ("data", "tensor"))
    specs = lay_out(CONFIG, "tensor").shardings(PARAMS)
    params = jax.device_put(PARAMS, jax.tree.map(lambda x: jax.NamedSharding(mesh, x.spec), specs))
    ids = jax.device_put(IDS, jax.NamedSharding(mesh, jax.P("data")))
    assert_allclose(F.forward(params, CONFIG, ids, ids), expected, atol=1e-3)
    with jax.set_mesh(mesh):
        logits = jax.jit(lambda module: module(ids, ids))(
            jaxbart.nn.EncoderDecoder.from_params(CONFIG, params)
        )
        assert_allclose(logits, expected, atol=1e-3)
        assert jax.typeof(logits).sharding.spec[0] == "data"
        assert_array_equal(np.asarray(generate(params, ids).tokens)[:, 0], TOKENS)
        batch = jax.device_put(seq2seq_batch(CONFIG, IDS, IDS, 0), jax.P("data"))
        optimizer = optax.adamw(0.1)
        state = TrainState.create(params, optimizer, jax.random.key(0))
        jax.eval_shape(partial(train_step, config=CONFIG, optimizer=optimizer), state, batch)
        whole = jaxbart.nn.EncoderDecoder.from_params(CONFIG, jax.device_put(PARAMS, jax.P()))
        vectors = jax.eval_shape(lambda x: whole.encoder.layers[0](whole.embedding(x)), ids)
        assert vectors.sharding.spec[0] == "data"


one_pass_tasks()
kernels_on_each_device()
generating(sys.argv[1])
two_groups(sys.argv[1])
explicit_axes()
