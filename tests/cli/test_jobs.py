"""Bad rows, and jobs that write a file and are killed."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxbart import JaxbartError
from jaxbart.tasks.generation import Generation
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


def test_other_weights_are_refused_by_name(invoke, folder):
    arguments = ["generate", "-", f"--model={folder}", "--output", folder / "out.txt"]
    invoke(*arguments, input="Tide")
    (folder / "model.safetensors").touch()
    invoke(*arguments, input="Tide")
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    with pytest.raises(JaxbartError, match=r"before the model's model\.safetensors changed"):
        invoke(*arguments, input="Tide")


def test_mended_rows_take_their_places_and_only_they_are_run(invoke, tmp_path, monkeypatch):
    rows, output = tmp_path / "a.jsonl", tmp_path / "out.jsonl"
    arguments = ["generate", rows, f"--model={TINY}", "--format=jsonl"]
    write_rows(rows, ["Tide", "", "Mill", "x" * 200, "Rain"])
    with pytest.raises(JaxbartError, match="2 of 5 rows failed"):
        invoke(*arguments, "--output", output)
    write_rows(rows, ["Tide", "Ferry", "Mill", "Rain", "Snow"])
    expected, ran, prepare = invoke(*arguments), [], Generation.prepare
    monkeypatch.setattr(Generation, "prepare", lambda *x: ran.append(x[1]) or prepare(*x))
    invoke(*arguments, "--output", output)
    assert ran == ["Ferry", "Snow"]
    assert [json.loads(x)["tokens"] for x in output.read_text().splitlines()] == [
        json.loads(x)["tokens"] for x in expected.splitlines()
    ]


# As release 0e72888 wrote them, for these rows.
FORMAT_1_ROWS = [{"id": 1, "text": "Tide"}, {"id": 2, "text": ""}, {"id": 3, "text": "Mühle"}]
FORMAT_1_HEADERS = {
    "generate": {"long": "error", "task": None, "log_probs": False},
    "embed": {"pooling": "mean", "normalize": False, "long": "error"},
}
FORMAT_1_COMMON = {
    "jaxbart_format": 1,
    "model": "model",
    "precision": "float32",
    "format": False,
    "inputs": "cf1a98688972dc8e3ca9b632b16660515554b8bd2667787c0dd4d89311b6d6d7",
}


@pytest.mark.parametrize("command", FORMAT_1_HEADERS)
def test_a_journal_of_format_1_resumes(invoke, folder, monkeypatch, command):
    monkeypatch.chdir(folder.parent)
    header = FORMAT_1_COMMON | FORMAT_1_HEADERS[command] | {"command": command}
    Path(".out.txt.job").write_text(json.dumps(header) + "\n2 1665390182 0\n1 852952723 1\n")
    Path("out.txt").write_text("B\n\n")
    arguments = [command, "rows.jsonl", "--model=model", "--output=out.txt"]
    write_rows(Path("rows.jsonl"), FORMAT_1_ROWS[::-1])
    with pytest.raises(JaxbartError, match="other inputs;"):
        invoke(*arguments)
    write_rows(Path("rows.jsonl"), FORMAT_1_ROWS)
    for _ in range(2):
        with pytest.raises(JaxbartError, match="1 of 3 rows failed"):
            invoke(*arguments)
    last = invoke(command, "-", "--model=model", input="Mühle")
    assert Path("out.txt").read_text() == "B\n\n" + last


@pytest.mark.parametrize("path", ["-", "a.txt"])
def test_a_full_temporary_folder_is_named(tmp_path, path):
    (tmp_path / "a.txt").write_text(text := "words " * 2000)
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); import jaxbart.__main__"
    )
    arguments = ["-B", "-c", limited, "embed", path if path == "-" else tmp_path / path]
    run = python(*arguments, input=text, env={"TMPDIR": str(tmp_path)})
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert f"temporary file in {tmp_path} (File too large)" in run.stderr
