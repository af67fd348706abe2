"""Training sentence encoders."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, training
from jaxbart.analysis.metrics import retrieval
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.sentence_transformers import POOLINGS, Dense, Pooler
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import as_model
from jaxbart.model import Model
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.training.data import pipeline
from jaxbart.training.objectives.pairs import Embed
from jaxbart.training.own_code import OwnCode
from jaxbart.training.run.history import read_metrics
from jaxbart.training.run.prepared import Prepared
from tests.support import FAMILIES, write_rows
from tests.training.runs import recipe

SOURCES = ["mill", "tide", "the pond", "a wheel", "mill", "flour"]
TARGETS = ["It opens today.", "The sea turns it.", "It fills.", "It turns.", "Old.", "It fills."]
EMBED = {"task": "embed", "model": FAMILIES / "bert", "preset": None, "architecture": {}}


def pairs_recipe(folder, **changes):
    rows = [{"source": a, "target": b} for a, b in zip(SOURCES, TARGETS, strict=True)]
    path = write_rows(folder / "pairs.jsonl", rows)
    return recipe(folder, **{"train": path, "valid": path} | EMBED | changes)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The first model, and all the pairs in a batch of two rows."""
    asked = pairs_recipe(folder := tmp_path_factory.mktemp("embed"))
    (prepared := Prepared(folder / "prepared")).write(asked, OwnCode())
    shape = pipeline.PackedShape(2, {"source": 48, "target": 64, "labels": 4})
    corpus = prepared.sources(asked)[0].train
    [batch] = pipeline.validation_batches(corpus, lambda x, _: x, shape, range(2))
    return prepared.start(asked), batch


def test_packed_texts_get_the_vectors_of_embed_and_repeated_texts_are_no_negatives(packed):
    start, batch = packed
    width, random = start.settings.config.d_model, np.random.default_rng(0)
    weight = np.float32(random.normal(0, 0.1, (8, len(POOLINGS) * width)))
    steps = Pooler(poolings=tuple(POOLINGS), dense=(Dense(weight, weight[:, 0], "Tanh"),))
    model = Model(
        Runtime(Checkpoint(start.params, replace(start.settings, embedding=steps), start.tokenizer))
    )
    sources, targets = np.split(np.asarray(model.embed(SOURCES + TARGETS, normalize=True)), 2)
    scores = sources @ targets.T / 0.05
    scores[[0, 4, 2, 5], [4, 0, 5, 2]] = -np.inf
    expected = -np.diag(scipy.special.log_softmax(scores, -1)).sum()

    @jax.jit
    def mean_loss(params):
        learner = training.Learner(as_model(params, model.config), Context())
        asked = training.Recipe(task="embed", model="a", train="a", out="a")
        settings = replace(start.settings, embedding=steps)
        return Embed(asked, settings, start.tokenizer).loss(learner, batch, None)[0]

    assert_allclose(mean_loss(start.params), expected / 6, rtol=1e-4)


def test_accumulating_keeps_every_negative(packed):
    (start, batch), sgd = packed, optax.sgd(1.0)
    config = replace(start.settings.config, dropout=0.0, attention_dropout=0.0)
    state = training.TrainState.create(start.params, sgd, jax.random.key(0))

    def after_a_step(parts):
        asked = training.Recipe(task="embed", model="a", train="a", out="a", accumulate=parts)
        objective = Embed(asked, start.settings, start.tokenizer)
        step = partial(training.train_step, config=config, optimizer=sgd, objective=objective)
        return jax.jit(step)(state, batch)[0].params

    jax.tree.map(partial(assert_allclose, atol=1e-4), after_a_step(1), after_a_step(2))


def test_a_run_learns_to_retrieve_and_saves_a_sentence_transformers_folder(tmp_path, invoke):
    asked = pairs_recipe(tmp_path, metric="mrr", steps=20, checkpoint_every=20, learning_rate=5e-3)
    folder = training.train(asked)
    [before, after] = (
        jaxbart.evaluate(x, asked.valid, metric="retrieval") for x in (EMBED["model"], folder)
    )
    *_, last = read_metrics(tmp_path / "run")
    assert before["mrr"] < 80 < after["mrr"] == last["valid_mrr"]
    assert json.loads(invoke("evaluate", *asked.valid, "--model", folder)) == after
    modules = json.loads((folder / "modules.json").read_text())
    assert [x["type"].rpartition(".")[2] for x in modules] == [
        "Transformer",
        "Pooling",
        "Normalize",
    ]
    with pytest.raises(JaxbartError, match="needs an encoder"):
        training.train(replace(asked, model=FAMILIES / "bart", out=tmp_path / "other"))


def test_retrieval_ranks_the_best_relevant_document_and_ties_count_against_it():
    documents = np.float32([[3, 1], [2, 1], [1, 1]])
    found = retrieval(np.float32([[1, 0], [1, 0], [0, 1]]), documents, [[0], [2, 1], [0]])
    assert found == pytest.approx(
        {"mrr": 100 * (1 + 1 / 2 + 1 / 3) / 3, "recall_at_1": 100 / 3, "recall_at_10": 100}
    )
