"""What an experiment asks of a run: surgery, freezing, teachers, metrics, sweeps and comparing."""

import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from jaxbart.analysis.metrics import rouge
from jaxbart.hub.checkpoint import read_checkpoint
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import as_model
from jaxbart.tasks.generation import Generation
from jaxbart.training import Recipe, seq2seq_batch, train
from jaxbart.training.own_code import OwnCode
from jaxbart.training.run.folder import Run, deciding_settings
from jaxbart.training.run.history import read_metrics
from jaxbart.training.run.opening import opened
from jaxbart.training.run.prepared import Prepared
from jaxbart.training.start import distillation, surgery
from jaxbart.training.step.freezing import trained_paths
from jaxbart.training.step.losses import totals
from tests.support import FAMILIES, TINY, family, same_params, write_rows
from tests.tasks.test_sources import mbart
from tests.training.runs import TEXTS, metrics, recipe

BART = {"model": FAMILIES / "bart", "preset": None, "architecture": {}}


def prepared(folder, **settings):
    asked = recipe(folder, **settings)
    (result := Prepared(folder / "prepared")).write(asked, OwnCode())
    return result.start(asked), result.sources(asked)[0].train


def test_patterns_match_paths_or_their_holders_and_the_last_wins():
    paths = ["encoder.layers.1.bias", "encoder.layers.10.bias", "encoder.layers.1.weight", "head.a"]
    assert trained_paths(paths, ["encoder.layers.1"]) == {paths[1], paths[3]}
    assert trained_paths(paths, ["*", "!*.bias", "*.10"]) == {paths[0]}
    with pytest.raises(JaxbartError, match=r"matches no weight.*Did you mean encoder\?"):
        trained_paths(paths, ["encodr"])
    with pytest.raises(JaxbartError, match="nothing to train"):
        trained_paths(paths, ["*"])


@pytest.mark.usefixtures("quick_shuffle")
def test_a_student_with_one_layer_is_distilled_and_stops_early_by_rouge(tmp_path):
    teacher = family("bart")
    settings = {"keep_layers": {"decoder": [1]}, "freeze": ["encoder", "embedding"]}
    settings |= {"teacher": BART["model"], "metric": "rouge", "patience": 1, "final": "best"}
    student = jaxbart.load(train(recipe(tmp_path, **BART | settings, learning_rate=1e-7)))
    assert same_params(student.params["encoder"], teacher.params["encoder"])
    [kept], original = student.params["decoder"]["layers"], teacher.params["decoder"]["layers"][1]
    weights = [x["feed_forward"]["expand"]["weight"] for x in (kept, original)]
    assert 0 < abs(weights[0] - weights[1]).max() < 1e-6

    *_, last = read_metrics(tmp_path / "run")
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    outputs = [x.text.strip() for x in student.generate([row["source"] for row in rows])]
    assert (last["step"], [x["output"] for x in last["samples"]]) == (4, outputs[:3])
    assert last["valid_rouge1"] == rouge(outputs, [[row["target"]] for row in rows])["rouge1"]
    assert metrics(tmp_path, "valid_rouge")[2] == last["valid_rouge"]


def test_a_teachers_outputs_are_the_targets_and_its_logits_need_the_same_vocabulary(tiny, tmp_path):
    sources = write_rows(tmp_path / "sources.jsonl", [{"source": x} for x in TEXTS])
    start, corpus = prepared(tmp_path, **BART, teacher=str(TINY), distill="outputs", train=sources)
    targets = [start.tokenizer.decode(corpus[x]["labels"].tolist()) for x in range(len(corpus))]
    assert targets == [x.text.strip() for x in tiny.generate(TEXTS)]
    with pytest.raises(JaxbartError, match="differ in their vocabulary"):
        train(recipe(tmp_path, teacher=BART["model"]))


def test_kept_layers_keep_their_windows():
    model = read_checkpoint(FAMILIES / "modernbert")
    config, kept = model.settings.config, [0, 2, 1, 1]
    shorter = surgery.with_layers(model, {"encoder": kept}).settings.config
    windows = [shorter.window("encoder", x) for x in range(4)]
    assert windows == [config.window("encoder", x) for x in kept]
    assert len(set(windows)) == 2
    with pytest.raises(JaxbartError, match="begin keep_layers with 0"):
        surgery.with_layers(model, {"encoder": [1, 2]})


def test_an_added_token_is_one_id_that_starts_as_the_mean(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"source": "<hl>", "target": "a"}])
    start, corpus = prepared(tmp_path, **BART, add_tokens=["<hl>"], train=path)
    old, new = family("bart").params["embedding"]["weight"], start.params["embedding"]["weight"]
    assert corpus[0]["source"].tolist() == [0, len(old), 2]
    assert_allclose(new, np.vstack([old, old.mean(0)]), atol=1e-6)
    with pytest.raises(JaxbartError, match="thaw the embedding"):
        train(recipe(tmp_path, **BART, add_tokens=["<hl>"], freeze=["embedding"]))


def test_a_preset_gets_sentinels_for_span_corruption(tmp_path):
    settings = {"task": "denoise", "noise": ["span-corruption"], "source_field": "source"}
    start, corpus = prepared(tmp_path, **settings)
    first = start.tokenizer.sentinel_ids[0]
    assert corpus[0]["labels"][0] == first in corpus[0]["source"]


@pytest.mark.parametrize("name", ["MBartTokenizer", "MBart50Tokenizer"])
def test_mbarts_targets_carry_their_language_as_in_transformers(tmp_path, name):
    folder = mbart(tmp_path, name)
    path = write_rows(tmp_path / "a.jsonl", [{"source": "The mill.", "target": "A tide."}])
    languages = {"source_language": "fr_XX", "target_language": "de_DE"}
    start, corpus = prepared(
        tmp_path, **BART | {"model": folder}, **languages, train=path, valid=()
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder, src_lang="fr_XX", tgt_lang="de_DE")
    expected, example = theirs("The mill.", text_target="A tide."), corpus[0]
    assert [example[x].tolist() for x in ("source", "labels")] == [
        expected.input_ids,
        expected.labels,
    ]
    german = theirs.convert_tokens_to_ids("de_DE")
    assert german in example["target"][:2]
    assert german in map(
        start.settings.options.get, ("decoder_start_token_id", "forced_bos_token_id")
    )


def stored_run(folder, losses, **settings):
    asked = Recipe(preset="gpt2", train="a", valid="b", out=folder, final="best", **settings)
    folder.mkdir(parents=True)
    described = {"recipe": deciding_settings(asked), "data": {"train": "1", "valid": "2"}}
    Run(folder).description.write_text(json.dumps(described))
    lines = [{"step": step, "loss": 1.0, "valid_loss": x} for step, x in enumerate(losses, 1)]
    write_rows(folder / "metrics.jsonl", lines)


def test_compare_shows_what_differs_with_the_mean_and_spread_of_seeds(tmp_path, invoke):
    stored_run(tmp_path / "sweep" / "a", [3.0, 1.0, 2.0])
    stored_run(tmp_path / "sweep" / "b", [3.0, 2.0, 2.5], seed=1)
    stored_run(tmp_path / "other", [4.0], architecture={"dropout": 0.3})
    arguments = ["compare", tmp_path / "sweep", tmp_path / "other", "--plot", tmp_path / "a.png"]
    groups = json.loads(invoke(*arguments, "--format", "json"))["groups"]
    assert [(x["settings"], x["metrics"]["valid_loss"]) for x in groups] == [
        ({"architecture.dropout": None}, {"mean": 1.5, "deviation": pytest.approx(0.5**0.5)}),
        ({"architecture.dropout": 0.3}, {"mean": 4.0, "deviation": None}),
    ]
    assert "1.500 ± 0.707" in invoke(*arguments)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_frozen_shared_encoder_runs_once_for_the_same_loss(tmp_path):
    settings = BART | {"teacher": BART["model"], "keep_layers": {"decoder": [1]}}
    start, _ = prepared(tmp_path, **settings, freeze=["encoder", "embedding"])
    shared = Prepared(tmp_path / "prepared").teacher(recipe(tmp_path, **settings))
    assert "encoder" not in shared.params
    apart = replace(shared, params=family("bart").params, shares_encoder=False)
    model = as_model(start.params, start.settings.config)
    batch = seq2seq_batch(model.config, [[0, 5, 6, 2], [0, 2]], [[8, 2], [9, 9, 2]], 2)
    both = jax.jit(lambda *teachers: [totals(model, batch, Context(), teacher=x) for x in teachers])
    assert_allclose(*both(shared, apart), rtol=1e-5)

    teacher = replace(
        start, params=apart.params, settings=replace(start.settings, config=apart.config)
    )
    moved = replace(teacher, params=jax.tree.map(lambda x: x + 1, teacher.params))
    assert distillation.shares_encoder(teacher, start, {"decoder": 0})
    assert not distillation.shares_encoder(teacher, start, {"embedding": {"weight": 0}})
    assert not distillation.shares_encoder(moved, start, {"decoder": 0})


def test_a_teachers_outputs_go_on_after_a_kill(tiny, tmp_path, monkeypatch):
    asked = recipe(tmp_path, **BART, teacher=str(TINY), distill="outputs")
    run, prepare, asked_for = Generation.run, Generation.prepare, []

    def killed(*arguments):
        yield from itertools.islice(run(*arguments), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(Generation, "run", killed)
    with pytest.raises(KeyboardInterrupt):
        train(asked)
    [progress] = (tmp_path / "run").iterdir()
    progress.write_text(progress.read_text() + '{"source": "half a li')
    monkeypatch.undo()
    expected = [x.text.strip() for x in tiny.generate(TEXTS)]
    monkeypatch.setattr(Generation, "prepare", lambda *x: asked_for.append(x) or prepare(*x))
    with opened(asked, OwnCode()) as (resumed, _):
        outputs = distillation.read_teacher_outputs(
            asked, resumed.prepared / "teacher-outputs.jsonl"
        )
        assert [x.values[1] for x in outputs] == expected
    assert (len(asked_for), progress.exists()) == (len(TEXTS) - 2, False)
