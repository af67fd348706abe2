"""What releases d60e39d and 1992476 stored opens and resumes: fixtures/make_formats.py."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from jaxbart.training import train
from jaxbart.training.run.folder import Run
from tests.fixtures.make_formats import (
    FIRST_MODEL,
    JOB,
    PAIRS,
    SAME_AS_FIRST,
    TEXT_JOB,
    TEXTS,
    new_module,
)
from tests.support import FIXTURES, reference, write_rows
from tests.training.runs import metrics

EXPECTED = reference("formats/2/expected.json")


version_3 = pytest.mark.parametrize("stored", ["3"], indirect=True)


@pytest.fixture(autouse=True)
def stored(request, tmp_path, monkeypatch):
    version = getattr(request, "param", "2")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "formats" / version, tmp_path / "stored"))
    shutil.copytree(FIRST_MODEL, "model")
    for settings in Path("run").rglob("tokenizer_config.json"):
        for name in SAME_AS_FIRST:
            shutil.copy(FIRST_MODEL / name, settings.parent)


def test_a_stored_module_gives_the_scores_that_it_gave():
    [scored] = jaxbart.load("run/model-2", module=new_module()).score(PAIRS[:1])
    assert_allclose(scored.log_probs, EXPECTED["log_probs"], atol=1e-4)


def test_an_extended_run_of_a_module_with_a_teacher_resumes_to_the_same_losses():
    """Its data is in an encoding that was guessed then, and has to be named now."""
    assert list(metrics(Path())) == [1, 2, 3, 4]
    train(replace(Run("run").recipe(), encoding="cp1252"), module=new_module())
    assert_allclose(list(metrics(Path()).values()), EXPECTED["losses"], atol=1e-4)


def test_a_killed_job_keeps_its_rows_and_runs_the_mended_and_the_missing_one(invoke):
    before = Path("out.jsonl").read_text().splitlines()
    write_rows(Path("texts.jsonl"), [{"text": x or "Tea."} for x in ["A mill.", *TEXTS[1:]]])
    with pytest.raises(JaxbartError, match="other inputs"):
        invoke(*JOB)
    write_rows(Path("texts.jsonl"), [{"text": x or "Tea."} for x in TEXTS])
    invoke(*JOB)
    after = Path("out.jsonl").read_text().splitlines()
    assert after[::2] == before[::2]
    invoke(*JOB[:-1], "--output=fresh.jsonl")
    fresh = map(json.loads, Path("fresh.jsonl").read_text().splitlines())
    assert [json.loads(x)["score"] for x in after] == pytest.approx([x["score"] for x in fresh])


@version_3
def test_a_mixture_with_muon_resumes_to_the_same_losses():
    assert list(metrics(Path())) == [1, 2]
    train(Run("run").recipe())
    expected = reference("formats/3/expected.json")["losses"]
    assert_allclose(list(metrics(Path()).values()), expected, atol=2e-3)


@version_3
def test_a_finished_job_over_a_text_file_is_still_finished(invoke):
    before = Path("out.txt").read_bytes()
    invoke(*TEXT_JOB)
    assert Path("out.txt").read_bytes() == before
