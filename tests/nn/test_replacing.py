"""A replaced child is used by the forward pass, by cached beam search and by training."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, nn, training
from jaxbart import functional as F
from tests.support import TINY, family, normal, same_params

WIDTH = 32
CONFIG = jaxbart.Config.preset(
    "transformer-tiny",
    d_model=WIDTH,
    vocab_size=40,
    encoder_layers=1,
    decoder_layers=1,
    max_position_embeddings=32,
    dropout=0.0,
    init_std=0.3,
)
SOURCE, TARGET = np.array([[5, 9, 7, 3]]), np.array([[0, 4, 8]])
SEARCH = {"num_beams": 2, "max_new_tokens": 6}


class Knob(nnx.Param):
    """Marks the parameter that a replacement brings."""


class Turned(nnx.Module):
    """Any module with the same call: it passes everything on, and scales some features."""

    def __init__(self, inner):
        self.inner, self.knob = inner, Knob(jnp.linspace(-1.0, 2.0, WIDTH))

    def __call__(self, *inputs, **context):
        return self.inner(*inputs, **context) * self.knob[...]


class RunningMean(nnx.Module):
    """Attention that knows nothing of caches, and counts positions for itself."""

    def __init__(self, _):
        self.knob = Knob(jnp.float32(1))

    def __call__(self, x, mask, **_):
        weights = mask * (1 + jnp.arange(x.shape[-2]))
        return self.knob[...] * weights @ x / jnp.maximum(weights.sum(-1, keepdims=True), 1)


class ReleasedBlock(Turned):
    """With only the arguments that a block had in the first release."""

    def __call__(self, x, source=None, *, mask=None, memory_mask=None, dropout_key=None):
        return super().__call__(x, source, mask=mask, memory_mask=memory_mask)


class ScaledSource(nn.CrossAttention):
    def __init__(self, _):
        super().__init__(WIDTH, 4, std=0.3, rngs=nnx.Rngs(1))
        self.knob = Knob(2.0)

    def __call__(self, x, source, **context):
        return super().__call__(x, self.knob.get_value() * source, **context)


def lora(linear):
    settings = {"b_initializer": nnx.initializers.normal(0.3), "lora_param_type": Knob}
    return nnx.LoRA(WIDTH, 2, 3 * WIDTH, base_module=linear, rngs=nnx.Rngs(1), **settings)


def layer(module):
    return module.decoder.layers[0]


REPLACEMENTS = {
    "self-attention": (layer, "self_attention", Turned),
    "self-attention with no cache": (layer, "self_attention", RunningMean),
    "cross-attention": (layer, "cross_attention", ScaledSource),
    "feed-forward": (lambda module: module.encoder.layers[0], "feed_forward", Turned),
    "norm": (layer, "feed_forward_norm", Turned),
    "linear": (lambda module: layer(module).self_attention, "query_key_value", lora),
    "embedding": (lambda module: module, "embedding", Turned),
    "block": (lambda module: module.decoder.layers, "0", ReleasedBlock),
    "decoder": (lambda module: module, "decoder", Turned),
}


@pytest.fixture(scope="module")
def stock():
    return jaxbart.from_config(CONFIG)


@jax.jit
def forward(module, target=TARGET):
    return jax.nn.log_softmax(module(SOURCE, target))[0]


# These share a model, since compiling one takes seconds. Each has a knob that shows it alone.
TOGETHER = ["linear", "self-attention", "cross-attention", "feed-forward", "norm", "embedding"]
GROUPS = [TOGETHER, ["self-attention with no cache", "decoder"], ["block"]]


def replaced(stock, *kinds):
    module = nnx.clone(stock.module)
    for parent, name, make in map(REPLACEMENTS.get, kinds):
        setattr(parent(module), name, make(getattr(parent(module), name)))
    return module


@pytest.mark.filterwarnings("ignore:.* stores nothing in its cache")
@pytest.mark.parametrize("kinds", GROUPS, ids=", ".join)
def test_a_replaced_child_shows_in_forward_generate_and_train(stock, kinds):
    assert not any(replaced(stock, kind).has_stock_layers for kind in kinds)
    module = replaced(stock, *kinds)
    [before], [after] = (x.generate(SOURCE, **SEARCH) for x in (stock, jaxbart.from_module(module)))
    assert abs(after.score - before.score) > 0.01

    target = np.array([[0, *after.tokens[:-1]]])
    uncached = forward(module, target)
    assert abs(uncached - forward(stock.module, target)).max() > 0.01
    assert_allclose(after.log_probs, uncached[np.arange(6), after.tokens], atol=1e-4)

    optimizer = optax.sgd(1.0)
    state = training.TrainState.create(module, optimizer, jax.random.key(0))
    batch = training.seq2seq_batch(CONFIG, SOURCE.tolist(), [after.tokens], 0)
    step = jax.jit(partial(training.train_step, config=CONFIG, optimizer=optimizer))
    state, metrics = step(state, batch)
    assert metrics["loss"] == pytest.approx(-after.score / 6, abs=1e-4)
    knobs = [jax.tree.leaves(nnx.state(x, Knob)) for x in (state.params, module)]
    assert len(knobs[0]) >= len(kinds)
    assert not any(map(np.array_equal, *knobs))  # So each child is in the loss, and in the score.


def test_edits_through_the_models_module_show_in_every_task_and_can_be_undone():
    model, pair = jaxbart.load(TINY), ("Tide", "The tide")

    def answers():
        return model.score([pair])[0].score, model.embed(["Tide"])[0, 0]

    before, feed_forward = answers(), model.module.encoder.layers[0].feed_forward
    feed_forward.activation = "relu"
    assert not np.isclose(answers(), before).any()
    assert isinstance(model.params, nn.Bart)
    feed_forward.activation = "gelu"
    assert answers() == before
    assert isinstance(model.params, dict)


def test_weights_that_were_not_changed_keep_their_compact_form(tiny, tmp_path):
    rounded = jax.tree.map(lambda x: x.astype("float16").astype("float32"), tiny.params)
    jaxbart.from_module(nn.Bart.from_params(tiny.config, rounded), like=tiny).save(tmp_path / "m")
    model = jaxbart.load(tmp_path / "m")

    def stored():
        return model._runtime.replicas(1)[0]

    before = stored()
    assert model.module.embedding.weight.dtype == "float32"
    assert stored() is before
    layer(model.module).feed_forward = Turned(layer(model.module).feed_forward)
    assert stored().model.embedding.weight.dtype == before.model.embedding.weight.dtype == "float16"
    assert layer(stored().model).feed_forward.child.inner.expand.weight.dtype == "float32"


def test_a_changed_module_saves_and_restores_into_one_built_alike(stock, tmp_path):
    module = replaced(stock, "linear")
    module.scale = Knob(2.0)
    jaxbart.from_module(module).save(tmp_path / "saved")
    fresh = jax.tree.map(jnp.zeros_like, module)
    jaxbart.load(tmp_path / "saved", module=fresh)
    assert same_params(nnx.state(fresh), nnx.state(module))
    with pytest.raises(JaxbartError, match=r"layers of your own.*module=module"):
        jaxbart.load(tmp_path / "saved")
    with pytest.raises(JaxbartError, match=r"query_key_value\.class is LoRA"):
        jaxbart.load(tmp_path / "saved", module=nnx.clone(stock.module))


def test_what_would_be_passed_over_is_refused(stock):
    class Doubled(nn.Bart):
        def __call__(self, *inputs):
            return 2 * super().__call__(*inputs)

    with pytest.raises(JaxbartError, match="Doubled overrides __call__"):
        jaxbart.from_module(Doubled.from_params(CONFIG, stock.params))
    with pytest.raises(JaxbartError, match="not Linear"):
        jaxbart.from_module(layer(stock.module).feed_forward.expand)
    module = nnx.clone(stock.module)
    layer(module).self_attention = lambda x: x
    with pytest.raises(JaxbartError, match="takes no mask"):
        jax.eval_shape(lambda: module(SOURCE, TARGET))
    with pytest.raises(AttributeError):
        layer(module).spec = replace(layer(module).spec, activation="gelu")


def test_t5s_attention_is_right_on_its_own():
    attention = family("t5").module.encoder.layers[0].self_attention
    x = normal(0, 5, family("t5").config.d_model)
    bias = normal(1, attention.heads, 5, 5)
    parts = np.split(x @ attention.query_key_value.weight[...].T, 3, -1)
    query, key, value = (part.reshape(5, attention.heads, -1) for part in parts)
    heads = jax.nn.dot_product_attention(query, key, value, bias, scale=1.0)
    expected = heads.reshape(5, -1) @ attention.output.weight[...].T
    assert_allclose(attention(x, bias=bias), expected, atol=1e-4)


def test_modules_take_types_and_initialisers():
    settings = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    block = nn.Block(WIDTH, 64, F.BlockSpec(heads=4), bias_init=nnx.initializers.ones, **settings)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(block)} == {"bfloat16"}
    assert jax.eval_shape(block, normal(0, 3, WIDTH)).dtype == jnp.bfloat16
    assert (block.feed_forward.expand.bias[...] == 1).all()
    linear = nn.Linear(400, 25, kernel_init=nnx.initializers.lecun_normal(), rngs=nnx.Rngs(0))
    assert linear.weight[...].std() == pytest.approx(400**-0.5, rel=0.05)
