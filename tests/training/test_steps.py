from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxbart import training
from jaxbart.hub.families.bart import BART
from jaxbart.training import lora
from tests.support import family, reference

PAIRS = reference("families/families.json")["pairs"]
SGD = optax.sgd(1.0)


@pytest.fixture(scope="module")
def model():
    return family("bart")


def batch_of(model, sources, targets):
    return training.seq2seq_batch(model.config, sources, targets, start_token=2)


@pytest.fixture(scope="module")
def batch(model):
    return batch_of(
        model, *([model.tokenize(text) for text in side] for side in zip(*PAIRS, strict=True))
    )


def gradients(model, batch, params=None, frozen=None, dropout=0.0, **settings):
    """As the change that one step of plain descent makes."""
    config = replace(model.config, dropout=dropout)
    state = training.TrainState.create(params or model.params, SGD, jax.random.key(0))
    step = jax.jit(partial(training.train_step, config=config, optimizer=SGD, **settings))
    after, metrics = step(state, batch, frozen)
    return metrics["loss"], jax.tree.map(np.subtract, state.params, after.params)


def assert_close(found, expected, atol=1e-5):
    jax.tree.map(partial(assert_allclose, atol=atol), found, expected)


def test_loss_and_gradients_agree_with_transformers(model, batch):
    expected = reference("families/bart.npz")
    loss, found = gradients(model, batch, label_smoothing=0.1)
    assert_allclose(loss, expected["smoothed_loss"], atol=1e-5)
    layout, tensors = BART.layout(model.config, prefixed=True), {}
    for stored, gradient in zip(jax.tree.leaves(layout), jax.tree.leaves(found), strict=True):
        tensors |= {f"gradient {name}": x for name, x in stored.to_file(gradient).items()}
    del tensors["gradient final_logits_bias"]  # There it is a constant.
    assert_close(tensors, {k: x for k, x in expected.items() if k.startswith("gradient")})


def test_targets_of_2_and_20_tokens_give_one_gradient_however_they_are_split(model):
    uneven = batch_of(model, [[0, 5, 2], [0, 6, 7, 2]], [[8, 2], [*range(10, 29), 2]])
    whole = gradients(model, uneven)
    assert_close(gradients(model, uneven, accumulate=2), whole)
    short, long = jax.jit(training.example_losses, static_argnums=1)(
        model.params, model.config, uneven
    )
    assert_allclose(whole[0], (2 * short + 20 * long) / 22, atol=1e-5)


def test_rematerialising_changes_nothing_with_dropout_on_and_bfloat16_little(model, batch):
    plain = gradients(model, batch, dropout=0.2)
    assert abs(plain[0] - reference("families/bart.npz")["loss"]) > 1e-3
    assert_close(gradients(model, batch, dropout=0.2, remat=True), plain)
    loss, narrow = gradients(model, batch, dropout=0.2, precision="bfloat16")
    assert 0 < abs(loss - plain[0]) < 0.02
    assert {x.dtype.name for x in jax.tree.leaves(narrow)} == {"float32"}
    assert_close(narrow, plain[1], atol=0.02)


def test_merged_adapters_compute_what_attached_ones_do(model, batch):
    frozen, fresh = (
        lora.Frozen(model.params, 2.0),
        lora.new_adapters(model.params, 2, jax.random.key(0)),
    )
    assert_close(lora.merge(frozen, fresh), model.params, atol=0)
    moved = jax.tree.map(lambda x: x + 0.05, fresh)
    evaluate = jax.jit(partial(training.eval_step, config=model.config))
    attached = evaluate(moved, batch, frozen)
    assert_close(evaluate(lora.merge(frozen, moved), batch), attached, atol=1e-2)
    assert abs(attached.loss - evaluate(model.params, batch).loss) > 0.1


def test_schedules_follow_their_formulas():
    paper = training.transformer_schedule(512)
    for step in (1, 4000, 100_000):
        assert_allclose(paper(step - 1), 512**-0.5 * min(step**-0.5, step * 4000**-1.5), rtol=1e-5)
    squared = training.polynomial_schedule(2.0, 10, 110, power=2)
    assert_allclose([squared(step) for step in (0, 9, 60, 110)], [0.2, 2, 0.5, 0], rtol=1e-5)


def test_adamw_clips_and_spares_biases_from_decay():
    params, optimizer = (
        {"weight": np.ones((1, 1), "f"), "bias": np.ones(1, "f")},
        training.adamw(1.0, weight_decay=0.5),
    )
    updates, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    assert (updates["weight"].item(), updates["bias"].item()) == (-0.5, 0)
    _, state = optimizer.update(
        jax.tree.map(lambda x: 50 * x, params), optimizer.init(params), params
    )
    assert_allclose(optax.tree.norm(optax.tree.get(state, "mu")), 0.1, rtol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_train_step_lowers_for_accelerators(model, batch, platform):
    optimizer = training.adamw(1e-3)
    state = jax.eval_shape(
        lambda: training.TrainState.create(model.params, optimizer, jax.random.key(0))
    )
    settings = {
        "config": model.config,
        "optimizer": optimizer,
        "precision": "bfloat16",
        "remat": True,
    }
    step = jax.jit(partial(training.train_step, accumulate=2, **settings), donate_argnums=0)
    text = jax.export.export(step, platforms=[platform])(state, batch).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert {"bf16" in line for line in products} == {True}
    assert "callback" not in text
