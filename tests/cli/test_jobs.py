"""Bad rows, and jobs that write a file and are killed."""

import json
import subprocess
import sys
import time

import pytest

from jaxbart import JaxbartError
from tests.support import ROOT, TINY, python, reference, write_rows

TEXTS = reference("generation.json")["texts"]
FLAGS = [f"--model={TINY}", "--do-sample", "--seed=1", "--batch-size=4"]


def test_a_bad_row_is_reported_by_line_and_the_others_are_kept(tmp_path):
    lines = [
        '{"id": 1, "text": "Tide"}',
        "{broken",
        '{"id": 3, "text": ""}',
        json.dumps("x" * 200),
        '"Mill"',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    run = python(
        "-m", "jaxbart", "generate", tmp_path / "a.jsonl", f"--model={TINY}", "--format=jsonl"
    )
    rows = list(map(json.loads, run.stdout.splitlines()))
    assert [(row.get("id"), "error" in row) for row in rows] == [
        (1, 0),
        (None, 1),
        (3, 1),
        (None, 1),
        (None, 0),
    ]
    assert [f"line {x}" in run.stderr for x in range(1, 6)] == [False, True, True, True, False]
    assert (run.returncode, run.stderr.splitlines()[-1][:25]) == (1, "error: 3 of 5 rows failed")


def test_a_killed_job_resumes_without_losing_or_repeating_a_row(invoke, tmp_path):
    rows = write_rows(
        tmp_path / "a.jsonl", [{"id": i, "text": x} for i, x in enumerate(["", *TEXTS * 100])]
    )
    whole, broken = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "jaxbart", "generate", rows, *FLAGS, "--output", broken], cwd=ROOT
    ) as job:
        while job.poll() is None and not (broken.exists() and broken.read_bytes().count(b"\n") > 5):
            time.sleep(0.005)
        job.kill()
    assert 5 < broken.read_bytes().count(b"\n") < 601
    with broken.open("a") as file:
        file.write('{"id": 99, "te')
    for output in (whole, broken, broken):
        with pytest.raises(JaxbartError, match="1 of 601 rows failed"):
            invoke("generate", rows, *FLAGS, "--output", output)
    assert broken.read_text() == whole.read_text()


def test_a_file_of_another_job_or_of_the_users_is_never_overwritten(invoke, tmp_path):
    output, arguments = tmp_path / "out.txt", ["generate", "-", f"--model={TINY}", "--output"]
    invoke(*arguments, output, input="Tide")
    first = output.read_text()
    with pytest.raises(JaxbartError, match="begun with other inputs and num_beams"):
        invoke(*arguments, output, "--num-beams=2", input="Mill")
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(JaxbartError, match="no job to resume"):
        invoke(*arguments, tmp_path / "mine.txt", input="Tide")
    assert (output.read_text(), (tmp_path / "mine.txt").read_text()) == (first, "mine")
    output.unlink()
    invoke(*arguments, output, input="Tide")
    assert output.read_text() == first


@pytest.mark.parametrize("edited", ["mine\n", "mine " * 100], ids=["shorter", "longer"])
def test_results_that_were_edited_are_not_resumed_over(invoke, tmp_path, edited):
    output = tmp_path / "out.jsonl"
    arguments = ["generate", "-", f"--model={TINY}", "--output", output]
    invoke(*arguments, input="Tide")
    output.write_text(edited)
    with pytest.raises(JaxbartError, match="changed after it was written"):
        invoke(*arguments, input="Tide")
    assert output.read_text() == edited
