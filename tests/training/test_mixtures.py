"""Several data sets in one run, and batches for a loop of your own."""

import itertools
import shutil
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbart
from jaxbart import JaxbartError, training
from jaxbart.cli.train import _settings
from jaxbart.training import Recipe, train
from jaxbart.training.data import pipeline
from jaxbart.training.recipe_files import read_recipes
from jaxbart.training.run.history import read_metrics
from jaxbart.training.run.prepared import Prepared
from tests.support import write_rows
from tests.training.runs import TEXTS, metrics, recipe, rows_in

LEAST = {"preset": "transformer-tiny", "out": "run"}


def mixed(folder, **changes):
    words = [{"long": text, "short": text.split()[-1]} for text in TEXTS]
    path, rows = write_rows(folder / "words.jsonl", words), rows_in(folder)
    last = {"source_field": "long", "target_field": "short", "source_prefix": "last: "}
    mixture = {
        "first": {"train": rows, "valid": rows, "source_prefix": "first: ", "weight": 3},
        "last": {"train": path, "valid": path, **last, **changes},
        "text": {
            "train": path,
            "task": "denoise",
            "noise": "span-corruption",
            "source_field": "long",
        },
    }
    return recipe(folder, train=(), valid=(), mixture=mixture, steps=4)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    train(mixed(folder))
    return folder


def test_each_part_is_validated_and_keeps_its_prefix_as_evaluate_shows(unbroken):
    *_, last = read_metrics(unbroken / "run")
    assert last["valid_loss"] == (last["valid_loss/first"] + last["valid_loss/last"]) / 2
    fields = {"source_field": "long", "target_field": "short"}
    found = jaxbart.evaluate(
        unbroken / "run/model", unbroken / "words.jsonl", metric="perplexity", task="last", **fields
    )
    assert found == {
        "rows": len(TEXTS),
        "perplexity": pytest.approx(np.exp(last["valid_loss/last"]), rel=1e-4),
    }


def test_examples_are_drawn_by_the_weights(unbroken):
    asked, prepared = mixed(unbroken), Prepared(unbroken / "run" / "prepared")
    sources, shape = prepared.sources(asked), prepared.batch_shape(asked)

    def marking(number):
        return lambda x, _: {"source": [number], "target": [0], "labels": [0]}

    batches = pipeline.training_batches(
        sources, list(map(marking, range(3))), shape, 0, range(shape.rows)
    )
    seen = [x.source.ids[x.source.present] for x in itertools.islice(batches, 40)]
    counts = Counter(np.concatenate(seen).tolist())
    assert [counts[x] / counts.total() for x in range(3)] == pytest.approx(
        [0.6, 0.2, 0.2], abs=0.05
    )


def test_a_mixture_resumes_exactly_and_only_as_it_was(unbroken, tmp_path):
    shutil.copytree(unbroken / "run", tmp_path / "run", ignore=shutil.ignore_patterns("4"))
    shutil.rmtree(tmp_path / "run" / "model")
    with pytest.raises(JaxbartError, match=r"mixture\.last\.weight was null and is now 2"):
        train(mixed(tmp_path, weight=2))
    with pytest.raises(JaxbartError, match=r"the mixture\.last\.valid data has changed"):
        train(mixed(tmp_path, valid=()))
    train(mixed(tmp_path))
    assert metrics(tmp_path) == metrics(unbroken)


def test_a_mixture_comes_from_tables_and_flags_and_can_be_swept(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text('source_field = "en"\n[mixture.de]\ntrain = ["a", "b"]\ntarget-field = "de"')
    flags = {"mixture": ["fr.train=c", "fr.source_prefix=to French: ", "fr.target_field=2"]}
    recipes = read_recipes(str(path), LEAST | _settings(flags, ["mixture.de.weight=1,4"]))
    assert [x.weight_of("de") for x in recipes] == [1, 4]
    parts = recipes[0].parts.values()
    assert [(x.train, x.source_field, x.target_field, x.source_prefix) for x in parts] == [
        (("a", "b"), "en", "de", ""),
        (("c",), "en", "2", "to French: "),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixture": {"a": {"train": "a", "wieght": 2}}}, "Did you mean weight"),
        ({"mixture": {"a": {"train": "a", "weight": 0}}}, r"mixture\.a: weight must be"),
        ({"mixture": {"a": {"valid": "a"}}}, "give it train"),
        ({"mixture": {"a": {"train": "a", "task": "tag"}}}, "only seq2seq and denoise"),
        ({"mixture": {"../a": {"train": "a"}}}, "lower-case letters"),
        ({"mixture": {"a": "a.csv"}}, "a table of settings"),
        ({"mixture": {"a": {"train": "a"}}, "train": "b"}, "train is set by each part"),
    ],
)
def test_a_bad_mixture_is_refused(changes, message):
    with pytest.raises(JaxbartError, match=message):
        Recipe(**LEAST | changes)


@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 30)), min_size=1, max_size=20))
def test_packed_batches_have_one_shape_and_hold_every_example_whole(lengths):
    sources, targets = ([[i] * pair[side] for i, pair in enumerate(lengths)] for side in (0, 1))
    stream = training.packed_batches(jaxbart.Config(), sources, targets, 0, batch_tokens=512)
    batches = list(itertools.islice(stream, 13))
    assert len({str(jax.tree.map(np.shape, x)) for x in batches}) == 1
    found = {
        (tuple(x.source.ids[row][x.source.examples[row] == n]), tuple(x.labels[row][numbers == n]))
        for x in batches
        for row, numbers in enumerate(x.target.examples)
        for n in range(1, numbers.max() + 1)
    }
    assert found == set(zip(map(tuple, sources), map(tuple, targets), strict=True))


def test_the_mixtures_fields_are_not_asked_of_a_plain_text(tmp_path):
    (tmp_path / "prose").mkdir()
    (tmp_path / "prose" / "a.txt").write_text("The mill.")
    paths = {"file": "a.txt", "folder": tmp_path / "prose", "rows": "rows.jsonl"}
    mixture = {name: {"train": path, "task": "denoise"} for name, path in paths.items()}
    parts = Recipe(mixture=mixture, source_field="en", **LEAST).parts
    assert {name: x.source_field for name, x in parts.items()} == dict.fromkeys(paths) | {
        "rows": "en"
    }
