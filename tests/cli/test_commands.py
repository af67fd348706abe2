import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from jaxbart.cli.app import app
from jaxbart.decoding.defaults import SUPPORTED
from jaxbart.tokenize.tokenizer import Tokenizer
from tests.support import ROOT, TINY, python, reference

GENERATION = reference("generation.json")
TEXTS = GENERATION["texts"]
COMMAND = ["-m", "jaxbart", "summarize", f"--model={TINY}"]


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"id": i, "text": x}) + "\n" for i, x in enumerate(TEXTS)))
    return path


@pytest.fixture
def invoke(invoke):
    return lambda *arguments, **settings: invoke(*arguments, f"--model={TINY}", **settings)


def expressible_as_flags(case):
    options = case["options"]
    is_varied = options.get("length_penalty", 2.0) == 2.0
    return is_varied and None not in options.values() and "decoder_prefix" not in options


@pytest.mark.parametrize("case", list(filter(expressible_as_flags, GENERATION["cases"])))
def test_flags_give_the_tokens_of_transformers(invoke, rows, case):
    flags = [f"--{k.replace('_', '-')}={str(v).lower()}" for k, v in case["options"].items()]
    output = invoke("generate", rows, "--format=jsonl", "--batch-size=4", *flags)
    lines = list(map(json.loads, output.splitlines()))
    assert [line["id"] for line in lines] == list(range(6))
    found = [[x["tokens"] for x in (line, *line.get("alternatives", []))] for line in lines]
    assert found == case["tokens"]


def test_every_option_that_text_can_express_is_a_flag():
    flags = app.registered_commands[0].callback.__annotations__
    assert SUPPORTED - flags.keys() == {"logits_processor", "pad_token_id"}


def test_streaming_prints_what_batching_does(invoke, rows):
    output = invoke("generate", rows, "--batch-size=4")
    assert output.count("\n") == 6
    assert invoke("generate", rows, "--stream") == output


def test_standard_input_and_log_probs(invoke, tiny):
    line = json.loads(invoke("generate", "-", "--format=jsonl", "--log-probs", input="Tide\r\n"))
    assert "id" not in line
    assert line["log_probs"] == tiny.generate("Tide")[0].log_probs


def test_a_result_stays_on_one_line_and_cannot_drive_the_terminal(invoke, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda *_: "[red]a\nb\x1b[2J")
    assert invoke("generate", "-", input="Tide") == "[red]a b [2J\n"


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["-"], " ", "standard input is empty"),
        (["missing.txt", "--model=./also/missing"], "", "Cannot read missing.txt"),
        (["-", "--long=error"], '\n{"text": "' + "x" * 200 + '"}', "line 2 has 202 tokens"),
        (["-", "--field=body"], '{"text": "a"}\n{"text": "b"}', "line 1 has no field 'body'"),
        (["-", "--num-beams=0"], "a", "num_beams must be"),
        (["-", "--suppress-tokens=a,b"], "a", "--suppress-tokens takes ids"),
        (["-", "--stream", "--format=jsonl"], "a", "plain text"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(arguments, text, message):
    run = python(*COMMAND, *arguments, input=text)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert message in run.stderr


def test_truncation_warns_and_a_second_run_compiles_nothing(tmp_path):
    env = {"JAXBART_CACHE": str(tmp_path), "JAXBART_KERNELS": "0"}
    first = python(*COMMAND, "-", "--long=truncate", input="x" * 200, env=env)
    assert first.stderr == "warning: standard input: cut the last 42 of 202 tokens.\n"
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*-cache")}
    second = python(*COMMAND, "-", "--long=truncate", input="x" * 200, env=env)
    assert second.stdout == first.stdout
    assert any("advance" in path.name for path in stored)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*-cache")} == stored


def test_a_terminal_gets_a_progress_bar_and_the_results_stay_on_standard_output(rows):
    terminal, device = pty.openpty()
    streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": device}
    with subprocess.Popen(
        ["cat"], stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as screen:
        run = python(*COMMAND, rows, env={"TERM": "xterm", "TTY_INTERACTIVE": "1"}, **streams)
        os.close(device)
        shown = screen.stdout.read()
    os.close(terminal)
    assert b"6/6" in shown
    assert run.stdout.count("\n") == 6


@pytest.mark.parametrize("stop", ["interrupt", "closed pipe"])
def test_an_interrupt_or_a_closed_pipe_ends_quietly(rows, stop):
    rows.write_text(rows.read_text() * 3000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background job ignores SIGINT, and its children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([sys.executable, *COMMAND, rows], cwd=ROOT, **pipes)
    signal.signal(signal.SIGINT, previous)
    with process:
        process.stdout.readline()
        if stop == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
        assert process.wait() != 0


def test_help_imports_no_jax():
    run = python("-X", "importtime", "-m", "jaxbart", "summarize", "--help")
    assert "Beam search" in run.stdout
    assert "jaxlib" not in run.stderr
