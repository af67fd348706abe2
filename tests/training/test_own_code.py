"""A user's optimizer, loss, auxiliary losses and module function."""

import json
import runpy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, nn, training
from jaxbart.nn.auxiliary import with_auxiliary_losses
from jaxbart.training import TrainState, train
from jaxbart.training.own_code import OwnCode, code_difference, describe_function
from jaxbart.training.run import checkpoints
from jaxbart.training.run.folder import Run
from jaxbart.training.run.history import read_metrics
from jaxbart.training.run.opening import opened
from jaxbart.training.run.result import trained_model
from jaxbart.training.sharding import Placement
from jaxbart.training.step import losses, modules
from jaxbart.training.step.freezing import by_path
from tests.support import ROOT, family, same_params
from tests.training.runs import SIZES, command, metrics, recipe

EXPERTS = ROOT / "examples" / "balanced_experts.py"
build = runpy.run_path(str(EXPERTS))["build"]
CONFIG = jaxbart.Config.preset("transformer-tiny", **SIZES, vocab_size=50, dropout=0.0)
SOURCES, TARGETS = [[5, 6, 2], [7, 8, 9, 10, 2]], [[8, 2], [9, 9, 11, 12, 13, 2]]
KEY = jax.random.key(0)


def with_z_loss(model, batch, key, weight=0.1):
    size = (jax.nn.logsumexp(model.logits(batch, key), -1) ** 2).mean(where=batch.labels >= 0)
    return model.loss(batch, key) + weight * size, {"z": size, "accuracy": 0.5}


def noisy_lion(schedule, decay=0.1):
    """Its state holds a random key."""
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.lion(schedule, weight_decay=decay))


CODE = {"module": build, "optimizer": noisy_lion, "loss": with_z_loss}
SHORT = {"steps": 4, "learning_rate": 3e-3, "accumulate": 2, "freeze": ["encoder"]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    train(recipe(folder, **SHORT, metric="custom_loss", profile=True), **CODE)
    return folder


def test_terms_metrics_and_speed_are_logged_compared_and_traced(unbroken, invoke):
    *_, last = read_metrics(unbroken / "run")
    parts = last["valid_loss"] + 0.1 * last["valid_z"] + last["valid_balance"]
    assert last["valid_custom_loss"] == pytest.approx(parts, rel=1e-5)
    assert last["accuracy"] == pytest.approx(0.5) == last["valid_custom_accuracy"]
    assert 0.02 <= last["balance"] <= 0.08  # Two layers, from balanced to all on one expert.
    assert last["labels"] < last["tokens"]
    assert last["tokens_per_second"] > 0 < last["arithmetic_share"]
    assert list(unbroken.glob("run/tensorboard/plugins/profile/*/perfetto_trace.json.gz"))
    printed = invoke("compare", unbroken / "run", "--format=json", "--plot", unbroken / "a.png")
    [group] = json.loads(printed)["groups"]
    assert [group["metrics"][x]["mean"] for x in ("z", "balance")] == [last["z"], last["balance"]]


def test_a_run_resumes_exactly_with_one_state_and_only_with_the_same_code(
    unbroken, tmp_path, monkeypatch
):
    same = recipe(tmp_path, **SHORT, metric="custom_loss")
    shutil.copytree(unbroken / "run", tmp_path / "run", ignore=shutil.ignore_patterns("4"))
    shutil.rmtree(tmp_path / "run" / "model")
    for change, message in [
        ({"optimizer": partial(noisy_lion, decay=0.2)}, "its optimizer was AddNoise"),
        ({"optimizer": None}, "is now the recipe's own"),
        ({"loss": partial(with_z_loss, weight=1)}, r"is now with_z_loss\(weight=1\)"),
        ({"module": None}, "resume it with --module"),
    ]:
        with pytest.raises(JaxbartError, match=message):
            train(same, **CODE | change)
    monkeypatch.delattr(Placement, "new_state")  # A fresh state would be a second copy.
    train(same, **CODE)
    assert metrics(tmp_path) == metrics(unbroken)


def test_a_modules_run_is_exported_only_when_the_user_names_its_code(unbroken, tmp_path, invoke):
    with pytest.raises(JaxbartError, match=r"--module FILE\.py:FUNCTION"):
        invoke("export", unbroken / "run", tmp_path / "a")
    invoke("export", unbroken / "run", tmp_path / "a", "--module", f"{EXPERTS}:build")
    exported, final = (x / "module.safetensors" for x in (tmp_path / "a", unbroken / "run/model"))
    assert same_params(*map(safetensors.numpy.load_file, (exported, final)))


def test_the_command_sweeps_optimizers_and_each_resumes_exactly(tmp_path, invoke, monkeypatch):
    monkeypatch.setattr("jaxbart.cli.train.keep_compiled_programs", lambda: None)
    monkeypatch.setattr("jaxbart.cli.train.reuse_freed_memory", lambda: None)
    arguments = [*command(tmp_path)[2:], "--steps=4", "--sweep=optimizer=adafactor,muon"]
    assert "adafactor" in invoke(*arguments)
    runs = [tmp_path / "run" / f"optimizer={x}" for x in ("adafactor", "muon")]
    first = [[line["loss"] for line in read_metrics(run)] for run in runs]
    assert first[0][0] == first[1][0] > first[0][-1] != first[1][-1] < first[1][0]
    for run in runs:
        for name in ("model", "checkpoints/4"):
            shutil.rmtree(run / name)
    invoke(*arguments)
    assert [[line["loss"] for line in read_metrics(run)] for run in runs] == first
    with pytest.raises(JaxbartError, match='optimizer was "muon" and is now "adamw"'):
        train(recipe(tmp_path, steps=4, out=runs[1]))


def test_muon_orthogonalises_the_layers_matrices_and_no_other_weight():
    random = np.random.default_rng(0)
    gradient = np.float32(random.normal(size=(8, 8)) * np.geomspace(1, 0.1, 8))
    params = {"embedding": gradient, "encoder": {"layers": [gradient]}}
    optimizer = training.muon(1.0, weight_decay=0)
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert_allclose(updates["embedding"], -np.sign(gradient), atol=1e-3)  # Adam's first step.
    spectrum = np.linalg.svdvals(updates["encoder"]["layers"][0]) / (0.2 * 8**0.5)
    assert np.linalg.cond(gradient) > 20
    assert 0.6 < spectrum.min() < spectrum.max() < 1.25


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: optax.adam(1e-3), lambda: optax.adam(2e-3)),
        (lambda: optax.adam(1e-3), lambda: optax.nadam(1e-3)),
        (lambda: optax.sgd(0.1), lambda: optax.sign_sgd(0.1)),
        (
            lambda: optax.inject_hyperparams(optax.sgd)(0.1),
            lambda: optax.inject_hyperparams(optax.sgd)(0.2),
        ),
        (optax.lbfgs, lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())),
    ],
)
def test_an_optimizer_is_told_from_any_other(first, second, tmp_path):
    begun, same, other = (
        OwnCode(optimizer=x()).describe(recipe(tmp_path), lambda: {"a": np.ones(3, "f")})
        for x in (first, first, second)
    )
    assert code_difference(begun, same) is None
    assert code_difference(begun, other)
    upgraded = {"optimizer": begun["optimizer"] + "0", "libraries": "later"}
    assert code_difference(begun, upgraded) is None


def test_a_loss_is_told_by_its_code_and_the_values_bound_to_it():
    def scaled(weight):
        return lambda model, batch, key: (weight * model.loss(batch), {})

    others = [scaled(2), lambda *x: (x[0].loss(x[1]), {}), lambda *x: (2 * x[0].loss(x[1]), {})]
    assert describe_function(scaled(1)) == describe_function(scaled(1))
    assert len(set(map(describe_function, [scaled(1), *others]))) == 4


class Penalised(nnx.Module):
    """Sows the mean square of its real tokens' outputs."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, token_mask=None):
        y = self.inner(x)
        self.sow(nn.AuxiliaryLoss, "size", (y**2).mean(-1).mean(where=token_mask))
        self.sow(nnx.Intermediate, "output", y)
        return y


def descend(module, batch, **settings):
    """The metrics and the gradient."""
    sgd = optax.sgd(1.0)
    step = jax.jit(partial(training.train_step, config=module.config, optimizer=sgd, **settings))
    after, found = step(TrainState.create(module, sgd, KEY), batch)
    return found, jax.tree.leaves(jax.tree.map(jnp.subtract, module, after.params))


def test_a_sown_term_has_its_gradient_however_the_batch_is_padded_and_split():
    module = nn.Bart(CONFIG, rngs=nnx.Rngs(0))
    block = module.decoder.layers[0]
    block.feed_forward = Penalised(block.feed_forward)
    batch = training.seq2seq_batch(CONFIG, SOURCES, TARGETS, 0)

    def by_hand(module):
        def call(module):
            source = batch.source
            return module(source.ids, batch.target.ids, source_mask=source.present)

        logits, sown = nnx.capture(call, nnx.Intermediate)(module)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels.clip(0))
        return (each + (jax.tree.leaves(sown)[0] ** 2).mean(-1)).mean(where=batch.labels >= 0)

    expected, gradient = jax.jit(jax.value_and_grad(by_hand))(module)
    padded = training.seq2seq_batch(CONFIG, SOURCES, TARGETS, 0, shape=(3, 8, 8))
    found, gradients = descend(module, padded, accumulate=3, remat=True)  # One part is empty.
    assert found["size"] > 0
    assert_allclose(found["loss"], expected, atol=1e-5)
    jax.tree.map(partial(assert_allclose, atol=1e-5), gradients, jax.tree.leaves(gradient))


def test_a_term_that_the_head_sows_is_kept_when_logits_would_be_made_in_slices(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 200)
    module = nn.Bart(CONFIG, rngs=nnx.Rngs(0))
    module.head = nnx.data(Penalised(nnx.Linear(16, 50, rngs=nnx.Rngs(0))))
    step = partial(training.train_step, config=CONFIG, optimizer=optax.sgd(1.0))
    state = TrainState.create(module, optax.sgd(1.0), KEY)
    _, found = jax.eval_shape(step, state, training.seq2seq_batch(CONFIG, SOURCES, TARGETS, 0))
    assert "size" in found


def test_a_term_that_is_sown_in_a_copy_of_its_layer_is_refused():
    layer = Penalised(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(JaxbartError, match="size was sown in a copy"):
        with_auxiliary_losses(
            lambda x: jax.eval_shape(Penalised.__call__, x, jnp.ones((1, 2))), layer
        )


def test_a_model_that_was_saved_with_its_own_layers_is_trained_further(unbroken, tmp_path):
    saved = unbroken / "run" / "model"
    further = recipe(tmp_path, model=saved, preset=None, architecture={})
    with pytest.raises(JaxbartError, match="has layers of your own"):
        train(further)
    expected = safetensors.numpy.load_file(saved / "module.safetensors")
    for _ in ("begun", "resumed"):
        with opened(further, OwnCode(build)) as (_, code):
            assert same_params(by_path(code.module.params), expected)


def test_the_examples_balancing_loss_ignores_padding():
    experts = build(CONFIG).encoder.layers[0].feed_forward
    x = jax.random.normal(KEY, (1, 6, 16))
    call = jax.jit(nnx.capture(lambda experts, *x: experts(*x), nn.AuxiliaryLoss))
    short, padded = (
        jax.tree.leaves(call(experts, x[:, :n], jnp.arange(n)[None] < 2)[1]) for n in (2, 6)
    )
    assert_allclose(short, padded, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "settings", "message"),
    [
        (lambda model, batch, key: model.loss(batch), {}, "must return the loss and a dict"),
        (lambda model, batch, key: (model.logits(batch), {}), {}, "return one number"),
        (lambda *_: (0.0, {"step": 1}), {}, "does not log itself"),
        (lambda *_: (0.0, {}), {"label_smoothing": 0.1}, "which your loss does not call"),
    ],
)
def test_a_loss_that_cannot_be_honoured_is_refused(loss, settings, message):
    model, sgd = family("bart"), optax.sgd(1.0)
    step = partial(training.train_step, config=model.config, optimizer=sgd, loss=loss, **settings)
    batch = training.seq2seq_batch(model.config, SOURCES, TARGETS, 0)
    with pytest.raises(JaxbartError, match=message):
        jax.eval_shape(step, TrainState.create(model.params, sgd, KEY), batch)


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({}, {"optimizer": optax.sgd(0.1)}, "learning_rate is for an optimizer that is given as"),
        ({"clip_norm": 2}, {"optimizer": optax.sgd}, "clip_norm is for the built-in"),
        ({}, {"optimizer": "muon"}, "must be an Optax transformation"),
        ({"metric": "custom_loss"}, {}, "needs training.train"),
        ({}, {"module": lambda config: build(replace(config, vocab_size=9))}, "vocab_size=9"),
    ],
)
def test_a_setting_that_code_would_override_is_refused(tmp_path, settings, code, message):
    with pytest.raises(JaxbartError, match=message):
        train(recipe(tmp_path, **settings), **code)
    assert not (tmp_path / "run").exists()


def test_a_function_gets_the_models_weights_in_the_layers_that_it_keeps_or_wraps():
    model = family("bart")
    module = nn.Bart.from_params(model.config, jax.tree.map(jnp.zeros_like, model.params))
    wrapped, replaced = module.decoder.layers[:2]
    wrapped.feed_forward = Penalised(wrapped.feed_forward)
    replaced.feed_forward = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    unused = modules.copy_matching(model.params, module)
    assert {x.rsplit(".", 2)[0] for x in unused} == {"decoder.layers.1.feed_forward"}
    found = {path.replace(".inner", ""): x for path, x in by_path(module.params).items()}
    assert all(
        same_params(found[k], x) for k, x in by_path(model.params).items() if k not in unused
    )


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "not enough memory"),
        (MemoryError(), "not enough memory"),
        (PermissionError(13, "Permission denied"), r"Permission denied\). It was left as it is"),
    ],
)
def test_a_good_checkpoint_that_cannot_be_read_is_not_called_damaged(
    unbroken, monkeypatch, error, advice
):
    def fail(*_, **__):
        raise Exception("Encountered an error while reading an array") from error

    monkeypatch.setattr(checkpoints.ocp.AsyncCheckpointer, "restore", fail)
    with (
        checkpoints.Checkpoints(unbroken / "run" / "checkpoints") as stored,
        pytest.raises(JaxbartError, match=advice) as caught,
    ):
        stored.progress(4)
    assert not {"delete", "damaged."} & set(str(caught.value).split())


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x")])
def test_a_checkpoint_with_lost_data_is_called_damaged(unbroken, tmp_path, damage):
    shutil.copytree(unbroken / "run", tmp_path / "run")
    for path in (tmp_path / "run/checkpoints/4/params").glob("**/d/*"):
        damage(path)
    with pytest.raises(JaxbartError, match="missing or damaged"):
        trained_model(Run(tmp_path / "run"), module=build)
