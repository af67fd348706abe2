"""Classes, several classes, real numbers and tags: from a file's labels to a model and its F1."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from jaxbart.engine.examples import IGNORED
from jaxbart.files.records import Record
from jaxbart.training import train
from jaxbart.training.objectives.labels import MULTI_LABEL, REGRESSION, classifier_labels
from jaxbart.training.validation import label_f1
from tests.support import write_rows
from tests.training.runs import TEXTS, metrics, recipe

QUICKLY = {"steps": 40, "checkpoint_every": 40, "learning_rate": 0.03}


def labels_of(*values):
    records = (Record(["a", x], f"line {n}") for n, x in enumerate(values, 1))
    return classifier_labels(records, "stars")


def test_the_labels_decide_the_kind_of_problem():
    assert labels_of(10, 2.0, "2") == (("2", "10"), None)
    assert labels_of("nan", "zho", 0.5) == (("0.5", "nan", "zho"), None)
    assert labels_of(1, "2.5") == labels_of(*np.linspace(0, 1, 70_000)) == (("stars",), REGRESSION)
    assert labels_of(["b", "a"], [], "c") == (("a", "b", "c"), MULTI_LABEL)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((0, "nan", 1), "^line 2: the label 'nan' is not a finite number"),
        (([0, 1, 0],), "^line 1: .* not a 0 or 1 for each"),
        (range(65_537), r"^There are over 65,536 labels; check --target-field\.$"),
    ],
)
def test_bad_labels_get_one_short_line(values, message):
    with pytest.raises(JaxbartError, match=message):
        labels_of(*values)


def test_fractions_in_a_nested_field_of_parquet_are_learnt_by_regression(tmp_path):
    scores = np.linspace(-1.5, 2.5, len(TEXTS))
    rows = [{"text": x, "rated": {"stars": y}} for x, y in zip(TEXTS, scores, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    settings = {"task": "classify", "target_field": "rated.stars", "train": path, "valid": path}
    model = jaxbart.load(train(recipe(tmp_path, **settings | QUICKLY)))
    errors = np.array([x.scores["rated.stars"] for x in model.classify(TEXTS)]) - scores
    assert_allclose((errors**2).mean(), metrics(tmp_path, "valid_loss")[40], atol=1e-4)
    assert (errors**2).mean() < 0.2 * scores.var()


def test_lists_of_labels_are_learnt_each_on_its_own(tmp_path):
    wanted = [[["a", "b"], ["b"], []][index % 3] for index in range(len(TEXTS))]
    rows = [{"text": x, "label": y} for x, y in zip(TEXTS, wanted, strict=True)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    settings = {"task": "classify", "metric": "f1", "train": path, "valid": path}
    found = jaxbart.load(train(recipe(tmp_path, **settings | QUICKLY))).classify(TEXTS)
    assert [[name for name in "ab" if x.scores[name] > 0.5] for x in found] == wanted
    assert metrics(tmp_path, "valid_f1") == {40: 100}


@pytest.mark.usefixtures("quick_shuffle")
def test_tags_from_a_table_in_another_encoding_give_entities(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        "\n".join(["tokens,tags", "Иван Петров жил,B-PER I-PER O", "Я жил,O O"]), "cp1251"
    )
    settings = {"task": "tag", "metric": "f1", "encoding": "cp1251", "train": path, "valid": path}
    model = jaxbart.load(train(recipe(tmp_path, **settings | QUICKLY)))
    assert (model.config.labels, metrics(tmp_path, "valid_f1")) == (
        ("B-PER", "I-PER", "O"),
        {40: 100},
    )


def test_f1_is_over_classes_or_over_whole_entities():
    def f1(names, is_tagging, *rows):
        return label_f1(names, is_tagging, [[np.array([row]) for row in rows]])

    assert_allclose(f1("ab", False, [0, 0, 1, IGNORED], [0, 1, 1, 1], [1, 2, 3, 0]), 100 * 2 / 3)
    # Two entities, of which one is cut short. The I- that opens the second text begins its own.
    tags, examples = ("O", "B-X", "I-X"), [1, 1, 1, 1, 2]
    assert f1(tags, True, [0, 1, IGNORED, 2, 1], [0, 1, 0, 0, 2], examples) == 50
    assert f1(tags, True, [0, 1, IGNORED, 2, 1], [0, 1, 0, 2, 2], examples) == 100
